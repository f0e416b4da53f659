"""Cuts a graph of ATen operators into parts to build, and parts that stay with PyTorch."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.passes.split_module import split_module

from tunery.pytorch.importer import KEPT_WHOLE, Importer, aten, is_item, value_of
from tunery.pytorch.sizes import Variables

# Beside an operator that stays, a part with fewer than this does not repay the crossing.
FEWEST_OPERATORS = 8
_WORTH_A_PART = {aten.mm, aten.addmm, aten.bmm, aten.convolution}


def symbols_in(graph: GraphModule) -> dict[Any, Node]:
    """Dynamo passes the value of each symbol as an argument."""
    given = {node: value_of(node) for node in graph.graph.find_nodes(op="placeholder")}
    sizes = {node: x.node for node, x in given.items() if isinstance(x, torch.SymInt)}
    return {x.expr: node for node, x in sizes.items() if x.expr.is_Symbol and x.has_hint()}


def partitioned(graph: GraphModule) -> tuple[GraphModule, list[Node], dict[str, str]]:
    """The graph as calls of its parts, the calls to build, and why each other operator stays."""
    _drop_empty_operands(graph)
    why_left = _judge(symbols_in(graph))
    left = {
        node: why for node in _operators(graph) if not is_item(node) and (why := why_left(node))
    }
    stages = _stages(graph, set(left))
    output = graph.graph.output_node()
    for node in sorted(_operators(graph), key=stages.__getitem__, reverse=True):
        output.prepend(node)
    split = split_module(graph, graph, stages.__getitem__, keep_original_order=True)
    reasons = {_name(node): why for node, why in left.items() if not _is_number(node)}
    to_build = []
    for call in split.graph.find_nodes(op="call_module"):
        work = [node for node in _operators(split.get_submodule(call.target)) if not _is_free(node)]
        if not work or int(call.target.rpartition("_")[2]) % 2 == 0:
            continue
        is_heavy = any(getattr(node.target, "overloadpacket", 0) in _WORTH_A_PART for node in work)
        if is_heavy or len(work) >= FEWEST_OPERATORS or not reasons:
            to_build.append(call)
        else:
            reasons = dict.fromkeys(map(_name, work), "too little work for a build") | reasons
    return split, to_build, reasons


def _operators(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "call_function"]


def _name(node: Node) -> str:
    return str(node.target.__name__).partition(".")[0]


def _is_number(node: Node) -> bool:
    return isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_free(node: Node) -> bool:
    """A view or a number, which costs nothing wherever it is made."""
    if is_item(node):
        return _is_free(node.args[0])
    return _is_number(node) or getattr(node.target, "is_view", False)


def _drop_empty_operands(graph: GraphModule) -> None:
    """A cache starts as a tensor of shape [0], which PyTorch joins to one of any shape."""
    for node in graph.graph.find_nodes(op="call_function", target=aten.cat.default):
        dtype = value_of(node).dtype
        kept = [x for x in node.args[0] if not _is_empty(x) or value_of(x).dtype != dtype]
        node.update_arg(0, kept or node.args[0])
    graph.graph.eliminate_dead_code()


def _is_empty(node: Node) -> bool:
    return any(isinstance(n, int) and not n for n in getattr(value_of(node), "shape", ()))


def _is_sparse(node: Node) -> bool:
    return bool(getattr(value_of(node), "layout", torch.strided) != torch.strided)


def _judge(symbols: dict[Any, Node]) -> Callable[[Node], str | None]:
    """Gives why an operator stays. It tries to convert each kind of call once, alone."""
    variables = Variables({symbol: value_of(node).node.hint for symbol, node in symbols.items()})
    importer, converts = Importer(variables), dict[str, bool]()

    def form_of(node: Node) -> Any:
        value = value_of(node)
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        return getattr(value, "dtype", None), list(map(variables.extent, sizes))

    def why_left(node: Node) -> str | None:
        items = list(filter(is_item, node.users))
        if node.is_impure() and node.target not in KEPT_WHOLE:  # attention is, with dropout
            return "it draws random numbers, or has another side effect"
        if _name(node).startswith("as_strided"):
            return "it depends on how PyTorch lays out memory"
        with contextlib.suppress(Exception):  # converters refuse with errors of many types
            tensors = [*node.all_input_nodes, *(items or [node])]
            if not free_symbols(list(map(value_of, tensors))) <= symbols.keys():
                return "the data decides a size"
            if any(_is_empty(each) or _is_sparse(each) for each in tensors):
                return "one of its tensors is empty or sparse"
            arguments = torch.fx.map_arg((node.args, node.kwargs, items), form_of)
            if (key := repr([node.target, arguments, [x.args[1] for x in items]])) not in converts:
                converts[key] = False
                importer.module(node.all_input_nodes, [node, *items], [], {})
                converts[key] = True
            if converts[key]:
                return None
        return "TVM cannot convert it"

    return why_left


def _stages(graph: GraphModule, left: set[Node]) -> dict[Node, int]:
    """Each operator's stage, counted from the end. Those with odd numbers can be built.

    An operator runs as late as it can, and those that stay keep their order. Each stage makes its
    own views and sizes, so a build gives only new tensors, and PyTorch makes every alias.
    """
    stages, floor = {graph.graph.output_node(): 0}, 0
    for node in reversed(_operators(graph)):
        latest = max((stages[user] for user in node.users), default=0)
        if _is_free(node) and node not in left and not (is_item(node) and node.args[0] in left):
            readers = collections.defaultdict(list)
            for user in node.users:
                readers[stages[user]].append(user)
            for stage, users in readers.items():
                with graph.graph.inserting_before(node):
                    own = node if stage == latest else graph.graph.node_copy(node)
                stages[own] = stage
                for user in users:
                    user.replace_input_with(node, own)
            stages.setdefault(node, 0)
        elif is_item(node):
            stages[node] = latest  # until its operator has a stage
        else:
            if node in left:
                stages[node] = floor = max(floor, latest + latest % 2)
            else:
                stages[node] = latest | 1
            stages |= dict.fromkeys(filter(is_item, node.users), stages[node])
    return stages
