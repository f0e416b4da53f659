"""Jobs get the report of `tunery compile`, and workloads say whether they sum integers."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("compiled", sa.JSON(), nullable=True))
    op.add_column("workloads", sa.Column("sums_integers", sa.Boolean(), nullable=True))
    # A transpose was counted as one operation for each element.
    op.execute("UPDATE workloads SET flops = 0 WHERE title LIKE 'transpose %'")
