from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from tunery.errors import InvalidError
from tunery.jobs import Timing
from tunery.logs import Log, zipped
from tunery.service.context import Current
from tunery.service.errors import documented
from tunery.service.job_routes import NO_SUCH_JOB, ThisJob
from tunery.targets import HOST_CPU, parse_target

router = APIRouter(prefix="/v1", tags=["logs"])

ZIP: dict[int | str, dict[str, Any]] = {
    200: {"description": "The log's files.", "content": {"application/zip": {}}}
}


@router.get(
    "/jobs/{id}/log",
    response_class=Response,
    responses=ZIP | NO_SUCH_JOB | documented({409: "The job has no result."}),
)
def get_job_log(service: Current, job: ThisJob) -> Response:
    """The job's best so far, as a log that stock TVM applies."""
    return _download(service.store.records.job_log(job.id), f"tunery-{job.id}.zip")


@router.get(
    "/logs",
    response_class=Response,
    responses=ZIP | documented({404: "No record matches.", 409: "Several devices match."}),
)
def get_target_log(
    service: Current,
    target: Annotated[str, Query(description="As jobs give it.")] = HOST_CPU,
    timing: Timing = Timing.MEASURED,
    device: Annotated[str | None, Query(description="A job's `device.model`.")] = None,
    threads: Annotated[int | None, Query(ge=1)] = None,
) -> Response:
    """The best record of every workload for one target, as one log."""
    try:
        parsed = parse_target(target)
    except InvalidError as error:
        raise InvalidError(error.cause, "target") from None
    log = service.store.records.target_log(parsed, timing, device, threads)
    return _download(log, "tunery-log.zip")


def _download(log: Log, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(zipped(log.files()), headers=headers, media_type="application/zip")
