"""The main jobs, for an environment with the lowest version of each dependency.

`make test-lowest` makes that environment and runs this file, which `make test` does not collect.
"""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
from packaging.requirements import Requirement
from packaging.version import Version

from tests.fleet.composed import Fleet
from tests.models import small
from tests.support import SMALL_MATMUL, Server, apply_with_stock_tvm, random_arrays, tunery
from tunery import Client


def assert_multiplies(log):
    a, b = random_arrays((37, 29), (29, 45))
    np.testing.assert_allclose(apply_with_stock_tvm(log, [a, b]), a @ b, atol=1e-5)


def tune(folder, *words):
    result = tunery(folder, "tune", *words, "--json", "--out", folder / "log")
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    assert json.loads(result.stdout)["best"]["verified"]
    return folder / "log"


def test_each_dependency_is_at_its_lower_bound():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["fleet"]
    for requirement in map(Requirement, declared):
        if requirement.marker is None or requirement.marker.evaluate():
            [bound] = [s.version for s in requirement.specifier if s.operator in (">=", "==")]
            assert Version(metadata.version(requirement.name)) == Version(bound), requirement


def test_a_matmul_from_the_command_line(tmp_path):
    """With enough trials to train the cost model."""
    assert_multiplies(tune(tmp_path, "matmul", "m=37", "n=45", "k=29", "--trials", 16))


def test_a_matmul_on_a_server(tmp_path):
    with Server(tmp_path / "home") as server:
        with Client(server.url) as client:
            job = client.wait(client.submit(SMALL_MATMUL, trials=2))
        assert_multiplies(server.download(f"/v1/jobs/{job.id}/log", tmp_path / "log"))
        for path in ("/", "/openapi.json", "/metrics", "/v1/records", "/v1/devices"):
            assert server.http.get(path).status_code == 200, path
    assert "Warning" not in server.output.read_text()


def test_a_matmul_on_a_fleet(tmp_path, postgres):
    with Fleet(tmp_path, postgres) as fleet:
        assert fleet.tune(trials=2)["best"]["verified"]


def test_a_model(tmp_path):
    onnx.save(small.onnx_model(), model := tmp_path / "small.onnx")
    log = tune(tmp_path, model, "--dim", f"batch={small.BATCH}", "--trials", 4)
    build = [sys.executable, "-I", log / "build_model.py", model, tmp_path / "small.so"]
    subprocess.run(build, check=True)
    assert (tmp_path / "small.so").stat().st_size


def test_a_model_for_onnx_runtime(tmp_path):
    onnx.save(small.onnx_model(), model := tmp_path / "small.onnx")
    words = "--dim", "batch=1..4", "--trials", 0, "--no-race", "--json", "--out", tmp_path / "out"
    result = tunery(tmp_path, "compile", model, *words)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["parts"] and report["comparison"]["outcome"] == "agrees"
