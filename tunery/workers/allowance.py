"""What is left of a job's budget."""

import math
from dataclasses import dataclass
from typing import Self

from tunery.core.jobs import Job

# From this share of the budget on, the search turns to the neighbours of its best.
CLOSING_SHARE = 0.7
# The search has this much of a time budget, however long its model takes to read and build.
# A search over precision counts towards it.
LEAST_SHARE = 0.25
# But a profiled model that takes its whole budget and this long gets no search, which would bring
# a second build and a race with it.
LONG_WAIT_SECONDS = 45


@dataclass(frozen=True)
class Allowance:
    """What is left of a budget."""

    trials: int | None
    deadline: float
    trials_done: int  # by this job, on this task
    closing: bool
    may_converge: bool
    seed: int

    @classmethod
    def of(cls, job: Job, slice_start: float, reserve_s: float) -> Self:
        """`reserve_s` is kept back for the final races."""
        deadline, closing = math.inf, job.budget_used >= CLOSING_SHARE
        if job.seconds is not None:
            outside_s = job.workload.get("reserved_seconds", 0)
            searched_s = (job.workload.get("precision") or {}).get("seconds", 0)
            seconds = max(job.seconds - outside_s, LEAST_SHARE * job.seconds - searched_s, 0)
            if job.workload.get("profile") and outside_s > max(job.seconds, LONG_WAIT_SECONDS):
                seconds = 0
            deadline = slice_start + seconds - job.seconds_used - min(reserve_s, seconds / 5)
            closing |= job.seconds_used >= CLOSING_SHARE * seconds
        left = None if job.trials is None else max(0, job.trials - job.trials_done)
        return cls(left, deadline, job.trials_done, closing, job.trials is None, job.seed)
