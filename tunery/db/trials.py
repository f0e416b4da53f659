"""What the search and the cost model remember from job to job."""

import contextlib
import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, sessionmaker

from tunery.core.jobs import JobState
from tunery.core.records import Record, Scope
from tunery.core.results import Timing, TrialStatus, Verdict
from tunery.core.roofs import Roof
from tunery.cost_model.ranker import FEATURE_VERSION, Example, with_roof
from tunery.db.best_trials import TIMED, TaskKey, record_row, reusable_record, within
from tunery.db.models import (
    Base,
    CostModelRow,
    JobRow,
    RecordRow,
    SetupRow,
    TrialRow,
    WorkloadRow,
    now,
)
from tunery.search.candidates import IMPORTED, Candidate, Observation, Proposal, Unschedulable
from tunery.workloads.function import Function
from tunery.workloads.tensors import TensorSpec, distance
from tunery.workloads.tir_json import TVM_VERSION

Row = TypeVar("Row", bound=Base)

FEATURE_DTYPE = "<f4"
PRECEDENTS_SEARCHED = 2000
FURTHEST_PRECEDENT = 2.0
PREDICTIONS_JUDGED = 100


@dataclass(frozen=True, eq=False)
class NewTrial:
    """A candidate that a slice has tried, before it is stored."""

    candidate: Candidate | Unschedulable
    status: TrialStatus
    cause: str | None = None
    latency_s: float | None = None
    comparable_s: float | None = None
    score: float | None = None
    verified: bool = False
    timing: Timing = Timing.MEASURED  # of its latency, if it has one
    inconclusive: bool = False
    passed: bool = False  # every case that could be run
    counted: bool = True  # against the budget, unlike one that was predicted or imported

    def with_verdict(self, verdict: Verdict) -> Self:
        """The trial after a build, a timing or a check. One that fails loses its times."""
        return replace(
            self,
            status=verdict.status,
            cause=verdict.cause,
            verified=verdict.ok,
            inconclusive=verdict.inconclusive,
            latency_s=(verdict.latency_s or self.latency_s) if verdict.ok else None,
            comparable_s=(verdict.comparable_s or self.comparable_s) if verdict.ok else None,
        )

    @property
    def is_replacement(self) -> bool:
        return isinstance(self.candidate, Candidate) and bool(self.candidate.record.replacement)

    def observation(self) -> Observation:
        fingerprint = getattr(self.candidate, "fingerprint", None)
        return Observation(self.candidate.proposal, fingerprint, self.comparable_s)

    def as_row(self) -> TrialRow:
        row = TrialRow(
            rule=self.candidate.proposal.rule,
            knobs=self.candidate.proposal.knobs,
            feature_version=FEATURE_VERSION,
            score=self.score,
            status=self.status,
            cause=self.cause,
            inconclusive=self.inconclusive,
            timing=self.timing if self.latency_s else Timing.NONE,
            verified=self.verified,
            passed=self.passed,
            latency_s=self.latency_s,
            comparable_s=self.comparable_s,
        )
        if isinstance(self.candidate, Candidate):
            row.fingerprint, row.trace = self.candidate.fingerprint, self.candidate.record.trace
            if replacement := self.candidate.record.replacement:
                row.replacement, row.tolerance = replacement.to_json(), replacement.tolerance
            row.features = self.candidate.features.astype(FEATURE_DTYPE).tobytes() or None
        return row


class StoredBest(NamedTuple):
    trial_id: int
    latency_s: float | None
    verified: bool = True


