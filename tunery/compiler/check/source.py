"""What the check needs of the user's model, whether it is an ONNX file or a Relax module."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..dimensions import Range, Sizes, usual_sizes
from .agreement import FLOAT_DTYPES, SAFETY_FACTOR, Array, difference
from .bound import Bound, relative_error
from .inputs import Example, Input, random_inputs, read_examples

# A perturbed value moves by up to this many times its dtype's spacing: in a narrow dtype, what
# storing it does, and in a wide one, what a long sum does.
NARROW_STEPS, WIDE_STEPS = 1, 16
# Smaller constants are scales, exponents and bounds, whose exact values matter.
SMALLEST_WEIGHT = 16

Runner = Callable[[Sequence[Array]], list[Array]]
# From inputs to a function that runs one inference on them.
Timed = Callable[[Sequence[Array]], Callable[[], object]]


class UncheckableError(ValueError):
    """The comparison cannot be made here, through no fault of the built model."""


class Source(ABC):
    bound: Bound | None = None  # if it has been rewritten to lower precisions

    @property
    @abstractmethod
    def runner_name(self) -> str: ...

    @abstractmethod
    def ranges(self) -> dict[str, Range]: ...

    @abstractmethod
    def signature(self, sizes: Sizes) -> list[Input]:
        """`sizes` has one for each of the ranges."""

    def needs_full_masks(self) -> bool:
        """Whether it takes a mask's sum for a length, so that one with holes has no meaning."""
        return False

    @abstractmethod
    def index_limits(self) -> dict[str, int]:
        """The inputs that index a table, each with the table's length."""

    def sizing_inputs(self) -> set[str]:
        """Those whose values decide the size of a tensor, so that a large one would fill memory."""
        return set()

    @abstractmethod
    def output_names(self, count: int) -> list[str]: ...

    @abstractmethod
    def float_dtypes(self) -> set[str]:
        """Those that it computes in."""

    @abstractmethod
    def operators(self) -> list[str]:
        """Those whose results depend on the inputs, in the order in which they run."""

    @abstractmethod
    def up_to(self, count: int) -> "Source":
        """The first so many operators. Its outputs are their results that the rest would use."""

    @abstractmethod
    def as_relax(self) -> Any:
        """The module that a user would give to the log's `build`."""

    @abstractmethod
    def reference(self, threads: int, random: np.random.Generator | None = None) -> Runner:
        """Runs the model without Tunery. With `random`, its weights are perturbed."""

    def allows_rounding(self) -> bool:
        """Whether it lets operands be rounded, which only a perturbed `reference` does."""
        return False

    def second_reference(self) -> Runner | None:
        """Runs the model by other code than `reference` does, if there is any."""
        return None

    def original(self, threads: int) -> Runner:
        """Runs the model as the user gave it, which is what a bound is about."""
        return self.reference(threads)

    def timed(self, threads: int) -> Timed | None:
        """The source as its user would run it, unless `reference` does just that."""
        return None

    def precision(self) -> str:
        return min(self.float_dtypes() or {"float64"}, key=FLOAT_DTYPES.index)


class Origin(NamedTuple):
    """What a Relax module was imported from."""

    source: Callable[[], Source]
    digest: str | None
    functions: set[Any]  # the module's, as they were imported


def with_origin(module: Any, source: Callable[[], Source], digest: str | None = None) -> Any:
    module.tunery_origin = Origin(source, digest, set(module.functions.values()))
    return module


def origin_of(module: Any) -> Origin | None:
    """None for a module that was not imported, or has been changed since. It is its own source."""
    origin: Origin | None = getattr(module, "tunery_origin", None)
    return origin if origin and origin.functions == set(module.functions.values()) else None


class Description(NamedTuple):
    """What the check needs to know of a source. Inputs are given by their places."""

    runner: str
    precision: str  # the narrowest dtype that it computes in
    operators: list[str]
    ranges: dict[str, Range]
    fixed_floats: list[int]  # those that hold floats, and have one shape at all sizes
    free: list[int]  # those that neither index a table nor decide a size
    masks: list[int]  # those that may be masks
    integers: list[int]  # those that may hold any integer
    bound: Bound | None


