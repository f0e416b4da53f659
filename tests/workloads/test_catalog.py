import itertools

import numpy as np
import pytest
from pydantic import ValidationError

from tests.kernels import assert_matches_numpy, inputs_for, run
from tests.support import operator, request
from tunery.core.errors import InvalidError
from tunery.core.problems import problems_of
from tunery.tvm_compat.compiler import as_looked_up
from tunery.workloads.catalog import OPERATORS, parse_workload
from tunery.workloads.pointwise import FUNCTIONS

EXAMPLES = [
    "matmul m=3 n=5 k=7",
    "matmul m=3 n=5 k=7 batch=2 transpose_a=true bias=true activation=gelu",
    "matmul m=3 n=5 k=700 transpose_b=true activation=silu dtype=float16",
    "conv2d c=4 h=9 w=8 k=6 kernel=3x2 stride=2x1 padding=1,0,2,1 groups=2 bias=true",
    "conv2d n=2 c=3 h=9 w=8 k=5 kernel=3 dilation=2 layout=NHWC bias=true activation=tanh",
    "matmul m=3 n=5 k=700 dtype=int8 bias=true activation=relu",
    "matmul m=3 n=5 k=7 dtype=int4",
    "conv2d n=7 c=3 h=6 w=5 k=4 kernel=3x2 padding=1 layout=HWNC bias=true",
    "conv2d c=5 h=6 w=5 k=3 kernel=3 padding=1 dtype=int4",
    "conv1d c=4 w=19 k=6 kernel=4 stride=3 padding=2,1 groups=2 layout=NWC dtype=int8",
    "conv3d c=2 d=4 h=5 w=6 k=3 kernel=2,3,1 stride=1,2,2 padding=1,0,2 bias=true",
    "conv2d_transpose c=3 h=4 w=5 k=2 kernel=3,4 stride=2,3 padding=1,0,2,1 bias=true",
    "conv2d_transpose c=3 h=4 w=5 k=2 kernel=2,1 stride=2 output_padding=1,3 layout=NHWC",
    "max_pool2d c=3 h=9 w=8 kernel=3,2 stride=2,1 dilation=1,2 padding=1 dtype=float16",
    "avg_pool2d n=2 c=3 h=9 w=8 kernel=3 stride=2 padding=1 layout=NHWC",
    *(f"softmax shape=2,3,17 dtype={dtype}" for dtype in ("float16", "float32", "float64")),
    "avg_pool2d c=3 h=9 w=8 kernel=3,2 padding=1 dtype=uint8",
    "avg_pool2d c=32 h=10 w=5 kernel=3,2 layout=nhwc-8h2w32c2w",
    "layer_norm shape=3,17 epsilon=0.1",
    "rms_norm shape=17 dtype=float16",
    *(f"{op} shape=3,17 dtype=bf16" for op in ("softmax", "layer_norm", "elementwise")),
    "reduce shape=3,17 axes=1 function=max dtype=bf16",
    "max_pool2d c=3 h=9 w=8 kernel=3 padding=1 dtype=bf16",
    "attention heads=4 kv_heads=2 queries=5 keys=7 head_dim=6 causal=true mask=true",
    *(f"rope heads=2 length=5 head_dim=6 interleaved={flag}" for flag in ("true", "false")),
    "transpose shape=2,3,4 axes=1,-1,0",
    "decode_transpose k=47 n=5 bits=3 group_size=40 zero_point=true",
    "decode_matmul m=2 k=40 n=5 bits=8 group_size=16",
    "reduce shape=3x4x5 axes=0,-1 function=mean keepdims=true",
    "reduce shape=3x4x5 axes=1 function=min dtype=float16",
    "reduce shape=3x4x5 function=max",
    "reduce shape=3x4 axes=[]",
    "reduce shape=[] function=mean",
    "elementwise shape=[] dtype=float64",
    *(f"elementwise shape=2x3 function={name}" for name in FUNCTIONS),
]


