from typing import Any, Literal

import numpy as np
from pydantic import Field

from tunery.workloads.fields import Extent
from tunery.workloads.operator import Operator, with_example
from tunery.workloads.pointwise import WithEpilogue
from tunery.workloads.tensors import Array, TensorSpec


class Matmul(WithEpilogue):
    """Matrix product: out[m, n] = a[m, k] @ b[k, n]."""

    model_config = with_example(op="matmul", m=512, n=512, k=512)

    op: Literal["matmul"]
    m: Extent = Field(title="Rows of the output")
    n: Extent = Field(title="Columns of the output")
    k: Extent = Field(title="Length of each sum")
    batch: Extent | None = Field(None, description="Gives a, b and out a leading axis.")
    transpose_a: bool = Field(False, description="a is stored as [k, m].")
    transpose_b: bool = Field(False, description="b is stored as [n, k].")

    @property
    def _leading(self) -> tuple[int, ...]:
        return () if self.batch is None else (self.batch,)

    def plain_inputs(self) -> list[TensorSpec]:
        a = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        b = (self.n, self.k) if self.transpose_b else (self.k, self.n)
        return [
            TensorSpec("a", self._leading + a, self.dtype),
            TensorSpec("b", self._leading + b, self.dtype),
            *self.bias_inputs(self.n),
        ]

    @property
    def suits_int4_cores(self) -> bool:
        return self.transpose_b and not self.transpose_a and min(self.m, self.n) >= 8

    def output_shape(self) -> tuple[int, ...]:
        return (*self._leading, self.m, self.n)

    def flops(self) -> float:
        return 2.0 * (self.batch or 1) * self.m * self.n * self.k

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        a, b = inputs[:2]
        k = te.reduce_axis((0, self.k), "k")

        def product(*index: Any) -> Any:
            *batch, i, j = index
            left = a[(*batch, k, i) if self.transpose_a else (*batch, i, k)]
            right = b[(*batch, j, k) if self.transpose_b else (*batch, k, j)]
            return te.sum(self.widened(left) * self.widened(right), axis=k)

        total = te.compute(self.output_shape(), product, name="matmul")
        return self.compute_epilogue(total, inputs[2:], axis=-1)

    def reference(self, *inputs: Array) -> Array:
        return self.library_call(*inputs, out=np.empty(self.output_shape(), inputs[0].dtype))

    def in_numpy(self) -> bool:
        return super().in_numpy() and self.output_dtype == self.dtype  # it would sum int8 in int8

    def library_call(self, *inputs: Array, out: Array) -> Array:
        a, b = inputs[:2]
        np.matmul(a.mT if self.transpose_a else a, b.mT if self.transpose_b else b, out=out)
        return self.reference_epilogue(out, inputs[2:], axis=-1)


class GroupedMatmul(Operator):
    """A mixture of experts' product: out[i] = a[i] @ b[expert[i]], with the rows in any order."""

    model_config = with_example(op="grouped_matmul", experts=8, m=256, n=512, k=256)

    op: Literal["grouped_matmul"]
    experts: Extent = Field(description="b is [experts, k, n].")
    m: Extent = Field(title="Rows of the output", description="Each has its expert, as int32.")
    n: Extent = Field(title="Columns of the output")
    k: Extent = Field(title="Length of each sum")
    constant_weights: bool = Field(
        False, description="b does not change between calls, so it may be packed ahead."
    )

    def inputs(self) -> list[TensorSpec]:
        return [
            TensorSpec("a", (self.m, self.k), self.dtype),
            TensorSpec("b", (self.experts, self.k, self.n), self.dtype),
            TensorSpec("expert", (self.m,), "int32"),
        ]

    def output_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k

    def in_numpy(self) -> bool:
        return False

    def prim_func(self, native_math: bool = False) -> Any:
        function = super().prim_func(native_math)
        return function.with_attr("layout_free_buffers", [1]) if self.constant_weights else function

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        (a, b, expert), wide, k = inputs, self.accumulator, te.reduce_axis((0, self.k), "k")
        total = te.compute(
            self.output_shape(),
            lambda i, j: te.sum(a[i, k].astype(wide) * b[expert[i], k, j].astype(wide), axis=k),
            name="matmul",
        )
        return self.narrowed(total)

    def reference(self, *inputs: Array) -> Array:
        a, b, expert = inputs
        out = np.empty(self.output_shape(), a.dtype)
        for number in np.unique(expert):
            out[expert == number] = a[expert == number] @ b[int(number)]
        return out
