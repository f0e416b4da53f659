"""Uploaded models and their inputs, kept only until the model has been compared with its build."""

import uuid
from datetime import timedelta
from enum import StrEnum
from typing import IO

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session, sessionmaker

from tunery.db.jobs import UNFINISHED
from tunery.db.models import JobRow, UploadRow, now

# Each part is a transaction of its own, so that a large file does not keep workers waiting.
PART_BYTES = 4 << 20
UNCLAIMED_LIFETIME = timedelta(hours=1)


class Role(StrEnum):
    MODEL = "model"
    INPUTS = "inputs"


class Uploads:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def add(self, file: IO[bytes], role: Role) -> str:
        """Store a file, and return its id."""
        upload_id, position = uuid.uuid4().hex, 0
        file.seek(0)
        while content := file.read(PART_BYTES):
            with self._sessions.begin() as session:
                session.add(UploadRow(id=upload_id, position=position, role=role, content=content))
            position += 1
        return upload_id

    def give_to(self, job_id: str, upload_ids: list[str]) -> None:
        """A job that already has its files, as when a request is repeated, keeps those."""
        with self._sessions.begin() as session:
            if session.scalar(select(UploadRow.id).filter_by(job_id=job_id).limit(1)) is None:
                given = update(UploadRow).where(UploadRow.id.in_(upload_ids))
                session.execute(given.values(job_id=job_id))

    def of_job(self, job_id: str, role: Role) -> list[str]:
        """In the order in which they were stored."""
        query = select(UploadRow.id).filter_by(job_id=job_id, role=role, position=0)
        with self._sessions() as session:
            return list(session.scalars(query.order_by(UploadRow.created_at)))

    def copy(self, upload_id: str, role: Role, file: IO[bytes]) -> bool:
        """Write an upload to a file. Returns whether there is one."""
        position, part = 0, select(UploadRow.content).filter_by(id=upload_id, role=role)
        with self._sessions() as session:
            while (content := session.scalar(part.filter_by(position=position))) is not None:
                file.write(content)
                position += 1
        file.flush()
        return position > 0

    def discard(self, upload_ids: list[str]) -> None:
        """Delete those of them that no job has."""
        self._delete(UploadRow.id.in_(upload_ids) & UploadRow.job_id.is_(None))

    def sweep(self) -> None:
        """Delete the files of finished jobs, and those that no job has claimed in time."""
        finished = select(JobRow.id).where(JobRow.id == UploadRow.job_id, ~UNFINISHED).exists()
        expired = UploadRow.created_at < now() - UNCLAIMED_LIFETIME
        self._delete(finished | (UploadRow.job_id.is_(None) & expired))

    def _delete(self, condition: ColumnElement[bool]) -> None:
        with self._sessions() as session:
            parts = session.execute(select(UploadRow.id, UploadRow.position).where(condition)).all()
        for upload_id, position in parts:
            with self._sessions.begin() as session:
                session.execute(delete(UploadRow).filter_by(id=upload_id, position=position))
