"""Weights of 4 or 8 bits and a left operand of int8, which both have a scale for each block.

A block is summed in integers. With z for the weights' zero point, it then adds
(sum(x * code) - z * sum(x)) * x's scale * the weights' scale to a total in float32.
"""

from dataclasses import replace
from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...tir.nests import Nest
from ...tir.nodes import loads_in, substituted
from ...tir.statements import Point, counter, loop, new_buffer, sequence
from .multipliers import Multiplier
from .operands import Panels, Tile
from .outline import Packing
from .product import Product
from .statements import prefetch, put, vector
from .tiles import WORDS_PER_LINE, Grid, RegisterTile

NIBBLES = 0x0F0F0F0F
BLOCKS_AHEAD = 4


class BlockPanels(Panels):
    """Two steps of 4 bits share a word. The scales and the zero points have panels of their own."""

    def __init__(self, product: Product, unit: Multiplier, grid: Grid, is_late: bool) -> None:
        assert product.blocks
        self._blocks, (self._block, _) = product.blocks, product.depth
        self._halves = 2 if self._blocks.bits == 4 and unit.group == 4 else 1
        # An instruction that takes signed weights gets them less this.
        self._shift = 128 if self._blocks.bits == 8 and unit.right == "int8" else 0
        levels = product.left.source
        *rows, depth = axes = list(map(counter, levels.shape))
        at, sums = [axis.variable for axis in rows], new_buffer(levels.shape[:-1], "int32", "sums")
        value = sums[tuple(at)] + levels[tuple(x.variable for x in axes)].astype("int32")
        adding = Nest(rows, [depth], sums, at, value, tirx.const(0, "int32"))
        # A zero point that never changes is multiplied in here, once for all columns.
        zero, self._excess = self._blocks.zero, new_buffer(sums.shape, "float32", "excess")
        factor = tirx.const(1 if loads_in(zero) else zero.value - self._shift, "float32")
        scaling = Nest(rows, [], self._excess, at, sums[tuple(at)].astype("float32") * factor)
        outline = replace(product.outline, before=[*product.outline.before, adding, scaling])
        self._excess = self._excess[tuple(product.left.indices[:-1])]
        super().__init__(replace(product, outline=outline), unit, grid, is_late)
        self._table_size = self._block.extent * self._width
        self._tables = {
            load: new_buffer([self._count * self._table_size], "float32", "table")
            for load in loads_in([self._blocks.scale, self._blocks.zero])
        }

    def _terms_per_word(self) -> int:
        return self._unit.group * self._halves

    def _word_of(self, codes: list[Expr]) -> Expr:
        group = self._unit.group
        word = self._unit.word_of([code - self._shift for code in codes[:group]])
        return word | self._unit.word_of(codes[group:]) << 4 if codes[group:] else word

    def packings(self, threads: int) -> list[Packing]:
        def fill(load: Expr, point: Point, panel: Expr) -> Stmt:
            def element(block: Expr, place: Expr) -> Stmt:
                variable, extent = self.product.column
                column = tirx.min(panel * self._width + place, extent - 1)
                value = substituted(load, point | {self._block.variable: block, variable: column})
                start = self._number_of(point, panel) * self._table_size
                return put(self._tables[load], start + block * self._width + place, value)

            return loop(self._block.extent, lambda i: loop(self._width, partial(element, i)))

        tables = self._tables.items()
        own = [self._packing(x.source, table, partial(fill, x), threads) for x, table in tables]
        return [*super().packings(threads), *own]

    def sums(self, tile: Tile) -> Stmt:
        lanes, (variable, words) = self._unit.lanes, self._steps[-1]
        first = self._first_of(tile.rows[0], tile.strip) * self._table_size

        def spread(value: Expr) -> Expr:
            return tirx.Broadcast(value, lanes)

        def block(index: Expr) -> Stmt:
            registers = RegisterTile(self._unit, (len(tile.rows), tile.vectors))

            def step(word: Expr) -> Stmt:
                place, steps = index * words + word, []
                for half in range(self._halves):
                    at = {self._block.variable: index, variable: word * self._halves + half}
                    right = partial(self._half, tile, place, half)
                    steps.append(registers.step(partial(self._left, tile, at), right))
                return sequence([*tile.fetch(place), *steps])

            def place_of(column: int, ahead: int = 0) -> Expr:
                return first + self._grid.place_of(column, index + ahead, self._table_size)

            def of_column(value: Expr, column: int) -> Expr:
                table = self._tables.get(value)
                return spread(value) if table is None else vector(table, place_of(column), lanes)

            def add(row: int, column: int, sums: Expr) -> Stmt:
                at, (totals, place) = (
                    tile.rows[row] | {self._block.variable: index},
                    tile.totals(row, column),
                )
                excess = spread(substituted(self._excess, at))
                if (zero := self._blocks.zero) in self._tables:
                    excess *= of_column(zero, column) - spread(tirx.const(self._shift, "float32"))
                net = self._unit.in_32_bits(sums).astype(f"float32x{lanes}") - excess
                scale = of_column(self._blocks.scale, column)
                scale *= spread(substituted(self._blocks.left_scale, at))
                return put(totals, place, vector(totals, place, lanes) + net * scale)

            lines = range(0, tile.vectors, max(1, WORDS_PER_LINE // lanes))
            tables = self._tables.values()
            early = [prefetch(each[place_of(x, BLOCKS_AHEAD)]) for each in tables for x in lines]
            return sequence([*early, registers.around(loop(words, step), add)])

        zeros = spread(tirx.const(0, "float32"))
        cells = ((row, column) for row in range(len(tile.rows)) for column in range(tile.vectors))
        cleared = (put(*tile.totals(*cell), zeros) for cell in cells)
        return sequence([*cleared, loop(self._block.extent, block)])

    def _half(self, tile: Tile, step: Expr, half: int, column: int) -> Expr:
        words, lanes = self._words(tile, step, column), self._unit.lanes
        if self._halves == 1:
            return words
        shift, mask = (tirx.Broadcast(tirx.const(x, "int32"), lanes) for x in (4 * half, NIBBLES))
        return words >> shift & mask
