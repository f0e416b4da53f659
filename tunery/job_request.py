"""A job as users submit it, over HTTP, from the command line or from Python."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BeforeValidator, Field

from tunery.backends.targets import parse_target
from tunery.core.problems import validated
from tunery.core.results import Timing as Timing
from tunery.core.results import TrialStatus as TrialStatus
from tunery.core.targets import HOST_CPU, TargetSpec
from tunery.workloads.catalog import Submission
from tunery.workloads.fields import Fields, Number
from tunery.workloads.operator import Operator
from tunery.workloads.tensors import check_size

DEFAULT_SECONDS = 60.0
DEFAULT_MODEL_SECONDS = 300.0
# To compare a budget of trials with one of seconds.
USUAL_TRIAL_SECONDS = 0.5
MAX_REQUEST_BYTES = 32 << 20
MAX_TRIALS = 1_000_000
MAX_SECONDS = 7 * 24 * 3600
TrialCount = Annotated[int, Field(ge=0, le=MAX_TRIALS), Number]
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False), Number]
Priority = Annotated[int, Field(ge=-100, le=100), Number]
Seed = Annotated[int, Field(ge=0, lt=2**63), Number]


class Budget(Fields):
    """As in a job's request."""

    trials: TrialCount | None = None
    seconds: Seconds | None = None

    @classmethod
    def from_request(cls, fields: Mapping[str, object]) -> Self:
        """From the fields of a request that has no workload yet."""
        return validated(cls, {name: fields.get(name) for name in cls.model_fields})

    def time_limit(self, for_a_model: bool) -> float | None:
        if self.trials is not None or self.seconds is not None:
            return self.seconds
        return DEFAULT_MODEL_SECONDS if for_a_model else DEFAULT_SECONDS


class JobRequest(Fields):
    """A job stops at the first budget reached. With neither it has 60 s, or a model 300 s."""

    workload: Submission
    target: Annotated[TargetSpec, BeforeValidator(parse_target)] = Field(
        HOST_CPU, description="cpu, a TVM tag, a short form such as cuda:sm_90, or target JSON."
    )
    trials: TrialCount | None = Field(
        None,
        description="How many candidate kernels to try. "
        "With 0, you get the best known or predicted kernel at once, and nothing is timed.",
    )
    seconds: Seconds | None = Field(
        None, description="How long to tune. Time spent in the queue does not count."
    )
    seed: Seed = 0
    priority: Priority = Field(0, description="The highest goes first.")
    strict: bool = Field(
        False,
        description="Forbid replacement functions that need a wider tolerance.",
    )

    @property
    def budget(self) -> Budget:
        return Budget(trials=self.trials, seconds=self.seconds)

    def check_size(self, max_tensor_bytes: int) -> None:
        """Only TVM can tell the size of a TIR function, so that is checked when its job starts."""
        if isinstance(self.workload, Operator):
            check_size(self.workload.tensors(), self.workload.flops(), max_tensor_bytes)
