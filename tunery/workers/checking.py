"""Cases that a kernel must pass, and how its outputs are judged. Needs only NumPy."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

from tunery.workloads import nibbles
from tunery.workloads.tensors import FLOAT_DTYPES, Array, TensorSpec

_PARTS = ("initial", "expected", "tolerance")


class WrongError(Exception):
    """A kernel has failed a case. The message says how."""


@dataclass
class Case:
    """Arrays by argument position. An argument with no initial value is poisoned."""

    initial: dict[int, Array] = field(default_factory=dict)
    expected: dict[int, Array] = field(default_factory=dict)
    tolerance: dict[int, Array] = field(default_factory=dict)  # where missing, results are exact

    def memory(self, index: int, spec: TensorSpec, high: bool) -> Array:
        return starting_bytes(spec, self.initial.get(index, poison(spec.dtype, high)))


def poison(dtype: str, high: bool) -> Array:
    """A value that ruins any result that it leaks into.

    NaN would vanish in a minimum or a maximum, and either extreme in one of the two, so a
    thorough check uses both.
    """
    if dtype == "bool":
        return np.array(high)
    limits = ml_dtypes.finfo(dtype) if dtype in FLOAT_DTYPES else ml_dtypes.iinfo(dtype)
    return np.array(limits.max if high else limits.min, dtype)


def starting_bytes(spec: TensorSpec, value: Array) -> Array:
    """An argument's memory, from its initial value or its poison."""
    array = np.ascontiguousarray(np.broadcast_to(value, spec.shape or (1,))).reshape(-1)
    return nibbles.pack(array) if spec.dtype == "int4" else array.view(np.uint8)


def fault(case: Case, index: int, spec: TensorSpec, memory: Array) -> str | None:
    """What is wrong with an argument's bytes after a run, if anything is."""
    if index in case.expected:
        actual = memory.view(spec.dtype).reshape(spec.shape)
        return mismatch(spec, actual, case.expected[index], case.tolerance.get(index))
    if not np.array_equal(memory, starting_bytes(spec, case.initial[index])):
        return f"the kernel changed its input {spec.name}"
    return None


def mismatch(
    spec: TensorSpec, actual: Array, expected: Array, tolerance: Array | None
) -> str | None:
    """Say how an output differs from the reference, if it does."""
    actual = actual.astype(expected.dtype, copy=False)
    with np.errstate(all="ignore"):
        right = np.asarray(actual == expected)
        if tolerance is not None:
            right = right | (np.abs(actual - expected) <= tolerance)
    if right.all():
        return None
    first = np.unravel_index(np.argmin(right), right.shape)
    margin = "" if tolerance is None else f" within {tolerance[first]:.2g}"
    return (
        f"{right.size - np.count_nonzero(right)} of {right.size} values of {spec.name} are wrong; "
        f"at {list(map(int, first))} it gave {actual[first]!s}, not {expected[first]!s}{margin}"
    )


def save_cases(path: Path, arguments: Sequence[TensorSpec], cases: Sequence[Case]) -> None:
    arrays = {"arguments": np.array(json.dumps([vars(argument) for argument in arguments]))}
    for number, case in enumerate(cases):
        for part in _PARTS:
            for index, array in getattr(case, part).items():
                arrays[f"{number}.{part}.{index}"] = array
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **{k: _portable(a) for k, a in arrays.items()})


def _portable(array: Array) -> Array:
    """NumPy's files do not know bfloat16 or int4."""
    return array.view(f"u{array.itemsize}") if array.dtype.name in ("bfloat16", "int4") else array


def load_cases(path: Path) -> tuple[list[TensorSpec], list[Case]]:
    cases: dict[str, Case] = {}
    with np.load(path) as arrays:
        arguments = list(map(TensorSpec.from_json, json.loads(arrays["arguments"].item())))
        for key in arrays.files[1:]:
            number, part, index = key.split(".")
            array = arrays[key]
            if part == "initial":
                array = array.view(arguments[int(index)].dtype)
            getattr(cases.setdefault(number, Case()), part)[int(index)] = array
    return arguments, list(cases.values())
