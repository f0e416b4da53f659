"""Quantised tensors, which stay integers until an operator needs their real values.

Scales and zero points are always arguments of a function, so that layers share their functions.
"""

import functools
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, tirx

from ..tir.scalars import number
from .tensors import (
    Tensor,
    call,
    cast,
    compute,
    dtype,
    elementwise,
    is_known,
    rank,
    replaced,
    shape,
)

BYTES = "int8", "uint8"
NIBBLES = "int4", "uint4"


class Term(NamedTuple):
    """It stands for (levels - zero) * scale. The last two are scalars, or have its rank."""

    levels: Tensor
    scale: Tensor  # in float32
    zero: Tensor | None = None

    def varies_along(self) -> set[int]:
        """The axes on which the scale or the zero point has more than one element."""
        given = (each for each in self[1:] if each is not None)
        return {axis for each in given for axis, extent in enumerate(shape(each)) if extent != 1}


@dataclass(frozen=True)
class Dequantized:
    """The sum of some terms. Each reader computes it anew, and so reads only the integers."""

    terms: tuple[Term, ...]
    dtype: str = "float32"
    block: tuple[int, int] | None = None  # an axis, and how many levels along it share a scale

    @property
    def only_term(self) -> Term | None:
        return None if self.terms[1:] or self.block else self.terms[0]

    def tensor(self) -> Tensor:
        """One function for all terms, so that none of them is stored in floats."""
        terms = [_in_floats(_in_full(each, self.block)) for each in self.terms]
        if all(is_known(x) for each in terms for x in each):
            return cast(np.asarray(sum(each[0] for each in terms)), self.dtype)

        def formula(*values: Any) -> Any:
            given = iter(values)
            return functools.reduce(tirx.Add, (_value_of(*islice(given, len(x))) for x in terms))

        operands = (x for each in terms for x in each)
        return cast(elementwise("dequantize", formula, *operands, inlines=False), self.dtype)


def dequantized(levels: Tensor, scale: Tensor, zero: Tensor | None = None) -> Dequantized:
    return Dequantized((Term(levels, cast(scale, "float32"), zero),))


def as_bytes(x: Tensor) -> Tensor:
    """TVM has no arithmetic on 4 bits, so only constants may have them."""
    return x.astype(dtype(x).replace("4", "8")) if is_known(x) and dtype(x) in NIBBLES else x


def by_element(parameter: Tensor, x: Tensor, axis: int, size: int) -> Tensor:
    """A scale or a zero point for each block along an axis, as one for each element of `x`."""
    if is_known(parameter):
        return parameter.take(np.arange(shape(x)[axis]) // size, axis)
    return compute(
        "blocks", shape(x), lambda at, p: p(*replaced(at, axis, at[axis] // size)), parameter
    )


def _in_full(term: Term, block: tuple[int, int] | None) -> Term:
    def spread(x: Tensor | None) -> Tensor | None:
        return by_element(x, term.levels, *block) if block and x is not None and rank(x) else x

    return Term(term.levels, spread(term.scale), spread(term.zero))


def _in_floats(term: Term) -> list[Tensor]:
    """The operands of `_value_of`. A known term has only its value."""
    operands = [as_bytes(term.levels), term.scale]
    operands += [] if term.zero is None else [cast(term.zero, "float32")]
    return [np.asarray(_value_of(*operands))] if all(map(is_known, operands)) else operands


def _value_of(level: Any, scale: Any = None, zero: Any = None) -> Any:
    value = level.astype("float32") if zero is None else level.astype("float32") - zero
    return value if scale is None else value * scale


def product_of(first: Tensor, second: Tensor) -> Tensor:
    are_known = is_known(first) and is_known(second)
    return np.asarray(first * second) if are_known else call(relax.op.multiply, first, second)


def rounded(value: Any, zero: Any, kind: str) -> Any:
    """The level of a TIR value that has been divided by its scale. TVM rounds ties to even."""
    limits, level = np.iinfo(kind), tirx.round(value) + zero
    level = tirx.min(tirx.max(level, number(limits.min, level)), number(limits.max, level))
    return level.astype("int32").astype(kind)


def quantize(x: Tensor | Dequantized, scale: Tensor, zero: Tensor) -> Tensor:
    """Where `x` comes from integers, known scales are divided ahead of time."""
    kind, offset = dtype(zero), cast(zero, "float32")
    if isinstance(x, Dequantized):
        are_known = all(is_known(each) for each in (scale, *(term.scale for term in x.terms)))
        if are_known and not x.block and {x.dtype, dtype(scale)} == {"float32"}:
            terms = tuple(term._replace(scale=np.asarray(term.scale / scale)) for term in x.terms)
            if not terms[1:] and _changes_nothing(terms[0], zero):
                return terms[0].levels
            value = replace(x, terms=terms).tensor()
            formula = functools.partial(rounded, kind=kind)
            return elementwise("requantize", formula, value, offset, inlines=False)
        x = x.tensor()

    def divided(value: Any, divisor: Any, level: Any) -> Any:
        # In a narrow dtype, the quotient is rounded to that first.
        quotient = (value / divisor).astype(dtype(scale)).astype(str(value.ty))
        return rounded(quotient, level.astype(str(value.ty)), kind)

    return elementwise("quantize", divided, cast(x, dtype(scale)), scale, offset, inlines=False)


def _changes_nothing(term: Term, zero: Tensor) -> bool:
    if not (is_known(zero) and is_known(term.zero) and dtype(term.levels) == dtype(zero)):
        return False
    return bool((term.scale == 1).all() and (term.zero == zero).all())
