"""Recognises a product or a convolution, as a batch of matrices with rows and columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.target import Target
from tvm.tirx import PrimFunc

from ...tir.attributes import LARGE_WEIGHTS
from ...tir.nests import Axis, Nest
from ...tir.nodes import fixed, loads_in, nodes_of, uses
from ...tir.outline import DeclinedError, read_nests, stride_of, sum_of_products, uncast
from ...tir.quantised_product import read_decoding
from . import multipliers
from .machine import Cpu
from .multipliers import Multiplier
from .outline import CpuOutline

SUM_DTYPES = "float32", "float64", "int32", "int64"
# Some instruction takes several of these in each 32-bit word.
IN_WORDS = "int8", "uint8", "bfloat16"
# A convolution whose groups have fewer filters than this is no product of matrices.
SMALLEST_GROUP = 4
# The integer sum of a longer block may have more digits than a float32.
LONGEST_BLOCK = 512


class Blocks(NamedTuple):
    """Each term is left * left_scale * (right - zero) * scale. The sum's first axis picks those."""

    bits: int  # of the codes on the right
    left_scale: Any
    zero: Any
    scale: Any


@dataclass(frozen=True)
class Product:
    """out[batch, rows, column] = the sum over depth of left[batch, rows] * right[batch, column]."""

    outline: CpuOutline
    left: Any  # a load, as `right` is, or else a formula in the dtype of the sums
    right: Any
    batch: list[Axis]
    rows: list[Axis]
    column: Axis
    depth: list[Axis]  # the last is the innermost
    blocks: Blocks | None = None

    @property
    def dtypes(self) -> tuple[str, str, str]:
        return (
            str(self.left.ty.dtype),
            str(self.right.ty.dtype),
            str(self.outline.main.buffer.dtype),
        )

    @property
    def has_constant_columns(self) -> bool:
        is_stored = _is_load(self.right) or self.blocks
        return bool(is_stored) and self.outline.is_constant(loads_in(self.right)[0].source)

    def multiplier(self, target: Target, cpu: Cpu) -> Multiplier:
        (left, right, total), lanes = self.dtypes, cpu.lanes("float32")
        if self.blocks:
            size = int(self.depth[-1].extent)
            wide, total = multipliers.for_codes(self.blocks.bits, size, target, lanes), "int32"
        else:
            may_halve = (
                self.has_constant_columns and LARGE_WEIGHTS not in self.outline.function.attrs
            )
            wide = multipliers.for_operands(left, right, target, lanes, may_halve)
        if wide and wide.dtype == total and self.word_axis is not None:
            return wide
        return multipliers.plain(total, cpu.lanes(total))

    @property
    def word_axis(self) -> int | None:
        """The axis of the left operand that the sum's last axis runs along, and nothing else."""
        return _spanned_axis(self.left, self.depth[-1])


def _is_load(value: Expr) -> bool:
    return isinstance(value, tvm.ir.TensorLoad)


def _spanned_axis(load: Expr, axis: Axis) -> int | None:
    """The sum may take a part of the axis, as a group's does, if that is made of whole words."""
    places = [at for at, i in enumerate(getattr(load, "indices", ())) if uses(i, axis.variable)]
    if not _is_load(load) or len(places) != 1 or not (extent := fixed(axis.extent)):
        return None
    [place], analyzer = places, tvm.sym.Analyzer()
    start, whole = load.indices[place] - axis.variable, fixed(load.source.shape[place])
    if fixed(start := analyzer.simplify(start)) == 0 and whole == extent:
        return place
    is_aligned = whole and whole % 4 == extent % 4 == 0 and analyzer.can_prove(start % 4 == 0)
    return place if is_aligned and not uses(start, axis.variable) else None


def read_product(function: PrimFunc) -> Product:
    return product_among(function, read_nests(function))


