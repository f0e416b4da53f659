import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from tunery.core.errors import InvalidError
from tunery.workloads import fields
from tunery.workloads.fields import Extent, Uppercase
from tunery.workloads.operator import with_example
from tunery.workloads.pointwise import WithEpilogue
from tunery.workloads.tensors import Array, TensorSpec
from tunery.workloads.window import PADDING_2D, Windowed

T = TypeVar("T")


class Convolution(WithEpilogue, Windowed):
    k: Extent = Field(title="Output channels")
    groups: Extent = Field(1, description="Must divide c and k.")

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.c % self.groups or self.k % self.groups:
            raise InvalidError(
                f"{self.groups} groups must divide both c={self.c} and k={self.k}", "groups"
            )
        return self

    def _filter(self, o: T, i: T, tap: Sequence[T]) -> tuple[T, ...]:
        if self.batch_axis:
            return (*tap, o, i)
        return (o, i, *tap) if self.channel_axis == 1 else (*tap, i, o)

    def plain_inputs(self) -> list[TensorSpec]:
        weights = self._filter(self.k, self.c // self.groups, self.kernel)
        return [
            self.data_input(),
            TensorSpec("weight", weights, self.dtype),
            *self.bias_inputs(self.k),
        ]

    @property
    def suits_int4_cores(self) -> bool:
        pixels = self.n * math.prod(self.output_size)
        return self.layout == "HWNC" and self.groups == 1 and min(pixels, self.k) >= 8

    def output_shape(self) -> tuple[int, ...]:
        return self.image(self.n, self.k, self.output_size)

    def flops(self) -> float:
        return 2.0 * math.prod((*self.output_shape(), self.c // self.groups, *self.kernel))

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        data = self.compute_padded(inputs[0], self.margins, 0)
        depth = self.c // self.groups
        rc, taps = te.reduce_axis((0, depth), "rc"), self.window_axes()

        def window_sum(*index: Any) -> Any:
            n, k, place = self.parts(index)
            channel = rc if self.groups == 1 else k // (self.k // self.groups) * depth + rc
            pixel = data[self.image(n, channel, self.under_window(place, taps))]
            weight = inputs[1][self._filter(k, rc, taps)]
            product = self.widened(pixel) * self.widened(weight)
            return te.sum(product, [rc, *taps] if self.channel_axis == 1 else [*taps, rc])

        total = te.compute(self.output_shape(), window_sum, name=self.op)
        return self.compute_epilogue(total, inputs[2:], self.channel_axis)

    def reference(self, *inputs: Array) -> Array:
        data, weight = inputs[:2]
        axes = self._filter("o", "i", "t" * len(self.kernel))
        by_tap = np.moveaxis(weight, (axes.index("o"), axes.index("i")), (-2, -1))
        depth = self.c // self.groups
        shape = self.n, self.groups, self.k // self.groups, math.prod(self.output_size)
        total = np.zeros(shape, data.dtype)
        for tap, pixels in self.taps(data, 0):
            weights = by_tap[tap].reshape(self.groups, -1, depth).copy()
            total += weights @ pixels.reshape(self.n, self.groups, depth, -1)
        image = self.reference_epilogue(total.reshape(-1, self.k, *self.output_size), inputs[2:], 1)
        return np.moveaxis(image, (0, 1), (self.batch_axis, self.channel_axis))


class Conv1d(Convolution):
    """1-D convolution. Weights are OIW for layout NCW, and WIO for NWC."""

    model_config = with_example(op="conv1d", c=64, w=1000, k=128, kernel=5, padding=2)

    op: Literal["conv1d"]
    w: Extent = Field(title="Input length")
    kernel: fields.Single
    stride: fields.Single = (1,)
    dilation: fields.Single = (1,)
    padding: fields.Margins1d = Field((0, 0), description="One size, or left and right.")
    layout: Annotated[Literal["NCW", "NWC"], Uppercase] = "NCW"

    @property
    def size(self) -> tuple[int, ...]:
        return (self.w,)


class Conv2d(Convolution):
    """2-D convolution. Weights are OIHW for layout NCHW, HWIO for NHWC, and HWOI for HWNC."""

    model_config = with_example(op="conv2d", c=64, h=56, w=56, k=64, kernel=3, padding=1)

    op: Literal["conv2d"]
    h: Extent = Field(title="Input height")
    w: Extent = Field(title="Input width")
    kernel: fields.Pair
    stride: fields.Pair = (1, 1)
    dilation: fields.Pair = (1, 1)
    padding: fields.Margins2d = Field((0,) * 4, description=PADDING_2D)
    layout: Annotated[Literal["NCHW", "NHWC", "HWNC"], Uppercase] = "NCHW"

    @property
    def size(self) -> tuple[int, ...]:
        return self.h, self.w


class Conv3d(Convolution):
    """3-D convolution. Weights are OIDHW for layout NCDHW, and DHWIO for NDHWC."""

    model_config = with_example(op="conv3d", c=16, d=8, h=28, w=28, k=32, kernel=3, padding=1)

    op: Literal["conv3d"]
    d: Extent = Field(title="Input depth")
    h: Extent = Field(title="Input height")
    w: Extent = Field(title="Input width")
    kernel: fields.Triple
    stride: fields.Triple = (1, 1, 1)
    dilation: fields.Triple = (1, 1, 1)
    padding: fields.Margins3d = Field(
        (0,) * 6, description="One size; one for each axis; or three before and three after."
    )
    layout: Annotated[Literal["NCDHW", "NDHWC"], Uppercase] = "NCDHW"

    @property
    def size(self) -> tuple[int, ...]:
        return self.d, self.h, self.w
