"""A model's functions as its job weighs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tunery.core.jobs import FunctionState
from tunery.db.functions import cost_of
from tunery.db.models import FunctionRow
from tunery.workloads.model import names_by_size

# To estimate a function that has not been timed: a byte of memory, and a call, in operations.
BYTE_OPERATIONS, CALL_OPERATIONS = 8, 100_000


@dataclass(frozen=True)
class Distinct:
    """The functions of a model that are one workload. The first stands for them all."""

    id: int
    rows: list[FunctionRow]
    weight: float = 1  # it scales the calls, so that each size of a range counts the same

    @property
    def row(self) -> FunctionRow:
        return self.rows[0]

    @property
    def calls(self) -> float:
        return self.weight * sum(row.calls for row in self.rows)

    @property
    def cost(self) -> float:
        return self.weight * sum(map(cost_of, self.rows))

    @property
    def flops(self) -> float:
        assert self.row.workload is not None
        return self.row.workload.flops

    @property
    def nbytes(self) -> float:
        assert self.row.workload is not None
        return self.row.workload.touched_bytes or 0

    @property
    def work(self) -> float:
        """An estimate of `cost`, in operations."""
        return self.calls * (self.flops + BYTE_OPERATIONS * self.nbytes + CALL_OPERATIONS)


def distinct(rows: Sequence[FunctionRow]) -> list[Distinct]:
    """Those that have not failed."""
    functions: dict[int, Distinct] = {}
    for row in rows:
        if row.workload_id and row.state != FunctionState.FAILED:
            functions.setdefault(row.workload_id, Distinct(row.workload_id, [])).rows.append(row)
    return list(functions.values())


def weighed_by_size(
    functions: list[Distinct], sampled_at: Mapping[str, str], cost: Callable[[Distinct], float]
) -> list[Distinct]:
    """Or the largest size, which takes most of the time, would get the whole budget."""
    costs = {function.row.name: cost(function) for function in functions}
    totals: dict[str | None, float] = {
        label: sum(costs[name] for name in names)
        for label, names in names_by_size(costs, sampled_at).items()
    }
    least = min(filter(None, totals.values()), default=0)
    weights = {label: least / total for label, total in totals.items() if total}
    return [replace(f, weight=weights.get(sampled_at.get(f.row.name), 1)) for f in functions]
