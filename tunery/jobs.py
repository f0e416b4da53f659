"""Jobs as users submit and see them. The HTTP API and `tunery tune --json` share these shapes."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from tunery.targets import HOST_CPU, TargetSpec, parse_target
from tunery.workers.messages import Timing as Timing
from tunery.workers.messages import TrialStatus as TrialStatus
from tunery.workloads.catalog import Workload
from tunery.workloads.fields import Fields, Number
from tunery.workloads.operator import Operator
from tunery.workloads.tensors import check_size

DEFAULT_SECONDS = 60.0
MAX_REQUEST_BYTES = 32 << 20
MAX_TRIALS = 1_000_000
MAX_SECONDS = 7 * 24 * 3600


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING)


class JobRequest(Fields):
    """A job stops at the first budget that it reaches. With neither, it has 60 seconds."""

    workload: Workload
    target: Annotated[TargetSpec, BeforeValidator(parse_target)] = Field(
        HOST_CPU, description="cpu, a TVM tag, a short form such as cuda:sm_90, or target JSON."
    )
    trials: Annotated[int, Field(ge=0, le=MAX_TRIALS), Number] | None = Field(
        None, description="Candidates to try. 0 times nothing, and answers from what is known."
    )
    seconds: Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False), Number] | None = (
        Field(None, description="Working time. Time spent in the queue does not count.")
    )
    seed: Annotated[int, Field(ge=0, lt=2**63), Number] = 0

    @property
    def time_budget(self) -> float | None:
        return DEFAULT_SECONDS if self.trials is None and self.seconds is None else self.seconds

    def check_size(self, max_tensor_bytes: int) -> None:
        """Only TVM can tell the size of a TIR function, so that is checked when its job starts."""
        if isinstance(self.workload, Operator):
            check_size(self.workload.tensors(), self.workload.flops(), max_tensor_bytes)


class Best(BaseModel):
    latency_s: float | None = Field(description="Null unless timing is measured.")
    gflops: float | None
    packets: int | None = Field(None, description="What an emulator counted; not cycles.")
    timing: Timing
    verified: bool = Field(description="Whether it was run and gave the reference's results.")
    unverified_because: str | None = None
    packs_ahead: bool = Field(
        False, description="Constant weights are packed before the calls, outside the latency."
    )
    rewrite: bool = Field(False, description="The record is a function that replaces yours.")
    rule: str
    knobs: dict[str, Any]
    trial_id: int


class Device(BaseModel):
    model: str | None = Field(description="Null when the kernel was only built.")
    threads: int
    target: dict[str, Any] = Field(description="The TVM target that the kernels are built for.")


class RuleReport(BaseModel):
    rule: str
    declined: str | None = Field(description="Why the rule does not apply, if it does not.")


class Job(BaseModel):
    id: str
    state: JobState
    title: str
    workload: dict[str, Any] = Field(description="As submitted, less the module of a TIR function.")
    target: TargetSpec
    trials: int | None
    seconds: float | None
    seed: int
    trials_done: int = Field(description="Failed ones included.")
    trials_failed: int
    seconds_used: float
    waiting_for: str | None
    error: str | None
    best: Best | None
    speed_vs_numpy: float | None = Field(description="NumPy's time over the best kernel's.")
    device: Device | None
    rules: list[RuleReport]
    created_at: datetime
    finished_at: datetime | None

    @property
    def budget_used(self) -> float:
        by_trials = self.trials_done / self.trials if self.trials else 0
        by_time = self.seconds_used / self.seconds if self.seconds else 0
        return max(by_trials, by_time)


class Trial(BaseModel):
    id: int
    number: int = Field(description="Its place in the job, from 1.")
    rule: str
    knobs: dict[str, Any]
    status: TrialStatus
    cause: str | None = Field(description="Why it failed.")
    latency_s: float | None
    packets: int | None = None
    timing: Timing
    score: float | None = Field(description="The cost model's prediction; higher is faster.")
    seconds_used: float = Field(description="The job's working time when it was committed.")
