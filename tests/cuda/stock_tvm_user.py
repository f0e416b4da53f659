"""Builds and runs each record of a CUDA log as someone without Tunery would."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path

sys.modules["tunery"] = sys.modules["torch"] = None  # any import of them now fails

import numpy as np  # noqa: E402
import tvm  # noqa: E402
from tvm.s_tir import meta_schedule as ms  # noqa: E402

log = Path(sys.argv[1])
manifest = json.loads((log / "manifest.json").read_text())
os.environ.update(manifest["environment"])
for name in manifest["imports"]:
    importlib.import_module(name)
target = tvm.target.Target(manifest["target"])
database = ms.database.JSONDatabase(work_dir=str(log))

for number, workload in enumerate(manifest["workloads"]):
    function = runpy.run_path(str(log / workload["script"]))["Module"]
    schedule = ms.tir_integration.compile_tir(database, function, target)
    with target, tvm.transform.PassContext(config=manifest["pass_config"]):
        kernel = tvm.compile(schedule.mod, target)
    # As bytes, since NumPy does not pack int4.
    memory = [tvm.runtime.tensor(a, tvm.cuda()) for a in np.load(log / f"{number}.npz").values()]
    pairs = zip(memory, workload["arguments"], strict=True)
    kernel(*(tensor._create_view(spec["shape"], spec["dtype"]) for tensor, spec in pairs))
    np.save(log / f"{number}.npy", memory[-1].numpy())
