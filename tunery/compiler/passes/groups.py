"""Finding groups of operators in a Relax function, and making a function of each."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, relax
from tvm.ir import Expr

from ..tir.nodes import fixed, long, nodes_of, place_of
from .relax_calls import relax_functions, shape_of


class Graph:
    """The bindings of one Relax function."""

    def __init__(self, module: IRModule, function: relax.Function) -> None:
        self.module = module
        bindings = nodes_of(function.body, relax.VarBinding)
        self.values = {each.var: each.value for each in bindings}
        self.readers = {v: each.var for each in bindings for v in operands_of(each.value)}
        # A variable occurs once where it is bound, and once at each use.
        self._occurrences = Counter(nodes_of(function.body, tvm.ir.Var))

    def inputs_of(self, members: Sequence[Expr]) -> list[Expr]:
        operands = (each for member in members for each in operands_of(self.values[member]))
        return list(dict.fromkeys(each for each in operands if each not in set(members)))

    def is_private(self, value: Expr, uses: int = 1) -> bool:
        """Whether it is used only so many times, within its own block."""
        return self.is_local(value) and self._occurrences[value] == 1 + uses

    def is_local(self, value: Expr) -> bool:
        is_bound = isinstance(value, relax.DataflowVar) and value in self.values
        return is_bound and (isinstance(value.ty, relax.TupleType) or size_of(value) is not None)


def grouped(
    module: IRModule,
    members_of: Callable[[Any, Expr], list[Expr]],
    name: str,
    kind: type[Graph] = Graph,
) -> IRModule:
    """With a function for each group of variables. `members_of` is asked about each variable."""
    builder = relax.BlockBuilder(module)
    for variable, function in relax_functions(module).items():
        graph, calls = kind(module, function), {}
        for members in filter(None, (members_of(graph, last) for last in graph.values)):
            arguments = [*graph.inputs_of(members), *_sizes_of(graph, members)]
            whole = _function_of({each: graph.values[each] for each in members}, arguments)
            calls[members[-1]] = relax.Call(builder.add_func(whole, name), arguments)

        def replaced(binding: Any, calls: Mapping[Any, Any] = calls) -> Any:
            if binding.var not in calls:
                return binding
            return relax.VarBinding(binding.var, builder.normalize(calls[binding.var]))

        if calls:
            function = tvm_ffi.structural_map(function, (relax.VarBinding, replaced))
            builder.update_func(variable, relax.analysis.remove_all_unused(function))
    return builder.get()


def _sizes_of(graph: Graph, members: Sequence[Expr]) -> list[Expr]:
    """One more argument, if an extent such as a + b does not tell the group what a and b are."""
    inputs = graph.inputs_of(members)
    used = relax.analysis.tir_vars_in_type(relax.TupleType([x.ty for x in (*inputs, *members)]))
    plain = [extent for each in inputs for extent in shape_of(each)]
    lacking = sorted((x for x in used if place_of(x, plain) is None), key=lambda x: x.name)
    return [relax.ShapeExpr(lacking)] if lacking else []


def size_of(value: Expr) -> Expr | None:
    """The number of a tensor's elements, or None if that is 0 or its shape is not known."""
    extents = shape_of(value)
    size = math.prod(map(long, extents), start=long(1))
    return size if len(extents) == getattr(value.ty, "ndim", None) and fixed(size) != 0 else None


def operands_of(value: Expr) -> list[Expr]:
    if not isinstance(value, relax.Call):
        return []
    leaves = (leaf for each in value.args for leaf in getattr(each, "fields", [each]))
    return [leaf for leaf in leaves if isinstance(getattr(leaf, "ty", None), relax.TensorType)]


def _function_of(bindings: Mapping[Any, Any], arguments: Sequence[Expr]) -> relax.Function:
    """A function that computes the last of some bindings."""
    names = {each: relax.Var("operand", each.ty) for each in arguments}
    parameters, builder = list(names.values()), relax.BlockBuilder()

    def renamed(value: Expr) -> Expr:
        if isinstance(value, relax.Tuple):
            return relax.Tuple(list(map(renamed, value.fields)))
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(renamed(value.tuple_value), value.index)
        if isinstance(value, relax.Call):
            return relax.Call(value.op, list(map(renamed, value.args)), value.attrs, value.ty_args)
        return names.get(value, value)

    with builder.function("group", parameters, {"Primitive": True}, private=True):
        with builder.dataflow():
            for variable, call in bindings.items():
                own = renamed(call)
                is_last = variable.same_as(list(bindings)[-1])
                names[variable] = builder.emit_output(own) if is_last else builder.emit(own)
        builder.emit_func_output(names[variable])
    return relax.utils.copy_with_new_vars(builder.get()["group"])
