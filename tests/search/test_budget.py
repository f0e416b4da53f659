from dataclasses import replace

import pytest

from tunery.search.budget import Prospect, most_promising

USUAL = Prospect(calls=1, flops=1e6, latencies=[None, *[1e-3] * 20], seconds_per_trial=0.5)


@pytest.mark.parametrize(
    "better",
    [
        {"calls": 2},
        {"latencies": [2e-3] * 21, "flops": 2e6},
        {"latencies": [1e-3] * 5},
        {"latencies": [*[2e-3] * 20, 1e-3]},
        {"flops": 1e5},
        {"seconds_per_trial": 0.2},
    ],
    ids=[
        "called more",
        "longer",
        "tried less",
        "gaining",
        "far from the top speed",
        "quick to try",
    ],
)
def test_the_next_round_goes_where_most_is_to_gain(better):
    assert most_promising({0: USUAL, 1: replace(USUAL, **better), 2: USUAL}, USUAL.speed) == 1


def test_trials_follow_each_functions_share():
    prospects = {calls: replace(USUAL, calls=calls, latencies=[1e-3]) for calls in (1, 9)}
    for _ in range(200):
        chosen = most_promising(prospects, USUAL.speed)
        prospects[chosen].latencies.append(1e-3)
    assert len(prospects[9].latencies) / len(prospects[1].latencies) == pytest.approx(9, rel=0.1)
