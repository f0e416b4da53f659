import math
from functools import cached_property
from typing import Any

from tunery.search.analysis import BlockRV, LoopRV, Schedule, Stage, stages_of
from tunery.search.candidates import Knobs
from tunery.search.contraction import (
    Contraction,
    expose_groups,
    index_map,
    orientations,
    to_matrix_form,
)
from tunery.search.fusion import absorb_epilogue, inline_pointwise
from tunery.search.hardware import Cpu
from tunery.search.loops import LoopStyle, peel, schedule_stage
from tunery.search.rules.base import DeclinedError, KnobRule, Task
from tunery.search.tiling import Geometry, Tiling
from tunery.search.tiling_cost import relative_cost

GUESSES = 8
NO_LIMIT = 2**40
DEPTH_LIMITS = (2048, 1024, 512, 256, 128, 64)
# Past this estimate the stage is bound by memory, and another rule deserves the early trials.
POOR_FIT = 3
# A window this short is unrolled whole, since a loop over it costs as much as its body.
SHORT_WINDOW = 7


class PackedContraction(KnobRule):
    """Matrix products and convolutions, the way a BLAS computes them.

    Vectors run along the columns, which come from either operand: for a convolution that is a
    choice between output channels and pixels. See `Tiling` for the loop structure.
    """

    name = "packed_contraction"

    def __init__(self, task: Task, which: int | None = None) -> None:
        """The knobs steer contraction number `which`, by default the heaviest."""
        super().__init__(task)
        contractions = _contractions_in(task.new_schedule())
        if not contractions:
            raise DeclinedError(
                "no block sums over two different tensors, with an axis that only one of them has"
            )
        volumes = [readings[0].stage.volume() for readings in contractions]
        self._count = len(contractions)
        self._steered = volumes.index(max(volumes)) if which is None else which
        self._geometries = [Geometry.of(c, task.cpu) for c in contractions[self._steered]]
        threads, registers = task.cpu.threads, task.cpu.vector_registers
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
        return relative_cost(self._tiling(knobs), self.task.cpu)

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
        # Wide blocks pay off only with a short depth, which no single step of a climb finds.
        blockings = [{"panels": panels} for panels in (1, 2, 4, 8)]
        if 256 in self.choices["depth_limit"]:
            blockings += [{"panels": panels, "depth_limit": 256} for panels in (4, 16)]
        tiles = [
            usual | {"rows": rows, "vectors": vectors, "row_blocks": blocks}
            for rows in self.choices["rows"]
            for vectors in self.choices["vectors"]
            for blocks in sorted({1, self.task.cpu.threads})
        ]
        starts = [
            min((tile | blocking for blocking in blockings), key=self.estimate)
            for tile in tiles
            if math.isfinite(self.estimate(tile))
        ]
        promising = sorted(starts, key=self.estimate)[: 2 * GUESSES]
        return sorted((self.climb(knobs, tile_knobs) for knobs in promising), key=self.estimate)

    def apply(self, knobs: Knobs) -> Schedule:
        if not self._tiling(knobs).fits(self.task.cpu):
            raise ValueError("the tile does not fit the registers or the extents")
        schedule = self.task.new_schedule()
        contractions = _contractions_in(schedule)
        settings = self._lesser_settings | {self._steered: (knobs, self._tiling(knobs))}
        for which, readings in enumerate(contractions):
            chosen, tiling = settings[which]
            _Tiler(schedule, readings[chosen["orientation"]], tiling).run()
        _finish_other_stages(schedule, self.task.cpu)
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
        return Tiling(geometry, depth_blocks=depth_blocks, **sizes)


def _contractions_in(schedule: Schedule) -> list[list[Contraction]]:
    inline_pointwise(schedule)
    stages = [expose_groups(schedule, stage) for stage in stages_of(schedule) if stage.reduced]
    return [readings for stage in stages if (readings := orientations(stage))]


def _finish_other_stages(schedule: Schedule, cpu: Cpu) -> None:
    for stage in stages_of(schedule):
        schedule_stage(schedule, stage, cpu, LoopStyle())


