"""Storing what was found of a built model where the model's weights are."""

from sqlalchemy import select
from sqlalchemy.orm import Session, sessionmaker

from tunery.core.comparison import Comparison, Outcome
from tunery.core.compiled import CompileReport
from tunery.core.jobs import JobState, check_comparable, check_is_model
from tunery.db.jobs import job_row
from tunery.db.models import JobRow


class Comparisons:
    def __init__(self, sessions: sessionmaker[Session]) -> None:
        self._sessions = sessions

    def add(self, job_id: str, comparison: Comparison) -> None:
        """A failed one fails the job for good. One that was not made replaces none that was."""
        with self._sessions.begin() as session:
            session.execute(select(JobRow.id).filter_by(id=job_id).with_for_update())
            job = job_row(session, job_id)
            check_comparable(job.is_model, JobState(job.state), job.error)
            agreed = job.comparison and job.comparison["outcome"] == Outcome.AGREES
            if comparison.outcome != Outcome.UNCHECKED or not agreed:
                job.comparison = comparison.model_dump(mode="json")
            if comparison.outcome == Outcome.FAILED:
                job.state, job.error = JobState.FAILED, comparison.reason

    def add_compiled(self, job_id: str, report: CompileReport) -> None:
        with self._sessions.begin() as session:
            job = job_row(session, job_id)
            check_is_model(job.is_model)
            job.compiled = report.model_dump(mode="json")
