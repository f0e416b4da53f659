"""Best records, chosen for a log and then gathered into one."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, selectinload, sessionmaker, undefer

from tunery.backends.targets import parse_target, target_name
from tunery.core.comparison import Outcome
from tunery.core.errors import ConflictError, InvalidError, NotFoundError, brief
from tunery.core.jobs import FunctionState
from tunery.core.records import Scope
from tunery.core.results import Timing
from tunery.core.targets import TargetSpec, target_text
from tunery.core.version import __version__
from tunery.db.best_trials import TaskKey, best_passed, within
from tunery.db.jobs import job_row
from tunery.db.lookups import IS_CURRENT
from tunery.db.models import FunctionRow, JobRow, RecordRow, SetupRow, TrialRow, WorkloadRow
from tunery.db.trials import arguments_of
from tunery.logs.log import Log, LogEntry, LoggedRecord
from tunery.logs.scripts import scripts
from tunery.workloads.function import Function
from tunery.workloads.model import with_reverted
from tunery.workloads.tir_json import TVM_VERSION


class Choice(NamedTuple):
    """One workload's part of a log."""

    workload_id: int
    trial_id: int
    fingerprint: str | None
    verified: bool
    latency_s: float | None
    in_a_model: bool
    tolerance: float | None  # None for a trace
    plain: int | None = None  # beside a replacement, the best trace
    runners_up: tuple[int, ...] = ()


@dataclass(frozen=True)
class Selection:
    """All that decides a log's content. It is cheap, since it reads no function or trace."""

    setup: SetupRow
    choices: Sequence[Choice]
    model: dict[str, Any] | None = None
    checks: Sequence[dict[str, Any]] = ()  # of the models that it draws on
    varying_functions: Sequence[dict[str, Any]] = ()
    guessed: Sequence[str] = ()  # as in `Log`
    strict: bool = True

    @property
    def digest(self) -> str:
        setup = self.setup.target, self.setup.device, self.setup.threads
        code = {name: zlib.crc32(content) for name, content in scripts().items()}
        parts = __version__, code, setup, self.choices, self.model, self.checks
        text = json.dumps([parts, self.varying_functions, self.guessed, self.strict])
        return hashlib.sha256(text.encode()).hexdigest()[:32]


