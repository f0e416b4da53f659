"""Devices, and what a job needs in a fleet."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "devices",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("instance", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("threads", sa.Integer(), nullable=False),
        sa.Column("address", sa.Text()),
        sa.Column("reachable", sa.Boolean(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("set_aside_until", sa.DateTime(timezone=True)),
        sa.Column("reason", sa.Text()),
        sa.Column("last_heard_at", sa.DateTime(timezone=True), nullable=False),
    )
    for name in ("priority", "turn", "workers_lost"):
        op.add_column("jobs", sa.Column(name, sa.Integer(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("called_until", sa.DateTime(timezone=True)))
    op.add_column("jobs", sa.Column("idempotency_key", sa.Text()))
    op.create_index("ix_jobs_idempotency_key", "jobs", ["idempotency_key"], unique=True)
    op.create_index("ix_jobs_best_trial_id", "jobs", ["best_trial_id"])
    op.create_index("ix_records_trial_id", "records", ["trial_id"])
    op.create_index("ix_records_workload_id", "records", ["workload_id"])
