"""From an ONNX model to a Relax module, whose extents are fixed or vary within ranges.

Each node is computed in NumPy if its inputs are constants, or else given to its converter, or else
replaced by the function that defines it. What none of these can do is refused, naming the node.
"""

import contextlib
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from tvm import relax

from ..dimensions import Range
from ..passes.ranges import with_ranges
from ..passes.relax_calls import INPUT_NAMES, OUTPUT_NAMES
from . import (  # noqa: F401 (they register the converters)
    attention,
    control,
    dynamic,
    elementwise,
    from_tvm,
    indexing,
    integers,
    layers,
    microsoft,
    qlinear,
    quantized,
    recurrent,
    reductions,
    resize,
    shapes,
    sizes,
    windows,
)
from .blockers import BlockedError, Blockers, stand_ins
from .extents import is_ranged, within
from .formulas import as_tensor
from .node import (
    CONVERTERS,
    Node,
    Value,
    definition_of,
    domain_of,
    dtype_named,
    operator_of,
    schema_of,
)
from .tensors import INTEGERS, UnsupportedError, dtype, expression, is_known, known_if_empty, shape

# The arithmetic that models do on shapes and indices, for which onnx's NumPy code is used. The
# converters of operators that only move elements take constants themselves.
FOLDED = frozenset(
    """
    Abs Add And Ceil Clip Cos Div Equal Exp Floor Greater GreaterOrEqual Less LessOrEqual Log Max
    Min Mod Mul Neg Not Or Reciprocal Round Sign Sin Sqrt Sub Sum Where Xor
    """.split()  # noqa: SIM905
)
MAX_CALL_DEPTH = 50


def import_model(
    model: Any,
    shapes: Mapping[str, Sequence[Any]],
    ranges: Mapping[Any, Range],
    only_ranges: bool = False,
) -> Any:
    """`main` takes the inputs that are not initializers, and gives the outputs, in their order.

    An extent in `shapes` is an int, or a formula of the variables in `ranges`. With
    `only_ranges`, a node is refused if the data decides the size of its result.
    """
    scope = _scope_of(model, blockers := Blockers(), only_ranges)
    if unknown := sorted(
        {operator_of(each) for each in model.graph.node if scope.is_unknown(each)}
    ):
        blockers.add(
            UnsupportedError(f"these operators are not supported by Tunery: {', '.join(unknown)}")
        )
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    parameters = []
    for value in inputs:
        scope.values[value.name] = BlockedError()
        with blockers.inside(f"input {value.name!r}", []):
            parameters.append(x := _parameter(value, shapes[value.name]))
            scope.values[value.name] = known_if_empty(x)

    builder = relax.BlockBuilder()
    names = [[value.name for value in values] for values in (inputs, model.graph.output)]
    attributes = {"num_input": len(parameters), INPUT_NAMES: names[0], OUTPUT_NAMES: names[1]}
    with builder.function("main", parameters, attributes), within(ranges):
        output = relax.Tuple([])
        try:
            with builder.dataflow(), np.errstate(all="ignore"):
                results, outputs = [], []
                with contextlib.suppress(BlockedError):
                    results = scope.run_graph(model.graph, [])
                for name, result in zip(names[1], results, strict=False):
                    with blockers.inside(f"output {name!r}", []):
                        outputs.append(_output(result))
                blockers.raise_any()
                output = builder.emit_output(relax.Tuple(outputs) if outputs[1:] else outputs[0])
        finally:
            builder.emit_func_output(output)  # or TVM prints a warning about the open block
    module = relax.transform.DeadCodeElimination()(builder.get())
    module["main"] = with_ranges(module["main"], {v.name: each for v, each in ranges.items()})
    return module


def is_supported(node: Any, model: Any) -> bool:
    """Whether the importer knows its operator at all."""
    return not _scope_of(model, Blockers()).is_unknown(node)


def _scope_of(model: Any, blockers: Blockers, only_ranges: bool = False) -> "Scope":
    functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
    return Scope(ChainMap(), _opsets_of(model), functions, blockers, only_ranges)