class Records:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def of_jobs(self, job_ids: Sequence[str], top: int = 1) -> Selection:
        """The jobs' best so far, which later jobs do not change."""
        with self._sessions() as session:
            jobs = [job_row(session, job_id) for job_id in job_ids]
            choices: dict[int, Choice] = {}
            for job in jobs:
                for choice in _choices_of(job):
                    whole = _with_traces(session, choice, job.setup_id, top, job.finished_at)
                    choices[choice.workload_id] = whole
            if len({(job.setup.target, job.setup.threads) for job in jobs if job.setup}) > 1:
                raise ConflictError("one log holds one target, and these jobs have several", "job")
            setups = {job.setup.device: job.setup for job in jobs if job.setup}
            if len(setups.keys() - {""}) > 1:
                raise ConflictError("one log holds one device, and these jobs have several", "job")
            model = _model_of(jobs[0], list(choices)) if len(jobs) == 1 else None
            checks = _checks_of(jobs)
            varying = [
                {"function": text, "dims": job.workload_request["dims"], "failure": _failure(job)}
                for job in jobs
                if (text := job.workload_request.get("varying_function"))
            ]
            guessed = {
                row.workload.structural_hash
                for job in jobs
                for row in job.functions
                if row.workload and row.state == FunctionState.GUESSED
            }
            strict = any(job.strict or not job.workload_request.get("may_guess") for job in jobs)
            chosen = setups[max(setups)], list(choices.values())
            return Selection(*chosen, model, checks, varying, sorted(guessed), strict)

    def of_function(self, job_id: str, name: str | None) -> Selection:
        """The best of a job's workload, or of the function of its model that has this name."""
        with self._sessions() as session:
            job = job_row(session, job_id)
            names = [function.name for function in job.functions]
            if name not in names and (names or name is not None):
                hint = (
                    f"name one of {brief(names, 2000)}" if names else "the job is not for a model"
                )
                raise InvalidError(hint, "function")
            wanted = job.functions[names.index(name)] if name else job
            for choice in _choices_of(job):
                if job.setup and choice.workload_id == wanted.workload_id:
                    return Selection(job.setup, [choice])
            raise ConflictError(f"it has no result; its state is {wanted.state}", "function")

    def of_target(
        self,
        target: TargetSpec,
        timing: Timing,
        device: str | None,
        threads: int | None,
        top: int = 1,
    ) -> Selection:
        """The best record of every workload. `target` is as a job gave it, or as TVM spells it."""
        text = target_text(target)
        requested = select(JobRow.setup_id).where(JobRow.target == text)
        current = (
            select(RecordRow.setup_id, RecordRow.timing)
            .join(SetupRow, SetupRow.id == RecordRow.setup_id)
            .where(or_(SetupRow.target == text, SetupRow.id.in_(requested)), IS_CURRENT)
            .where(SetupRow.tvm_version == TVM_VERSION)
        )
        with self._sessions() as session:
            found = session.execute(current.distinct()).all()
            ids = sorted(setup_id for setup_id, own in found if own == timing)
            setups = [session.get_one(SetupRow, each) for each in ids]
            if not setups:
                offered = " or ".join(sorted({own for _, own in found}))
                hint = f"; there are some with timing {offered}" if offered else ""
                raise NotFoundError(
                    f"there are no records for {text} with timing {timing}{hint}", "target"
                )
            setup = _only(setups, device, threads)
            in_a_model = select(FunctionRow).where(FunctionRow.workload_id == RecordRow.workload_id)
            records = session.execute(
                select(RecordRow.workload_id, RecordRow.trial_id)
                .add_columns(TrialRow.fingerprint, TrialRow.verified)
                .add_columns(RecordRow.latency_s, in_a_model.exists(), TrialRow.tolerance)
                .join(RecordRow.trial)
                .join(SetupRow, SetupRow.id == RecordRow.setup_id)
                .where(SetupRow.id == setup.id, RecordRow.timing == timing, IS_CURRENT)
                .order_by(RecordRow.workload_id)
            )
            choices = [Choice(*record) for record in records]
            compared = select(JobRow).where(
                JobRow.setup_id == setup.id, JobRow.comparison.is_not(None)
            )
            jobs = session.scalars(
                compared.options(selectinload(JobRow.functions)).order_by(JobRow.number)
            )
            return Selection(
                setup,
                [_with_traces(session, choice, setup.id, top) for choice in choices],
                checks=_checks_of(jobs),
            )

    def log(self, selection: Selection) -> Log:
        choices, setup = selection.choices, selection.setup
        trial_ids = [each for c in choices for each in (c.trial_id, c.plain, *c.runners_up) if each]
        with self._sessions() as session:
            workloads = _whole_rows(session, WorkloadRow, [c.workload_id for c in choices])
            trials = _whole_rows(session, TrialRow, trial_ids)
        entries = [_entry(choice, workloads[choice.workload_id], trials) for choice in choices]
        timings = {entry.best.timing for entry in entries}
        timing = timings.pop() if len(timings) == 1 else Timing.NONE
        return Log(
            setup.tvm_version,
            json.loads(setup.target),
            setup.device or None,
            setup.threads,
            timing,
            entries,
            selection.model,
            selection.checks,
            selection.varying_functions,
            selection.guessed,
            selection.strict,
        )


def _choices_of(job: JobRow) -> list[Choice]:
    holders: Sequence[JobRow | FunctionRow] = job.functions if job.is_model else (job,)
    choices = [
        Choice(
            t.workload_id,
            t.id,
            t.fingerprint,
            t.verified,
            each.best_latency_s,
            job.is_model,
            t.tolerance,
        )
        for each in holders
        if (t := each.best_trial)
    ]
    # A model with nothing to tune is still built by its log, and compared before its job ends.
    if not choices and not (job.is_model and job.setup and _needs_no_record(job)):
        reason = f": {job.error}" if job.error else ""
        raise ConflictError(f"the job has no result; its state is {job.state}{reason}")
    return choices


