"""The rules for a task, in the order in which their guesses are tried."""

from tunery.search.rules.base import DeclinedError, Rule, Task
from tunery.search.rules.dot_tiles import DotTiles
from tunery.search.rules.fused_rows import FusedRows
from tunery.search.rules.generic import Generic
from tunery.search.rules.packed_contraction import PackedContraction
from tunery.search.rules.plain import Plain
from tunery.search.rules.vector_loops import VectorLoops

CPU_RULES: tuple[type[Rule], ...] = (
    PackedContraction,
    DotTiles,
    FusedRows,
    VectorLoops,
    Generic,
    Plain,
)


class RuleSet:
    """Makes each rule when it is first needed: TVM's generic space is slow to set up."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.kinds = {kind.name: kind for kind in CPU_RULES}
        self._rules: dict[str, Rule] = {}

    def __getitem__(self, name: str) -> Rule:
        if name not in self.kinds:
            raise DeclinedError(f"this release has no rule {name}")
        if name not in self._rules:
            self._rules[name] = self.kinds[name](self.task)
        return self._rules[name]
