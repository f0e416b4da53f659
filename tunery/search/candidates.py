"""The plain data that the search passes around. None of it needs TVM."""

import json
from dataclasses import dataclass
from typing import Any

from tunery.workloads.tensors import Array

Knobs = dict[str, Any]

# TVM's annotation for a block that packs a constant argument, and so can run ahead of the calls.
PACKING_MARK = "meta_schedule.layout_rewrite_preproc"
# TVM's annotation for the stages of a pipelined loop that copy in the background.
ASYNC_MARK = "software_pipeline_async_stages"


def uses_intrinsics(trace: str) -> bool:
    return '["Tensorize",' in trace


def pass_config(trace: str) -> dict[str, bool]:
    """The `PassContext` options that a trace's build needs. None changes another trace's result."""
    needed = {
        # Otherwise TVM reuses one tile's memory for another dtype, and then refuses its own code.
        "tirx.merge_static_smem": uses_intrinsics(trace),
        "tirx.use_async_copy": f'"{ASYNC_MARK}"' in trace,
    }
    return {option: True for option, wanted in needed.items() if wanted}


def packs_ahead(trace: str) -> bool:
    return f'"{PACKING_MARK}"' in trace


@dataclass(frozen=True)
class Proposal:
    """A point in a rule's space."""

    rule: str
    knobs: Knobs

    @property
    def key(self) -> str:
        return json.dumps([self.rule, self.knobs], sort_keys=True)


@dataclass(frozen=True)
class Candidate:
    """A proposal that its rule has turned into a schedule."""

    proposal: Proposal
    fingerprint: str  # equal for proposals that give the same program
    trace: str
    features: Array


@dataclass(frozen=True)
class Unschedulable:
    proposal: Proposal
    cause: str


@dataclass(frozen=True)
class Observation:
    """A proposal that has been tried. It has no latency if it failed."""

    proposal: Proposal
    fingerprint: str | None
    latency_s: float | None


@dataclass(frozen=True)
class RuleOffer:
    """A rule's answer to a workload: its best guesses, or the reason why it declines."""

    rule: str
    guesses: tuple[Knobs, ...] = ()
    declined: str | None = None
    last_resort: bool = False
