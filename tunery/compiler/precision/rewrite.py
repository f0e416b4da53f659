"""A model with its layers in the precisions that were chosen for them."""

from collections.abc import Iterable, Sequence

import onnx
from onnx import helper, version_converter

from .forms import FLOAT32, MICROSOFT, Choice, Nodes, write
from .layers import Group, groups_in, inputs_of

# The first that has bfloat16 and scales by channel, and the version of the format that it needs.
LEAST_OPSET, LEAST_IR_VERSION = 13, 7
# The converter copies a model several times, so it sees no tensor of more values than this.
SMALL_TENSOR = 1024

# A group, the nodes that take its place, and what its sums then read.
Replacement = tuple[Group, Nodes, str]


def lowered(model: onnx.ModelProto, choices: Sequence[Choice]) -> onnx.ModelProto:
    """Raises ValueError if the choices were made for another graph."""
    if not (choices := [each for each in choices if each["precision"] != FLOAT32]):
        return model
    model, replacements = upgraded(model), []
    groups = {tuple(group.names): group for group in groups_in(model.graph)}
    for choice in choices:
        if not (group := groups.get(tuple(choice["layers"]))):
            raise ValueError(
                f"the model has no layer {choice['layers'][0]!r:.200} like the one that its "
                "precision was chosen for, so another model was tuned"
            )
        part = Nodes(f"{group.names[0]}/{choice['precision']}")
        replacements.append((group, part, write(part, group, choice, group.names)))
    return replaced(model, replacements)


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """In an opset that has all the forms."""
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if (version := next(versions, LEAST_OPSET)) >= LEAST_OPSET:
        return model
    graph, listed = model.graph, {value.name for value in model.graph.input}
    large = {x.name: x for x in graph.initializer if len(x.raw_data) > 4 * SMALL_TENSOR}
    inputs = [helper.make_tensor_value_info(n, x.data_type, x.dims) for n, x in large.items()]
    inputs = [*graph.input, *(value for value in inputs if value.name not in listed)]
    small = [tensor for tensor in graph.initializer if tensor.name not in large]
    try:
        result = _model_like(model, graph.node, inputs, small)
        result = version_converter.convert_version(result, LEAST_OPSET)
    except RuntimeError as error:
        raise ValueError(
            f"lower precision needs opset {LEAST_OPSET}, and onnx cannot convert this model from "
            f"{version}. Export it with a later opset: {error!s:.300}"
        ) from None
    weights = [*result.graph.initializer, *large.values()]
    return _model_like(result, result.graph.node, graph.input, weights)


def replaced(model: onnx.ModelProto, replacements: Sequence[Replacement]) -> onnx.ModelProto:
    """A new model, without the nodes and the weights that nothing uses any longer."""
    waiting, reads = dict[str, list[Nodes]](), dict[tuple[str, str], str]()
    for group, part, for_sums in replacements:
        waiting.setdefault(group.input, []).append(part)
        reads |= {(node.output[0], group.input): for_sums for node in group.sums}
    gone = {name for group, _, _ in replacements for name in group.names}
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        nodes += [new for x in node.input for part in waiting.pop(x, ()) for new in part.nodes]
        if node.op_type == "Add":
            inputs = [reads.get((node.output[0], name), name) for name in node.input]
            nodes.append(helper.make_node("Add", inputs, node.output, node.name))
        elif gone.isdisjoint(node.output):
            nodes.append(node)
    used, kept = {value.name for value in model.graph.output}, []
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            used.update(inputs_of(node))
            kept.append(node)
    weights = [*model.graph.initializer, *(x for _, p, _ in replacements for x in p.constants)]
    names = {tensor.name for tensor in weights}
    inputs = [value for value in model.graph.input if value.name not in names]
    result = _model_like(model, kept[::-1], inputs, [x for x in weights if x.name in used])
    if all(each.domain != MICROSOFT for each in result.opset_import):
        result.opset_import.add(domain=MICROSOFT, version=1)
    return result


def _model_like(
    model: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    weights: Iterable[onnx.TensorProto],
) -> onnx.ModelProto:
    result = onnx.ModelProto(opset_import=model.opset_import, functions=model.functions)
    result.ir_version, graph = max(model.ir_version, LEAST_IR_VERSION), result.graph
    graph.name = model.graph.name or "model"
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    graph.output.extend(model.graph.output)
    graph.initializer.extend(weights)
    graph.sparse_initializer.extend(model.graph.sparse_initializer)
    return result
