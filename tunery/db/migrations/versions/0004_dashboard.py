"""Workers, where a job's time went, and how the cost model has done."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "workers",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("job_id", sa.Text()),
        sa.Column("load", sa.Double(), nullable=False),
        sa.Column("device_loads", sa.JSON(), nullable=False),
        sa.Column("emulates_hexagon", sa.Boolean(), nullable=False),
        sa.Column("last_heard_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "trainings",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("examples", sa.Integer(), nullable=False),
        sa.Column("pairs", sa.Integer(), nullable=False),
        sa.Column("pairs_right", sa.Integer(), nullable=False),
        sa.Column("trained_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_index("ix_trainings_kind", "trainings", ["kind"])
    untimed = sa.text("latency_s IS NULL")
    op.create_index(
        "ix_trials_untimed",
        "trials",
        ["job_id", "number"],
        sqlite_where=untimed,
        postgresql_where=untimed,
    )
    op.add_column("cost_models", sa.Column("importance", sa.JSON()))
    op.add_column("jobs", sa.Column("time_split", sa.JSON()))
    op.add_column("model_functions", sa.Column("rules", sa.JSON()))
