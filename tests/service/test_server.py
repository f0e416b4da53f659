"""`tunery serve`, over real HTTP."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tvm
from tvm import te

from tests import functions
from tests.kernels import tir_workload
from tests.support import (
    Server,
    apply_with_stock_tvm,
    operator,
    random_arrays,
    tunery,
    wait_until,
    wait_until_gone,
)

pytestmark = pytest.mark.slow


def test_own_function_in_and_a_log_for_stock_tvm_out(server, tmp_path):
    job = server.tune(tir_workload(functions.scaled_dense), trials=6, seed=1)
    assert (job["state"], job["trials_done"], job["trials_failed"]) == ("succeeded", 6, 0)
    assert (job["best"]["rule"], job["best"]["verified"]) == ("packed_contraction", True)

    log = server.download(f"/v1/jobs/{job['id']}/log", tmp_path)
    x, weights, offset = inputs = random_arrays((53, 70), (41, 70), (41,))
    output = apply_with_stock_tvm(log, inputs, tvm.ir.save_json(functions.scaled_dense))
    np.testing.assert_allclose(output, np.maximum(x @ weights.T * 0.5 + offset, 0), atol=1e-5)
    assert "libtvm" not in "".join(mapped.path for mapped in server.process.memory_maps())


def test_the_example_runs(server):
    example = Path(__file__).parents[2] / "examples" / "tune_over_http.py"
    output = subprocess.check_output([sys.executable, example, server.url, "1"], text=True)
    assert "matches NumPy" in output


def test_one_log_holds_every_workload_of_a_target(server, tmp_path):
    wanted = [functions.write_diagonal, functions.update_in_place]
    jobs = [server.tune(tir_workload(function), trials=1) for function in wanted]
    log = server.download("/v1/logs?target=cpu", tmp_path)
    manifest = json.loads((log / "manifest.json").read_text())
    assert (manifest["timing"], manifest["threads"], manifest["pass_config"]) == ("measured", 2, {})
    assert manifest["device"] == jobs[0]["device"]["model"]
    ms = tvm.s_tir.meta_schedule
    database = ms.database.JSONDatabase(work_dir=str(log))
    assert len(database) == len(manifest["workloads"])
    assert all(ms.tir_integration.compile_tir(database, f, manifest["target"]) for f in wanted)


def test_events_follow_a_job_to_its_end(server):
    job_id = server.submit(trials=8)
    with server.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        events = [json.loads(line[5:]) for line in response.iter_lines() if line[:5] == "data:"]
    counts = [event["trials_done"] for event in events]
    assert counts == sorted(counts)
    assert counts[0] < 8
    assert events[-1] == server.job(job_id)
    page = server.http.get(f"/v1/jobs/{job_id}/trials?limit=3&after=2").json()
    assert ([trial["number"] for trial in page["trials"]], page["next"]) == ([3, 4, 5], 5)
    assert server.http.post(f"/v1/jobs/{job_id}/cancel").status_code == 409


def test_a_short_job_passes_a_long_one_which_is_then_cancelled(server, tmp_path):
    long = server.submit({"op": "matmul", "m": 96, "n": 96, "k": 96}, seconds=3600)
    wait_until(lambda: server.job(long)["best"])
    assert server.tune({"op": "reduce", "shape": [99]}, trials=2)["state"] == "succeeded"
    cancelled = server.http.post(f"/v1/jobs/{long}/cancel").json()
    assert server.tune({"op": "reduce", "shape": [98]}, trials=2)["state"] == "succeeded"
    assert server.job(long) == cancelled
    assert (server.download(f"/v1/jobs/{long}/log", tmp_path) / "manifest.json").exists()


def test_a_job_without_a_measurer_waits_and_says_for_what(server):
    waiting = server.submit(target="cuda:sm_90")
    assert "sm_90" in wait_until(lambda: server.job(waiting)["waiting_for"])
    assert server.tune(trials=1)["state"] == "succeeded"
    assert server.job(waiting)["state"] == "queued"


def test_a_function_that_only_tvm_can_refuse_gets_no_job(server):
    def refusal(workload):
        answer = server.http.post("/v1/jobs", json={"workload": workload, "trials": 0})
        assert answer.status_code == 422, answer.text
        return "{field}: {cause}".format(**answer.json()["errors"][0])

    before = server.http.get("/v1/jobs").json()["jobs"]
    outside = tir_workload(functions.write_out_of_bounds)
    assert refusal(outside).startswith("workload.module: an access is out of bounds")
    x = te.placeholder((te.var("n"),), "float32")
    varying = te.create_prim_func([x, te.compute(x.shape, lambda i: x[i] + 1)])
    assert "has a dynamic shape" in refusal(tir_workload(varying))
    nibbles = operator("matmul m=8 n=8 k=32 dtype=int4 transpose_b=true").prim_func()
    assert "only for CUDA" in refusal(tir_workload(nibbles))
    assert len(server.http.get("/v1/jobs").json()["jobs"]) == len(before)


def test_a_transpose_has_a_time_and_no_rate_of_arithmetic(server):
    best = server.tune({"op": "transpose", "shape": [40, 24]}, trials=1)["best"]
    assert best["latency_s"] and best["gflops"] is None
    [record] = server.http.get("/dashboard/records?search=transpose").json()["records"]
    assert record["gflops"] is None


def test_killing_every_child_costs_the_job_nothing(server):
    job_id = server.submit({"op": "matmul", "m": 64, "n": 33, "k": 20}, trials=12)
    wait_until(lambda: server.job(job_id)["trials_done"])
    for child in server.process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    job = server.finished(job_id)
    assert (job["state"], job["trials_done"]) == ("succeeded", 12), job["error"]


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_job_survives_its_server(tmp_path, stop):
    with Server(tmp_path, TUNERY_LEASE_SECONDS="2") as first:
        job_id = first.submit(trials=12)
        committed = wait_until(lambda: first.trials(job_id))
        family = first.process.children(recursive=True)
        getattr(first.process, stop)()
        first.process.wait()
        wait_until_gone(family)
        assert "Traceback" not in first.output.read_text()
    with Server(tmp_path) as second:
        assert second.job(job_id)["trials_done"] < 12
        assert second.finished(job_id)["state"] == "succeeded"
        trials = second.trials(job_id)
    assert trials[: len(committed)] == committed
    assert [trial["number"] for trial in trials] == list(range(1, 13))
    assert len({json.dumps([trial["rule"], trial["knobs"]]) for trial in trials}) == 12


def test_serving_is_refused_with_a_reason(server, tmp_path):
    taken = tunery(tmp_path, "serve", "--port", server.url.rpartition(":")[2])
    assert taken.returncode == 1
    assert taken.stderr.startswith("error: cannot listen on 127.0.0.1")
    exposed = tunery(tmp_path, "serve", "--host", "0.0.0.0")
    assert exposed.returncode == 1
    assert "set TUNERY_TOKEN" in exposed.stderr
