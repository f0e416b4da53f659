"""Best records, gathered into logs."""

import json
from collections.abc import Sequence

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, joinedload, sessionmaker

from tunery.db.jobs import job_row
from tunery.db.models import JobRow, RecordRow, SetupRow, TrialRow, WorkloadRow
from tunery.db.trials import arguments_of
from tunery.errors import ConflictError, NotFoundError
from tunery.jobs import Timing
from tunery.logs import Log, LogEntry
from tunery.targets import TargetSpec, target_text
from tunery.workloads.tir import TVM_VERSION


class Records:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def job_log(self, job_id: str) -> Log:
        """The job's best so far, which later jobs do not change."""
        with self._sessions() as session:
            job = job_row(session, job_id)
            if not (job.best_trial and job.workload and job.setup):
                reason = f": {job.error}" if job.error else ""
                raise ConflictError(f"the job has no result; its state is {job.state}{reason}")
            entry = _entry(job.workload, job.best_trial, job.best_latency_s)
            return _log(job.setup, Timing(job.best_trial.timing), [entry])

    def target_log(
        self, target: TargetSpec, timing: Timing, device: str | None, threads: int | None
    ) -> Log:
        """The best record of every workload. `target` is as a job gave it, or as TVM spells it."""
        text = target_text(target)
        requested = select(JobRow.setup_id).where(JobRow.target == text)
        query = select(SetupRow).where(
            or_(SetupRow.target == text, SetupRow.id.in_(requested)),
            SetupRow.id.in_(select(RecordRow.setup_id).where(RecordRow.timing == timing)),
            SetupRow.tvm_version == TVM_VERSION,
        )
        with self._sessions() as session:
            setups = session.scalars(query.order_by(SetupRow.id)).all()
            if not setups:
                others = select(RecordRow.timing).where(RecordRow.setup_id.in_(requested))
                offered = " or ".join(sorted(session.scalars(others.distinct())))
                hint = f"; there are some with timing {offered}" if offered else ""
                raise NotFoundError(
                    f"there are no records for {text} with timing {timing}{hint}", "target"
                )
            setup = _only(setups, device, threads)
            records = session.scalars(
                select(RecordRow)
                .where(RecordRow.setup_id == setup.id, RecordRow.timing == timing)
                .order_by(RecordRow.workload_id)
                .options(
                    joinedload(RecordRow.workload).undefer("*"),
                    joinedload(RecordRow.trial).undefer(TrialRow.trace),
                )
            )
            return _log(setup, timing, [_entry(r.workload, r.trial, r.latency_s) for r in records])


def _only(setups: Sequence[SetupRow], device: str | None, threads: int | None) -> SetupRow:
    matches = [
        setup
        for setup in setups
        if device in (None, setup.device) and threads in (None, setup.threads)
    ]
    if len(matches) == 1:
        return matches[0]
    options = "; ".join(f"device={s.device!r} threads={s.threads}" for s in matches or setups)
    if not matches:
        field = "threads" if device is None else "device"
        raise NotFoundError(f"no records match; there are records for {options}", field)
    field = "device" if len({setup.device for setup in matches}) > 1 else "threads"
    raise ConflictError(f"one log holds one device and thread count; choose from {options}", field)


def _entry(workload: WorkloadRow, trial: TrialRow, latency_s: float | None) -> LogEntry:
    assert trial.trace is not None
    seconds, packets = Timing(trial.timing).seconds_and_packets(latency_s)
    return LogEntry(
        title=workload.title,
        operator=workload.operator,
        structural_hash=workload.structural_hash,
        module=workload.module,
        script=workload.script,
        arguments=arguments_of(workload),
        trace=trial.trace,
        rule=trial.rule,
        latency_s=seconds,
        packets=packets,
        verified=trial.verified,
    )


def _log(setup: SetupRow, timing: Timing, entries: Sequence[LogEntry]) -> Log:
    target = json.loads(setup.target)
    return Log(setup.tvm_version, target, setup.device or None, setup.threads, timing, entries)
