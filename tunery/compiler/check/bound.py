"""The error of a model in lower precision, which `--max-error` bounds."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .agreement import FLOAT_DTYPES, Array


class Bound(NamedTuple):
    max_error: float
    calibrated_on: Sequence[str]  # the digests of the examples that may not judge it


def relative_error(actual: Array, expected: Array) -> float:
    """The norm of the difference over that of `expected`.

    It is infinite for any change to an output that holds no floats or only zeros, and for any
    change to where NaN and infinities are. Those places count in neither norm.
    """
    if actual.shape != expected.shape or expected.dtype.name not in FLOAT_DTYPES:
        return 0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype("float64").ravel(), expected.astype("float64").ravel()
    if not (finite := np.isfinite(actual) & np.isfinite(expected)).all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    # Not by BLAS, whose threads would go on spinning beside those of the model.
    change, size = (math.sqrt(np.square(x).sum()) for x in (actual - expected, expected))
    return change and (change / size if size else math.inf)


def example_digest(example: Sequence[Array]) -> str:
    """By this a log knows the examples that calibrated it, whatever their files are called."""
    digest = hashlib.sha256()
    for array in example:
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.hexdigest()[:32]
