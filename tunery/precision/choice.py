"""From the options' times and errors to one precision for each group of layers.

Errors of separate layers are taken to add as squares. That gives a path from the fastest mix to
float32, on which each step buys the most exactness for its time. Real runs then find the first mix
on the path that is within the bound.
"""

import heapq
import itertools
import time
from collections.abc import Mapping, Sequence

import numpy as np

from tunery.compiler.precision.forms import FLOAT32
from tunery.precision.errors import Errors, Mix, Option
from tunery.precision.times import Times

# A precision must be this much faster than every more exact one, which is more than timing's noise.
LEAST_GAIN = 1.05
# Inputs that the search never saw may have errors this many times the examples' worst, or this
# many standard deviations above their mean, as logarithms.
MARGIN, DEVIATIONS = 1.2, 3
# An error that happens to be tiny says nothing about large ones, so it counts as this much of the
# median.
LEAST_OF_MEDIAN = 0.4
# Within the bound, 1% of the time is still given for this many percent of the error, up to a limit,
# and until the error is this share of the bound.
ERROR_PER_TIME, MOST_SLOWDOWN, HARMLESS = 15, 1.05, 0.125
PARTS = 4  # into which a run of layers is split
FEWEST_SPLITS, FEWEST_TRIES = 4, 3  # of runs and of mixes, however little time is left


def savings_of(times: Sequence[Times]) -> dict[Option, float]:
    """The options that are worth having, each with the time that it saves over float32."""
    savings = {}
    for place, own in enumerate(times):
        best = own.get(FLOAT32, 0)
        for precision, seconds in own.items():
            if seconds * LEAST_GAIN < best:
                savings[place, precision], best = own[FLOAT32] - seconds, seconds
    return savings


def squared_errors(
    errors: Errors,
    savings: Mapping[Option, float],
    examples: Sequence[int],
    bound: float,
    deadline: float,
) -> dict[Option, float]:
    """What each option alone does to the outputs.

    Few layers cause most of the error. So runs of neighbours are tried together, and the run on
    which most depends is split for as long as there is time. Its options share its error.
    """
    found: dict[Option, float] = {}
    waiting: list[tuple[float, list[Option]]] = []

    def try_out(run: list[Option]) -> None:
        square = float(np.mean([errors.of(dict(run), each) ** 2 for each in examples]))
        found.update(dict.fromkeys(run, square / len(run)))
        # A run matters little if all its options are harmless, or if none is likely to fit.
        stake = sum(map(savings.__getitem__, run)) * min(square / bound**2, 1)
        if run[1:] and square:
            heapq.heappush(waiting, (-stake * min(bound**2 * len(run) / square, 1), run))

    for precision in dict.fromkeys(name for _, name in savings):
        try_out([option for option in savings if option[1] == precision])
    for splits in itertools.count():
        if not waiting or (splits >= FEWEST_SPLITS and time.monotonic() > deadline):
            break
        size = -(-len(run := heapq.heappop(waiting)[1]) // PARTS)
        for start in range(0, len(run), size):
            try_out(run[start : start + size])
    return found


def steps_of(savings: Mapping[Option, float], squares: Mapping[Option, float]) -> list[Option]:
    """Each moves one site to a more exact precision. The last leaves all in float32."""
    left: dict[int, list[str]] = {}
    for place, precision in savings:
        left.setdefault(place, [FLOAT32]).append(precision)

    def worth(step: Option) -> float:
        now = step[0], left[step[0]][-1]
        return (squares[now] - squares.get(step, 0)) / (savings[now] - savings.get(step, 0))

    steps = []
    while possible := [(place, name) for place, own in left.items() for name in own[:-1]]:
        steps.append(step := max(possible, key=worth))
        del left[step[0]][left[step[0]].index(step[1]) + 1 :]
    return steps


def path_of(savings: Mapping[Option, float], steps: Sequence[Option]) -> list[Mix]:
    """The fastest mix, and the one after each step."""
    return [dict([*savings, *steps[:count]]) for count in range(len(steps) + 1)]


def first_within(
    errors: Errors,
    mixes: Sequence[Mix],
    squares: Mapping[Option, float],
    examples: Sequence[int],
    bound: float,
    deadline: float,
) -> int:
    """The place of the fastest mix that was seen to keep the bound. The last one is float32."""
    expected = np.sqrt([_total(squares, mix) for mix in mixes])
    failing, passing, scale, tries = -1, len(mixes) - 1, MARGIN, 0
    while passing - failing > 1:
        if tries >= FEWEST_TRIES and time.monotonic() > deadline:
            if passing < len(mixes) - 1:
                break
            scale *= MARGIN ** (tries - FEWEST_TRIES + 1)  # nothing has passed, so aim lower
        guess = np.count_nonzero(scale * expected > bound)
        place, tries = int(np.clip(guess, failing + 1, passing - 1)), tries + 1
        error = likely_worst([errors.of(mixes[place], each) for each in examples])
        failing, passing = (failing, place) if error <= bound else (place, passing)
        scale = error / expected[place] if expected[place] else scale
    return passing


def with_cheap_margin(
    mixes: Sequence[Mix],
    savings: Mapping[Option, float],
    squares: Mapping[Option, float],
    float32_s: float,
    bound: float,
) -> Mix:
    """The first of the mixes, or a later one that has far less error for nearly the same time.

    On unusual inputs, the errors that grow most are those of the few layers that stand out here.
    """
    errors = np.sqrt([_total(squares, mix) for mix in mixes])
    times = np.array([float32_s - _total(savings, mix) for mix in mixes])
    costs = np.maximum(errors, HARMLESS * bound) * (times / times[0]) ** ERROR_PER_TIME
    return mixes[int(np.argmin(costs[times <= MOST_SLOWDOWN * times[0]]))]


def _total(values: Mapping[Option, float], mix: Mix) -> float:
    return sum(values.get(option, 0) for option in mix.items())


def likely_worst(seen: Sequence[float]) -> float:
    """Over inputs like those that had these errors."""
    if not (median := float(np.median(seen))):
        return MARGIN * max(seen)
    logs = np.log(np.maximum(seen, LEAST_OF_MEDIAN * median))
    spread = logs.std(ddof=1) * np.sqrt(1 + 1 / len(seen))
    return max(MARGIN * max(seen), float(np.exp(logs.mean() + DEVIATIONS * spread)))
