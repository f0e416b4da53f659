"""The steps of the search, in order. It runs TVM and ONNX Runtime, so it needs a child process.

Each distinct shape of layer is built alone in each precision, and timed on one thread at the
examples' median size. A shape for which there is no time takes the speeds of the most similar one.
A precision is an option only where it is 5% faster than every more exact one. Each option's error
is measured on the examples that calibrate, for neighbouring layers together, and then apart where
that matters most.

The chosen mix must keep the bound with a margin of 1.2 times the worst error, or three standard
deviations of the errors' logarithms if that is more. Only this step uses the examples that judge.
Up to 5% of the time is then given back where each percent removes 15% of the error, since a few
sensitive layers cause most of the error on unusual inputs.
"""

import time
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx

from tunery.compiler.precision.forms import FLOAT32, Choice
from tunery.compiler.precision.rewrite import upgraded
from tunery.precision import choice
from tunery.precision.calibration import Example, calibrated
from tunery.precision.errors import Errors
from tunery.precision.times import times_of

# However little time is left, a mix is tried on this many examples, if there are that many.
FEWEST_TRIED = 8
# The shares of the search's time after which timing, and then trying layers apart, come to an end.
TIMES_END, ERRORS_END = 0.35, 0.75
# Each mix is tried on as many examples as leave time for this many mixes.
USUAL_TRIES = 4


def calibrating(count: int) -> range:
    """The places of the examples that calibrate. Every other one, in case they are sorted."""
    return range(1, count, 2)


def choose(
    model: onnx.ModelProto,
    examples: Sequence[Example],
    bound: float,
    usable: Collection[str],
    log: Path,
    threads: int,
    seconds: float,
) -> list[Choice]:
    """A choice for each group of layers. Those that are best made float32 again come first.

    `usable` has the precisions that this machine can run, and `log` is an empty one for it.
    Beyond those that calibrate, the examples decide only how far to go down a fixed path.
    """
    start, own = time.monotonic(), calibrating(len(examples))
    model = upgraded(model)
    sites = calibrated(model, [examples[place] for place in own], threads)
    times = times_of(sites, usable, log, start + TIMES_END * seconds)
    savings = choice.savings_of(times)
    if not savings:
        return [site.choice(FLOAT32) for site in sites]
    errors = Errors(model, sites, list(savings), examples, threads)
    fastest = dict(savings.keys())

    def affordable(runs: int, share: float, least: int) -> int:
        left = start + share * seconds - time.monotonic()
        return max(least, int(left / (runs * errors.run_s)))

    errors.of(fastest, own[0])
    tried = own[: affordable(2 * len(savings), ERRORS_END, FEWEST_TRIED // 2)]
    hardest = sorted(tried, key=lambda example: -errors.of(fastest, example))
    hardest = hardest[: affordable(len(savings), ERRORS_END, 1)]
    squares = choice.squared_errors(errors, savings, hardest, bound, start + ERRORS_END * seconds)
    steps = choice.steps_of(savings, squares)
    mixes = choice.path_of(savings, steps)
    tried = range(len(examples))[: affordable(USUAL_TRIES, 1, FEWEST_TRIED)]
    first = choice.first_within(errors, mixes, squares, tried, bound, start + seconds)
    float32_s = sum(each.get(FLOAT32, 0) for each in times)
    mix = choice.with_cheap_margin(mixes[first:], savings, squares, float32_s, bound)
    # More exact layers usually give less error, but not always.
    if mix != mixes[first] and choice.likely_worst([errors.of(mix, x) for x in tried]) > bound:
        mix = mixes[first]
    order = [place for place, precision in steps if precision == FLOAT32]
    order = [*(place for place in range(len(sites)) if place not in order), *order]
    return [sites[place].choice(mix.get(place, FLOAT32)) for place in order]
