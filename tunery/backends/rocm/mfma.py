from tunery.backends.gpu.machine import Gpu
from tunery.backends.gpu.rules.matrix_cores import MatrixCores
from tunery.backends.gpu.scheduling.fragments import MFMA
from tunery.backends.gpu.scheduling.kernels import bind_remaining
from tunery.backends.gpu.scheduling.tensorizer import CoreTiling
from tunery.backends.rocm.wavefronts import WavefrontTensorizer
from tunery.search.analysis import Schedule
from tunery.search.candidates import Knobs
from tunery.search.product import find_contraction
from tunery.search.rule import Task

# The terms of one step, in the first guesses.
DEPTH = 32
# Tiles of 256x128, 128x128, 128x64, 64x32 and 16x16, as wavefronts and the fragments of each.
SHAPES = (2, 2, 8, 4), (2, 2, 4, 4), (2, 1, 4, 4), (1, 1, 4, 2), (1, 1, 1, 1)


class Mfma(MatrixCores):
    """A contraction on AMD's matrix cores, padded as for tensor cores.

    A tile stays in the layout of its source, so the layout decides how wide the accesses are. In
    NCHW they run along the pixels, in widths that divide their number, so a 7 by 7 map moves in
    single elements. In NHWC and in a matmul, sixteen lanes store neighbouring elements.
    """

    name = "mfma"
    cores = MFMA

    def __init__(self, task: Task[Gpu]) -> None:
        super().__init__(task)
        self.choices["stages"] = (1, 2)

    def guesses(self) -> list[Knobs]:
        usual = {"depth_fragments": DEPTH // self._fragment.shape[2], "stages": 2, "band": 8}
        starts = [dict(zip(self.choices, shape, strict=False)) | usual for shape in SHAPES]
        as_given = [self.adapt(start) or {} for start in starts]
        found = [*self.climbs_from(starts, fixed=["row_warps", "column_warps"]), *as_given]
        return sorted({str(knobs): knobs for knobs in found}.values(), key=self.estimate)

    def _strip_bytes(self, tiling: CoreTiling) -> int:
        return 0

    def apply(self, knobs: Knobs) -> Schedule:
        schedule = self.task.new_schedule()
        WavefrontTensorizer(schedule, find_contraction(schedule), self._tiling(knobs)).run()
        bind_remaining(schedule)
        return schedule
