"""Operators on weights that are packed a few bits each into 32-bit words."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from tunery.workloads.fields import Extent, Lowercase
from tunery.workloads.operator import Operator, with_example
from tunery.workloads.tensors import Array, TensorSpec

Bits = Annotated[Literal[3, 4, 8], BeforeValidator(lambda v: int(v) if v in ("3", "4", "8") else v)]


class OnPackedWeights(Operator):
    """weight[k, n] = (code - zero) * scale.

    A word holds the codes of 32 // bits consecutive k, the first in its lowest bits. Each
    `group_size` consecutive k share a scale and a zero point, which defaults to 2 ** (bits - 1).
    """

    k: Extent = Field(
        title="Packed axis", description="The weights are packed and grouped along it."
    )
    n: Extent = Field(title="Other axis of the weights")
    bits: Bits = 4
    group_size: Extent = 32
    zero_point: bool = Field(False, description="Take a zero point for each group as an input.")

    @property
    def _per_word(self) -> int:
        return 32 // self.bits

    def weight_inputs(self) -> list[TensorSpec]:
        packed = TensorSpec("packed", (-(-self.k // self._per_word), self.n), "uint32")
        groups = -(-self.k // self.group_size), self.n
        names = ("scale", "zero") if self.zero_point else ("scale",)
        return [packed, *(TensorSpec(name, groups, self.dtype) for name in names)]

    def in_numpy(self) -> bool:
        return False

    def compute_weights(self, packed: Any, scale: Any, zero: Any = None) -> Any:
        from tvm import te

        def decode(k: Any, n: Any) -> Any:
            shift = (k % self._per_word * self.bits).astype("uint32")
            code = (packed[k // self._per_word, n] >> shift) & te.const(2**self.bits - 1, "uint32")
            group = k // self.group_size, n
            offset = te.const(2 ** (self.bits - 1), self.dtype) if zero is None else zero[group]
            # Through int32, since x86 has no conversion from unsigned lanes before AVX-512.
            value = code.astype("int32").astype(self.accumulator) - offset.astype(self.accumulator)
            return value * scale[group].astype(self.accumulator)

        return te.compute((self.k, self.n), decode, name="weight")

    def reference_weights(self, packed: Array, scale: Array, zero: Array | None = None) -> Array:
        k = np.arange(self.k, dtype="uint32")
        shifts = (k % self._per_word * self.bits)[:, None]
        codes = (packed[k // self._per_word] >> shifts) % 2**self.bits
        offset = 2 ** (self.bits - 1) if zero is None else zero[k // self.group_size]
        return np.asarray((codes.astype(scale.dtype) - offset) * scale[k // self.group_size])


class DecodeTranspose(OnPackedWeights):
    """Packed weights [k, n], decoded and transposed to [n, k]."""

    model_config = with_example(op="decode_transpose", k=1024, n=1024)

    op: Literal["decode_transpose"]

    def inputs(self) -> list[TensorSpec]:
        return self.weight_inputs()

    def output_shape(self) -> tuple[int, ...]:
        return self.n, self.k

    def flops(self) -> float:
        return 2.0 * self.k * self.n

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        weight = self.compute_weights(*inputs)
        return te.compute(
            (self.n, self.k), lambda n, k: weight[k, n].astype(self.dtype), name="out"
        )

    def reference(self, *inputs: Array) -> Array:
        return self.reference_weights(*inputs).T


class DecodeMatmul(OnPackedWeights):
    """x[m, k] times packed weights [k, n]."""

    model_config = with_example(op="decode_matmul", m=1, k=2048, n=2048)

    op: Literal["decode_matmul"]
    m: Extent = Field(title="Rows of the output")

    def inputs(self) -> list[TensorSpec]:
        return [TensorSpec("x", (self.m, self.k), self.dtype), *self.weight_inputs()]

    def output_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    def flops(self) -> float:
        return 2.0 * self.m * self.k * self.n

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        x, weight = inputs[0], self.compute_weights(*inputs[1:])
        k = te.reduce_axis((0, self.k), "k")
        total = te.compute(
            (self.m, self.n),
            lambda m, n: te.sum(x[m, k].astype(self.accumulator) * weight[k, n], axis=k),
            name="matmul",
        )
        if self.accumulator == self.dtype:
            return total
        return te.compute(total.shape, lambda m, n: total[m, n].astype(self.dtype), name="out")

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] @ self.reference_weights(*inputs[1:]))


class Float8Matmul(Operator):
    """x[m, k] times weights [k, n] that are 8-bit floats, times a scale for each column."""

    model_config = with_example(op="float8_matmul", m=1, k=2048, n=2048)

    op: Literal["float8_matmul"]
    m: Extent = Field(title="Rows of the output")
    k: Extent = Field(title="Length of each sum")
    n: Extent = Field(title="Columns of the output")
    format: Annotated[Literal["e4m3fn", "e5m2"], Lowercase] = Field(
        "e4m3fn", description="The weights' dtype is float8_e4m3fn or float8_e5m2."
    )

    def inputs(self) -> list[TensorSpec]:
        return [
            TensorSpec("x", (self.m, self.k), self.dtype),
            TensorSpec("weight", (self.k, self.n), f"float8_{self.format}"),
            TensorSpec("scale", (self.n,), self.dtype),
        ]

    def output_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    def flops(self) -> float:
        return 2.0 * self.m * self.k * self.n

    def in_numpy(self) -> bool:
        return False

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        (x, codes, scale), wide, k = inputs, self.accumulator, te.reduce_axis((0, self.k), "k")
        weight = te.compute(codes.shape, lambda k, n: self.widened(codes[k, n]), "decoded")
        total = te.compute(
            self.output_shape(),
            lambda m, n: te.sum(x[m, k].astype(wide) * weight[k, n], axis=k),
            name="matmul",
        )
        return te.compute(
            total.shape,
            lambda m, n: (total[m, n] * scale[n].astype(wide)).astype(self.dtype),
            "out",
        )

    def reference(self, *inputs: Array) -> Array:
        x, weight, scale = inputs
        return np.asarray(x @ weight.astype(x.dtype) * scale)
