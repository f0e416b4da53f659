"""What is needed to make a workload's cases: facts about its function, and its reference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tunery.measure.checking import poison
from tunery.workloads.tensors import (
    FLOAT_DTYPES,
    STORAGE_DTYPES,
    Accumulation,
    Array,
    Hazards,
    TensorSpec,
)

Arrays = dict[int, Array]
Run = Callable[..., Arrays]

SAFETY_FACTOR = 4
# The names in a reference's library of the function's two readings, and whether each keeps NaN.
READINGS = {"keeping_nan": True, "dropping_nan": False}


@dataclass(frozen=True)
class Facts:
    """What was read from a function in order to make its cases."""

    arguments: tuple[TensorSpec, ...]
    seed: int
    outputs: tuple[int, ...]
    index_limits: tuple[int | None, ...]  # for each argument
    accumulation: Accumulation
    overwrites_outputs: bool  # known for sure; otherwise a run decides
    flops: float
    hazards: Hazards
    rounded_inputs: tuple[int, ...] = ()  # as in `Operator`
    weights: tuple[int, ...] = ()  # the arguments that are constant

    def unseen_shift(self, expected: Array) -> Array | float:
        """What another order of the sum does to an output, if 8-bit floats cannot show that."""
        is_coarse = any(argument.dtype in STORAGE_DTYPES for argument in self.arguments)
        size = np.nan_to_num(np.abs(expected), nan=0, posinf=0)
        return np.asarray(self.accumulation.rounding * size) if is_coarse else 0.0

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return replace(
            cls(**data),
            arguments=tuple(map(TensorSpec.from_json, data["arguments"])),
            accumulation=Accumulation(**data["accumulation"]),
            hazards=Hazards(**data["hazards"]),
        )


@dataclass(frozen=True)
class Reference:
    run: Run
    # Other results that are just as right. Outputs on which they differ are not compared.
    readings: tuple[Run, ...] = ()
    is_exact: bool = False  # it computes in float64, from inputs of any dtype

    @classmethod
    def of_library(cls, library: Any, facts: Facts) -> Self:
        """A reference that was built for the CPU, where it takes int8 for int4."""
        names = ["main", *filter(library.implements_function, READINGS)]
        run, *readings = (functools.partial(_run, library[name], facts) for name in names)
        return cls(run, tuple(readings))


def _run(function: Any, facts: Facts, initial: Arrays, high: bool = True) -> Arrays:
    import tvm  # not at the top, since a worker imports this module and never TVM

    arrays = [
        initial[index] if index in initial else np.full(spec.shape, poison(spec.dtype, high))
        for index, spec in enumerate(facts.arguments)
    ]
    tensors = [tvm.runtime.tensor(a.astype("int8") if a.dtype == "int4" else a) for a in arrays]
    function(*tensors)
    return {index: tensors[index].numpy() for index in facts.outputs}


def stored(spec: TensorSpec, array: Array) -> Array:
    """An output or a tolerance, in the dtype in which a case keeps it."""
    if spec.dtype not in FLOAT_DTYPES:
        return np.asarray(array, spec.dtype)
    return np.asarray(array, "float64" if spec.dtype == "float64" else "float32")
