import math
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from tunery.errors import InvalidError
from tunery.workloads.fields import Extent, Margins, Pair, Uppercase
from tunery.workloads.pointwise import WithEpilogue
from tunery.workloads.tensors import Array, TensorSpec

T = TypeVar("T")


class Conv2d(WithEpilogue):
    """2-D convolution. Weights are OIHW for layout NCHW, and HWIO for NHWC."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"op": "conv2d", "c": 64, "h": 56, "w": 56, "k": 64, "kernel": 3, "padding": 1}
            ]
        }
    )

    op: Literal["conv2d"]
    n: Extent = Field(1, description="Batch size.")
    c: Extent = Field(description="Input channels.")
    h: Extent = Field(description="Input height.")
    w: Extent = Field(description="Input width.")
    k: Extent = Field(description="Output channels.")
    kernel: Pair = Field(description="Window: one size, or height and width.")
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Margins = Field(
        (0, 0, 0, 0),
        description="Zeros around the input: one size; height and width; "
        "or top, left, bottom and right.",
    )
    groups: Extent = Field(1, description="Must divide c and k.")
    layout: Annotated[Literal["NCHW", "NHWC"], Uppercase] = "NCHW"

    @model_validator(mode="after")
    def _check_geometry(self) -> Self:
        if self.c % self.groups or self.k % self.groups:
            raise InvalidError(
                f"{self.groups} groups must divide both c={self.c} and k={self.k}", "groups"
            )
        if min(self._output_size) < 1:
            raise InvalidError(
                "the kernel is larger than its input: with dilation it spans {}x{}, and the "
                "padded input is {}x{}".format(*self._span, *self._padded_size),
                "kernel",
            )
        return self

    @property
    def _padded_size(self) -> tuple[int, int]:
        top, left, bottom, right = self.padding
        return self.h + top + bottom, self.w + left + right

    @property
    def _span(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)]

    @property
    def _output_size(self) -> list[int]:
        axes = zip(self._padded_size, self._span, self.stride, strict=True)
        return [(size - span) // stride + 1 for size, span, stride in axes]

    def _image(self, n: T, c: T, h: T, w: T) -> tuple[T, ...]:
        return (n, c, h, w) if self.layout == "NCHW" else (n, h, w, c)

    def _filter(self, o: T, i: T, h: T, w: T) -> tuple[T, ...]:
        return (o, i, h, w) if self.layout == "NCHW" else (h, w, i, o)

    def _as_nchw(self, index: tuple[T, ...]) -> list[T]:
        return [index[self.layout.index(axis)] for axis in "NCHW"]

    def inputs(self) -> list[TensorSpec]:
        weights = self._filter(self.k, self.c // self.groups, *self.kernel)
        return [
            TensorSpec("data", self._image(self.n, self.c, self.h, self.w), self.dtype),
            TensorSpec("weight", weights, self.dtype),
            *self.bias_inputs(self.k),
        ]

    def output_shape(self) -> tuple[int, ...]:
        return self._image(self.n, self.k, *self._output_size)

    def flops(self) -> float:
        return 2.0 * math.prod((*self.output_shape(), self.c // self.groups, *self.kernel))

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        data = self._compute_padded(inputs[0]) if any(self.padding) else inputs[0]
        depth = self.c // self.groups
        rc = te.reduce_axis((0, depth), "rc")
        ry = te.reduce_axis((0, self.kernel[0]), "ry")
        rx = te.reduce_axis((0, self.kernel[1]), "rx")

        def window_sum(*index: Any) -> Any:
            n, k, y, x = self._as_nchw(index)
            channel = rc if self.groups == 1 else k // (self.k // self.groups) * depth + rc
            row = y * self.stride[0] + ry * self.dilation[0]
            column = x * self.stride[1] + rx * self.dilation[1]
            pixel = data[self._image(n, channel, row, column)].astype(self.accumulator)
            weight = inputs[1][self._filter(k, rc, ry, rx)].astype(self.accumulator)
            return te.sum(pixel * weight, [rc, ry, rx] if self.layout == "NCHW" else [ry, rx, rc])

        total = te.compute(self.output_shape(), window_sum, name="conv2d")
        return self.compute_epilogue(total, inputs[2:], axis=self.layout.index("C"))

    def _compute_padded(self, data: Any) -> Any:
        from tvm import te

        top, left = self.padding[:2]

        def pad(*index: Any) -> Any:
            n, c, y, x = self._as_nchw(index)
            inside = te.all(y >= top, y < top + self.h, x >= left, x < left + self.w)
            pixel = data[self._image(n, c, y - top, x - left)]
            return te.if_then_else(inside, pixel, te.const(0, self.dtype))

        return te.compute(self._image(self.n, self.c, *self._padded_size), pad, name="padded")

    def reference(self, *inputs: Array) -> Array:
        data, weight = inputs[:2]
        if self.layout == "NHWC":
            data, weight = data.transpose(0, 3, 1, 2), weight.transpose(3, 2, 0, 1)
        top, left, bottom, right = self.padding
        data = np.pad(data, [(0, 0), (0, 0), (top, bottom), (left, right)])
        height, width = self._output_size
        depth = self.c // self.groups
        total = np.zeros((self.n, self.groups, self.k // self.groups, height * width), data.dtype)
        for y, x in np.ndindex(self.kernel):
            shifted = data[:, :, y * self.dilation[0] :, x * self.dilation[1] :]
            pixels = shifted[:, :, :: self.stride[0], :: self.stride[1]][:, :, :height, :width]
            taps = weight[:, :, y, x].reshape(self.groups, -1, depth).copy()
            total += taps @ pixels.reshape(self.n, self.groups, depth, -1)
        image = total.reshape(self.n, self.k, height, width)
        return self.reference_epilogue(image, inputs[2:], axis=1).transpose(self._image(0, 1, 2, 3))

    def in_numpy(self) -> bool:
        return False
