"""A 3 by 3 convolution by Winograd's method, which needs up to four times fewer multiplies.

Each square patch of the input and each filter are transformed, their elements are multiplied as
that many independent matrices, and the sums are transformed into a square of the output.

The transforms would spread a NaN or an infinity over a whole square, so any result that is not
finite is computed again by a direct sum.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...tir.nests import volume_of
from ...tir.nodes import fixed, long, substituted
from ...tir.scalars import is_not_finite
from ...tir.statements import (
    Point,
    counter,
    loop,
    loops,
    named,
    new_buffer,
    point_at,
    position_at,
    sequence,
    unproved,
    when,
    with_buffers,
)
from . import multipliers
from .convolution import Convolution
from .machine import Cpu
from .outline import Written
from .statements import (
    across_lanes,
    each_in_vectors,
    held,
    in_tasks,
    in_vectors,
    load_lanes,
    part_of,
    prefetch,
    put,
    register,
    transposed_copy,
    vector,
)
from .tiles import Grid, Sweep, register_tile
from .winograd_transforms import WINDOW, matrices, transformed

ZERO = tirx.const(0, "float32")


class WinogradWriter:
    """The grid's rows are squares of the output.

    The transforms would spread one NaN or infinity over a whole square. So a unit of work whose
    results are not all finite computes them again directly, from a plain copy of the filters.
    """

    def __init__(self, convolution: Convolution, side: int, grid: Grid, cpu: Cpu) -> None:
        self._conv, self._side, self._grid, self._cpu = convolution, side, grid, cpu
        self._product, self._outline = convolution.product, convolution.product.outline
        self._data, self._filter, self._output = matrices(side)
        self._span = side + WINDOW - 1
        self._cells, self._channels = self._span**2, int(convolution.channel.extent)
        self._squares = convolution.squares(side)
        self._sweep = Sweep(grid, volume_of(self._squares), long(grid.columns))
        self._panel_size = self._channels * grid.panel_width
        # Each panel has all the elements of a patch in turn. The plain filters come after those.
        self._panel_count = math.ceil(grid.columns / grid.panel_width)
        size = (self._cells + WINDOW**2) * self._panel_count * self._panel_size
        self._panels = new_buffer([size], "float32", "panels")
        # One vector more keeps the rows of a tile out of one set of the cache.
        self._pitch = self._cells * self._channels + grid.lanes
        self._patches = new_buffer([grid.block_height * self._pitch], "float32", "patches")
        self._sums = new_buffer([grid.block_height * self._cells * grid.width], "float32", "sums")
        self._results = new_buffer([side * side * grid.width], "float32", "results")

        self._pixel, images = convolution.pixel, volume_of(convolution.images)
        self._copy_in = self._copy_out = None
        reads_in_place, writes_in_place = convolution.are_channels_last
        if not reads_in_place:
            height, width = (extent + WINDOW - 1 for extent in convolution.size)
            self._copy_in = new_buffer([images, height, width, self._channels], "float32", "input")
        if not writes_in_place:
            self._copy_out = new_buffer([images, *convolution.size, grid.columns], "float32", "out")

    def written(self) -> Written:
        def over(
            first: Expr | int, second: Expr | int, body: Callable[..., Any], *rest: Any
        ) -> Stmt:
            outer, inner = counter(first), counter(second)

            def unit(at: Point, *is_first: Any) -> Stmt:
                return body(at[outer.variable], at[inner.variable], *is_first)

            return in_tasks([outer, inner], self._cpu.threads, unit, *rest)

        strips, scratch = self._grid.strips, [self._patches, self._sums, self._results]
        steps = [over(self._sweep.blocks, strips, self._work, scratch, True)]
        if (copy := self._copy_in) is not None:
            steps = [tirx.AllocBuffer(copy), over(*copy.shape[:2], self._channels_last), *steps]
        if (copy := self._copy_out) is not None:
            steps = [tirx.AllocBuffer(copy), *steps, over(*copy.shape[:2], self._channels_back)]
        fill = over(self._panel_count, self._channels, self._fill)
        packing = self._outline.packing(self._product.right.source, self._panels, fill)
        return self._outline.written(sequence(steps), self._cpu, [packing])

    def _fill(self, panel: Expr, channel: Expr) -> Stmt:
        """Copy one channel's filters into a panel, and transform them."""
        grid, conv, panels = self._grid, self._conv, self._panels

        row = channel * grid.panel_width

        def column(place: Expr) -> Stmt:
            wanted = panel * grid.panel_width + place
            point = {self._product.column.variable: tirx.min(wanted, grid.columns - 1)}
            point[conv.channel.variable] = channel

            def tap(at: Point) -> Stmt:
                index = self._plain_at(position_at(conv.taps, at), panel) + row + place
                return put(panels, index, substituted(self._product.right, at))

            return loops(conv.taps, point, tap)

        def transform(chunk: Expr) -> Stmt:
            start = row + chunk * grid.lanes

            def read(down: int, across: Expr, lane: Expr) -> Expr:
                return panels[self._plain_at(down * WINDOW + across, panel) + start + lane]

            def write(down: int, across: int, value: Expr) -> Stmt:
                return put(panels, self._panel_at(down * self._span + across, panel) + start, value)

            return transformed(self._filter, grid.lanes, read, write)

        return sequence([loop(grid.panel_width, column), loop(grid.panel_vectors, transform)])

    def _panel_at(self, cell: Expr | int, panel: Expr) -> Expr:
        return (panel * self._cells + cell) * self._panel_size

    def _plain_at(self, tap: Expr | int, panel: Expr) -> Expr:
        return (self._panel_count * self._cells + panel * WINDOW**2 + tap) * self._panel_size

    def _source(self, image: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        """An element of the padded input, from where the function has it."""
        conv = self._conv
        point = point_at(conv.images, image) | {conv.channel.variable: channel}
        point |= {axis.variable: long(0) for axis in conv.taps}
        point |= {conv.pixels[0].variable: y, conv.pixels[1].variable: x}
        return substituted(self._pixel, point)

    def _input(self, image: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        if self._copy_in is None:
            return self._source(image, y, x, channel)
        return self._copy_in[image, y, x, channel]

    def _channels_last(self, image: Expr, y: Expr) -> Stmt:
        """The columns of a row that are not padding are transposed as vectors."""
        assert self._copy_in is not None
        width, channels = map(int, self._copy_in.shape[2:])
        first, end = self._unpadded(width)

        def edge(x: int) -> Stmt:
            return loop(channels, lambda c: write(c, x, self._source(image, y, long(x), c)))

        def write(channel: Expr, x: Expr | int, value: Expr) -> Stmt:
            return tirx.BufferStore(self._copy_in, value, [image, y, long(x), channel])

        middle = transposed_copy(
            *(channels, end - first, self._grid.lanes, "float32"),
            lambda channel, x: self._source(image, y, x + first, channel),
            lambda channel, x, value: write(channel, x + first, value),
        )
        return sequence([middle, *map(edge, [*range(first), *range(end, width)])])

    def _unpadded(self, width: int) -> tuple[int, int]:
        """The run of columns that a middle row reads from the input. It only affects the speed."""
        analyzer, y = tvm.sym.Analyzer(), long(self._conv.size[0] // 2 + 1)
        values = (
            analyzer.simplify(self._source(long(0), y, long(x), long(0))) for x in range(width)
        )
        read = [x for x, value in enumerate(values) if not isinstance(value, tirx.FloatImm)]
        return (read[0], read[-1] + 1) if read else (0, width)

    def _channels_back(self, image: Expr, y: Expr) -> Stmt:
        copy = self._copy_out
        assert copy is not None
        return transposed_copy(
            *(int(copy.shape[2]), self._grid.columns, self._grid.lanes, "float32"),
            lambda x, column: copy[image, y, x, column],
            lambda x, column, total: self._finished(image, y, x, column, total),
        )

    def _finished(self, image: Expr, y: Expr, x: Expr, column: Expr, total: Expr) -> Stmt:
        point = point_at(self._conv.images, image) | {self._product.column.variable: column}
        point |= {self._conv.pixels[0].variable: y, self._conv.pixels[1].variable: x}
        return self._outline.finish(point, total)

    def _output_at(self, image: Expr, y: Expr, x: Expr, column: Expr, total: Expr) -> Stmt:
        if self._copy_out is None:
            return self._finished(image, y, x, column, total)
        return tirx.BufferStore(self._copy_out, total, [image, y, x, column])

    def _work(self, block: Expr, strip: Expr, is_first: Expr) -> Stmt:
        grid = self._grid
        bounds, first, count = self._sweep.tiles_of(block)
        top = first * grid.rows
        height = unproved(tirx.min(count * grid.rows, self._sweep.height - top))

        def each_square(body: Callable[[Any, Any, Any, Any], Any]) -> Stmt:
            """`body` gets a square's place in the block, its image, and its corner."""

            def square(place: Expr) -> Stmt:
                axes = [counter(volume_of(self._conv.images)), *self._squares[-2:]]
                names, point = named(point_at(axes, top + place))
                image, row, column = (point[axis.variable] for axis in axes)
                return sequence([*names, body(place, image, row * self._side, column * self._side)])

            return loop(height, square)

        def strip_of(columns: int) -> Stmt:
            sharing, to_fetch = self._sweep.to_prefetch(count)

            def products(cell: Expr) -> Stmt:
                tile = partial(self._multiply, strip, cell, columns, to_fetch)
                return self._sweep.each_tile(first, count, tile)

            return sequence(
                [
                    *sharing,
                    loop(self._cells, products),
                    each_square(lambda *at: self._square(strip, columns, *at)),
                ]
            )

        # A thread's later units in the same block find its patches ready.
        patches = when(tirx.any(is_first, tirx.EQ(strip, long(0))), each_square(self._patch))
        return sequence([*bounds, patches, part_of(strip, grid.columns, grid.width, strip_of)])

    def _patch(self, place: Expr, image: Expr, y: Expr, x: Expr) -> Stmt:
        height, width = self._conv.size

        def chunk(start: Expr, lanes: int) -> Stmt:
            def read(row: int, across: Expr, lane: Expr) -> Expr:
                value = self._input(image, y + row, x + across, start + lane)
                for first, step, extent in ((y, row, height), (x, across, width)):
                    # The last square may hang over.
                    rest = 1 if fixed(extent) is None else int(extent) % self._side
                    if rest and not (isinstance(step, int) and step < rest + WINDOW - 1):
                        value = tirx.if_then_else(first + step < extent + WINDOW - 1, value, ZERO)
                return value

            def write(row: int, across: int, value: Expr) -> Stmt:
                cell = row * self._span + across
                return put(
                    self._patches, place * self._pitch + cell * self._channels + start, value
                )

            return transformed(self._data, lanes, read, write)

        return in_vectors(self._channels, self._grid.lanes, chunk)

    def _multiply(
        self, strip: Expr, cell: Expr, columns: int, to_fetch: Any, place: Expr, rows: Any
    ) -> Stmt:
        """One tile of a block, for one element of the patches."""
        grid, lanes, channel = self._grid, self._grid.lanes, self._conv.channel.variable
        count, pitch = grid.vectors // grid.panel_vectors, self._cells * self._panel_size
        panel, top = self._panel_at(cell, strip * count), place * grid.rows

        def left(row: int, at: Point) -> Expr:
            return self._patches[(top + row) * self._pitch + cell * self._channels + at[channel]]

        def right(column: int, at: Point) -> Expr:
            return vector(self._panels, panel + grid.place_of(column, at[channel], pitch), lanes)

        def finish(row: int, column: int, total: Expr) -> Stmt:
            start = ((top + row) * self._cells + cell) * grid.width
            return put(self._sums, start + column * lanes, total)

        def fetch(at: Point) -> list[Stmt]:
            """The next element's weights, in each panel of the strip."""
            ahead = to_fetch(place * self._channels + at[channel])[::count]
            starts = [panel + self._panel_size + each * pitch for each in range(count)]
            return [prefetch(self._panels[at + word // count]) for at in starts for word in ahead]

        def tile(height: int) -> Stmt:
            unit, shape = multipliers.plain("float32", lanes), (height, math.ceil(columns / lanes))
            return register_tile(
                unit, shape, [self._conv.channel], left, right, finish, None, fetch
            )

        return self._sweep.for_rows(rows, tile)

    def _square(
        self, strip: Expr, columns: int, place: Expr, image: Expr, y: Expr, x: Expr
    ) -> Stmt:
        """Transform one square's sums, and store it."""
        grid, side, lanes, results = self._grid, self._side, self._grid.lanes, self._results
        # Only finite numbers have a finite sum.
        check = register(lanes, "float32", "check")

        def transform(chunk: Expr) -> Stmt:
            def read(row: int, across: Expr, lane: Expr) -> Expr:
                cell = place * self._cells + row * self._span + across
                return self._sums[cell * grid.width + chunk * lanes + lane]

            def write(row: int, across: int, value: Expr) -> Stmt:
                start = (row * side + across) * grid.width + chunk * lanes
                noted = put(check, 0, held(check) + vector(results, start, lanes))
                return sequence([put(results, start, value), noted])

            return transformed(self._output, lanes, read, write)

        def each_pixel(body: Callable[[Any, Any, Any], Any]) -> Stmt:
            rows, across = (
                long(side)
                if fixed(extent % side) == 0
                else unproved(tirx.min(extent - first, side))
                for extent, first in zip(self._conv.size, (y, x), strict=True)
            )
            return loop(
                rows,
                lambda i: loop(across, lambda j: body((i * side + j) * grid.width, y + i, x + j)),
            )

        def directly(start: Expr, row: Expr, across: Expr) -> Stmt:
            def step(at: Point) -> Stmt:
                i, j, channel = (at[a.variable] for a in (*self._conv.taps, self._conv.channel))
                pixel = self._input(image, row + i, across + j, channel)

                def added(k: Expr) -> Stmt:
                    column, width = strip * grid.width + k, grid.panel_width
                    panel = self._plain_at(i * WINDOW + j, column // width)
                    weight = self._panels[panel + channel * width + column % width]
                    return put(results, start + k, results[start + k] + pixel * weight)

                return loop(columns, added)

            cleared = loop(columns, lambda k: put(results, start + k, ZERO))
            return sequence([cleared, loops([*self._conv.taps, self._conv.channel], {}, step)])

        def finish(start: Expr, row: Expr, across: Expr) -> Stmt:
            def element(k: Expr) -> Stmt:
                return self._output_at(
                    image, row, across, strip * grid.width + k, results[start + k]
                )

            return each_in_vectors(columns, lanes, element)

        return with_buffers(
            [check],
            load_lanes(check, lambda _: ZERO),
            loop(math.ceil(columns / lanes), transform),
            when(is_not_finite(across_lanes(held(check))), each_pixel(directly)),
            each_pixel(finish),
        )
