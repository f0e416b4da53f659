"""The operators that take levels together with their scales: the standard's, and ONNX Runtime's."""

import numpy as np
from tvm import relax

from . import tensors
from .integers import integer_convolution, integer_matmul, per_row
from .levels import Dequantized, Term, dequantized, product_of, quantize
from .node import CONVERTERS, Node, converts
from .quantized import by_channel, quantize_dynamically
from .reductions import reduce
from .tensors import Tensor, call, cast, dtype, rank, total_of, widened


def _term(node: Node, place: int) -> Term:
    """The input at `place`, which its scale and zero point follow."""
    return Term(node.input(place), widened(node.input(place + 1)), node.optional(place + 2))


def _dequantized(node: Node, place: int) -> Tensor:
    return Dequantized((_term(node, place),)).tensor()


def _scaled(total: Tensor, first: Tensor, second: Tensor) -> Dequantized:
    return dequantized(total, product_of(widened(first), widened(second)))


def _quantized(node: Node, x: Tensor | Dequantized, place: int, like: Tensor) -> Tensor:
    return quantize(x, node.input(place), node.optional(place + 1, np.zeros((), dtype(like))))


@converts("com.microsoft.QLinearAdd")
def _add(node: Node) -> Tensor:
    return _quantized(node, Dequantized((_term(node, 0), _term(node, 3))), 6, node.input())


@converts("com.microsoft.QLinearMul")
def _multiply(node: Node) -> Tensor:
    result = call(relax.op.multiply, _dequantized(node, 0), _dequantized(node, 3))
    return _quantized(node, result, 6, node.input())


@converts("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def _activation(node: Node) -> Tensor:
    result = CONVERTERS[node.operator.removeprefix("QLinear")](
        node.with_first(_dequantized(node, 0))
    )
    return _quantized(node, result, 3, node.input())


@converts("com.microsoft.QLinearSoftmax")
def _softmax(node: Node) -> Tensor:
    x, opset = _dequantized(node, 0), node.attribute("opset")
    # Its default axis is the last in every opset. That is the standard's only from 13 on.
    inner = node.with_first(x, opset=13 if node.attribute("axis", -1) == -1 else opset)
    return _quantized(node, CONVERTERS["Softmax"](inner), 3, node.input())


@converts("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def _average_pool(node: Node) -> Tensor:
    x, is_last = _dequantized(node, 0), node.attribute("channels_last", 0)
    x = tensors.move_axis(x, rank(x) - 1, 1) if is_last else x
    if "Global" in node.operator:
        x = reduce("ReduceMean", x, range(2, rank(x)), keep=True)
    else:
        x = CONVERTERS["AveragePool"](node.with_first(x))
    return _quantized(node, tensors.move_axis(x, 1, -1) if is_last else x, 3, node.input())


@converts("com.microsoft.QLinearConcat")
def _concat(node: Node) -> Tensor:
    parts = [_dequantized(node, place) for place in range(2, len(node.given), 3)]
    return _quantized(node, tensors.concatenate(parts, node.attribute("axis")), 0, node.input(2))


@converts("com.microsoft.QLinearWhere")
def _where(node: Node) -> Tensor:
    result = call(relax.op.where, node.input(0), _dequantized(node, 1), _dequantized(node, 4))
    return _quantized(node, result, 7, node.input(1))


@converts("QLinearMatMul")
def _matmul(node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs()
    total = integer_matmul(a, per_row(a_zero), b, b_zero)
    result = _scaled(total, per_row(a_scale), b_scale)
    return quantize(result, widened(per_row(scale)), per_row(zero))


@converts("QLinearConv")
def _conv(node: Node) -> Tensor:
    x, x_scale, x_zero, weights, w_scale, w_zero, scale, zero = node.inputs()[:8]
    total, bias = integer_convolution(node, x, x_zero, weights, w_zero), node.optional(8)
    total = total_of(total, None if bias is None else by_channel(bias, total))
    return quantize(_scaled(total, x_scale, by_channel(w_scale, total)), widened(scale), zero)


@converts("com.microsoft.QGemm")
def _gemm(node: Node) -> Tensor:
    a, b = (
        tensors.transpose(node.input(place), [1, 0] if node.attribute(name, 0) else [0, 1])
        for place, name in ((0, "transA"), (3, "transB"))
    )
    total = total_of(integer_matmul(a, node.input(2), b, node.input(5)), node.optional(6))
    scale = product_of(node.input(1), tensors.scalar(node.attribute("alpha", 1), node.input(1)))
    result = _scaled(total, scale, node.input(4))
    return result.tensor() if node.optional(7) is None else _quantized(node, result, 7, a)


def _in_floats(total: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """As a quantiser spells it out, so that products which share an input can be joined."""
    scale = product_of(widened(first), widened(second))
    return call(relax.op.multiply, cast(total, "float32"), scale)


@converts("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_float(node: Node) -> Tensor:
    a, b, a_scale, b_scale = (node.input(place) for place in range(4))
    total = integer_matmul(a, node.optional(4), b, node.optional(5))
    return total_of(cast(_in_floats(total, a_scale, b_scale), dtype(a_scale)), node.optional(6))


@converts("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(node: Node) -> Tensor:
    levels, scale, zero = quantize_dynamically(node.input())
    total = integer_matmul(levels, zero, node.input(1), node.optional(3))
    return total_of(_in_floats(total, scale, node.input(2)), node.optional(4))
