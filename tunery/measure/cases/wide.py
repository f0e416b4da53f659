"""Cases with wide inputs, which a kernel must pass to become a record.

A case compares only what every right kernel must agree on. A kind of input for which the function
defines nothing is left out.

Outputs that depend on the maximum of a NaN, or on a cast that overflows, are not compared, since
devices differ on them. Signed arithmetic is kept from overflowing, and no infinity is put where
padding would multiply it. To keep it short, a large function's kinds of floats are mixed into two
cases, and at most 131,072 values of an output are compared.
"""

import math
import zlib

import ml_dtypes
import numpy as np

from tunery.measure.cases import wide_inputs
from tunery.measure.cases.facts import SAFETY_FACTOR, Arrays, Facts, Reference, stored
from tunery.measure.cases.inputs import InputStyle
from tunery.measure.cases.wide_inputs import FINITE_FLOATS, PERIOD, SPECIAL_VALUES, Kind, Scale
from tunery.measure.checking import Case, distance, repeated
from tunery.workloads.tensors import FLOAT_DTYPES, Array, epsilon

# The most runs of the reference that one case takes.
RUNS_PER_WIDE_CASE = 8
# Past either, the kinds of floats share two cases, to keep the check short.
MOST_FLOPS_APART = 5e7
MOST_BYTES_APART = 4 << 20
MOST_COMPARED = 1 << 17
# Tried in turn until the outputs fit their dtype.
LARGE_SCALES = (2.0**20, 2.0**10, 2.0**5, 2.0**2)
OUTPUT_HEADROOM = 4


