"""Small tensors that a model computes from its shapes, where some extents vary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from ..tir.nodes import long
from .extents import simplified
from .levels import Dequantized
from .tensors import compute


@dataclass(frozen=True)
class Formulas:
    """A small tensor of integers or booleans, of which some are formulas of the dimensions."""

    elements: Any  # a NumPy array of objects
    dtype: str


def tensor_of(items: Sequence[Any], extents: Sequence[int], kind: str) -> Any:
    """A constant if none of the items varies, and otherwise `Formulas`."""
    flat = [simplified(each) for each in items]
    if all(isinstance(each, int) for each in flat):
        return np.array(flat, "int64").astype(kind).reshape(extents)
    elements = np.empty(len(flat), object)
    for place, item in enumerate(flat):  # NumPy would try to index a formula
        elements[place] = bool(item) if kind == "bool" and isinstance(item, int) else item
    return Formulas(elements.reshape(extents), kind)


def term(value: Any) -> Any:
    if isinstance(value, int):
        return tirx.const(value, "bool" if isinstance(value, bool) else "int64")
    return value


def as_tensor(value: Any) -> Any:
    """Formulas or levels as a tensor that is computed at run time. Anything else stays as it is."""
    if isinstance(value, Dequantized):
        return value.tensor()
    if not isinstance(value, Formulas):
        return value

    def element(at: list[Any]) -> Any:
        place, terms = long(0), [long(term(each)) for each in value.elements.ravel()]
        for index, extent in zip(at, value.elements.shape, strict=True):
            place = place * extent + index
        result = terms[0]
        for index, each in enumerate(terms[1:], 1):
            result = tirx.Select(tirx.EQ(place, long(index)), each, result)
        return result.astype(value.dtype)

    return compute("sizes", value.elements.shape, element)
