"""Jobs on a real server, over the functions that users bring."""

import json

import numpy as np
import pytest
from tvm import te, topi
from tvm.s_tir.analysis import estimate_tir_flops
from tvm.s_tir.meta_schedule.testing.te_workload import CONFIGS, create_te_workload

from tests import functions
from tests.functions import product, traced
from tests.kernels import tir_workload
from tests.support import apply_with_stock_tvm, operator, random_arrays, request, run_job

ODD_FUNCTIONS = {
    "no blocks": functions.running_sum_without_blocks,
    "guards": functions.guarded_triangle,
    "uneven windows": traced(lambda x: topi.nn.adaptive_pool(x, (5, 5), "avg"), (1, 3, 14, 14)),
    "in place": functions.update_in_place,
    "partly written": functions.write_diagonal,
    "attention": traced(functions.attention, (19, 16), (23, 16), (23, 24)),
    "infinite mask": traced(functions.causal_mask, (12, 12)),
    "gather": traced(functions.embedding, (50, 24), ((9,), "int64")),
    "integer division": traced(topi.floor_divide, ((999,), "int32"), ((999,), "int32")),
    "two outputs": traced(lambda x: [topi.max(x, axis=1), topi.exp(x)], (20, 40)),
    "argmax": traced(lambda x: topi.argmax(x, axis=1), (20, 40)),
    "gram matrix": traced(lambda x: product(x, topi.transpose(x)), (24, 40)),
    "bool": traced(lambda x, y: topi.logical_and(topi.greater(x, 0.0), y), (33,), ((33,), "bool")),
    "bfloat16": traced(product, ((17, 24), "bfloat16"), ((24, 20), "bfloat16")),
    "constant": traced(lambda: te.compute((5, 3), lambda i, j: te.const(2, "float32"))),
    "steep epilogue": traced(lambda a, b: topi.tanh(product(a, b)), (9, 4000), (4000, 17)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD_FUNCTIONS)
def test_any_function_ends_with_a_verified_record(server, name):
    job = server.tune(tir_workload(ODD_FUNCTIONS[name]), trials=4)
    assert job["state"] == "succeeded", job["error"]
    assert (job["best"]["verified"], job["best"]["timing"]) == (True, "measured")
    assert [trial["cause"] for trial in server.trials(job["id"]) if trial["cause"]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "matmul m=20 n=33 k=700 dtype=int8 bias=true activation=relu",
        "softmax shape=9,40 dtype=float16",
        "layer_norm shape=9,40",
        "max_pool2d c=3 h=9 w=9 kernel=3 padding=1",
        "decode_matmul m=1 k=200 n=24 bits=3 group_size=40 zero_point=true",
    ],
)
def test_catalog_operators_pass_their_own_checks(server, words):
    job = server.tune(operator(words).model_dump(mode="json"), trials=3)
    assert (job["state"], job["trials_failed"]) == ("succeeded", 0), server.trials(job["id"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "inputs", "expected"),
    [
        ({"op": "elementwise", "shape": []}, [np.float32(1.5), np.float32(2)], 3.5),
        ({"op": "reduce", "shape": [300, 7]}, [np.ones((300, 7), "float32")], 2100),
    ],
    ids=["scalar", "to scalar"],
)
def test_zero_dimensional_tensors_reach_the_log(server, tmp_path, workload, inputs, expected):
    job = server.tune(workload, trials=12)
    assert job["best"]["latency_s"] > 0
    assert job["trials_failed"] == 0
    log = server.download(f"/v1/jobs/{job['id']}/log", tmp_path)
    output = apply_with_stock_tvm(log, inputs)
    assert (output.shape, output) == ((), expected)


@pytest.mark.slow
def test_a_known_workload_continues_from_its_records(server):
    workload = {"op": "matmul", "m": 40, "n": 24, "k": 56}
    first, second = (server.tune(workload, trials=14) for _ in range(2))
    trials = server.trials(first["id"]) + server.trials(second["id"])
    assert len({json.dumps([trial["rule"], trial["knobs"]]) for trial in trials}) == 28
    assert all(trial["score"] is not None for trial in trials[14:]), "the model picked them"
    answer = server.tune(workload, trials=0)
    assert (answer["trials_done"], answer["best"]) == (0, second["best"])


