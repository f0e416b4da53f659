"""A factor of a sum as a matrix, and the copy that it needs if it cannot be read in vectors.

An operand is read in place if aligned vectors of 16 bytes can be loaded from it, along the sum or,
for 16-bit elements, across it. Any other is copied on each call: an NCHW image with its channels
last, and anything else as a padded matrix. TMA also needs a convolution's channels to take a
multiple of 128 bytes, or else the whole im2col matrix is copied, of up to 1 GiB.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from ...tir import float8
from ...tir.nests import Axis
from ...tir.nodes import fixed, loads_in, long, nodes_of, place_of, substituted, uses
from ...tir.outline import DeclinedError, Outline, point_of, uncast, with_simple_indices
from ...tir.statements import Point, new_buffer, when
from . import ptx
from .statements import (
    VECTOR_BYTES,
    allocated,
    in_order,
    is_multiple,
    kernel,
    offset_of,
    opaque,
    opaque_point,
    parts_of,
    point_at,
    put,
    registers,
    size_of,
    small,
    unrolled,
)

COPYING_THREADS = 256
LARGEST_COPY_BYTES = 1 << 30


class Index(NamedTuple):
    """A start, plus a constant multiple of each of some variables."""

    start: int
    steps: dict[Any, int]

    def at(self, point: Point) -> Any:
        return sum((small(point[v]) * step for v, step in self.steps.items()), small(self.start))


@dataclass(frozen=True)
class Operand:
    """`value` for each point of a batch, of `lines` (rows or columns), and of the sum's `depth`."""

    value: Any
    dtype: str  # a copy holds its bits in integers
    batch: list[Axis]
    lines: list[Axis]
    depth: list[Axis]
    padded: tuple[int, ...] = ()  # the axes of a load beyond whose ends it is zero

    @property
    def bits(self) -> int:
        return ptx.bits_of(self.dtype)

    @property
    def per_vector(self) -> int:
        return 8 * VECTOR_BYTES // self.bits

    @property
    def source(self) -> Any:
        return self.value.source

    @cached_property
    def indices(self) -> list[Index] | None:
        """None unless it is one load with linear indices."""
        if not isinstance(self.value, tvm.ir.TensorLoad) or loads_in(self.value.indices):
            return None
        variables = [axis.variable for axis in self.batch + self.lines + self.depth]
        found = []
        for index in self.value.indices:
            terms = list(map(fixed, tvm.sym.detect_linear_equation(index, variables)))
            if not terms or None in terms:
                return None
            steps = zip(variables, terms, strict=False)
            found.append(Index(terms[-1] or 0, {v: step for v, step in steps if step}))
        return found

    @property
    def inner(self) -> int:
        """The load's axis along which memory runs."""
        return max((at for at, n in enumerate(self.source.shape) if fixed(n) != 1), default=0)

    def runs_along(self, axes: Sequence[Axis]) -> bool:
        """Whether steps along the last of some axes go through whole, aligned vectors."""
        if not axes or self.indices is None or self.inner in self.padded:
            return False
        (variable, extent), (start, steps) = axes[-1], self.indices[self.inner]
        others = [step for each, step in steps.items() if not each.same_as(variable)]
        sizes = extent, self.source.shape[self.inner], start, *others
        return (
            steps.get(variable) == 1
            and sum(variable in index.steps for index in self.indices) == 1
            and all(is_multiple(long(size), self.per_vector) for size in sizes)
        )

    @cached_property
    def is_across(self) -> bool:
        """Whether its vectors hold one term of several lines."""
        return not self.runs_along(self.depth) and self.runs_along(self.lines)

    def spanned_by(self, axis: Axis) -> int | None:
        """The load's axis whose whole length this one runs through alone, if there is one."""
        place = place_of(axis.variable, self.value.indices)
        is_alone = sum(uses(index, axis.variable) for index in self.value.indices) == 1
        is_whole = place is not None and tvm_ffi.structural_equal(
            long(self.source.shape[place]), long(axis.extent)
        )
        return place if is_alone and is_whole else None

    def located(self, point: Point) -> tuple[list[Any], Any]:
        """A load's indices at a point, and whether those lie outside its padding."""
        indices = [index.at(point) for index in self.indices or ()]
        shape, is_inside = self.source.shape, tirx.const(True, "bool")
        for at in self.padded:
            is_inside = tirx.all(is_inside, indices[at] >= 0, indices[at] < small(shape[at]))
        return indices, is_inside

    def bits_at(self, point: Point, is_wanted: Any) -> Any:
        """An element as an unsigned integer, or else zero. An int4 is widened to a byte."""
        value = substituted(self.value, point)
        if self.indices is not None:
            indices, is_inside = self.located(point)
            value, is_wanted = self.source[tuple(indices)], tirx.all(is_wanted, is_inside)
        if self.dtype == "int4":
            value = ptx.nibble(value.source, offset_of(value.source, value.indices)).astype("int8")
        word = f"uint{max(self.bits, 8)}"
        return tirx.if_then_else(is_wanted, tirx.reinterpret(word, value), tirx.const(0, word))


