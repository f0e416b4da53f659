"""Making a workload's cases: seeded inputs, the reference's outputs, and a tolerance.

It needs no compiler, so a pack can do it where its kernels run.

Floats are drawn from [-1, 1] or, if the result is then not finite, from [0.25, 1] or [1, 2]. As a
last choice infinities are accepted, which masks produce. An output of under 16 values gets up to 8
cases, since one would show too little.

Where a sum's rounding errors are wide enough to hide a dropped term (its epsilon times its length
passes 0.001), one more case has inputs of -1, 0 and 1, whose sums are exact in any order. It is
left out if the outputs are not small integers, as for a mean or a softmax.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tunery.measure.cases.facts import SAFETY_FACTOR, Arrays, Facts, Reference, stored
from tunery.measure.cases.inputs import InputStyle, draw, nudged, small_integers, trained_bytes
from tunery.measure.cases.wide import RUNS_PER_WIDE_CASE, WideCases
from tunery.measure.checking import Case, distance, save_cases
from tunery.workloads.tensors import FLOAT_DTYPES, Array, epsilon

# Fewer output values than this say too little, of the kernel and of its rounding.
ENOUGH_OUTPUTS = 16
# Past this product of epsilon and terms, one lost term can hide within the tolerance.
COARSE_SUM = 1e-3
# With a larger scale, sums of bytes would be clipped to the last level, which hides their errors.
LEVELS_PER_PRODUCT = 1 / 32


def write_cases(
    facts: Facts, reference: Reference, style: InputStyle, path: Path, seconds: float
) -> bool:
    """Returns False if inputs of this style give the reference no finite result.

    No wide case is begun that is not expected to be made within `seconds`.
    """
    start = time.monotonic()
    with np.errstate(all="ignore"):
        if not (cases := _CaseMaker(facts, reference, style).cases()):
            return False
        slowest = (time.monotonic() - start) * RUNS_PER_WIDE_CASE / 2
        wide = WideCases(facts, reference, style, cases[0])
        skipped = _failures(path)
        for kind in wide.kinds():
            if kind not in skipped and time.monotonic() + slowest < start + seconds:
                # Written first, so that it is still there if the reference ends this process.
                _journal(path).write_text("\n".join([*skipped, kind]), encoding="utf-8")
                cases += wide.make(kind)
    _journal(path).unlink(missing_ok=True)
    save_cases(path, facts.arguments, cases)
    return True


def surviving_wide_inputs(write: Callable[[], bool], path: Path, failure: type[Exception]) -> bool:
    """Call `write`, which runs `write_cases` in another process, again if wide inputs end it.

    Each further call leaves out the kinds of input on which the reference has failed.
    """
    try:
        while True:
            before = _failures(path)
            try:
                return write()
            except failure:
                if _failures(path) == before:
                    raise
    finally:
        _journal(path).unlink(missing_ok=True)


def _journal(path: Path) -> Path:
    return path.with_suffix(".failed")


def _failures(path: Path) -> list[str]:
    journal = _journal(path)
    return journal.read_text(encoding="utf-8").splitlines() if journal.exists() else []


class _CaseMaker:
    def __init__(self, facts: Facts, reference: Reference, style: InputStyle) -> None:
        self.arguments = facts.arguments
        self.outputs = set(facts.outputs)
        self.limits = facts.index_limits
        self.accumulation = facts.accumulation
        self.unseen_shift = facts.unseen_shift
        self.run, self.facts = reference.run, facts
        self.readings = reference.readings if facts.hazards.rounds_at_ties else ()
        self.style = style
        self.random = np.random.default_rng(facts.seed)
        self.inputs = set(range(len(self.arguments))) - self.outputs
        if not facts.overwrites_outputs and self._keeps_old_outputs():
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
        for case in cases:
            self._allow_ties(case)
        return cases + self._exact_cases()

    def _allow_ties(self, case: Case) -> None:
        """An output may also be what it is when a value at a tie is rounded the other way."""
        for outputs in (run(case.initial) for run in self.readings):
            for index, expected in case.expected.items():
                gap = np.nan_to_num(distance(self._stored(index, outputs[index]), expected))
                case.tolerance[index] = np.maximum(case.tolerance.get(index, 0), gap, dtype="f4")

    def _draw(self, index: int) -> Array:
        spec, facts = self.arguments[index], self.facts
        if index in facts.weights and spec.dtype == "int8" and self.style.low < 0:
            return trained_bytes(self.random, spec)
        values = draw(self.random, spec, self.style, self.limits[index])
        if facts.hazards.rounds_at_ties and index in facts.hazards.sum_scales:
            terms = facts.flops / 2 / max(self.arguments[each].size for each in self.outputs)
            values = np.asarray(values * LEVELS_PER_PRODUCT / np.sqrt(max(terms, 1)), spec.dtype)
        return values

    def _usable(self, outputs: Arrays) -> bool:
        if self.style.allows_infinity:
            return not any(np.isnan(array).any() for array in outputs.values())
        # NumPy's float64 may hold what the output's own dtype cannot.
        rounded = (array.astype(self.arguments[index].dtype) for index, array in outputs.items())
        return all(np.isfinite(array).all() for array in rounded)

    def _stored(self, index: int, array: Array) -> Array:
        return stored(self.arguments[index], array)

    def _shifts(self, initial: Arrays, expected: Arrays) -> Arrays:
        """How far each output moves when the inputs move by a rounding error.

        This follows cancellation and steep or flat epilogues, which a bound from the output's
        size alone does not.
        """
        size = self.accumulation.rounding
        moved = self.run({i: nudged(self.random, array, size) for i, array in initial.items()})
        return {
            index: np.nan_to_num(
                self._stored(index, np.abs(moved[index] - array) + self.unseen_shift(array)),
                nan=0,
                posinf=0,
            )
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
