"""Every error, in one JSON shape."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from tunery.core.errors import (
    BusyError,
    ConflictError,
    InvalidError,
    NotFoundError,
    TuneryError,
    summary_of,
)
from tunery.core.problems import Problem, problems_of

logger = logging.getLogger(__name__)

MAX_PROBLEMS = 20

_STATUS = {InvalidError: 422, NotFoundError: 404, ConflictError: 409, BusyError: 429}
_FIELD = {404: "path", 405: "method", 413: "body"}


class Errors(BaseModel):
    errors: list[Problem]


def documented(causes: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    # With `model`, FastAPI would give an error the media type of the route's success.
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Errors"}}}
    return {status: {"description": cause, "content": content} for status, cause in causes.items()}


def error_response(
    status: int, problems: Sequence[Problem], headers: Mapping[str, str] | None = None
) -> Response:
    body = Errors(errors=list(problems[:MAX_PROBLEMS])).model_dump_json()
    return Response(body, status, headers, media_type="application/json")


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(TuneryError)
    def refused(_: Request, error: TuneryError) -> Response:
        return error_response(
            _STATUS.get(type(error), 503), [Problem(field=error.field, cause=error.cause)]
        )

    @app.exception_handler(OperationalError)
    @app.exception_handler(PoolTimeoutError)
    def store_is_down(_: Request, error: Exception) -> Response:
        # The driver's words name hosts and users, and /healthz is open to all.
        logger.warning("the store does not answer: %s", summary_of(getattr(error, "orig", error)))
        problem = Problem(field=None, cause="the store does not answer; try again shortly")
        return error_response(503, [problem], {"Retry-After": "2"})

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> Response:
        return error_response(422, _problems(error.errors()))

    @app.exception_handler(HTTPException)
    def plain(_: Request, error: HTTPException) -> Response:
        if error.status_code == 400 and error.__cause__:
            is_binary = isinstance(error.__cause__, UnicodeError)
            why = "it is not text in UTF-8" if is_binary else summary_of(error.__cause__)
            cause = f"not valid JSON: {why}"
            return error_response(422, [Problem(field="body", cause=cause)])
        problem = Problem(field=_FIELD.get(error.status_code), cause=error.detail)
        return error_response(error.status_code, [problem], error.headers)

    @app.exception_handler(Exception)
    def unexpected(_: Request, error: Exception) -> Response:
        cause = f"internal error ({type(error).__name__}); the server's log has the details"
        return error_response(500, [Problem(field=None, cause=cause)])


def _problems(details: Sequence[Mapping[str, Any]]) -> list[Problem]:
    for detail in details:
        if detail["type"] == "json_invalid":
            cause = f"not valid JSON: {detail['ctx']['error']} at character {detail['loc'][1]}"
            return [Problem(field="body", cause=cause)]
        if isinstance(detail["input"], bytes):
            return [Problem(field="Content-Type", cause="send the body as application/json")]
    # A place starts with the part of the request, which is of use only if no field follows it.
    problems = problems_of({**detail, "loc": detail["loc"][1:]} for detail in details)
    return [Problem(field=each.field or "body", cause=each.cause) for each in problems]
