"""Any loop nests, as a few passes along each row: pointwise steps, reductions, and chains of them.

No schedule gives this: a sum shares its pass with the step that feeds it, lanes are combined as a
tree, and a division by a row's own value is a product.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, Stmt

from ...tir.chains import chains_in, flattened_rows, reduces_along_row, shared_axes
from ...tir.nests import Axis, Nest, volume_of
from ...tir.nodes import (
    are_equal,
    is_call,
    loads_in,
    long,
    nodes_of,
    place_of,
    substituted,
    uses,
    with_loads,
)
from ...tir.outline import runs_along
from ...tir.statements import (
    Point,
    counter,
    located,
    loop,
    loops,
    new_buffer,
    parts,
    sequence,
    store,
    unproved,
    with_buffers,
)
from ...tir.vector_math import expanded
from .machine import Cpu
from .statements import (
    across_lanes,
    held,
    in_tasks,
    in_vectors,
    lanes_of,
    load_lanes,
    part_of,
    put,
    register,
)

# A lone nest's longer row is cut, so that threads can share it and it stays in the cache.
LONGEST_PIECE = 2048
# TVM's own vectors are sound for these. LLVM vectorises the loops over other types.
VECTOR_DTYPES = frozenset(
    ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "uint32", "int64"]
)


class RowsWriter:
    """A pass takes `vectors` at each step, and `height` rows before the next pass starts."""

    def __init__(self, cpu: Cpu, vectors: int = 2, height: int = 1) -> None:
        self._cpu, self._vectors, self._height = cpu, vectors, height

    def whole(self, nests: Sequence[Nest], arguments: Sequence[Var]) -> Stmt:
        statements, shared = [], []
        for chain in (chains := chains_in(nests)):
            others = [nest for other in chains if other is not chain for nest in other]
            own = [n.buffer for n in chain if place_of(n.buffer, arguments) is None]
            private = [each for each in own if not any(nest.reads_of(each) for nest in others)]
            shared += [each for each in own if place_of(each, private) is None]
            statements.append(self.chain(chain, private))
        return with_buffers(shared, *statements)

    def chain(self, nests: Sequence[Nest], private: Sequence[Buffer]) -> Stmt:
        """Nothing else reads the buffers in `private`, so they shrink to a few rows."""
        nests = [replace(nest, value=expanded(nest.value)) for nest in nests]
        if not nests[1:]:
            return with_buffers(private, self._alone(flattened_rows(nests[0])))
        count, slot = shared_axes(nests), tirx.Var("slot", "int64")
        rows, scratch = nests[0].spatial[:count], list[Any]()
        nests = [_on_rows(nest, rows) for nest in nests]
        for place in range(len(nests)):
            if place_of(nests[place].buffer, private) is not None:
                nests = _with_few_rows(nests, place, rows, Axis(slot, long(self._height)))
                scratch.append(nests[place].buffer)
        nests = [_with_reciprocals(nest, scratch) for nest in nests]
        group = counter(parts(volume_of(rows), self._height))

        def some_rows(top: Expr, height: Expr | int) -> Stmt:
            def one_pass(steps: Sequence[Nest], place: Expr) -> Stmt:
                names, point = located(rows, top + place)
                return sequence([*names, self._pass(steps, point | {slot: place})])

            return sequence(loop(height, partial(one_pass, each)) for each in _passes(nests))

        def work(at: Point) -> Stmt:
            top = at[group.variable] * self._height
            left = unproved(tirx.min(volume_of(rows) - top, self._height))
            return some_rows(top, left if self._height > 1 else 1)

        return in_tasks([group], self._cpu.threads, work, scratch)

    def _alone(self, nest: Nest) -> Stmt:
        if reduces_along_row(nest) or not nest.spatial:
            one = replace(nest, spatial=[])
            return in_tasks(nest.spatial, self._cpu.threads, partial(self._pass, [one]))
        *rows, (column, width) = nest.spatial
        piece = counter(parts(width, LONGEST_PIECE))

        def work(at: Point) -> Stmt:
            def part(length: Expr | int) -> Stmt:
                axis = counter(length)
                moved = {column: at[piece.variable] * LONGEST_PIECE + axis.variable}
                value, indices = substituted(nest.value, moved), substituted(nest.indices, moved)
                return self._pass([replace(nest, spatial=[axis], value=value, indices=indices)], at)

            return part_of(at[piece.variable], width, LONGEST_PIECE, part)

        return in_tasks([*rows, piece], self._cpu.threads, work)

    def _pass(self, nests: Sequence[Nest], point: Point) -> Stmt:
        """Several nests share a pass only if each has one axis."""
        first = nests[0]
        if reduces_along_row(first) and not nests[1:]:
            return loops(
                first.spatial, point, lambda at: self._sweep(nests, first.reduced[:-1], at)
            )
        if first.start is None or nests[1:]:
            return loops(first.spatial[:-1], point, lambda at: self._sweep(nests, [], at))
        # Each step of the reduction updates a whole row of its results.
        step = replace(first, reduced=[], start=None)
        begin = replace(step, value=first.start)

        def row(at: Point) -> Stmt:
            steps = loops(first.reduced, at, partial(self._sweep, [step], []))
            return sequence([self._sweep([begin], [], at), steps])

        return loops(first.spatial[:-1], point, row)

    def _sweep(self, nests: Sequence[Nest], outer: Sequence[Axis], point: Point) -> Stmt:
        """Along the nests' last axes, once for each point of `outer`."""
        axes = [(nest.reduced or nest.spatial or [counter(1)])[-1] for nest in nests]
        lanes, width = min(map(self._lanes, nests, axes)), unproved(axes[0].extent)
        reductions = [nest for nest in nests if nest.reduced]
        vectors = self._vectors if reductions else 1
        partials = {
            nest.buffer: [register(lanes, nest.buffer.dtype, "partial") for _ in range(vectors)]
            for nest in reductions
        }

        def vector(at: Point, place: int, start: Expr, length: int) -> Stmt:
            def lane(nest: Nest, axis: Axis, i: Expr) -> Stmt:
                here = at | {axis.variable: start + i}
                if not nest.reduced:
                    return store(nest, nest.value, here)
                own = partials[nest.buffer][place]
                return put(own, i, type(nest.value)(own[i], substituted(nest.term(), here)))

            pairs = zip(nests, axes, strict=True)
            return sequence(lanes_of(length, partial(lane, *each)) for each in pairs)

        def row(at: Point) -> Stmt:
            if lanes * vectors == 1:
                return loop(width, lambda i: vector(at, 0, i, 1))
            count = unproved(tirx.truncdiv(width, lanes * vectors))
            end = count * (lanes * vectors)

            def several(i: Expr) -> Stmt:
                return sequence(
                    vector(at, v, (i * vectors + v) * lanes, lanes) for v in range(vectors)
                )

            rest = in_vectors(unproved(width - end), lanes, lambda i, n: vector(at, 0, end + i, n))
            return sequence([loop(count, several), rest])

        def begin(nest: Nest) -> Stmt:
            return sequence(
                load_lanes(each, lambda _: nest.start) for each in partials[nest.buffer]
            )

        def end(nest: Nest) -> Stmt:
            combine = type(nest.value)
            total = across_lanes(
                functools.reduce(combine, map(held, partials[nest.buffer])), combine
            )
            return store(nest, total, point)

        steps = *map(begin, reductions), loops(outer, point, row), *map(end, reductions)
        return with_buffers(list(itertools.chain(*partials.values())), *steps)

    def _lanes(self, nest: Nest, axis: Axis) -> int:
        """1 leaves the loop to LLVM, which takes any loop but uses only half of AVX-512."""
        value = nest.term() if nest.reduced else nest.value
        accesses = [value, nest.buffer[tuple(nest.indices)]]
        indices = set(nodes_of([x.indices for x in loads_in(accesses)], tirx.Cast))
        values = set(nodes_of(accesses, (tvm.ir.TensorLoad, tirx.Cast))) - indices
        dtypes = {str(each.ty.dtype) for each in values}
        guards = [
            x.args[0] for x in nodes_of(value, tvm.ir.Call) if is_call(x, "prim.if_then_else")
        ]
        is_plain = dtypes <= VECTOR_DTYPES and not uses(guards, axis.variable)
        return (
            min(map(self._cpu.lanes, dtypes))
            if is_plain and runs_along(accesses, axis.variable)
            else 1
        )


