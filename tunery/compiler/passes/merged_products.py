"""Joins the products that share an input, such as those that give attention its three operands.

One wide product reads the input once, and shares out among threads more evenly than three narrow
ones. It is made only where each part's reader takes a slice without copying it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import IRModule, relax
from tvm.ir import Expr

from ..tir.nodes import fixed
from .attention_groups import AttentionGraph
from .groups import Graph
from .relax_calls import operator_of, relax_functions, shape_of

# The steps that may follow a product: a bias, and a quantised one's zero points and scales.
_STEPS = frozenset(["add", "astype", "multiply", "subtract"])


def merge_products(module: IRModule) -> IRModule:
    """Run this before `group_attention`."""
    merger = _Merger(module)
    for variable, function in relax_functions(module).items():
        if merger.find_parts(AttentionGraph(module, function)):
            merged = relax.analysis.remove_all_unused(merger.visit_expr(function))
            merger.builder_.update_func(variable, merged)
    return merger.builder_.get()


def _is_constant(value: Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def _form_of(graph: Graph, value: Expr, width: int) -> Any:
    """How a value comes about, without its constants. Parts of one form can be joined.

    A hash stands for a value that the parts must share, which must be the same for all columns.
    """
    dtype = str(value.ty.dtype)
    if _is_constant(value):
        is_by_column = list(map(fixed, shape_of(value))) in ([], [1], [width])
        return ("constant", dtype) if is_by_column else object()
    call: Any = graph.values.get(value) if graph.is_private(value) else None
    if (name := operator_of(call)) == "matmul":
        data, weights = call.args
        is_matrix = _is_constant(weights) and weights.ty.ndim == 2
        is_own = is_matrix and fixed(shape_of(weights)[1]) == width
        return (name, hash(data), str(weights.ty.dtype), dtype) if is_own else object()
    if name not in _STEPS:
        is_shared = value.ty.ndim == 0 or list(map(fixed, shape_of(value)[-1:])) == [1]
        return hash(value) if is_shared else object()
    forms = tuple(_form_of(graph, each, width) for each in call.args)
    return name, forms, dtype


def _products_in(form: Any) -> int:
    if not isinstance(form, tuple) or not form:
        return 0
    return 1 if form[0] == "matmul" else sum(map(_products_in, form))


@relax.expr_functor.mutator
class _Merger(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, module: IRModule) -> None:
        super().__init__(module)
        self._parts: dict[Any, tuple[list[Any], int]] = {}  # by the call that each replaces
        self._wholes: dict[int, Any] = {}

    def find_parts(self, graph: AttentionGraph) -> bool:
        self._graph, self._parts, self._wholes = graph, {}, {}
        for last in graph.values:
            members, by_form = graph.attention_ending_in(last), defaultdict[Any, list[Any]](list)
            for operand in graph.inputs_of(members):
                if width := operand.ty.ndim > 0 and fixed(shape_of(operand)[-1]):
                    form = _form_of(graph, operand, width)
                    by_form[form] += [operand] * (_products_in(form) == 1)
            for parts in by_form.values():
                for place, part in enumerate(parts if parts[1:] else ()):
                    self._parts[graph.values[part]] = parts, place
        return bool(self._parts)

    def visit_call_(self, call: Expr) -> Expr:
        if call not in self._parts:
            return self.visit_expr_post_order(call)
        parts, place = self._parts[call]
        widths = [int(shape_of(part)[-1]) for part in parts]
        if id(parts) not in self._wholes:
            self._wholes[id(parts)] = self._joined(parts, widths)
        ends, axes = np.cumsum([0, *widths]).tolist(), [call.ty.ndim - 1]
        return relax.op.strided_slice(
            self._wholes[id(parts)], axes, [ends[place]], [ends[place + 1]]
        )

    def _joined(self, values: Sequence[Expr], widths: Sequence[int]) -> Expr:
        """The values, which have one form, side by side."""
        if _is_constant(first := values[0]):
            arrays = [each.value.numpy() for each in values]
            columns = (
                np.broadcast_to(x, [*x.shape[:-1], n]) for x, n in zip(arrays, widths, strict=True)
            )
            return relax.const(np.concatenate(list(columns), axis=-1))
        if all(map(first.same_as, values)):
            return self.visit_expr(first)
        calls = [self._graph.values[each] for each in values]
        operands = zip(*(each.args for each in calls), strict=True)
        joined = [self._joined(each, widths) for each in operands]
        return self.builder_.emit(relax.Call(calls[0].op, joined, calls[0].attrs))