@pytest.mark.slow
def test_no_trials_on_a_new_workload_gives_a_checked_guess(server, tmp_path):
    job = server.tune({"op": "matmul", "m": 11, "n": 50, "k": 13}, trials=0)
    best = job["best"]
    assert (best["timing"], best["latency_s"], best["verified"]) == ("none", None, True)
    assert (job["trials_done"], server.trials(job["id"])) == (0, [])
    log = server.download(f"/v1/jobs/{job['id']}/log", tmp_path)
    assert json.loads((log / "database_tuning_record.json").read_text())[1][1] == [1e9]
    ones = [np.ones((11, 13), "float32"), np.ones((13, 50), "float32")]
    assert (apply_with_stock_tvm(log, ones) == 13).all()


def test_a_time_budget_too_short_for_anything_still_gives_a_result(server):
    job = server.tune({"op": "matmul", "m": 12, "n": 50, "k": 13}, seconds=0.001)
    assert (job["state"], job["best"]["verified"]) == ("succeeded", True)


FOREIGN = {"kind": "llvm", "mtriple": "riscv64-linux-gnu", "mcpu": "sifive-u74", "num-cores": 4}


def test_another_cpu_gets_a_built_but_unverified_answer(server):
    job = server.tune(target=FOREIGN, trials=0)
    assert (job["best"]["timing"], job["best"]["verified"]) == ("none", False), job["error"]
    assert (job["device"]["model"], job["device"]["threads"]) == (None, 4)


def test_a_lesser_target_is_measured_on_this_cpu(server):
    job = server.tune(target="llvm", trials=1)
    assert job["best"]["timing"] == "measured"
    assert "mcpu" not in job["device"]["target"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("nvidia/no-such-card", "TVM has no tag 'nvidia/no-such-card'"),
        ({"kind": "llvm", "mcpu": "pentium99"}, "no processor 'pentium99'"),
        ({"kind": "llvm", "mtriple": "vax"}, "vax"),
        ({"kind": "llvm", "colour": "red"}, "colour"),
        ({"kind": "llvm", "cl-opt": ["-print-after-all"]}, "'cl-opt' is not supported"),
    ],
)
def test_a_target_that_only_tvm_can_refuse_fails_a_local_job(store, settings, target, cause):
    job = run_job(store, settings, request(target=target, trials=1))
    assert job.state == "failed"
    assert job.error.startswith("target: ")
    assert cause in job.error


def cheapest_te_workloads():
    """TVM cannot build its Winograd one. `benchmarks.coverage` runs every size of the others."""
    for name, (_, sizes) in CONFIGS.items():
        if name != "C2D_WIN_NHWC":
            functions = [create_te_workload(name, index) for index in range(len(sizes))]
            yield pytest.param(min(functions, key=lambda f: estimate_tir_flops(f.body)), id=name)


@pytest.mark.slow
@pytest.mark.parametrize("function", list(cheapest_te_workloads()))
def test_tvms_own_workloads_end_with_a_verified_record(server, function):
    job = server.tune(tir_workload(function), trials=2)
    assert (job["state"], job["trials_failed"]) == ("succeeded", 0), server.trials(job["id"])
    assert (job["best"]["verified"], job["best"]["timing"]) == (True, "measured")


@pytest.mark.slow
def test_constant_weights_are_packed_ahead_by_the_logs_own_recipe(server, tmp_path):
    job = server.tune(
        {"op": "matmul", "m": 6, "n": 250, "k": 300, "transpose_a": True, "constant_weights": True},
        trials=6,
    )
    assert (job["best"]["packs_ahead"], job["trials_failed"]) == (True, 0)
    log = server.download(f"/v1/jobs/{job['id']}/log", tmp_path)
    assert json.loads((log / "manifest.json").read_text())["workloads"][0]["packs_ahead"]
    a, b = random_arrays((300, 6), (300, 250))
    np.testing.assert_allclose(apply_with_stock_tvm(log, [a, b]), a.T @ b, atol=1e-4)
