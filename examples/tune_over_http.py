"""Tune a function of your own on a running `tunery serve`, then build and run it with stock TVM.

Usage: python examples/tune_over_http.py [URL [SECONDS]]
"""

import io
import json
import os
import sys
import tempfile
import time
import zipfile

import httpx
import numpy as np
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms


def main(url: str = "http://127.0.0.1:8000", seconds: str = "15") -> None:
    x = te.placeholder((200, 300), "float32", "x")
    w = te.placeholder((500, 300), "float32", "w")
    k = te.reduce_axis((0, 300), "k")
    y = te.compute((200, 500), lambda i, j: te.sum(x[i, k] * w[j, k], axis=k), "y")
    function = te.create_prim_func([x, w, y])

    http = httpx.Client(base_url=url)
    workload = {"op": "tir", "module": tvm.ir.save_json(function)}
    response = http.post("/v1/jobs", json={"workload": workload, "seconds": float(seconds)})
    job = response.raise_for_status().json()
    while job["state"] in ("queued", "running"):
        time.sleep(0.5)
        job = http.get(f"/v1/jobs/{job['id']}").json()
    if job["state"] != "succeeded":
        sys.exit(f"the job {job['state']}: {job['error']}")

    with (
        zipfile.ZipFile(io.BytesIO(http.get(f"/v1/jobs/{job['id']}/log").content)) as log,
        tempfile.TemporaryDirectory() as folder,
    ):
        log.extractall(folder)
        manifest = json.loads(log.read("manifest.json"))
        target = tvm.target.Target(manifest["target"])
        database = ms.database.JSONDatabase(work_dir=folder)
        schedule = ms.tir_integration.compile_tir(database, function, target)
    os.environ.setdefault("TVM_NUM_THREADS", str(manifest["threads"]))
    kernel = tvm.compile(schedule.mod, target)

    random = np.random.default_rng(0)
    arrays = [random.random(shape, "float32") for shape in ((200, 300), (500, 300), (200, 500))]
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    kernel(*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), arrays[0] @ arrays[1].T, rtol=1e-4)
    print(f"{job['best']['gflops']:.0f} GFLOP/s, and the result matches NumPy")


if __name__ == "__main__":
    main(*sys.argv[1:])
