"""What a comparison found. It is stored with the job, and shown wherever the job is."""

import statistics
from enum import StrEnum
from typing import Annotated, Self

from pydantic import BaseModel, Field, computed_field, model_validator

from tunery.core.errors import InvalidError, TuneryError

MAX_OUTPUTS = 10_000
EXACT = "float32"  # the precision of a layer that is as the file has it
WEIGHTS_ELSEWHERE = (
    "the model's weights are not stored with the job. Run tunery check where the model's file is"
)
SKIPPING = "To go without the check, use --no-check, or check=false in a program"

Text = Annotated[str, Field(max_length=10_000)]
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Latency = Annotated[float, Field(ge=1e-12, le=1e9)]


class UnlinkableError(TuneryError):
    """This machine cannot link or load a library, through no fault of the built model."""


class Outcome(StrEnum):
    AGREES = "agrees"
    FAILED = "failed"
    UNCHECKED = "unchecked"


class OutputReport(BaseModel):
    name: Text
    agrees: bool
    largest_error: Size | None = Field(description="Null if the shapes or dtypes differ.")
    largest_value: Size = Field(description="The source's. Both count only finite values.")

    @classmethod
    def of(cls, name: str, found: tuple[float | None, float, str | None]) -> Self:
        """From the largest error, the largest value, and the fault if there is one."""
        error, value, fault = found
        return cls(name=name, agrees=not fault, largest_error=error, largest_value=value)

    relative_error: Size | None = Field(
        None, description="With a max_error, the worst against the original, if that is finite."
    )


class PrecisionReport(BaseModel):
    """A model whose precision was searched, beside the original."""

    max_error: Size
    error: Size | None = Field(description="The worst output's, or null if that is infinite.")
    examples: int = Field(description="How many judged it. None of them calibrated it.")
    layers: dict[Text, Text] = Field(description="Each one's precision, by its output's name.")
    reverted: list[Text] = Field([], description="Those that a check has put back in float32.")

    @property
    def is_kept(self) -> bool:
        return self.error is not None and self.error <= self.max_error


class SizeReport(BaseModel):
    """A model whose sizes vary, at one of them."""

    sizes: dict[Text, int] = Field(max_length=100)
    outcome: Outcome
    reason: Text | None = Field(None, description="Why the source could not run at these sizes.")
    latency_s: Latency | None = Field(None, description="Null where it was not timed.")
    source_latency_s: Latency | None = None

    @property
    def speed(self) -> float | None:
        return self.source_latency_s and self.latency_s and self.source_latency_s / self.latency_s


class Comparison(BaseModel):
    """The model as its log builds it, beside the user's source."""

    outcome: Outcome
    reason: Text | None = Field(None, description="How it failed, or why it was not checked.")
    operator: Text | None = Field(None, description="The first one whose results differ.")
    source: Text | None = Field(None, description="What ran the source, such as ONNX Runtime.")
    inputs: Text | None = Field(None, description="What both ran on.")
    device: Text | None = Field(None, description="Where both ran.")
    outputs: list[OutputReport] = Field([], max_length=MAX_OUTPUTS)
    latency_s: Latency | None = Field(
        None, description="One inference of the built model. For a range, the geometric mean."
    )
    source_latency_s: Latency | None = Field(None, description="The same for the source.")
    sizes: list[SizeReport] = Field(
        [], max_length=MAX_OUTPUTS, description="For a range, each size that was tried."
    )
    precision: PrecisionReport | None = None

    speed_vs_first_guess: Latency | None = Field(
        None, description="The first guess's time over the tuned model's, if the two were raced."
    )
    keeps_first_guess: bool = Field(
        False, description="The tuned model lost that race, so the log builds the first guess."
    )
    busy: bool = Field(False, description="Other programs took the CPU, so the times say little.")
    unreached: list[Text] = Field(
        [], max_length=MAX_OUTPUTS, description="The branches that no input reached."
    )
    fingerprint: Text | None = Field(None, description="Of the source and the build together.")

    @computed_field(description="The source's time over the built model's.")  # type: ignore[prop-decorator]
    @property
    def speed_vs_source(self) -> float | None:
        if speeds := [each.speed for each in self.sizes if each.speed]:
            return statistics.geometric_mean(speeds)
        return self.source_latency_s and self.latency_s and self.source_latency_s / self.latency_s

    @computed_field(description="For a range, the size at which that ratio is lowest.")  # type: ignore[prop-decorator]
    @property
    def worst_size(self) -> SizeReport | None:
        timed = (each for each in self.sizes if each.speed)
        return min(timed, key=lambda each: each.speed or 0, default=None)

    @property
    def error(self) -> str | None:
        """Why the check is no success: the model failed, or an attempt to run the two did."""
        if (
            self.outcome == Outcome.UNCHECKED
            and not self.outputs
            and self.reason != WEIGHTS_ELSEWHERE
        ):
            return f"the model could not be checked: {self.reason}. {SKIPPING}"
        return self.reason if self.outcome == Outcome.FAILED else None

    @model_validator(mode="after")
    def _has_a_reason(self) -> Self:
        if self.outcome != Outcome.AGREES and not self.reason:
            raise InvalidError(f"an outcome of {self.outcome} needs one", "reason")
        return self


def unchecked(reason: str) -> Comparison:
    return Comparison(outcome=Outcome.UNCHECKED, reason=reason)
