from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlalchemy.exc import OperationalError

from tunery import __version__
from tunery.errors import TuneryError, summary_of
from tunery.service.context import Current
from tunery.service.errors import Errors
from tunery.workloads.catalog import OPERATORS
from tunery.workloads.tir_json import TVM_VERSION

router = APIRouter(tags=["service"])


class Health(BaseModel):
    status: str
    version: str
    tvm_version: str


class OperatorInfo(BaseModel):
    op: str
    description: str
    example: dict[str, Any]
    fields: dict[str, Any] = Field(serialization_alias="schema", description="A JSON Schema.")


class Catalog(BaseModel):
    operators: list[OperatorInfo]


@router.get("/healthz", responses={503: {"model": Errors, "description": "It cannot take jobs."}})
def health(service: Current) -> Health:
    if not service.working():
        raise TuneryError("the search worker has stopped")
    try:
        service.store.jobs.newest(state=None, limit=1, before=None)
    except OperationalError as error:
        raise TuneryError(f"the store does not answer: {summary_of(error.orig or error)}") from None
    return Health(status="ok", version=__version__, tvm_version=TVM_VERSION)


@router.get("/v1/operators")
def list_operators() -> Catalog:
    """The operator catalog. A workload may also be any static-shape TIR function."""
    return Catalog(
        operators=[
            OperatorInfo(
                op=name,
                description=operator.__doc__ or "",
                example=operator.example(),
                fields=operator.model_json_schema(),
            )
            for name, operator in OPERATORS.items()
        ]
    )
