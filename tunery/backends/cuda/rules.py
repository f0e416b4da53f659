"""The rules that only CUDA has.

`tensorcore` uses TVM's wmma fragments and not its mma ones. Some of those need no less padding, and
the others store whole tiles, which can be neither cut back nor given an epilogue.
"""

import math
from typing import Any

from tvm.s_tir import meta_schedule as ms

from tunery.backends.gpu.machine import Gpu
from tunery.backends.gpu.rules.base import reads_int4
from tunery.backends.gpu.rules.generic import StockGpuSpace
from tunery.backends.gpu.rules.matrix_cores import MatrixCores
from tunery.backends.gpu.scheduling.fragments import WMMA
from tunery.compiler.build import tensor_intrinsics
from tunery.search.candidates import Knobs
from tunery.search.rule import DeclinedError, Task


class TensorCore(MatrixCores):
    """A contraction on tensor cores, through `wmma`."""

    name = "tensorcore"
    cores = WMMA


class PaddedInt4(TensorCore):
    """The last resort for int4, which no other rule can read: tensor cores at any padding."""

    name = "padded_int4"
    last_resort = True
    most_added_work = math.inf

    def __init__(self, task: Task[Gpu]) -> None:
        if not reads_int4(task):
            raise DeclinedError("the function reads no int4")
        super().__init__(task)

    def guesses(self) -> list[Knobs]:
        return super().guesses()[:1]


class StockCudaSpace(StockGpuSpace):
    """MetaSchedule's own space, with its tensor cores."""

    def _space(self) -> Any:
        tensor_intrinsics.register_stock_space()
        return ms.space_generator.PostOrderApply()
