"""The nodes that compute a group of layers in each precision.

A choice is plain data: `layers`, `precision`, and what calibration found out about their input.
That is its `range` and its channels' `means` for convolutions, and `smoothing` for products.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .layers import Array, Group, Layer, attributes_of

Choice = Mapping[str, Any]

FLOAT32, BFLOAT16, INT8 = "float32", "bfloat16", "int8"
# These give each block of values along a product's sum a scale of its own: bits, and block size.
BLOCKS = {"int8_b32": (8, 32), "int8_b64": (8, 64), "int8_b128": (8, 128), "int4_b32": (4, 32)}
MICROSOFT = "com.microsoft"
# A quantised bias leaves this much of an int32 to itself, and the rest to the products.
LARGEST_BIAS = 2**30
SMALLEST_SCALE = 1e-15


def packed(values: Array) -> str:
    """One number for each channel, as text. It is rounded to bfloat16."""
    return base64.b64encode(values.astype(ml_dtypes.bfloat16).tobytes()).decode()


def _unpacked(text: str, channels: int) -> Array:
    values = np.frombuffer(base64.b64decode(text), ml_dtypes.bfloat16).astype("float32")
    if values.size != channels:
        raise ValueError(f"a layer has {channels} channels, and was calibrated with {values.size}")
    return values


class Nodes:
    """A part of a graph, whose new names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: Any, gives: int = 1, **attributes: Any) -> Any:
        """An input is a name, a constant, or None to leave it out. Gives the results' names."""
        names = [self._name_of(each) for each in inputs if each is not None]
        outputs = [f"{self._prefix}/{len(self.nodes)}.{place}" for place in range(gives)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs if gives > 1 else outputs[0]

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = f"{self._prefix}/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def write(part: Nodes, group: Group, choice: Choice, outputs: Sequence[str]) -> str:
    """Add the group's layers, with `outputs` as their results. Gives the input for its sums."""
    precision, x, for_sums = choice["precision"], group.input, group.input
    if precision == FLOAT32:
        results = [_in_floats(part, layer, x, layer.weights) for layer in group.layers]
    elif precision == BFLOAT16:
        results = _in_bfloat16(part, group)
    elif group.is_convolution and precision == INT8:
        for_sums, scale = _rounded(part, x, *choice["range"])
        results = [_convolution(part, each, for_sums, scale, choice) for each in group.layers]
    elif not group.is_convolution and (precision == INT8 or precision in BLOCKS):
        results = _products(part, group, choice)
    else:
        raise ValueError(f"the layer {group.names[0]!r:.200} cannot be in {precision!r:.80}")
    renamed = dict(zip(results, outputs, strict=True))
    for node in part.nodes:
        node.output[0] = renamed.get(node.output[0], node.output[0])
    return for_sums


def _like(part: Nodes, layer: Layer, *inputs: Any) -> Any:
    return part.add(layer.node.op_type, *inputs, **attributes_of(layer.node))


def _with_bias(part: Nodes, product: str, layer: Layer) -> Any:
    return product if layer.bias is None else part.add("Add", product, layer.bias)


def _in_floats(part: Nodes, layer: Layer, x: str, weights: Any) -> Any:
    if layer.node.op_type == "Conv":
        return _like(part, layer, x, weights, layer.bias)
    return _with_bias(part, part.add("MatMul", x, weights), layer)


def _in_bfloat16(part: Nodes, group: Group) -> list[str]:
    """Both operands are rounded, and the sums stay in float32."""
    narrow, results = part.add("Cast", group.input, to=TensorProto.BFLOAT16), []
    x = part.add("Cast", narrow, to=TensorProto.FLOAT)
    for layer in group.layers:
        weights = part.add("Cast", layer.weights.astype(ml_dtypes.bfloat16), to=TensorProto.FLOAT)
        results.append(_in_floats(part, layer, x, weights))
    return results


def _rounded(part: Nodes, x: str, low: float, high: float) -> tuple[str, Any]:
    """The tensor after a way through bytes, and their scale."""
    scale = np.float32(max((high - low) / 255, SMALLEST_SCALE))
    zero = np.uint8(np.clip(round(-low / scale), 0, 255))
    codes = part.add("QuantizeLinear", x, scale, zero)
    return part.add("DequantizeLinear", codes, scale, zero), scale


def _codes(weights: Array, axis: Any, least_scale: Any = 0) -> tuple[Array, Array]:
    """Symmetric int8, and its scales, each of which serves all that lies along `axis`."""
    scales = np.abs(weights).max(axis, keepdims=True) / np.float32(127)
    scales = np.maximum(np.maximum(scales, least_scale), SMALLEST_SCALE).astype("float32")
    return np.rint(weights / scales).astype("int8"), scales


def _convolution(part: Nodes, layer: Layer, x: str, x_scale: Any, choice: Choice) -> Any:
    count, depth = layer.weights.shape[:2]
    weights, groups = layer.weights.reshape(count, -1), attributes_of(layer.node).get("group", 1)
    bias = np.zeros(count) if layer.bias is None else layer.bias.astype("float64")
    codes, scales = _codes(weights, 1, np.abs(bias)[:, None] / x_scale / LARGEST_BIAS)
    # Activations are seldom centred, so the weights' rounding shifts each output by a constant.
    rounding = (codes * scales - weights).reshape(groups, count // groups, depth, -1)
    means = _unpacked(choice["means"], groups * depth).reshape(groups, 1, depth)
    bias -= (rounding.sum(3, "float64") * means).sum(2).ravel()
    codes, scales = codes.reshape(layer.weights.shape), scales.ravel()
    whole = np.rint(bias / (x_scale * scales)).astype("int32")
    return _like(
        part,
        layer,
        x,
        part.add("DequantizeLinear", codes, scales, np.zeros(count, "int8"), axis=0),
        part.add("DequantizeLinear", whole, x_scale * scales, np.zeros(count, "int32"), axis=0),
    )


def _products(part: Nodes, group: Group, choice: Choice) -> list[str]:
    """Activations get their scales as the model runs. Their outliers move into the weights."""
    factors = _unpacked(choice["smoothing"], len(group.layers[0].weights))
    x, results = part.add("Mul", group.input, 1 / factors), []
    if choice["precision"] == INT8:
        x, x_scale, zero = part.add("DynamicQuantizeLinear", x, gives=3)
    for layer in group.layers:
        weights = layer.weights * factors[:, None]
        if choice["precision"] == INT8:
            codes, scales = _codes(weights, 0)
            sums = part.add("Cast", part.add("MatMulInteger", x, codes, zero), to=TensorProto.FLOAT)
            product = part.add("Mul", sums, part.add("Mul", x_scale, scales.ravel()))
        else:
            product = _by_blocks(part, x, weights, *BLOCKS[choice["precision"]])
        results.append(_with_bias(part, product, layer))
    return results


def _by_blocks(part: Nodes, x: str, weights: Array, bits: int, size: int) -> Any:
    (depth, count), middle = weights.shape, 2 ** (bits - 1)
    blocks = weights.reshape(-1, size, count)
    if bits == 8:
        codes, scales = _codes(blocks, 1)
    else:
        # With so few codes, the one that has no opposite goes to the value furthest from zero.
        low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
        scales = np.where(-low > high, low, high) / np.float32(-middle)
        scales[np.abs(scales) < SMALLEST_SCALE] = SMALLEST_SCALE
        codes = np.minimum(np.rint(blocks / scales), middle - 1).astype("int8")
    codes = codes.view("uint8") + np.uint8(middle)
    codes = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    sizes = {"K": depth, "N": count, "bits": bits, "block_size": size, "accuracy_level": 4}
    operands = codes.transpose(2, 0, 1), scales[:, 0].T
    return part.add("MatMulNBits", x, *operands, domain=MICROSOFT, **sizes)
