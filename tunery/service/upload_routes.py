"""Routes that take a file as their body: a model, its inputs, or a work folder."""

import contextlib
import functools
import os
import tempfile
import uuid
import zipfile
from collections.abc import AsyncIterator, Callable, Sequence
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
from tunery.service.context import Current, Result, Service
from tunery.service.job_routes import NO_SUCH_JOB, REFUSALS, IdempotencyKey, ThisJob, accepted
from tunery.workloads.model import MAX_MODEL_BYTES, MaxError, Name

BODY_LIMITS = {
    "/v1/models": MAX_MODEL_BYTES,
    "/v1/compile": MAX_MODEL_BYTES,
    "/v1/inputs": MAX_MODEL_BYTES,
    "/v1/imports": MAX_BYTES,
}
NEEDS_EXAMPLES = "the job has lowered precisions, so it needs real examples to judge the error"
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

    def submit(file: IO[bytes], examples: Sequence[IO[bytes]]) -> Job:
        service.admission.check(parsed)
        options = ModelOptions(dims, prepack, retune, list(map(path_of, examples)), (), max_error)
        options.check_max_error("max_error", is_onnx=True)
        limits = Budget(trials=trials, seconds=seconds)
        model = service.tvm_tasks.read_onnx(path_of(file), name, parsed, options, False, limits)
        asked = JobRequest.model_validate({"workload": model, "target": parsed, **budget})
        queue = functools.partial(service.store.jobs.submit, asked, idempotency_key=idempotency_key)
        return _queued_with(service.store, queue, file if check else None, examples)

    return accepted(service, await with_uploads(service, request, inputs, submit), response)


@router.post(
    "/models/{id}/more",
    status_code=202,
    responses=REFUSALS | NO_SUCH_JOB,
    openapi_extra=FILE_BODY,
)
async def tune_model_more(
    service: Current,
    request: Request,
    response: Response,
    job: ThisJob,
    trials: TrialCount | None = None,
    seconds: Seconds | None = None,
    inputs: Examples = None,
) -> Job:
    """Go on from a model's job, and end by comparing the result with the ONNX file in the body."""
    if job.functions is None:
        raise InvalidError("the job is not for a model", "id")
    workload, budget = job.workload, Budget(trials=trials, seconds=seconds)
    if workload.get("precision") and not inputs:
        raise InvalidError(NEEDS_EXAMPLES, "inputs")

    def submit(file: IO[bytes], examples: Sequence[IO[bytes]]) -> Job:
        paths, without = list(map(path_of, examples)), tuple(workload.get("without", ()))
        options = ModelOptions(workload["dims"], workload["prepack"], True, paths, without)
        model = service.tvm_tasks.read_onnx(path_of(file), "body", job.target, options, False)
        # Lower precisions give a model other functions than its file has.
        names = {each.name for each in job.functions or ()}
        if not workload.get("precision") and names != {each.name for each in model.functions}:
            raise InvalidError("it is not the model that this job tuned", "body")
        queue = functools.partial(service.store.jobs.tune_more, job.id, budget)
        return _queued_with(service.store, queue, file, examples)

    return accepted(service, await with_uploads(service, request, inputs, submit), response)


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


async def with_uploads(
    service: Service,
    request: Request,
    uploads: list[str] | None,
    work: Callable[[IO[bytes], Sequence[IO[bytes]]], Result],
) -> Result:
    """Call `work` on a thread, with the body and with the examples that have these ids."""

    def with_examples(file: IO[bytes]) -> Result:
        with contextlib.ExitStack() as stack:
            examples = [stack.enter_context(tempfile.TemporaryFile()) for _ in uploads or ()]
            for upload_id, example in zip(uploads or (), examples, strict=True):
                if not service.store.uploads.copy(upload_id, Role.INPUTS, example):
                    cause = "there is no such upload; each is kept for an hour"
                    raise InvalidError(cause, "inputs")
                if sum(each.tell() for each in examples) > MOST_EXAMPLE_BYTES:
                    cause = f"they are past {readable_size(MOST_EXAMPLE_BYTES)}"
                    raise InvalidError(cause, "inputs")
            return work(file, examples)

    async with received(service, request) as file:
        return await run_in_threadpool(with_examples, file)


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


def _queued_with(
    store: Store,
    queue: Callable[[str], Job],
    model: IO[bytes] | None,
    examples: Sequence[IO[bytes]],
) -> Job:
    """`queue` takes a lease's token, so that no worker finishes the job before it has its files."""
    token, upload_ids = f"api {uuid.uuid4().hex}", []
    files = [(Role.MODEL, model), *((Role.INPUTS, each) for each in examples)] if model else []
    try:
        for role, file in files:
            upload_ids.append(store.uploads.add(file, role))
        job = queue(token)
        if not job.state.finished:
            store.uploads.give_to(job.id, upload_ids)
        store.leases.release(Lease(job.id, token))
    finally:
        store.uploads.discard(upload_ids)
    return job
