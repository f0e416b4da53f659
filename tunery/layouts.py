"""Hexagon's blocked layouts, to and from NHWC. Needs only NumPy.

    blocked = to_layout(image, "nhwc-8h2w32c2w")
    image = from_layout(blocked, "nhwc-8h2w32c2w", shape=(n, h, w, c))

A log whose workloads use these layouts carries a copy of this file.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCKS = "nhwc-8h2w32c2w"
POINTS = "n11c-1024c"
LAYOUTS = BLOCKS, POINTS


def place_of(layout: str, n: Any, h: Any, w: Any, c: Any) -> tuple[Any, ...]:
    """Where an element lies. The indices may be numbers, arrays or TVM's expressions."""
    if layout == BLOCKS:
        return n, h // 8, w // 4, c // 32, h % 8, w % 4 // 2, c % 32, w % 2
    if layout == POINTS:
        return n, h, w, c // 1024, c % 1024
    raise ValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")


def shape_in(layout: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The whole blocks that hold an NHWC shape."""
    if len(shape) != 4:
        raise ValueError(f"an NHWC shape has 4 axes, and this one is {tuple(shape)}")
    n, h, w, c = (extent - 1 for extent in shape)
    outer = place_of(layout, n, h, w, c)[:4]
    return *(last + 1 for last in outer), *((8, 2, 32, 2) if layout == BLOCKS else (1024,))


def to_layout(image: NDArray[Any], layout: str, fill: float = 0) -> NDArray[Any]:
    """What the image leaves of its last blocks holds `fill`."""
    blocked = np.full(shape_in(layout, image.shape), fill, image.dtype)
    blocked[_places(layout, image.shape)] = image
    return blocked


def from_layout(blocked: NDArray[Any], layout: str, shape: Sequence[int]) -> NDArray[Any]:
    if blocked.shape != (expected := shape_in(layout, shape)):
        raise ValueError(f"{tuple(shape)} in {layout} has shape {expected}, not {blocked.shape}")
    return np.asarray(blocked[_places(layout, shape)])


def _places(layout: str, shape: Sequence[int]) -> tuple[Any, ...]:
    n, h, w, c = np.indices(shape, sparse=True)
    return place_of(layout, n, h, w, c)
