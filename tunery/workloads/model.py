"""A model as a workload: its distinct functions and how often each is called, with no weights."""

import json
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from tunery.compiler import dimensions
from tunery.core.comparison import EXACT, Text
from tunery.core.errors import InvalidError, brief
from tunery.workloads.fields import Extent, Fields, Number
from tunery.workloads.tir import STRING_OR_OBJECT

RECIPE = 2  # the version of the passes that extract a model's functions
WINOGRAD = "winograd"  # the rule that a strict job goes without
# The names of models that came as objects, and not as files.
PYTORCH_PROGRAM, RELAX_MODULE = "PyTorch program", "Relax module"
MAX_FUNCTIONS = 1000
MAX_MODEL_BYTES = 2 << 30  # the most that one protobuf message can hold

Name = Annotated[str, Field(min_length=1, max_length=10_000, pattern=r"^[^\x00-\x1f\x7f]*$")]
MaxError = Annotated[float, Field(gt=0, lt=1, allow_inf_nan=False), Number]


def _dimension(value: Any) -> Any:
    if not isinstance(value, int | str) or isinstance(value, bool):
        raise InvalidError(f"{brief(value)} is not a size or a range")
    try:
        return dimensions.tunable(value)
    except ValueError as error:
        raise InvalidError(f"{brief(value)} {error}") from None


Dimension = Annotated[int | Name, BeforeValidator(_dimension)]


def _as_text(module: Any) -> Any:
    return json.dumps(module, separators=(",", ":")) if isinstance(module, dict) else module


class ModelFunction(Fields):
    """Its module is checked when the job starts, so that a bad one does not stop the rest."""

    name: Name
    calls: Extent = 1
    module: Annotated[str, BeforeValidator(_as_text), STRING_OR_OBJECT, Field(min_length=1)]


class Profiled(Fields):
    """A function's first guess, as it ran in the built model."""

    latency_s: float = Field(gt=0, le=1e9)
    rule: Name
    knobs: dict[Name, int | bool] = Field({}, max_length=100)


class Choice(Fields):
    """The precision of the layers that read one tensor, and what calibration found about that."""

    layers: list[Text] = Field(min_length=1, description="The names of their outputs.")
    precision: Name
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    means: str | None = None
    smoothing: str | None = None


class Precision(Fields):
    """What the search over precision chose. The model's functions are those that follow from it."""

    max_error: MaxError
    choices: list[Choice] = Field(description="The first would be the first to go back to float32.")
    calibrated_on: list[Name] = Field(description="The digests of those examples.")
    identity: Name = Field(description="A digest of the model's file and of all the examples.")
    seconds: float = Field(ge=0, allow_inf_nan=False, description="What the search took.")


def with_reverted(precision: Mapping[str, Any], layers: Container[str]) -> dict[str, Any]:
    """A `Precision`'s fields, with these layers back in float32."""
    choices = [
        {"layers": each["layers"], "precision": EXACT} if each["layers"][0] in layers else each
        for each in precision["choices"]
    ]
    return {**precision, "choices": choices}


def unsampled(name: str, sampled_at: Mapping[str, str]) -> str:
    """The name of the varying function that a sample stands for. Any other stays as it is."""
    return name.removesuffix(f" at {sampled_at[name]}") if name in sampled_at else name


def names_by_size(names: Iterable[str], sampled_at: Mapping[str, str]) -> dict[str, list[str]]:
    """For each tuned size of a range, those of the functions that make up the model there.

    A function has one sample for all the sizes that leave it the same, so it takes the nearest.
    """
    samples: dict[str, list[str]] = {}
    for name in names:
        samples.setdefault(unsampled(name, sampled_at), []).append(name)

    def nearest(own: list[str], label: str) -> str:
        sizes = set(label.split())
        return max(own, key=lambda name: len(sizes & set(sampled_at.get(name, "").split())))

    labels = dict.fromkeys(sampled_at.values())
    return {label: [nearest(own, label) for own in samples.values()] for label in labels}


class Model(Fields):
    """The fused functions of a model, which share one budget."""

    op: Literal["model"]
    name: Name = "model"
    functions: list[ModelFunction] = Field(max_length=MAX_FUNCTIONS)
    not_tunable: dict[Name, Name] = Field(
        {},
        max_length=MAX_FUNCTIONS,
        description="The model's other functions, each with why it is built without tuning.",
    )
    recipe: Annotated[int, Number] = Field(
        RECIPE, description="The version of the passes that extracted the functions."
    )
    prepack: bool = Field(
        True, description="False if the functions are those that TVM's compile_relax extracts."
    )
    dims: dict[Name, Dimension] = Field(
        {}, max_length=100, description="The sizes that were bound, or ranges such as 1..512."
    )
    sampled_at: dict[Name, Name] = Field(
        {},
        max_length=MAX_FUNCTIONS,
        description="For each function that stands for a varying one, the sizes that it has.",
    )
    varying_function: str | None = Field(
        None,
        description="If it stands for one TIR function, that function from tvm.ir.save_json. "
        "The server only passes it on to the log.",
    )
    reserved_seconds: float = Field(
        0,
        ge=0,
        allow_inf_nan=False,
        description="What reading, building and checking the model will take of a time budget.",
    )
    may_guess: bool = Field(
        False, description="The log will build the whole model, so a function may have no record."
    )
    without: list[Name] = Field([], max_length=100, description="The passes that were left out.")
    cold_bytes: dict[Name, Annotated[int, Field(ge=0)]] = Field(
        {},
        max_length=MAX_FUNCTIONS,
        description="For each function that has weights, the size of all the model's.",
    )
    profile: dict[Name, Profiled] = Field({}, max_length=MAX_FUNCTIONS)
    precision: Precision | None = Field(None, description="Null without a max_error.")
    retune: bool = Field(
        False, description="Also tune functions for which an earlier job found a kernel."
    )

    @model_validator(mode="after")
    def _check_functions(self) -> Self:
        if self.recipe != RECIPE:
            raise InvalidError(
                f"only recipe {RECIPE} is built; extract the functions with this release", "recipe"
            )
        for name, count in Counter(function.name for function in self.functions).items():
            if count > 1:
                raise InvalidError(f"{count} functions are named {brief(name)}", "functions")
        return self

    def title(self) -> str:
        bound = [f"max-error={self.precision.max_error:g}"] if self.precision else []
        return " ".join([self.name, *(f"{n}={size}" for n, size in self.dims.items()), *bound])
