"""The functions of a model."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

TABLE = "model_functions"


def upgrade() -> None:
    op.create_table(
        TABLE,
        sa.Column("job_id", sa.Text(), sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("calls", sa.Integer(), nullable=False),
        sa.Column("module", sa.LargeBinary()),
        sa.Column("workload_id", sa.Integer(), sa.ForeignKey("workloads.id"), index=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("untuned_s", sa.Double()),
        sa.Column("best_trial_id", sa.Integer(), sa.ForeignKey("trials.id"), index=True),
        sa.Column("best_latency_s", sa.Double()),
        sa.Column("trials_done", sa.Integer(), nullable=False),
        sa.Column("seconds_used", sa.Double(), nullable=False),
    )
