"""Wide inputs catch kernels that are right only near zero, and pass those that are right."""

import numpy as np
import pytest
import tvm
from tvm import te, topi
from tvm.script import tirx as T

from tests.functions import attention, causal_mask, embedding, product, traced
from tests.kernels import HOST, task_of, tir_workload
from tests.support import operator
from tests.workers.planted import NARROW_FAULTS, compile_with_tensors
from tunery.backends.linking import linked
from tunery.backends.rule_set import RuleSet
from tunery.measure.binary import Binary
from tunery.measure.cases.wide_inputs import Kind
from tunery.measure.checking import load_cases
from tunery.tvm_compat.compiler import as_looked_up, build_library
from tunery.workloads.catalog import parse_workload

FINITE = [Kind.LARGE, Kind.TINY, Kind.OFFSET, Kind.NEGATIVE]
FLOATS = [*FINITE, Kind.NAN, Kind.INFINITE]
ROWS = (32, 256)


def catalog_cases(processes, words):
    function = processes.load(workload := operator(words))
    return processes.make_cases(function.structural_hash, function, workload)


def function_cases(processes, function):
    loaded = processes.load(parse_workload(tir_workload(function)))
    return processes.make_cases(f"tir{loaded.structural_hash}", loaded, None)


def wide(path):
    return {case.kind: case for case in load_cases(path)[1] if case.kind}


def verdict_on(processes, cases, function):
    binary = Binary(linked(build_library(as_looked_up(function), HOST)))
    return processes.measurer.check(cases, 60, binary.encode())


@pytest.mark.parametrize("name", NARROW_FAULTS)
def test_a_fault_that_small_inputs_hide_is_caught_and_its_input_named(processes, tmp_path, name):
    words, source, variants, kind = NARROW_FAULTS[name]
    cases = catalog_cases(processes, words)
    right, wrong = (compile_with_tensors(tmp_path, source % text) for text in variants)
    assert (verdict := processes.measurer.check(cases, 60, right)).ok, verdict.cause
    verdict = processes.measurer.check(cases, 60, wrong)
    assert verdict.status == "wrong" and verdict.cause.startswith(f"on {kind}, "), verdict.cause


def test_a_fast_erf_that_gives_one_for_nan_is_caught(processes):
    cases = function_cases(processes, traced(topi.erf, ROWS))
    clamped = traced(lambda x: topi.erf(topi.clip(x, -4.0, 4.0)), ROWS)
    assert verdict_on(processes, cases, clamped).cause.startswith("on inputs with NaN, ")


@pytest.mark.parametrize("name", ["softmax without its maximum", "variance in one pass"])
def test_large_tensors_get_small_cases_that_still_catch_faults(processes, tmp_path, name):
    words, source, variants, _ = NARROW_FAULTS[name]
    cases = catalog_cases(processes, words.replace("32,", "8192,"))
    source = source.replace("r < 32", "r < 8192")
    right, wrong = (compile_with_tensors(tmp_path, source % text) for text in variants)
    assert list(wide(cases)) == [Kind.MIXED, Kind.NON_FINITE]
    assert cases.stat().st_size < 3 * 8192 * 256 * 4 + (5 << 20)
    assert (verdict := processes.measurer.check(cases, 60, right)).ok, verdict.cause
    assert processes.measurer.check(cases, 60, wrong).cause.startswith(f"on {Kind.MIXED}, ")


def linear_then_norm(x, weights, scale):
    return topi.nn.rms_norm(topi.tanh(product(x, weights)), scale, [1])


def quantized(x):
    return topi.cast(topi.round(x * 20), "int8")


