"""Keeps reshapes from standing between operators that could share a kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import IRModule, relax, te
from tvm.ir import Expr

from ..tir.nodes import are_equal, fixed, long
from ..tir.statements import counter, point_at, position_at
from .relax_calls import operator_of, rewritten, shape_of


def with_fewer_reshapes(module: IRModule) -> IRModule:
    """Exporters flatten a batch before each product, and restore it after the bias."""
    return relax.transform.CanonicalizeBindings()(rewritten(_Mover(module), module))


@relax.expr_functor.mutator
class _Mover(relax.PyExprMutator):  # type: ignore[misc]
    def visit_call_(self, call: Expr) -> Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name = operator_of(call)
        if name not in ("reshape", "matmul", "add") or not (shape := shape_of(call)):
            return call
        first, other = call.args
        made: Any = self.lookup_binding(first) if isinstance(first, relax.DataflowVar) else None
        if operator_of(made) != "reshape" or not (before := shape_of(source := made.args[0])):
            return call
        if name == "reshape":
            is_undone = len(before) == len(shape) and all(map(are_equal, before, shape))
            return source if is_undone else call
        rank, width = 2 if name == "matmul" else 1, fixed(before[-1])
        is_by_rows = isinstance(other, tvm.ir.GenericConst) and other.ty.ndim == rank
        if not (is_by_rows and width and [width] == list(map(fixed, shape_of(first)[-1:]))):
            return call
        moved = self.builder_.emit(relax.Call(call.op, [source, other], call.attrs))
        return relax.op.reshape(moved, shape)


def is_fusable(reshape: Expr) -> bool:
    """One that would divide by a variable for each element stays a view."""
    runs = _runs(shape_of(reshape.args[0]), shape_of(reshape))
    is_known = len(shape_of(reshape.args[0])) == reshape.args[0].ty.ndim
    return is_known and bool(runs) and all(None not in map(fixed, old[1:]) for old, _ in runs)


def lowered_reshape(builder: Any, call: Expr) -> Expr:
    """TVM's own takes every axis through one flat index, which it cannot simplify if sizes vary."""
    if not is_fusable(call):
        return call

    def reshape(x: Expr, shape: Any) -> Expr:
        def element(*at: Any) -> Expr:
            indices, rest = list[Any](), list(map(long, at))
            for old, new in _runs(list(x.shape), list(shape)):
                axes, targets = list(map(counter, old)), list(map(counter, new))
                position = position_at(targets, {each.variable: rest.pop(0) for each in targets})
                indices += map(point_at(axes, position).get, (axis.variable for axis in axes))
            return x(*indices)

        return te.compute(shape, element, "reshape")

    return builder.call_te(reshape, call.args[0], call.ty.shape, primfunc_name_hint="reshape")


def _runs(old: Sequence[Expr], new: Sequence[Expr]) -> list[tuple[list[Any], list[Any]]]:
    """The shortest runs of extents that hold as many elements in one shape as in the other."""

    def size(extents: Sequence[Expr]) -> Expr:
        return math.prod(map(long, extents), start=long(1))

    if not (old or new) or 0 in map(fixed, old):
        return []
    ends = itertools.product(range(len(old) + 1), range(len(new) + 1))
    for a, b in sorted(ends, key=sum)[1:]:
        if are_equal(size(old[:a]), size(new[:b])):
            rest = _runs(old[a:], new[b:])
            if rest or (a, b) == (len(old), len(new)):
                return [(list(old[:a]), list(new[:b])), *rest]
            break
    return []
