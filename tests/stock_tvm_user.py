"""Applies a log as someone without Tunery would. Run by `support.apply_with_stock_tvm`."""

import json
import runpy
import sys
from pathlib import Path

sys.modules["tunery"] = None  # any import of it now fails
sys.modules["torch"] = None  # TVM would spend seconds on importing it

import numpy as np  # noqa: E402
import tvm  # noqa: E402
from tvm.s_tir import meta_schedule as ms  # noqa: E402

log = Path(sys.argv[1])
manifest = json.loads((log / "manifest.json").read_text())
[workload] = manifest["workloads"]
if (log / "function.json").exists():
    function = tvm.ir.load_json((log / "function.json").read_text())
else:
    function = runpy.run_path(str(log / workload["script"]))["Module"]

target = tvm.target.Target(manifest["target"])
database = ms.database.JSONDatabase(work_dir=str(log))
schedule = ms.tir_integration.compile_tir(database, function, target)
assert schedule is not None, "TVM found no record for the function"
arrays = list(np.load(log / "inputs.npz").values())
with tvm.transform.PassContext(config=manifest["pass_config"]):
    if workload["packs_ahead"]:
        build = runpy.run_path(str(log / "prepack.py"))["build"]
        kernel = build(schedule.mod, target, constants={1: arrays.pop(1)})
    else:
        kernel = tvm.compile(schedule.mod, target)

inputs = [tvm.runtime.tensor(array) for array in arrays]
last = workload["arguments"][-1]
output = tvm.runtime.tensor(np.full(last["shape"], np.nan, last["dtype"]))
kernel(*inputs, output)
np.save(log / "output.npy", output.numpy())
