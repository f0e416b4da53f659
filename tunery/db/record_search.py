"""Best records as the dashboard searches them, each with its place under its device's roof."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Row, func, select
from sqlalchemy.orm import Session, sessionmaker

from tunery.backends.registry import backend_named
from tunery.core.results import Timing
from tunery.core.roofs import Place
from tunery.db.lookups import IS_CURRENT, RECORDS, Record, record_of
from tunery.db.models import FunctionRow, JobRow, RecordRow, SetupRow, TrialRow, WorkloadRow
from tunery.db.places import Kernel, place_of
from tunery.db.search_terms import Facts, has_dtype, tests_for
from tunery.db.trials import arguments_of
from tunery.workloads.tensors import TensorSpec
from tunery.workloads.tir_json import TVM_VERSION

READ_AT_ONCE = 500


@dataclass(frozen=True)
class Wanted:
    text: str = ""  # words and shapes, all of which must match
    dtype: str | None = None
    setup: int | None = None
    timing: Timing | None = None


class Use(BaseModel):
    """The latest job of a model that has a record's function."""

    job_id: str
    job_title: str
    function: str


class Found(Record):
    job_title: str
    uses: list[Use]
    arguments: list[TensorSpec]
    target: dict[str, Any]
    place: Place | None  # None unless it was measured, and its work has been counted


class RecordSet(BaseModel):
    """The records that make one log."""

    setup: int
    timing: Timing
    kind: str
    device: str
    threads: int
    target: str
    requested_as: str | None
    records: int


class RecordSearch:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def find(self, wanted: Wanted, limit: int, before: int | None) -> list[Found]:
        """The newest first."""
        tests = tests_for(wanted.text) + ([has_dtype(wanted.dtype)] if wanted.dtype else [])
        with self._sessions() as session:
            candidates = _candidates(session, wanted, before, READ_AT_ONCE if tests else limit)
            facts = ((each, _facts_of(*each)) for each in candidates)
            matches = (each for each, own in facts if all(test(own) for test in tests))
            return [_found(*each) for each in itertools.islice(matches, limit)]

    def record_sets(self) -> list[RecordSet]:
        """The fullest first."""
        requested = select(JobRow.target).where(JobRow.setup_id == SetupRow.id)
        columns = SetupRow.kind, SetupRow.device, SetupRow.threads, SetupRow.target
        query = (
            select(SetupRow.id.label("setup"), RecordRow.timing, *columns)
            .add_columns(
                requested.order_by(JobRow.number).limit(1).scalar_subquery().label("requested_as")
            )
            .add_columns(func.count().label("records"))
            .join(RecordRow, RecordRow.setup_id == SetupRow.id)
            .where(SetupRow.tvm_version == TVM_VERSION, IS_CURRENT)
            .group_by(SetupRow.id, RecordRow.timing)
            .order_by(func.count().desc(), SetupRow.id)
        )
        with self._sessions() as session:
            return [RecordSet(**row) for row in session.execute(query).mappings()]


def _candidates(
    session: Session, wanted: Wanted, before: int | None, count: int
) -> Iterator[tuple[Row[Any], list[Use]]]:
    """They are read `count` at a time, so that a search stops when its page is full."""
    query = (
        RECORDS.add_columns(WorkloadRow, SetupRow, TrialRow.knobs, JobRow.title.label("job_title"))
        .join(JobRow, JobRow.id == TrialRow.job_id)
        .where(*([SetupRow.id == wanted.setup] if wanted.setup else []))
        .where(*([RecordRow.timing == wanted.timing] if wanted.timing else []))
        .order_by(RecordRow.trial_id.desc())
        .limit(count)
    )
    while rows := session.execute(
        query.where(RecordRow.trial_id < before) if before else query
    ).all():
        uses = _uses_of(session, [row.WorkloadRow.id for row in rows])
        for row in rows:
            yield row, list(uses[row.WorkloadRow.id, row.SetupRow.id].values())
        before = rows[-1].trial_id


def _uses_of(session: Session, workload_ids: Sequence[int]) -> dict[Any, dict[str, Use]]:
    """By workload and setup, and then by the model's title. The newest comes first."""
    query = (
        select(FunctionRow.workload_id, JobRow.setup_id, JobRow.id, JobRow.title, FunctionRow.name)
        .join(JobRow)
        .where(FunctionRow.workload_id.in_(workload_ids))
        .order_by(JobRow.number.desc(), FunctionRow.position)
    )
    uses: dict[Any, dict[str, Use]] = defaultdict(dict)
    for workload_id, setup_id, job_id, title, name in session.execute(query):
        use = Use(job_id=job_id, job_title=title, function=name)
        uses[workload_id, setup_id].setdefault(title, use)
    return uses


def _facts_of(row: Row[Any], uses: Sequence[Use]) -> Facts:
    workload, setup = row.WorkloadRow, row.SetupRow
    device = setup.device, backend_named(setup.kind).name_of(json.loads(setup.target))
    names = [workload.title, row.job_title, row.rule, *device, *(each.function for each in uses)]
    models = [each.job_title for each in uses]
    return Facts(names, models, workload.operator or {}, arguments_of(workload), workload.flops)


def _found(row: Row[Any], uses: list[Use]) -> Found:
    workload, setup, record = row.WorkloadRow, row.SetupRow, record_of(row._asdict())
    kernel = Kernel(row.rule, row.knobs, row.tolerance)
    return Found(
        **record.model_dump(),
        job_title=row.job_title,
        uses=uses,
        arguments=list(arguments_of(workload)),
        target=json.loads(setup.target),
        place=place_of(workload, setup, kernel, record.latency_s) if record.latency_s else None,
    )
