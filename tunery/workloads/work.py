"""How many operations a TIR function does, and how many bytes of its arguments it touches.

Any formula of a single value is one operation, however long it is. So `exp` counts the same
whether it is a call or a polynomial that a pass has written out, as it does in the catalog.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunery.compiler.tir.nodes import nodes_of
from tunery.workloads.inspection import executions, spec_of

# A multiply and an add. Whatever prepares their operands can be done outside the sum's loop.
MOST_PER_TERM = 2
_OPERAND_FIELDS = "condition", "true_value", "false_value", "a", "b", "value"


class _Value(NamedTuple):
    """What is known of an expression. Equal expressions have equal keys."""

    key: int
    source: int | None = None  # the key of the one value that it is a formula of; None if no data
    operations: frozenset[tuple[str, int]] = frozenset()


class Operations(NamedTuple):
    total: float
    in_integer_sums: float  # of products, for which devices have instructions of their own


def operations_in(function: Any) -> Operations:
    """Casts, comparisons, copies and arithmetic on indices are free."""
    bound = {each.var: each.value for each in nodes_of(function.body, (tirx.Bind, tirx.Let))}
    total = in_integer_sums = 0.0
    for store, count in executions(function):
        operations = len(_value_of(store.value, bound).operations)
        loads = nodes_of(store.value, tvm.ir.TensorLoad)
        if any(load.source.same_as(store.buffer) for load in loads):
            operations = min(operations, MOST_PER_TERM)
            if operations == MOST_PER_TERM and "int" in str(store.buffer.dtype):
                in_integer_sums += count * operations
        total += count * operations
    return Operations(total, in_integer_sums)


def _value_of(expression: Any, bound: Mapping[Any, Any]) -> _Value:
    """Without recursion, since expressions may nest deeper than Python's stack."""
    known: dict[Any, _Value] = {}
    stack = [expression]
    while stack:
        operands = _operands(node := stack[-1], bound)
        if missing := [each for each in operands if each not in known]:
            stack += missing
        else:
            known[stack.pop()] = _combined(node, [known[each] for each in operands])
    return known[expression]


def _operands(node: Any, bound: Mapping[Any, Any]) -> list[Any]:
    if isinstance(node, tvm.ir.Var):
        return [bound[node]] if node in bound else []
    if isinstance(node, tvm.ir.Call):
        return list(node.args)
    if isinstance(node, tirx.Let):
        return [node.body]
    fields = (getattr(node, name, None) for name in _OPERAND_FIELDS)
    return [field for field in fields if isinstance(field, tvm.ir.Expr)]


def _combined(node: Any, operands: list[_Value]) -> _Value:
    if not operands:
        key = tvm_ffi.structural_hash(node)
        return _Value(key, key if isinstance(node, tvm.ir.TensorLoad) else None)
    if isinstance(node, tvm.ir.Var | tirx.Let | tirx.Cast):
        return operands[0]
    name = node.op.name if isinstance(node, tvm.ir.Call) else type(node).__name__
    key = hash((name, *(each.key for each in operands)))
    sources = {each.source for each in operands} - {None}
    if not sources:
        return _Value(key)
    source = sources.pop() if len(sources) == 1 else key
    assert source is not None
    operations = frozenset().union(*(each.operations for each in operands))
    # Padding and concatenation choose by position, and not by data.
    is_copy = name.endswith(("Select", "if_then_else")) and operands[0].source is None
    if is_copy or str(node.ty.dtype) == "bool":
        return _Value(key, source, operations)
    return _Value(key, source, operations | {("join" if source == key else "formula", source)})


def bytes_touched(function: Any) -> float:
    """Less than the arguments' size where it reads only a part, as of an embedding table."""
    extents = {loop.loop_var: loop.extent for loop in nodes_of(function.body, tirx.For)}
    for block in nodes_of(function.body, s_tir.SBlock):
        extents |= {each.var: each.dom.extent for each in block.iter_vars}
    accesses = [(each.source, each.indices) for each in nodes_of(function.body, tvm.ir.TensorLoad)]
    accesses += [(each.buffer, each.indices) for each in nodes_of(function.body, tirx.BufferStore)]

    def places(indices: Any) -> float:
        variables = set(nodes_of(indices, tvm.ir.Var))
        counts = (extents.get(each) for each in variables if not tirx.is_buffer_var(each))
        return math.prod(int(n) if isinstance(n, tirx.IntImm) else math.inf for n in counts)

    total = 0.0
    for parameter in function.params:
        own = {
            tvm_ffi.structural_hash(indices): indices
            for buffer, indices in accesses
            if buffer.same_as(parameter)
        }
        spec = spec_of(parameter)
        total += spec.nbytes * min(1, sum(map(places, own.values())) / spec.size)
    return total
