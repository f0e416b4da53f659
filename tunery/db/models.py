"""The tables. A change here needs a migration: stores from earlier releases must keep opening."""

import zlib
from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    LargeBinary,
    MetaData,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from tunery.core.records import IDLE_TRACE, Record, Replacement

_UNTIMED = text("latency_s IS NULL")


def now() -> datetime:
    return datetime.now(UTC)


class UtcTime(TypeDecorator[datetime]):
    """SQLite forgets the zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value if value.tzinfo else value.replace(tzinfo=UTC))


class PlainText(TypeDecorator[str]):
    """PostgreSQL refuses a NUL, and both databases half a surrogate pair."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\\0").encode(errors="backslashreplace").decode()


class PackedText(TypeDecorator[str]):
    """TVM's JSON shrinks to a twentieth."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else zlib.compress(value.encode())

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else zlib.decompress(value).decode()


class Base(DeclarativeBase):
    # Alembic can alter a constraint only by name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: PlainText,
        float: Double,
        datetime: UtcTime,
        dict[str, Any]: JSON(none_as_null=True),
        list[dict[str, Any]]: JSON,
    }


class WorkloadRow(Base):
    """A function, stored once for all that are structurally equal to it."""

    __tablename__ = "workloads"
    __table_args__ = (UniqueConstraint("structural_hash", "tvm_version"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    structural_hash: Mapped[str]
    tvm_version: Mapped[str]
    title: Mapped[str]
    operator: Mapped[dict[str, Any] | None]
    module: Mapped[str] = mapped_column(PackedText, deferred=True)
    # TVM's JSON changes between releases and its script rarely does, so a migration starts here.
    script: Mapped[str] = mapped_column(PackedText, deferred=True)
    arguments: Mapped[list[dict[str, Any]]]
    flops: Mapped[float]
    # None if an earlier release stored it. Then `flops` may count a polynomial's every step too.
    touched_bytes: Mapped[float | None]
    sums_integers: Mapped[bool | None]  # as in `Function`; None until it has been counted again


class SetupRow(Base):
    """Everything besides the workload that a time depends on."""

    __tablename__ = "setups"
    __table_args__ = (UniqueConstraint("target", "device", "threads", "tvm_version"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    target: Mapped[str]
    device: Mapped[str]  # empty where kernels were only built
    threads: Mapped[int]
    tvm_version: Mapped[str]
    roof: Mapped[dict[str, Any] | None]


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = (Index(None, "state", "number"),)

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    state: Mapped[str]
    title: Mapped[str]
    request_key: Mapped[str] = mapped_column(index=True)
    workload_request: Mapped[dict[str, Any]]
    module: Mapped[str | None] = mapped_column(PackedText, deferred=True)
    target: Mapped[str]
    trials: Mapped[int | None]
    seconds: Mapped[float | None]
    seed: Mapped[int] = mapped_column(BigInteger)
    priority: Mapped[int] = mapped_column(default=0, server_default="0")
    strict: Mapped[bool] = mapped_column(default=False, server_default=false())
    idempotency_key: Mapped[str | None] = mapped_column(index=True, unique=True)

    workload_id: Mapped[int | None] = mapped_column(ForeignKey("workloads.id"))
    setup_id: Mapped[int | None] = mapped_column(ForeignKey("setups.id"))
    rules: Mapped[list[dict[str, Any]]] = mapped_column(default=list)
    trials_done: Mapped[int] = mapped_column(default=0)
    trials_failed: Mapped[int] = mapped_column(default=0)
    seconds_used: Mapped[float] = mapped_column(default=0.0)
    time_split: Mapped[dict[str, Any] | None]  # seconds by phase; the rest went into preparing
    # No foreign key: trials refer to jobs, and SQLite cannot close such a cycle afterwards.
    best_trial_id: Mapped[int | None] = mapped_column(index=True)
    best_latency_s: Mapped[float | None]
    speed_vs_numpy: Mapped[float | None]
    comparison: Mapped[dict[str, Any] | None]  # of a model with its source
    compiled: Mapped[dict[str, Any] | None]  # the report of the latest compilation that used it
    outlook: Mapped[str | None]
    error: Mapped[str | None]
    waiting_for: Mapped[str | None]
    parked: Mapped[bool] = mapped_column(default=False)

    lease_token: Mapped[str | None]
    lease_expires_at: Mapped[datetime | None]
    turn: Mapped[int] = mapped_column(default=0, server_default="0")  # leases taken so far
    called_until: Mapped[datetime | None]  # a message for its next turn is thought to be under way
    workers_lost: Mapped[int] = mapped_column(default=0, server_default="0")  # since its last slice
    last_turn_at: Mapped[datetime | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    finished_at: Mapped[datetime | None]

    workload: Mapped[WorkloadRow | None] = relationship(lazy="joined")
    setup: Mapped[SetupRow | None] = relationship(lazy="joined")
    best_trial: Mapped["TrialRow | None"] = relationship(
        primaryjoin="foreign(JobRow.best_trial_id) == TrialRow.id", viewonly=True, lazy="joined"
    )
    functions: Mapped[list["FunctionRow"]] = relationship(order_by="FunctionRow.position")

    @property
    def is_model(self) -> bool:
        return bool(self.workload_request["op"] == "model")


class FunctionRow(Base):
    """One of a model's functions. A model's job has these in place of a workload and a best."""

    __tablename__ = "model_functions"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    calls: Mapped[int]
    # As submitted, until it has been loaded and stored as a workload.
    module: Mapped[str | None] = mapped_column(PackedText, deferred=True)
    workload_id: Mapped[int | None] = mapped_column(ForeignKey("workloads.id"), index=True)
    state: Mapped[str]
    error: Mapped[str | None]
    untuned_s: Mapped[float | None]
    rules: Mapped[list[dict[str, Any]] | None] = mapped_column(deferred=True)
    best_trial_id: Mapped[int | None] = mapped_column(ForeignKey("trials.id"), index=True)
    best_latency_s: Mapped[float | None]
    trials_done: Mapped[int] = mapped_column(default=0)
    seconds_used: Mapped[float] = mapped_column(default=0.0)

    workload: Mapped[WorkloadRow | None] = relationship(lazy="joined")
    best_trial: Mapped["TrialRow | None"] = relationship(lazy="joined", viewonly=True)


class UploadRow(Base):
    """A part of an uploaded model or of its inputs. It is kept until the model's job has ended."""

    __tablename__ = "uploads"

    id: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    role: Mapped[str]  # "model" or "inputs"
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"), index=True)
    created_at: Mapped[datetime] = mapped_column(default=now)
    content: Mapped[bytes] = mapped_column(deferred=True)


