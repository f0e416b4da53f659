"""CUDA jobs on a machine that has nvcc and no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import functions
from tests.functions import product, traced
from tests.kernels import assert_close, inputs_for, tir_workload
from tests.support import PATIENCE_SECONDS, operator, request, run_job, tunery
from tunery.core.results import TrialStatus, Verdict
from tunery.measure.checking import starting_bytes
from tunery.workers.processes import WorkerProcesses

pytestmark = pytest.mark.slow

H100 = "nvidia/nvidia-h100"
LOGGED = {
    "matmul m=200 n=136 k=264 dtype=fp16 bias=true activation=gelu": "tensorcore",
    "conv2d n=7 c=32 h=5 w=5 k=24 kernel=3 padding=1 layout=HWNC dtype=int4": "tensorcore",
    "matmul m=61 n=67 k=71": "shared_tiles",
    "decode_transpose k=200 n=72 bits=3 group_size=40": "decode_transpose",
    "softmax shape=9,100": "block_rows",
    "reduce shape=65536 function=mean": "split_sums",
}


def test_stock_tvm_builds_and_runs_the_log(server, standin, tmp_path):
    workloads = list(map(operator, LOGGED))
    for workload, rule in zip(workloads, LOGGED.values(), strict=True):
        job = server.tune(workload.model_dump(mode="json"), target=H100, trials=0)
        best = job["best"]
        assert (best["rule"], best["verified"], best["timing"]) == (rule, True, "none")
        assert best["latency_s"] is job["device"]["model"] is None
    log = server.download(f"/v1/logs?target={H100}&timing=none", tmp_path)
    manifest = json.loads((log / "manifest.json").read_text())
    assert manifest["target"]["max_shared_memory_per_block"] == 227 << 10

    for number, workload in enumerate(workloads):
        arrays = [*inputs_for(workload), np.array(77, workload.output_dtype)]
        np.savez(log / f"{number}.npz", *map(starting_bytes, workload.tensors(), arrays))
    script = Path(__file__).with_name("stock_tvm_user.py")
    command = [sys.executable, "-I", script, log]
    subprocess.run(command, env=os.environ | standin, check=True, timeout=PATIENCE_SECONDS)
    for number, workload in enumerate(workloads):
        output = np.load(log / f"{number}.npy").view(workload.output_dtype)
        assert_close(workload, output.reshape(workload.output_shape()), inputs_for(workload))


def test_a_kernel_too_large_to_emulate_is_not_called_verified(tmp_path):
    words = ["matmul", "m=4096", "n=4096", "k=4096", "dtype=FP16"]
    result = tunery(tmp_path, "tune", *words, "--target", "cuda", "--trials", 0, "--json")
    job = json.loads(result.stdout)
    assert (job["best"]["rule"], job["best"]["verified"]) == ("tensorcore", False)
    assert "the host emulator takes up to" in job["best"]["unverified_because"]
    assert "not verified: it has 1.4e+11 operations" in result.stderr
    assert job["device"]["target"]["arch"] == "sm_80"


def test_a_users_int4_function_is_checked_against_the_cpu(server):
    def dense(x, w):
        return product(x, functions.topi.transpose(w), "int32")

    workload = tir_workload(traced(dense, ((24, 64), "int4"), ((40, 64), "int4")))
    best = server.tune(workload, target="cuda:sm_80", trials=0)["best"]
    assert (best["rule"], best["verified"]) == ("tensorcore", True)
    assert "only for CUDA" in server.http.post("/v1/jobs", json={"workload": workload}).text


@pytest.mark.parametrize(
    ("workload", "target", "error"),
    [
        ({"op": "reduce", "shape": [9]}, "cuda:sm_35", "nvcc cannot build for sm_35; it has sm_"),
        (
            tir_workload(traced(lambda a, b: product(a, b, "int32"), *[((32, 32), "int4")] * 2)),
            "cuda",
            "the summed axis must be the last of both tensors",
        ),
    ],
    ids=["architecture", "int4 layout"],
)
def test_what_cannot_be_built_says_why(server, workload, target, error):
    assert error in server.tune(workload, target=target, trials=0)["error"]


def test_a_kernel_that_the_emulator_faults_is_passed_over(store, settings):
    class FaultingFirst(WorkerProcesses):
        verdicts = iter([Verdict(TrialStatus.WRONG, "planted")])

        def emulate(self, spec, trace, cases):
            traces.append(trace)
            return next(self.verdicts, None) or super().emulate(spec, trace, cases)

    traces = []
    job = run_job(store, settings, request(target="cuda", trials=0), FaultingFirst)
    assert job.best.verified
    assert store.trials.record_of(job.best.trial_id) == traces[1] != traces[0]
