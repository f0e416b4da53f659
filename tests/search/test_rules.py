import math
import re
from random import Random

import numpy as np
import pytest
import tvm
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tvm import s_tir, te, topi

from tests import functions
from tests.functions import product, traced
from tests.kernels import AVX2, assert_matches_numpy, run, task_of
from tests.support import operator, random_arrays
from tunery.search.hardware import Cpu
from tunery.search.rules.base import DeclinedError
from tunery.search.rules.fused_rows import FusedRows
from tunery.search.rules.generic import Generic
from tunery.search.rules.packed_contraction import PackedContraction
from tunery.search.rules.registry import CPU_RULES
from tunery.search.rules.vector_loops import VectorLoops
from tunery.tvm_compat import build_library, nodes_of
from tunery.workloads.catalog import parse_workload

# One, primes, whole tiles, and one more or less than a tile.
EXTENTS = st.sampled_from([1, 2, 3, 7, 8, 13, 16, 17, 31, 48, 67])
DTYPES = st.sampled_from(["float32", "float32", "float16", "float64"])
CPUS = st.sampled_from([AVX2, AVX2, Cpu(3, 64, 32), Cpu(1, 16, 32), Cpu(8, 16, 16)])
SEEDS = st.integers(0, 2**16)
LAYOUTS = st.sampled_from(["NCHW", "NHWC"])
PACKED = {
    "k": EXTENTS | st.just(160),
    "n": EXTENTS,
    "bits": st.sampled_from([3, 4, 8]),
    "group_size": st.sampled_from([16, 40]),
    "zero_point": st.booleans(),
}
EPILOGUE = {"bias": st.booleans(), "activation": st.sampled_from(["none", "relu", "gelu"])}


def operators(name, **fields):
    described = st.fixed_dictionaries({"op": st.just(name), "dtype": DTYPES, **fields})
    return described.map(parse_workload)


