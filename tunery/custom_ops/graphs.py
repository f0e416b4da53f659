"""Reading an ONNX graph as values and the nodes that give them, and writing parts of it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from tunery.compiler.precision.layers import inputs_of

# From this version on, a weight need not be among the inputs.
LEAST_IR_VERSION = 4
# Past this many bytes of weights, they go to a file of their own. Protobuf takes at most 2 GiB.
MOST_INLINE_BYTES = 1 << 30


class Graph:
    """Nodes are known by their places."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.nodes = model, list(model.graph.node)
        self.weights = {each.name for each in model.graph.initializer}
        self.weights |= {each.values.name for each in model.graph.sparse_initializer}
        self.inputs = {x.name: x for x in model.graph.input if x.name not in self.weights}
        self.outputs = [each.name for each in model.graph.output]
        self.makers = {x: at for at, node in enumerate(self.nodes) for x in node.output if x}
        known = self.weights | self.inputs.keys() | self.makers.keys()
        self.reads = [[x for x in dict.fromkeys(inputs_of(n)) if x in known] for n in self.nodes]

    def needed_for(self, names: Iterable[str], among: Collection[int]) -> set[int]:
        """Those of some nodes that it takes to compute these values."""
        found, waiting = set[int](), list(names)
        while waiting:
            if (place := self.makers.get(waiting.pop(), -1)) in among and place not in found:
                found.add(place)
                waiting += self.reads[place]
        return found

    def model_of(
        self, nodes: Sequence[Any], inputs: Iterable[Any], outputs: Iterable[Any]
    ) -> onnx.ModelProto:
        """With the source's weights that these nodes read, and all that it says of itself."""
        model, source = onnx.ModelProto(), self.model
        for field, value in source.ListFields():
            if field.name != "graph":
                model.MergeFrom(onnx.ModelProto(**{field.name: value}))
        model.ir_version = max(source.ir_version, LEAST_IR_VERSION)
        graph, outputs = model.graph, list(outputs)
        graph.CopyFrom(
            helper.make_graph(nodes, source.graph.name or "graph", list(inputs), outputs)
        )
        graph.doc_string = source.graph.doc_string
        graph.metadata_props.extend(source.graph.metadata_props)
        read = {name for node in nodes for name in inputs_of(node)} | {x.name for x in outputs}
        graph.initializer.extend(x for x in source.graph.initializer if x.name in read)
        sparse = source.graph.sparse_initializer
        graph.sparse_initializer.extend(x for x in sparse if x.values.name in read)
        return model


def in_order(nodes: Sequence[Any], outputs: Iterable[str]) -> Iterator[Any]:
    """The nodes that the outputs need, each after those that it reads."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    seen, waiting = set[int](), [(makers[name], False) for name in outputs if name in makers]
    while waiting:
        place, is_ready = waiting.pop()
        if is_ready:
            yield nodes[place]
        elif place not in seen:
            seen.add(place)
            read = (makers[name] for name in inputs_of(nodes[place]) if name in makers)
            waiting += [(place, True), *((each, False) for each in sorted(read, reverse=True))]


def renamed(node: Any, names: Mapping[str, str]) -> Any:
    """A copy of a node that has no subgraph."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for own in (copy.input, copy.output):
        own[:] = [names.get(each, each) for each in own]
    return copy


def save(model: onnx.ModelProto, path: Path) -> Path:
    """A large model's weights are taken out of it, into a file beside this one."""
    is_large = sum(each.ByteSize() for each in model.graph.initializer) > MOST_INLINE_BYTES
    (weights := path.with_name(f"{path.name}_data")).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=is_large, location=weights.name)
    return path
