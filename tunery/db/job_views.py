"""A job as users see it. Clients poll this, so it reads plain rows, and only what it shows."""

import json
from typing import Any

from sqlalchemy import Connection, Row, Select, select
from sqlalchemy.orm import Session

from tunery.backends.targets import parse_target
from tunery.core.comparison import Outcome
from tunery.core.jobs import Best, Device, Job, JobState
from tunery.core.records import Scope
from tunery.core.results import Timing, VerifiedOn
from tunery.core.roofs import gflops_of
from tunery.db import functions
from tunery.db.best_trials import TaskKey, best_passed
from tunery.db.models import JobRow, SetupRow, TrialRow, WorkloadRow, record_of
from tunery.db.waiting import WAITING_FOR

_STORED = {*JobRow.__table__.columns.keys()} - {"waiting_for"}
_AS_STORED = [name for name in Job.model_fields if name in _STORED]

JOBS: Select[*tuple[Any, ...]] = (
    select(*(JobRow.__table__.columns[name] for name in _AS_STORED))
    .add_columns(JobRow.workload_request, JobRow.best_trial_id, JobRow.best_latency_s)
    .add_columns(SetupRow.target.label("built_for"), SetupRow.device, SetupRow.threads)
    .add_columns(SetupRow.kind, SetupRow.roof)
    .add_columns(TrialRow.rule, TrialRow.knobs, TrialRow.trace, WorkloadRow.flops)
    .add_columns(TrialRow.timing, TrialRow.verified, TrialRow.on_emulator, TrialRow.cause)
    .add_columns(TrialRow.replacement, TrialRow.tolerance, TrialRow.workload_id, TrialRow.setup_id)
    .add_columns(WAITING_FOR)
    .outerjoin(JobRow.workload)
    .outerjoin(JobRow.setup)
    .outerjoin(JobRow.best_trial)
)


def views(connection: Connection, query: Select[*tuple[Any, ...]], **values: object) -> list[Job]:
    """`query` is `JOBS`, narrowed."""
    return [_view(connection, row) for row in connection.execute(query, values).all()]


def _view(connection: Connection, row: Row[*tuple[Any, ...]]) -> Job:
    fields = dict(zip(_AS_STORED, row, strict=False))
    fields |= {"workload": row.workload_request, "target": parse_target(row.target)}
    if precision := row.workload_request.get("precision"):  # its calibration is large
        shown = {name: precision[name] for name in ("max_error", "seconds")}
        fields["workload"] = row.workload_request | {"precision": shown}
    fields["waiting_for"] = row.waiting_for
    best = _best(connection, row) if row.rule else None
    if row.workload_request["op"] == "model":
        with Session(connection) as session:
            rows = functions.rows_of(session, row.id)
            checks = row.comparison, row.compiled and row.compiled["comparison"]
            agrees = any(each and each["outcome"] == Outcome.AGREES for each in checks)
            best = functions.total(rows, row.workload_request["prepack"], agrees)
            setup = SetupRow(kind=row.kind, roof=row.roof)
            has_ended = JobState(row.state).finished
            fields["functions"] = functions.reports(rows, has_ended, setup, row.workload_request)
        if best and row.comparison and row.comparison["outcome"] == Outcome.FAILED:
            best.verified, best.verified_on = False, None
            best.unverified_because = row.comparison["reason"]
    device = None
    if row.built_for:
        device = Device(
            model=row.device or None, threads=row.threads, target=json.loads(row.built_for)
        )
    return Job(**fields, best=best, device=device)


def _best(connection: Connection, row: Row[*tuple[Any, ...]]) -> Best:
    latency_s, packets = Timing(row.timing).seconds_and_packets(row.best_latency_s)
    record, plain = record_of(row.trace, row.replacement), None
    if record.replacement:
        with Session(connection) as session:
            task = TaskKey(row.workload_id, row.setup_id)
            plain = best_passed(session, task, Scope.TRACES, row.finished_at)
    return Best(
        latency_s=latency_s,
        gflops=gflops_of(row.flops, latency_s),
        packets=packets,
        timing=row.timing,
        verified=row.verified,
        verified_on=VerifiedOn.of(row.verified, row.on_emulator),
        unverified_because=None if row.verified else row.cause,
        packs_ahead=record.packs_ahead,
        rewrite=bool(record.replacement),
        tolerance=record.tolerance,
        plain_rule=plain.rule if plain else None,
        plain_latency_s=Timing(plain.timing).seconds_and_packets(plain.latency_s)[0]
        if plain
        else None,
        rule=row.rule,
        knobs=row.knobs,
        trial_id=row.best_trial_id,
    )
