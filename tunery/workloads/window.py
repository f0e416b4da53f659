"""What convolution and pooling share: a window that slides over an image."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from tunery.core.errors import InvalidError
from tunery.workloads.fields import Extent
from tunery.workloads.operator import Operator
from tunery.workloads.tensors import Array, TensorSpec

T = TypeVar("T")

PADDING_2D = "One size; height and width; or top, left, bottom and right."


class OnImage(Operator):
    """Subclasses give these fields their lengths."""

    n: Extent = Field(1, title="Batch size")
    c: Extent = Field(title="Input channels")
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before each axis, then after each
    layout: str

    @property
    @abstractmethod
    def size(self) -> tuple[int, ...]: ...

    @property
    def axes(self) -> str:
        return self.layout

    @property
    def batch_axis(self) -> int:
        return self.axes.index("N")

    @property
    def channel_axis(self) -> int:
        return self.axes.index("C")

    @property
    def margins(self) -> list[tuple[int, int]]:
        rank = len(self.size)
        return list(zip(self.padding[:rank], self.padding[rank:], strict=True))

    def image(self, n: T, c: T, place: Sequence[T]) -> tuple[T, ...]:
        if self.batch_axis:
            return (*place, n, c)
        return (n, c, *place) if self.channel_axis == 1 else (n, *place, c)

    def parts(self, index: Sequence[T]) -> tuple[T, T, Sequence[T]]:
        """The inverse of `image`."""
        place = [at for at, letter in zip(index, self.axes, strict=True) if letter not in "NC"]
        return index[self.batch_axis], index[self.channel_axis], place

    def data_input(self) -> TensorSpec:
        return TensorSpec("data", self.image(self.n, self.c, self.size), self.dtype)

    def compute_padded(self, data: Any, margins: Sequence[tuple[int, int]], fill: float) -> Any:
        from tvm import te

        if not any(before or after for before, after in margins):
            return data
        axes = list(zip(self.size, margins, strict=True))

        def pad(*index: Any) -> Any:
            n, c, place = self.parts(index)
            inside, source = [], []
            for at, (size, (before, _)) in zip(place, axes, strict=True):
                inside += [at >= before, at < before + size]
                source.append(at - before)
            pixel = data[self.image(n, c, source)]
            return te.if_then_else(te.all(*inside), pixel, te.const(fill, data.dtype))

        padded = [size + sum(margin) for size, margin in axes]
        return te.compute(self.image(self.n, self.c, padded), pad, name="padded")


class Windowed(OnImage):
    dilation: tuple[int, ...]

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if min(self.output_size) < 1:
            span, padded = ("x".join(map(str, s)) for s in (self._span, self._padded_size))
            raise InvalidError(
                f"the kernel is larger than its input: with dilation it spans {span}, "
                f"and the padded input is {padded}",
                "kernel",
            )
        return self

    @property
    def _padded_size(self) -> list[int]:
        return [size + sum(margin) for size, margin in zip(self.size, self.margins, strict=True)]

    @property
    def _span(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)]

    @property
    def output_size(self) -> list[int]:
        axes = zip(self._padded_size, self._span, self.stride, strict=True)
        return [(size - span) // stride + 1 for size, span, stride in axes]

    def window_axes(self) -> list[Any]:
        from tvm import te

        return [te.reduce_axis((0, size), f"r{axis}") for axis, size in enumerate(self.kernel)]

    def under_window(self, place: Sequence[Any], taps: Sequence[Any]) -> list[Any]:
        axes = zip(place, self.stride, taps, self.dilation, strict=True)
        return [at * stride + tap * gap for at, stride, tap, gap in axes]

    def taps(self, data: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each place in the window, the pixel under it for every output, channels first."""
        data = np.moveaxis(data, (self.batch_axis, self.channel_axis), (0, 1))
        data = np.pad(data, [(0, 0), (0, 0), *self.margins], constant_values=fill)
        for tap in np.ndindex(self.kernel):
            axes = zip(tap, self.dilation, self.stride, self.output_size, strict=True)
            cuts = [slice(at * gap, at * gap + size * step, step) for at, gap, step, size in axes]
            yield tap, data[:, :, *cuts]

    def in_numpy(self) -> bool:
        return False
