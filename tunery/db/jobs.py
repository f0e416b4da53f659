"""Jobs, as their users submit, read and cancel them."""

import hashlib
import json
import uuid
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, sessionmaker

from tunery.core.errors import BusyError, ConflictError, InvalidError, NotFoundError, brief
from tunery.core.jobs import Job, JobState, Trial
from tunery.core.settings import Settings
from tunery.core.targets import TargetSpec, target_text
from tunery.db import functions
from tunery.db.engine import Reader
from tunery.db.job_views import JOBS, views
from tunery.db.models import JobRow, TrialRow, now
from tunery.job_request import Budget, JobRequest

UNFINISHED = JobRow.state.in_([JobState.QUEUED, JobState.RUNNING])
_INHERITED = "title", "module", "target", "seed", "priority", "strict"
# With a job's id, the request key of the jobs that go on from it.
MORE_OF = "more of "
# Stores hold requests' keys, so a new field must leave the key of a request without it as it was.
_KEYED_WHEN_SET = {
    *("priority", "strict", "constant_weights", "tf32"),
    *("not_tunable", "sampled_at", "varying_function", "without", "precision"),
}
# These say how to tune a model, and not what it is.
_UNKEYED = {"reserved_seconds", "may_guess", "cold_bytes", "profile"}
_ONE_JOB = JOBS.where(JobRow.id == bindparam("id"))


class Totals(NamedTuple):
    jobs: dict[str, int]  # by state
    trials: int
    failed: int
    wait_s: float  # the longest that a job has now gone without a turn


