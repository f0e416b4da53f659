"""The model that users get: the source, with a custom operator in place of each compiled part."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx import helper

from tunery.custom_ops.graphs import Graph, in_order, renamed
from tunery.custom_ops.parts import Part


def assembled(graph: Graph, parts: Sequence[Part], domain: str) -> onnx.ModelProto:
    """Unless its shapes are fixed, a part keeps its own nodes too, for the sizes that it lacks."""
    given = {each.name for part in parts for each in part.outputs}
    nodes = [node for node in graph.nodes if given.isdisjoint(node.output)]
    nodes += (node for part in parts for node in _nodes_for(graph, part, domain))
    nodes = list(in_order(nodes, graph.outputs))
    model = graph.model_of(nodes, graph.inputs.values(), graph.model.graph.output)
    if parts:
        model.opset_import.append(helper.make_opsetid(domain, 1))
    if not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    made = {name for node in nodes for name in node.output} - set(graph.outputs)
    known = [*(x for part in parts for x in part.outputs), *graph.model.graph.value_info]
    model.graph.value_info.extend({x.name: x for x in known if x.name in made}.values())
    return model


def _nodes_for(graph: Graph, part: Part, domain: str) -> Iterator[Any]:
    outputs, prefix = [each.name for each in part.outputs], f"{domain}/{part.name}"

    def operator(name: str, results: Sequence[str]) -> Any:
        return helper.make_node(name, part.inputs, results, f"{domain}/{name}", domain=domain)

    def branch(kind: str, nodes: Sequence[Any]) -> Any:
        """A name may be given only once in a model, subgraphs included."""
        names = {x: f"{prefix}/{kind}/{x}" for node in nodes for x in node.output if x}
        results = [helper.make_value_info(names[each.name], each.type) for each in part.outputs]
        return helper.make_graph([renamed(node, names) for node in nodes], kind, [], results)

    if part.is_fixed:
        yield operator(part.name, outputs)
        return
    yield operator(f"{part.name}Fits", [fits := f"{prefix}/fits"])
    yield helper.make_node(
        *("If", [fits], outputs, prefix),
        then_branch=branch("compiled", [operator(part.name, outputs)]),
        else_branch=branch("source", [graph.nodes[place] for place in part.nodes]),
    )