@pytest.mark.parametrize("words", EXAMPLES)
def test_function_and_reference_agree(words):
    workload = operator(words)
    function = workload.prim_func()
    shapes = [tuple(map(int, parameter.shape)) for parameter in function.params]
    assert shapes == [tensor.shape for tensor in workload.tensors()]
    needs_positive = words.endswith(("log", "sqrt", "divide"))
    assert_matches_numpy(workload, as_looked_up(function), low=0.1 if needs_positive else -1)


@pytest.mark.slow
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "words",
    [
        *(words for words in EXAMPLES if "int" not in operator(words).inputs()[0].dtype),
        "max_pool2d c=2 h=9 w=8 kernel=5 padding=2",
        "reduce shape=9,70 axes=1 function=max dtype=float64",
        "reduce shape=2,9 axes=0 function=min",
    ],
)
def test_nan_and_infinities_come_out_as_in_numpy(words, special):
    workload = operator(words)
    inputs = inputs_for(workload)
    data = inputs[0].reshape(-1)
    data[: data.size // 3] = data[-1] = special  # whole rows and windows, and one alone
    with np.errstate(all="ignore"):
        expected = workload.exact_reference(*inputs)
    actual = run(as_looked_up(workload.prim_func()), inputs)
    np.testing.assert_allclose(actual.astype("float64"), expected, rtol=2e-3, atol=2e-2)


def test_convolution_reference_follows_the_definition():
    workload = operator(
        "conv2d n=2 c=4 h=7 w=6 k=6 kernel=2x3 stride=2x1 dilation=1x2 padding=1,2,0,1 groups=2"
    )
    data, weight = (array.astype("float64") for array in inputs_for(workload))
    expected = np.zeros((2, 6, 4, 5))
    for (n, k, y, x), (c, dy, dx) in itertools.product(np.ndindex(2, 6, 4, 5), np.ndindex(2, 2, 3)):
        row, column = 2 * y + dy - 1, x + 2 * dx - 2
        if 0 <= row < 7 and 0 <= column < 6:
            expected[n, k, y, x] += data[n, k // 3 * 2 + c, row, column] * weight[k, c, dy, dx]
    np.testing.assert_allclose(workload.reference(data, weight), expected)


def test_transposed_convolution_is_the_adjoint_of_convolution():
    window = "kernel=3,4 stride=2,3 padding=1,0,2,1"
    forward = operator(f"conv2d c=2 h=8 w=15 k=3 {window}")
    backward = operator(f"conv2d_transpose c=3 h=5 w=5 k=2 {window}")
    x, weight = inputs_for(forward)
    y, _ = inputs_for(backward)
    there, back = forward.exact_reference(x, weight), backward.exact_reference(y, weight)
    assert (there * y).sum() == pytest.approx((back * x).sum())


def test_packed_weights_have_their_first_code_in_the_lowest_bits():
    decode = operator("decode_transpose k=4 n=1 bits=4 group_size=2")
    packed, scale = np.uint32([[0xF801]]), np.float32([[1], [10]])
    assert run(as_looked_up(decode.prim_func()), [packed, scale]).tolist() == [[-7, -8, 0, 70]]


def test_int4_is_signed_and_has_its_first_value_in_the_low_bits():
    product = operator("matmul m=1 n=2 k=1 dtype=int4")
    a, b = np.uint8([[0x03]]), np.uint8([[0x78]])
    assert run(as_looked_up(product.prim_func()), [a, b]).tolist() == [[-24, 21]]


def test_softmax_is_accurate_over_its_whole_range():
    softmax = operator("softmax shape=4,4000")
    x = np.tile(np.linspace(-86, 0, 4000, dtype="float32"), (4, 1))
    x[1, :4] = -np.inf, -1e30, -1e4, -200
    x[2] = np.round(x[2]) + 1e4
    x[3, 7] = np.nan
    actual, expected = run(as_looked_up(softmax.prim_func()), [x]), softmax.exact_reference(x)
    np.testing.assert_allclose(actual, expected, rtol=5e-6, atol=1e-40)
    assert not actual[1, :4].any()


def test_values_may_be_typed_as_people_type_them():
    clean = {"op": "conv2d", "c": 3, "h": 8, "w": 8, "k": 4, "kernel": [3, 3], "dtype": "float16"}
    typed = {
        "Op": " Conv2D",
        "C": "3",
        "h": 8.0,
        "w": 8,
        "k": 4,
        "kernel": "3 x 3",
        "dtype": "FP16",
    }
    assert parse_workload(typed | {"layout": "nchw"}) == parse_workload(clean)


@pytest.mark.parametrize("name", OPERATORS)
def test_title_is_words_that_give_the_same_operator(name):
    workload = parse_workload(OPERATORS[name].example())
    assert operator(workload.title()) == workload


MATMUL = {"op": "matmul", "m": 4, "n": 4, "k": 4}
BLOCKED = {"op": "max_pool2d", "c": 4, "h": 5, "w": 5, "kernel": 3, "layout": "nhwc-8h2w32c2w"}
CONV = {"op": "conv2d", "c": 4, "h": 5, "w": 5, "k": 4, "kernel": 3}


@pytest.mark.parametrize(
    ("workload", "field", "cause"),
    [
        (MATMUL | {"m": 0}, "workload.m", "greater than or equal to 1 (got 0)"),
        (MATMUL | {"k": -3}, "workload.k", "(got -3)"),
        (MATMUL | {"k": 2.5}, "workload.k", "integer"),
        (MATMUL | {"k": True}, "workload.k", "should be a number"),
        (MATMUL | {"M": 4}, "workload.m", "given twice"),
        (MATMUL | {"op": "matmull"}, "workload.op", "unknown operator 'matmull'"),
        ({"m": 4}, "workload.op", "name an operator"),
        ({"op": "matmul", "m": 4, "n": 4}, "workload.k", "give it a value"),
        (MATMUL | {"baias": True}, "workload.baias", "did you mean bias?"),
        (MATMUL | {"dtype": "float99"}, "workload.dtype", "float99"),
        (MATMUL | {"dtype": "float"}, "workload.dtype", "float32 or float64"),
        (CONV | {"kernel": 7}, "workload.kernel", "larger than its input"),
        (CONV | {"dilation": 3}, "workload.kernel", "spans 7x7"),
        (CONV | {"padding": [1, 2, 3]}, "workload.padding", "give 1 or 2 or 4 numbers, not 3"),
        (MATMUL | {"dtype": "int8", "activation": "gelu"}, "workload.activation", "only"),
        ({"op": "softmax", "shape": []}, "workload.shape", "at least 1"),
        ({"op": "transpose", "shape": [2, 3], "axes": [0, 0]}, "workload.axes", "once"),
        ({"op": "decode_transpose", "k": 8, "n": 8, "bits": 5}, "workload.bits", "3, 4 or 8"),
        (BLOCKED | {"kernel": 6}, "workload.kernel", "larger than its input"),
        (BLOCKED | {"padding": 1}, "workload.padding", "padded beforehand"),
        (BLOCKED | {"output_layout": "n11c-1024c"}, "workload.output_layout", "this one is 3x3"),
        (BLOCKED | {"output_layout": "nhwc"}, "workload.output_layout", "in nhwc-8h2w32c2w or"),
        (CONV | {"groups": 3}, "workload.groups", "must divide"),
        (CONV | {"stride": [1, 0]}, "workload.stride.1", "(got 0)"),
        ({"op": "elementwise", "shape": [4, 0]}, "workload.shape.1", "(got 0)"),
        ({"op": "elementwise", "shape": "1,024"}, "workload.shape", "ambiguous"),
        ({"op": "reduce", "shape": [4], "axes": [1]}, "workload.axes", "out of range"),
        ({"op": "reduce", "shape": [4], "axes": [0, -1]}, "workload.axes", "twice"),
    ],
)
def test_bad_workload_names_the_field_and_the_cause(workload, field, cause):
    with pytest.raises(ValidationError) as caught:
        request(workload)
    problem = problems_of(caught.value.errors())[0]
    assert problem.field == field
    assert cause in problem.cause


def test_size_limits():
    request(MATMUL).check_size(192)
    with pytest.raises(InvalidError, match="memory, past the limit"):
        request(MATMUL).check_size(191)
    with pytest.raises(InvalidError, match="operations, past the limit"):
        request(CONV | {"h": 9000, "w": 9000, "kernel": 2000}).check_size(1 << 40)