def _needs_no_record(job: JobRow) -> bool:
    settled = FunctionState.FAILED, FunctionState.GUESSED
    return all(row.state in settled or row.untuned_s for row in job.functions)


def _checks_of(jobs: Iterable[JobRow]) -> list[dict[str, Any]]:
    """The comparisons that agreed or failed, each with the hashes of its model's functions."""
    return [
        {
            "job": job.id,
            "fingerprint": job.comparison.get("fingerprint"),
            "failure": _failure(job),
            "functions": sorted({f.workload.structural_hash for f in job.functions if f.workload}),
        }
        for job in jobs
        if job.comparison and job.comparison["outcome"] != Outcome.UNCHECKED
    ]


def _failure(job: JobRow) -> str | None:
    found = job.comparison or {}
    return found["reason"] if found.get("outcome") == Outcome.FAILED else None


def _with_traces(
    session: Session, best: Choice, setup_id: int | None, top: int, until: datetime | None = None
) -> Choice:
    """Add the traces that go into TVM's database: one beside a replacement, and the runners-up."""
    task = TaskKey(best.workload_id, setup_id or 0)
    if best.tolerance and (plain := best_passed(session, task, Scope.TRACES, until)):
        best = best._replace(plain=plain.id)
    if top == 1 or not best.latency_s:
        return best
    query = (
        select(TrialRow.id)
        .filter_by(**task._asdict(), verified=True)
        .where(within(Scope.TRACES), TrialRow.latency_s.is_not(None))
        .where(TrialRow.id != (best.plain or best.trial_id))
        .where(*([TrialRow.created_at <= until] if until else []))
        .order_by(TrialRow.comparable_s, TrialRow.id)
    )
    return best._replace(runners_up=tuple(session.scalars(query.limit(top - 1))))


def _model_of(job: JobRow, workload_ids: list[int]) -> dict[str, Any] | None:
    if not job.is_model:
        return None
    lines = {workload_id: line for line, workload_id in enumerate(workload_ids)}
    functions = [
        {
            "name": f.name,
            "calls": f.calls,
            "workload": lines.get(f.workload_id or 0),
            "error": f.error,
        }
        for f in job.functions
    ]
    described = {key: job.workload_request[key] for key in ("name", "dims", "prepack")}
    if precision := job.workload_request.get("precision"):
        reverted = ((job.comparison or {}).get("precision") or {}).get("reverted", [])
        described |= {"precision": with_reverted(precision, reverted), "reverted": reverted}
    return described | {
        "target": target_name(parse_target(job.target)),
        "functions": functions,
        "not_tunable": job.workload_request.get("not_tunable", {}),
        "without": job.workload_request.get("without", []),
        "may_guess": job.workload_request.get("may_guess", False),
        "keeps_first_guess": (job.comparison or {}).get("keeps_first_guess", False),
        "comparison": job.comparison,
    }


def _whole_rows(session: Session, table: Any, ids: list[int]) -> dict[int, Any]:
    """In batches, since SQL limits a statement's parameters."""
    batches = (ids[start : start + 1000] for start in range(0, len(ids), 1000))
    query = select(table).options(undefer("*"))
    return {r.id: r for batch in batches for r in session.scalars(query.where(table.id.in_(batch)))}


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


def _entry(choice: Choice, workload: WorkloadRow, trials: dict[int, TrialRow]) -> LogEntry:
    def logged(trial_id: int, cost: float | None = None) -> LoggedRecord:
        trial = trials[trial_id]
        seconds, packets = (timing := Timing(trial.timing)).seconds_and_packets(
            cost or trial.latency_s
        )
        return LoggedRecord(trial.record, trial.rule, seconds, packets, timing, trial.verified)

    return LogEntry(
        title=workload.title,
        operator=workload.operator,
        function=Function(
            workload.structural_hash,
            workload.module,
            workload.script,
            arguments_of(workload),
            workload.flops,
        ),
        best=logged(choice.trial_id, choice.latency_s),
        plain=logged(choice.plain) if choice.plain else None,
        runners_up=list(map(logged, choice.runners_up)),
        in_a_model=choice.in_a_model,
    )
