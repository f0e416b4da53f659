"""Best records, one by one."""

from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import bindparam, exists, select
from sqlalchemy.orm import aliased

from tunery.core.results import Timing, VerifiedOn
from tunery.core.roofs import gflops_of
from tunery.db.engine import Reader
from tunery.db.models import RecordRow, SetupRow, TrialRow, WorkloadRow


class Record(BaseModel):
    trial_id: int
    job_id: str = Field(description="The job that found it.")
    title: str
    structural_hash: str = Field(description="Its function's, as in a log.")
    kind: str
    device: str | None
    threads: int
    timing: Timing
    latency_s: float | None
    gflops: float | None
    packets: int | None
    verified: bool
    verified_on: VerifiedOn | None
    rewrite: bool = Field(description="It is a function that replaces the workload's.")
    rule: str


_TIMED, _ITS_SETUP = aliased(RecordRow), aliased(SetupRow)
# An untimed record stays in the store, but is no longer the best once a timed one has its place.
# A query that uses this must join the record's setup.
IS_CURRENT = (RecordRow.timing != Timing.NONE) | ~exists().where(
    _TIMED.workload_id == RecordRow.workload_id,
    _TIMED.timing != Timing.NONE,
    _ITS_SETUP.id == _TIMED.setup_id,
    (_ITS_SETUP.id == SetupRow.id)
    | ((SetupRow.device == "") & (_ITS_SETUP.target == SetupRow.target)),
)
RECORDS = (
    select(RecordRow.trial_id, RecordRow.timing, RecordRow.latency_s)
    .add_columns(WorkloadRow.title, WorkloadRow.structural_hash, WorkloadRow.flops)
    .add_columns(SetupRow.kind, SetupRow.device, SetupRow.threads)
    .add_columns(TrialRow.job_id, TrialRow.verified, TrialRow.on_emulator, TrialRow.rule)
    .add_columns(TrialRow.tolerance)
    .join(RecordRow.workload)
    .join(RecordRow.trial)
    .join(SetupRow, SetupRow.id == RecordRow.setup_id)
    .where(IS_CURRENT)
)
_PAGE = (
    RECORDS.where(RecordRow.trial_id > bindparam("after"))
    .order_by(RecordRow.trial_id)
    .limit(bindparam("count"))
)
_OF_FUNCTION = _PAGE.where(WorkloadRow.structural_hash == bindparam("hash"))


def best_records(
    reader: Reader, structural_hash: str | None, limit: int, after: int
) -> list[Record]:
    query = _PAGE if structural_hash is None else _OF_FUNCTION
    values = {"hash": structural_hash, "count": limit, "after": after}
    rows = reader.read(lambda connection: connection.execute(query, values).mappings().all())
    return [record_of(dict(row)) for row in rows]


def record_of(row: dict[str, Any]) -> Record:
    latency_s, packets = Timing(row["timing"]).seconds_and_packets(row["latency_s"])
    shown = row | {"latency_s": latency_s, "device": row["device"] or None}
    return Record(
        **shown,
        packets=packets,
        gflops=gflops_of(row["flops"], latency_s),
        verified_on=VerifiedOn.of(row["verified"], row["on_emulator"]),
        rewrite=bool(row["tolerance"]),
    )
