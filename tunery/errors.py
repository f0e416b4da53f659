"""Errors that are meant for users."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, Field


class Problem(BaseModel):
    """One thing that is wrong with a request."""

    field: str | None = Field(description="Dotted path of the field at fault, if there is one.")
    cause: str

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class TuneryError(Exception):
    """A failure whose message tells the user all there is to know; shown without a traceback."""

    def __init__(self, cause: str, field: str | None = None) -> None:
        # A JSON key may hold half a surrogate pair, which no output could carry.
        field = field and field.encode(errors="backslashreplace").decode()
        super().__init__(cause, field)
        self.cause = cause
        self.field = field

    @property
    def problem(self) -> Problem:
        return Problem(field=self.field, cause=self.cause)

    def __str__(self) -> str:
        return str(self.problem)


class InvalidError(TuneryError, ValueError):
    """Bad input. A ValueError, so that a pydantic validator can raise it and name a field."""


class NotFoundError(TuneryError):
    """The thing asked for does not exist."""


class ConflictError(TuneryError):
    """The request is well formed, but does not fit the present state."""


class BusyError(TuneryError):
    """The queue is full."""


def problems_of(errors: Iterable[Mapping[str, Any]]) -> list[Problem]:
    """Restate pydantic's validation errors."""
    return [_problem_of(error) for error in errors]


def _problem_of(error: Mapping[str, Any]) -> Problem:
    path = [str(part) for part in error["loc"]]
    context = error.get("ctx", {})
    cause = error["msg"]
    if path[:1] == ["workload"] and len(path) > 1:
        del path[1]  # the operator's name, which pydantic adds as the union's tag
    if isinstance(raised := context.get("error"), InvalidError):
        cause = raised.cause
        path += [raised.field] if raised.field else []
    elif error["type"] == "union_tag_invalid":
        path.append("op")
        cause = f"unknown operator {brief(context['tag'])}; choose from {context['expected_tags']}"
    elif error["type"] == "union_tag_not_found":
        path.append("op")
        cause = "Field required"
    elif error["type"] != "missing":
        cause += f" (got {brief(error['input'])})"
    return Problem(field=".".join(path) or None, cause=cause)


def brief(value: object, limit: int = 80) -> str:
    """Quote a user's value, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def summary_of(error: BaseException, limit: int = 500) -> str:
    """One line from an exception, whose text may run to pages of IR when TVM raised it."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
