"""An ONNX node as its converter sees it, and the table of converters."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .formulas import Formulas, as_tensor
from .levels import Dequantized
from .tensors import Tensor, UnsupportedError, checked_dtype, dtype, is_known, shape

# A tensor, a sequence of them as a tuple, or None for what is absent.
Value = Any
# Gives a value, a list with one for each output, or NotImplemented to use the operator's definition
# as a function of other operators, on the inputs that are then in `Node.given`.
Converter = Callable[["Node"], Any]
GraphRunner = Callable[[Any, Sequence[Value]], list[Value]]

CONVERTERS: dict[str, Converter] = {}
# These take over when a converter above finds that a shape is not known at import.
RUN_TIME_CONVERTERS: dict[str, Converter] = {}
# These come first if an input is `Dequantized`. NotImplemented passes the node on.
LEVEL_CONVERTERS: dict[str, Converter] = {}
REQUIRED: Any = object()
# The attributes of ONNX Runtime's operators that their converters do not read, with the values that
# change nothing. Its schemas cannot say: a log is built without it, and they omit many defaults.
# None stands for any value, where the attribute only tunes a feature that is itself refused.
NEUTRAL: dict[str, dict[str, Sequence[Any] | None]] = {
    "com.microsoft.Attention": {
        "do_rotary": [0],
        "past_present_share_buffer": [0],
        "rotary_embedding_dim": None,
    },
    "com.microsoft.EmbedLayerNormalization": {"mask_index_type": [0, 1]},
    "com.microsoft.FusedMatMul": {"transBatchA": [0], "transBatchB": [0]},
    "com.microsoft.GroupQueryAttention": {
        "causal": [1],
        "k_norm_epsilon": None,
        "k_quant_type": ["NONE"],
        "kv_cache_bit_width": [0],
        "q_norm_epsilon": None,
        "qk_norm_epsilon": None,
        "qk_output": [0],
        "sliding_window_cache": [0],
        "smooth_softmax": [-1, 0],
        "v_quant_type": ["NONE"],
    },
    "com.microsoft.MatMulNBits": {"weight_prepacked": [0]},
    "com.microsoft.RotaryEmbedding": {"is_packed_batching": [0], "scale": [1]},
}


class NotConstantError(UnsupportedError):
    """A converter needs at import what is known only at run time."""


def converts(
    *operators: str, table: dict[str, Converter] = CONVERTERS
) -> Callable[[Converter], Converter]:
    """Register a converter. An operator outside the standard domain is named `domain.Operator`."""

    def register(converter: Converter) -> Converter:
        table.update(dict.fromkeys(operators, converter))
        return converter

    return register


converts_at_run_time = functools.partial(converts, table=RUN_TIME_CONVERTERS)
converts_levels = functools.partial(converts, table=LEVEL_CONVERTERS)


def operator_of(proto: Any) -> str:
    return (
        str(proto.op_type) if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
    )


def schema_of(proto: Any, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(proto.op_type, opset, domain_of(proto))
    except onnx.defs.SchemaError:
        return None


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def dtype_named(code: int) -> str:
    return checked_dtype(str(helper.tensor_dtype_to_np_dtype(code)))


class Node:
    """Gives a converter the node's attributes and inputs, and notes which of them it asked for."""

    def __init__(
        self, proto: Any, opset: int, inputs: Sequence[Value], run_graph: GraphRunner
    ) -> None:
        self.proto = proto
        self.operator: str = proto.op_type
        self.opset = opset
        self.schema = schema_of(proto, opset)
        self.run_graph = run_graph
        self.given = list(inputs)
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._read_inputs: set[int] = set()
        # This hint about buffers, from before opset 6, never changed a result.
        self._read_attributes = {"consumed_inputs"}

    def attribute(self, name: str, default: Any = REQUIRED) -> Any:
        self._read_attributes.add(name)
        if name in self._attributes:
            return _decoded(self._attributes[name])
        if default is REQUIRED:
            raise ValueError(f"the attribute {name} is missing")
        return default

    def choice(self, name: str, *supported: Any) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        if (value := self.attribute(name, supported[0])) not in supported:
            raise self.refusal(name)
        return value

    def refusal(self, name: str, condition: str = "") -> UnsupportedError:
        value = self.attribute(name, None)
        shown = f"={value!r}" if isinstance(value, int | float | str | list) else ""
        return UnsupportedError(f"{name}{shown} is not supported {condition}".strip())

    def deferred(self, place: int) -> Value:
        """An input as it was given, which may be `Formulas` or `Dequantized`."""
        self._read_inputs.add(place)
        return self.given[place] if place < len(self.given) else None

    def optional(self, place: int, default: Value = None) -> Value:
        return default if (value := self.deferred(place)) is None else as_tensor(value)

    def input(self, place: int = 0) -> Value:
        if (value := self.optional(place)) is None:
            raise ValueError(f"{self._input_name(place)} is missing")
        return value

    def inputs(self) -> list[Value]:
        return [self.optional(place) for place in range(len(self.given))]

    def constant(self, place: int, default: Any = REQUIRED) -> Any:
        """An input that decides a shape, and so must be known at import."""
        value = self.input(place) if default is REQUIRED else self.optional(place)
        if value is None:
            return default
        if not is_known(value):
            cause = "depends on the model's inputs"
            if isinstance(given := self.deferred(place), Formulas):
                cause = f"varies as {', '.join(map(str, given.elements.ravel()))}"
            raise NotConstantError(f"{self._input_name(place)} must be a constant, but {cause}")
        return value

    def integers(self, name: str, place: int, default: Any = REQUIRED) -> Any:
        """A list that older opsets give as an attribute, and newer ones as a constant input."""
        value = self.attribute(name, None)
        value = self.constant(place, default) if value is None else value
        return None if value is None else [int(item) for item in np.ravel(value)]

    def sizes(self, name: str, place: int, default: Any = REQUIRED) -> Any:
        """As `integers`, of which some may be formulas of the model's dimensions."""
        if isinstance(value := self.deferred(place), Formulas):
            return list(value.elements.ravel())
        return self.integers(name, place, default)

    def operand(self, name: str, place: int, dtype: str) -> Tensor | None:
        """A number that older opsets give as an attribute, and newer ones as an input."""
        value = self.attribute(name, None)
        return self.optional(place) if value is None else np.array(value).astype(dtype)

    def with_first(self, value: Value, opset: int | None = None) -> "Node":
        """The node with another first input, for the converter of an operator that it wraps."""
        other = copy.copy(self)
        other.given, other.opset = [value], opset or self.opset
        other.operator = self.operator.removeprefix("QLinear")
        return other

    def wants(self, place: int) -> bool:
        return place < len(self.proto.output) and bool(self.proto.output[place])

    def convert(self) -> Any:
        operator = operator_of(self.proto)
        has_levels = any(isinstance(each, Dequantized) for each in self.given)
        on_levels = LEVEL_CONVERTERS.get(operator) if has_levels else None
        if on_levels and (result := on_levels(self)) is not NotImplemented:
            return result
        try:
            return CONVERTERS[operator](self) if operator in CONVERTERS else NotImplemented
        except NotConstantError:
            if operator not in RUN_TIME_CONVERTERS:
                raise
        return RUN_TIME_CONVERTERS[operator](self)

    def refuse_unread(self) -> None:
        """Refuse an input that the converter ignored, or an attribute unless it has its default."""
        declared = self.schema.attributes if self.schema else {}
        neutral = NEUTRAL.get(operator_of(self.proto), {})
        for name in sorted(self._attributes.keys() - self._read_attributes):
            default = declared[name].default_value if name in declared else None
            values = neutral.get(name, [_decoded(default)] if default and default.type else [])
            if values is not None and self.attribute(name) not in values:
                raise self.refusal(name)
        for place, value in enumerate(self.given):
            if value is not None and place not in self._read_inputs:
                raise UnsupportedError(f"{self._input_name(place)} is not supported")

    def _input_name(self, place: int) -> str:
        formal = self.schema.inputs if self.schema else []
        return f"input {formal[place].name!r}" if place < len(formal) else f"input {place}"


def definition_of(node: Node) -> Any:
    """The function of other operators by which the standard defines this one."""
    schema, function = node.schema, onnx.FunctionProto()
    if schema and schema.has_context_dependent_function:
        types = [type_of(value).SerializeToString() for value in node.inputs()]
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
        function.ParseFromString(
            schema.get_context_dependent_function_with_opset_version(
                version, node.proto.SerializeToString(), types
            )
        )
    elif schema and schema.has_function:
        version = _nearest(schema.function_opset_versions, node.opset)
        function.ParseFromString(schema.get_function_with_opset_version(version))
    else:
        raise UnsupportedError("the operator is not supported")
    if not function.node:
        raise UnsupportedError("this combination of inputs and attributes is not supported")
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def type_of(value: Value) -> Any:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, tuple):
        return helper.make_sequence_type_proto(type_of(value[0] if value else None))
    extents = [size if isinstance(size, int) else str(size) for size in shape(value)]
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype(value)))
    return helper.make_tensor_type_proto(code, extents)


def _decoded(attribute: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return plain(helper.get_attribute_value(attribute))