def narrow_value(factor: Any) -> Any:
    """What a factor was before it was widened for the sum."""
    for load in loads_in(factor)[:1]:
        is_float8 = str(load.ty.dtype).startswith("float8")
        if is_float8 and tvm_ffi.structural_equal(factor, float8.decoded(load, "float32")):
            return load
    inner = uncast(factor)
    return inner if ("int" in str(inner.ty.dtype)) == ("int" in str(factor.ty.dtype)) else factor


def operand_of(
    outline: Outline, value: Any, batch: list[Axis], lines: list[Axis], depth: list[Axis]
) -> Operand:
    """Where it reads a tensor that has been padded with zeros, it reads that tensor instead."""
    axes = batch + lines + depth
    value = with_simple_indices(value, axes)
    operand = Operand(value, str(value.ty.dtype), batch, lines, depth)
    nest = outline.producer_of(operand.source) if operand.indices else None
    if nest and (padding := _padding(nest.value, nest.spatial)):
        load = with_simple_indices(substituted(padding[0], point_of(nest, value.indices)), axes)
        return replace(operand, value=load, padded=padding[1])
    return operand


def _padding(value: Any, axes: Sequence[Axis]) -> tuple[Any, tuple[int, ...]] | None:
    """For a load that is zero just where it would overrun: the load, and the axes that can."""
    if not isinstance(value, tvm.ir.Call) or value.op.name != "prim.if_then_else":
        return None
    condition, load, filler = value.args
    if not isinstance(load, tvm.ir.TensorLoad) or getattr(filler, "value", None) != 0:
        return None
    analyzer, overruns, needed = tvm.sym.Analyzer(), [], list[Any]()
    for variable, extent in axes:
        analyzer.bind(variable, tvm.ir.Range(long(0), extent))
    for at, (index, extent) in enumerate(zip(load.indices, load.source.shape, strict=True)):
        if bounds := [x for x in (index >= 0, index < long(extent)) if not analyzer.can_prove(x)]:
            overruns.append(at)
            needed += bounds
    # The function reads nothing outside the tensor, so the condition implies the bounds.
    with analyzer.constraint_scope(analyzer.simplify(tirx.all(tirx.const(True, "bool"), *needed))):
        is_implied = analyzer.can_prove(condition)
    is_linear = Operand(load, "", [], list(axes), []).indices is not None
    return (load, tuple(overruns)) if is_implied and is_linear else None


