"""Operators of every family at random sizes, in the range that models use."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

from tunery.workloads.catalog import parse_workload
from tunery.workloads.operator import Operator

Fields = dict[str, Any]

# Smaller ones time the thread pool, and larger ones take long to teach the same.
FLOPS = (2e5, 1.5e9)
MOST_BYTES = 24 << 20


def _size(random: Random, low: int, high: int) -> int:
    """Evenly spread in scale. Most are round, as in models, and the rest are whatever came."""
    size = math.exp(random.uniform(math.log(low), math.log(high)))
    step = max(1, min(random.choice((1, 8, 16, 32, 64)), 2 ** int(math.log2(size) - 1)))
    return round(size / step) * step


def _weights(random: Random) -> Fields:
    epilogue = random.choice([{}, {}, {"bias": True, "activation": "relu"}])
    return epilogue | {"constant_weights": random.random() < 0.3}


def _image(random: Random, low: int, high: int) -> Fields:
    side = _size(random, low, high)
    return {"h": side, "w": side, "layout": random.choice(("NCHW", "NCHW", "NCHW", "NHWC"))}


def _window(random: Random, *sizes: int) -> Fields:
    size = random.choice(sizes)
    return {"kernel": size, "padding": (size - 1) // 2, "stride": random.choice((1, 1, 2))}


def _matmul(random: Random) -> Fields:
    sizes = {name: _size(random, 48, 2400) for name in "mnk"}
    flips = random.choice([{}, {}, {"transpose_b": True}, {"transpose_a": True}])
    return {"op": "matmul"} | sizes | flips | _weights(random)


def _batched(random: Random) -> Fields:
    sizes = {name: _size(random, 24, 300) for name in "mnk"}
    return {
        "op": "matmul",
        "batch": _size(random, 2, 32),
        "transpose_b": random.random() < 0.5,
    } | sizes


def _thin(random: Random) -> Fields:
    sizes = {"m": random.choice((1, 1, _size(random, 2, 16)))} | {
        name: _size(random, 200, 3000) for name in "nk"
    }
    return {"op": "matmul", "transpose_b": random.random() < 0.5} | sizes | _weights(random)


def _convolution(random: Random) -> Fields:
    channels = {name: _size(random, 12, 640) for name in "ck"}
    shape = _image(random, 6, 130) | _window(random, 1, 1, 3, 3, 3, 5)
    return {"op": "conv2d"} | channels | shape | _weights(random)


def _few_channels(random: Random) -> Fields:
    groups = random.choice((1, 2, 3, 8))
    channels = {"c": groups * _size(random, 3, 24), "k": groups * _size(random, 8, 48)}
    shape = _image(random, 12, 200) | _window(random, 3, 3, 5, 7)
    return {"op": "conv2d", "groups": groups} | channels | shape


def _depthwise(random: Random) -> Fields:
    channels = dict.fromkeys(("c", "k", "groups"), _size(random, 12, 600))
    return {"op": "conv2d"} | channels | _image(random, 7, 160) | _window(random, 3, 3, 5)


def _pooling(random: Random) -> Fields:
    name = random.choice(("max_pool2d", "avg_pool2d"))
    return (
        {"op": name, "c": _size(random, 12, 300)} | _image(random, 12, 160) | _window(random, 2, 3)
    )


def _rows(random: Random) -> Fields:
    name = random.choice(("softmax", "softmax", "layer_norm", "rms_norm"))
    return {"op": name, "shape": [_size(random, 16, 4000), _size(random, 48, 4000)]}


def _attention(random: Random) -> Fields:
    keys = _size(random, 48, 1500)
    return {
        "op": "attention",
        "heads": _size(random, 2, 16),
        "queries": random.choice((1, keys, keys, keys)),
        "keys": keys,
        "head_dim": random.choice((32, 48, 80, 96)),
        "causal": random.random() < 0.3,
    }


def _narrow(random: Random) -> Fields:
    shape = random.choice((_matmul, _matmul, _convolution))(random)
    dtype = random.choice(("int8", "bfloat16"))
    return shape | {"dtype": dtype, "activation": "none", "constant_weights": True}


def _as_in_a_model(random: Random) -> Fields:
    """The recipe puts channels last, and its weights are constant."""
    shape = random.choice((_convolution, _convolution, _depthwise))(random)
    return shape | {"layout": "NHWC", "constant_weights": True} | _window(random, 3)


def _other(random: Random) -> Fields:
    shape = [_size(random, 64, 2000) for _ in range(2)]
    packed = {name: 32 * _size(random, 16, 100) for name in "kn"} | {"bits": random.choice((4, 8))}
    image = {name: _size(random, 16, 160) for name in "ck"} | _image(random, 6, 40)
    choices: list[Fields] = [
        {"op": "elementwise", "shape": shape, "function": random.choice(("add", "relu"))},
        {"op": "reduce", "shape": shape, "axes": [random.randrange(2)]},
        {"op": "transpose", "shape": shape},
        {"op": "decode_matmul", "m": 1} | packed,
        {"op": "decode_matmul", "m": _size(random, 1, 32)} | packed,
        {"op": "conv2d_transpose", "kernel": 4, "stride": 2, "padding": 1} | image,
    ]
    return random.choice(choices)


FAMILIES: tuple[Callable[[Random], Fields], ...] = (
    *(_matmul, _convolution, _depthwise, _thin, _rows, _other),
    *(_matmul, _convolution, _few_channels, _pooling, _batched, _convolution),
    *(_attention, _narrow, _as_in_a_model),
)


def _drawn(
    families: Sequence[Callable[[Random], Fields]], flops: tuple[float, float], most_bytes: int
) -> Iterator[Operator]:
    random = Random(0)
    for family in itertools.cycle(families):
        drawn = (parse_workload(family(random)) for _ in itertools.count())
        yield next(
            each
            for each in drawn
            if isinstance(each, Operator)
            and flops[0] <= (each.flops() or math.prod(each.output_shape())) <= flops[1]
            and sum(tensor.nbytes for tensor in each.tensors()) <= most_bytes
        )


def random_operators() -> Iterator[Operator]:
    return _drawn(FAMILIES, FLOPS, MOST_BYTES)


def _for_accelerator(family: Callable[[Random], Fields], is_small: bool, random: Random) -> Fields:
    """In a narrow dtype, and with more rows or images."""
    fields = family(random) | {"dtype": random.choice(("float16", "float16", "bfloat16"))}
    fields.pop("constant_weights", None)
    more = 1 if is_small else random.choice((2, 3, 6, 12))
    if fields["op"] == "conv2d":
        return fields | {"n": more, "layout": random.choice(("NHWC", "NHWC", "NCHW"))}
    if fields["op"] == "attention":
        return fields | {"batch": more}
    return fields | {"m": fields["m"] * more} if family is _matmul else fields


def accelerator_operators(is_small: bool = False) -> Iterator[Operator]:
    kinds = _matmul, _convolution, _attention, _other, _matmul, _thin, _rows, _batched
    families = [functools.partial(_for_accelerator, kind, is_small) for kind in kinds]
    return _drawn(families, (FLOPS[0], 2e7 if is_small else 4e10), 4 * MOST_BYTES)
