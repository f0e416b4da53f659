"""A catalog operator as TVM's own operator library writes it, which is how models bring it."""

from typing import Any

from tunery.workloads.convolution import Conv2d
from tunery.workloads.matmul import Matmul
from tunery.workloads.normalization import LayerNorm, Softmax
from tunery.workloads.operator import Operator
from tunery.workloads.pooling import MaxPool2d


def topi_twin(operator: Operator) -> Any:
    from tvm import te

    inputs = [te.placeholder(spec.shape, spec.dtype, spec.name) for spec in operator.inputs()]
    function = te.create_prim_func([*inputs, _output(operator, *inputs)])
    return function.without_attr("layout_free_buffers")  # TOPI declares some weights constant


def _output(operator: Operator, *inputs: Any) -> Any:
    from tvm.topi import nn

    match operator:
        case Matmul(batch=None, bias=False, activation="none"):
            flips = {"transpose_a": operator.transpose_a, "transpose_b": operator.transpose_b}
            return nn.matmul(*inputs, **flips)
        case Conv2d(layout="NCHW", bias=False, activation="none"):
            window = operator.stride, operator.padding, operator.dilation
            return nn.group_conv2d_nchw(*inputs, *window, operator.groups)
        case MaxPool2d(layout="NCHW"):
            window = operator.stride, operator.dilation, operator.padding
            return nn.pool2d(*inputs, operator.kernel, *window, "max")
        case Softmax():
            return nn.softmax(*inputs)
        case LayerNorm():
            return nn.layer_norm(*inputs, [len(operator.shape) - 1], operator.epsilon)
    raise NotImplementedError(f"no twin for {operator.title()}")
