import functools
import math
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tunery import layouts
from tunery.core.errors import InvalidError
from tunery.workloads import fields
from tunery.workloads.extremes import Extreme, is_short
from tunery.workloads.fields import Extent
from tunery.workloads.operator import with_example
from tunery.workloads.tensors import Array, TensorSpec
from tunery.workloads.window import PADDING_2D, Windowed


def _layout_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.strip()
    return name.upper() if name.isalpha() else name.lower().replace("_", "-")


Spelling = BeforeValidator(_layout_name)


class Pool2d(Windowed):
    dtype: fields.PoolDType = "float32"  # type: ignore[assignment]
    h: Extent = Field(title="Input height")
    w: Extent = Field(title="Input width")
    kernel: fields.Pair
    stride: fields.Pair = (1, 1)
    dilation: fields.Pair = (1, 1)
    padding: fields.Margins2d = Field((0,) * 4, description=PADDING_2D)
    layout: Annotated[Literal["NCHW", "NHWC", "nhwc-8h2w32c2w"], Spelling] = "NCHW"
    output_layout: Annotated[
        Literal["NCHW", "NHWC", "nhwc-8h2w32c2w", "n11c-1024c"] | None, Spelling
    ] = Field(None, description="The input's, unless given.")

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.is_blocked and any(self.padding):
            raise InvalidError(f"an input in {self.layout} must be padded beforehand", "padding")
        if any(max(margin) >= size for margin, size in zip(self.margins, self.kernel, strict=True)):
            raise InvalidError(
                "must be less than the kernel size, or a window would hold only padding", "padding"
            )
        return self

    @model_validator(mode="after")
    def _check_output_layout(self) -> Self:
        offered = layouts.LAYOUTS if self.is_blocked else (self.layout,)
        if self._output_layout not in offered:
            cause = f"with an input in {self.layout}, the output must be in {' or '.join(offered)}"
            raise InvalidError(cause, "output_layout")
        if self.output_layout == layouts.POINTS and self.output_size != [1, 1]:
            height, width = self.output_size
            cause = f"{layouts.POINTS} is for 1x1 outputs, and this one is {height}x{width}"
            raise InvalidError(cause, "output_layout")
        return self

    @property
    def size(self) -> tuple[int, ...]:
        return self.h, self.w

    @property
    def is_blocked(self) -> bool:
        return self.layout == layouts.BLOCKS

    @property
    def axes(self) -> str:
        return "NHWC" if self.is_blocked else self.layout

    @property
    def _output_layout(self) -> str:
        return self.output_layout or self.layout

    @property
    def _output_image(self) -> tuple[int, ...]:
        return self.image(self.n, self.c, self.output_size)

    @property
    def accumulator(self) -> str:
        return "int32" if self.dtype == "uint8" else super().accumulator

    def inputs(self) -> list[TensorSpec]:
        data = self.data_input()
        shape = layouts.shape_in(self.layout, data.shape) if self.is_blocked else data.shape
        return [TensorSpec(data.name, shape, data.dtype)]

    def output_shape(self) -> tuple[int, ...]:
        image = self._output_image
        return layouts.shape_in(self._output_layout, image) if self.is_blocked else image

    def written(self) -> Array | None:
        if math.prod(self.output_shape()) == math.prod(self._output_image):
            return None
        return layouts.to_layout(np.ones(self._output_image, bool), self._output_layout)

    def flops(self) -> float:
        return float(math.prod((*self._output_image, *self.kernel)))

    def prim_func(self, native_math: bool = False) -> Any:
        """In a blocked layout it is the same loops over the image, with other indices."""
        from tvm import s_tir, te

        if not self.is_blocked:
            return super().prim_func(native_math)
        data = te.placeholder(self.data_input().shape, self.dtype, "data")
        output = self.compute(data)
        schedule = s_tir.Schedule(te.create_prim_func([data, output]))
        for block, buffer, layout in (
            ("pool", ("read", 0), self.layout),
            (output.name, ("write", 0), self._output_layout),
        ):
            place = functools.partial(layouts.place_of, layout)
            schedule.transform_layout(block, buffer, place, assume_injective_transform=True)
        return schedule.mod["main"]

    def compute_windows(self, data: Any, fill: float, combine: Any, dtype: str) -> Any:
        return self._reduce_windows(self.compute_padded(data, self.margins, fill), combine, dtype)

    def _reduce_windows(self, padded: Any, combine: Any, dtype: str) -> Any:
        from tvm import te

        taps = self.window_axes()

        def window(*index: Any) -> Any:
            n, c, place = self.parts(index)
            pixel = padded[self.image(n, c, self.under_window(place, taps))]
            return combine(pixel.astype(dtype), axis=taps)

        return te.compute(self._output_image, window, name="pool")

    @abstractmethod
    def pooled(self, image: Array) -> Array:
        """The reference, with no blocked layout."""

    def reference(self, *inputs: Array) -> Array:
        if not self.is_blocked:
            return self.pooled(inputs[0])
        image = layouts.from_layout(inputs[0], self.layout, self.data_input().shape)
        return layouts.to_layout(self.pooled(image), self._output_layout)

    def reference_windows(self, data: Array, fill: float, combine: np.ufunc) -> Array:
        image = functools.reduce(combine, (pixels for _, pixels in self.taps(data, fill)))
        return np.moveaxis(image, 1, self.channel_axis)


class MaxPool2d(Pool2d):
    """The maximum of each window. Padding never wins."""

    model_config = with_example(op="max_pool2d", c=32, h=64, w=64, kernel=2, stride=2)

    op: Literal["max_pool2d"]

    @property
    def _lowest(self) -> float:
        return 0 if self.dtype == "uint8" else -math.inf

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        if self.dtype == "uint8":
            return self.compute_windows(inputs[0], self._lowest, te.max, self.dtype)
        by_key = not self.is_blocked and not is_short(self.kernel)
        # CUDA's threads exchange 16-bit integers through shared memory, with too few barriers.
        extreme = Extreme(self.accumulator if by_key else self.dtype, by_key)
        if not by_key:
            return self.compute_windows(inputs[0], self._lowest, extreme.reduce, self.dtype)
        padded = self.compute_padded(inputs[0], self.margins, self._lowest)
        keys = te.compute(padded.shape, lambda *i: extreme.term(padded[i]), name="keys")
        total = self._reduce_windows(keys, extreme.reduce, keys.dtype)
        return te.compute(
            total.shape, lambda *i: extreme.value(total[i]).astype(self.dtype), name="out"
        )

    def pooled(self, image: Array) -> Array:
        return self.reference_windows(image, self._lowest, np.maximum)


class AvgPool2d(Pool2d):
    """The mean of each window. Padding counts as zeros, as in PyTorch by default."""

    model_config = with_example(op="avg_pool2d", c=32, h=64, w=64, kernel=2, stride=2)

    op: Literal["avg_pool2d"]

    def compute(self, *inputs: Any) -> Any:
        from tvm import te

        total = self.compute_windows(inputs[0], 0, te.sum, self.accumulator)
        count = math.prod(self.kernel)

        def mean(*i: Any) -> Any:
            if self.dtype == "uint8":
                return (total[i] + count // 2) // count
            return total[i] * te.const(1 / count, self.accumulator)

        return te.compute(total.shape, lambda *i: mean(*i).astype(self.dtype), name="out")

    def pooled(self, image: Array) -> Array:
        count = math.prod(self.kernel)
        if self.dtype == "uint8":
            total = self.reference_windows(image.astype("int64"), 0, np.add)
            return np.asarray((total + count // 2) // count)
        return self.reference_windows(image, 0, np.add) / count
