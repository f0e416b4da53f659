"""Recognises a product with weights of a few bits, which are stored in words along the sum."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import PrimFunc

from .evaluation import UnknownValueError, evaluate
from .nests import Axis
from .nodes import fixed, loads_in, uses
from .outline import DeclinedError, Outline, read_nests, runs_along, uncast

NOT_QUANTISED = "the function is no product with weights of 4 or 8 bits, in words along the sum"


@dataclass(frozen=True)
class QuantisedProduct:
    """out[rows, column] = the sum over depth of data * (a code in `word` - zero) * scale."""

    outline: Outline
    rows: list[Axis]
    column: Axis
    depth: Axis
    data: Any
    word: Any
    zero: Any
    scale: Any
    bits: int
    group: int


def read_quantised_product(function: PrimFunc, longest_group: int) -> QuantisedProduct:
    """A group that is longer than `longest_group` counts as several."""
    nests = read_nests(function)
    sums = [nest for nest in nests if nest.reduced]
    if len(sums) != 1 or len((nest := sums[0]).reduced) != 1 or not (factors := nest.factors()):
        raise DeclinedError(NOT_QUANTISED)
    (data, weight), [depth] = factors, nest.reduced
    if not (decoding := read_decoding(weight)) or not nest.spatial or nest.start.value:
        raise DeclinedError(NOT_QUANTISED)
    (code, bits, zero, scale), (*rows, column) = decoding, nest.spatial
    word = (shifted := uncast(code).a).a
    if uses(data, column.variable) or any(uses(weight, axis.variable) for axis in rows):
        raise DeclinedError(NOT_QUANTISED)
    if not isinstance(word, tvm.ir.TensorLoad) or not runs_along(weight, column.variable):
        raise DeclinedError(NOT_QUANTISED)
    if None in (fixed(depth.extent), fixed(column.extent)):
        raise DeclinedError("the size of its weights varies")
    group = _group_of(depth, bits, shifted, [zero, scale], longest_group)
    outline = Outline.around(function, nests, nest)
    return QuantisedProduct(outline, rows, column, depth, data, word, zero, scale, bits, group)


def read_decoding(weight: Expr) -> tuple[Any, int, Any, Any] | None:
    """From (code - zero) * scale, with a code that is cut from a word: it, its bits, and those."""
    if not isinstance(weight, tirx.Mul) or not isinstance(weight.a, tirx.Sub):
        return None
    masked = uncast(code := uncast(weight.a.a))
    if not isinstance(masked, tirx.BitwiseAnd) or not isinstance(masked.a, tirx.RShift):
        return None
    bits = {15: 4, 255: 8}.get(getattr(masked.b, "value", 0))
    casts = [str(each.ty.dtype) for each in (weight.a.a, code, masked.a.a)]
    is_usual = casts == ["float32", "int32", "uint32"]
    return (code, bits, weight.a.b, weight.b) if bits and is_usual else None


def _group_of(depth: Axis, bits: int, shifted: Expr, shared: list[Expr], longest: int) -> int:
    """The longest run of whole words over which the zero point and the scale stay the same."""
    steps, per_word = np.arange(int(depth.extent)), 32 // bits

    def values(expression: Expr) -> Any:
        return np.broadcast_to(evaluate(expression, {depth.variable: steps}), steps.shape)

    def stays(expression: Expr, run: int) -> bool:
        loads = loads_in(expression)
        indices = (i for load in loads for i in load.indices if uses(i, depth.variable))
        is_plain = isinstance(uncast(expression), tvm.ir.TensorLoad | tirx.FloatImm)
        return is_plain and not any(np.ptp(values(i).reshape(-1, run), 1).any() for i in indices)

    runs = [n for n in range(longest, 0, -per_word) if len(steps) % n == 0]
    try:
        is_in_order = np.array_equal(values(shifted.b), steps % per_word * bits)
        groups = [n for n in runs if all(stays(each, n) for each in shared)]
        if is_in_order and groups and stays(shifted.a, per_word):
            return groups[0]
    except UnknownValueError:
        pass
    raise DeclinedError("its groups are not whole words that divide the sum")
