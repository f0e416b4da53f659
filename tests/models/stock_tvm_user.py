"""Compiles and runs a model as someone without Tunery would."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

sys.modules["tunery"] = sys.modules["torch"] = None  # any import of them now fails

import numpy as np  # noqa: E402
import tvm  # noqa: E402
from tvm.s_tir import meta_schedule as ms  # noqa: E402

log, model, how = Path(sys.argv[1]), *sys.argv[2:]
recipe = runpy.run_path(str(log / "build_model.py"))
database, manifest = recipe["read_log"](log)
module = recipe["load_onnx"](model, manifest["model"]["dims"])
coverage = recipe["coverage"](module, log)
if how == "script":
    command = [sys.executable, log / "build_model.py", model, log / "model.so"]
    assert str(coverage) in subprocess.check_output(command, text=True)
    executable = tvm.runtime.load_module(str(log / "model.so"))
else:
    # `coverage` only says what compile_relax should find. This sees what it does find.
    found = []

    @tvm.ir.utils.derived_object
    class Watched(ms.database.PyDatabase):
        def query_tuning_record(self, mod, target, workload_name):
            record = database.query_tuning_record(mod, target, workload_name)
            found.append((workload_name, record is not None))
            return record

    executable = ms.relax_integration.compile_relax(Watched(), module, manifest["target"], None)
    assert sorted(found) == [(name, True) for name in coverage.covered], found

main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
outputs = main(*map(tvm.runtime.tensor, np.load(log / "inputs.npz").values()))
np.savez(log / "outputs.npz", *(output.numpy() for output in outputs))
(log / "coverage.json").write_text(json.dumps(coverage))
