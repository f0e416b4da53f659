"""Tensor signatures, and the limits on a workload's size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tunery.core.errors import InvalidError
from tunery.core.words import readable_size

Array = NDArray[Any]

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_DTYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES, "int4", "bool")
# Only the catalog stores weights in these, and decodes them itself. Checks take them as exact.
STORAGE_DTYPES = ("float8_e4m3fn", "float8_e5m2")

# Two minutes a run at 80 GFLOP/s: no search gets anywhere past that.
MAX_FLOPS = 1e13


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TensorSpec":
        return cls(data["name"], tuple(data["shape"]), data["dtype"])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.dtype == "int4":
            return -(-self.size // 2)
        return self.size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Accumulation:
    terms: float
    epsilon: float

    @property
    def rounding(self) -> float:
        """The relative error to expect from summing in another order."""
        return self.epsilon * math.sqrt(self.terms)


@dataclass(frozen=True)
class Hazards:
    """How wide a function's inputs may be while all of its right kernels still agree."""

    largest_float: float | None = None  # None: any; 0: only ordinary inputs
    integer_bits: int = 64  # of signed inputs; 0: only ordinary inputs
    non_finite_arguments: tuple[int, ...] = ()  # those that may hold NaN and infinities
    orders_nan: bool = False  # whether NaN reaches a condition depends on a reduction's order
    scales_freely: bool = False  # its rounding errors shrink with its inputs
    open_at_nan: bool = False  # it has an operation whose result for NaN varies by device
    open_casts: bool = False  # it casts floats to integers, which may not hold them
    rounds_at_ties: bool = False  # its results are rounded to levels, which may go either way
    sum_scales: tuple[int, ...] = ()  # the arguments by which it scales a sum of integers


def epsilon(dtype: str) -> float:
    """The spacing of a dtype's values at 1, and 0 for dtypes that do not round."""
    return float(ml_dtypes.finfo(dtype).eps) if dtype in FLOAT_DTYPES else 0.0


def distance(first: Sequence[TensorSpec], second: Sequence[TensorSpec]) -> float:
    """By how many doublings two signatures' extents differ on average; infinite if unalike.

    Inputs after the second are left out: they are an epilogue's, which hardly changes a schedule.
    """
    first, second = ([*each[:-1][:2], each[-1]] for each in (first, second))
    kinds = [[(len(tensor.shape), tensor.dtype) for tensor in each] for each in (first, second)]
    if kinds[0] != kinds[1]:
        return math.inf
    ours, theirs = ([e for tensor in each for e in tensor.shape] for each in (first, second))
    return sum(abs(math.log2(a / b)) for a, b in zip(ours, theirs, strict=True)) / max(len(ours), 1)


def check_size(tensors: Iterable[TensorSpec], flops: float, max_bytes: int) -> None:
    total = sum(tensor.nbytes for tensor in tensors)
    if total > max_bytes:
        raise InvalidError(
            f"the tensors need {readable_size(total)} of memory, past the limit of "
            f"{readable_size(max_bytes)} by {readable_size(total - max_bytes)}. "
            "TUNERY_MAX_TENSOR_BYTES sets that limit",
            "workload",
        )
    if flops > MAX_FLOPS:
        raise InvalidError(
            f"one run takes {flops / 1e12:,.1f} trillion operations, past the limit of "
            f"{MAX_FLOPS / 1e12:,.0f} trillion",
            "workload",
        )