class Jobs:
    def __init__(self, sessions: sessionmaker[Session], reader: Reader, settings: Settings) -> None:
        self._reader = reader
        self._sessions = sessions
        self._settings = settings

    def submit(
        self,
        request: JobRequest,
        lease_token: str | None = None,
        idempotency_key: str | None = None,
        as_asked: JobRequest | None = None,
    ) -> Job:
        """Queue a job. With a token it starts out leased, and other workers leave it alone.

        A key that has been used gives the job that it was used for. `as_asked` is the request
        before profiling changed it, by which `unfinished_twin` finds the job.
        """
        if earlier := self._with_key(idempotency_key, request):
            return earlier
        try:
            return self._add(request, lease_token, idempotency_key, _key_of(as_asked or request))
        except IntegrityError:
            if earlier := self._with_key(idempotency_key, request):
                return earlier
            raise

    def _with_key(self, key: str | None, request: JobRequest) -> Job | None:
        if key is None:
            return None
        with self._sessions() as session:
            row = session.scalars(select(JobRow).filter_by(idempotency_key=key)).first()
            if row and row.request_key != _key_of(request):
                raise ConflictError(
                    f"it was used for another request, job {row.id}", "Idempotency-Key"
                )
        return self.get(row.id) if row else None

    def _seconds_allowed(self, budget: Budget, for_a_model: bool) -> float | None:
        """A limit on seconds also holds for a job that gives only trials."""
        limits = {"trials": self._settings.max_trials, "seconds": self._settings.max_seconds}
        for name, limit in limits.items():
            if limit and (getattr(budget, name) or 0) > limit:
                raise InvalidError(f"the limit here is {limit:g} (TUNERY_MAX_{name.upper()})", name)
        return min(filter(None, [budget.time_limit(for_a_model), limits["seconds"]]), default=None)

    def _add(
        self, request: JobRequest, lease_token: str | None, key: str | None, request_key: str
    ) -> Job:
        request.check_size(self._settings.max_tensor_bytes)
        workload = request.workload.model_dump(mode="json")
        row = JobRow(
            title=request.workload.title(),
            request_key=request_key,
            module=workload.pop("module", None),
            functions=functions.new_rows(workload.pop("functions", [])),
            workload_request=workload,
            target=target_text(request.target),
            seed=request.seed,
            priority=request.priority,
            strict=request.strict,
            idempotency_key=key,
        )
        return self.queue(row, request.budget, lease_token)

    def tune_more(self, job_id: str, budget: Budget, lease_token: str | None = None) -> Job:
        """A new job for the same workload and target, which goes on from all that is stored.

        With a token it starts out leased, to be given its model's file. Without that file it
        builds nothing, so its whole budget is for the search.
        """
        with self._sessions() as session:
            earlier = job_row(session, job_id)
            changes = {"retune": True} | ({} if lease_token else {"reserved_seconds": 0})
            row = JobRow(
                **{name: getattr(earlier, name) for name in _INHERITED},
                request_key=MORE_OF + job_id,
                workload_request=earlier.workload_request | (changes if earlier.is_model else {}),
                functions=functions.copied_rows(earlier.functions),
            )
        return self.queue(row, budget, lease_token)

    def queue(self, row: JobRow, budget: Budget, lease_token: str | None = None) -> Job:
        row.id, row.state = uuid.uuid4().hex, JobState.QUEUED
        if lease_token:
            row.lease_token = lease_token
            row.lease_expires_at = now() + timedelta(seconds=self._settings.lease_seconds)
        row.trials, row.seconds = budget.trials, self._seconds_allowed(budget, row.is_model)
        with self._sessions.begin() as session:
            limit = self._settings.max_queued_jobs
            if session.scalars(select(func.count()).where(UNFINISHED)).one() >= limit:
                raise BusyError(
                    f"{limit} jobs are unfinished, which is the limit (TUNERY_MAX_QUEUED_JOBS); "
                    "wait for some or cancel them"
                )
            session.add(row)
            session.flush()
            return _view(session.connection(), row.id)

    def unfinished_twin(self, request: JobRequest) -> Job | None:
        """The oldest unfinished job that was submitted with this very request."""
        query = JOBS.where(JobRow.request_key == _key_of(request), UNFINISHED)
        with self._sessions() as session:
            twins = views(session.connection(), query.order_by(JobRow.number).limit(1))
        return twins[0] if twins else None

    def get(self, job_id: str) -> Job:
        return self._reader.read(lambda connection: _view(connection, job_id))

    def totals(self) -> Totals:
        sums = func.count(), func.sum(JobRow.trials_done), func.sum(JobRow.trials_failed)
        oldest = func.min(func.coalesce(JobRow.last_turn_at, JobRow.created_at))
        with self._sessions() as session:
            rows = session.execute(select(JobRow.state, *sums).group_by(JobRow.state)).all()
            since = session.scalar(select(oldest).where(UNFINISHED, ~JobRow.parked)) or now()
        return Totals(
            jobs={state: count for state, count, _, _ in rows},
            trials=sum(done for _, _, done, _ in rows),
            failed=sum(failed for _, _, _, failed in rows),
            wait_s=max(0, (now() - since).total_seconds()),
        )

    def newest(
        self,
        state: JobState | None,
        limit: int,
        before: str | None,
        search: str = "",
        target: TargetSpec | None = None,
    ) -> list[Job]:
        query = JOBS.order_by(JobRow.number.desc()).limit(limit)
        with self._sessions() as session:
            if state:
                query = query.where(JobRow.state == state)
            if target:
                query = query.where(JobRow.target == target_text(target))
            for word in search.split():
                in_title = JobRow.title.icontains(word, autoescape=True)
                query = query.where(in_title | (JobRow.id == word))
            if before:
                query = query.where(JobRow.number < job_row(session, before, "before").number)
            return views(session.connection(), query)

    def targets(self) -> list[str]:
        """Those that jobs have asked for."""
        with self._sessions() as session:
            return list(session.scalars(select(JobRow.target).distinct().order_by(JobRow.target)))

    def cancel(self, job_id: str) -> Job:
        """Its committed trials and its best so far stay. Cancelling twice is harmless."""
        with self._sessions.begin() as session:
            session.execute(
                update(JobRow)
                .where(JobRow.id == job_id, UNFINISHED)
                .values(state=JobState.CANCELLED, finished_at=now(), waiting_for=None)
            )
            job = _view(session.connection(), job_id)
        if job.state != JobState.CANCELLED:
            raise ConflictError(f"the job has already {job.state}")
        return job

    def trials(self, job_id: str, limit: int, after: int = 0) -> list[Trial]:
        query = select(TrialRow).where(TrialRow.job_id == job_id, TrialRow.number > after)
        with self._sessions() as session:
            names = {f.workload_id: f.name for f in reversed(job_row(session, job_id).functions)}
            rows = session.scalars(query.order_by(TrialRow.number).limit(limit))
            return [_trial_view(row, names.get(row.workload_id)) for row in rows]


def job_row(session: Session, job_id: str, field: str = "id") -> JobRow:
    row = session.scalars(select(JobRow).where(JobRow.id == job_id)).first()
    if row is None:
        raise _no_job(job_id, field)
    return row


def _view(connection: Connection, job_id: str) -> Job:
    for job in views(connection, _ONE_JOB, id=job_id):
        return job
    raise _no_job(job_id, "id")


def _no_job(job_id: str, field: str) -> NotFoundError:
    return NotFoundError(f"there is no job {brief(job_id)}", field)


def _key_of(request: JobRequest) -> str:
    fields = request.model_dump(mode="json", exclude={"workload": _UNKEYED})
    for part in (fields, fields["workload"]):
        for name in _KEYED_WHEN_SET & part.keys():
            if not part[name]:
                del part[name]
    if precision := fields["workload"].get("precision"):
        # The choices, and the functions with them, come from timings and so differ between runs.
        asked = {name: fields["workload"][name] for name in ("name", "dims", "retune")}
        fields["workload"] = asked | {name: precision[name] for name in ("max_error", "identity")}
    canonical = json.dumps(fields, sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()


def _trial_view(row: TrialRow, function: str | None) -> Trial:
    trial = Trial.model_validate(row, from_attributes=True)
    trial.function = function
    trial.latency_s, trial.packets = trial.timing.seconds_and_packets(row.latency_s)
    return trial
