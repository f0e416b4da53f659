"""A product or a convolution whose right operand is packed in panels of columns."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...tir.nests import volume_of
from ...tir.nodes import fixed, long, substituted
from ...tir.statements import (
    Point,
    counter,
    located,
    loop,
    new_buffer,
    sequence,
)
from .block_panels import BlockPanels
from .halved_panels import HalvedPanels
from .machine import Cpu
from .multipliers import Multiplier
from .operands import Panels, Tile
from .outline import Written
from .product import IN_WORDS, Product
from .statements import (
    each_in_vectors,
    in_tasks,
    part_of,
    prefetch,
)
from .tiles import FEW_ROWS, WORDS_PER_LINE, Grid, Sweep

# A block of fewer rows than this does not repay reading, or packing, the panels again.
BLOCK_ROWS = 128
# How far ahead in its own panels a tile of a few rows fetches weights.
STEPS_AHEAD = 16


class ProductWriter:
    """The type of the right operand, and the instruction, decide the form of its panels."""

    # Whether a unit of work may pack its own strip, which then stays in the cache.
    may_pack_late = True

    def __init__(self, product: Product, unit: Multiplier, grid: Grid, cpu: Cpu) -> None:
        self._unit, self._grid, self._cpu = unit, grid, cpu
        self._sweep = Sweep(grid, volume_of(product.rows), product.column.extent, BLOCK_ROWS)
        is_read_once = grid.blocks == 1 or not isinstance(product.right, tvm.ir.TensorLoad)
        is_constant = product.has_constant_columns or product.blocks
        self._packs_late = self.may_pack_late and is_read_once and not is_constant
        kind = BlockPanels if product.blocks else HalvedPanels if unit.saturates else Panels
        self._panels = kind(product, unit, grid, self._packs_late)
        self._product = self._panels.product
        self._totals = new_buffer([grid.rows * grid.width], product.dtypes[2], "totals")

    def written(self) -> Written:
        packings = [] if self._packs_late else self._panels.packings(self._cpu.threads)
        body = self._unit.available(self._whole())
        return self._product.outline.written(body, self._cpu, packings)

    def _whole(self) -> Stmt:
        block, strip = counter(self._sweep.blocks), counter(self._sweep.strips)
        return in_tasks(
            [*self._product.batch, block, strip],
            self._cpu.threads,
            lambda at: self._work(at, at[block.variable], at[strip.variable]),
            [self._totals, *[self._panels.buffer] * self._packs_late],
        )

    def _prefetch(self, index: Expr) -> Stmt:
        return prefetch(self._panels.buffer[index])

    def _work(self, point: Point, block: Expr, strip: Expr) -> Stmt:
        grid, sweep, size = self._grid, self._sweep, self._panels.size
        bounds, first, count = sweep.tiles_of(block)
        sharing, to_fetch = sweep.to_prefetch(count)

        def strip_of(columns: Any) -> Stmt:
            def tile(place: Expr, rows: Expr | int) -> Stmt:
                def row_at(row: Expr | int) -> tuple[list[Any], Point]:
                    return located(self._product.rows, (first + place) * grid.rows + row)

                def ahead(step: Expr) -> list[Expr]:
                    if self._packs_late or not grid.prefetches:
                        return []
                    if grid.height > FEW_ROWS:
                        words = to_fetch(place * self._panels.length + step)
                        return [grid.width // grid.panel_width * size + x for x in words]
                    # The next strip would arrive as one stream, which is slower than several.
                    columns = range(0, grid.vectors, max(1, WORDS_PER_LINE // grid.lanes))
                    return [grid.place_of(x, step + STEPS_AHEAD, size) for x in columns]

                return self._tile(point, strip, row_at, ahead, (rows, columns))

            return sweep.each_tile(first, count, tile)

        fill = self._panels.fill(point, strip) if self._packs_late else None
        tiles = part_of(strip, sweep.columns, grid.width, strip_of)
        return sequence([*bounds, *sharing, fill, tiles])

    def _tile(
        self,
        point: Point,
        strip: Expr,
        row_at: Callable[[Any], tuple[list[Any], Point]],
        ahead: Callable[[Any], list[Any]],
        size: tuple[Any, Any],
    ) -> Stmt:
        """`ahead` gives the words to fetch at a step of the sum, counted from the strip's start."""
        product, grid, (rows, columns) = self._product, self._grid, size
        lanes, totals, start = grid.lanes, self._totals, self._panels.start_of(point, strip)

        def sums(height: int) -> Stmt:
            is_exact = fixed(rows) is not None or not grid.is_tall
            places = (row if is_exact else tirx.min(row, rows - 1) for row in range(height))
            names, own = zip(*map(row_at, places), strict=True)
            tile = Tile(
                [point | each for each in own],
                math.ceil((fixed(columns) or grid.width) / lanes),
                strip,
                totals=lambda row, column: (totals, long(row * grid.width + column * lanes)),
                fetch=lambda step: [self._prefetch(start + each) for each in ahead(step)],
            )
            return sequence([*itertools.chain(*names), self._panels.sums(tile)])

        def finish(row: Expr) -> Stmt:
            names, own = row_at(row)

            def element(column: Expr) -> Stmt:
                at = own | {product.column.variable: strip * grid.width + column}
                return product.outline.finish(point | at, totals[row * grid.width + column])

            is_contiguous = product.outline.stores_along(product.column.variable)
            # Two vectors at once overlap their waits, and are narrowed to bytes in fewer steps.
            at_once = lanes * (2 if product.dtypes[0] in IN_WORDS and fixed(columns) else 1)
            return sequence(
                [*names, each_in_vectors(columns, at_once if is_contiguous else 1, element)]
            )

        def fetch_results(row: Expr) -> Stmt:
            """A tile's rows lie too far apart for the processor to foresee."""
            names, own = row_at(row)
            lines = range(0, fixed(columns) or grid.width, WORDS_PER_LINE)
            points = (
                point | own | {product.column.variable: strip * grid.width + at} for at in lines
            )
            return sequence([*names, *(prefetch(substituted(x, at)) for at in points for x in far)])

        far = (
            product.outline.elements_along(product.rows, product.column) if grid.prefetches else []
        )
        early = loop(rows, fetch_results) if far else None
        return sequence([early, self._sweep.for_rows(rows, sums), loop(rows, finish)])
