"""A product's output in tiles of registers, and how the tiles are shared among threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...tir.nests import Axis
from ...tir.nodes import fixed, long
from ...tir.statements import Point, loop, loops, named, parts, sequence, unproved, with_buffers
from .multipliers import Multiplier
from .statements import CACHE_LINE_BYTES, for_length, held, part_of, put, register

WORDS_PER_LINE = CACHE_LINE_BYTES // 4
MANY_TILES = 32
# With no more rows than this, memory sets the speed of a product.
FEW_ROWS = 3


class RegisterTile:
    """The sums of a tile of `shape` rows and vectors."""

    def __init__(self, unit: Multiplier, shape: tuple[int, int]) -> None:
        (rows, vectors), self._unit = shape, unit
        cells = [(row, column) for row in range(rows) for column in range(vectors)]
        if rows < vectors:  # the inner of the two stays in registers, so it is the shorter
            cells.sort(key=lambda cell: cell[::-1])
        self._sums = {cell: register(unit.lanes, unit.dtype, "sums") for cell in cells}

    def step(
        self, left: Callable[[int], Any], right: Callable[[int], Any], columns: Sequence[int] = ()
    ) -> Stmt:
        """`left` gives a row's word, and `right` a vector of words. `columns` limits the step."""
        unit, statements, names = self._unit, list[Any](), dict[Any, Any]()

        def loaded(source: Callable[[int], Any], index: int) -> Expr:
            if (key := (source is left, index)) not in names:
                words = tirx.Broadcast(left(index), unit.lanes) if source is left else right(index)
                names[key] = tirx.Var("words", f"{unit.word}x{unit.lanes}")
                statements.append(tirx.Bind(names[key], words))
            return names[key]

        for (row, column), total in self._sums.items():
            if column in columns or not columns:
                words = loaded(left, row), loaded(right, column)
                statements.append(put(total, 0, unit.add_products(held(total), *words)))
        return sequence(statements)

    def around(
        self,
        steps: Stmt,
        finish: Callable[[int, int, Any], Any],
        start: Callable[[int, int], Any] | None = None,
    ) -> Stmt:
        """`start` gives each vector of sums its first value, and `finish` takes it at the end."""
        zeros, cells = tirx.Broadcast(tirx.const(0, self._unit.dtype), self._unit.lanes), self._sums
        return with_buffers(
            list(cells.values()),
            *(put(total, 0, start(*cell) if start else zeros) for cell, total in cells.items()),
            steps,
            *(finish(*cell, held(total)) for cell, total in cells.items()),
        )


def register_tile(
    unit: Multiplier,
    shape: tuple[int, int],
    steps: Sequence[Axis],
    left: Callable[[int, Point], Any],
    right: Callable[[int, Point], Any],
    finish: Callable[[int, int, Any], Any],
    start: Callable[[int, int], Any] | None = None,
    alongside: Callable[[Point], list[Any]] = lambda at: [],
) -> Stmt:
    """Sum a `RegisterTile` over `steps`. `alongside` gives more statements for each step."""
    tile = RegisterTile(unit, shape)

    def step(at: Point) -> Stmt:
        products = tile.step(lambda row: left(row, at), lambda column: right(column, at))
        return sequence([*alongside(at), products])

    return tile.around(loops(steps, {}, step), finish, start)


