"""A product or a convolution on a warp's matrix instructions, for extents of any size.

Tiles are filled with zeros past an operand's ends, so any extents will do. The output's tiles are
visited in bands, so that blocks which run together share operands in the L2 cache. A long sum with
a small output is divided among blocks, and a second kernel adds the parts in a fixed order. No
kernel uses atomics, so every run gives the same result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import tirx

from ...tir.nests import Axis
from ...tir.nodes import fixed, loads_in, substituted, uses
from ...tir.outline import DeclinedError, Outline, read_nests, sum_of_products, with_simple_indices
from ...tir.statements import Point, when
from . import ptx
from .matrix_operands import Copy, Operand, narrow_value, operand_of, readable, split_groups
from .matrix_results import Results, share_of, whole_body
from .matrix_warps import SIDE, Feed, Tile, Warp, pipeline, tile_of
from .statements import (
    allocated,
    divided,
    filled,
    in_order,
    is_multiple,
    kernel,
    opaque,
    opaque_point,
    parts_of,
    point_at,
    registers,
    size_of,
    small,
    unrolled,
)


@dataclass(frozen=True)
class MatrixProduct:
    """out[batch, rows, columns] = the sum of left[batch, rows] * right[batch, columns]."""

    outline: Outline
    axes: list[Axis]  # of the output, in its order
    meanings: Point  # the main nest's variables, in terms of those
    batch: list[Axis]
    left: Operand
    right: Operand
    copies: tuple[Copy, ...] = ()

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.left.dtype, self.right.dtype

    @property
    def shape(self) -> tuple[Any, Any, Any]:
        return size_of(self.left.lines), size_of(self.right.lines), size_of(self.left.depth)

    def for_reader(self, suits: Callable[[Operand], bool]) -> "MatrixProduct":
        """With a copy in place of each operand that does not suit."""
        pair = self.left, self.right
        # A copy of int4 is widened, so either both have one or neither does.
        has_nibbles = all(map(suits, pair))
        (left, first), (right, second) = (
            readable(each, lambda x: suits(x) and (has_nibbles or x.bits > 4)) for each in pair
        )
        return replace(self, left=left, right=right, copies=(*first, *second))

    def results(self, parts: int) -> Results:
        return Results(
            self.outline, self.axes, self.meanings, ptx.sum_dtype(self.left.dtype), parts
        )

    def body(self, kind: type[Warp], results: Results, main: Any) -> Any:
        workspaces = [*(copy.buffer for copy in self.copies), *results.workspaces]
        copying = (copy.written(kind.move) for copy in self.copies)
        return whole_body(self.outline, workspaces, *copying, main, results.joined())


def read_product(function: Any) -> MatrixProduct:
    nests = read_nests(function)
    nest = sum_of_products(nests)
    outline, values = Outline.around(function, nests, nest), nest.factors() or ()
    axes, meanings = split_groups(nest.spatial, list(values))
    factors = [
        with_simple_indices(substituted(narrow_value(each), meanings), axes + nest.reduced)
        for each in values
    ]
    _check_dtypes(str(nest.buffer.dtype), *(str(each.ty.dtype) for each in factors))
    if any(loads_in(load.indices) for load in loads_in(factors)):
        raise DeclinedError("an operand is gathered by indices from another tensor")

    def own(factor: Any, other: Any) -> list[Axis]:
        return [a for a in axes if uses(factor, a.variable) and not uses(other, a.variable)]

    # The columns run along the output.
    inner = [axis.variable for axis in nest.spatial if outline.stores_along(axis.variable)]
    if any(uses([meanings[v] for v in inner], a.variable) for a in own(*factors)):
        factors.reverse()
    rows, columns = own(*factors), own(*factors[::-1])
    if not rows or not columns:
        raise DeclinedError("it has a single row or column, which would leave matrix units idle")
    batch = [axis for axis in axes if not any(axis is each for each in rows + columns)]

    def operands(last: Axis) -> list[Operand]:
        depth = [*(axis for axis in nest.reduced if axis is not last), last]
        sides = zip(factors, (rows, columns), strict=True)
        return [operand_of(outline, value, batch, lines, depth) for value, lines in sides]

    def merit(pair: list[Operand]) -> tuple[bool, ...]:
        """The sum's last axis should give whole vectors, as a convolution's channels do."""
        is_whole = is_multiple(pair[0].depth[-1].extent, pair[0].per_vector)
        return is_whole, any(each.runs_along(each.depth) for each in pair)

    left, right = max(map(operands, nest.reduced[::-1]), key=merit)
    return MatrixProduct(outline, axes, meanings, batch, left, right)


def _check_dtypes(total: str, left: str, right: str) -> None:
    is_known = {left, right} <= ptx.TYPES.keys()
    is_alike = left == right or {left, right} == {"int8", "uint8"}
    if not (is_known and is_alike and total in (ptx.sum_dtype(left), "float16", "bfloat16")):
        raise DeclinedError(f"no matrix instruction sums {left} times {right} in {total}")


def banded(tile: Any, down: Any, across: Any, band: int, bindings: list[Any]) -> tuple[Any, Any]:
    """A tile's row and column. Tiles go down each band of rows first, to share the L2 cache."""
    if band == 1 or fixed(down) == 1:
        row, column = divided(tile, across)
    else:
        number, place = (opaque(each, bindings) for each in divided(tile, band * across))
        is_even = isinstance(down, int) and down % band == 0
        height = band if is_even else opaque(tirx.min(small(down) - number * band, band), bindings)
        column, row = divided(place, height)
        row += number * band
    return opaque(row, bindings), opaque(column, bindings)


