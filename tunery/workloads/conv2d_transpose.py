import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tunery.core.errors import InvalidError
from tunery.workloads import fields
from tunery.workloads.fields import Extent
from tunery.workloads.operator import with_example
from tunery.workloads.pointwise import WithEpilogue
from tunery.workloads.tensors import Array, TensorSpec
from tunery.workloads.window import PADDING_2D, OnImage


class Conv2dTranspose(WithEpilogue, OnImage):
    """Transposed 2-D convolution. Weights are IOHW for layout NCHW, and HWIO for NHWC."""

    model_config = with_example(
        op="conv2d_transpose", c=128, h=16, w=16, k=64, kernel=4, stride=2, padding=1
    )

    op: Literal["conv2d_transpose"]
    h: Extent = Field(title="Input height")
    w: Extent = Field(title="Input width")
    k: Extent = Field(title="Output channels")
    kernel: fields.Pair
    stride: fields.Pair = (1, 1)
    padding: fields.Margins2d = Field((0,) * 4, description=f"Cut from the output. {PADDING_2D}")
    output_padding: fields.Margins1d = Field((0, 0), description="Added below, and on the right.")
    layout: fields.Layout2d = "NCHW"

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if min(self._output_size) < 1:
            raise InvalidError("the padding cuts away the whole output", "padding")
        return self

    @property
    def size(self) -> tuple[int, ...]:
        return self.h, self.w

    @property
    def _uncut_size(self) -> list[int]:
        axes = zip(self.size, self.stride, self.kernel, self.output_padding, strict=True)
        return [(size - 1) * stride + kernel + extra for size, stride, kernel, extra in axes]

    @property
    def _output_size(self) -> list[int]:
        return [size - sum(cut) for size, cut in zip(self._uncut_size, self.margins, strict=True)]

    def _filter(self, i: Any, o: Any, tap: Any) -> tuple[Any, ...]:
        return (i, o, *tap) if self.channel_axis == 1 else (*tap, i, o)

    def plain_inputs(self) -> list[TensorSpec]:
        weight = TensorSpec("weight", self._filter(self.c, self.k, self.kernel), self.dtype)
        return [self.data_input(), weight, *self.bias_inputs(self.k)]

    def output_shape(self) -> tuple[int, ...]:
        return self.image(self.n, self.k, self._output_size)

    def flops(self) -> float:
        return 2.0 * math.prod((self.n, self.c, self.k, *self.size, *self.kernel))

    def compute(self, *inputs: Any) -> Any:
        # Otherwise some phases would need weights of zero, which turn infinities into NaN.
        is_even = all(size % step == 0 for size, step in zip(self.kernel, self.stride, strict=True))
        total = self._by_phases(*inputs[:2]) if is_even else self._by_taps(*inputs[:2])
        return self.compute_epilogue(total, inputs[2:], self.channel_axis)

    def _by_taps(self, data: Any, weights: Any) -> Any:
        """Each pixel times each tap, and then for each output the sum of those that land on it."""
        from tvm import te

        rc = te.reduce_axis((0, self.c), "r")

        def product(n: Any, y: Any, x: Any, dy: Any, dx: Any, o: Any) -> Any:
            pixel = self.widened(data[self.image(n, rc, (y, x))])
            tap = self.widened(weights[self._filter(rc, o, (dy, dx))])
            return te.sum(pixel * tap, rc)

        products = te.compute((self.n, *self.size, *self.kernel, self.k), product, name="products")
        counts = (-(-size // step) for size, step in zip(self.kernel, self.stride, strict=True))
        backs = [te.reduce_axis((0, count), "back") for count in counts]

        def landed(*index: Any) -> Any:
            n, o, place = self.parts(index)
            axes = list(zip(place, self.padding[:2], self.stride, backs, strict=True))
            pixel = [(at + cut) // step - back for at, cut, step, back in axes]
            tap = [(at + cut) % step + back * step for at, cut, step, back in axes]
            limits = zip([*pixel, *tap], [*self.size, *self.kernel], strict=True)
            inside = te.all(*(at >= 0 for at in pixel), *(at < size for at, size in limits))
            zero = te.const(0, self.accumulator)
            return te.sum(te.if_then_else(inside, products[(n, *pixel, *tap, o)], zero), backs)

        return te.compute(self.output_shape(), landed, name=self.op)

    def _by_phases(self, *inputs: Any) -> Any:
        """One ordinary convolution for each phase of the stride, and then the phases interleaved.

        Spreading the input out with zeros would multiply the work by the strides.
        """
        from tvm import te

        (sy, sx), (top, left) = self.stride, self.padding[:2]
        ty, tx = (-(-size // step) for size, step in zip(self.kernel, self.stride, strict=True))
        qy, qx = (
            -(-size // step) for size, step in zip(self._uncut_size, self.stride, strict=True)
        )
        margins = [(ty - 1, max(0, qy - self.h)), (tx - 1, max(0, qx - self.w))]
        data = self.compute_padded(inputs[0], margins, 0)

        def weight(i: Any, dy: Any, dx: Any, py: Any, px: Any, o: Any) -> Any:
            y, x = (ty - 1 - dy) * sy + py, (tx - 1 - dx) * sx + px
            inside = te.all(y < self.kernel[0], x < self.kernel[1])
            value = inputs[1][self._filter(i, o, (y, x))]
            return te.if_then_else(inside, value, te.const(0, inputs[1].dtype))

        weights = te.compute((self.c, ty, tx, sy, sx, self.k), weight, name="phase_weight")
        rc, ry, rx = (te.reduce_axis((0, size), "r") for size in (self.c, ty, tx))

        def phase(n: Any, y: Any, x: Any, py: Any, px: Any, o: Any) -> Any:
            pixel = self.widened(data[self.image(n, rc, (y + ry, x + rx))])
            tap = self.widened(weights[rc, ry, rx, py, px, o])
            return te.sum(pixel * tap, [rc, ry, rx])

        phases = te.compute((self.n, qy, qx, sy, sx, self.k), phase, name="phases")

        def interleave(*index: Any) -> Any:
            n, o, (y, x) = self.parts(index)
            y, x = y + top, x + left
            return phases[n, y // sy, x // sx, y % sy, x % sx, o]

        return te.compute(self.output_shape(), interleave, name=self.op)

    def reference(self, *inputs: Array) -> Array:
        data = np.moveaxis(inputs[0], self.channel_axis, -1)
        weight = np.moveaxis(inputs[1], (0, 1), (2, 3)) if self.channel_axis == 1 else inputs[1]
        (sy, sx), (top, left), (height, width) = self.stride, self.padding[:2], self._output_size
        total = np.zeros((self.n, *self._uncut_size, self.k), data.dtype)
        for y, x in np.ndindex(self.kernel):
            total[:, y::sy, x::sx][:, : self.h, : self.w] += data @ weight[y, x].copy()
        image = total[:, top : top + height, left : left + width]
        return np.moveaxis(self.reference_epilogue(image, inputs[2:], -1), -1, self.channel_axis)

    def in_numpy(self) -> bool:
        return False
