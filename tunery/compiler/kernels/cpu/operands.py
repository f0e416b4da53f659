"""A product's operands, in the form in which its instruction takes them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...tir.nests import Axis, Nest, volume_of
from ...tir.nodes import fixed, loads_in, long, substituted
from ...tir.outline import folded, runs_along
from ...tir.statements import (
    Point,
    counter,
    loop,
    loops,
    new_buffer,
    parts,
    position_at,
    sequence,
    unproved,
)
from .multipliers import Multiplier
from .outline import Packing
from .product import Product
from .statements import each_in_vectors, in_tasks, part_of, put, transposed_copy, vector
from .tiles import Grid, RegisterTile


def with_left_in_words(product: Product, unit: Multiplier) -> Product:
    """The left operand gets a copy, unless it has the instruction's dtype and lies in words."""
    outline, load, depth = product.outline, product.left, product.depth[-1].extent
    if product.dtypes[0] == (unit.term or unit.dtype):
        if unit.group == 1:
            return product
        is_whole = int(depth) % unit.group == 0 and product.word_axis == len(load.indices) - 1
        # TVM keeps a temporary bfloat16 tensor in float32.
        if is_whole and (unit.term != "bfloat16" or outline.is_argument(load.source)):
            return product
    axes = list(map(counter, load.source.shape))
    value = load.source[tuple(axis.variable for axis in axes)]
    if producer := outline.producer_of(load.source):
        value = folded(value, producer)
    value, indices = unit.code_of(value), list(load.indices)
    if offset := unit.offset_for(product.dtypes[0]):
        value += offset
    if unit.group > 1 and (place := product.word_axis) is not None:
        last, extent = axes.pop(place)
        axes.append(Axis(last, parts(extent, unit.group) * unit.group))
        indices.append(indices.pop(place))
        if int(depth) % unit.group:
            value = tirx.if_then_else(last < depth, value, 0)
    kind = "uint16" if unit.term == "bfloat16" else unit.term or unit.dtype
    terms = new_buffer([axis.extent for axis in axes], kind, "terms")
    copy = Nest(axes, [], terms, [axis.variable for axis in axes], value.astype(kind))
    outline = replace(outline, before=[*outline.before, copy])
    return replace(product, outline=outline, left=terms[tuple(indices)])


def left_word(product: Product, unit: Multiplier, at: Point) -> Expr:
    """After `with_left_in_words`. The point counts the sum's last axis in words."""
    last = product.depth[-1].variable
    load = substituted(product.left, at | {last: at[last] * unit.group})
    if unit.group == 1:
        return load
    *indices, first = load.indices
    terms = load.source[(*indices, tirx.Ramp(first, long(1), unit.group))]
    if str(load.ty.dtype) == "bfloat16":  # or TVM would widen them first
        terms = tirx.reinterpret(f"uint16x{unit.group}", terms)
    return tirx.reinterpret("int32", terms)


class Tile(NamedTuple):
    """What the panels need to know, to sum a tile."""

    rows: list[Point]  # each with its batch
    vectors: int
    strip: Expr
    totals: Callable[[int, int], tuple[Any, Any]]  # a buffer and a place, by row and vector
    fetch: Callable[[Any], list[Any]]  # prefetches, from a panel's step