def _on_rows(nest: Nest, rows: Sequence[Axis]) -> Nest:
    """What it does for one row, in terms of the chain's own variables."""
    same = {own.variable: axis.variable for own, axis in zip(nest.spatial, rows, strict=False)}
    value, indices = substituted(nest.value, same), list(substituted(nest.indices, same))
    return replace(nest, spatial=nest.spatial[len(rows) :], value=value, indices=indices)


def _with_few_rows(
    nests: Sequence[Nest], place: int, rows: Sequence[Axis], slot: Axis
) -> list[Nest]:
    old = nests[place]
    dropped = {place_of(axis.variable, old.indices) for axis in rows}

    def rest(first: Expr, items: Sequence[Expr]) -> tuple[Any, ...]:
        return first, *(each for at, each in enumerate(items) if at not in dropped)

    new = new_buffer(rest(slot.extent, old.buffer.shape), old.buffer.dtype, old.buffer.name)
    changed = [
        replace(n, value=with_loads(n.value, old.buffer, lambda at: new[rest(slot.variable, at)]))
        for n in nests
    ]
    changed[place] = replace(
        changed[place], buffer=new, indices=list(rest(slot.variable, old.indices))
    )
    return changed


def _passes(nests: Sequence[Nest]) -> list[list[Nest]]:
    """Nests share a pass if they are equally long, and need only each other's present element."""

    def axis_of(nest: Nest) -> Axis | None:
        axes = nest.spatial + nest.reduced
        return (
            axes[0] if len(axes) == 1 and (nest.start is None or reduces_along_row(nest)) else None
        )

    def may_follow(earlier: Nest, nest: Nest) -> bool:
        own, other = axis_of(nest), axis_of(earlier)
        if not (own and other and are_equal(own.extent, other.extent)):
            return False
        here = substituted(earlier.indices, {other.variable: own.variable})
        return all(
            not earlier.reduced and tvm_ffi.structural_equal(load.indices, here)
            for load in nest.reads_of(earlier.buffer)
        )

    passes: list[list[Nest]] = []
    for nest in nests:
        if passes and all(may_follow(earlier, nest) for earlier in passes[-1]):
            passes[-1].append(nest)
        else:
            passes.append([nest])
    return passes


def _with_reciprocals(nest: Nest, scratch: Sequence[Buffer]) -> Nest:
    """A quotient by a row's own value is within 2 ulp, by a reciprocal that is taken once.

    A divisor of extreme size is scaled first, or its reciprocal would overflow or lose digits.
    """
    tiny, huge, up, down, one = (tirx.const(2.0**n, "float32") for n in (-100, 100, 32, -32, 0))

    def quotient(node: Expr) -> Expr:
        is_own = any(place_of(load.source, scratch) is not None for load in loads_in(node.b))
        if not is_own or str(node.ty.dtype) != "float32" or uses(node.b, axes[-1].variable):
            return node
        size = tirx.abs(node.b)
        scale = tirx.Select(size < tiny, up, tirx.Select(size > huge, down, one))
        return node.a * (one / (node.b * scale)) * scale

    if not (axes := nest.spatial + nest.reduced):
        return nest
    return replace(nest, value=tvm_ffi.structural_map(nest.value, (tirx.Div, quotient)))
