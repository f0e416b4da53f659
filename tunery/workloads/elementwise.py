import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from tunery.workloads.fields import Lowercase, Shape
from tunery.workloads.operator import Operator, with_example
from tunery.workloads.pointwise import FUNCTIONS
from tunery.workloads.tensors import Array, TensorSpec

if TYPE_CHECKING:
    FunctionName = str
else:
    FunctionName = Literal[tuple(FUNCTIONS)]


class Elementwise(Operator):
    """One function applied to each element of one tensor, or of two of the same shape."""

    model_config = with_example(op="elementwise", shape=[1024, 1024], function="add")

    op: Literal["elementwise"]
    shape: Shape = Field(description="[] is a scalar.")
    function: Annotated[FunctionName, Lowercase] = "add"

    def inputs(self) -> list[TensorSpec]:
        names = "xy"[: FUNCTIONS[self.function].arity]
        return [TensorSpec(name, self.shape, self.dtype) for name in names]

    def output_shape(self) -> tuple[int, ...]:
        return self.shape

    def flops(self) -> float:
        return float(math.prod(self.shape))

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        def apply(*index: Any) -> Any:
            values = (tensor[index].astype(self.accumulator) for tensor in inputs)
            return FUNCTIONS[self.function].tir(te, *values).astype(self.dtype)

        return te.compute(self.shape, apply, name="out")

    def reference(self, *inputs: Array) -> Array:
        return FUNCTIONS[self.function].numpy(*inputs)

    def library_call(self, *inputs: Array, out: Array) -> Array:
        function = FUNCTIONS[self.function].numpy
        return function(*inputs, out=out) if isinstance(function, np.ufunc) else function(*inputs)