class Panels:
    """The right operand. A panel has some columns' words for each step of the sum.

    It ends with the sums' first values, if the left terms have an offset.
    """

    def __init__(self, product: Product, unit: Multiplier, grid: Grid, is_late: bool) -> None:
        """If `is_late`, there is only the panel that is in use."""
        self.offset = unit.offset_for(product.dtypes[0])
        self.product = with_left_in_words(product, unit)
        self._unit, self._grid, self._is_late = unit, grid, is_late
        *outer, (variable, extent) = product.depth
        self._steps = [*outer, Axis(variable, parts(extent, self._terms_per_word()))]
        self.length, self._width = unproved(volume_of(self._steps)), grid.panel_width
        self.size = (self.length + int(bool(self.offset))) * self._width
        self._each = [*product.batch, counter(parts(product.column.extent, self._width))]
        self._count = 1 if is_late else volume_of(self._each)
        self.buffer = new_buffer([self._words_in_all()], unit.word, "panels")

    def _terms_per_word(self) -> int:
        return self._unit.group

    def _words_in_all(self) -> Expr:
        return self._count * self.size

    def packings(self, threads: int) -> list[Packing]:
        weights = loads_in(self.product.right)[0].source
        return [self._packing(weights, self.buffer, self.fill, threads)]

    def _packing(self, source: Any, packed: Any, fill: Callable[..., Any], threads: int) -> Packing:
        index = self._each[-1].variable
        statement = in_tasks(self._each, threads, lambda at: fill(at, at[index]))
        return self.product.outline.packing(source, packed, statement)

    def _number_of(self, point: Point, panel: Expr) -> Expr:
        at = point | {self._each[-1].variable: panel}
        return long(0) if self._is_late else position_at(self._each, at)

    def _first_of(self, point: Point, strip: Expr) -> Expr:
        """The number of a strip's first panel."""
        return self._number_of(point, strip * (self._grid.width // self._width))

    def start_of(self, point: Point, strip: Expr) -> Expr:
        return self._first_of(point, strip) * self.size

    def _codes(self, point: Point) -> list[Expr]:
        """Those of the terms in one word. Past the end of the sum they are zero."""
        count, (variable, extent) = self._terms_per_word(), self.product.depth[-1]
        places = [point[variable] * count + i for i in range(count)]
        terms = (substituted(self.product.right, point | {variable: each}) for each in places)
        codes = list(map(self._unit.code_of, terms))
        for i in range((fixed(extent) or 0) % count or count, count):
            codes[i] = tirx.if_then_else(places[i] < extent, codes[i], 0)
        return codes

    def _word_of(self, codes: list[Expr]) -> Expr:
        return self._unit.word_of(codes)

    def fill(self, point: Point, panel: Expr) -> Stmt:
        """Pack one panel, with zeros past the last column."""
        product, unit, width = self.product, self._unit, self._width
        start, (last, depth) = self._number_of(point, panel) * self.size, self._steps[-1]
        firsts = start + self.length * width

        def codes_at(at: Point, column: Expr) -> list[Expr]:
            return self._codes(at | {product.column.variable: panel * width + column})

        def place(at: Point, column: Expr | int) -> Expr:
            return start + position_at(self._steps, at) * width + column

        def store(at: Point, column: Expr) -> Stmt:
            codes, first = codes_at(at, column), firsts + column
            steps = [put(self.buffer, place(at, column), self._word_of(codes))]
            if self.offset:
                excess = sum(codes) * self.offset
                steps.append(put(self.buffer, first, self.buffer[first] - excess))
            return sequence(steps)

        def fill(columns: Any) -> Stmt:
            def turned(at: Point) -> Stmt:
                return transposed_copy(
                    *(columns, depth, unit.lanes, unit.word),
                    lambda column, k: codes_at(at | {last: k}, column)[0],
                    lambda column, k, x: put(self.buffer, place(at | {last: k}, column), x),
                )

            def row(at: Point) -> Stmt:
                return each_in_vectors(columns, unit.lanes, partial(store, at))

            def padding(at: Point) -> Stmt:
                return self._zeros(place(at, columns), width - columns)

            is_across = unit.group == 1 and not runs_along(product.right, product.column.variable)
            if is_across and fixed(columns) and runs_along(product.right, last):
                copy = loops(self._steps[:-1], point, turned)
            else:
                copy = loops(self._steps, point, row)
            return sequence([copy, loops(self._steps, point, padding)])

        cleared = self._zeros(firsts, width if self.offset else 0)
        return sequence([cleared, part_of(panel, unproved(product.column.extent), width, fill)])

    def _zeros(self, start: Expr, count: Any) -> Stmt:
        zero = tirx.const(0, self._unit.word)
        return loop(count, lambda i: put(self.buffer, start + i, zero))

    def _words(self, tile: Tile, step: Expr, column: int) -> Expr:
        place = self.start_of(tile.rows[0], tile.strip)
        place += self._grid.place_of(column, step, self.size)
        return vector(self.buffer, place, self._unit.lanes)

    def _left(self, tile: Tile, at: Point, row: int) -> Expr:
        return left_word(self.product, self._unit, tile.rows[row] | at)

    def sums(self, tile: Tile) -> Stmt:
        registers = RegisterTile(self._unit, (len(tile.rows), tile.vectors))

        def step(at: Point) -> Stmt:
            place = position_at(self._steps, at)
            products = registers.step(
                partial(self._left, tile, at), partial(self._words, tile, place)
            )
            return sequence([*tile.fetch(place), products])

        return registers.around(
            self._with_corrections(tile, registers, loops(self._steps, {}, step)),
            lambda row, column, x: put(*tile.totals(row, column), x),
            (lambda _, column: self._words(tile, self.length, column)) if self.offset else None,
        )

    def _with_corrections(self, tile: Tile, registers: RegisterTile, steps: Stmt) -> Stmt:
        return steps
