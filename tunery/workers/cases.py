"""Making a workload's cases: seeded inputs, the reference's outputs, and a tolerance.

It needs no compiler, so a pack can do it where its kernels run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import tvm

from tunery.workers.checking import Case, poison, save_cases
from tunery.workers.inputs import InputStyle, draw, nudged, small_integers
from tunery.workloads.tensors import FLOAT_DTYPES, Accumulation, Array, TensorSpec, epsilon

Arrays = dict[int, Array]

SAFETY_FACTOR = 4
# Fewer output values than this say too little, of the kernel and of its rounding.
ENOUGH_OUTPUTS = 16
# Past this product of epsilon and terms, one lost term can hide within the tolerance.
COARSE_SUM = 1e-3


@dataclass(frozen=True)
class Recipe:
    """What was read from a function in order to make its cases."""

    arguments: tuple[TensorSpec, ...]
    seed: int
    outputs: tuple[int, ...]
    index_limits: tuple[int | None, ...]  # for each argument
    accumulation: Accumulation
    overwrites_outputs: bool  # known for sure; otherwise a run decides

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        arguments = tuple(map(TensorSpec.from_json, data["arguments"]))
        accumulation = Accumulation(**data["accumulation"])
        return replace(cls(**data), arguments=arguments, accumulation=accumulation)


def write_cases(recipe: Recipe, run: Callable[..., Arrays], style: InputStyle, path: Path) -> bool:
    """Returns False if inputs of this style give the reference no finite result."""
    with np.errstate(all="ignore"):
        cases = _CaseMaker(recipe, run, style).cases()
    if cases:
        save_cases(path, recipe.arguments, cases)
    return bool(cases)


def run_library(library: Any, recipe: Recipe, initial: Arrays, high: bool = True) -> Arrays:
    """A reference that was built for the CPU, where it takes int8 for int4."""
    arrays = [
        initial[index] if index in initial else np.full(spec.shape, poison(spec.dtype, high))
        for index, spec in enumerate(recipe.arguments)
    ]
    tensors = [tvm.runtime.tensor(a.astype("int8") if a.dtype == "int4" else a) for a in arrays]
    library["main"](*tensors)
    return {index: tensors[index].numpy() for index in recipe.outputs}


class _CaseMaker:
    def __init__(self, recipe: Recipe, run: Callable[..., Arrays], style: InputStyle) -> None:
        self.arguments = recipe.arguments
        self.outputs = set(recipe.outputs)
        self.limits = recipe.index_limits
        self.accumulation = recipe.accumulation
        self.run = run
        self.style = style
        self.random = np.random.default_rng(recipe.seed)
        self.inputs = set(range(len(self.arguments))) - self.outputs
        if not recipe.overwrites_outputs and self._keeps_old_outputs():
            self.inputs |= self.outputs

    def _keeps_old_outputs(self) -> bool:
        """Whether it updates an output in place or writes only part, and so cannot be poisoned."""
        initial = {index: self._draw(index) for index in sorted(self.inputs)}
        high, low = self.run(initial, high=True), self.run(initial, high=False)
        return any(high[index].tobytes() != low[index].tobytes() for index in self.outputs)

    def cases(self) -> list[Case]:
        fewest = min(self.arguments[index].size for index in self.outputs)
        small = sum(argument.nbytes for argument in self.arguments) < 1 << 20
        count = min(-(-ENOUGH_OUTPUTS // fewest), 8 if small else 2)
        cases, shifts = [], []
        for _ in range(count):
            initial = {index: self._draw(index) for index in sorted(self.inputs)}
            expected = self.run(initial)
            if not self._usable(expected):
                return []
            cases.append(Case(initial, {i: self._stored(i, a) for i, a in expected.items()}))
            shifts.append(self._shifts(initial, expected))
        for index in shifts[0]:
            typical = np.quantile([shift[index] for shift in shifts], 0.999)
            for case, shift in zip(cases, shifts, strict=True):
                case.tolerance[index] = self._tolerance(index, case, shift[index] + typical)
        return cases + self._exact_cases()

    def _draw(self, index: int) -> Array:
        return draw(self.random, self.arguments[index], self.style, self.limits[index])

    def _usable(self, outputs: Arrays) -> bool:
        if self.style.allows_infinity:
            return not any(np.isnan(array).any() for array in outputs.values())
        # NumPy's float64 may hold what the output's own dtype cannot.
        rounded = (array.astype(self.arguments[index].dtype) for index, array in outputs.items())
        return all(np.isfinite(array).all() for array in rounded)

    def _stored(self, index: int, array: Array) -> Array:
        dtype = self.arguments[index].dtype
        if dtype not in FLOAT_DTYPES:
            return np.asarray(array, dtype)
        return np.asarray(array, "float64" if dtype == "float64" else "float32")

    def _shifts(self, initial: Arrays, expected: Arrays) -> Arrays:
        """How far each output moves when the inputs move by a rounding error.

        This follows cancellation and steep or flat epilogues, which a bound from the output's
        size alone does not.
        """
        size = self.accumulation.rounding
        moved = self.run({i: nudged(self.random, array, size) for i, array in initial.items()})
        return {
            index: np.nan_to_num(self._stored(index, np.abs(moved[index] - array)), nan=0, posinf=0)
            for index, array in expected.items()
            if self.arguments[index].dtype in FLOAT_DTYPES
        }

    def _tolerance(self, index: int, case: Case, shift: Array) -> Array:
        relative = self.accumulation.rounding + epsilon(self.arguments[index].dtype)
        magnitude = np.nan_to_num(np.abs(case.expected[index]), posinf=0)
        return self._stored(index, SAFETY_FACTOR * (relative * magnitude + shift))

    def _exact_cases(self) -> list[Case]:
        """For long or narrow sums, a case of small integers, whose sum is the same in any order."""
        terms, spacing = self.accumulation.terms, self.accumulation.epsilon
        if terms * spacing < COARSE_SUM or self.accumulation.rounding > 0.5:
            return []
        # A zero hides the loss of its term, but zeros keep a sum small enough to be exact.
        return self._exact_case(zeros=False) or self._exact_case(zeros=True)

    def _exact_case(self, zeros: bool) -> list[Case]:
        spacing = self.accumulation.epsilon
        initial = {
            index: small_integers(self.random, self.arguments[index], zeros)
            if self.arguments[index].dtype in FLOAT_DTYPES
            else self._draw(index)
            for index in sorted(self.inputs)
        }
        expected = {index: self._stored(index, a) for index, a in self.run(initial).items()}
        coarsest = max(spacing, *(epsilon(self.arguments[index].dtype) for index in self.outputs))
        exact = all(
            (np.abs(array) * coarsest <= 0.5).all() and (array == np.round(array)).all()
            for array in expected.values()
        )
        return [Case(initial, expected)] if exact else []
