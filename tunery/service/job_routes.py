import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

from tunery.backends.targets import named_target
from tunery.core.comparison import Comparison
from tunery.core.compiled import CompileReport
from tunery.core.jobs import Job, JobState, Trial
from tunery.job_request import MAX_TRIALS, Budget, JobRequest
from tunery.service.context import Current, Service
from tunery.service.errors import documented
from tunery.workloads.catalog import OPERATORS

EVENT_POLL_SECONDS = 0.2
NO_SUCH_JOB = documented({404: "There is no such job."})
NOT_COMPARABLE = documented({409: "The job is not for a model, has not ended, or has failed."})
REFUSALS = documented(
    {
        409: "The key was used for another request.",
        413: "The body is too large.",
        429: "The queue is full.",
    }
)

EXAMPLES: dict[str, Any] = {
    name: {"value": {"workload": operator.example(), "seconds": 30}}
    for name, operator in OPERATORS.items()
}

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

IdempotencyKey = Annotated[
    str | None, Header(min_length=1, max_length=200, description="A repeat gives the same job.")
]
PageSize = Annotated[int, Query(ge=1, le=1000)]
SearchText = Annotated[str, Query(max_length=200, description="Words, all of which must match.")]


async def _job(service: Current, job_id: Annotated[str, Path(alias="id")]) -> Job:
    return await service.look_up(lambda: service.store.jobs.get(job_id))


ThisJob = Annotated[Job, Depends(_job)]


class JobPage(BaseModel):
    jobs: list[Job]
    next: str | None = Field(description="Pass as `before` for the next page.")


class TrialPage(BaseModel):
    trials: list[Trial]
    next: int | None = Field(description="Pass as `after` for the next page.")


def accepted(service: Service, job: Job, response: Response) -> Job:
    """Tell the workers of a new job, and the client where to find it."""
    service.job_queued()
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return job


@router.post("", status_code=202, responses=REFUSALS)
def submit_job(
    service: Current,
    request: Annotated[JobRequest, Body(openapi_examples=EXAMPLES)],
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Queue a workload for tuning. TVM first reads its target, and its function if that is TIR."""
    service.admission.check(request.target, request.workload)
    job = service.store.jobs.submit(request, idempotency_key=idempotency_key)
    return accepted(service, job, response)


@router.get("", responses=NO_SUCH_JOB)
def list_jobs(
    service: Current,
    state: JobState | None = None,
    limit: PageSize = 50,
    before: str | None = None,
    search: SearchText = "",
    target: Annotated[str | None, Query(description="As the jobs gave it.")] = None,
) -> JobPage:
    """Jobs, the newest first."""
    jobs = service.store.jobs.newest(
        state, limit + 1, before, search, target and named_target(target)
    )
    return JobPage(jobs=jobs[:limit], next=jobs[limit - 1].id if jobs[limit:] else None)


@router.get("/{id}", responses=NO_SUCH_JOB)
async def get_job(job: ThisJob) -> Job:
    return job


@router.post("/{id}/cancel", responses=NO_SUCH_JOB | documented({409: "The job has finished."}))
def cancel_job(service: Current, job: ThisJob) -> Job:
    """Stop a job. Its trials, its best so far and its log remain."""
    cancelled = service.store.jobs.cancel(job.id)
    service.store.uploads.sweep()
    return cancelled


@router.put("/{id}/comparison", responses=NO_SUCH_JOB | NOT_COMPARABLE)
def report_comparison(service: Current, job: ThisJob, comparison: Comparison) -> Job:
    """Store a comparison that was made where the weights are. A failed one fails the job."""
    service.store.comparisons.add(job.id, comparison)
    return service.store.jobs.get(job.id)


@router.put("/{id}/compiled", responses=NO_SUCH_JOB | documented({409: "It is not for a model."}))
def report_compilation(service: Current, job: ThisJob, report: CompileReport) -> Job:
    """Store the report of a `tunery compile` that tuned a part of its model with this job."""
    service.store.comparisons.add_compiled(job.id, report)
    return service.store.jobs.get(job.id)


@router.post("/{id}/more", status_code=202, responses=NO_SUCH_JOB | REFUSALS)
def tune_more(service: Current, job: ThisJob, budget: Budget, response: Response) -> Job:
    """Queue a new job for this one's workload and target. It goes on from the stored trials."""
    return accepted(service, service.store.jobs.tune_more(job.id, budget), response)


@router.get("/{id}/trials", responses=NO_SUCH_JOB)
def list_trials(
    service: Current,
    job: ThisJob,
    limit: PageSize = 1000,
    after: Annotated[int, Query(ge=0, le=2 * MAX_TRIALS)] = 0,
) -> TrialPage:
    """A job's trials in order, the failed ones with their cause."""
    trials = service.store.jobs.trials(job.id, limit + 1, after)
    following = trials[limit - 1].number if trials[limit:] else None
    return TrialPage(trials=trials[:limit], next=following)


@router.get("/{id}/events", response_class=EventSourceResponse, responses=NO_SUCH_JOB)
async def follow_job(service: Current, job: ThisJob) -> AsyncIterator[ServerSentEvent]:
    """A `job` event with the whole job, now and after each change. Ends when the job does."""
    yield ServerSentEvent(event="job", data=job)
    while not job.state.finished and service.working():
        await asyncio.sleep(EVENT_POLL_SECONDS)
        previous, job = job, await run_in_threadpool(service.store.jobs.get, job.id)
        if job != previous:
            yield ServerSentEvent(event="job", data=job)
