"""How a contraction is cut into register tiles and cache blocks, and what that roughly costs."""

import math
from dataclasses import dataclass

import numpy as np

from tunery.search.contraction import Contraction
from tunery.search.hardware import Cpu

# Cycle counts that hold to within a factor of two on current desktop and server cores. They
# only order a rule's first guesses and feed the cost model: measurement decides.
FMA_PER_CYCLE = 2
LOADS_PER_CYCLE = 2
FMA_LATENCY = 4
TILE_OVERHEAD = 25
THREAD_LAUNCH = 3000
GUARDED_SLOWDOWN = 2.5
FAR_BYTES_PER_CYCLE = 32  # what streaming from beyond L2 costs, net of prefetching


@dataclass(frozen=True)
class Geometry:
    """The numbers that decide how one orientation of a contraction should be tiled."""

    batch: int
    rows: int
    columns: int
    depth: int
    lanes: int
    element_bytes: int
    row_operand_bytes: int
    rows_run_along_depth: bool  # the row operand is contiguous along the sum
    columns_load_as_vectors: bool
    columns_store_as_vectors: bool

    @classmethod
    def of(cls, contraction: Contraction, cpu: Cpu) -> "Geometry":
        stage = contraction.stage
        columns = stage.volume(contraction.columns)
        lanes = min(cpu.lanes(stage.output.dtype), 1 << (columns - 1).bit_length())
        load_run = stage.run_length(contraction.column_operand, contraction.columns)
        store_run = stage.run_length(stage.output, contraction.columns)
        return cls(
            batch=stage.volume(contraction.batch),
            rows=stage.volume(contraction.rows),
            columns=columns,
            depth=stage.volume(contraction.depth),
            lanes=lanes,
            element_bytes=np.dtype(contraction.column_operand.dtype).itemsize,
            row_operand_bytes=contraction.row_operand.nbytes,
            rows_run_along_depth=stage.run_length(contraction.row_operand, contraction.depth) > 1,
            columns_load_as_vectors=load_run == columns or load_run % lanes == 0,
            columns_store_as_vectors=store_run == columns or store_run % lanes == 0,
        )


@dataclass(frozen=True)
class Tiling:
    """A task packs `panels` panels of the column operand and sweeps a block of rows over them.

    The accumulator is a tile of `rows` by `vectors` registers. Both extents are padded to a
    whole number of blocks.
    """

    geometry: Geometry
    rows: int
    vectors: int
    panels: int
    row_blocks: int
    pack_rows: bool
    pack_columns: bool
    peel_columns: bool
    unroll: int
    parallel: bool

    @property
    def panel_width(self) -> int:
        return self.vectors * self.geometry.lanes

    @property
    def block_width(self) -> int:
        return self.panels * self.panel_width

    @property
    def row_tiles(self) -> int:
        """Register tiles in a block of rows."""
        return -(-self.geometry.rows // (self.rows * self.row_blocks))

    @property
    def block_height(self) -> int:
        return self.row_tiles * self.rows

    @property
    def extra_rows(self) -> int:
        return -self.geometry.rows % self.block_height

    @property
    def extra_columns(self) -> int:
        return -self.geometry.columns % self.block_width

    @property
    def tasks(self) -> int:
        shape = self.geometry
        across = -(-shape.columns // self.block_width)
        return shape.batch * across * -(-shape.rows // self.block_height)

    def fits(self, cpu: Cpu) -> bool:
        shape = self.geometry
        registers = self.rows * self.vectors + min(self.rows, self.vectors) + 1
        return (
            registers <= cpu.vector_registers
            and self.rows * (self.row_blocks - 1) < shape.rows >= self.rows
            and (self.vectors - 1) * shape.lanes < shape.columns
            and (self.panels - 1) * self.panel_width < shape.columns
        )

    def relative_cost(self, cpu: Cpu) -> float:
        """Estimated time over that of nothing but full-width multiply-adds on every thread."""
        if not self.fits(cpu):
            return math.inf
        shape = self.geometry
        threads = cpu.threads if self.parallel else 1
        cycles = -(-self.tasks // threads) * self._task_cycles(cpu)
        cycles += THREAD_LAUNCH if self.parallel else 0
        work = shape.batch * shape.rows * shape.columns * shape.depth
        return cycles / (work / shape.lanes / FMA_PER_CYCLE / cpu.threads)

    def _task_cycles(self, cpu: Cpu) -> float:
        shape = self.geometry
        tile = shape.depth * self._step_cycles(cpu) + self._store_cycles() + TILE_OVERHEAD
        tiles_across = float(self.panels)
        if self.extra_columns and not self.pack_columns:
            guarded = -(-self.extra_columns // self.panel_width)
            tiles_across += guarded * shape.lanes
        tiles_down = float(self.row_tiles)
        if self.extra_rows and not self.pack_rows:
            tiles_down += -(-self.extra_rows // self.rows) * (GUARDED_SLOWDOWN - 1)
        strip = tiles_across * tile + self._row_fetch_cycles(cpu)
        return tiles_down * strip + self._column_pack_cycles()

    def _step_cycles(self, cpu: Cpu) -> float:
        """One step along the sum, for one register tile."""
        shape = self.geometry
        loads = self.rows + self.vectors
        cycles = max(self.rows * self.vectors / FMA_PER_CYCLE, loads / LOADS_PER_CYCLE)
        cycles = max(cycles, FMA_LATENCY + 0.3) + 0.03 * self.rows + 0.1 * self.vectors
        if not self.pack_columns:
            load = 2 if shape.columns_load_as_vectors else shape.lanes
            cycles = max(1.1 * cycles, load * self.vectors + 2)
        elif shape.depth * self.block_width * shape.element_bytes > cpu.l2_bytes // 2:
            cycles += 0.15 * self.vectors
        if not self.pack_rows and not shape.rows_run_along_depth:
            cycles += 0.5
        return cycles

    def _store_cycles(self) -> float:
        shape = self.geometry
        whole = shape.columns_store_as_vectors and (self.peel_columns or not self.extra_columns)
        return self.rows * self.vectors * (1.5 if whole else 1.2 * shape.lanes)

    def _row_fetch_cycles(self, cpu: Cpu) -> float:
        """Bringing one tile's rows in, which every block of columns does again."""
        shape = self.geometry
        elements = self.rows * shape.depth
        cycles = 0.0
        if shape.row_operand_bytes / shape.batch / self.row_blocks > cpu.l2_bytes // 2:
            cycles += elements * shape.element_bytes / FAR_BYTES_PER_CYCLE
        if self.pack_rows:
            cycles += elements * (2 / shape.lanes if shape.rows_run_along_depth else 0.5)
        return cycles

    def _column_pack_cycles(self) -> float:
        shape = self.geometry
        if not self.pack_columns:
            return 0.0
        vectors = self.panels * self.vectors
        if shape.columns_load_as_vectors and (self.peel_columns or not self.extra_columns):
            return shape.depth * (2.5 * vectors + 8)
        return shape.depth * vectors * 0.8 * shape.lanes