def small(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


MATMULS = operators(
    "matmul",
    m=EXTENTS,
    n=EXTENTS,
    k=EXTENTS | st.sampled_from([130, 192]),
    batch=st.sampled_from([None, 1, 3]),
    transpose_a=st.booleans(),
    transpose_b=st.booleans(),
    **EPILOGUE,
)
CONVOLUTIONS = st.sampled_from(
    [(1, 3, 17), (1, 1, 8), (2, 4, 6), (3, 6, 24), (5, 5, 5), (1, 20, 9)]
).flatmap(
    lambda channels: operators(
        "conv2d",
        n=st.integers(1, 2),
        groups=st.just(channels[0]),
        c=st.just(channels[1]),
        k=st.just(channels[2]),
        h=st.integers(5, 12),
        w=st.sampled_from([5, 8, 11, 16, 18]),
        kernel=small(1, 3),
        stride=small(1, 2),
        dilation=small(1, 2),
        padding=small(0, 2),
        layout=LAYOUTS,
        **EPILOGUE,
    )
)
OTHER_PRODUCTS = st.one_of(
    operators("matmul", m=EXTENTS, n=EXTENTS, k=EXTENTS, bias=st.booleans(), dtype=st.just("int8")),
    operators("decode_matmul", m=st.sampled_from([1, 1, 9]), **PACKED),
    operators("conv1d", c=EXTENTS, w=st.integers(5, 40), k=EXTENTS, kernel=st.integers(1, 5)),
    operators(
        "conv3d",
        **dict.fromkeys("cdhwk", st.integers(2, 9)),
        kernel=st.integers(1, 2),
        padding=st.integers(0, 1),
    ),
    operators(
        "conv2d_transpose",
        **dict.fromkeys("chwk", st.integers(3, 9)),
        kernel=small(1, 4),
        stride=small(1, 3),
        padding=small(0, 1),
        layout=LAYOUTS,
        **EPILOGUE,
    ),
)
ROWS = st.lists(EXTENTS | st.sampled_from([64, 200]), min_size=1, max_size=3)
CHAINS = st.one_of(
    *(operators(name, shape=ROWS) for name in ("softmax", "layer_norm", "rms_norm")),
    *(
        operators(
            name,
            c=st.sampled_from([1, 3, 16]),
            h=st.integers(5, 17),
            w=st.sampled_from([5, 8, 16, 33]),
            kernel=small(2, 3),
            stride=small(1, 2),
            dilation=small(1, 2),
            padding=small(0, 1),
            layout=LAYOUTS,
        )
        for name in ("max_pool2d", "avg_pool2d")
    ),
)
TRANSPOSES = operators("transpose", shape=ROWS) | operators("decode_transpose", **PACKED)
SHAPES = st.lists(EXTENTS | st.just(131), max_size=3)
ELEMENTWISE = operators("elementwise", shape=SHAPES, function=st.sampled_from(["add", "sigmoid"]))
REDUCTIONS = SHAPES.filter(len).flatmap(
    lambda shape: operators(
        "reduce",
        shape=st.just(shape),
        axes=st.lists(st.sampled_from(range(len(shape))), unique=True, min_size=1),
        function=st.sampled_from(["mean", "max"]),
        keepdims=st.booleans(),
    )
)


def any_knobs(rule, random):
    """Unlike `sample`, this does not favour the knobs that look fast."""
    if not hasattr(rule, "choices"):
        return rule.mutate(rule.sample(random), random)
    for _ in range(5000):
        knobs = {name: random.choice(values) for name, values in rule.choices.items()}
        if math.isfinite(rule.estimate(knobs)):
            return knobs
    return rule.sample(random)


def check_rule(kind, workload, cpu, seed):
    try:
        rule = kind(task_of(workload.prim_func(), cpu))
    except DeclinedError as reason:
        assert str(reason)
        return
    knobs = rule.guesses()[0] if seed % 3 == 0 else any_knobs(rule, Random(seed))
    assert_matches_numpy(workload, rule.apply(knobs).mod)


@settings(max_examples=60)
@given(MATMULS, CPUS, SEEDS)
def test_packed_matmuls_match_numpy(workload, cpu, seed):
    check_rule(PackedContraction, workload, cpu, seed)


@settings(max_examples=50)
@given(CONVOLUTIONS, CPUS, SEEDS)
def test_packed_convolutions_match_numpy(workload, cpu, seed):
    check_rule(PackedContraction, workload, cpu, seed)


@settings(max_examples=40)
@given(OTHER_PRODUCTS, CPUS, SEEDS)
def test_other_packed_products_match_numpy(workload, cpu, seed):
    check_rule(PackedContraction, workload, cpu, seed)


@settings(max_examples=100)
@given(CHAINS | CONVOLUTIONS, CPUS, SEEDS)
def test_fused_rows_match_numpy(workload, cpu, seed):
    check_rule(FusedRows, workload, cpu, seed)


@settings(max_examples=100)
@given(CHAINS | TRANSPOSES | OTHER_PRODUCTS, CPUS, SEEDS)
def test_vector_loops_over_several_stages_match_numpy(workload, cpu, seed):
    check_rule(VectorLoops, workload, cpu, seed)


@pytest.mark.parametrize(
    "words", ["softmax shape=24,64", "max_pool2d c=4 h=17 w=17 kernel=3 stride=2 padding=1"]
)
def test_fused_rows_leave_one_loop_nest(words):
    rule = FusedRows(task_of(operator(words).prim_func()))
    assert isinstance(rule.apply(rule.guesses()[0]).mod["main"].body.block.body, tvm.tirx.For)


@settings(max_examples=100)
@example(operator("reduce shape=131x131"), Cpu(8, 16, 16), 0)  # more threads than shares
@given(MATMULS | CONVOLUTIONS | ELEMENTWISE | REDUCTIONS, CPUS, SEEDS)
def test_vector_loops_match_numpy(workload, cpu, seed):
    check_rule(VectorLoops, workload, cpu, seed)


@settings(max_examples=30)
@given(MATMULS | CONVOLUTIONS | ELEMENTWISE | REDUCTIONS, SEEDS)
def test_generic_samples_match_numpy(workload, seed):
    check_rule(Generic, workload, AVX2, seed)


def first_guess(function, **options):
    rule = PackedContraction(task_of(function, **options))
    return rule.apply(rule.guesses()[0]).mod


def test_contraction_is_found_by_structure_and_its_epilogue_is_fused():
    module = first_guess(functions.scaled_dense)
    x, weights, offset = random_arrays((53, 70), (41, 70), (41,))
    expected = np.maximum(x @ weights.T * 0.5 + offset, 0)
    np.testing.assert_allclose(run(module, [x, weights, offset]), expected, atol=1e-5)
    assert isinstance(module["main"].body.block.body, tvm.tirx.For), "one loop nest does it all"


def test_product_that_is_also_an_output_is_still_written():
    def both(a, b):
        total = product(a, b)
        return [topi.nn.relu(total), total]

    a, b = random_arrays((20, 9), (9, 33))
    relu = np.empty((20, 33), "float32")
    actual = run(first_guess(traced(both, a.shape, b.shape)), [a, b, relu])
    np.testing.assert_allclose(actual, a @ b, atol=1e-5)


def test_every_contraction_of_a_function_is_tiled():
    q, k, v = random_arrays((19, 16), (23, 16), (23, 24))
    module = first_guess(traced(functions.attention, q.shape, k.shape, v.shape))
    scores = np.exp(q @ k.T)
    expected = scores / scores.sum(axis=1, keepdims=True) @ v
    np.testing.assert_allclose(run(module, [q, k, v]), expected, atol=1e-5)
    names = [block.name_hint for block in nodes_of(module["main"].body, s_tir.SBlock)]
    assert sum(name.startswith("compute") and name.endswith("_update") for name in names) == 2


def test_integer_product_is_exact():
    a, b = (array.astype("int8") for array in 127 * np.array(random_arrays((35, 35), (35, 35))))
    function = traced(lambda a, b: product(a, b, "int32"), *[((35, 35), "int8")] * 2)
    assert (run(first_guess(function), [a, b]) == a.astype("int32") @ b).all()


def test_rules_decline_with_a_reason():
    with pytest.raises(DeclinedError, match="no block sums over two different tensors"):
        PackedContraction(task_of(traced(lambda x: topi.sum(x, axis=1), (8, 8))))
    loops_only = task_of(functions.running_sum_without_blocks)
    for kind in CPU_RULES:
        if not kind.last_resort:
            with pytest.raises(DeclinedError, match="block"):
                kind(loops_only)


def test_same_knobs_give_the_same_schedule():
    task = task_of(operator("matmul m=48 n=40 k=24").prim_func())
    for kind in (PackedContraction, VectorLoops, Generic):
        knobs = kind(task).sample(Random(5))
        tvm.ir.assert_structural_equal(kind(task).apply(knobs).mod, kind(task).apply(knobs).mod)


def test_knobs_from_another_release_are_not_trusted():
    rule = PackedContraction(task_of(operator("matmul m=48 n=40 k=24").prim_func()))
    assert rule.mutate({"rows": 99, "retired": 1}, Random(0)).keys() == rule.choices.keys()


def test_knobs_from_another_shape_are_made_to_fit():
    large, small = (
        PackedContraction(task_of(operator(words).prim_func()))
        for words in ("matmul m=600 n=900 k=5000", "matmul m=5 n=20 k=33")
    )
    knobs = large.guesses()[0]
    assert large.adapt(knobs) == knobs
    for fitted in [small.adapt(knobs), *small.neighbours(small.adapt(knobs))]:
        assert math.isfinite(small.estimate(fitted))
    assert all(
        sum(knobs[name] != step[name] for name in knobs) == 1 for step in large.neighbours(knobs)
    )
    assert len(large.neighbours(knobs)) > 5


X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "num-cores": 2}
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "num-cores": 2}


