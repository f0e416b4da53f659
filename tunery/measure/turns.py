"""Timing whole models, in turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from tunery.measure.timing import typical

ROUND_SECONDS = 0.08
PAUSE_SECONDS, MOST_PAUSES = 0.01, 30
FEWEST_ROUNDS, MOST_ROUNDS = 2, 7
# A run this long is timed only once.
SLOW_SECONDS = 0.4
# No round of timings starts after this long, on one set of inputs.
TIMING_SECONDS = 0.6

Given = TypeVar("Given")


def times_in_turns(
    timers: Sequence[Callable[[Given], float]],
    inputs: Sequence[Given],
    seconds: float = TIMING_SECONDS,
) -> list[list[float]]:
    """Each timer's time on each of the inputs. A slow spell of the machine falls on all alike."""
    times: list[list[list[float]]] = [[[] for _ in timers] for _ in inputs]
    deadline = time.monotonic() + seconds * len(inputs) ** 0.5
    for number in range(MOST_ROUNDS):
        if number >= FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for each, found in zip(inputs, times, strict=True):
            if not number or max(map(min, found)) < SLOW_SECONDS:
                for timer, own in zip(timers, found, strict=True):
                    own.append(timer(each))
    return [list(map(typical, found)) for found in times]


def median_seconds(infer: Callable[[], object]) -> float:
    """The first half of the runs is warm-up. It returns once idle threads have stopped spinning."""
    times: list[float] = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        infer()
        times.append(time.perf_counter() - start)
    for _ in range(MOST_PAUSES):
        used = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - used < PAUSE_SECONDS / 10:
            break
    return statistics.median(times[len(times) // 2 :])
