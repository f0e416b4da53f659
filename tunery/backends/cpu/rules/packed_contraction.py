import math
from functools import cached_property

from tunery.backends.cpu.stage_loops import LoopStyle, schedule_stages
from tunery.backends.cpu.tiler import Tiler
from tunery.backends.cpu.tiling import Geometry, Tiling
from tunery.backends.cpu.tiling_cost import cost_shares, relative_cost
from tunery.compiler.kernels.cpu.machine import Cpu
from tunery.core.records import NO_LIMIT
from tunery.search.analysis import Schedule, stages_of
from tunery.search.candidates import Knobs
from tunery.search.contraction import Contraction, expose_groups, orientations
from tunery.search.fusion import inline_pointwise
from tunery.search.rule import DeclinedError, KnobRule, Task

GUESSES = 8
DEPTH_LIMITS = (2048, 1024, 512, 256, 128, 64, 32, 16, 8)
# Past this estimate the stage is bound by memory, and another rule deserves the early trials.
POOR_FIT = 3


class PackedContraction(KnobRule[Cpu]):
    """Matrix products and convolutions, the way a BLAS computes them.

    Vectors run along the columns, which come from either operand: for a convolution that is a
    choice between output channels and pixels. See `Tiling` for the loop structure.

    Each parallel task copies a block of column panels into contiguous memory, with as much of the
    sum as fits the L2 cache, and sweeps the rows over it with a tile of sums in registers. Either
    operand can supply the columns. A stage that only feeds them, such as im2col or decoding, runs
    inside that copy. A constant operand is packed whole, in a block that is run ahead of the calls.

    Tiles need not divide the extents, which `pad_einsum` pads. A bounds check in the inner loop
    would halve its speed, so each moves into a packing copy or is peeled off by loop partitioning.
    """

    name = "packed_contraction"

    def __init__(self, task: Task[Cpu], which: int | None = None) -> None:
        """The knobs steer contraction number `which`, by default the heaviest."""
        super().__init__(task)
        schedule = task.new_schedule()
        contractions = _contractions_in(schedule)
        if not contractions:
            raise DeclinedError(
                "no block sums over two different tensors, with an axis that only one of them has"
            )
        volumes = [readings[0].stage.volume() for readings in contractions]
        self._count = len(contractions)
        self._steered = volumes.index(max(volumes)) if which is None else which
        self._geometries = [
            Geometry.of(schedule, c, task.machine) for c in contractions[self._steered]
        ]
        self._in_place = contractions[self._steered][0].stage.in_place
        threads, registers = task.machine.threads, task.machine.vector_registers
        shares = {share for share in range(1, threads + 1) if threads % share == 0}
        longest = self._geometries[0].depth
        self.choices = {
            "orientation": range(len(self._geometries)),
            "rows": range(1, min(registers - 2, 14) + 1),
            "vectors": range(1, 13),
            "panels": (*range(1, 33), 48, 64),
            "row_blocks": sorted(shares | {threads * factor for factor in (2, 4, 8)}),
            "depth_limit": (NO_LIMIT, *(limit for limit in DEPTH_LIMITS if limit < longest)),
            "pack_rows": (False, True),
            "pack_columns": (True, False),
            "peel_columns": (False, True),
            "unroll": (1, 2, 4),
            "parallel": (True, False) if threads > 1 else (False,),
        }

    def estimate(self, knobs: Knobs) -> float:
        return relative_cost(self._tiling(knobs), self.task.machine)

    def traits(self, knobs: Knobs) -> list[float]:
        tiling, cpu = self._tiling(knobs), self.task.machine
        shape = tiling.geometry
        pass_bytes = tiling.block_depth * shape.element_bytes
        return [
            *super().traits(knobs),
            *vars(shape).values(),
            *cost_shares(tiling, cpu),
            tiling.rows * tiling.vectors / cpu.vector_registers,
            tiling.extra_rows / shape.rows,
            tiling.extra_columns / shape.columns,
            tiling.tasks / cpu.threads,
            -tiling.tasks % cpu.threads / tiling.tasks,
            tiling.block_depth,
            tiling.row_tiles,
            pass_bytes * tiling.panel_width / cpu.l1_bytes,
            pass_bytes * tiling.block_width / cpu.l2_bytes,
            pass_bytes * tiling.block_height / cpu.l2_bytes,
        ]

    def guesses(self) -> list[Knobs]:
        """The best blocking of each of the best register tiles, and of each orientation."""
        by_side = [self._best_tiles(side) for side in self.choices["orientation"]]
        leaders = sorted((tiles[0] for tiles in by_side), key=self.estimate)
        others = sorted((knobs for tiles in by_side for knobs in tiles[1:]), key=self.estimate)
        count = GUESSES if self.estimate(leaders[0]) < POOR_FIT else 1
        return sorted([*leaders, *others][:count], key=self.estimate)

    def _best_tiles(self, orientation: int) -> list[Knobs]:
        tile_knobs = ("orientation", "rows", "vectors", "row_blocks")
        usual = self.safe_knobs() | {"orientation": orientation, "peel_columns": True}
        usual["pack_rows"] = self._geometries[orientation].rows_are_constant
        # Wide blocks pay off only with a short depth, which no single step of a climb finds.
        blockings = [{"panels": panels} for panels in (1, 2, 4, 8)]
        if 256 in self.choices["depth_limit"]:
            blockings += [{"panels": panels, "depth_limit": 256} for panels in (4, 16)]
        if 16 in self.choices["depth_limit"]:
            blockings += [{"panels": 16, "depth_limit": 16, "pack_columns": False}]
        tiles = [
            usual | {"rows": rows, "vectors": vectors, "row_blocks": blocks}
            for rows in self.choices["rows"]
            for vectors in self.choices["vectors"]
            for blocks in sorted({1, self.task.machine.threads})
        ]
        starts = [
            min((tile | blocking for blocking in blockings), key=self.estimate)
            for tile in tiles
            if math.isfinite(self.estimate(tile))
        ]
        promising = sorted(starts, key=self.estimate)[: 2 * GUESSES]
        return sorted((self.climb(knobs, tile_knobs) for knobs in promising), key=self.estimate)

    def apply(self, knobs: Knobs) -> Schedule:
        if not self._tiling(knobs).fits(self.task.machine):
            raise ValueError("the tile does not fit the registers or the extents")
        schedule = self.task.new_schedule()
        contractions = _contractions_in(schedule)
        settings = self._lesser_settings | {self._steered: (knobs, self._tiling(knobs))}
        for which, readings in enumerate(contractions):
            chosen, tiling = settings[which]
            Tiler(schedule, readings[chosen["orientation"]], tiling).run()
        schedule_stages(schedule, self.task.machine, LoopStyle())
        return schedule

    @cached_property
    def _lesser_settings(self) -> dict[int, tuple[Knobs, Tiling]]:
        """The contractions that the knobs do not steer keep their first guess."""
        settings = {}
        for which in set(range(self._count)) - {self._steered}:
            rule = PackedContraction(self.task, which)
            guess = rule.guesses()[0]
            settings[which] = guess, rule._tiling(guess)
        return settings

    def _tiling(self, knobs: Knobs) -> Tiling:
        sizes = dict(knobs)
        geometry = self._geometries[sizes.pop("orientation")]
        depth_blocks = geometry.depth_blocks(sizes.pop("depth_limit"))
        return Tiling(geometry, depth_blocks=depth_blocks, in_place=self._in_place, **sizes)


def _contractions_in(schedule: Schedule) -> list[list[Contraction]]:
    inline_pointwise(schedule)
    sums = [stage for stage in stages_of(schedule, in_place=True) if stage.reduced]
    stages = [expose_groups(schedule, stage) for stage in sums]
    return [readings for stage in stages if (readings := orientations(stage))]
