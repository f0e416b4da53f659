"""Routes that take a file as their body: a model, its inputs, or a work folder."""

import contextlib
import os
import tempfile
import uuid
import zipfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import IO, Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from tunery.backends.targets import named_target
from tunery.compiler.check.inputs import MOST_EXAMPLE_BYTES, MOST_EXAMPLES
from tunery.core.errors import InvalidError
from tunery.core.jobs import Job
from tunery.core.targets import HOST_CPU
from tunery.core.words import readable_size
from tunery.db.leases import Lease
from tunery.db.store import Store
from tunery.db.uploads import Role
from tunery.imports import importer
from tunery.imports.folder import MAX_BYTES, read_zip
from tunery.imports.report import ImportReport
from tunery.job_request import Budget, JobRequest, Priority, Seconds, Seed, TrialCount
from tunery.models.options import ModelOptions, parse_dims
from tunery.service.context import Current, Service
from tunery.service.job_routes import REFUSALS, IdempotencyKey, accepted
from tunery.workloads.model import MAX_MODEL_BYTES, MaxError, Name

BODY_LIMITS = {
    "/v1/models": MAX_MODEL_BYTES,
    "/v1/compile": MAX_MODEL_BYTES,
    "/v1/inputs": MAX_MODEL_BYTES,
    "/v1/imports": MAX_BYTES,
}
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
FILE_BODY = {"requestBody": {"required": True, "content": _BYTES}}
UploadId = Annotated[str, Field(max_length=64)]
Dimensions = Annotated[
    list[str] | None, Query(max_length=100, description="Such as batch=1 or seq=1..512.")
]
Examples = Annotated[
    list[UploadId] | None,
    Query(max_length=MOST_EXAMPLES, description="An id from /v1/inputs, for each example."),
]

router = APIRouter(prefix="/v1", tags=["jobs"])


class Upload(BaseModel):
    id: str


@router.post(
    "/models",
    status_code=202,
    responses=REFUSALS,
    openapi_extra=FILE_BODY,
)
async def submit_model(
    service: Current,
    request: Request,
    response: Response,
    dim: Dimensions = None,
    name: Name = "model",
    target: str = HOST_CPU,
    trials: TrialCount | None = None,
    seconds: Seconds | None = None,
    seed: Seed = 0,
    priority: Priority = 0,
    strict: Annotated[bool, Query(description="Forbid wider tolerances.")] = False,
    idempotency_key: IdempotencyKey = None,
    prepack: Annotated[bool, Query(description="False gives a log for compile_relax.")] = True,
    retune: Annotated[bool, Query(description="Search on for functions with a record.")] = False,
    check: Annotated[bool, Query(description="End by comparing the built model with it.")] = True,
    inputs: Examples = None,
    max_error: Annotated[
        MaxError | None, Query(description="Allows lower precision, within this relative error.")
    ] = None,
) -> Job:
    """Queue an ONNX model for tuning. With `check`, the file is kept until the job has ended."""
    dims, parsed = parse_dims(dim or [], "dim"), named_target(target)
    if inputs and not check:
        raise InvalidError("they are for the check, which check=false turns off", "inputs")
    budget = {"trials": trials, "seconds": seconds, "seed": seed, "priority": priority}
    budget["strict"] = strict

    def submit(file: IO[bytes]) -> Job:
        files = [(Role.MODEL, file)] if check else []
        copy_examples(service, inputs or [], examples)
        files += ((Role.INPUTS, each) for each in examples)
        limits = Budget(trials=trials, seconds=seconds)
        model = service.tvm_tasks.read_onnx(path_of(file), name, parsed, options, False, limits)
        job_request = JobRequest.model_validate({"workload": model, "target": parsed, **budget})
        job = _submit_with(service.store, job_request, idempotency_key, files)
        return accepted(service, job, response)

    with contextlib.ExitStack() as stack:
        examples = [stack.enter_context(tempfile.TemporaryFile()) for _ in inputs or ()]
        paths = list(map(path_of, examples))
        options = ModelOptions(dims, prepack, retune, paths, max_error=max_error)
        options.check_max_error("max_error", is_onnx=True)
        async with received(service, request) as file:
            return await run_in_threadpool(submit, file)


@router.post("/inputs", status_code=201, responses=REFUSALS, openapi_extra=FILE_BODY)
async def upload_inputs(service: Current, request: Request) -> Upload:
    """Keep an .npz file of a model's inputs for an hour, for a later request to name."""
    async with received(service, request) as file:
        if not zipfile.is_zipfile(file):
            raise InvalidError("is not an .npz file, as numpy.savez writes it", "inputs")
        await run_in_threadpool(service.store.uploads.sweep)
        return Upload(id=await run_in_threadpool(service.store.uploads.add, file, Role.INPUTS))


@router.post("/imports", responses=REFUSALS, openapi_extra=FILE_BODY)
async def import_records(
    service: Current,
    request: Request,
    target: Annotated[str | None, Query(description="In place of the records' own.")] = None,
) -> ImportReport:
    """Store the records of a zipped MetaSchedule work folder, unverified, to seed searches."""
    parsed = named_target(target) if target else None
    async with received(service, request) as file:
        folder = await run_in_threadpool(read_zip, file, "body")
        return await run_in_threadpool(
            importer.import_folder, service.tvm_tasks, service.store, folder, parsed
        )


def copy_examples(service: Service, uploads: list[str], examples: Sequence[IO[bytes]]) -> None:
    for upload_id, example in zip(uploads, examples, strict=True):
        if not service.store.uploads.copy(upload_id, Role.INPUTS, example):
            raise InvalidError("there is no such upload; each is kept for an hour", "inputs")
        if sum(each.tell() for each in examples) > MOST_EXAMPLE_BYTES:
            raise InvalidError(f"they are past {readable_size(MOST_EXAMPLE_BYTES)}", "inputs")


@contextlib.asynccontextmanager
async def received(service: Service, request: Request) -> AsyncIterator[IO[bytes]]:
    """The body, in a file with no name, which not even a crash can leave behind."""
    if request.headers.get("Content-Type", "").lower().startswith("multipart/"):
        raise InvalidError("send the file itself, as curl --data-binary does", "Content-Type")
    with service.tvm_tasks.place(), tempfile.TemporaryFile() as file:
        async for chunk in request.stream():
            file.write(chunk)
        file.seek(0)
        yield file


def path_of(file: IO[bytes]) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def _submit_with(
    store: Store, request: JobRequest, key: str | None, files: Sequence[tuple[Role, IO[bytes]]]
) -> Job:
    """The job starts out leased, so that no worker can finish it before it has its files."""
    token, upload_ids = f"api {uuid.uuid4().hex}", []
    try:
        for role, file in files:
            upload_ids.append(store.uploads.add(file, role))
        job = store.jobs.submit(request, token, key)
        if not job.state.finished:
            store.uploads.give_to(job.id, upload_ids)
        store.leases.release(Lease(job.id, token))
    finally:
        store.uploads.discard(upload_ids)
    return job
