"""ONNX's convolutions and pools."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, te, tirx

from ..tir import scalars
from ..tir.nodes import long
from ..tir.scalars import number
from . import tensors
from .extents import greater_size, require, require_equal, same_shape, simplified
from .indexing import scatter_rows
from .node import Node, converts
from .reductions import reduce
from .shapes import expand, pad
from .tensors import (
    Tensor,
    UnsupportedError,
    along,
    call,
    cast,
    compute,
    dtype,
    elementwise,
    is_known,
    rank,
    reshape,
    scalar,
    shape,
    widened,
)


class Window(NamedTuple):
    """How a window slides along one spatial axis. The extent and the padding may be formulas."""

    extent: Any
    size: int
    stride: int
    dilation: int
    before: Any
    after: Any
    overhang: int = 0  # how far `ceil_mode` lets the last window reach past the padding

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def steps(self) -> Any:
        padded = self.before + self.extent + self.after + self.overhang
        return simplified(simplified(padded - self.span) // self.stride + 1)

    @property
    def has_fixed_padding(self) -> bool:
        """Relax's operators take no other."""
        return isinstance(self.before, int) and isinstance(self.after, int)

    def position(self, step: Any, offset: Any) -> Any:
        return step * self.stride + offset * self.dilation - self.before


def _windows(node: Node, x: Tensor, sizes: Sequence[int]) -> list[Window]:
    """The windows as the attributes give them, before `auto_pad` and `ceil_mode`."""
    count = len(extents := tensors.ranged_shape(x, 2))
    if not 1 <= count <= 3:
        raise UnsupportedError(f"{count} spatial axes are not supported")
    strides, dilations = (node.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * count)
    fields = zip(extents, sizes, strides, dilations, pads[:count], pads[count:], strict=True)
    return [Window(*each) for each in fields]


