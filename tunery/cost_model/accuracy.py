"""How well predictions ordered the candidates that were then timed."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

# Times that are closer than this could have come out either way.
NOISE = 1.03


class Pairs(NamedTuple):
    total: int
    right: int


def ordered_pairs(scores_and_latencies: Sequence[tuple[float, float]]) -> Pairs:
    """A tie in the scores counts as wrong."""
    outcomes = [
        faster_score > slower_score
        for (faster_score, faster), (slower_score, slower) in itertools.permutations(
            scores_and_latencies, 2
        )
        if faster * NOISE < slower
    ]
    return Pairs(len(outcomes), sum(outcomes))