@dataclass(frozen=True)
class Grid:
    """Tiles over a matrix of one size. A unit of work takes a block of tiles down one strip."""

    height: int
    columns: int
    lanes: int
    rows: int  # of a tile
    vectors: int  # of a tile
    blocks: int
    prefetches: bool
    panel_vectors: int  # a strip's weights are in panels that are this wide

    @property
    def panel_width(self) -> int:
        return self.panel_vectors * self.lanes

    def place_of(self, column: int, step: Expr, panel_size: Expr | int) -> Expr:
        """Where a vector of a strip's weights lies, at a step of the sum."""
        panel, place = divmod(column, self.panel_vectors)
        return panel * panel_size + step * self.panel_width + place * self.lanes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def tiles(self) -> int:
        return math.ceil(self.height / self.rows)

    @property
    def strips(self) -> int:
        return math.ceil(self.columns / self.width)

    @property
    def block_height(self) -> int:
        """That of the largest. Blocks differ by at most one tile."""
        return math.ceil(self.tiles / self.blocks) * self.rows

    @property
    def is_tall(self) -> bool:
        """Where the height varies, such a matrix's last tile is whole, to keep the code short."""
        return self.tiles >= MANY_TILES

    @property
    def words_to_prefetch(self) -> int:
        """At each step of a block, so that its tiles fetch the next strip between them."""
        return math.ceil(self.width / (self.tiles // self.blocks)) * self.prefetches

    @property
    def lines_to_prefetch(self) -> int:
        return math.ceil(self.words_to_prefetch / WORDS_PER_LINE)

    def fits(self, unit: Multiplier, vector_registers: int) -> bool:
        operands = min(self.rows, self.vectors) + unit.spare_registers
        return self.rows * self.vectors + operands <= vector_registers and self.blocks <= self.tiles

    def cycles(self, batch: int, threads: int, in_words: bool = False) -> float:
        """Roughly what the busiest thread takes for a step of the sum, at 2 multiplies a cycle."""

        def sizes(extent: int, size: int) -> list[tuple[int, int]]:
            return [(extent // size, size), (int(extent % size > 0), extent % size)]

        def tile(rows: int, vectors: int) -> float:
            # With fewer than 8 accumulators, each multiply waits for the one before it.
            # Spreading a word of integers takes a slot from the instructions that add.
            loads = 3 * rows + vectors if in_words else rows + 2 * vectors
            return max(rows * vectors, 8, rows + vectors) / 2 + loads / 16

        columns = sizes(math.ceil(self.columns / self.lanes), self.vectors)
        whole = sum(
            a * b * tile(r, v) for a, r in sizes(self.height, self.rows) for b, v in columns
        )
        units = batch * self.blocks * self.strips
        uneven = self.block_height * self.blocks / (self.tiles * self.rows)
        return (
            batch
            * whole
            * math.ceil(units / threads)
            / units
            * min(uneven, 1 + threads / self.tiles)
        )


class Sweep:
    """A grid's tiles and blocks over a matrix whose extents may be variables.

    A matrix that is taller than the grid's gets more blocks, once those have `tallest` rows.
    """

    def __init__(self, grid: Grid, height: Expr, columns: Expr, tallest: int = 0) -> None:
        self._grid, self.height, self.columns = grid, unproved(height), unproved(columns)
        self._tiles, self.blocks = parts(height, grid.rows), long(grid.blocks)
        self.strips = parts(columns, grid.width)
        if fixed(height) is None:
            most = max(grid.block_height, tallest) // grid.rows
            rounds = parts(self._tiles, most * grid.blocks)
            self.blocks = unproved(tirx.min(rounds * grid.blocks, self._tiles))

    def tiles_of(self, block: Expr) -> tuple[list[Any], Any, Any]:
        """Statements that name a block's first tile, that tile, and the number of its tiles."""
        if fixed(self.blocks) == 1:
            return [], long(0), self._tiles
        ends = {n: tirx.truncdiv((block + n) * self._tiles, self.blocks) for n in (0, 1)}
        steps, edges = named(ends)
        return steps, edges[0], unproved(edges[1] - edges[0])

    def for_rows(self, rows: Expr | int, body: Callable[[int], Any]) -> Stmt:
        """The code for a tile of some rows."""
        is_whole = fixed(rows) is None and self._grid.is_tall
        return body(self._grid.rows) if is_whole else for_length(rows, self._grid.rows, body)

    def each_tile(self, first: Expr, count: Expr, body: Callable[[Any, Any], Any]) -> Stmt:
        """`body` gets a tile's place in its block, and its number of rows."""
        rows = self._grid.rows
        return loop(count, lambda i: part_of(first + i, self.height, rows, partial(body, i)))

    def to_prefetch(self, count: Expr | int) -> tuple[list[Any], Callable[[Any], list[Any]]]:
        """How a block of `count` tiles shares out the fetching of the next strip's weights.

        It gives statements to run first, and the words to fetch at each of the block's steps.
        """
        grid, steps, share = self._grid, list[Any](), {0: self._grid.words_to_prefetch}
        if fixed(self.height) is None and grid.prefetches:
            steps, share = named({0: parts(grid.width, count)})
        lines = range(grid.lines_to_prefetch)
        return steps, lambda progress: [progress * share[0] + n * WORDS_PER_LINE for n in lines]