class Reference:
    """Runs a source, without any of the code that builds its library."""

    def __init__(self, source: Source, threads: int) -> None:
        self._whole, self._threads = source, threads
        self.load(None)

    def load(self, operators: int | None) -> None:
        """From now on run only the first so many operators, or with None all."""
        self._source = self._whole.up_to(operators) if operators else self._whole
        self._run: Runner = self._source.reference(self._threads)
        self._perturbed: dict[int, Runner] = {}
        self._last: tuple[Sequence[Array], dict[str, Array]] | None = None

    def describe(self) -> Description:
        source = self._whole
        bound = source.index_limits().keys() | source.sizing_inputs()
        inputs = source.signature(usual_sizes(source.ranges()))
        highest = source.signature({name: each.high + 1 for name, each in source.ranges().items()})
        free = {place: each for place, each in enumerate(inputs) if each.name not in bound}
        named = {place for place, each in free.items() if "mask" in each.name.lower()}
        whole = {place for place, each in free.items() if each.dtype not in FLOAT_DTYPES}
        integers = [place for place in sorted(whole - named) if free[place].dtype != "bool"]
        return Description(
            source.runner_name,
            source.precision(),
            source.operators(),
            source.ranges(),
            [at for at, x in enumerate(inputs) if x.dtype in FLOAT_DTYPES and x == highest[at]],
            list(free),
            [] if source.needs_full_masks() else sorted(named | whole),
            # Without a second reference, an overflow could not be told from a fault.
            integers if source.second_reference() else [],
            source.bound,
        )

    def examples(self, paths: Sequence[Path]) -> list[Example]:
        return read_examples(paths, self._whole.signature, self._whole.ranges())

    def errors_of(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[float]:
        """Each output's, against the model as the user gave it."""
        return list(map(relative_error, outputs, self._whole.original(self._threads)(inputs)))

    def random_inputs(self, sizes: Sizes) -> list[Array] | str:
        """Ones on which its results are finite, if any are. Or else why it takes none."""
        source, runnable, failure = self._whole, None, ""
        limits, full_masks = source.index_limits(), source.needs_full_masks()
        for inputs in random_inputs(source.signature(sizes), limits, full_masks):
            try:
                if all(np.isfinite(output).all() for output in self.run(inputs).values()):
                    return inputs
                runnable = inputs if runnable is None else runnable
            except Exception as error:
                failure = failure or " ".join(str(error).split())[:500]
        refusal = f"it takes none of the random inputs tried, so give yours: {failure}"
        return refusal if runnable is None else runnable

    def run(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """The last run is remembered, since inputs are tried here before they are compared."""
        if self._last and all(map(_is_same, self._last[0], inputs)):
            return self._last[1]
        outputs = self._run(inputs)
        if not all(isinstance(each, np.ndarray) and each.dtype != object for each in outputs):
            raise UncheckableError("not all of its outputs are tensors of numbers")
        named = dict(zip(self._source.output_names(len(outputs)), outputs, strict=True))
        self._last = inputs, named
        return named

    def run_if_able(self, inputs: Sequence[Array]) -> dict[str, Array] | None:
        with contextlib.suppress(Exception):  # each runner refuses inputs with errors of its own
            return self.run(inputs)
        return None

    def run_perturbed(self, inputs: Sequence[Array], seed: int) -> list[Array]:
        """With inputs that are off by a rounding error, and from seed 1 on with such weights."""
        random, precision = np.random.default_rng([seed, 1]), self._whole.precision()
        # Moving only the inputs would show nothing of what such a source lets a library do.
        seed += self._source.allows_rounding() or not any(
            each.dtype.name in FLOAT_DTYPES for each in inputs
        )
        with contextlib.suppress(Exception):  # then no error is excused
            # Kept for other inputs and sizes, since a large model takes seconds to load.
            if seed and seed not in self._perturbed:
                for_weights = np.random.default_rng([seed, 2])
                self._perturbed[seed] = self._source.reference(self._threads, for_weights)
            run = self._perturbed.get(seed, self._run)
            return run([perturbed(x, precision, random) for x in inputs])
        return []

    def run_nearer_original(self, inputs: Sequence[Array]) -> list[Array]:
        """Outputs that excuse errors as large as those of the lower precisions, and no larger.

        They spare most perturbed runs, each of which loads the model again.
        """
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # then none is excused
            if self._source.bound:
                originals = self._source.original(self._threads)(inputs)
                pairs = zip(self.run(inputs).values(), originals, strict=True)
                return [a + (b - a) / SAFETY_FACTOR if a.dtype.kind == "f" else a for a, b in pairs]
        return []

    def disputed(self, inputs: Sequence[Array]) -> list[str]:
        """The outputs that show an overflow or rounding, or on which a second reference differs."""
        first, precision = self.run(inputs), self._whole.precision()
        names = [name for name, array in first.items() if _has_lost_digits(array)]
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # then the first stands
            if run := self._source.second_reference():
                pairs = zip(first.items(), map(np.asarray, run(inputs)), strict=True)
                names += [n for (n, a), b in pairs if difference(b, a, precision, list).fault]
        return names


def _is_same(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def _has_lost_digits(array: Array) -> bool:
    """Whether wide integers went through a double, which rounds them or overflows to the lowest."""
    if array.dtype.name not in ("int32", "int64"):
        return False
    huge = [value for value in array.ravel().tolist() if abs(value) > 2**53]
    is_rounded = bool(huge) and all(float(value) == value for value in huge)
    return is_rounded or bool((array == np.iinfo(array.dtype).min).any())


def perturbed(array: Array, precision: str, random: np.random.Generator) -> Array:
    """Floats, each moved by about a rounding error of the model's narrowest dtype."""
    if array.dtype.name not in FLOAT_DTYPES:
        return array
    steps = NARROW_STEPS if precision in ("float16", "bfloat16") else WIDE_STEPS
    most = steps * float(ml_dtypes.finfo(precision).eps)
    shares = random.random(array.shape, np.float32) * (2 * most) - most
    with np.errstate(all="ignore"):
        moved = np.asarray(array + array * shares, array.dtype)
    return np.where(np.isfinite(moved), moved, array)