def _auto_pad(node: Node) -> str:
    return str(node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _with_padding(window: Window, total: Any, more_after: bool) -> Window:
    padding = greater_size(simplified(total), 0)
    before = simplified(padding // 2 if more_after else (padding + 1) // 2)
    return window._replace(before=before, after=simplified(padding - before))


def _sliding(node: Node, x: Tensor, sizes: Sequence[int]) -> list[Window]:
    mode, ceil, result = _auto_pad(node), node.attribute("ceil_mode", 0), []
    for w in _windows(node, x, sizes):
        if mode != "NOTSET":
            needed = (w.extent - 1) // w.stride * w.stride + w.span - w.extent
            w = _with_padding(w, 0 if mode == "VALID" else needed, mode == "SAME_UPPER")
        if not w.has_fixed_padding:  # it ends with the last window, so that `steps` stays simple
            w = w._replace(after=simplified(needed - w.before))
        elif ceil:
            # A window that would start in the padding at the end is left out.
            w = w._replace(overhang=max(min(w.stride - 1, w.span - 1 - w.after), 0))
            used = simplified(w.position(w.steps - 1, w.size - 1) + 1 - w.extent - w.after)
            w = w._replace(overhang=max(used, 0)) if isinstance(used, int) else w
        require(w.steps >= 1, f"a window of {w.span} does not fit the extent {w.extent}")
        result.append(w)
    return result


def with_padding_done(
    x: Tensor, windows: Sequence[Window], fill: Tensor
) -> tuple[Tensor, list[Window]]:
    """The input with its padding, and windows that need none."""
    before, after = [w.before for w in windows], [w.after for w in windows]
    x = pad(x, [0, 0, *before], [0, 0, *after], "constant", fill)
    return x, [w._replace(before=0, after=0) for w in windows]


def _attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "strides": [w.stride for w in windows],
        "padding": [w.before for w in windows] + [w.after + w.overhang for w in windows],
        "dilation": [w.dilation for w in windows],
    }


def _kernel_shape(node: Node, weights: Tensor) -> list[int]:
    sizes = [tensors.fixed_extent(weights, axis) for axis in range(2, rank(weights))]
    if node.attribute("kernel_shape", sizes) != sizes:
        raise ValueError(f"kernel_shape differs from the weights' shape, {shape(weights)}")
    return sizes


def convolution_windows(node: Node, x: Tensor, weights: Tensor) -> list[Window]:
    windows = _sliding(node, x, _kernel_shape(node, weights))
    channels = shape(weights)[1] * node.attribute("group", 1)
    require_equal(shape(x)[1:2], [channels], "the input's channels")
    return windows


def convolve(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    windows = convolution_windows(node, x, weights)
    if not all(w.has_fixed_padding for w in windows):
        x, windows = with_padding_done(x, windows, scalar(0, x))
    operator = getattr(relax.op.nn, f"conv{len(windows)}d")
    result = call(operator, x, weights, groups=node.attribute("group", 1), **_attributes(windows))
    return _with_bias(result, bias)


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    return call(relax.op.add, x, reshape(bias, [1, -1] + [1] * (rank(x) - 2)))


@converts("Conv")
def _conv(node: Node) -> Tensor:
    return convolve(node, node.input(0), node.input(1), node.optional(2))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x, weights, groups = node.input(0), node.input(1), node.attribute("group", 1)
    windows, mode = _windows(node, x, _kernel_shape(node, weights)), _auto_pad(node)
    require_equal(shape(x)[1:2], shape(weights)[:1], "the input's channels")
    require(shape(x)[1] % groups < 1, f"{shape(x)[1]} channels do not make {groups} equal groups")
    extra = node.attribute("output_padding", [0] * len(windows))
    wanted = node.attribute("output_shape", [])[-len(windows) :]
    if not wanted and mode.startswith("SAME"):
        wanted = [w.extent * w.stride for w in windows]
    for axis, size in enumerate(wanted):
        w = windows[axis]
        total = (w.extent - 1) * w.stride + w.span + extra[axis] - size
        windows[axis] = _with_padding(w, total, mode == "SAME_UPPER")
        # The result has the size that is wanted, even if that takes padding below 0.
        after = simplified(total - windows[axis].before)
        if isinstance(after, int) and after < 0:
            extra[axis] -= after
        else:
            windows[axis] = windows[axis]._replace(after=after)
    pairs = list(zip(windows, extra, strict=True))
    for w, e in pairs:
        last = (w.extent - 1) * w.stride + w.span + e - w.before - w.after - 1
        for fits in w.extent >= 1, last >= 0:
            require(fits, f"the extent {w.extent} leaves no result")
    is_dense = groups == 1 and all(w.has_fixed_padding and w.dilation == 1 for w in windows)
    if is_dense and is_known(weights) and any(w.stride > 1 for w in windows):
        return _with_bias(_by_phases(x, weights, pairs), node.optional(2))
    usual = all(
        w.has_fixed_padding and w.dilation == 1 and max(w.before, w.after) < w.size and e < w.stride
        for w, e in pairs
    )
    if usual and len(windows) == 2:
        settings = _attributes(windows) | {"output_padding": extra, "groups": groups}
        result = call(relax.op.nn.conv2d_transpose, x, weights, **settings)
        return _with_bias(result, node.optional(2))

    # Otherwise it is a convolution, with mirrored weights, of the input spread out by zeros.
    def spread(at: list[Any], data: Any) -> Any:
        steps = list(zip(at[2:], windows, strict=True))
        on_grid = tirx.all(*(tirx.EQ(i % w.stride, number(0, i)) for i, w in steps))
        value = data(*at[:2], *(i // w.stride for i, w in steps))
        return tirx.Select(on_grid, value, number(0, value))

    x = compute(
        "spread", shape(x)[:2] + [(w.extent - 1) * w.stride + 1 for w in windows], spread, x
    )
    before = [0, 0] + [w.span - 1 - w.before for w in windows]
    after = [0, 0] + [w.span - 1 - w.after + e for w, e in pairs]
    x = pad(x, before, after, "constant", scalar(0, x))
    inputs, outputs, *sizes = shape(weights)
    weights = tensors.flipped(weights, *range(2, rank(weights)))
    weights = tensors.move_axis(reshape(weights, [groups, -1, outputs, *sizes]), 2, 1)
    weights = reshape(weights, [groups * outputs, inputs // groups, *sizes])
    operator = getattr(relax.op.nn, f"conv{len(windows)}d")
    result = call(operator, x, weights, groups=groups, dilation=[w.dilation for w in windows])
    return _with_bias(result, node.optional(2))


def _by_phases(x: Tensor, weights: Any, pairs: Sequence[tuple[Window, int]]) -> Tensor:
    """A transposed convolution as an ordinary one, which multiplies no zeros between the inputs.

    That has filters for each place within a stride, whose results are then interleaved. Each pair
    has a window and its output padding.
    """
    (inputs, outputs), count = weights.shape[:2], len(pairs)
    taps = [-(-(w.size + max(extra - w.after, 0)) // w.stride) for w, extra in pairs]
    strides, sizes = [w.stride for w, _ in pairs], weights.shape[2:]
    gaps = [(0, n * stride - size) for n, stride, size in zip(taps, strides, sizes, strict=True)]
    split = np.pad(weights, [(0, 0), (0, 0), *gaps]).reshape(
        inputs, outputs, *(each for pair in zip(taps, strides, strict=True) for each in pair)
    )
    tap_axes = range(2, 2 + 2 * count, 2)
    filters = np.flip(split, tuple(tap_axes)).transpose(*(a + 1 for a in tap_axes), 1, 0, *tap_axes)
    operator, padding = getattr(relax.op.nn, f"conv{count}d"), [n - 1 for n in taps] * 2
    phases = call(operator, x, filters.reshape(-1, inputs, *taps).copy(), padding=padding)

    def element(at: list[Any], data: Any) -> Any:
        places, phase = [i + w.before for i, (w, _) in zip(at[2:], pairs, strict=True)], long(0)
        for place, stride in zip(places, strides, strict=True):
            phase = phase * stride + place % stride
        steps = (place // stride for place, stride in zip(places, strides, strict=True))
        return data(at[0], phase * outputs + at[1], *steps)

    extents = [(w.extent - 1) * w.stride + w.size + e - w.before - w.after for w, e in pairs]
    return compute("interleave", [shape(x)[0], outputs, *extents], element, phases)


def _pool(
    name: str, windows: Sequence[Window], element: Callable[..., Any], x: Tensor, *more: Tensor
) -> Tensor:
    """Reduce each window. `element` gets the output's indices, those of an element of the window,
    whether that lies inside `x`, the axes to reduce, and the TE tensors."""

    def over_window(at: list[Any], *inputs: Any) -> Any:
        offsets = [te.reduce_axis((0, w.size), f"offset{a}") for a, w in enumerate(windows)]
        steps = zip(windows, at[2:], offsets, strict=True)
        places = [(w.position(step, offset), w.extent) for w, step, offset in steps]
        inside = tirx.all(*(tirx.all(i >= 0, i < extent) for i, extent in places))
        source = at[:2] + [scalars.clamped(i, extent) for i, extent in places]
        return element(at, source, inside, offsets, *inputs)

    return compute(name, shape(x)[:2] + [w.steps for w in windows], over_window, x, *more)


def _window_sums(x: Tensor, windows: Sequence[Window]) -> Tensor:
    def element(_: Any, source: list[Any], inside: Any, offsets: list[Any], data: Any) -> Any:
        return te.sum(tirx.Select(inside, data(*source), tirx.const(0, dtype(x))), offsets)

    return _pool("window_sums", windows, element, x)


@converts("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    x, by_columns = node.input(), node.choice("storage_order", 0, 1)
    windows = _sliding(node, x, sizes := node.attribute("kernel_shape"))
    padded, inner = x, windows
    if not all(w.has_fixed_padding for w in windows):
        lowest = -math.inf if dtype(x) in scalars.FLOATS else np.iinfo(dtype(x)).min
        padded, inner = with_padding_done(x, windows, scalar(lowest, x))
    result = call(
        getattr(relax.op.nn, f"max_pool{len(sizes)}d"), padded, sizes, **_attributes(inner)
    )
    if not node.wants(1):
        return [result]

    def flat(source: list[Any], order: Sequence[int]) -> Any:
        index = source[0] * shape(x)[1] + source[1]
        for axis in order:
            index = index * shape(x)[axis] + source[axis]
        return index

    def first(at: Any, source: Any, inside: Any, offsets: Any, data: Any, best: Any) -> Any:
        index = flat(source, range(2, rank(x)))
        found = tirx.all(inside, data(*source) >= best(*at))
        return te.min(tirx.Select(found, index, long(math.prod(shape(x)) - 1)), offsets)

    def transposed(index: Any) -> Any:
        source = [index // math.prod(shape(x)[a + 1 :]) % n for a, n in enumerate(shape(x))]
        return flat(source, range(2, rank(x))[::-1])

    indices = _pool("max_pool_indices", windows, first, widened(x), widened(result))
    return [result, elementwise("by_columns", transposed, indices) if by_columns else indices]


@converts("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, with_padding = node.input(), bool(node.attribute("count_include_pad", 0))
    windows = _sliding(node, x, sizes := node.attribute("kernel_shape"))
    if all(w.dilation == 1 and not w.overhang and w.has_fixed_padding for w in windows):
        operator = getattr(relax.op.nn, f"avg_pool{len(sizes)}d")
        return call(operator, x, sizes, count_include_pad=with_padding, **_attributes(windows))
    if with_padding and any(w.dilation > 1 and w.overhang for w in windows):
        # The standard counts what hangs over the padding here, and ONNX Runtime does not.
        raise node.refusal("ceil_mode", "together with dilations and count_include_pad=1")
    sums = _window_sums(widened(x), windows)

    def count(*steps: Any) -> Any:
        total = long(1)
        for w, step in zip(windows, steps, strict=True):
            low, high = (-w.before, w.extent + w.after) if with_padding else (0, w.extent)
            first, end = (
                (edge - w.position(step, 0) - 1) // w.dilation + 1 for edge in (low, high)
            )
            total *= tirx.max(tirx.min(end, w.size) - tirx.max(first, 0), 0)
        return tirx.max(total, 1).astype(dtype(sums))

    grid = (along(tensors.positions(w.steps), a, len(windows)) for a, w in enumerate(windows))
    return cast(call(relax.op.divide, sums, elementwise("window_counts", count, *grid)), dtype(x))


@converts("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Tensor:
    x, p = node.input(), node.attribute("p", 2)
    powers = elementwise("power", lambda v: tirx.pow(tirx.abs(v), number(p, v)), widened(x))
    if node.operator == "LpPool":
        sums = _window_sums(powers, _sliding(node, x, node.attribute("kernel_shape")))
    else:
        sums = reduce("ReduceSum", powers, range(2, rank(x)), keep=True)
    return cast(call(relax.op.power, sums, scalar(1 / p, sums)), dtype(x))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    operator = "ReduceMax" if node.operator == "GlobalMaxPool" else "ReduceMean"
    return reduce(operator, node.input(), range(2, rank(node.input())), keep=True)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x, indices = node.input(0), node.input(1)
    windows = _windows(node, x, node.attribute("kernel_shape"))
    extents = [(w.extent - 1) * w.stride + w.span - w.before - w.after for w in windows]
    extents = shape(x)[:2] + extents
    if not same_shape(node.sizes("output_shape", 2, None) or extents, extents):
        # The standard's tests and ONNX Runtime disagree on which shape the indices then refer to.
        raise UnsupportedError(f"an output_shape other than {extents} is not supported")
    zeros = expand(scalar(0, x), [math.prod(extents), 1])
    return reshape(scatter_rows(zeros, reshape(indices, [-1]), reshape(x, [-1, 1])), extents)
