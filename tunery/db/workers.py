"""The workers that are running, what each is doing, and what waits for them."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel
from sqlalchemy import case, delete, func, or_, select
from sqlalchemy.orm import Session, sessionmaker

from tunery.db.devices import FORGOTTEN_AFTER, OFFLINE_AFTER
from tunery.db.jobs import UNFINISHED
from tunery.db.models import JobRow, WorkerRow, now
from tunery.db.waiting import IS_HELD, SILENT_AFTER, WAITING_FOR


class Beat(NamedTuple):
    name: str
    job_id: str | None
    load: float
    device_loads: dict[str, float]
    emulates_hexagon: bool


class WorkerReport(BaseModel):
    name: str
    state: Literal["idle", "busy", "waiting", "silent", "offline"]
    job_id: str | None  # its last word, which counts only while it is busy or waiting
    job_title: str | None
    waiting_for: str | None
    load: float
    device_loads: dict[str, float]
    emulates_hexagon: bool
    last_heard_at: datetime


class Waiting(BaseModel):
    waiting_for: str | None  # None for a turn with a worker
    jobs: int
    oldest_id: str
    oldest_title: str
    since: datetime


class Workers:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def beat(self, beat: Beat) -> None:
        with self._sessions.begin() as session:
            session.merge(WorkerRow(**beat._asdict(), last_heard_at=now()))

    def forget(self, name: str) -> None:
        """This one, and those that died long ago without a word."""
        long_gone = WorkerRow.last_heard_at < now() - FORGOTTEN_AFTER
        with self._sessions.begin() as session:
            session.execute(delete(WorkerRow).where(or_(WorkerRow.name == name, long_gone)))

    def all(self) -> list[WorkerReport]:
        state = case(
            (WorkerRow.last_heard_at < now() - OFFLINE_AFTER, "offline"),
            (WorkerRow.last_heard_at < now() - SILENT_AFTER, "silent"),
            (UNFINISHED & JobRow.waiting_for.is_not(None), "waiting"),
            (UNFINISHED, "busy"),
            else_="idle",
        )
        query = (
            select(WorkerRow.__table__, state.label("state"), JobRow.title.label("job_title"))
            .add_columns(JobRow.waiting_for)
            .outerjoin(JobRow, JobRow.id == WorkerRow.job_id)
            .where(WorkerRow.last_heard_at > now() - FORGOTTEN_AFTER)
            .order_by(WorkerRow.name)
        )
        with self._sessions() as session:
            return [WorkerReport(**row) for row in session.execute(query).mappings()]

    def waiting(self) -> list[Waiting]:
        """The unfinished jobs that are not being worked on, by what they wait for."""
        held_up = JobRow.waiting_for.is_not(None) | JobRow.lease_token.is_(None) | ~IS_HELD
        jobs = select(JobRow.number, WAITING_FOR).where(UNFINISHED, held_up).subquery()
        groups = (
            select(func.count().label("jobs"), func.min(jobs.c.number).label("oldest"))
            .add_columns(jobs.c.waiting_for)
            .group_by(jobs.c.waiting_for)
            .subquery()
        )
        query = (
            select(groups.c.waiting_for, groups.c.jobs, JobRow.created_at.label("since"))
            .add_columns(JobRow.id.label("oldest_id"), JobRow.title.label("oldest_title"))
            .join(groups, groups.c.oldest == JobRow.number)
            .order_by(JobRow.number)
        )
        with self._sessions() as session:
            return [Waiting(**row) for row in session.execute(query).mappings()]
