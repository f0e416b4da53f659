"""Making a workload's cases: seeded inputs, the reference's outputs, and a tolerance.

Runs in a disposable process, since a user's function may crash on its inputs.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunery.search.analysis import Schedule, Stage, loops_by_axis, stages_of
from tunery.search.loops import spread
from tunery.tvm_compat import build_library, use_threads
from tunery.workers.checking import Case, poison, save_cases
from tunery.workers.inputs import InputStyle, draw, nudged, small_integers
from tunery.workers.messages import DeviceInfo
from tunery.workloads import inspection
from tunery.workloads.function import Function
from tunery.workloads.operator import Operator
from tunery.workloads.tensors import FLOAT_DTYPES, Array, epsilon

Arrays = dict[int, Array]

SAFETY_FACTOR = 4
# Fewer output values than this say too little, of the kernel and of its rounding.
ENOUGH_OUTPUTS = 16
# Past this product of epsilon and terms, one lost term can hide within the tolerance.
COARSE_SUM = 1e-3
# A stage that takes more steps than this is too slow to run as it was written.
SLOW_STAGE = 5e7


def write_cases(
    function: Function, operator: Operator | None, device: DeviceInfo, style: InputStyle, path: Path
) -> bool:
    """Returns False if inputs of this style give the reference no finite result."""
    maker = _CaseMaker(function, operator, device, style)
    with np.errstate(all="ignore"):
        cases = maker.cases()
    if cases:
        save_cases(path, function.arguments, cases)
    return bool(cases)


class _CaseMaker:
    def __init__(
        self, function: Function, operator: Operator | None, device: DeviceInfo, style: InputStyle
    ) -> None:
        module = tvm.ir.load_json(function.module)
        self.arguments = function.arguments
        self.style = style
        self.random = np.random.default_rng(int(function.structural_hash))
        self.outputs = inspection.written_arguments(module["main"])
        self.limits = inspection.index_limits(module["main"])
        self.accumulation = inspection.roughest_accumulation(module["main"])
        self.inputs = set(range(len(self.arguments))) - self.outputs
        self.run: Callable[[Arrays], Arrays]
        if operator:
            self.run = functools.partial(_run_numpy, operator)
        else:
            unscheduled = _Unscheduled(module, function, device, self.outputs)
            self.run = unscheduled.run
            if unscheduled.keeps_old_outputs({index: self._draw(index) for index in self.inputs}):
                self.inputs |= self.outputs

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
        return draw(self.random, self.arguments[index], self.style, self.limits.get(index))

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
        initial = {
            index: small_integers(self.random, self.arguments[index])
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


def _run_numpy(operator: Operator, initial: Arrays) -> Arrays:
    return {len(initial): operator.exact_reference(*initial.values())}


def _hasten(schedule: Schedule, stage: Stage, threads: int) -> None:
    """Work on several outputs at a time. Each still gets its terms in the order written."""
    loops = loops_by_axis(schedule, stage)
    sweeps = [loop for axis, loop in loops.items() if axis in stage.reduced]
    outer, inner = [loops[axis] for axis in stage.spatial], []
    if all(access.strides.get(stage.spatial[-1], 0) in (0, 1, 2) for access in stage.inputs):
        inner.append(outer.pop())
    if outer:
        outer[-1], few = schedule.split(outer[-1], [None, 8])
        inner.insert(0, few)
    schedule.reorder(*outer, *sweeps, *inner)
    spread(schedule, outer, threads)


class _Unscheduled:
    """The function as submitted, but for the loop order of stages that would take seconds."""

    def __init__(
        self, module: Any, function: Function, device: DeviceInfo, outputs: set[int]
    ) -> None:
        use_threads(device.threads)
        self.arguments = function.arguments
        self.outputs = outputs
        schedule = tvm.s_tir.Schedule(module)
        stages = stages_of(schedule)
        self.overwrites_outputs = all(
            any(stage.fills(module["main"].params[index]) for stage in stages) for index in outputs
        ) and not inspection.reads_before_writing(module["main"], outputs)
        for stage in stages:
            if stage.volume() > SLOW_STAGE and stage.spatial and stage.reduced:
                _hasten(schedule, stage, device.threads)
        self.library = build_library(schedule.mod, tvm.target.Target(json.loads(device.target)))

    def run(self, initial: Arrays, high: bool = True) -> Arrays:
        tensors = [
            tvm.runtime.tensor(
                initial[index]
                if index in initial
                else np.full(argument.shape, poison(argument.dtype, high))
            )
            for index, argument in enumerate(self.arguments)
        ]
        self.library["main"](*tensors)
        return {index: tensors[index].numpy() for index in sorted(self.outputs)}

    def keeps_old_outputs(self, initial: Arrays) -> bool:
        """Whether it updates an output in place or writes only part, and so cannot be poisoned."""
        if self.overwrites_outputs:
            return False
        high, low = self.run(initial, high=True), self.run(initial, high=False)
        return any(high[index].tobytes() != low[index].tobytes() for index in self.outputs)