# For each function: its inputs, and the kinds of wide input that it gets.
FUNCTIONS = {
    "maximum": (lambda x: topi.max(x, 1), [ROWS], FLOATS),
    "hardmax": (lambda x: topi.equal(x, topi.max(x, 1, keepdims=True)), [ROWS], FINITE),
    "attention": (attention, [(32, 64), (96, 64), (96, 64)], FLOATS),
    "masked softmax": (lambda x: topi.nn.softmax(causal_mask(x)), [(64, 64)], FLOATS),
    "polynomial softmax": (topi.nn.fast_softmax, [ROWS], FINITE),
    "steep after a sum": (linear_then_norm, [(16, 2048), (2048, 64), (64,)], FLOATS),
    "cast": (quantized, [ROWS], FLOATS),
    "gather": (embedding, [(50, 16), ((9,), "int64")], FLOATS),
    "float16 sum": (
        lambda x: topi.sum(x * x, 1),
        [((32, 512), "float16")],
        [Kind.LARGE, Kind.TINY, Kind.NAN, Kind.INFINITE],
    ),
    "bfloat16 relu": (topi.nn.relu, [(ROWS, "bfloat16")], FLOATS),
    "int32 mean": (
        lambda x: topi.floor_divide(topi.sum(x, 1), 256),
        [(ROWS, "int32")],
        [Kind.INTEGERS],
    ),
    "integer division": (topi.floor_divide, [((4,), "int32")] * 2, []),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_schedule_of_a_users_function_passes(processes, name):
    compute, inputs, kinds = FUNCTIONS[name]
    cases = function_cases(processes, function := traced(compute, *inputs))
    assert list(wide(cases)) == kinds
    assert all(places.size for case in wide(cases).values() for places in case.places.values())
    rule = RuleSet(task_of(function))["vector_loops"]
    verdict = verdict_on(processes, cases, rule.apply(rule.guesses()[0]).mod)
    assert verdict.ok, verdict.cause


def test_what_a_users_maximum_gives_for_nan_is_left_open(processes):
    def relu(operands):
        return traced(lambda x: te.compute(ROWS, lambda *i: te.max(*operands(x[i]))), ROWS)

    cases = function_cases(processes, relu(lambda x: (x, 0.0)))
    assert verdict_on(processes, cases, relu(lambda x: (0.0, x))).ok
    case = wide(cases)[Kind.NAN]
    assert case.places[1].tolist() == np.flatnonzero(~np.isnan(case.initial[0])).tolist()


@pytest.mark.parametrize(
    ("compute", "lowest"),
    [(lambda x: topi.max(x, 1), -(2**31)), (lambda x: topi.sum(x * x, 1), -(2**11))],
)
def test_integers_are_as_wide_as_they_can_be_without_overflow(processes, compute, lowest):
    case = wide(function_cases(processes, traced(compute, (ROWS, "int32"))))[Kind.INTEGERS]
    assert (case.initial[0].min(), case.initial[0].max()) == (lowest, -lowest - 1)


def test_infinity_never_meets_a_zero_of_padding(processes):
    cases = catalog_cases(processes, "conv2d c=4 h=8 w=8 k=4 kernel=3 padding=1")
    data, weights = wide(cases)[Kind.INFINITE].initial.values()
    assert np.isinf(data).any() and np.isfinite(weights).all()


@T.prim_func(s_tir=True)
def overrun_on_large_inputs(x: T.Buffer((64,), "float32"), y: T.Buffer((64,), "float32")):
    for i in range(64):
        y[i] = x[i]
        if x[i] > 100:
            y[i] = x[i + 32]


def test_inputs_that_crash_the_reference_are_left_out(processes):
    cases = function_cases(processes, overrun_on_large_inputs)
    assert list(wide(cases))[:2] == [Kind.TINY, Kind.NEGATIVE]
    assert verdict_on(processes, cases, tvm.IRModule({"main": overrun_on_large_inputs})).ok


def requantised(nudge=0.0, skipped=0, last=0):
    """A product of bytes, which is scaled and rounded. The arguments plant faults."""

    def compute(x, weights, scale):
        k = te.reduce_axis((skipped, 256), "k")
        total = te.compute(
            (64, 48),
            lambda i, j: te.sum(x[i, k].astype("int32") * weights[k, j].astype("int32"), k),
        )

        def level(i, j):
            rounded = te.round(total[i, j].astype("float32") * scale[j] + nudge)
            rounded += tvm.tirx.Select(tvm.tirx.all(j == 47, i > 55), float(last), 0.0)
            return tvm.tirx.max(tvm.tirx.min(rounded, 127.0), -128.0).astype("int8")

        return te.compute(total.shape, level)

    return traced(compute, ((64, 256), "uint8"), ((256, 48), "int8"), (48,))


def test_a_level_may_differ_by_one_step_only_at_a_tie(processes):
    cases = function_cases(processes, requantised())
    ordinary = load_cases(cases)[1][0]
    assert ordinary.tolerance[3].max() == 1 and ordinary.tolerance[3].mean() < 0.02
    for nudge in (1e-3, -1e-3):
        assert (verdict := verdict_on(processes, cases, requantised(nudge))).ok, verdict.cause
    for wrong in (requantised(nudge=0.05), requantised(skipped=1), requantised(last=1)):
        assert verdict_on(processes, cases, wrong).status == "wrong"
