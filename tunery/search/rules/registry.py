"""The rules for each kind of device, in the order in which their guesses are tried."""

from tunery.search.rules.base import DeclinedError, Rule, Task
from tunery.search.rules.block_rows import BlockRows
from tunery.search.rules.decode_transpose import DecodeTranspose
from tunery.search.rules.dot_tiles import DotTiles
from tunery.search.rules.fused_rows import FusedRows
from tunery.search.rules.generic import Generic
from tunery.search.rules.mfma import Mfma
from tunery.search.rules.packed_contraction import PackedContraction
from tunery.search.rules.plain import Plain
from tunery.search.rules.shared_tiles import SharedTiles
from tunery.search.rules.sliced_pool import SlicedPool
from tunery.search.rules.split_sums import SplitSums
from tunery.search.rules.tensorcore import PaddedInt4, TensorCore
from tunery.search.rules.thread_loops import PlainThreads, ThreadLoops
from tunery.search.rules.vector_loops import VectorLoops
from tunery.search.rules.vrmpy import Vrmpy

CPU_RULES: tuple[type[Rule], ...] = (
    PackedContraction,
    DotTiles,
    FusedRows,
    VectorLoops,
    Generic,
    Plain,
)
# These assume nothing of a GPU's maker.
GPU_RULES: tuple[type[Rule], ...] = (
    BlockRows,
    SharedTiles,
    SplitSums,
    DecodeTranspose,
    ThreadLoops,
    Generic,
    PlainThreads,
)
RULES: dict[str, tuple[type[Rule], ...]] = {
    "cpu": CPU_RULES,
    "cuda": (TensorCore, *GPU_RULES, PaddedInt4),
    "rocm": (Mfma, *GPU_RULES),
    "hexagon": (SlicedPool, Vrmpy, VectorLoops, Plain),
}


class RuleSet:
    """Makes each rule when it is first needed: TVM's generic space is slow to set up."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.kinds = {kind.name: kind for kind in RULES[task.machine.kind]}
        self._rules: dict[str, Rule] = {}

    def __getitem__(self, name: str) -> Rule:
        if name not in self.kinds:
            raise DeclinedError(f"this release has no rule {name}")
        if name not in self._rules:
            self._rules[name] = self.kinds[name](self.task)
        return self._rules[name]
