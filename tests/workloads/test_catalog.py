import itertools

import numpy as np
import pytest
from pydantic import ValidationError

from tests.kernels import assert_matches_numpy, inputs_for
from tests.support import operator, request
from tunery.errors import InvalidError, problems_of
from tunery.tvm_compat import as_looked_up
from tunery.workloads.catalog import OPERATORS, parse_workload
from tunery.workloads.pointwise import FUNCTIONS


@pytest.mark.parametrize(
    "words",
    [
        "matmul m=3 n=5 k=7",
        "matmul m=3 n=5 k=7 batch=2 transpose_a=true bias=true activation=gelu",
        "matmul m=3 n=5 k=700 transpose_b=true activation=silu dtype=float16",
        "conv2d c=4 h=9 w=8 k=6 kernel=3x2 stride=2x1 padding=1,0,2,1 groups=2 bias=true",
        "conv2d n=2 c=3 h=9 w=8 k=5 kernel=3 dilation=2 layout=NHWC bias=true activation=tanh",
        "reduce shape=3x4x5 axes=0,-1 function=mean keepdims=true",
        "reduce shape=3x4x5 axes=1 function=min dtype=float16",
        "reduce shape=3x4x5 function=max",
        "reduce shape=3x4 axes=[]",
        "reduce shape=[] function=mean",
        "elementwise shape=[] dtype=float64",
        *(f"elementwise shape=2x3 function={name}" for name in FUNCTIONS),
    ],
)
def test_function_and_reference_agree(words):
    workload = operator(words)
    function = workload.prim_func()
    shapes = [tuple(map(int, parameter.shape)) for parameter in function.params]
    assert shapes == [tensor.shape for tensor in workload.tensors()]
    needs_positive = words.endswith(("log", "sqrt", "divide"))
    assert_matches_numpy(workload, as_looked_up(function), low=0.1 if needs_positive else -1)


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
        ({"m": 4}, "workload.op", "required"),
        ({"op": "matmul", "m": 4, "n": 4}, "workload.k", "required"),
        (MATMUL | {"baias": True}, "workload.baias", "did you mean bias?"),
        (MATMUL | {"dtype": "float99"}, "workload.dtype", "float99"),
        (MATMUL | {"dtype": "float"}, "workload.dtype", "float32 or float64"),
        (CONV | {"kernel": 7}, "workload.kernel", "larger than its input"),
        (CONV | {"dilation": 3}, "workload.kernel", "spans 7x7"),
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
