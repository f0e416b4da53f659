"""A model's functions: where each stands, and what they add up to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from tunery.core.jobs import Best, FunctionReport, FunctionState
from tunery.core.records import Scope
from tunery.core.results import Timing, VerifiedOn
from tunery.core.roofs import gflops_of
from tunery.db.best_trials import TaskKey, reusable_record
from tunery.db.models import FunctionRow, JobRow, RecordRow, SetupRow
from tunery.db.places import Kernel, place_of
from tunery.workloads.model import names_by_size, unsampled

FIRST_GUESS = "first_guess"  # in place of a rule

StoredModel = Mapping[str, Any]  # a job's workload


@dataclass
class FunctionChange:
    """What a slice did to one function. None leaves a column as it is."""

    state: FunctionState | None = None
    error: str | None = None
    workload_id: int | None = None
    untuned_s: float | None = None
    rules: list[dict[str, Any]] | None = None

    def apply(self, row: FunctionRow) -> None:
        for column, value in vars(self).items():
            if value is not None:
                setattr(row, column, value)
        if self.workload_id or self.error:
            row.module = None
        if self.state == FunctionState.GUESSED:
            adopt(row, None)


class Functions:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def of(self, job_id: str) -> Sequence[FunctionRow]:
        with self._sessions() as session:
            return rows_of(session, job_id)

    def setup(self, setup_id: int) -> SetupRow:
        with self._sessions() as session:
            return session.get_one(SetupRow, setup_id)

    def module(self, job_id: str, position: int) -> str:
        with self._sessions() as session:
            return str(session.get_one(FunctionRow, (job_id, position)).module)


def rows_of(session: Session, job_id: str) -> Sequence[FunctionRow]:
    query = select(FunctionRow).filter_by(job_id=job_id).order_by(FunctionRow.position)
    return session.scalars(query).all()


def new_rows(functions: Sequence[dict[str, Any]]) -> list[FunctionRow]:
    return [
        FunctionRow(position=position, state=FunctionState.WAITING, **function)
        for position, function in enumerate(functions)
    ]


def copied_rows(rows: Sequence[FunctionRow]) -> list[FunctionRow]:
    """For a new job. One that could not even be loaded stays failed, as its TIR is gone."""
    copies = []
    for row in rows:
        error = None if row.workload_id else row.error
        kept = {name: getattr(row, name) for name in ("position", "name", "calls", "module")}
        state = FunctionState.FAILED if error else FunctionState.WAITING
        copies.append(FunctionRow(**kept, workload_id=row.workload_id, state=state, error=error))
    return copies


def adopt(holder: JobRow | FunctionRow, record: RecordRow | None) -> None:
    holder.best_trial_id = record.trial_id if record else None
    holder.best_latency_s = record.latency_s if record else None


def adopt_records(session: Session, job: JobRow) -> None:
    """Give each function what earlier jobs have found for it on the job's setup."""
    assert job.setup_id
    for row in job.functions:
        if row.workload_id is None or row.state == FunctionState.FAILED:
            continue
        record = reusable_record(
            session, TaskKey(row.workload_id, job.setup_id), Scope.of_job(job.strict)
        )
        adopt(row, record)
        searches_on = job.workload_request["retune"] and job.trials != 0
        row.state = FunctionState.REUSED if record and not searches_on else FunctionState.WAITING
        earlier = (
            select(FunctionRow.untuned_s)
            .join(JobRow)
            .where(FunctionRow.workload_id == row.workload_id, FunctionRow.untuned_s.is_not(None))
            .where(JobRow.setup_id == job.setup_id, JobRow.id != job.id)
        )
        if profiled := job.workload_request.get("profile", {}).get(row.name):
            row.untuned_s = profiled["latency_s"]
        else:
            row.untuned_s = session.scalar(earlier.limit(1)) if record else None


def latency_of(row: FunctionRow) -> float | None:
    """One call of its record or, with none, of its first guess. In seconds or packets."""
    if row.state == FunctionState.FAILED:
        return None
    return row.best_latency_s if row.best_trial_id else row.untuned_s


def cost_of(row: FunctionRow) -> float:
    """Over all its calls; 0 if it has not been timed."""
    return row.calls * (latency_of(row) or 0)


def _counted(rows: Sequence[FunctionRow]) -> list[FunctionRow]:
    """All but those that will never have a record or a time."""
    never = FunctionState.FAILED, FunctionState.GUESSED
    return [row for row in rows if row.state not in never or cost_of(row)]


def _timing_of(row: FunctionRow) -> Timing:
    if row.best_trial:
        return Timing(row.best_trial.timing)
    return Timing.MEASURED if cost_of(row) else Timing.NONE


def roof_share(row: FunctionRow, setup: SetupRow | None, model: StoredModel) -> float | None:
    """Its speed over the most that its device's roof allows it, if both are known."""
    profiled, trial = model.get("profile", {}).get(row.name, {}), row.best_trial
    seconds = latency_of(row) if trial or profiled else None
    if not (setup and row.workload and seconds) or _timing_of(row) != Timing.MEASURED:
        return None
    if trial:
        kernel = Kernel(trial.rule, trial.knobs, trial.tolerance)
    else:
        kernel = Kernel(profiled["rule"], profiled["knobs"])
    cold_bytes = model.get("cold_bytes", {}).get(row.name, 0)
    place = place_of(row.workload, setup, kernel, seconds, cold_bytes)
    return place.share if place else None


