"""ONNX's operators that read or write where a tensor says: gathers, scatters and selections."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from ..tir import scalars
from ..tir.nodes import long
from ..tir.scalars import clamped, number
from . import serial, tensors
from .extents import holds, is_ranged, lesser_size, require, require_equal
from .node import Node, converts
from .shapes import expand
from .tensors import (
    Tensor,
    axis_of,
    call,
    cast,
    compute,
    dtype,
    elementwise,
    is_known,
    ranged_shape,
    rank,
    replaced,
    reshape,
    scalar,
    shape,
)

COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": tirx.Add,
    "mul": tirx.Mul,
    "max": scalars.maximum,
    "min": scalars.minimum,
}


def from_start(index: Any, extent: Any) -> Any:
    """An index that may count from the end, counted from the start."""
    return tirx.Select(index < 0, long(index) + extent, long(index))


def checked_indices(indices: Tensor, extent: Any) -> Tensor:
    """Constant indices must be in range at every size. The built model checks the others."""
    if not is_known(indices) or not indices.size or not is_ranged(extent):
        return indices
    for index in int(indices.min()), int(indices.max()):
        if isinstance(extent, int) and not -extent <= index < extent:
            raise ValueError(f"the index {index} is out of range for {extent}")
    return np.where(indices < 0, indices + extent, indices) if isinstance(extent, int) else indices


def _require_inside(indices: Tensor, x: Tensor, axis: int) -> None:
    for own, most in zip(replaced(shape(indices), axis), replaced(shape(x), axis), strict=True):
        if is_ranged(own - most):
            require(own <= most, f"the indices' extent {own} exceeds {most}")


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    is_fixed = is_known(indices) and isinstance(shape(x)[axis], int)
    return tensors.take(x, checked_indices(indices, shape(x)[axis]), axis, from_end=not is_fixed)


@converts("Gather")
def _gather(node: Node) -> Tensor:
    x = node.input()
    return gather(x, node.input(1), axis_of(node.attribute("axis", 0), rank(x)))


@converts("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    x, axis = node.input(), axis_of(node.attribute("axis", 0), rank(node.input()))
    indices = checked_indices(node.input(1), shape(x)[axis])
    if is_known(indices) and not indices.size:
        return np.zeros(shape(indices), dtype(x))
    _require_inside(indices, x, axis)

    def element(at: list[Any], data: Any, index: Any) -> Any:
        return data(*replaced(at, axis, from_start(index(*at), data.shape[axis])))

    return compute("gather_elements", shape(indices), element, x, indices)


@converts("GatherND")
def _gather_nd(node: Node) -> Tensor:
    x, indices, batch = node.input(0), node.input(1), node.attribute("batch_dims", 0)
    outer, depth = shape(indices)[:-1], tensors.fixed_extent(indices, -1)
    require_equal(outer[:batch], shape(x)[:batch], "the indices' batch extents")
    if is_known(indices):
        for axis in range(depth):
            checked_indices(indices[..., axis], shape(x)[batch + axis])

    def element(at: list[Any], data: Any, index: Any) -> Any:
        picked = (index(*at[: len(outer)], axis) for axis in range(depth))
        return data(
            *at[:batch], *map(from_start, picked, list(data.shape)[batch:]), *at[len(outer) :]
        )

    return compute("gather_nd", outer + shape(x)[batch + depth :], element, x, indices)


def scatter_rows(data: Tensor, rows: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Write or combine the rows of one matrix into the given rows of another, in order."""
    (height, width), [count], kind = ranged_shape(data), ranged_shape(rows), dtype(data)
    require_equal(shape(updates), [count, width], "the updates' rows and columns")
    if "0" in map(str, (height, width, count)):
        return data
    if reduction == "mean":
        exact = "float64" if kind in scalars.FLOATS else "int64"
        sums = scatter_rows(cast(data, exact), rows, cast(updates, exact), "add")
        old, new = (expand(np.ones((), exact), [size, 1]) for size in (height, count))
        divide = relax.op.divide if kind in scalars.FLOATS else relax.op.floor_divide
        return cast(call(divide, sums, scatter_rows(old, rows, new, "add")), kind)
    if reduction != "none":
        wide = [cast(x, "int8") if kind == "bool" else tensors.widened(x) for x in (data, updates)]
        logical = {"add": "max", "mul": "min"} if kind == "bool" else {}
        combine = COMBINERS[logical.get(reduction, reduction)]
        return cast(serial.scatter(wide[0], rows, wide[1], combine), kind)
    # Only finding each row's last update is serial, and with constant indices nothing is.
    order = reshape(tensors.positions(count), [count, 1])
    if is_known(rows) and isinstance(height, int):
        np.maximum.at(last := np.full((height, 1), -1, "int64"), rows, order)
    else:
        last = serial.scatter(expand(np.array(-1), [height, 1]), rows, order, lambda _, new: new)
    if all(map(is_known, (data, last, updates))):
        return np.where(last < 0, data, updates[last[:, 0]])

    def element(at: list[Any], old: Any, source: Any, new: Any) -> Any:
        row = source(at[0], 0)
        # Select reads both values, and there may be no updates.
        choose = tirx.Select if holds(count > 0) else tirx.if_then_else
        return choose(row < 0, old(*at), new(clamped(row, count), at[1]))

    return compute("scatter_rows", shape(data), element, data, last, updates)


