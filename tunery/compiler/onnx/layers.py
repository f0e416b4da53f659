"""ONNX's products, normalizations and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx, topi

from ..tir import scalars
from ..tir.scalars import FLOATS, number
from . import tensors
from .extents import is_ranged, require_equal
from .node import Node, converts, dtype_named
from .reductions import position_of_extreme, reduce, scan
from .tensors import (
    Tensor,
    along,
    axis_of,
    call,
    cast,
    compute,
    dtype,
    elementwise,
    is_known,
    rank,
    replaced,
    reshape,
    scalar,
    shape,
    widened,
)


def matmul(a: Tensor, b: Tensor, out_dtype: str | None = None) -> Tensor:
    depths = shape(a)[-1], shape(b)[-min(rank(b), 2)]
    if all(map(is_ranged, depths)):
        require_equal(depths[:1], depths[1:], "the first factor's columns")
    is_fixed = all(isinstance(size, int) for size in shape(a) + shape(b))
    if is_fixed and any(is_known(x) and not x.size for x in (a, b)):
        return np.matmul(np.zeros(shape(a)), np.zeros(shape(b))).astype(out_dtype or dtype(a))
    return call(relax.op.matmul, a, b, out_dtype=out_dtype)


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    return matmul(node.input(0), node.input(1))


@converts("Gemm")
def _gemm(node: Node) -> Any:
    a, b, c = node.input(0), node.input(1), node.optional(2)
    if (rank(a), rank(b)) != (2, 2):
        return NotImplemented
    alpha, beta = node.attribute("alpha", 1), node.attribute("beta", 1)
    node.attribute("broadcast", 0)
    a = tensors.transpose(a, [1, 0] if node.attribute("transA", 0) else [0, 1])
    b = tensors.transpose(b, [1, 0] if node.attribute("transB", 0) else [0, 1])

    keeps_integers = dtype(a) not in FLOATS and alpha % 1 == beta % 1 == 0

    def scaled(x: Tensor, factor: float) -> Tensor:
        if keeps_integers:
            factor = int(factor)
        elif (alpha, beta) != (1, 1):
            x = widened(x) if dtype(x) in FLOATS else cast(x, "float64")
        return x if factor == 1 else call(relax.op.multiply, x, scalar(factor, x))

    result = scaled(matmul(*((a, b) if alpha == 1 else (widened(a), widened(b)))), alpha)
    if c is not None and beta:
        result = call(relax.op.add, result, scaled(c, beta))
    return cast(result, dtype(a))


@converts("Einsum")
def _einsum(node: Node) -> Tensor:
    xs, equation = node.inputs(), node.attribute("equation").replace(" ", "")
    return cast(tensors.stages("einsum", topi.einsum, equation, *map(widened, xs)), dtype(xs[0]))


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Tensor:
    x = rows = node.input()
    axis = axis_of(node.attribute("axis", -1 if node.opset >= 13 else min(1, rank(x) - 1)), rank(x))
    if is_known(x) and not x.size:
        return x
    if node.opset < 13:  # all axes from this one on count as one
        rows = reshape(x, [*shape(x)[:axis], math.prod(shape(x)[axis:])])
    if node.operator == "Softmax":
        result = call(relax.op.nn.softmax, rows, axis=-1 if axis == rank(rows) - 1 else axis)
    elif node.operator == "LogSoftmax":
        result = _log_softmax(widened(rows), axis)
    else:

        def is_best(at: list[Any], best: Any) -> Any:
            return tirx.EQ(best(*replaced(at, axis, 0)), at[axis])

        result = compute("hardmax", shape(rows), is_best, position_of_extreme(rows, axis))
    return cast(result if rows is x else reshape(result, shape(x)), dtype(x))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The greatest element's 1 is kept out of the sum, so a probability near 1 keeps its digits."""

    def build(data: Any) -> Any:
        def rows(name: str, reducer: Any, term: Callable[..., Any]) -> Any:
            def element(*row: Any) -> Any:
                step = te.reduce_axis((0, data.shape[axis]), "step")
                return reducer(term(data(*row[:axis], step, *row[axis:]), row), step)

            return te.compute(replaced(list(data.shape), axis), element, name)

        def other(value: Any, row: Any) -> Any:
            return tirx.Select(value == peak(*row), number(0, value), tirx.exp(value - peak(*row)))

        def logarithm(*row: Any) -> Any:
            return tirx.log1p(others(*row) + (ties(*row) - 1).astype(dtype(x)))

        def element(*at: Any) -> Any:
            return data(*at) - peak(*replaced(at, axis)) - total(*replaced(at, axis))

        peak = rows("peak", te.max, lambda value, _: value)
        ties = rows("ties", te.sum, lambda value, row: tirx.EQ(value, peak(*row)).astype("int32"))
        others = rows("others", te.sum, other)
        total = te.compute(peak.shape, logarithm, "logarithm")
        return te.compute(data.shape, element, "log_softmax")

    return tensors.stages("log_softmax", build, x)


