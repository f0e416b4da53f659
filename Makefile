PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LOWEST := .venv/lowest

.PHONY: run test test-quick test-lowest lint bench bench-gpu gpu-pack install

run: $(INSTALLED)
	$(BIN)/tunery tune matmul m=512 n=512 k=512 --seconds 30 --out log

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

test-quick: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m "not slow"

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest tests/lowest_versions.py tests/fleet/test_tls.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	npx --yes oxlint@1.99.0 --deny-warnings tunery/service/dashboard/static

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so it runs with no network. BIN may name another environment's programs.
bench-gpu:
	$(BIN)/python -m benchmarks.gpu $(ARGS)

gpu-pack: $(INSTALLED)
	$(BIN)/tunery pack --target cuda:sm_90 $(ARGS) \
	  matmul m=4096 n=4096 k=4096 dtype=fp16 \
	  decode_transpose k=4096 n=4096 bits=4 group_size=32 dtype=fp16 \
	  decode_transpose k=4096 n=4096 bits=3 group_size=40 dtype=fp16 \
	  transpose shape=512,4096 \
	  conv2d n=8 c=64 h=56 w=56 k=64 kernel=3 padding=1 layout=NHWC dtype=fp16

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tunery needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# An environment in which each `>=` of pyproject.toml is read as `==`.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -oE '"[^" ]+>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(LOWEST)/bounds.txt
	grep -E '^(hypothesis|pytest)==' constraints.txt >> $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/bounds.txt --editable '.[fleet]' \
	  hypothesis pytest
	touch $@