def _offsets(coordinates: Sequence[Tensor], extents: Sequence[Any]) -> Tensor:
    """The row-major positions of coordinates that broadcast, flattened. -1 is out of range."""
    if all(map(is_known, coordinates)) and all(isinstance(size, int) for size in extents):
        return np.ravel_multi_index(tuple(coordinates), extents).ravel().astype("int64")

    def offset(*indices: Any) -> Any:
        total, inside = number(0, indices[0]), []
        for index, extent in zip(indices, extents, strict=True):
            total = total * extent + index
            inside += [index >= 0, index < extent]
        return tirx.Select(tirx.all(*inside), total, number(-1, total))

    return reshape(elementwise("offsets", offset, *(cast(c, "int64") for c in coordinates)), [-1])


def _along(indices: Tensor, extent: Any) -> Tensor:
    """As `_from_start`, by a look-up, so that the built model raises for an index out of range."""
    return gather(tensors.positions(extent, fuses=False), indices, 0)


def _reduction(node: Node) -> str:
    return str(node.choice("reduction", "none", "mean", *COMBINERS))


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Tensor:
    x, indices, updates = node.inputs()
    axis, extents = axis_of(node.attribute("axis", 0), rank(x)), ranged_shape(indices)
    reduction = _reduction(node)
    if "0" in map(str, extents):
        return x
    _require_inside(indices, x, axis)
    grid = [tensors.along(tensors.positions(n), a, rank(x)) for a, n in enumerate(extents)]
    rows = _offsets(replaced(grid, axis, _along(indices, shape(x)[axis])), ranged_shape(x))
    result = scatter_rows(reshape(x, [-1, 1]), rows, reshape(updates, [-1, 1]), reduction)
    return reshape(result, shape(x))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    x, indices, updates = node.inputs()
    count, depth = math.prod(ranged_shape(indices)[:-1]), tensors.fixed_extent(indices, -1)
    extents, width, reduction = (
        ranged_shape(x)[:depth],
        math.prod(shape(x)[depth:]),
        _reduction(node),
    )
    if "0" in map(str, shape(updates)):
        return x
    if depth:
        indices = reshape(indices, [count, depth])
        parts = (tensors.pick(indices, 1, axis) for axis in range(depth))
        rows = _offsets(list(map(_along, parts, extents)), extents)
    else:
        rows = expand(np.array(0), [count])
    data, updates = reshape(x, [math.prod(extents), width]), reshape(updates, [count, width])
    return reshape(scatter_rows(data, rows, updates, reduction), shape(x))


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    cache, update = node.input(0), node.input(1)
    axis = axis_of(node.attribute("axis", -2), rank(cache))
    circular, length = node.choice("mode", "linear", "circular") == "circular", shape(update)[axis]

    def element(at: list[Any], old: Any, new: Any, start: Any) -> Any:
        step = at[axis] - start(at[0])
        step = step % shape(cache)[axis] if circular else step
        value = new(*replaced(at, axis, clamped(step, length)))
        return tirx.Select(tirx.all(step >= 0, step < length), value, old(*at))

    starts = node.optional(2, expand(np.array(0), shape(cache)[:1]))
    return compute("tensor_scatter", shape(cache), element, cache, update, starts)