def reports(
    rows: Sequence[FunctionRow], job_has_ended: bool, setup: SetupRow | None, model: StoredModel
) -> list[FunctionReport]:
    """The largest share first. For a range, each share is of the time at one size."""
    sampled_at, by_name = model.get("sampled_at", {}), {row.name: row for row in rows}
    by_size = {
        label: _shares([by_name[name] for name in names])
        for label, names in names_by_size(by_name, sampled_at).items()
    }
    overall, found = {} if by_size else _shares(rows), []
    for row in sorted(rows, key=cost_of, reverse=True):
        shares = {at: own[row.name] for at, own in by_size.items() if row.name in own}
        share = overall.get(row.name) or next(iter(shares.values()), None)
        found.append(_report(row, job_has_ended, setup, model, share, shares))
    return sorted(found, key=lambda report: -(report.share or 0))


def _shares(rows: Sequence[FunctionRow]) -> dict[str, float | None]:
    costs = list(map(cost_of, _counted(rows)))
    whole = sum(costs) if all(costs) else None
    return {row.name: cost_of(row) / whole if whole and cost_of(row) else None for row in rows}


def _state_of(row: FunctionRow, job_has_ended: bool) -> FunctionState:
    trial, state = row.best_trial, FunctionState(row.state)
    # A job that is cancelled or fails leaves its functions' rows as they were.
    if job_has_ended and state in (FunctionState.WAITING, FunctionState.TUNING):
        state = FunctionState.TUNED if trial else FunctionState.WAITING
    if state == FunctionState.TUNED and trial and not row.trials_done:
        return FunctionState.PREDICTED if trial.timing == Timing.NONE else FunctionState.REUSED
    return state


def _report(
    row: FunctionRow,
    job_has_ended: bool,
    setup: SetupRow | None,
    model: StoredModel,
    share: float | None,
    shares: dict[str, float | None],
) -> FunctionReport:
    trial = row.best_trial
    timing = _timing_of(row)
    latency_s, packets = timing.seconds_and_packets(latency_of(row))
    untuned_s, untuned_packets = timing.seconds_and_packets(row.untuned_s if cost_of(row) else None)
    return FunctionReport(
        name=row.name,
        function=unsampled(row.name, model.get("sampled_at", {})),
        calls=row.calls,
        state=_state_of(row, job_has_ended),
        error=row.error,
        share=share,
        shares=shares,
        untuned_s=untuned_s,
        latency_s=latency_s,
        untuned_packets=untuned_packets,
        packets=packets,
        gflops=gflops_of(row.workload.flops if row.workload else 0, latency_s),
        roof_share=roof_share(row, setup, model),
        timing=timing,
        verified=bool(trial and trial.verified),
        verified_on=VerifiedOn.of(trial.verified, trial.on_emulator) if trial else None,
        rewrite=bool(trial and trial.tolerance),
        rule=trial.rule if trial else None,
        trials_done=row.trials_done,
        seconds_used=row.seconds_used,
    )


def total(rows: Sequence[FunctionRow], prepack: bool, agrees: bool) -> Best | None:
    """The sum over the functions, once each has a record or a time, or is left to its first guess.

    A first guess is verified only with the whole model, and `agrees` says whether that has been.
    """
    counted = _counted(rows)
    trials = [row.best_trial for row in counted if row.best_trial]
    is_guessed = any(row.state == FunctionState.GUESSED for row in rows)
    if not all(row.best_trial or cost_of(row) for row in counted) or not (counted or is_guessed):
        return None
    heaviest = max(counted, key=cost_of, default=None)
    timed, kernel = all(map(cost_of, counted)), heaviest and heaviest.best_trial
    timing = _timing_of(heaviest) if heaviest and timed else Timing.NONE
    latency_s, packets = timing.seconds_and_packets(sum(map(cost_of, counted)) * timed or None)
    flops = sum(row.calls * row.workload.flops for row in counted if row.workload)
    verified = all(trial.verified for trial in trials) and (bool(trials) or agrees)
    causes = (trial.cause for trial in trials if not trial.verified)
    return Best(
        latency_s=latency_s,
        gflops=gflops_of(flops, latency_s),
        packets=packets,
        timing=timing,
        verified=verified,
        verified_on=VerifiedOn.of(verified, any(trial.on_emulator for trial in trials)),
        unverified_because=None if verified else next(causes, "the model has not been checked"),
        packs_ahead=prepack,
        rewrite=any(trial.tolerance for trial in trials),
        tolerance=max((trial.tolerance or 1 for trial in trials), default=1),
        rule=kernel.rule if kernel else FIRST_GUESS,
        knobs=kernel.knobs if kernel else {},
        trial_id=kernel.id if kernel else None,
    )
