"""What is wrong with a request, field by field."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tunery.core.errors import InvalidError, TuneryError, brief

Checked = TypeVar("Checked", bound=BaseModel)


class Problem(BaseModel):
    """One thing that is wrong with a request."""

    field: str | None = Field(description="Dotted path of the field at fault, if there is one.")
    cause: str

    def __str__(self) -> str:
        return str(TuneryError(self.cause, self.field))


def validated(model: type[Checked], data: object) -> Checked:
    """Raises an `InvalidError` with a line for each problem."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidError("\n".join(map(str, problems_of(error.errors())))) from None


def problems_of(errors: Iterable[Mapping[str, Any]]) -> list[Problem]:
    """Restate pydantic's validation errors. A cause that a list's items share is given once."""
    problems: dict[tuple[str, str], Problem] = {}
    for problem in map(_problem_of, errors):
        problems.setdefault((re.sub(r"\.\d+$", "", problem.field or ""), problem.cause), problem)
    return list(problems.values())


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
        cause = "name an operator, such as matmul"
    elif error["type"] == "missing":
        cause = "give it a value, since it has no default"
    else:
        cause += f" (got {brief(error['input'])})"
    return Problem(field=".".join(path) or None, cause=cause)