@dataclass(frozen=True)
class Scope:
    """The values that the nodes of one graph or function can name."""

    values: ChainMap[str, Value]
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], Any]
    blockers: Blockers
    only_ranges: bool
    depth: int = 0

    def is_unknown(self, proto: Any) -> bool:
        schema = schema_of(proto, self._opset(proto))
        defined = schema and (schema.has_function or schema.has_context_dependent_function)
        return not (defined or operator_of(proto) in CONVERTERS or self._local_function(proto))

    def run_graph(self, graph: Any, arguments: Sequence[Value]) -> list[Value]:
        """Convert a graph, which sees this scope's values. Gives its outputs."""
        values: MutableMapping[str, Value] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        for sparse in graph.sparse_initializer:
            values[sparse.values.name] = shapes.dense(sparse)
        values.update(zip((value.name for value in graph.input), arguments, strict=False))
        inner = replace(self, values=self.values.new_child(values))
        return inner._run(graph.node, [value.name for value in graph.output])

    def _run(self, nodes: Sequence[Any], outputs: Sequence[str]) -> list[Value]:
        for proto in nodes:
            inputs, results = list[Value](), None
            with self.blockers.inside(title_of(proto), inputs):
                inputs += [self._value(name) for name in proto.input]
                # The model's own unknown operators are listed already, in one line.
                if not (self.blockers.is_outermost and self.is_unknown(proto)):
                    given = self._convert(proto, inputs)
                    if self.only_ranges and not all(map(_has_ranged_shape, given)):
                        raise UnsupportedError("the size of its result depends on the data")
                    results = given
            if results is None:
                results = stand_ins(proto, self._opset(proto), inputs)
            results += [NotImplemented] * (len(proto.output) - len(results))
            for place, (name, result) in enumerate(zip(proto.output, results, strict=False)):
                # An output that the converter does not give matters only if something uses it.
                lacking = UnsupportedError(f"{title_of(proto)}: output {place} is not supported")
                self.values[name] = lacking if result is NotImplemented else result
        return [self._value(name) for name in outputs]

    def _value(self, name: str) -> Value:
        if not name:
            return None
        if name not in self.values:
            raise ValueError(f"the graph uses {name!r} before anything gives it")
        if isinstance(value := self.values[name], UnsupportedError):
            self.blockers.add(value, titled=False)
        if isinstance(value, Exception):
            raise BlockedError
        return value

    def _convert(self, proto: Any, inputs: list[Value]) -> list[Value]:
        if function := self._local_function(proto):
            return self._call(function, proto, inputs, function.attribute_proto)
        node = Node(proto, self._opset(proto), inputs, self.run_graph)
        if (results := sizes.folded(node)) is not NotImplemented:
            node.refuse_unread()
            return list(results)
        node = Node(proto, self._opset(proto), inputs, self.run_graph)  # with nothing yet read
        known = all(value is None or is_known(value) for value in inputs)
        if known and operator_of(proto) in FOLDED and node.opset >= 7:
            return _evaluated(node)
        results = node.convert()
        if results is NotImplemented:
            function = definition_of(node)
            declared = node.schema.attributes
            for attribute in proto.attribute:
                if attribute.name not in declared:
                    raise node.refusal(attribute.name)
            defaults = [each.default_value for each in declared.values() if each.default_value.type]
            return self._call(function, proto, node.given, defaults)
        node.refuse_unread()
        return results if isinstance(results, list) else [results]

    def _call(
        self, function: Any, caller: Any, inputs: list[Value], defaults: Sequence[Any]
    ) -> list[Value]:
        if self.depth >= MAX_CALL_DEPTH:
            raise UnsupportedError("a function that calls itself is not supported")
        attributes = {attribute.name: attribute for attribute in [*defaults, *caller.attribute]}
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**self.opsets, **_opsets_of(function)}
        inner = replace(self, values=ChainMap(values), opsets=opsets, depth=self.depth + 1)
        nodes = [_with_attributes(proto, attributes) for proto in function.node]
        # The definition of an operator leaves out the outputs that its caller does not ask for.
        outputs = zip(function.output, caller.output, strict=False)
        return inner._run(nodes, [name if wanted else "" for name, wanted in outputs])

    def _local_function(self, proto: Any) -> Any:
        return self.functions.get((domain_of(proto), proto.op_type, proto.overload))

    def _opset(self, proto: Any) -> int:
        return self.opsets.get(domain_of(proto), 1)


def _has_ranged_shape(value: Value) -> bool:
    is_tensor = isinstance(getattr(value, "ty", None), relax.TensorType)
    return not is_tensor or all(map(is_ranged, shape(value)))


def _opsets_of(owner: Any) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in owner.opset_import}


def title_of(proto: Any) -> str:
    if proto.name or not proto.output:
        return f"{proto.op_type} node {proto.name!r}"
    return f"{proto.op_type} node that gives {proto.output[0]!r}"


def _parameter(value: Any, extents: Sequence[Any]) -> Any:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError("only tensors are supported")
    kind = relax.TensorType(list(extents), dtype_named(value.type.tensor_type.elem_type))
    return relax.Var(re.sub(r"\W", "_", value.name), kind)


def _output(value: Value) -> Any:
    if isinstance(value, tuple):
        return relax.Tuple(list(map(_output, value)))
    if value is None:
        raise UnsupportedError("an empty optional is not supported")
    return expression(as_tensor(value))


def _evaluated(node: Node) -> list[Value]:
    if node.operator == "Div" and dtype(node.input()) in INTEGERS:
        a, b = node.inputs()  # some versions of onnx would divide them as floats
        return [np.asarray((a - np.fmod(a, b)) // b)]
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.domain = ""
    feeds = dict(zip(proto.input, node.inputs(), strict=True))
    results = ReferenceEvaluator(proto, opsets={"": node.opset}).run(None, feeds)
    return [np.asarray(result) for result in results]


def _with_attributes(proto: Any, attributes: Mapping[str, Any]) -> Any:
    """A copy of a function's node, with the caller's attributes in place of references to them."""
    bound = onnx.NodeProto()
    bound.CopyFrom(proto)
    del bound.attribute[:]
    for attribute in proto.attribute:
        source = attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is None:
            continue
        copy = bound.attribute.add()
        copy.CopyFrom(source)
        copy.name = attribute.name
        for inner in copy.g.node if source is attribute else ():
            inner.CopyFrom(_with_attributes(inner, attributes))
    return bound