@converts("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, [depth], values = cast(node.input(), "int64"), node.sizes("depth", 1), node.input(2)
    axis = axis_of(node.attribute("axis", -1), rank(indices) + 1)

    def element(at: list[Any], index: Any, value: Any) -> Any:
        own = index(*replaced(at, axis))
        hot = (
            tirx.any(own == at[axis], own + depth == at[axis])
            if node.opset >= 11
            else own == at[axis]
        )
        return tirx.Select(hot, value(1), value(0))

    extents = [*shape(indices)[:axis], depth, *shape(indices)[axis:]]
    return compute("one_hot", extents, element, indices, values)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    time, batch = node.attribute("time_axis", 0), node.attribute("batch_axis", 1)
    x, lengths = node.input(0), node.input(1)
    require_equal(shape(lengths), [shape(x)[batch]], "the lengths' extents")

    def element(at: list[Any], data: Any, length: Any) -> Any:
        end = length(at[batch]).astype("int64")
        source = tirx.Select(at[time] < end, end - 1 - at[time], at[time])
        return data(*replaced(at, time, clamped(source, data.shape[time])))

    return compute("reverse_sequences", shape(x), element, x, lengths)


def _coordinates(positions: Tensor, extents: Sequence[Any]) -> list[Tensor]:
    """Row-major positions as an index for each axis."""
    if is_known(positions) and all(isinstance(size, int) for size in extents):
        return [index.astype("int64") for index in np.unravel_index(positions, extents)]
    steps = [(math.prod(extents[axis + 1 :]), size) for axis, size in enumerate(extents)]
    return [elementwise("coordinate", lambda i, s=s: i // s[0] % s[1], positions) for s in steps]


def _nonzero_mask(x: Tensor) -> Tensor:
    if is_known(x) or dtype(x) not in scalars.FLOATS:
        return cast(x, "bool")
    return elementwise("nonzero", lambda v: scalars.magnitude_of(v) > 0, x)


@converts("NonZero")
def _nonzero(node: Node) -> Tensor:
    extents = ranged_shape(node.input()) or [1]
    positions = serial.true_positions(reshape(_nonzero_mask(node.input()), [-1]))
    return tensors.stack(_coordinates(positions, extents), 0)


@converts("Compress")
def _compress(node: Node) -> Tensor:
    x, mask, axis = node.input(0), node.input(1), node.attribute("axis", None)
    x, axis = (reshape(x, [-1]), 0) if axis is None else (x, axis_of(axis, rank(x)))
    count = lesser_size(ranged_shape(x)[axis], *ranged_shape(mask))
    return tensors.take(x, serial.true_positions(tensors.sliced(mask, {0: (0, count, 1)})), axis)


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Tensor:
    boxes, scores = node.input(0), node.input(1)
    most = reshape(node.optional(2, np.array(0, "int64")), [1])
    threshold, least = reshape(node.optional(3, scalar(0, scores)), [1]), node.optional(4)
    centred = node.choice("center_point_box", 0, 1)
    images, classes, count = ranged_shape(scores)
    require_equal(shape(boxes), [images, count, 4], "the boxes' extents")
    slots = lesser_size(count, max(int(most[0]), 0)) if is_known(most) else count
    if "0" in map(str, (images, classes, slots)):
        return np.zeros((0, 3), "int64")

    def corner(at: list[Any], box: Any) -> Any:
        a, b = box(*at[:2], at[2] % 2), box(*at[:2], at[2] % 2 + 2)
        low, high = (a - b / 2, a + b / 2) if centred else (tirx.min(a, b), tirx.max(a, b))
        return tirx.Select(at[2] < 2, low, high)

    if least is None:
        eligible = expand(np.array(True), shape(scores))
    else:
        eligible = call(relax.op.greater, scores, reshape(least, []))
    corners = compute("corners", shape(boxes), corner, boxes)
    chosen = reshape(serial.suppress(corners, scores, eligible, most, threshold, slots), [-1])
    positions = serial.true_positions(call(relax.op.greater_equal, chosen, scalar(0, chosen)))
    image, label, _ = _coordinates(positions, [images, classes, slots])
    return tensors.stack([image, label, tensors.take(chosen, positions, 0)], 1)