class WarpTiling(NamedTuple):
    """What the search chooses. Every value gives a right kernel at every size."""

    row_warps: int
    column_warps: int
    height: int  # of one warp's sums, in squares
    width: int
    steps: int  # of one stage
    stages: int
    band: int
    parts: int  # of each sum, which as many blocks share

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_warps * self.height * SIDE, self.column_warps * self.width * SIDE

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps

    def shared_bytes(self, kind: type[Warp]) -> int:
        tiles = self.stages * sum(self.shape) * self.steps * ptx.STEP_BYTES
        return max(tiles, self.warps * kind.SCRATCH_BYTES)


def write_product(product: MatrixProduct, kind: type[Warp], tiling: WarpTiling) -> Any:
    """The function's whole body."""
    product = product.for_reader(kind.suits)
    operands, results = (product.left, product.right), product.results(tiling.parts)
    (rows, columns, depth), (tall, wide) = product.shape, tiling.shape
    tiles = [tile_of(*pair, tiling.steps) for pair in zip(operands, tiling.shape, strict=True)]
    down, across, threads = parts_of(rows, tall), parts_of(columns, wide), tiling.warps * kind.LANES
    along = product.right.lines[-1]
    length = results.run_length(kind, along)

    def body(block: Any, thread: Any) -> Any:
        warp, bindings = kind(product.dtypes, thread), list[Any]()
        setup = warp.setup(tiling.shared_bytes(kind))
        outer, tile = (opaque(each, bindings) for each in divided(block, down * across))
        member, part = divided(outer, tiling.parts)
        batch = opaque_point(product.batch, member, bindings)
        row, column = banded(tile, down, across, tiling.band, bindings)
        first, count = share_of(parts_of(depth, tiles[0].terms), tiling.parts, part, bindings)
        own_row, own_column = divided(warp.number, tiling.column_warps)
        corner = own_row * tiling.height * SIDE, own_column * tiling.width * SIDE
        squares = tiling.height, tiling.width
        sums = registers(kind.CELLS * squares[0] * squares[1], results.partial.dtype, "sums")

        def corners(turn: Any) -> list[tuple[Point, Any, Any]]:
            term = (first + turn) * tiles[0].terms
            return [(batch, row * tall, term), (batch, column * wide, term)]

        def finish(y: Any, x: Any, total: Callable[[Any], Any]) -> Any:
            y, x = row * tall + corner[0] + y, column * wide + corner[1] + x
            point = batch | point_at(product.left.lines, y) | point_at(product.right.lines, x)
            run = results.store_run(warp, part, point, along, length, total)
            return when(tirx.all(y < rows, x < columns), run)

        def work(_: Any, starts: list[Any]) -> Any:
            return _multiply_stage(
                warp, sums, squares, list(zip(tiles, starts, corner, strict=True))
            )

        feeds = [Feed(warp, threads, *pair) for pair in zip(operands, tiles, strict=True)]
        return in_order(
            setup,
            *bindings,
            allocated(sums),
            filled(sums, 0),
            pipeline(warp, feeds, tiling.stages, count, corners, work),
            warp.each_run(sums, squares, 0, length, finish),
        )

    blocks = size_of(product.batch) * tiling.parts * down * across
    return product.body(kind, results, kernel(blocks, threads, body))


def _multiply_stage(
    warp: Warp, sums: Any, squares: tuple[int, int], sides: list[tuple[Tile, Any, Any]]
) -> Any:
    """Each of `sides` is a tile, its address, and this warp's first line in it."""
    (height, width), (left, right) = squares, (warp.fragments(n, "fragments") for n in squares)

    def step(number: Any) -> Any:
        def load(side: int) -> Any:
            (tile, start, line), to = sides[side], (left, right)[side]
            return unrolled(
                squares[side],
                lambda i: warp.load((to, i), tile, start, line + i * SIDE, number, bool(side)),
            )

        def row(y: Any) -> Any:
            return unrolled(
                width, lambda x: warp.multiply((sums, y * width + x), (left, y), (right, x))
            )

        return in_order(load(0), load(1), unrolled(height, row))

    return in_order(allocated(left, right), unrolled(sides[0][0].steps, step))
