"""Inputs far from [-1, 1], as flat arrays that are repeated to fill a tensor.

Many wrong kernels are right near zero. Large values catch a softmax that does not subtract its
maximum, and tiny ones a norm that clamps its variance. An offset mean catches a variance taken in
one pass, negative values a maximum that starts at zero, full-range integers a sum that saturates,
and NaN a maximum that drops it.
"""

import enum
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tunery.workloads.tensors import Array, TensorSpec, epsilon

# A prime, so that the repeats do not line up with a tensor's rows.
PERIOD = 131_071
# About this share of the sums meet a NaN or an infinity of one input.
NON_FINITE_SHARE = 0.125


class Kind(enum.StrEnum):
    """The values complete the sentence "the kernel is wrong on ..."."""

    LARGE = "large inputs"
    TINY = "tiny inputs"
    OFFSET = "inputs with an offset mean"
    NEGATIVE = "all-negative inputs"
    MIXED = "a mix of large, tiny, offset and negative inputs"
    INTEGERS = "full-range integers"
    NAN = "inputs with NaN"
    INFINITE = "inputs with infinities"
    NON_FINITE = "inputs with NaN and infinities"


FINITE_FLOATS = (Kind.LARGE, Kind.TINY, Kind.OFFSET, Kind.NEGATIVE)
SPECIAL_VALUES = {
    Kind.NAN: (math.nan, -math.nan),
    Kind.INFINITE: (math.inf, -math.inf),
    Kind.NON_FINITE: (math.nan, math.inf, -math.inf, -math.nan),
}


@dataclass(frozen=True)
class Scale:
    """The magnitudes of one attempt at a case."""

    large: float
    tiny: float
    offset: float  # the most by which a mean may exceed the spread around it
    signed: bool


def floats(random: np.random.Generator, spec: TensorSpec, kind: Kind, scale: Scale) -> Array:
    """None is near zero: devices differ on subnormal numbers, and on zero times infinity."""
    unit = random.random(min(spec.size, PERIOD))
    values = (1 + 7 * unit) / 8
    if scale.signed:
        values *= random.choice((-1, 1), unit.size)
    if kind == Kind.LARGE:
        values *= scale.large
    elif kind == Kind.TINY:
        values *= scale.tiny
    elif kind == Kind.OFFSET:
        mean = min(scale.large, 1024)
        spread = mean / min(mean, scale.offset, 1 / (32 * epsilon(spec.dtype)))
        values = mean + spread * (2 * unit - 1)
    elif kind == Kind.NEGATIVE:
        values = -min(scale.large, 256) * (1 + unit) / 2
    return np.asarray(values, spec.dtype)


def mixed(random: np.random.Generator, spec: TensorSpec, kinds: list[Kind], scale: Scale) -> Array:
    """One stretch of each kind."""
    parts = (np.array_split(floats(random, spec, kind, scale), len(kinds)) for kind in kinds)
    return np.concatenate([stretches[place] for place, stretches in enumerate(parts)])


def with_special_values(
    random: np.random.Generator, values: Array, spec: TensorSpec, kind: Kind, terms: float
) -> Array:
    """Few enough that most sums of `terms` terms stay finite."""
    special = SPECIAL_VALUES[kind]
    count = max(round(values.size * NON_FINITE_SHARE / terms), min(len(special), values.size // 4))
    places = random.choice(values.size, max(count, 1), replace=False)
    values = values.copy()
    if -math.inf in special and len(spec.shape) > 1 and spec.size >= 8 * spec.shape[-1]:
        values[: min(spec.shape[-1] // 2, values.size // 8)] = -math.inf  # as a mask leaves a row
    values[places] = np.resize(special, places.size)
    return values


def integers(random: np.random.Generator, spec: TensorSpec, signed_bits: int) -> Array:
    """Half are at a limit, many in long runs, which gives the largest sums that there can be."""
    limits, size = ml_dtypes.iinfo(spec.dtype), min(spec.size, PERIOD)
    low, high = int(limits.min), int(limits.max)
    if low < 0:
        low, high = max(low, -(2 ** (signed_bits - 1))), min(high, 2 ** (signed_bits - 1) - 1)
    drawn_as = "int8" if spec.dtype == "int4" else spec.dtype
    values = random.integers(low, high, size, drawn_as, endpoint=True)
    extreme = random.random(size)
    values[extreme < 1 / 6], values[extreme > 5 / 6] = low, high
    values[: size // 8], values[size // 8 : size // 4] = low, high
    return np.asarray(values, spec.dtype)


def steps(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Random numbers of about 1, alike along each axis so that they do not cancel in a sum."""
    axes = np.indices(shape, sparse=True) or (np.zeros(()),)
    total = sum(random.uniform(-1, 1, axis.shape).astype("float32") for axis in axes)
    return np.asarray(total)
