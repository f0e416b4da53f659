"""Spreading one budget over a model's functions, by the gain to expect in its total time.

A function's expected saving is its share of the model's time, times its distance from the device's
roof. That shrinks with each trial and grows with recent gains. Without a roof, the fastest
function's speed stands in for it.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Gains over this many of a function's last trials are expected to go on, at half their pace.
RECENT_TRIALS = 16
# No kernel gets closer to the roof than this. But a roof is not exact, so some room is always left.
BEST_ROOF_SHARE, LEAST_ROOM = 0.95, 0.01
# A trial is not worth its time if it is expected to save less than this share of the model's.
LEAST_GAIN = 0.0001
# More time is likely to help if this many more trials are expected to save this share.
MORE_TRIALS, NOTABLE_GAIN = 200, 0.05


@dataclass(frozen=True)
class Prospect:
    share: float  # of the model's time
    roof_share: float  # its speed, over the most that the device allows it
    latencies: Sequence[float | None]  # of its trials, in order
    seconds_per_trial: float

    def gain(self, later: int = 0) -> float:
        """The share of the model's time that a trial may save, after so many others.

        A function that is far from the roof may have much to gain, and that hope fades with each
        trial.
        """
        bests = list(itertools.accumulate(filter(None, self.latencies), min))
        recent = bests[-1 - RECENT_TRIALS :] if not later else []
        pace = (1 - recent[-1] / recent[0]) / RECENT_TRIALS / 2 if recent else 0
        room = max(LEAST_ROOM, 1 - self.roof_share / BEST_ROOF_SHARE)
        tried = len(self.latencies) + later
        # Half of the room is in the first few trials, and the rest ever further off.
        return self.share * (pace + room * 4 / (tried + 4) ** 2)


def most_promising(prospects: Mapping[int, Prospect]) -> int | None:
    """The function that saves most for each second of search, or None if none is worth a trial."""
    worthy = {key: each for key, each in prospects.items() if each.gain() >= LEAST_GAIN}
    return max(worthy, key=lambda k: worthy[k].gain() / worthy[k].seconds_per_trial, default=None)


def may_gain_much(prospects: Sequence[Prospect]) -> bool:
    gains = (each.gain(later) for each in prospects for later in range(MORE_TRIALS))
    return sum(sorted(gains)[-MORE_TRIALS:]) >= NOTABLE_GAIN
