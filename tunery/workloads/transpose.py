from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tunery.core.errors import InvalidError
from tunery.workloads.fields import Axes, Shape
from tunery.workloads.operator import Operator, with_example
from tunery.workloads.tensors import Array, TensorSpec


class Transpose(Operator):
    """A copy with the axes in another order."""

    model_config = with_example(op="transpose", shape=[1024, 2048])

    op: Literal["transpose"]
    shape: Shape = Field(description="Shape of the input.")
    axes: Axes | None = Field(None, description="As NumPy takes them. Default: reversed.")

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if sorted(self._order) != list(range(len(self.shape))):
            raise InvalidError(
                f"must name each of the input's axes once, and it has {len(self.shape)}",
                "axes",
            )
        return self

    @property
    def _order(self) -> list[int]:
        rank = len(self.shape)
        if self.axes is None:
            return list(reversed(range(rank)))
        return [axis + rank if axis < 0 else axis for axis in self.axes]

    def inputs(self) -> list[TensorSpec]:
        return [TensorSpec("x", self.shape, self.dtype)]

    def output_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self._order)

    def flops(self) -> float:
        return 0

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        places = [self._order.index(axis) for axis in range(len(self.shape))]
        return te.compute(
            self.output_shape(), lambda *i: inputs[0][tuple(i[p] for p in places)], name="out"
        )

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self._order).copy()

    def library_call(self, *inputs: Array, out: Array) -> Array:
        np.copyto(out, inputs[0].transpose(self._order))
        return out
