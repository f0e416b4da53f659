"""A product in which each row names the matrix that it is multiplied by."""

from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import PrimFunc, Stmt

from ...tir.nests import Axis, is_ranged
from ...tir.nodes import loads_in, long, substituted, uses
from ...tir.outline import DeclinedError, read_nests
from ...tir.statements import Point, loop, new_buffer, sequence, with_buffers
from .machine import Cpu
from .multipliers import Multiplier
from .panels import ProductWriter
from .product import Product, product_among
from .statements import each_part, part_of, put
from .tiles import Grid


def read_expert_product(function: PrimFunc) -> tuple[Product, Any]:
    """The product of every row with every expert, and the load that gives a row's own."""
    nests = read_nests(function)
    found = [
        (nest, load.source.shape[axis], choice)
        for nest in nests
        for load in loads_in(nest.value)
        for axis, index in enumerate(load.indices)
        if isinstance(choice := getattr(index, "value", index), tvm.ir.TensorLoad)
    ]
    if len(found) != 1 or loads_in(found[0][2].indices):
        raise DeclinedError("no tensor of indices picks each row's matrix")
    [(nest, count, choice)] = found
    if is_ranged(function):
        raise DeclinedError("its sizes vary")
    expert = Axis(tirx.Var("expert", "int64"), long(count))

    def of_every_expert(load: Expr) -> Expr:
        indices = (expert.variable if loads_in(index) else index for index in load.indices)
        return load.source[tuple(indices)]

    whole = replace(
        nest, value=tvm_ffi.structural_map(nest.value, (tvm.ir.TensorLoad, of_every_expert))
    )
    product = product_among(function, [whole if n is nest else n for n in nests])
    is_by_row = len(product.rows) == 1 and uses(choice, product.rows[0].variable)
    others = [product.column, *product.depth]
    if not is_by_row or product.batch or any(uses(choice, axis.variable) for axis in others):
        raise DeclinedError("its indices do not pick one matrix for each row")
    if uses(product.left, expert.variable) or not isinstance(product.right, tvm.ir.TensorLoad):
        raise DeclinedError("its indices pick rows, and not matrices")
    return replace(product, batch=[expert]), choice


class ExpertWriter(ProductWriter):
    """The rows are first listed by expert, so that each expert's weights are read only once."""

    may_pack_late = False

    def __init__(
        self, product: Product, choice: Expr, unit: Multiplier, grid: Grid, cpu: Cpu
    ) -> None:
        """The grid's height is the rows that an expert has on average."""
        super().__init__(product, unit, grid, cpu)
        self._choice, [(_, self._height)], [(_, experts)] = choice, product.rows, product.batch
        self._ends = new_buffer([experts + 1], "int64", "ends")
        self._order = new_buffer([self._height], "int64", "order")

    def _whole(self) -> Stmt:
        """A counting sort, after which expert e has the places from ends[e] to ends[e + 1]."""
        ends, experts = self._ends, int(self._ends.shape[0]) - 1

        def expert_of(row: Expr) -> Expr:
            return long(substituted(self._choice, {self._product.rows[0].variable: row}))

        def place(row: Expr) -> Stmt:
            own = expert_of(row)
            return sequence([put(ends, own, ends[own] - 1), put(self._order, ends[own], row)])

        # With no slot to spare, an index one too large is out of range here too, and is reported.
        counts = new_buffer([experts], "int64", "counts")
        return with_buffers(
            [counts, ends, self._order],
            loop(experts, lambda e: put(counts, e, long(0))),
            loop(self._height, lambda row: put(counts, expert_of(row), counts[expert_of(row)] + 1)),
            put(ends, 0, counts[long(0)]),
            loop(experts - 1, lambda e: put(ends, e + 1, ends[e] + counts[e + 1])),
            put(ends, experts, self._height),
            loop(self._height, place),
            super()._whole(),
        )

    def _prefetch(self, index: Expr) -> Stmt:
        """An index that depends on data is checked, so this one must stay within the buffer."""
        return super()._prefetch(tirx.min(index, self._panels.buffer.shape[0] - 1))

    def _work(self, point: Point, block: Expr, strip: Expr) -> Stmt:
        grid, (variable, _) = self._grid, self._product.rows[0]
        expert, first, end = point[self._product.batch[0].variable], *_names("first", "end")
        _, to_fetch = self._sweep.to_prefetch(1)

        def strip_of(columns: int) -> Stmt:
            def tile(top: Expr, rows: Expr) -> Stmt:
                def row_at(row: Expr | int) -> tuple[list[Any], Point]:
                    return [], {variable: self._order[first + top + row]}

                def ahead(step: Expr) -> list[Expr]:
                    return to_fetch(top // grid.rows * self._panels.length + step)

                return self._tile(point, strip, row_at, ahead, (rows, columns))

            return each_part(end - first, grid.rows, tile)

        bounds = tirx.Bind(first, self._ends[expert]), tirx.Bind(end, self._ends[expert + 1])
        return sequence([*bounds, part_of(strip, grid.columns, grid.width, strip_of)])


def _names(*names: str) -> list[Expr]:
    return [tirx.Var(name, "int64") for name in names]
