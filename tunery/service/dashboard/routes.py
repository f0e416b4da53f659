"""What the dashboard reads besides the public API."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel

from tunery.core.devices import DeviceReport
from tunery.core.results import Timing
from tunery.db.job_details import Decisions, Details, Points
from tunery.db.models import now
from tunery.db.record_search import Found, RecordSet, Wanted
from tunery.db.roofs import RoofReport
from tunery.db.search_terms import KNOWN_DTYPES
from tunery.db.trainings import CostModelReport
from tunery.db.uploads import Role
from tunery.db.workers import Waiting, WorkerReport
from tunery.job_request import MAX_REQUEST_BYTES, MAX_TRIALS
from tunery.logs.kernel_parts import Part
from tunery.logs.snippets import (
    command_to_check,
    snippet_for_job,
    snippet_for_onnx_runtime,
    source_of,
)
from tunery.service.access import Rights
from tunery.service.context import Current
from tunery.service.job_routes import PageSize, SearchText, ThisJob
from tunery.workloads.model import MAX_MODEL_BYTES

router = APIRouter(prefix="/dashboard", include_in_schema=False)

LOG_FOLDER, COMPILED_FOLDER = Path("log"), Path("compiled")
KEPT_CODE = 16
MOST_CODE_BYTES = 200_000

TrialNumber = Annotated[int, Query(ge=0, le=2 * MAX_TRIALS)]
RowId = Annotated[int | None, Query(ge=1, lt=2**31)]
SetupId = Annotated[int, Query(ge=1, lt=2**31)]


class Access(BaseModel):
    rights: Rights
    has_token: bool
    max_request_bytes: int = MAX_REQUEST_BYTES
    max_model_bytes: int = MAX_MODEL_BYTES


class Summary(BaseModel):
    jobs: dict[str, int]
    targets: list[str]


class JobExtras(Details):
    snippet: str | None
    compiled_snippet: str | None  # None unless it can be compiled for ONNX Runtime
    check_command: str | None
    lacks_comparison: bool
    is_part: bool  # of a model that `tunery compile` has cut up
    takes_file: bool  # its source is an ONNX file, which the server could compare it with
    has_file: bool


class Listing(BaseModel):
    file: str
    text: str
    is_cut: bool


class Fleet(BaseModel):
    now: datetime  # the browser's clock may be another
    devices: list[DeviceReport]
    workers: list[WorkerReport]
    waiting: list[Waiting]


class FoundPage(BaseModel):
    records: list[Found]
    next: int | None


class RecordSets(BaseModel):
    record_sets: list[RecordSet]
    dtypes: tuple[str, ...] = KNOWN_DTYPES


@router.get("/access")
async def access(request: Request) -> Access:
    """Open to all, so that the page can ask for a token without first being refused."""
    return Access(rights=request.state.rights, has_token=request.state.has_token)


@router.get("/summary")
def summary(service: Current) -> Summary:
    return Summary(jobs=service.store.jobs.totals().jobs, targets=service.store.jobs.targets())


@router.get("/jobs/{id}/details")
def job_details(service: Current, job: ThisJob, function: str | None = None) -> JobExtras:
    source = source_of(job)
    is_onnx = bool(source and source.suffix.lower() == ".onnx")
    is_for_cpu = is_onnx and job.workload.get("may_guess")
    return JobExtras(
        **dict(service.store.details.details(job.id, function)),
        snippet=snippet_for_job(job, LOG_FOLDER),
        compiled_snippet=snippet_for_onnx_runtime(COMPILED_FOLDER) if is_for_cpu else None,
        check_command=command_to_check(job),
        lacks_comparison=job.lacks_comparison,
        is_part=bool(job.whole_model),
        takes_file=is_onnx and not job.whole_model,
        has_file=bool(service.store.uploads.of_job(job.id, Role.MODEL)),
    )


@router.get("/jobs/{id}/points")
def job_points(
    service: Current, job: ThisJob, function: str | None = None, after: TrialNumber = 0
) -> Points:
    return service.store.details.points(job.id, function, after)


@router.get("/jobs/{id}/decisions")
def job_decisions(
    service: Current, job: ThisJob, function: str | None = None, number: TrialNumber = 0
) -> Decisions | None:
    """Number 0 is the best."""
    return service.store.details.decisions(job.id, function, number or None)


@router.get("/jobs/{id}/code")
def job_code(
    service: Current, request: Request, job: ThisJob, function: str | None = None
) -> dict[Part, Listing]:
    """The latest few are kept, since each takes a build, for which all timing has to pause."""
    kept: dict[int, dict[Part, Listing]] = request.app.state.kept_code
    selection = service.store.records.of_function(job.id, function)
    if (listings := kept.get(trial_id := selection.choices[0].trial_id)) is None:
        with service.tvm_tasks.place():
            files = service.tvm_tasks.kernel_files(service.store.records.log(selection))
        names = {part: part.file_among(files) for part in (Part.SCHEDULE, Part.TIR, Part.SOURCE)}
        listings = kept[trial_id] = {part: _listing(n, files[n]) for part, n in names.items()}
        for stale in list(kept)[:-KEPT_CODE]:
            kept.pop(stale, None)
    return listings


def _listing(name: str, content: bytes) -> Listing:
    text = content[:MOST_CODE_BYTES].decode(errors="replace")
    return Listing(file=name, text=text, is_cut=len(content) > MOST_CODE_BYTES)


@router.get("/record_sets")
def record_sets(service: Current) -> RecordSets:
    return RecordSets(record_sets=service.store.search.record_sets())


@router.get("/records")
def find_records(
    service: Current,
    search: SearchText = "",
    dtype: SearchText = "",
    setup: RowId = None,
    timing: Timing | None = None,
    limit: PageSize = 50,
    before: RowId = None,
) -> FoundPage:
    wanted = Wanted(search, dtype, setup, timing)
    found = service.store.search.find(wanted, limit + 1, before)
    following = found[limit - 1].trial_id if found[limit:] else None
    return FoundPage(records=found[:limit], next=following)


@router.get("/roof")
def roof(service: Current, setup: SetupId) -> RoofReport:
    return service.store.roofs.of(setup)


@router.post("/roof")
def measure_roof(service: Current, setup: SetupId) -> RoofReport:
    report = service.store.roofs.measure(setup)
    service.job_queued()
    return report


@router.get("/fleet")
def fleet(service: Current) -> Fleet:
    store = service.store
    return Fleet(
        now=now(),
        devices=store.devices.all(),
        workers=store.workers.all(),
        waiting=store.workers.waiting(),
    )


@router.get("/cost-models")
def cost_models(service: Current) -> list[CostModelReport]:
    return service.store.trainings.reports()
