import functools
import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tunery.errors import InvalidError
from tunery.workloads import fields
from tunery.workloads.fields import Extent
from tunery.workloads.operator import with_example
from tunery.workloads.tensors import Array, TensorSpec
from tunery.workloads.window import PADDING_2D, Windowed


class Pool2d(Windowed):
    h: Extent = Field(description="Input height.")
    w: Extent = Field(description="Input width.")
    kernel: fields.Pair
    stride: fields.Pair = (1, 1)
    dilation: fields.Pair = (1, 1)
    padding: fields.Margins2d = Field((0,) * 4, description=PADDING_2D)
    layout: fields.Layout2d = "NCHW"

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if any(max(margin) >= size for margin, size in zip(self.margins, self.kernel, strict=True)):
            raise InvalidError("it must be less than the kernel, or a window is empty", "padding")
        return self

    @property
    def size(self) -> tuple[int, ...]:
        return self.h, self.w

    def inputs(self) -> list[TensorSpec]:
        return [self.data_input()]

    def output_shape(self) -> tuple[int, ...]:
        return self.image(self.n, self.c, self.output_size)

    def flops(self) -> float:
        return float(math.prod((*self.output_shape(), *self.kernel)))

    def compute_windows(self, data: Any, fill: float, combine: Any, dtype: str) -> Any:
        from tvm import te

        padded, taps = self.compute_padded(data, self.margins, fill), self.window_axes()

        def window(*index: Any) -> Any:
            n, c, place = self.parts(index)
            pixel = padded[self.image(n, c, self.under_window(place, taps))]
            return combine(pixel.astype(dtype), axis=taps)

        return te.compute(self.output_shape(), window, name="pool")

    def reference_windows(self, data: Array, fill: float, combine: np.ufunc) -> Array:
        image = functools.reduce(combine, (pixels for _, pixels in self.taps(data, fill)))
        return np.moveaxis(image, 1, self.channel_axis)


class MaxPool2d(Pool2d):
    """The maximum of each window. Padding never wins."""

    model_config = with_example(op="max_pool2d", c=32, h=64, w=64, kernel=2, stride=2)

    op: Literal["max_pool2d"]

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        return self.compute_windows(inputs[0], float(np.finfo(self.dtype).min), te.max, self.dtype)

    def reference(self, *inputs: Array) -> Array:
        return self.reference_windows(inputs[0], float(np.finfo(self.dtype).min), np.maximum)


class AvgPool2d(Pool2d):
    """The mean of each window. Padding counts as zeros, as in PyTorch by default."""

    model_config = with_example(op="avg_pool2d", c=32, h=64, w=64, kernel=2, stride=2)

    op: Literal["avg_pool2d"]

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        total = self.compute_windows(inputs[0], 0, te.sum, self.accumulator)
        share = te.const(1 / math.prod(self.kernel), self.accumulator)
        return te.compute(total.shape, lambda *i: (total[i] * share).astype(self.dtype), name="out")

    def reference(self, *inputs: Array) -> Array:
        return self.reference_windows(inputs[0], 0, np.add) / math.prod(self.kernel)
