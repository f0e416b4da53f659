"""The check: whether a built model gives the outputs of its source. This file needs no TVM.

It sees the two only through their methods, so each may live in another process.

Random floats are normal. Integers that index a table take any index, bytes any value, and other
integers 0 or 1, which suits masks. If no result is finite, it tries positive floats and constant
integers. These variations follow:
- Floats 30 times as large, and each single boolean inverted, for the ends of `erf` and `exp`.
- Each mask with a row of zeros, for faults on padding.
- Integers up to 100, and odd ones of up to 62 bits, for lost digits.
- Values around those that the model compares with, for the rare branches of an `If`.

An ONNX file may have no single answer for the last three, as when an integer overflows. So a
difference there does not count if onnx's own evaluator disagrees with ONNX Runtime too. The size at
which several ranges are all at their tops gets no variations.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..dimensions import Sizes, label_of, usual_sizes
from .agreement import FLOAT_DTYPES, Array, Difference, difference
from .bound import example_digest
from .inputs import (
    InputsError,
    enlarged,
    with_a_row_hidden,
    with_flags_turned,
    with_large_integers,
    with_small_integers,
)
from .sizes import sizes_to_check, sizes_to_time
from .source import Reference, UncheckableError

if TYPE_CHECKING:
    from .library import Library

# The most runs that are spent on looking for inputs which reach a branch.
MOST_PROBES = 200
# An output of few values gets more runs, since in five they may all move little by chance.
PERTURBED_RUNS, MOST_PERTURBED_RUNS, FEW_VALUES = 5, 10, 16
PROBED_VALUES = (0, 1, -1, 1000, -1000)

# The inputs at some places, and the value that fills them.
Fill = tuple[tuple[int, ...], float]


class Check:
    """Its attributes hold what it has found so far, also after an error."""

    def __init__(self, reference: Reference, own_inputs: Sequence[Path]) -> None:
        """Raises UncheckableError if the source runs on none of the inputs."""
        self._reference, self._examples = reference, reference.examples(own_inputs)
        self.source = reference.describe()
        bound = self.source.bound
        # The examples that judge the error of a model in lower precision, each of them once.
        by_digest = {example_digest(arrays): arrays for _, arrays in self._examples if bound}
        self.judges = [
            x for key, x in by_digest.items() if bound and key not in bound.calibrated_on
        ]
        if bound and not self.judges:
            raise InputsError(
                f"the model's precision was lowered, within an error of {bound.max_error:g}. To "
                "judge that, give at least one example that did not calibrate it"
            )
        self.errors: dict[str, float] = {}  # each output's worst over those examples
        self._kept: dict[int, Array] = {}
        if own_inputs:
            self.first_sizes, self.first_inputs = self._examples[0]
            # They may be weights, for which random values would say little.
            self._kept = {at: self.first_inputs[at] for at in self.source.fixed_floats}
        else:
            self.first_sizes = usual_sizes(self.source.ranges)
            if isinstance(drawn := reference.random_inputs(self.first_sizes), str):
                raise UncheckableError(drawn)
            self.first_inputs = drawn
        self.inputs = self.first_inputs  # the last that both ran on
        self.outputs: dict[str, Difference] = {}  # on the first inputs, or on those that fail
        self.sizes: list[tuple[Sizes, str | None]] = []  # each with why the source did not run
        self.to_time: dict[str, list[Array]] = {}  # the inputs of some sizes, by their labels
        self.unreached: set[str] = set()
        self._ways: list[list[Fill]] = []  # each changes inputs so that they reach a branch

    def fault_of(self, library: "Library") -> str | None:
        """How the library disagrees with the source, or None if it agrees on every case."""
        self._library, self.unreached = library, library.branches()
        others = sizes_to_check(self.source.ranges, library.switches())
        every = [self.first_sizes, *(each for each in others if each != self.first_sizes)]
        for sizes in every:
            is_first = sizes is self.first_sizes
            inputs = self._inputs_at(sizes)
            self.sizes.append((sizes, inputs if isinstance(inputs, str) else None))
            if isinstance(inputs, str):  # as when two lengths together pass a table's end
                continue
            if is_first or sizes in sizes_to_time(self.source.ranges):
                self.to_time[label_of(sizes)] = inputs
            faults = self._faults(inputs, is_first, is_first or sizes is every[-1])
            # With several ranges at their tops a run is very long, and each top has had the rest.
            tops = [sizes[name] == each.high for name, each in self.source.ranges.items()]
            is_corner = not is_first and sizes is not every[-1] and tops[1:] and all(tops)
            if fault := next(
                filter(None, itertools.islice(faults, 1 if is_corner else None)), None
            ):
                return f"the built model disagrees with {self.source.runner}: {fault}"
        for number, (sizes, inputs) in enumerate(self._examples[1:], 2):
            if fault := self._fault(inputs, self._reference.run(inputs)):
                self.sizes.append((sizes, None))
                source = f"{self.source.runner} on file {number} of the inputs"
                return f"the built model disagrees with {source}: {fault}"
        return None

    def excess_of(self, library: "Library") -> str | None:
        """How a library that agrees with its rewritten source breaks the bound, if it does."""
        if not (bound := self.source.bound):
            return None
        errors = [self._reference.errors_of(each, library.run(each)) for each in self.judges]
        self.errors = dict(zip(self.outputs, map(max, zip(*errors, strict=True)), strict=True))
        name, worst = max(self.errors.items(), key=lambda item: item[1])
        if worst <= bound.max_error:
            return None
        return f"{name!r:.80} has an error of {worst:.3g}, past the bound of {bound.max_error:g}"

    def _inputs_at(self, sizes: Sizes) -> list[Array] | str:
        """Or else why the source takes none."""
        if sizes == self.first_sizes:
            return self.first_inputs
        if isinstance(drawn := self._reference.random_inputs(sizes), str):
            return drawn
        return [self._kept.get(place, array) for place, array in enumerate(drawn)]

    def at_last_sizes(self, fault: str) -> str:
        is_ranged = self.source.ranges and self.sizes
        return f"at {label_of(self.sizes[-1][0])}, {fault}" if is_ranged else fault

    def compare(self, library: "Library", inputs: Sequence[Array]) -> str | None:
        """The fault on one set of inputs."""
        self._library, self.unreached = library, set()
        return self._fault(inputs, self._reference.run(inputs))

    def _faults(
        self, inputs: list[Array], is_first: bool, tries_integers: bool
    ) -> Iterator[str | None]:
        expected = self._reference.run(inputs)
        yield self._fault(inputs, expected)
        if is_first and self.unreached:
            yield from self._faults_in_branches(inputs)
        if is_first and self._examples:
            return
        ordinary = with_flags_turned(inputs)
        ordinary += enlarged(inputs, but=self._kept)
        for each in ordinary:
            outputs = self._reference.run_if_able(each)
            if outputs and all(np.isfinite(array).all() for array in outputs.values()):
                yield self._fault(each, outputs)
        numbers = self.source.integers if tries_integers else ()
        unusual = with_a_row_hidden(inputs, self.source.masks)
        unusual += with_small_integers(inputs, numbers)
        # Floats that follow from huge integers say little, so only the other outputs count.
        exact = [name for name, x in expected.items() if x.dtype.name not in FLOAT_DTYPES]
        large = with_large_integers(inputs, numbers if exact else ())
        for way in ([], *self._ways):
            for each in [inputs, *unusual] if way else unusual:
                yield self._unusual_fault(_filled(each, way))
            for each in large:
                yield self._unusual_fault(_filled(each, way), exact)

    def _faults_in_branches(self, inputs: list[Array]) -> Iterator[str | None]:
        """Fill inputs with values around those that the model compares with, the smallest first."""
        around = (t + step for t in self._library.thresholds() for step in (1, 0, -1))
        values = [each for each in dict.fromkeys([*around, *PROBED_VALUES]) if math.isfinite(each)]
        places = sorted(self.source.free, key=lambda place: inputs[place].size)
        groups = dict.fromkeys([*((place,) for place in places), tuple(places)])
        waiting: list[list[Fill]] = [[(group, value)] for group in groups for value in values]
        fills = [way[0] for way in waiting]
        for _ in range(MOST_PROBES):
            if not (waiting and self.unreached):
                return
            changed, before = _filled(inputs, way := waiting.pop(0)), len(self.unreached)
            runs = self._reference.run_if_able(changed)
            if runs and not self.unreached.isdisjoint(self._library.branches_taken(changed)):
                yield self._unusual_fault(changed)
            if len(self.unreached) < before:
                self._ways.append(way)
                waiting[:0] = ([*way, fill] for fill in fills if fill[0] != way[-1][0])

    def _unusual_fault(self, inputs: Sequence[Array], names: Sequence[str] = ()) -> str | None:
        """The source may refuse such inputs, or have no one answer, as when an integer overflows.

        So an output does not count if a second run of the source, by other code, gives another.
        """
        if not (expected := self._reference.run_if_able(inputs)):
            return None
        differences = self._differences(inputs, expected)
        wrong = {n: d for n, d in differences.items() if d.fault and n in (names or differences)}
        for name in self._reference.disputed(inputs) if wrong else ():
            wrong.pop(name, None)
        if wrong:
            self.outputs = differences
        return _first_fault(wrong)

    def _fault(self, inputs: Sequence[Array], expected: Mapping[str, Array]) -> str | None:
        differences = self._differences(inputs, expected)
        if (fault := _first_fault(differences)) or not self.outputs:
            self.outputs = differences
        return fault

    def _differences(
        self, inputs: Sequence[Array], expected: Mapping[str, Array]
    ) -> dict[str, Difference]:
        self.inputs = list(inputs)
        actual = self._library.run(inputs)
        if self.unreached:
            self.unreached -= self._library.branches_taken(inputs)
        if len(actual) != len(expected):
            return {"": Difference(None, 0, f"has {len(actual)} outputs, not {len(expected)}")}
        run = functools.cache(lambda seed: self._reference.run_perturbed(inputs, seed))
        nearer = functools.cache(lambda: self._reference.run_nearer_original(inputs))

        def perturbed(place: int) -> Iterator[Array]:
            count = PERTURBED_RUNS if actual[place].size > FEW_VALUES else MOST_PERTURBED_RUNS
            runs = itertools.chain([nearer()] if self.source.bound else [], map(run, range(count)))
            return (outputs[place] for outputs in runs if outputs)

        return {
            name: difference(
                actual[place], array, self.source.precision, functools.partial(perturbed, place)
            )
            for place, (name, array) in enumerate(expected.items())
        }


def _filled(inputs: Sequence[Array], way: Sequence[Fill]) -> list[Array]:
    result = list(inputs)
    with np.errstate(all="ignore"):
        for places, value in way:
            for place in places:
                result[place] = np.full(inputs[place].shape, value).astype(inputs[place].dtype)
    return result


def _first_fault(differences: Mapping[str, Difference]) -> str | None:
    faults = (
        f"{repr(name)[:80] if name else 'it'} {each.fault}"
        for name, each in differences.items()
        if each.fault
    )
    return next(faults, None)
