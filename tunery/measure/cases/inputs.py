"""Random inputs for checking and timing."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tunery.workloads.tensors import FLOAT_DTYPES, STORAGE_DTYPES, Array, TensorSpec, epsilon

WEIGHT_DEVIATION = 28


@dataclass(frozen=True)
class InputStyle:
    low: float
    high: float
    allows_infinity: bool = False


# Tried in turn until the reference gives a result that means something. The later ones suit
# logarithms, roots and divisions, and the last a function that masks with infinity.
INPUT_STYLES = (
    InputStyle(-1, 1),
    InputStyle(0.25, 1),
    InputStyle(1, 2),
    InputStyle(-1, 1, allows_infinity=True),
)


def draw(
    random: np.random.Generator, spec: TensorSpec, style: InputStyle, index_limit: int | None = None
) -> Array:
    if spec.dtype in FLOAT_DTYPES:
        unit = random.random(spec.shape, np.float64 if spec.dtype == "float64" else np.float32)
        return np.asarray(unit * (style.high - style.low) + style.low, spec.dtype)
    if spec.dtype in STORAGE_DTYPES:
        return np.asarray(random.standard_normal(spec.shape, np.float32), spec.dtype)
    if spec.dtype == "bool":
        return np.asarray(random.random(spec.shape) < 0.5)
    limits = ml_dtypes.iinfo(spec.dtype)
    low, high = int(limits.min), int(limits.max)
    if index_limit:
        low, high = 0, min(high, index_limit - 1)
    elif style.low > 0:
        low, high = 1, 3
    elif low < -128:
        low, high = -128, 127  # signed overflow is undefined; unsigned words may hold packed bits
    drawn_as = "int8" if spec.dtype == "int4" else spec.dtype
    return np.asarray(random.integers(low, high, spec.shape, drawn_as, endpoint=True), spec.dtype)


def trained_bytes(random: np.random.Generator, spec: TensorSpec) -> Array:
    """Mostly small, as a model's weights are, since a kernel may take longer over large ones."""
    values = random.standard_normal(spec.shape, np.float32) * WEIGHT_DEVIATION
    return np.asarray(np.clip(values, -128, 127), spec.dtype)


def small_integers(random: np.random.Generator, spec: TensorSpec, zeros: bool) -> Array:
    steps = random.integers(0, 3 if zeros else 2, spec.shape, np.int8)
    return np.asarray(steps * (1 if zeros else 2) - 1, spec.dtype)


def nudged(random: np.random.Generator, array: Array, size: float) -> Array:
    """Floats moved by a random part of `size`, and at least by about their own spacing."""
    if array.dtype.name not in FLOAT_DTYPES:
        return array
    size = max(size, 2 * epsilon(array.dtype.name))
    step = (random.random(array.shape, np.float32) * 2 - 1) * size
    return np.asarray(array + array * step, array.dtype)