@converts("LogCumSumExp")
def _log_cumulative_sum_exp(node: Node) -> Tensor:
    def log_add_exp(a: Any, b: Any) -> Any:
        # Equal infinities have no difference, and their sum is themselves.
        gap = tirx.Select(tirx.EQ(a, b), number(0, a), tirx.abs(a - b))
        return scalars.maximum(a, b) + tirx.log1p(tirx.exp(-gap))

    x = node.input()
    axis = axis_of(node.attribute("axis", 0), rank(x))
    if is_known(x) and not x.size:
        return x
    return cast(scan(widened(x), axis, log_add_exp, -math.inf, exclusive=False), dtype(x))


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The tensor less its mean, the mean, and the variance, which a large mean does not spoil."""
    mean = reduce("ReduceMean", x, axes, keep=True)
    centred = call(relax.op.subtract, x, mean)
    return (
        centred,
        mean,
        reduce("ReduceMean", call(relax.op.multiply, centred, centred), axes, True),
    )


def _inverse_deviation(variance: Tensor, node: Node) -> Tensor:
    epsilon = scalar(node.attribute("epsilon", 1e-5), variance)
    if is_known(variance):
        return 1 / np.sqrt(variance + epsilon)
    return elementwise("inverse_deviation", lambda v, e: 1 / tirx.sqrt(v + e), variance, epsilon)


def _affine(x: Tensor, gain: Tensor, shift: Tensor | None) -> Tensor:
    x = call(relax.op.multiply, x, cast(gain, dtype(x)))
    return x if shift is None else call(relax.op.add, x, cast(shift, dtype(x)))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> list[Tensor]:
    x = widened(node.input())
    node.choice("spatial", 1)
    node.attribute("is_test", 1)
    momentum = node.attribute("momentum", 0.9)
    gain, shift, mean, variance = (
        along(cast(node.input(place), dtype(x)), min(1, rank(x) - 1), rank(x))
        for place in range(1, 5)
    )
    running = []
    # Before opset 14, asking for the running statistics is what selects training.
    if node.attribute("training_mode", node.opset < 14 and node.wants(1)):
        centred, *new = _moments(x, [0, *range(2, rank(x))])
        for old, current in zip((mean, variance), new, strict=True):
            blend = elementwise(
                "running_statistic",
                lambda a, b: a * number(momentum, a) + b * number(1 - momentum, b),
                old,
                current,
            )
            running.append(cast(reshape(blend, [-1]), dtype(node.input(3))))
        variance = new[1]
    else:
        centred = call(relax.op.subtract, x, mean)
    factor = _inverse_deviation(variance, node)
    both_known = is_known(factor) and is_known(gain)
    factor = factor * gain if both_known else call(relax.op.multiply, factor, gain)
    return [cast(_affine(centred, factor, shift), dtype(node.input())), *running]


@converts("LayerNormalization")
def _layer_norm(node: Node) -> list[Tensor]:
    x, gain, shift = node.input(0), node.input(1), node.optional(2)
    axis, stash = axis_of(node.attribute("axis", -1), rank(x)), node.attribute("stash_type", 1)
    axes = list(range(axis, rank(x)))
    whole = all(shape(each) == shape(x)[axis:] for each in (gain, shift) if each is not None)
    if whole and dtype(x) != "float64" and not (node.wants(1) or node.wants(2)):
        shift = np.zeros(shape(gain), dtype(gain)) if shift is None else shift
        return [call(relax.op.nn.layer_norm, x, gain, shift, axes, node.attribute("epsilon", 1e-5))]
    centred, mean, variance = _moments(widened(x), axes)
    factor = _inverse_deviation(variance, node)
    result = _affine(call(relax.op.multiply, centred, factor), gain, shift)
    return [cast(result, dtype(x)), *(cast(each, dtype_named(stash)) for each in (mean, factor))]


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Any:
    x, gain = node.input(0), node.input(1)
    axis = axis_of(node.attribute("axis", -1), rank(x))
    is_float32 = {dtype(widened(x)), dtype(widened(gain))} == {"float32"}
    if shape(gain) != shape(x)[axis:] or not is_float32 or not axis:  # TVM's needs an outer axis
        return NotImplemented
    node.attribute("stash_type", 1)
    axes, epsilon = list(range(axis, rank(x))), node.attribute("epsilon", 1e-5)
    return cast(call(relax.op.nn.rms_norm, widened(x), widened(gain), axes, epsilon), dtype(gain))


@converts("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    x = node.input()
    batch, channels, *rest = shape(x)
    groups = node.attribute("num_groups") if node.operator == "GroupNormalization" else channels
    node.attribute("stash_type", 1)
    grouped = reshape(widened(x), [batch, groups, channels // groups, *rest])
    centred, _, variance = _moments(grouped, range(2, rank(grouped)))
    normal = call(relax.op.multiply, centred, _inverse_deviation(variance, node))
    # They have an element for each channel or, in opset 18, for each group.
    gain, shift = (reshape(node.input(place), [groups, -1] + [1] * len(rest)) for place in (1, 2))
    return cast(reshape(_affine(normal, gain, shift), shape(x)), dtype(x))


@converts("MeanVarianceNormalization")
def _mean_variance_norm(node: Node) -> Tensor:
    x, epsilon = node.input(), node.attribute("epsilon", 1e-9)
    axes = [axis_of(axis, rank(x)) for axis in node.attribute("axes", [0, 2, 3])]
    centred, _, variance = _moments(widened(x), axes or range(rank(x)))
    result = elementwise(
        "normalize", lambda v, s: v / (tirx.sqrt(s) + number(epsilon, s)), centred, variance
    )
    return cast(result, dtype(x))


@converts("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    x = widened(node.input())
    axis = axis_of(node.attribute("axis", -1), rank(x))
    norm = reduce(f"ReduceL{node.choice('p', 2, 1)}", x, [axis], keep=True)
    result = elementwise("normalize", lambda v, n: tirx.Select(n == 0, n, v / n), x, norm)
    return cast(result, dtype(node.input()))


@converts("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = widened(node.input()), node.attribute("size")
    alpha, beta = node.attribute("alpha", 1e-4) / size, node.attribute("beta", 0.75)
    bias, channels = node.attribute("bias", 1.0), shape(x)[1]

    def squares(at: list[Any], data: Any) -> Any:
        step = te.reduce_axis((0, size), "step")
        channel = at[1] + step - (size - 1) // 2
        value = data(*replaced(at, 1, scalars.clamped(channel, channels)))
        inside = tirx.all(channel >= 0, channel < channels)
        return te.sum(tirx.Select(inside, value * value, number(0, value)), step)

    def scaled(v: Any, total: Any) -> Any:
        return v / tirx.pow(total * number(alpha, v) + number(bias, v), number(beta, v))

    result = elementwise("lrn", scaled, x, compute("lrn_squares", shape(x), squares, x))
    return cast(result, dtype(node.input()))