class Trials:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def intern_workload(
        self, function: Function, title: str, operator: dict[str, Any] | None
    ) -> tuple[int, Function]:
        """The stored twin of a function. Traces name its blocks, so it is the one to schedule."""
        with self._sessions() as session:
            row = _intern(
                session,
                WorkloadRow,
                {"structural_hash": function.structural_hash, "tvm_version": TVM_VERSION},
                title=title,
                operator=operator,
                module=function.module,
                script=function.script,
                arguments=[vars(argument) for argument in function.arguments],
                flops=function.flops,
                touched_bytes=function.touched_bytes,
                sums_integers=function.sums_integers,
            )
            if row.sums_integers is None and function.sums_integers is not None:
                row.touched_bytes = function.touched_bytes
                row.sums_integers = function.sums_integers
                row.flops = row.flops if row.operator else function.flops
                session.commit()
            return row.id, _function_of(row)

    def uncounted(self, setup_id: int) -> list[int]:
        """The workloads with a record on a setup whose work `intern_workload` has yet to count."""
        query = select(RecordRow.workload_id).filter_by(setup_id=setup_id).join(RecordRow.workload)
        with self._sessions() as session:
            return list(
                session.scalars(query.where(WorkloadRow.sums_integers.is_(None)).distinct())
            )

    def function(self, workload_id: int) -> Function:
        with self._sessions() as session:
            return _function_of(session.get_one(WorkloadRow, workload_id))

    def intern_setup(self, kind: str, target: str, device: str | None, threads: int) -> int:
        identity = {"target": target, "device": device or "", "threads": threads}
        with self._sessions() as session:
            return _intern(session, SetupRow, identity | {"tvm_version": TVM_VERSION}, kind=kind).id

    def device_with_record(self, workload_id: int, target: str) -> str | None:
        """The model of the device on which a workload's newest record for a target was measured."""
        query = (
            select(SetupRow.device)
            .join(RecordRow)
            .where(RecordRow.workload_id == workload_id, TIMED)
            .where(SetupRow.target == target)
        )
        with self._sessions() as session:
            return session.scalars(query.order_by(RecordRow.trial_id.desc())).first()

    def rules_passed_on(self, target: str) -> set[str]:
        """The rules of which a kernel for this target has passed every case on a real device."""
        query = (
            select(TrialRow.rule)
            .join(SetupRow)
            .where(SetupRow.target == target, TrialRow.timing == Timing.MEASURED)
            .where(TrialRow.verified, TrialRow.status == TrialStatus.OK)
        )
        with self._sessions() as session:
            return set(session.scalars(query.distinct()))

    def history(self, task: TaskKey, scope: Scope = Scope.ANY) -> dict[int, Observation]:
        """Every trial of a task, from any job, by id. Inconclusive failures are left out."""
        columns = TrialRow.rule, TrialRow.knobs, TrialRow.fingerprint, TrialRow.comparable_s
        query = (
            select(TrialRow.id, *columns)
            .where(*_tried_on(task), within(scope))
            .order_by(TrialRow.id)
        )
        with self._sessions() as session:
            return {
                trial_id: Observation(Proposal(rule, knobs), fingerprint, latency)
                for trial_id, rule, knobs, fingerprint, latency in session.execute(query)
            }

    def imported(self, workload_id: int, kind: str) -> dict[int, Observation]:
        """Imported trials not known to fail, by id; first those that claim to be fastest."""
        query = (
            select(TrialRow.id, TrialRow.fingerprint, TrialRow.comparable_s)
            .join(SetupRow)
            .where(TrialRow.workload_id == workload_id, SetupRow.kind == kind)
            .where(TrialRow.rule == IMPORTED, TrialRow.number.is_(None))
            .where((TrialRow.status == TrialStatus.OK) | TrialRow.inconclusive)
            .order_by(TrialRow.comparable_s.nulls_last(), TrialRow.id)
        )
        with self._sessions() as session:
            return {
                trial_id: Observation(Proposal(IMPORTED, {}), fingerprint, claimed_s)
                for trial_id, fingerprint, claimed_s in session.execute(query)
            }

    def to_retry(self, task: TaskKey, scope: Scope) -> dict[str | None, int]:
        """Trials that were wrong or crashed on a device that may have been broken, by fingerprint.

        Records that such a device withdrew are among them, so the most promising come first.
        """
        query = (
            select(TrialRow.fingerprint, TrialRow.id)
            .filter_by(**task._asdict(), inconclusive=True)
            .join(JobRow, JobRow.id == TrialRow.job_id)
            .where(TrialRow.number.is_not(None), within(scope))
            .where(TrialRow.status.in_([TrialStatus.WRONG, TrialStatus.CRASHED]))
            .order_by(JobRow.state == JobState.FAILED, TrialRow.score.desc().nulls_last())
        )
        with self._sessions() as session:
            rows = session.execute(query.order_by(TrialRow.id))
            return {fingerprint: trial_id for fingerprint, trial_id in rows if fingerprint}

    def candidate(self, trial_id: int) -> Candidate:
        with self._sessions() as session:
            row = session.get_one(TrialRow, trial_id)
            features = row.features if row.feature_version == FEATURE_VERSION else None
            return Candidate(
                Proposal(row.rule, row.knobs),
                str(row.fingerprint),
                row.record,
                np.frombuffer(features or b"", FEATURE_DTYPE),
            )

    def fingerprints(self, task: TaskKey) -> set[str | None]:
        """Of all that is stored for a task, tried or not."""
        query = select(TrialRow.fingerprint).filter_by(**task._asdict())
        with self._sessions() as session:
            return set(session.scalars(query))

    def record_of(self, trial_id: int) -> Record:
        with self._sessions() as session:
            return session.get_one(TrialRow, trial_id).record

    def best(
        self, task: TaskKey, timed: bool = True, scope: Scope = Scope.ANY
    ) -> StoredBest | None:
        """The trial that holds the task's record, or the best in a narrower scope."""
        with self._sessions() as session:
            row = record_row(session, task, timed, scope)
            return StoredBest(row.trial_id, row.latency_s, row.trial.verified) if row else None

    def has_reusable_record(self, task: TaskKey, scope: Scope) -> bool:
        with self._sessions() as session:
            return reusable_record(session, task, scope) is not None

    def precedents(
        self, task: TaskKey, count: int, furthest: float = FURTHEST_PRECEDENT
    ) -> list[Proposal]:
        """The records of the workloads whose tensors are most like this one's, nearest first."""
        query = (
            select(WorkloadRow.arguments, TrialRow.rule, TrialRow.knobs)
            .select_from(RecordRow)
            .join(RecordRow.workload)
            .join(RecordRow.trial)
            .where(RecordRow.setup_id == task.setup_id, TIMED)
            .where(RecordRow.workload_id != task.workload_id)
            .order_by(RecordRow.workload_id.desc())
            .limit(PRECEDENTS_SEARCHED)
        )
        with self._sessions() as session:
            own = arguments_of(session.get_one(WorkloadRow, task.workload_id))
            found = [
                (distance(own, list(map(TensorSpec.from_json, arguments))), Proposal(rule, knobs))
                for arguments, rule, knobs in session.execute(query)
            ]
        found.sort(key=lambda pair: pair[0])
        return [proposal for far, proposal in found[:count] if far <= furthest]

    def measured_tasks(self, kind: str, count: int | None = None) -> list[TaskKey]:
        """The tasks that have a record on devices of a kind, or `count` of them at random."""
        query = (
            select(RecordRow.workload_id, RecordRow.setup_id)
            .join(SetupRow)
            .where(SetupRow.kind == kind, TIMED)
            .order_by(func.random())
        )
        with self._sessions() as session:
            return sorted(TaskKey(*row) for row in session.execute(query.limit(count)))

    def examples(self, task: TaskKey, count: int | None = None) -> list[Example]:
        """A task's trials, in order. Of more than `count`, the fastest and the rest at random."""
        usable = select(TrialRow.id).where(
            *_tried_on(task),
            TrialRow.feature_version == FEATURE_VERSION,
            TrialRow.features.is_not(None),
        )
        with self._sessions() as session:
            ids = list(session.scalars(usable.order_by(TrialRow.comparable_s.nulls_last())))
            if count is not None and len(ids) > count:
                fastest = count // 4
                ids[fastest:] = random.sample(ids[fastest:], count - fastest)
            query = select(TrialRow.features, TrialRow.comparable_s).where(TrialRow.id.in_(ids))
            roof = self.roof(task.setup_id)
            return [
                Example(
                    task, with_roof(np.frombuffer(features or b"", FEATURE_DTYPE), roof), latency
                )
                for features, latency in session.execute(query.order_by(TrialRow.id))
            ]

    def roof(self, setup_id: int) -> Roof | None:
        with self._sessions() as session:
            stored = session.scalar(select(SetupRow.roof).filter_by(id=setup_id))
        return Roof.model_validate(stored) if stored else None

    def predictions(self, task: TaskKey, skipped: int) -> list[tuple[float, float]]:
        """The score and the latency of each trial that has both, after the first so many."""
        query = select(TrialRow.score, TrialRow.comparable_s).where(*_tried_on(task))
        with self._sessions() as session:
            rows = session.execute(
                query.order_by(TrialRow.id).offset(skipped).limit(PREDICTIONS_JUDGED)
            )
            return [(score, latency) for score, latency in rows if latency and score is not None]

    def cost_model(self, kind: str) -> bytes | None:
        with self._sessions() as session:
            row = session.get(CostModelRow, (kind, FEATURE_VERSION))
            return row.model if row else None

    def cost_model_examples(self, kind: str) -> int:
        query = select(CostModelRow.examples).filter_by(kind=kind, feature_version=FEATURE_VERSION)
        with self._sessions() as session:
            return session.scalar(query) or 0

    def save_cost_model(
        self, kind: str, model: bytes, examples: int, importance: dict[str, float] | None = None
    ) -> None:
        row = CostModelRow(
            kind=kind,
            feature_version=FEATURE_VERSION,
            model=model,
            examples=examples,
            importance=importance,
            trained_at=now(),
        )
        # Another worker may store the first one at the same moment, which does as well.
        with contextlib.suppress(IntegrityError), self._sessions.begin() as session:
            session.merge(row)


def arguments_of(workload: WorkloadRow) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec.from_json(argument) for argument in workload.arguments)


def _function_of(row: WorkloadRow) -> Function:
    return Function(row.structural_hash, row.module, row.script, arguments_of(row), row.flops)


def _tried_on(task: TaskKey) -> list[Any]:
    return [
        TrialRow.workload_id == task.workload_id,
        TrialRow.setup_id == task.setup_id,
        TrialRow.number.is_not(None),
        ~TrialRow.inconclusive,
    ]


def _intern(session: Session, table: type[Row], identity: dict[str, Any], **rest: Any) -> Row:
    query = select(table).filter_by(**identity)
    if session.scalars(query).first() is None:
        try:
            session.add(table(**identity, **rest))
            session.commit()
        except IntegrityError:
            session.rollback()  # another worker stored it first
    return session.scalars(query).one()
