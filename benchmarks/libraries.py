"""The vendor library for an operator: OpenBLAS for a plain product, ONNX Runtime for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunery.workloads.conv2d import Conv2d
from tunery.workloads.matmul import Matmul
from tunery.workloads.operator import Operator
from tunery.workloads.tensors import Array


def library_name(operator: Operator) -> str:
    plain = isinstance(operator, Matmul) and not operator.bias and operator.activation == "none"
    return "OpenBLAS" if plain else "ONNX Runtime"


def library_kernel(
    operator: Operator, inputs: Sequence[Array], out: Array, threads: int
) -> Callable[[], object]:
    """A call that writes the result to `out`."""
    if library_name(operator) == "OpenBLAS":
        return lambda: operator.library_call(*inputs, out=out)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(_model(operator, inputs).SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_cpu_input(operator.inputs()[0].name, inputs[0])
    binding.bind_output("out", "cpu", 0, np.float32, out.shape, out.ctypes.data)
    return lambda: session.run_with_iobinding(binding)


def _model(operator: Operator, inputs: Sequence[Array]) -> Any:
    """Every input but the first is a constant, which ONNX Runtime packs ahead of time."""
    from onnx import TensorProto, helper, numpy_helper

    data, *weights = operator.inputs()
    kinds = _nodes(operator)
    nodes, sources = [], [spec.name for spec in operator.inputs()]
    for place, (kind, attributes) in enumerate(kinds, 1):
        result = "out" if place == len(kinds) else f"step{place}"
        nodes.append(helper.make_node(kind, sources, [result], **attributes))
        sources = [result]
    graph = helper.make_graph(
        nodes,
        operator.op,
        [helper.make_tensor_value_info(data.name, TensorProto.FLOAT, data.shape)],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, operator.output_shape())],
        [
            numpy_helper.from_array(a, spec.name)
            for a, spec in zip(inputs[1:], weights, strict=True)
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def _nodes(operator: Operator) -> list[tuple[str, dict[str, Any]]]:
    match operator:
        case Matmul(batch=None, activation="relu"):
            flips = {"transA": int(operator.transpose_a), "transB": int(operator.transpose_b)}
            return [("Gemm", flips), ("Relu", {})]
        case Conv2d(layout="NCHW", activation="none"):
            window = {"strides": operator.stride, "dilations": operator.dilation}
            return [("Conv", window | {"pads": operator.padding, "group": operator.groups})]
    raise NotImplementedError(f"no ONNX graph for {operator.title()}")