@pytest.mark.parametrize(
    ("target", "cpu", "multiply_add", "accumulators"),
    [
        (X86 | {"mcpu": "haswell"}, AVX2, r"vfmadd\d+ps.*(%ymm\d+)", 10),
        (X86 | {"mcpu": "skylake-avx512"}, Cpu(2, 64, 32), r"vfmadd\d+ps.*(%zmm\d+)", 16),
        (ARM | {"mcpu": "neoverse-n1"}, Cpu(2, 16, 32), r"fmla\s+(v\d+)\.4s", 16),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_first_guess_fills_the_targets_registers(target, cpu, multiply_add, accumulators):
    target = tvm.target.Target(target)
    function = traced(product, (384, 256), (256, 384))
    assembly = build_library(first_guess(function, cpu=cpu, target=target), target)
    loops = re.split(r"^\.LBB\w+:", assembly.inspect_source("asm"), flags=re.MULTILINE)
    kernel = max(loops, key=lambda loop: len(re.findall(multiply_add, loop)))
    body = re.split(r"\n\s+(?:j\w+|b\.\w+|cbnz)\s", kernel)[0]
    assert len(set(re.findall(multiply_add, body))) >= accumulators
    assert "Spill" not in body
    assert Generic(task_of(function, cpu, target)).guesses(), "it must not ask for intrinsics"


def test_gather_is_not_taken_for_an_operand():
    def gathered(table, ids, weights):
        k = te.reduce_axis((0, 8))
        return te.compute((4, 8), lambda i, j: te.sum(table[ids[i], k] * weights[k, j], axis=k))

    with pytest.raises(DeclinedError):
        PackedContraction(task_of(traced(gathered, (9, 8), ((4,), "int32"), (8, 8))))