class TrialRow(Base):
    __tablename__ = "trials"
    __table_args__ = (
        UniqueConstraint("job_id", "number"),
        Index(None, "workload_id", "setup_id"),
        # A job's failures are polled, and its rows are wide.
        Index(
            "ix_trials_untimed",
            "job_id",
            "number",
            sqlite_where=_UNTIMED,
            postgresql_where=_UNTIMED,
        ),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    number: Mapped[int | None]  # None for a predicted or imported schedule, which was not tried
    workload_id: Mapped[int] = mapped_column(ForeignKey("workloads.id"))
    setup_id: Mapped[int] = mapped_column(ForeignKey("setups.id"))
    rule: Mapped[str]
    knobs: Mapped[dict[str, Any]]
    fingerprint: Mapped[str | None]
    trace: Mapped[str | None] = mapped_column(PackedText, deferred=True)
    replacement: Mapped[str | None] = mapped_column(PackedText, deferred=True)
    tolerance: Mapped[float | None]  # the replacement's, so None for a trace
    features: Mapped[bytes | None] = mapped_column(deferred=True)  # little-endian float32
    feature_version: Mapped[int]
    score: Mapped[float | None]
    status: Mapped[str]
    cause: Mapped[str | None]
    # It failed, but the machine may have been at fault, so the search does not remember it.
    inconclusive: Mapped[bool] = mapped_column(default=False, server_default=false())
    timing: Mapped[str]
    verified: Mapped[bool]
    # No device has run it: if it is verified, an emulator did that.
    on_emulator: Mapped[bool] = mapped_column(default=False, server_default=false())
    # It has passed all the cases that could be run, and so may be handed out as a best kernel.
    passed: Mapped[bool] = mapped_column(default=False, server_default=false())
    latency_s: Mapped[float | None]
    # The latency with the machine's drift taken out. It ranks trials, and is no measurement.
    comparable_s: Mapped[float | None]
    seconds_used: Mapped[float]
    created_at: Mapped[datetime] = mapped_column(default=now)

    @property
    def record(self) -> Record:
        return record_of(self.trace, self.replacement if self.tolerance else None)


def record_of(trace: str | None, replacement: str | None) -> Record:
    return Record(trace or IDLE_TRACE, Replacement.from_json(replacement) if replacement else None)


class RecordRow(Base):
    """The best trial of a workload. Its latency is from timing it again beside its rivals."""

    __tablename__ = "records"

    setup_id: Mapped[int] = mapped_column(ForeignKey("setups.id"), primary_key=True)
    timing: Mapped[str] = mapped_column(primary_key=True)
    workload_id: Mapped[int] = mapped_column(
        ForeignKey("workloads.id"), primary_key=True, index=True
    )
    trial_id: Mapped[int] = mapped_column(ForeignKey("trials.id"), index=True)
    latency_s: Mapped[float | None]

    workload: Mapped[WorkloadRow] = relationship()
    trial: Mapped[TrialRow] = relationship()


class DeviceRow(Base):
    __tablename__ = "devices"

    name: Mapped[str] = mapped_column(primary_key=True)
    instance: Mapped[str]
    kind: Mapped[str]
    model: Mapped[str]
    threads: Mapped[int]
    address: Mapped[str | None]
    reachable: Mapped[bool]
    failures: Mapped[int]  # slices in a row
    set_aside_until: Mapped[datetime | None]
    reason: Mapped[str | None]
    last_heard_at: Mapped[datetime]


class WorkerRow(Base):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str | None]
    load: Mapped[float]
    device_loads: Mapped[dict[str, Any]]  # by device, its own part of each one's load
    emulates_hexagon: Mapped[bool]
    last_heard_at: Mapped[datetime]


class TrainingRow(Base):
    __tablename__ = "trainings"

    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str] = mapped_column(index=True)
    examples: Mapped[int]
    pairs: Mapped[int]
    pairs_right: Mapped[int]
    trained_at: Mapped[datetime] = mapped_column(default=now)


class CostModelRow(Base):
    __tablename__ = "cost_models"

    kind: Mapped[str] = mapped_column(primary_key=True)
    feature_version: Mapped[int] = mapped_column(primary_key=True)
    model: Mapped[bytes]  # XGBoost's UBJSON
    examples: Mapped[int]
    importance: Mapped[dict[str, Any] | None]  # so that the API needs no XGBoost to show it
    trained_at: Mapped[datetime] = mapped_column(default=now)