def split_groups(axes: Sequence[Axis], values: Any) -> tuple[list[Axis], Point]:
    """Part each axis that is read as `axis // size` into a group and a member of it.

    Returns the new axes, and each old variable in terms of them.
    """
    sizes = {
        division.a: fixed(division.b)
        for division in nodes_of([load.indices for load in loads_in(values)], tirx.FloorDiv)
    }
    parted, meanings = list[Axis](), {axis.variable: axis.variable for axis in axes}
    for variable, extent in axes:
        size, length = sizes.get(variable), fixed(extent)
        if size and length and 1 < size < length and length % size == 0:
            group, member = (tirx.Var(name, "int64") for name in ("group", "member"))
            parted += [Axis(group, long(length // size)), Axis(member, long(size))]
            meanings[variable] = group * size + member
        else:
            parted.append(Axis(variable, extent))
    return parted, meanings


class Copy(NamedTuple):
    """A workspace, in which an operand's sum runs along memory and is padded to whole vectors."""

    original: Operand
    buffer: Any

    def written(self, move: Callable[..., Any]) -> Any:
        """The kernel that fills it. `move` is that of the warps which will read it."""
        own, buffer = self.original, self.buffer
        outer, count = own.batch + own.lines, 8 * VECTOR_BYTES // max(own.bits, 8)
        vector = Axis(tirx.Var("vector", "int64"), buffer.shape[-1] // count)
        # Neighbouring threads read neighbouring elements.
        transposes = own.indices and own.depth[-1].variable not in own.indices[own.inner].steps
        axes = [*outer[:-1], vector, *outer[-1:]] if transposes else [*outer, vector]

        def body(block: Any, thread: Any) -> Any:
            bindings, words = list[Any](), registers(count, buffer.dtype, "words")
            position = opaque(block * COPYING_THREADS + thread, bindings)
            point = opaque_point(axes, position, bindings)
            first = point[vector.variable] * count

            def element(i: Any) -> Any:
                at = point | point_at(own.depth, first + i)
                return put(words, i, own.bits_at(at, first + i < size_of(own.depth)))

            place = [*(point[axis.variable] for axis in outer), first]
            steps = unrolled(count, element), move(buffer, place, words, [small(0)], count)
            guarded = when(position < size_of(axes), in_order(*steps))
            return in_order(allocated(words), *bindings, guarded)

        return kernel(parts_of(size_of(axes), COPYING_THREADS), COPYING_THREADS, body)


def readable(operand: Operand, suits: Callable[[Operand], bool]) -> tuple[Operand, list[Copy]]:
    """An operand that a kernel can read, and the copy that this takes, if any."""
    if suits(operand):
        return operand, []
    if (turned := _with_channels_last(operand)) and suits(turned[0]):
        return turned[0], [turned[1]]
    matrix, copy = _as_matrix(operand)
    if not suits(matrix):
        raise DeclinedError("an operand has too many axes")
    if (fixed(math.prod(copy.buffer.shape)) or 0) * matrix.bits > 8 * LARGEST_COPY_BYTES:
        raise DeclinedError("an operand would need a copy of over 1 GiB")
    return matrix, [copy]


def _as_matrix(operand: Operand) -> tuple[Operand, Copy]:
    dtype = "int8" if operand.dtype == "int4" else operand.dtype
    count = 8 * VECTOR_BYTES // ptx.bits_of(dtype)
    length = math.prod(extent for _, extent in operand.depth)
    depth = Axis(tirx.Var("depth", "int64"), long(parts_of(length, count) * count))
    batch = [axis for axis in operand.batch if uses(operand.value, axis.variable)]
    axes = [*batch, *operand.lines, depth]
    buffer = new_buffer([axis.extent for axis in axes], f"uint{ptx.bits_of(dtype)}", "matrix")
    load = buffer[tuple(axis.variable for axis in axes)]
    original = replace(operand, batch=batch)
    return Operand(load, dtype, batch, operand.lines, [depth]), Copy(original, buffer)


def _with_channels_last(operand: Operand) -> tuple[Operand, Copy] | None:
    """As a matrix, a sliding window would hold each element many times."""
    place = operand.spanned_by(operand.depth[-1]) if operand.indices else None
    if place is None or operand.dtype == "int4" or not operand.depth[1:]:
        return None
    axes = [Axis(tirx.Var("i", "int64"), long(extent)) for extent in operand.source.shape]
    whole = operand.source[tuple(axis.variable for axis in axes)]
    channel, indices = axes.pop(place), list(operand.value.indices)
    if not is_multiple(channel.extent, operand.per_vector):
        return None
    _, copy = _as_matrix(Operand(whole, operand.dtype, [], axes, [channel]))
    indices.append(indices.pop(place))
    padded = tuple(at - (at > place) for at in operand.padded)
    return replace(operand, value=copy.buffer[tuple(indices)], padded=padded), copy