class WideCases:
    def __init__(self, facts: Facts, reference: Reference, style: InputStyle, first: Case) -> None:
        self._facts, self._hazards, self._specs = facts, facts.hazards, facts.arguments
        self._reference = reference
        self._signed = style.low < 0
        self._first = first
        self._floats = [i for i in first.initial if self._specs[i].dtype in FLOAT_DTYPES]
        self._integers = [i for i in first.initial if "int" in self._specs[i].dtype]
        # A sum of terms of one sign stops growing once its spacing nears their size.
        coarseness = facts.accumulation.terms * facts.accumulation.epsilon
        self._offset = 1 / (4 * coarseness) if coarseness else math.inf

    def kinds(self) -> list[Kind]:
        kinds = [Kind.INTEGERS] if self._integers and self._hazards.integer_bits else []
        if not self._floats or self._hazards.largest_float == 0:
            return kinds
        nbytes = sum(spec.nbytes for spec in self._specs)
        apart = self._facts.flops <= MOST_FLOPS_APART and nbytes <= MOST_BYTES_APART
        kinds += self._finite_kinds() if apart else [Kind.MIXED]
        # NumPy says what a catalog operator gives for NaN, whatever the order of its terms.
        defines_nan = self._reference.is_exact or not self._hazards.orders_nan
        if defines_nan and set(self._floats) & set(self._hazards.non_finite_arguments):
            kinds += [Kind.NAN, Kind.INFINITE] if apart else [Kind.NON_FINITE]
        return kinds

    def _finite_kinds(self) -> list[Kind]:
        suits = {Kind.OFFSET: self._offset >= 2, Kind.NEGATIVE: self._offset >= 3 and self._signed}
        return [kind for kind in FINITE_FLOATS if suits.get(kind, True)]

    def make(self, kind: Kind) -> list[Case]:
        """The case, or none if the reference gives nothing to compare at any scale."""
        random = np.random.default_rng([self._facts.seed, zlib.crc32(kind.encode())])
        for scale in self._scales(kind):
            case = Case({i: self._draw(random, i, kind, scale) for i in self._first.initial})
            case.kind = str(kind)
            initial = {i: repeated(values, self._specs[i]) for i, values in case.initial.items()}
            expected = self._reference.run(initial)
            if kind in SPECIAL_VALUES or all(self._fits(i, a) for i, a in expected.items()):
                case.places = {i: _sample(random, self._specs[i].size) for i in expected}
                case.expected = self._at_places(case, expected)
                del expected
                self._add_tolerance(random, case, initial, kind)
                if any(places.size for places in case.places.values()):
                    return [case]
        return []

    def _scales(self, kind: Kind) -> list[Scale]:
        largest = self._hazards.largest_float or math.inf
        has_halves = any(self._specs[index].dtype == "float16" for index in self._floats)
        # Inputs, and products that are taken in float16, stay normal numbers.
        tiny = 2.0**-4 if largest < math.inf else 2.0**-10 if has_halves else 2.0**-14
        if has_halves or kind != Kind.LARGE:
            largest = min(largest, LARGE_SCALES[1])
        sizes = sorted({min(size, largest) for size in LARGE_SCALES}, reverse=True)
        scaled = kind in (Kind.LARGE, Kind.OFFSET, Kind.NEGATIVE, Kind.MIXED)
        return [
            Scale(s, tiny, self._offset, self._signed) for s in (sizes if scaled else sizes[:1])
        ]

    def _draw(self, random: np.random.Generator, index: int, kind: Kind, scale: Scale) -> Array:
        spec = self._specs[index]
        if kind == Kind.INTEGERS and index in self._integers:
            return wide_inputs.integers(random, spec, self._hazards.integer_bits)
        if kind == Kind.INTEGERS or index not in self._floats:
            # The first case's are known to be sound as indices and divisors.
            return self._first.initial[index].reshape(-1)[:PERIOD]
        if kind == Kind.MIXED:
            return wide_inputs.mixed(random, spec, self._finite_kinds(), scale)
        values = wide_inputs.floats(random, spec, kind, scale)
        # NaN in a tensor that is broadcast, such as a scalar, could leave nothing else to see.
        largest = max(self._specs[i].size for i in self._hazards.non_finite_arguments or [index])
        allowed = index in self._hazards.non_finite_arguments and spec.size >= min(8, largest)
        if kind in SPECIAL_VALUES and allowed:
            terms = self._facts.accumulation.terms
            return wide_inputs.with_special_values(random, values, spec, kind, terms)
        return values

    def _fits(self, index: int, output: Array) -> bool:
        """Whether nothing has overflowed, or nearly. A mask's infinities are in every case."""
        dtype = self._specs[index].dtype
        if dtype not in FLOAT_DTYPES:
            return True
        limit = float(ml_dtypes.finfo(dtype).max) / OUTPUT_HEADROOM
        both = (stored(self._specs[index], output), self._first.expected[index])
        beyond, usual = (np.count_nonzero(~(np.abs(array) <= limit)) for array in both)
        return bool(beyond <= usual)

    def _at_places(self, case: Case, outputs: Arrays) -> Arrays:
        return {
            index: stored(self._specs[index], np.reshape(array, -1)[case.places[index]])
            for index, array in outputs.items()
        }

    def _add_tolerance(
        self, random: np.random.Generator, case: Case, initial: Arrays, kind: Kind
    ) -> None:
        """Also drops the places whose value the function does not define."""
        rounding = self._rounding(kind)
        moved = [self._at_places(case, each) for each in self._moved(random, initial, rounding)]
        is_open = self._hazards.open_casts or kind in SPECIAL_VALUES
        readings = self._reference.readings if is_open else ()
        others = [self._at_places(case, run(initial)) for run in readings]
        for index, expected in case.expected.items():
            shifts = [_gap(each[index], expected) for each in moved]
            shift = np.max([np.zeros(expected.shape), *shifts], axis=0)
            shift += self._facts.unseen_shift(expected)
            defined = np.isfinite(shift)
            # The greatest shift, since one output on a knife's edge shows that there may be more.
            tolerance = shift + shift.max(initial=0, where=defined)
            tolerance = SAFETY_FACTOR * (tolerance + self._own_error(index, expected, rounding))
            if self._hazards.rounds_at_ties and expected.dtype.kind in "iu":
                defined &= shift <= 1
                tolerance = np.minimum(tolerance, 1)
            for other in others:
                defined &= _gap(other[index], expected) <= tolerance / SAFETY_FACTOR
            case.places[index], case.expected[index] = (
                case.places[index][defined],
                expected[defined],
            )
            tolerance = np.minimum(tolerance[defined], np.finfo("float32").max)
            case.tolerance[index] = tolerance.astype("float32")

    def _rounding(self, kind: Kind) -> float:
        """The errors in a sum of one sign add up faster than those of random signs."""
        accumulation = self._facts.accumulation
        one_sign = kind in (Kind.OFFSET, Kind.NEGATIVE, Kind.MIXED) and self._offset >= 2
        drift = accumulation.epsilon * accumulation.terms / 32
        return max(accumulation.rounding, drift if one_sign or not self._signed else 0)

    def _moved(self, random: np.random.Generator, initial: Arrays, rounding: float) -> list[Arrays]:
        """The outputs for inputs that are off by a rounding error."""
        if not self._floats:
            return []
        # After a sum, a steep function may jump when its argument moves one way, and not the other.
        jumps = self._facts.accumulation.terms > 1 and not self._hazards.scales_freely
        steps = {
            index: wide_inputs.steps(random, self._specs[index].shape) for index in self._floats
        }
        return [
            self._reference.run(
                initial
                | {
                    i: self._nudged(i, initial[i], sign * step, rounding)
                    for i, step in steps.items()
                }
            )
            for sign in ((1, -1) if jumps else (1,))
        ]

    def _nudged(self, index: int, array: Array, step: Array, rounding: float) -> Array:
        if index in self._facts.rounded_inputs:
            rounding = max(rounding, epsilon(array.dtype.name))
        wide = array if array.dtype == "float64" else array.astype("float32")
        dtype = wide.dtype if self._reference.is_exact else array.dtype
        moved = wide * (1 + step.astype(wide.dtype) * max(rounding, 2 * epsilon(dtype.name)))
        if not self._hazards.scales_freely:
            moved += step * epsilon(wide.dtype.name)  # as in 1 + x, which rounds a tiny x
        return np.asarray(moved, dtype)

    def _own_error(self, index: int, expected: Array, rounding: float) -> Array | float:
        """The rounding of an output, apart from what its inputs bring."""
        dtype = self._specs[index].dtype
        if dtype not in FLOAT_DTYPES:
            return 0
        magnitude = np.nan_to_num(np.abs(expected), nan=0, posinf=0).astype("float64")
        limits = ml_dtypes.finfo(dtype)
        # Devices may flush subnormal numbers to zero, though not those of float16.
        floor = float(limits.smallest_subnormal if dtype == "float16" else limits.smallest_normal)
        if not self._hazards.scales_freely:
            # Such a function may cancel numbers of about 1, as 1 + erf(x) does.
            floor += epsilon(expected.dtype.name if self._reference.is_exact else dtype)
        return np.asarray((rounding + epsilon(dtype)) * magnitude + floor)


def _sample(random: np.random.Generator, size: int) -> Array:
    """Both ends, where the edges and the tails of tiles are, and places at random between."""
    if size <= MOST_COMPARED:
        return np.arange(size, dtype="uint32")
    ends = np.arange(MOST_COMPARED // 4)
    between = np.sort(random.integers(ends.size, size - ends.size, MOST_COMPARED // 2))
    between = between[np.diff(between, prepend=0) > 0]
    return np.concatenate([ends, between, size - ends.size + ends]).astype("uint32")


def _gap(a: Array, b: Array) -> Array:
    """0 between two NaNs or two equal infinities, and infinite between unlike kinds of value."""
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(distance(a, b), nan=math.inf, posinf=math.inf))
