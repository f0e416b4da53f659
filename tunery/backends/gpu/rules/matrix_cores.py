import math
from typing import ClassVar

from tunery.backends.gpu.machine import Gpu
from tunery.backends.gpu.rules.base import GpuRule
from tunery.backends.gpu.scheduling.cost import tiled_cost
from tunery.backends.gpu.scheduling.fragments import Cores, choose_fragment
from tunery.backends.gpu.scheduling.kernels import bind_remaining
from tunery.backends.gpu.scheduling.staging import SKEW_BYTES
from tunery.backends.gpu.scheduling.tensorizer import CoreTiling, Tensorizer
from tunery.compiler.kernels.knobs import up_to
from tunery.search.analysis import Schedule
from tunery.search.candidates import Knobs
from tunery.search.product import describe, find_contraction
from tunery.search.rule import DeclinedError, Task


class MatrixCores(GpuRule):
    """A contraction as a matrix product on matrix cores, padded to whole fragments.

    A convolution's batch is merged with its pixels, and its channels with its window, so batch 1
    and three channels are enough. Extents are padded during the copy into shared memory, and the
    store cuts the padding off, so there is one kernel and no workspace. A function is declined if
    padding would add more than twice its work.
    """

    cores: ClassVar[Cores]
    most_added_work: ClassVar[float] = 2

    def __init__(self, task: Task[Gpu]) -> None:
        super().__init__(task)
        schedule = task.new_schedule()
        product = self._product = describe(schedule, find_contraction(schedule))
        self._fragment = choose_fragment(self.cores, product, task.machine, self.most_added_work)
        if not product.has_intrinsic_form:
            raise DeclinedError(
                "the sum is not written as the intrinsic's: c += cast(a) * cast(b), from zero"
            )
        if product.shape[0] == 1:
            raise DeclinedError("TVM cannot pad a product that has a single row or column")
        for side in (product.rows, product.columns):
            if side.bits == 4 and (side.across or side.vector < 8):
                raise DeclinedError(
                    "TVM moves int4 only in words of eight, so the summed axis must be the last "
                    "of both tensors, with an extent that is a multiple of 8"
                )
        m, n, k = (a / b for a, b in zip(product.shape, self._fragment.shape, strict=True))
        self.choices = {
            "row_warps": up_to(m, 1, 2, 4, 8),
            "column_warps": up_to(n, 1, 2, 4, 8),
            "row_fragments": up_to(m, 1, 2, 3, 4, 6, 8),
            "column_fragments": up_to(n, 1, 2, 3, 4, 6, 8),
            "depth_fragments": up_to(k, 1, 2, 4, 8),
            "stages": (1, 2, 3, 4, 5),
            "band": up_to(m / 8, 1, 2, 4, 8, 16),
        }

    def guesses(self) -> list[Knobs]:
        shapes = (2, 2, 4, 4), (2, 4, 4, 4), (2, 2, 2, 2), (4, 1, 2, 2), (1, 1, 1, 1)
        usual = {"depth_fragments": 2, "stages": 3, "band": 8}
        starts = [dict(zip(self.choices, shape, strict=False)) | usual for shape in shapes]
        return self.climbs_from(starts, fixed=["row_warps", "column_warps"])

    def estimate(self, knobs: Knobs) -> float:
        tiling, product = self._tiling(knobs), self._product
        if product.added_work(tiling.tile) > self.most_added_work:
            return math.inf
        (height, width), k = tiling.warp_tile, self._fragment.shape[2]
        warps, lanes = tiling.row_warps * tiling.column_warps, self.task.machine.warp_size
        operands = (height + width) * product.rows.itemsize
        return tiled_cost(
            tiling.feed,
            rate=self._fragment.rate,
            shared_reads=warps * operands * tiling.tile[2],
            registers=(height * width + operands * k / 2) / lanes,
            shared_bytes=warps * self._strip_bytes(tiling),
        )

    def _strip_bytes(self, tiling: CoreTiling) -> int:
        """What each warp needs to pass its results through shared memory."""
        (height, width), (m, n, _) = tiling.warp_tile, self._fragment.shape
        if self._product.output.across:
            return height * (4 * n + SKEW_BYTES)
        return m * (4 * width + SKEW_BYTES)

    def apply(self, knobs: Knobs) -> Schedule:
        schedule = self.task.new_schedule()
        Tensorizer(schedule, find_contraction(schedule), self._tiling(knobs)).run()
        bind_remaining(schedule)
        return schedule

    def _tiling(self, knobs: Knobs) -> CoreTiling:
        return CoreTiling(self._product, self._fragment, self.task.machine, **knobs)
