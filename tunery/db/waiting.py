"""What holds an unfinished job up, in words that follow "waiting for"."""

from datetime import timedelta

from sqlalchemy import bindparam, case, exists, func, select
from sqlalchemy.orm import aliased

from tunery.core.jobs import JobState
from tunery.db.models import JobRow, UtcTime, WorkerRow, now

# Three heartbeats. After that nothing is known of what a worker does.
SILENT_AFTER = timedelta(seconds=6)

_NOW = bindparam("now", callable_=now, type_=UtcTime)
_IS_HEARD = WorkerRow.last_heard_at > bindparam(
    "heard_since", callable_=lambda: now() - SILENT_AFTER, type_=UtcTime
)
# A lease's token starts with its worker's name. The worker of `tunery tune` sends no heartbeats.
IS_HELD = (JobRow.lease_expires_at > _NOW) & ~exists().where(
    ~_IS_HEARD, JobRow.lease_token.startswith(WorkerRow.name + " ")
).correlate(JobRow)

_OTHER = aliased(JobRow)
# The highest priority among the other jobs under way. An index finds them, and they are few.
_RIVAL_PRIORITY = (
    select(func.max(_OTHER.priority))
    .where(_OTHER.state == JobState.RUNNING, _OTHER.number != JobRow.number)
    .scalar_subquery()
)

# What a worker last said of a job counts only while there is one to take it back.
WAITING_FOR = case(
    (JobRow.finished_at.is_not(None), None),
    (IS_HELD, JobRow.waiting_for),
    (~exists().where(_IS_HEARD).correlate(None), "a worker, and none is running"),
    (JobRow.lease_token.is_not(None), "another worker, since its own has stopped answering"),
    (JobRow.waiting_for.is_not(None), JobRow.waiting_for),
    (JobRow.priority < _RIVAL_PRIORITY, "jobs of a higher priority"),
    (_RIVAL_PRIORITY.is_not(None), "its turn"),
).label("waiting_for")
