"""Jobs as users submit and see them. The HTTP API and `tunery tune --json` share these shapes."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, Field

from tunery.core.comparison import WEIGHTS_ELSEWHERE, Comparison
from tunery.core.compiled import CompileReport
from tunery.core.errors import ConflictError
from tunery.core.results import Timing as Timing
from tunery.core.results import TrialStatus as TrialStatus
from tunery.core.results import VerifiedOn
from tunery.core.targets import TargetSpec


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING)


def check_is_model(is_model: bool) -> None:
    if not is_model:
        raise ConflictError("the job is not for a model")


def check_comparable(is_model: bool, state: JobState, error: str | None) -> None:
    """Refuse a job whose model cannot now be compared with its source."""
    check_is_model(is_model)
    if not state.finished:
        raise ConflictError(f"the job is {state}; a model is compared once its job has ended")
    if state == JobState.FAILED:
        raise ConflictError(f"the job has failed: {error}")


class Best(BaseModel):
    latency_s: float | None = Field(description="Null unless timing is measured.")
    gflops: float | None = Field(description="Also null for a kernel that does no arithmetic.")
    packets: int | None = Field(None, description="What an emulator counted; not cycles.")
    timing: Timing
    verified: bool = Field(description="Whether it was run and gave the reference's results.")
    verified_on: VerifiedOn | None = Field(None, description="What ran it for that check.")
    unverified_because: str | None = None
    packs_ahead: bool = Field(
        False, description="Constant weights are packed before the calls, outside the latency."
    )
    rewrite: bool = Field(False, description="The record is a function that replaces yours.")
    tolerance: float = Field(1, description="How many times the usual error its results may have.")
    plain_rule: str | None = Field(
        None, description="Beside a replacement, the rule of the best trace, for compile_tir."
    )
    plain_latency_s: float | None = Field(None, description="That trace's time.")
    rule: str
    knobs: dict[str, Any]
    trial_id: int | None = Field(description="Null for a first guess.")


class Device(BaseModel):
    model: str | None = Field(description="Null when the kernel was only built.")
    threads: int
    target: dict[str, Any] = Field(description="The TVM target that the kernels are built for.")


class RuleReport(BaseModel):
    rule: str
    declined: str | None = Field(description="Why the rule does not apply, if it does not.")


class FunctionState(StrEnum):
    WAITING = "waiting"
    TUNING = "tuning"
    TUNED = "tuned"
    REUSED = "reused"
    PREDICTED = "predicted"  # it has a checked kernel, but had no trial
    GUESSED = "guessed"  # left to the compiler's first guess
    FAILED = "failed"


class Outlook(StrEnum):
    """Whether more time is likely to make a model faster."""

    PROMISING = "promising"
    POOR = "poor"
    EXHAUSTED = "exhausted"  # no function was worth another trial, so the search stopped early


class FunctionReport(BaseModel):
    name: str
    function: str = Field(description="For a sample, its varying function. Otherwise its name.")
    calls: int
    state: FunctionState
    error: str | None
    share: float | None = Field(
        description="Its part of the model's time, over all its calls. Null until all are timed."
    )
    shares: dict[str, float | None] = Field(
        {}, description="For a range, that part at each tuned size which it serves."
    )
    untuned_s: float | None = Field(description="One call before the search.")
    latency_s: float | None = Field(description="One call of its best kernel.")
    untuned_packets: int | None
    packets: int | None
    gflops: float | None
    roof_share: float | None = Field(None, description="Its speed over the most that it can have.")
    timing: Timing
    verified: bool
    verified_on: VerifiedOn | None = None
    rewrite: bool = Field(False, description="Its record is a function that replaces it.")
    rule: str | None = Field(description="Null while it has no result.")
    trials_done: int
    seconds_used: float


class Job(BaseModel):
    id: str
    state: JobState
    title: str
    workload: dict[str, Any] = Field(description="As submitted, less any TIR and calibration.")
    target: TargetSpec
    trials: int | None
    seconds: float | None
    seed: int
    priority: int = 0
    strict: bool = False
    trials_done: int = Field(description="Failed ones included.")
    trials_failed: int
    seconds_used: float
    waiting_for: str | None
    error: str | None
    best: Best | None
    speed_vs_numpy: float | None = Field(description="NumPy's time over the best kernel's.")
    device: Device | None
    rules: list[RuleReport]
    functions: list[FunctionReport] | None = Field(
        None, description="A model's functions, the largest share first."
    )
    comparison: Comparison | None = Field(
        None, description="Of a built model with its source. Null until a model's job has ended."
    )
    compiled: CompileReport | None = Field(
        None, description="Of the latest compilation for ONNX Runtime that used this job."
    )
    outlook: Outlook | None = Field(None, description="After the search of a model.")
    created_at: datetime
    finished_at: datetime | None

    @property
    def has_log(self) -> bool:
        """A model with nothing to tune still has one, which builds it."""
        if self.functions is not None and self.state == JobState.SUCCEEDED:
            return True
        return self.best is not None or any(function.rule for function in self.functions or ())

    @property
    def failure(self) -> str | None:
        """Why the job, or the check of its model, was no success."""
        if self.state in (JobState.FAILED, JobState.CANCELLED):
            return self.error or "the job was cancelled"
        return self.comparison.error if self.comparison else None

    @property
    def is_usable(self) -> bool:
        """Whether it has a log, and any check of that log's model was a success."""
        return self.has_log and not (self.comparison and self.comparison.error)

    @property
    def lacks_comparison(self) -> bool:
        """Whether nobody has tried to compare its model with its source."""
        return not self.comparison or self.comparison.reason == WEIGHTS_ELSEWHERE

    @property
    def whole_model(self) -> CompileReport | None:
        """The report on the model that this job's is only a part of, if it is."""
        is_part = self.compiled and self.workload["name"].startswith(f"{self.compiled.name} Part")
        return self.compiled if is_part else None

    def check_comparable(self) -> None:
        check_comparable(self.functions is not None, self.state, self.error)

    @property
    def budget_used(self) -> float:
        by_trials = self.trials_done / self.trials if self.trials else 0
        by_time = self.seconds_used / self.seconds if self.seconds else 0
        return max(by_trials, by_time)


class Trial(BaseModel):
    id: int
    number: int = Field(description="Its place in the job, from 1.")
    function: str | None = Field(None, description="Which of a model's functions it is for.")
    rule: str
    knobs: dict[str, Any]
    status: TrialStatus
    cause: str | None = Field(description="Why it failed.")
    latency_s: float | None
    packets: int | None = None
    timing: Timing
    score: float | None = Field(description="The cost model's prediction; higher is faster.")
    seconds_used: float = Field(description="The time that the job had used when this was stored.")
