"""The layers that may take a lower precision: products and convolutions with constant weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]


class Layer(NamedTuple):
    node: onnx.NodeProto
    weights: Array  # a product's are by input and then by output channel
    bias: Array | None


class Group(NamedTuple):
    """The layers that read one tensor. They share a precision, so it is rounded only once."""

    input: str
    layers: list[Layer]
    sums: list[onnx.NodeProto]  # the residual additions, if nothing else reads the tensor

    @property
    def names(self) -> list[str]:
        """A node may have no name, so a layer goes by that of its output."""
        return [layer.node.output[0] for layer in self.layers]

    @property
    def is_convolution(self) -> bool:
        return bool(self.layers[0].node.op_type == "Conv")


def groups_in(graph: onnx.GraphProto) -> list[Group]:
    """In the order in which they run. Those inside a branch, a loop or a function are left out."""
    constants = _constants_in(graph)
    readers, layers = defaultdict(list), defaultdict(list)
    for node in graph.node:
        for name in set(inputs_of(node)):
            readers[name].append(node)
        if layer := _layer_of(node, constants):
            layers[node.input[0], node.op_type == "Conv"].append(layer)
    outputs, groups = {value.name for value in graph.output}, []
    for (name, is_convolution), own in layers.items():
        sums = [node for node in readers[name] if node.op_type == "Add"]
        is_narrow = is_convolution and len(sums) + len(own) == len(readers[name])
        groups.append(Group(name, own, sums if is_narrow and name not in outputs else []))
    return groups


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """With those that its subgraphs take from outside."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute):
        yield from (value.name for value in graph.output)
        yield from (name for inner in graph.node for name in inputs_of(inner))


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _constants_in(graph: onnx.GraphProto) -> dict[str, Any]:
    """Each as its tensor and whether it is transposed. Exporters tie weights in these ways."""
    constants = {tensor.name: (tensor, False) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and "value" in (given := attributes_of(node)):
            constants[node.output[0]] = given["value"], False
        elif node.op_type in ("Identity", "Transpose") and node.input[0] in constants:
            tensor, is_transposed = constants[node.input[0]]
            if node.op_type == "Identity":
                constants[node.output[0]] = tensor, is_transposed
            elif len(tensor.dims) == 2 and attributes_of(node).get("perm", [1, 0]) == [1, 0]:
                constants[node.output[0]] = tensor, not is_transposed
    return constants


def _layer_of(node: onnx.NodeProto, constants: Mapping[str, Any]) -> Layer | None:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.domain not in ("", "ai.onnx"):
        return None
    given, names = attributes_of(node), list(filter(None, node.input[1:]))
    is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    if not (is_plain and names) or node.input[0] in constants or set(names) - constants.keys():
        return None
    tensor = constants[names[0]][0]
    if tensor.data_type != tensor.FLOAT or (len(tensor.dims) == 2) == (node.op_type == "Conv"):
        return None
    weights, *bias = (
        numpy_helper.to_array(each).T if is_transposed else numpy_helper.to_array(each)
        for each, is_transposed in map(constants.__getitem__, names)
    )
    weights = weights.T if given.get("transB") else weights
    return Layer(node, weights, bias[0] if bias else None) if weights.size else None
