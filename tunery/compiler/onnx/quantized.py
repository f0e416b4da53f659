"""QuantizeLinear and DequantizeLinear, and the operators that can work on their levels."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import te, tirx

from ..tir.attributes import QUANTISER
from ..tir.scalars import number
from . import tensors
from .few_bits import times_packed
from .integers import integer_convolution, integer_matmul
from .levels import BYTES, Dequantized, Term, by_element, dequantized, product_of, quantize, rounded
from .node import Node, converts, converts_levels, dtype_named
from .tensors import Tensor, axis_of, cast, dtype, is_known, rank, reshape, shape

_UINT8 = 2  # as ONNX numbers it
# A sum of no more products of bytes than this cannot overflow 32 bits.
LONGEST_SUM = 1 << 15
_ENDS = te.comm_reducer(
    lambda old, new: (tirx.min(old[0], new[0]), tirx.max(old[1], new[1])),
    lambda *dtypes: tuple(tirx.const(0, each) for each in dtypes),
)


def _spread(parameter: Tensor, x: Tensor, node: Node) -> Tensor:
    """A scale or zero point of a tensor or of an axis, shaped to broadcast against `x`."""
    axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)
    if math.prod(shape(parameter)) == 1:
        return reshape(parameter, [])
    if block:
        return parameter
    axis = axis_of(axis, rank(x))
    return reshape(parameter, tensors.replaced([1] * rank(x), axis, -1))


def _block_of(node: Node, x: Tensor) -> tuple[int, int] | None:
    block = node.attribute("block_size", 0)
    return (axis_of(node.attribute("axis", 1), rank(x)), block) if block else None


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(node: Node) -> Tensor:
    code, precision = node.attribute("output_dtype", 0), node.attribute("precision", 0)
    node.attribute("saturate", 1)  # applies only to 8-bit floats, which are refused
    scale, zero = node.input(1), node.optional(2, np.zeros((), dtype_named(code or _UINT8)))
    scale = cast(scale, dtype_named(precision)) if precision else scale
    tensors.checked_dtype(dtype(zero))
    is_whole = math.prod(shape(scale)) == math.prod(shape(zero)) == 1
    x = given if is_whole and isinstance(given := node.deferred(0), Dequantized) else node.input()
    scale, zero = (_spread(each, x, node) for each in (scale, zero))
    if not is_whole and (block := _block_of(node, x)):
        scale, zero = (by_element(y, x, *block) if rank(y) else y for y in (scale, zero))
    return quantize(x, scale, zero)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(node: Node) -> Dequantized:
    x, scale, code = node.input(), node.input(1), node.attribute("output_dtype", 0)
    if "float" in dtype(x) or dtype(x).endswith("int2"):
        raise tensors.UnsupportedError(f"the type {dtype(x)} is not supported")
    zero = None if (zero := node.optional(2)) is None else _spread(zero, x, node)
    term = Term(x, cast(_spread(scale, x, node), "float32"), zero)
    return Dequantized((term,), dtype_named(code) if code else dtype(scale), _block_of(node, x))


def quantize_dynamically(x: Tensor) -> list[Tensor]:
    """The levels, the scale and the zero point that cover a tensor's range, and 0."""

    def build(data: Any) -> list[Any]:
        def ends(name: str, lows: Any, highs: Any, kept: int) -> Any:
            def element(*at: Any) -> Any:
                axes = [te.reduce_axis((0, n), "step") for n in list(lows.shape)[kept:]]
                pair = lows(*at, *axes), highs(*at, *axes)
                return _ENDS(pair, axes) if axes else pair

            return te.compute(list(lows.shape)[:kept], element, name)

        def step() -> Any:
            width = tirx.max(high(), nought) - tirx.min(low(), nought)
            return tirx.Select(width > nought, width / number(255, width), number(1, width))

        def origin() -> Any:
            return rounded(-tirx.min(low(), nought) / scale(), nought, "uint8")

        def level(*at: Any) -> Any:
            return rounded(data(*at) / scale(), zero().astype("float32"), "uint8")

        # Row by row first, so that threads share the work and both ends come from one pass.
        nought, rows = tirx.const(0, "float32"), max(rank(x) - 1, 0)
        lows, highs = ends("row_ends", data, data, rows)
        low, high = ends("ends", lows, highs, 0)
        scale = te.compute([], step, "scale")
        zero = te.compute([], origin, "zero")
        return [scale, zero, te.compute(data.shape, level, "levels")]

    scale, zero, levels = tensors.stages(
        "quantize", build, x, pattern=tensors.OPAQUE, attributes={QUANTISER: True}
    )
    return [levels, scale, zero]


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(node: Node) -> Any:
    return NotImplemented if is_known(x := node.input()) else quantize_dynamically(x)


def _bytes_in(node: Node, place: int) -> Term | None:
    value = node.deferred(place)
    is_plain = isinstance(value, Dequantized) and value.dtype == "float32"
    term = value.only_term if is_plain else None
    return term if term and dtype(term.levels) in BYTES else None


