"""The route that gives a model for ONNX Runtime, as `tunery compile` writes it."""

import io
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from tunery.core.errors import InvalidError, TuneryError
from tunery.core.jobs import Job
from tunery.job_request import JobRequest, Seconds, TrialCount
from tunery.models.options import ModelOptions, parse_dims
from tunery.service.context import Current, Service
from tunery.service.errors import documented
from tunery.service.job_routes import REFUSALS
from tunery.service.log_routes import Documented
from tunery.service.upload_routes import (
    FILE_BODY,
    NEEDS_EXAMPLES,
    Dimensions,
    Examples,
    path_of,
    with_uploads,
)
from tunery.workers.compiling import Log, Order, compile_model
from tunery.workloads.model import Name

POLL_SECONDS = 0.5
# How long a part's job may wait for a worker, beyond its own budget.
QUEUE_SECONDS = 600
ANSWERS: Documented = {
    200: {"description": "The folder's files.", "content": {"application/zip": {}}}
}

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.post(
    "/compile",
    response_class=Response,
    responses={**ANSWERS, **REFUSALS, **documented({404: "There is no such job."})},
    openapi_extra=FILE_BODY,
)
async def compile_onnx(
    service: Current,
    request: Request,
    job: Annotated[
        str | None, Query(max_length=64, description="One that has tuned this model.")
    ] = None,
    dim: Dimensions = None,
    inputs: Examples = None,
    name: Name = "model",
    trials: TrialCount | None = None,
    seconds: Seconds | None = None,
) -> Response:
    """Compile an ONNX model into custom operators, and answer when it has been checked.

    Without a job or a budget, its parts take the kernels that are stored, or else first guesses.
    The header Tunery-Job names the job of its heaviest part, which holds the report.
    """
    dims, tuned = parse_dims(dim or [], "dim"), None
    fields: dict[str, object] = {"trials": 0 if trials is seconds else trials, "seconds": seconds}
    max_error = None
    if job:
        if dims or trials is not None or seconds:
            raise InvalidError("it has its own sizes and kernels, so give no others", "job")
        tuned = await run_in_threadpool(_tuned_in, service, job)
        workload, fields["target"] = tuned[0].workload, tuned[0].target
        dims, max_error = workload["dims"], (workload.get("precision") or {}).get("max_error")
        name = workload["name"]
        if whole := tuned[0].whole_model:  # each part finds its own kernels in the store
            name, dims, tuned = whole.name, whole.dims, None
        if max_error and not inputs:
            raise InvalidError(NEEDS_EXAMPLES, "inputs")

    def compiled(file: IO[bytes], examples: Sequence[IO[bytes]]) -> Response:
        options = ModelOptions(dims, inputs=list(map(path_of, examples)), max_error=max_error)
        order = Order(path_of(file), name, options, fields, is_local=False, tuned=tuned)
        with tempfile.TemporaryDirectory() as folder:
            report, files = compile_model(
                service.tvm_tasks, order, lambda asked, _: _tune(service, asked), Path(folder)
            )
            with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:  # weights hardly shrink
                for own, path in files.items():
                    writer.write(path, own)
        for job_id in report.jobs:
            service.store.comparisons.add_compiled(job_id, report)
        headers = {"Content-Disposition": 'attachment; filename="tunery-model.zip"'}
        headers |= {"Tunery-Job": report.jobs[0]} if report.jobs else {}
        return Response(archive.getvalue(), headers=headers, media_type="application/zip")

    return await with_uploads(service, request, inputs, compiled)


def _tuned_in(service: Service, job_id: str) -> tuple[Job, Log]:
    job, records = service.store.jobs.get(job_id), service.store.records
    if job.workload.get("op") != "model" or not job.is_usable:
        raise InvalidError(f"job {job.id} has no kernels for a model", "job")
    return job, records.log(records.of_jobs([job.id], 1)).files()


def _tune(service: Service, request: JobRequest) -> tuple[Job, Log]:
    job = service.store.jobs.submit(request)
    service.job_queued()
    deadline = time.monotonic() + (request.seconds or 0) + QUEUE_SECONDS
    while not (job := service.store.jobs.get(job.id)).state.finished:
        if time.monotonic() > deadline:
            service.store.jobs.cancel(job.id)
        time.sleep(POLL_SECONDS)
    if not job.is_usable:
        raise TuneryError(job.failure or f"job {job.id} is {job.state}")
    return _tuned_in(service, job.id)
