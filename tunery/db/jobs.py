"""Jobs, as their users submit, read and cancel them."""

import hashlib
import json
import uuid
from datetime import timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session, sessionmaker

from tunery.db import functions
from tunery.db.models import JobRow, TrialRow, now
from tunery.errors import BusyError, ConflictError, NotFoundError, brief
from tunery.jobs import Best, Device, Job, JobRequest, JobState, RuleReport, Timing, Trial
from tunery.rewrites import is_rewrite
from tunery.search.candidates import packs_ahead
from tunery.settings import Settings
from tunery.targets import parse_target, target_text

UNFINISHED = JobRow.state.in_([JobState.QUEUED, JobState.RUNNING])


class Jobs:
    def __init__(self, sessions: sessionmaker[Session], settings: Settings) -> None:
        self._sessions = sessions
        self._settings = settings

    def submit(self, request: JobRequest, lease_token: str | None = None) -> Job:
        """Queue a job. With a token it starts out leased, and other workers leave it alone."""
        request.check_size(self._settings.max_tensor_bytes)
        workload = request.workload.model_dump(mode="json")
        row = JobRow(
            id=uuid.uuid4().hex,
            state=JobState.QUEUED,
            title=request.workload.title(),
            request_key=_key_of(request),
            module=workload.pop("module", None),
            functions=functions.new_rows(workload.pop("functions", [])),
            workload_request=workload,
            target=target_text(request.target),
            trials=request.trials,
            seconds=request.time_budget,
            seed=request.seed,
        )
        if lease_token:
            row.lease_token = lease_token
            row.lease_expires_at = now() + timedelta(seconds=self._settings.lease_seconds)
        with self._sessions.begin() as session:
            limit = self._settings.max_queued_jobs
            if session.scalars(select(func.count()).where(UNFINISHED)).one() >= limit:
                raise BusyError(
                    f"{limit} jobs are unfinished, which is the limit (TUNERY_MAX_QUEUED_JOBS); "
                    "wait for some or cancel them"
                )
            session.add(row)
            session.flush()
            return _view(row)

    def unfinished_twin(self, request: JobRequest) -> Job | None:
        """The oldest unfinished job that was submitted with this very request."""
        query = select(JobRow).where(JobRow.request_key == _key_of(request), UNFINISHED)
        with self._sessions() as session:
            row = session.scalars(query.order_by(JobRow.number).limit(1)).first()
            return _view(row) if row else None

    def get(self, job_id: str) -> Job:
        with self._sessions() as session:
            return _view(job_row(session, job_id))

    def newest(self, state: JobState | None, limit: int, before: str | None) -> list[Job]:
        query = select(JobRow).order_by(JobRow.number.desc()).limit(limit)
        with self._sessions() as session:
            if state:
                query = query.where(JobRow.state == state)
            if before:
                query = query.where(JobRow.number < job_row(session, before, "before").number)
            return [_view(row) for row in session.scalars(query)]

    def cancel(self, job_id: str) -> Job:
        """Its committed trials and its best so far stay. Cancelling twice is harmless."""
        with self._sessions.begin() as session:
            session.execute(
                update(JobRow)
                .where(JobRow.id == job_id, UNFINISHED)
                .values(state=JobState.CANCELLED, finished_at=now(), waiting_for=None)
            )
            job = _view(job_row(session, job_id))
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
        raise NotFoundError(f"there is no job {brief(job_id)}", field)
    return row


def _key_of(request: JobRequest) -> str:
    canonical = json.dumps(request.model_dump(mode="json"), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()


def _trial_view(row: TrialRow, function: str | None) -> Trial:
    trial = Trial.model_validate(row, from_attributes=True)
    trial.function = function
    trial.latency_s, trial.packets = trial.timing.seconds_and_packets(row.latency_s)
    return trial


def _view(row: JobRow) -> Job:
    best = device = None
    if row.best_trial and row.workload:
        latency, packets = Timing(row.best_trial.timing).seconds_and_packets(row.best_latency_s)
        best = Best(
            latency_s=latency,
            gflops=row.workload.flops / latency / 1e9 if latency else None,
            packets=packets,
            timing=Timing(row.best_trial.timing),
            verified=row.best_trial.verified,
            unverified_because=None if row.best_trial.verified else row.best_trial.cause,
            packs_ahead=packs_ahead(row.best_trial.trace or ""),
            rewrite=is_rewrite(row.best_trial.trace or ""),
            rule=row.best_trial.rule,
            knobs=row.best_trial.knobs,
            trial_id=row.best_trial.id,
        )
    if row.is_model:
        best = functions.total(row.functions, row.workload_request["prepack"])
    if row.setup:
        target = json.loads(row.setup.target)
        device = Device(model=row.setup.device or None, threads=row.setup.threads, target=target)
    return Job(
        id=row.id,
        state=JobState(row.state),
        title=row.title,
        workload=row.workload_request,
        target=parse_target(row.target),
        trials=row.trials,
        seconds=row.seconds,
        seed=row.seed,
        trials_done=row.trials_done,
        trials_failed=row.trials_failed,
        seconds_used=row.seconds_used,
        waiting_for=row.waiting_for,
        error=row.error,
        best=best,
        speed_vs_numpy=row.speed_vs_numpy,
        device=device,
        rules=[RuleReport(**report) for report in row.rules],
        functions=functions.reports(row.functions) if row.is_model else None,
        created_at=row.created_at,
        finished_at=row.finished_at,
    )