def product_among(function: PrimFunc, nests: Sequence[Nest]) -> Product:
    outline = _with_groups_apart(CpuOutline.around(function, nests, sum_of_products(nests)))
    if str(outline.main.buffer.dtype) not in SUM_DTYPES:
        raise DeclinedError("its sums have fewer than 32 bits")
    if in_blocks := _in_blocks(outline):
        return in_blocks
    factors = [uncast(x) if _is_load(uncast(x)) else x for x in outline.main.factors() or ()]
    if any(loads_in(load.indices) for load in loads_in(factors)):
        raise DeclinedError("a tensor of indices picks one of its operands")
    readings = [p for pair in (factors, factors[::-1]) if (p := _reading(outline, *pair))]
    if not readings:
        raise DeclinedError("no axis of the output belongs to one operand alone")
    return max(
        readings,
        key=lambda p: (
            p.has_constant_columns,
            _is_load(p.left),
            outline.stores_along(p.column.variable),
        ),
    )


def _in_blocks(outline: CpuOutline) -> Product | None:
    """The product, if it has int8 on the left and codes on the right, with scales for blocks."""
    (data, weight), depth = outline.main.factors() or (None, None), outline.main.reduced
    if len(depth) != 2 or not isinstance(data, tirx.Mul) or not (parts := read_decoding(weight)):
        return None
    (block, step), levels, (code, bits, zero, scale) = depth, uncast(data.a), parts
    product = _reading(outline, levels, code) if _is_load(levels) else None
    if not product or product.batch or product.dtypes[::2] != ("int8", "float32"):
        return None
    is_in_order = product.word_axis == len(levels.indices) - 1 and product.depth[0] is block
    are_plain = all(_is_load(x) or isinstance(x, tirx.FloatImm) for x in (zero, scale))
    is_mixed = uses(data.b, product.column.variable) or any(
        uses([zero, scale], axis.variable) for axis in product.rows
    )
    if not (is_in_order and are_plain) or is_mixed or uses([data.b, zero, scale], step.variable):
        return None
    is_whole = fixed(step.extent) and int(step.extent) % 8 == 0 and step.extent <= LONGEST_BLOCK
    return replace(product, blocks=Blocks(bits, data.b, zero, scale)) if is_whole else None


def _with_groups_apart(outline: CpuOutline) -> CpuOutline:
    """A grouped convolution is a batch of products, once its filters are counted by group."""
    for quotient in nodes_of(outline.main.value, tirx.FloorDiv):
        for axis in outline.main.spatial:
            size, extent = fixed(quotient.b) or 0, fixed(axis.extent)
            is_cut = quotient.a.same_as(axis.variable) and size >= SMALLEST_GROUP
            if is_cut and extent and extent % size == 0:
                return outline.with_split(axis, size)
    return outline


def _reading(outline: CpuOutline, left: Expr, right: Expr) -> Product | None:
    nest = outline.main

    def own(factor: Expr, other: Expr) -> list[Axis]:
        return [a for a in nest.spatial if uses(factor, a.variable) and not uses(other, a.variable)]

    def stride(axis: Axis) -> float:
        strides = (stride_of(x.source, x.indices, axis.variable) for x in loads_in(left))
        return min(filter(None, strides), default=math.inf)

    # Panels of a sliding window would hold each element many times.
    slides = any(
        any(uses(index, axis.variable) for axis in nest.spatial)
        and any(uses(index, axis.variable) for axis in nest.reduced)
        for load in loads_in(right)
        for index in load.indices
    )
    if slides or not (columns := own(right, left)):
        return None
    rows = own(left, right)
    batch = [a for a in nest.spatial if not any(a is b for b in [*rows, columns[-1]])]
    depth = sorted(nest.reduced, key=stride, reverse=True)
    if str(left.ty.dtype) in IN_WORDS:
        # A word's terms come from the channels, even where a window's taps lie closer together.
        depth.sort(key=lambda axis: _spanned_axis(left, axis) is not None)
    return Product(outline, left, right, batch, rows, columns[-1], depth)
