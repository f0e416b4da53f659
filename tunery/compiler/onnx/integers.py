"""Products and convolutions of integers.

The zero points are taken from the sums. The operands then stay bytes, which a CPU multiplies four
at a time.
"""

from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ..tir.nodes import long
from . import tensors
from .layers import matmul
from .levels import BYTES, as_bytes
from .node import Node, converts
from .tensors import Tensor, along, call, cast, dtype, is_known, rank, reshape, shape
from .windows import Window, convolution_windows, convolve, with_padding_done

_TAKES_EPILOGUE = 4  # TVM's pattern for a function that pointwise ones may be fused into


def _less_zero_point(x: Tensor, zero: Tensor | None) -> Tensor:
    x, zero = cast(x, "int32"), np.array(0, "int32") if zero is None else cast(zero, "int32")
    if is_known(zero) and is_known(x):
        return np.asarray(x - zero)
    return x if is_known(zero) and not zero.any() else call(relax.op.subtract, x, zero)


def _signed_bytes(weights: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Weights as int8, and their zero point in int32. That is None if it can be left out."""
    zero = None if zero is None else cast(zero, "int32")
    if is_known(weights) and (zero is None or is_known(zero)):
        levels = weights.astype("int16") - (0 if zero is None else zero.astype("int16"))
        if levels.min() >= -128 and levels.max() <= 127:
            return levels.astype("int8"), None
    if dtype(weights) == "int8":
        return weights, zero
    middle = np.array(128, "int32")
    signed = cast(_less_zero_point(weights, middle), "int8")
    return signed, -middle if zero is None else _less_zero_point(zero, middle)


def _less_product(total: Tensor, zero: Tensor, sums: Tensor) -> Tensor:
    """total - zero * sums"""
    zero = cast(zero, "int32")
    if is_known(zero) and is_known(sums):
        return call(relax.op.subtract, total, np.asarray(zero * sums))
    # With one element, TVM would write a constant into the function.
    zero = reshape(zero, [1]) if is_known(zero) and not rank(zero) else zero
    return call(relax.op.subtract, total, call(relax.op.multiply, zero, sums))


def _sums_of(x: Tensor, axis: int) -> Tensor:
    if is_known(x):
        return x.sum(axis, "int32", keepdims=x.ndim > 2)
    return call(relax.op.sum, cast(x, "int32"), axis, keepdims=True)


def integer_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """(a - a_zero) @ (b - b_zero) in int32."""
    a, a_zero, b, b_zero = map(as_bytes, (a, a_zero, b, b_zero))
    are_matrices = min(rank(a), rank(b)) >= 2 and not is_known(a) and 0 not in shape(b)
    if not (are_matrices and dtype(a) in BYTES and dtype(b) in BYTES):
        return matmul(_less_zero_point(a, a_zero), _less_zero_point(b, b_zero))
    signed, excess = _signed_bytes(b, b_zero)
    total = matmul(a, signed, out_dtype="int32")
    if excess is not None:
        total = _less_product(total, excess, _sums_of(a, -1))
    if a_zero is None:
        return total
    return _less_product(total, a_zero, _sums_of(_less_zero_point(signed, excess), -2))


def per_row(parameter: Tensor | None) -> Tensor | None:
    is_vector = parameter is not None and rank(parameter) == 1 and shape(parameter) != [1]
    return reshape(parameter, [-1, 1]) if is_vector else parameter


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    a, b = node.input(0), node.input(1)
    return integer_matmul(a, per_row(node.optional(2)), b, node.optional(3))


def integer_convolution(
    node: Node, x: Tensor, x_zero: Tensor | None, weights: Tensor, w_zero: Tensor | None
) -> Tensor:
    """As `integer_matmul`. The padding is the zero point, which stands for 0."""
    weights, w_zero = as_bytes(weights), as_bytes(w_zero)
    w_zero = None if w_zero is None else along(w_zero, 0, rank(x))
    levels = _less_zero_point(weights, w_zero)
    if not is_known(levels) or is_known(x) or {dtype(x), dtype(weights)} - set(BYTES):
        return convolve(node, _less_zero_point(x, x_zero), levels, None)
    windows, groups = convolution_windows(node, x, weights), node.attribute("group", 1)
    x_zero = np.zeros((), dtype(x)) if x_zero is None else reshape(x_zero, [])
    if not all(w.has_fixed_padding for w in windows):
        x, windows = with_padding_done(x, windows, x_zero)
    signed, excess = _signed_bytes(weights, w_zero)
    if excess is not None and groups > 1:  # each group would need sums of its own
        signed, excess = levels.astype("int16"), None
    offsets = [] if excess is None else [np.broadcast_to(excess.ravel(), len(weights)).copy()]
    total = tensors.stages(
        "integer_convolution",
        lambda *given: _convolution(windows, groups, *given),
        *(x, x_zero, signed, *offsets),
        pattern=_TAKES_EPILOGUE,
    )
    sums = levels.reshape(1, len(levels), -1).sum(-1, "int32")
    return _less_product(total, x_zero, sums.reshape(*sums.shape, *[1] * len(windows)))


def _convolution(
    windows: list[Window], groups: int, x: Any, zero: Any, weights: Any, excess: Any = None
) -> Any:
    """In TE. `excess` has what must still be taken from each filter's weights."""
    (batch, channels, *extents), (filters, depth) = x.shape, list(weights.shape)[:2]
    # The windows' formulas have the model's variables, and a function has its own.
    own = [w._replace(extent=n) for w, n in zip(windows, extents, strict=True)]
    whole = [long(w.before + w.extent + w.after) for w in own]
    size = [long(w.steps) for w in own]

    def padded(image: Any, channel: Any, *at: Any) -> Any:
        places = [i - w.before for i, w in zip(at, own, strict=True)]
        inside = (tirx.all(i >= 0, i < n) for i, n in zip(places, extents, strict=True))
        return tirx.if_then_else(tirx.all(*inside), x(image, channel, *places), zero())

    def taps(at: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        axes = [te.reduce_axis((0, long(w.size)), f"tap{n}") for n, w in enumerate(own)]
        return axes, [i * w.stride + t * w.dilation for i, t, w in zip(at, axes, own, strict=True)]

    def product(image: Any, own_filter: Any, *at: Any) -> Any:
        step, (axes, places) = te.reduce_axis((0, depth), "channel"), taps(at)
        first = own_filter // (filters // groups) * depth if groups > 1 else 0
        pair = source(image, first + step, *places), weights(own_filter, step, *axes)
        return te.sum(pair[0].astype("int32") * pair[1].astype("int32"), [step, *axes])

    def of_pixel(image: Any, *at: Any) -> Any:
        step = te.reduce_axis((0, channels), "channel")
        return te.sum(source(image, step, *at).astype("int32"), step)

    def of_window(image: Any, *at: Any) -> Any:
        axes, places = taps(at)
        return te.sum(pixels(image, *places), axes)

    source = x
    if any(w.before or w.after for w in own):
        source = te.compute([batch, channels, *whole], padded, "padded")
    total = te.compute([batch, filters, *size], product, "convolution")
    if excess is None:
        return total
    pixels = te.compute([batch, *whole], of_pixel, "pixel_sums")
    sums = te.compute([batch, *size], of_window, "window_sums")
    return te.compute(total.shape, lambda n, f, *at: total(n, f, *at) - excess(f) * sums(n, *at))


@converts("ConvInteger")
def _conv_integer(node: Node) -> Tensor:
    x, weights = node.input(0), node.input(1)
    return integer_convolution(node, x, node.optional(2), weights, node.optional(3))
