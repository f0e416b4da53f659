"""Makes one function of each attention in a model, so that a kernel can leave out its scores.

Exporters scale, mask and reshape in many ways. So attention is any product, softmax and product
that have only pointwise operators between them.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import IRModule
from tvm.ir import Expr

from ..tir.nests import nests_of
from ..tir.nodes import are_equal, fixed
from .groups import Graph, grouped, operands_of, size_of
from .relax_calls import operator_of
from .reshapes import is_fusable

# ruff: noqa: SIM905

_VIEWS = frozenset("broadcast_to expand_dims permute_dims reshape squeeze strided_slice".split())
_POINTWISE = frozenset(
    "add astype divide maximum minimum multiply reshape subtract tanh where".split()
)


def group_attention(module: IRModule, dtypes: Sequence[str] = ()) -> IRModule:
    """Run this before operators are lowered. `FuseTIR` then joins each group.

    With `dtypes`, it takes only attention whose values have one of those.
    """

    def members_of(graph: "AttentionGraph", last: Expr) -> list[Expr]:
        members = graph.attention_ending_in(last)
        suits = members and (not dtypes or str(graph.values[last].args[1].ty.dtype) in dtypes)
        return members if suits else []

    return grouped(module, members_of, "attention", AttentionGraph)


class AttentionGraph(Graph):
    def attention_ending_in(self, last: Expr) -> list[Expr]:
        """Its variables in the order of their bindings, or none."""
        if operator_of(call := self.values[last]) != "matmul" or not _is_plain(last):
            return []
        rounding = self._cast(call.args[0])
        wide = self.values[call.args[0]].args[0] if rounding else call.args[0]
        filling = self._filling_of_nan(wide)
        if not (weights := filling[-1:] or self._path_to("nn.softmax", wide)):
            return []
        softmax = self.values[weights[-1]]
        is_by_rows = int(softmax.attrs.axis) in (-1, softmax.ty.ndim - 1)
        only_reshaped = all(operator_of(self.values[each]) == "reshape" for each in weights[:-1])
        if not (
            is_by_rows and only_reshaped and (scores := self._path_to("matmul", softmax.args[0]))
        ):
            return []
        operands = *self.values[scores[-1]].args, call.args[1]
        if any(not isinstance(each, tvm.ir.Var) or each.ty.ndim < 2 for each in operands):
            return []
        members = {last, *rounding, *filling, *weights, *scores}
        members |= {view for each in operands for view in self._views(each)}
        for operator in ("permute_dims", "astype" if rounding else None):
            reader = self.readers.get(last) if self.is_private(last) else None
            if operator and reader is not None and operator_of(self.values[reader]) == operator:
                members.add(last := reader)
        return [variable for variable in self.values if variable in members]

    def _cast(self, value: Expr) -> list[Any]:
        """The step that rounds the weights for a narrow product, if there is one."""
        return (
            [value]
            if self.is_private(value) and operator_of(self.values[value]) == "astype"
            else []
        )

    def _filling_of_nan(self, value: Expr) -> list[Expr]:
        """The three steps of `where(isnan(p), filler, p)` for a softmax p, the last first."""
        if not self.is_private(value) or operator_of(self.values[value]) != "where":
            return []
        test, filler, plain = self.values[value].args
        if not (
            self.is_private(test) and self.is_private(plain, uses=2) and fixed(size_of(filler)) == 1
        ):
            return []
        is_of_softmax = operator_of(self.values[plain]) == "nn.softmax"
        reads = operands_of(self.values[test])
        return (
            [value, test, plain] if is_of_softmax and [*map(plain.same_as, reads)] == [True] else []
        )

    def _path_to(self, operator: str, value: Expr) -> list[Expr]:
        if not self.is_private(value):
            return []
        if operator_of(call := self.values[value]) == operator:
            return [value]
        operands = operands_of(call) if self._is_pointwise(call) else []
        paths = (self._path_to(operator, each) for each in operands if _is_as_large(each, value))
        return [value, *path] if (path := next(filter(None, paths), [])) else []

    def _is_pointwise(self, call: Expr) -> bool:
        if operator_of(call) != "call_tir":
            return _is_one_of(call, _POINTWISE)
        nests = nests_of(self.module[call.args[0]])
        return bool(nests) and all(nest.start is None for nest in nests or ())

    def _views(self, value: Expr) -> list[Expr]:
        """The steps that only rearrange or scale an operand. Repeating them costs nothing."""
        if not self.is_local(value):
            return []
        name, call = operator_of(self.values[value]), self.values[value]
        is_scaled = name == "multiply" and fixed(size_of(call.args[1])) == 1
        return [value, *self._views(call.args[0])] if _is_one_of(call, _VIEWS) or is_scaled else []


def _is_one_of(call: Expr, operators: frozenset[str]) -> bool:
    return (name := operator_of(call)) in operators and (name != "reshape" or is_fusable(call))


def _is_as_large(value: Expr, other: Expr) -> bool:
    return size_of(value) is not None and are_equal(size_of(value), size_of(other))


def _is_plain(value: Expr) -> bool:
    return size_of(value) is not None and str(value.ty.dtype) == "float32"