def _is_short(depth: Any) -> bool:
    return not isinstance(depth, int) or depth <= LONGEST_SUM


def _sum_of(*parts: Dequantized | Tensor | None) -> Dequantized:
    """A tensor among the parts is a term with a scale of 1."""
    terms: list[Term] = []
    for part in (each for each in parts if each is not None):
        terms += part.terms if isinstance(part, Dequantized) else [Term(part, np.ones((), "f4"))]
    return Dequantized(tuple(terms))


def product_of_terms(a: Term, b: Term) -> Dequantized:
    total = integer_matmul(a.levels, a.zero, b.levels, b.zero)
    return dequantized(total, product_of(a.scale, b.scale))


def _can_multiply(a: Term | None, b: Term | None) -> bool:
    """Only a scale that stays the same along the sum can be taken out of it."""
    if not (a and b) or min(rank(a.levels), rank(b.levels)) < 2:
        return False
    is_apart = rank(a.levels) - 1 not in a.varies_along()
    return is_apart and rank(b.levels) - 2 not in b.varies_along() and _is_short(shape(b[0])[-2])


@converts_levels("MatMul")
def _matmul(node: Node) -> Any:
    a, b, weights = _bytes_in(node, 0), _bytes_in(node, 1), node.deferred(1)
    if a and b and _can_multiply(a, b):
        return product_of_terms(a, b)
    result = times_packed(node.input(0), weights) if isinstance(weights, Dequantized) else None
    return NotImplemented if result is None else result


def _transposed(term: Term, order: list[int]) -> Term:
    return Term(*(x if x is None or not rank(x) else tensors.transpose(x, order) for x in term))


@converts_levels("Gemm")
def _gemm(node: Node) -> Any:
    a, b = (
        _transposed(term, [1, 0]) if term and node.attribute(name, 0) else term
        for term, name in ((_bytes_in(node, 0), "transA"), (_bytes_in(node, 1), "transB"))
    )
    are_plain = node.attribute("alpha", 1) == node.attribute("beta", 1) == 1
    if not (a and b and are_plain and _can_multiply(a, b)):
        return NotImplemented
    return _sum_of(product_of_terms(a, b), node.optional(2))


@converts_levels("Conv")
def _conv(node: Node) -> Any:
    x, weights, bias = _bytes_in(node, 0), _bytes_in(node, 1), node.optional(2)
    if not (x and weights) or x.varies_along() or weights.varies_along() - {0}:
        return NotImplemented
    if not _is_short(math.prod(shape(weights.levels)[1:])):
        return NotImplemented
    total = integer_convolution(node, x.levels, x.zero, weights.levels, weights.zero)
    scale = by_channel(product_of(x.scale, weights.scale), total)
    return _sum_of(dequantized(total, scale), None if bias is None else by_channel(bias, total))


def by_channel(values: Tensor, image: Tensor) -> Tensor:
    """One value or one for each channel. Known ones are spread, so both give one function."""
    values = np.resize(values, shape(image)[1]) if is_known(values) else values
    return reshape(values, [1, -1] + [1] * (rank(image) - 2))


@converts_levels("Add")
def _add(node: Node) -> Any:
    """Only a sum of two, since a chain of them would be computed again at each step."""
    parts = node.deferred(0), node.deferred(1)
    terms = [x.terms for x in parts if isinstance(x, Dequantized) and not x.block]
    is_plain = len(terms) == 2 and {each.dtype for each in parts} == {"float32"}
    varying = [term for each in terms for term in each if not is_known(term.levels)]
    return _sum_of(*parts) if is_plain and 1 <= len(varying) <= 2 else NotImplemented


@converts_levels("Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Squeeze", "Unsqueeze")
def _on_levels(node: Node) -> Any:
    """An operator that only moves or picks elements does so with the narrow ones."""
    given = node.deferred(0)
    term = given.only_term if isinstance(given, Dequantized) else None
    if not term or node.wants(1) or dtype(term.levels) not in BYTES or term.varies_along():
        return NotImplemented
    if node.operator == "MaxPool" and not (is_known(term.scale) and term.scale > 0):
        return NotImplemented
    other = copy.copy(node)
    other.given = [term.levels, *node.given[1:]]
    result = other.convert()
    levels = result[0] if isinstance(result, list) else result
    return replace(given, terms=(term._replace(levels=levels),))


@converts_levels("Transpose")
def _transpose(node: Node) -> Any:
    given = node.deferred(0)
    if given.terms[1:] or dtype(given.terms[0].levels) == "int32":
        return NotImplemented
    [term], block = given.terms, given.block
    order = node.attribute("perm", list(range(rank(term.levels)))[::-1])
    block = block and (order.index(block[0]), block[1])
    return replace(given, terms=(_transposed(term, order),), block=block)