class _Tiler:
    """Applies one tiling to one contraction."""

    def __init__(self, schedule: Schedule, contraction: Contraction, tiling: Tiling) -> None:
        self.schedule = schedule
        self.stage: Stage = contraction.stage
        self.block = contraction.stage.block
        self.depth_rank = len(contraction.depth)
        self.tiling = tiling
        self._peels_columns = tiling.peel_columns and tiling.extra_columns > 0
        self.form = to_matrix_form(schedule, contraction)

    def run(self) -> None:
        schedule, tiling, form = self.schedule, self.tiling, self.form
        padding = [1, tiling.block_height, tiling.block_width, *[1] * self.depth_rank]
        schedule.pad_einsum(self.block, padding)
        row_pack = self._operand(form.row_read, form.row_copy, tiling.pack_rows)
        column_pack = self._operand(form.column_read, form.column_copy, tiling.pack_columns)
        if tiling.extra_rows or tiling.extra_columns:
            write_back = schedule.get_consumers(self.block)[0]
        else:
            write_back = schedule.cache_write(self.block, 0, "global")
        schedule.reverse_compute_inline(form.output_copy)
        absorb_epilogue(schedule, write_back)

        batch, rows, columns, *depth = schedule.get_loops(self.block)
        row_block, row_tile, row = schedule.split(rows, [None, tiling.row_tiles, tiling.rows])
        column_block, panel, vector, lane = schedule.split(
            columns, [None, tiling.panels, tiling.vectors, tiling.geometry.lanes]
        )
        # The inner of the two is held in registers beside the accumulator, so it is the shorter.
        tile = (row, vector) if tiling.rows >= tiling.vectors else (vector, row)
        passes = []
        if tiling.depth_blocks > 1:
            *passes, depth[0] = schedule.split(depth[0], [tiling.depth_blocks, None])
        blocks = batch, column_block, row_block
        schedule.reorder(*blocks, *passes, row_tile, panel, *depth, *tile, lane)
        task = schedule.fuse(*blocks)
        if column_pack:
            self._pack_columns(column_pack, passes[0] if passes else task)
        if row_pack:
            self._pack_rows(row_pack, row_tile)
        self._write_back(write_back, task if passes else row_tile if self._peels_columns else panel)

        if tiling.parallel and tiling.tasks > 1:
            schedule.parallel(task)
        schedule.unroll(row)
        schedule.unroll(vector)
        schedule.vectorize(lane)
        self._lay_out_packs()
        schedule.decompose_reduction(self.block, [*passes, *self._unroll_depth(depth)][0])
        if tiling.extra_rows and not tiling.pack_rows:
            peel(schedule, row_tile)
        if tiling.extra_columns and not tiling.pack_columns:
            peel(schedule, panel)

    def _operand(self, read: int, copy: BlockRV, pack: bool) -> BlockRV | None:
        """Fold an operand's reindexing and padding into one packing block, or into the kernel."""
        schedule = self.schedule
        reader = schedule.get_consumers(copy)[0]
        padder = None if schedule.get(reader).same_as(schedule.get(self.block)) else reader
        packer = schedule.cache_read(self.block, read, "global") if pack else None
        schedule.compute_inline(copy)
        if padder:
            schedule.compute_inline(padder)
        return packer

    def _pack_columns(self, packer: BlockRV, task: LoopRV) -> None:
        schedule, tiling = self.schedule, self.tiling
        schedule.compute_at(packer, task, preserve_unit_loops=True)
        *depth, columns = schedule.get_loops(packer)[-1 - self.depth_rank :]
        panel, vector, lane = schedule.split(columns, [None, tiling.vectors, tiling.geometry.lanes])
        if not tiling.geometry.columns_load_as_vectors:
            # A gather stays on the same few cache lines if it finishes one panel first.
            schedule.reorder(panel, *depth)
        schedule.unroll(vector)
        schedule.vectorize(lane)
        if self._peels_columns:
            peel(schedule, panel)

    def _pack_rows(self, packer: BlockRV, row_tile: LoopRV) -> None:
        schedule = self.schedule
        schedule.compute_at(packer, row_tile, preserve_unit_loops=True)
        if not self.tiling.geometry.rows_run_along_depth:
            row, *depth = schedule.get_loops(packer)[-1 - self.depth_rank :]
            schedule.reorder(*depth, row)
            schedule.unroll(row)

    def _write_back(self, block: BlockRV, loop: LoopRV) -> None:
        """After each tile; after each strip, so that peeling copies no kernel; or after a task."""
        schedule = self.schedule
        schedule.reverse_compute_at(block, loop, preserve_unit_loops=True)
        row, columns = schedule.get_loops(block)[-2:]
        if self.tiling.geometry.columns_store_as_vectors:
            columns, lane = schedule.split(columns, [None, self.tiling.geometry.lanes])
            schedule.vectorize(lane)
        else:
            schedule.reorder(columns, row)
            if self.tiling.depth_blocks == 1:
                schedule.unroll(row)
        if self._peels_columns:
            peel(schedule, columns)

    def _lay_out_packs(self) -> None:
        """Store each pack in the order in which the kernel reads it."""
        width = self.tiling.panel_width

        def by_panel(batch: Any, *rest: Any) -> list[Any]:
            *depth, column = rest
            return [batch, column // width, *depth, column % width]

        def rows_last(batch: Any, row: Any, *depth: Any) -> list[Any]:
            return [batch, *depth, row]

        if self.tiling.pack_columns:
            self._lay_out(self.form.column_read, by_panel)
        if self.tiling.pack_rows and not self.tiling.geometry.rows_run_along_depth:
            self._lay_out(self.form.row_read, rows_last)

    def _lay_out(self, read: int, order: Any) -> None:
        layout = index_map(self.stage, 2 + self.depth_rank, lambda *index: order(*index))
        self.schedule.transform_layout(
            self.block, ("read", read), layout, assume_injective_transform=True
        )

    def _unroll_depth(self, depth: list[LoopRV]) -> list[LoopRV]:
        schedule, factor = self.schedule, self.tiling.unroll
        extent = int(schedule.get(depth[-1]).extent)
        if extent <= SHORT_WINDOW:
            if factor < 4:
                schedule.unroll(depth[-1])
        elif factor > 1 and extent % factor == 0:
            outer, steps = schedule.split(depth[-1], [None, factor])
            schedule.unroll(steps)
            return [*depth[:-1], outer]
        return depth
