"""Products of bytes and of few bits are exact on every instruction, whatever their weights."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx
from tvm.target import Target, codegen

from tests.cpu.test_other_processors import NOT_IN_QEMU, PROCESSORS
from tests.cpu.test_other_processors import run as run_alone
from tests.kernels import HOST, run
from tests.support import operator
from tunery.compiler.kernels.cpu import multipliers
from tunery.compiler.kernels.cpu.choice import Variant, kernel_from
from tunery.compiler.kernels.cpu.families.product import PanelProduct
from tunery.compiler.kernels.cpu.machine import Cpu, cpu_of
from tunery.compiler.tir.attributes import CONSTANTS
from tunery.compiler.tir.decoded_products import rounded_product
from tunery.tvm_compat.compiler import build_library

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(11)
ROWS, COLUMNS = 9, 53


def bytes_case(dtype="uint8", depth=70):
    """Rows at both ends of the range, and columns from tiny to the worst for pmaddubsw."""
    limits = np.iinfo(dtype)
    x = RANDOM.integers(limits.min, limits.max, (ROWS, depth), dtype, endpoint=True)
    x[0], x[1] = limits.max, limits.min
    weights = np.clip(RANDOM.normal(size=(depth, COLUMNS)) * np.arange(COLUMNS), -128, 127)
    weights[:, -4:] = [127, -128, 65, -65]
    weights[:2, :3] = [[64, 65, -64], [64, 64, -65]]
    a, b = te.placeholder(x.shape, dtype), te.placeholder(weights.shape, "int8")
    k = te.reduce_axis((0, depth), "k")
    total = te.compute(
        (ROWS, COLUMNS), lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k)
    )
    function = te.create_prim_func([a, b, total], "int64").with_attr(CONSTANTS, [1])
    weights = weights.astype("int8")
    return function, [x, weights], x.astype("int32") @ weights.astype("int32")


def blocks_case(bits, block, has_zeros):
    depth, top = 3 * block, 2**bits - 1
    x = RANDOM.normal(size=(ROWS, depth)).astype("float32")
    x[0], x[1], x[2, :block] = 3, -3, 0
    codes = RANDOM.integers(top, size=(depth, COLUMNS), endpoint=True).astype("uint32")
    codes[:, 0] = top
    shifts = np.arange(0, 32, bits, dtype="uint32")[:, None]
    words = (codes.reshape(-1, 32 // bits, COLUMNS) << shifts).sum(1, "uint32")
    scale = RANDOM.normal(size=(3, COLUMNS)).astype("float32")
    zero = RANDOM.integers(top, size=scale.shape).astype("float32")
    inputs = [x, words, scale, *[zero] * has_zeros]
    given = [te.placeholder(each.shape, str(each.dtype)) for each in inputs]
    function = te.create_prim_func([*given, rounded_product(bits, block, *given)], "int64")
    blocks = x.reshape(ROWS, 3, block)
    peaks = np.abs(blocks).max(2, keepdims=True)
    rounded = np.rint(blocks * (127 / np.maximum(peaks, np.float32(1e-30)))) * (peaks / 127)
    weights = (codes - (zero.repeat(block, 0) if has_zeros else (top + 1) / 2)) * scale.repeat(
        block, 0
    )
    expected = rounded.reshape(ROWS, depth).astype("float64") @ weights
    return function.with_attr(CONSTANTS, list(range(1, len(inputs)))), inputs, expected.astype("f4")


CASES = {
    "unsigned": bytes_case(),
    "signed": bytes_case("int8", 64),
    "4 bits": blocks_case(4, 32, False),
    "4 bits in long blocks": blocks_case(4, 128, True),
    "8 bits": blocks_case(8, 64, True),
}


def written(function, target, cpu, **knobs):
    family = PanelProduct(function, target, cpu, {})
    kernel = kernel_from([Variant(family, family.guesses()[0] | knobs)])
    return tvm.IRModule({"main": kernel.with_attr("global_symbol", "main")}), family.unit.name


def assert_right(actual, expected):
    margin = 0 if expected.dtype == "int32" else 2e-6 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=margin)


@pytest.mark.parametrize(
    ("processor", "instructions"),
    [
        ("x86-64-v2", ["pmaddubsw"] * 4 + ["pmaddwd"]),
        ("haswell", ["vpmaddubsw"] * 4 + ["vpmaddwd"]),
        ("alderlake", ["vpdpbusd"] * 5),
        ("skylake-avx512", ["vpmaddubsw"] * 4 + ["vpmaddwd"]),
        ("cooperlake", ["vpdpbusd"] * 5),
        ("neoverse-n1", ["sdot"] * 5),
    ],
)
def test_each_processor_has_its_instruction(processor, instructions, tmp_path):
    """A kernel is only built if neither this CPU nor qemu can run it."""
    kind = PROCESSORS[processor]
    target = Target({"kind": "llvm", "mtriple": f"{kind}-linux-gnu", "mcpu": processor})
    needed = set(map(str, codegen.llvm_get_cpu_features(target))) & set(NOT_IN_QEMU)
    for (function, inputs, expected), name in zip(CASES.values(), instructions, strict=True):
        library = build_library(written(function, target, cpu_of(target))[0], target)
        assert name in library.inspect_source("asm")
        if all(codegen.target_has_features(feature, HOST) for feature in needed):
            arrays = [*inputs, np.full_like(expected, 77)]
            assert_right(run_alone(library, kind, not needed, arrays, tmp_path), expected)


def spelled_out(name, result, dtype, words, *first):
    """The x86 instructions as their manual defines them, in plain arithmetic on any CPU."""
    bits, kind = tvm.DataType(dtype).bits, tvm.DataType(result)
    lanes = kind.lanes * kind.bits // 32
    a, b = (tirx.reinterpret(f"int32x{lanes}", each) for each in words)

    def every(number):
        return tirx.Broadcast(tirx.const(number, "int32"), lanes)

    def signed(word, place):
        return word << every(32 - bits - place * bits) >> every(32 - bits)

    left = [signed(a, place) for place in range(32 // bits)]
    left = [each & every(255) for each in left] if bits == 8 else left
    terms = [each * signed(b, place) for place, each in enumerate(left)]
    if kind.bits == 32:
        return sum([*first, *terms[1:]], start=terms[0])
    pairs = (terms[0] + terms[1], terms[2] + terms[3])
    low, high = (tirx.max(tirx.min(x, every(2**15 - 1)), every(-(2**15))) for x in pairs)
    return tirx.reinterpret(result, low & every(0xFFFF) | high << every(16))


@pytest.mark.parametrize("processor", ["alderlake", "skylake-avx512", "cooperlake"])
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_that_qemu_cannot_run_are_right_with_emulated_instructions(
    processor, case, monkeypatch
):
    monkeypatch.setattr(multipliers, "_intrinsic", spelled_out)
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": processor})
    function, inputs, expected = CASES[case]
    module, _ = written(function, target, cpu_of(target), rows=2, vectors=2)
    assert_right(run(module, inputs), expected)


@pytest.mark.parametrize("tile", [(1, 4), (3, 3), (5, 1)])
def test_a_convolution_takes_its_halved_steps_at_the_right_pixels(tile):
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"})
    own = operator("conv2d c=10 h=7 w=9 k=37 kernel=3 padding=1 stride=2 layout=NHWC dtype=int8")
    inputs = [RANDOM.integers(-128, 128, each.shape, "int8") for each in own.inputs()]
    function = own.prim_func().with_attr(CONSTANTS, [1])
    module, unit = written(function, target, Cpu(2, 32, 16), rows=tile[0], vectors=tile[1])
    assert unit == "pmaddubsw"
    np.testing.assert_array_equal(run(module, inputs), own.exact_reference(*inputs))


def test_a_block_that_is_not_finite_spoils_its_own_row():
    function, (x, *weights), expected = CASES["4 bits"]
    x = x.copy()
    x[3, 5], x[4, 40] = np.nan, np.inf
    actual = run(written(function, HOST, cpu_of(HOST))[0], [x, *weights])
    assert not np.isfinite(actual[3:5]).any()
    assert_right(np.delete(actual, [3, 4], 0), np.delete(expected, [3, 4], 0))
