"""The arithmetic that a model does on shapes, where some extents vary within known ranges.

Exporters compute each new shape from `Shape`, `Gather`, `Concat` and the like. Here those run at
import, on formulas, so that every tensor's extents stay formulas of the model's dimensions.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from ..tir.nodes import long
from .extents import holds
from .formulas import Formulas, tensor_of, term
from .node import Node, Value, dtype_named, operator_of
from .tensors import dtype, is_known

MOST_FORMULAS = 64
# These only move the elements of their first input or, for Concat, of all their inputs.
_MOVING = frozenset(
    """
    Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze
    """.split()  # noqa: SIM905
)


def _truncated(a: Any, b: Any) -> Any:
    return a // b if holds(tirx.all(a >= 0, b > 0)) else tirx.truncdiv(a, b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": tirx.abs,
    "Add": operator.add,
    "Cast": long,
    "Div": _truncated,
    "Max": lambda *xs: functools.reduce(tirx.max, xs),
    "Min": lambda *xs: functools.reduce(tirx.min, xs),
    "Mod": tirx.floormod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": tirx.Select,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "And": tirx.And,
    "Equal": tirx.EQ,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Not": tirx.Not,
    "Or": tirx.Or,
}


def folded(node: Node) -> Any:
    """The node's results on formulas, or NotImplemented if it must compute them at run time."""
    given, name = [each for each in node.given if each is not None], operator_of(node.proto)
    if not any(isinstance(each, Formulas) for each in given):
        return NotImplemented
    operands = given[:1] if name in _MOVING - {"Concat"} else given
    if not all(map(_is_small, operands)):
        return NotImplemented
    arrays = [x.elements if isinstance(x, Formulas) else x.astype(object) for x in operands]
    kind = str(operands[-1].dtype)
    if name in _MOVING:
        return _moved(node, arrays, kind)
    if (
        name == "ReduceProd"
        and arrays[0].ndim == 1
        and node.integers("axes", 1, [0]) in ([0], [-1])
    ):
        node.deferred(0)
        return [tensor_of([math.prod(arrays[0])], [1] * node.attribute("keepdims", 1), kind)]
    if name == "Cast":
        kind = dtype_named(node.attribute("to"))
    formula = (_ARITHMETIC | _LOGIC).get(name)
    if (
        not formula
        or node.attribute("fmod", 0)
        or (name == "Cast" and kind not in ("int32", "int64"))
    ):
        return NotImplemented
    for place in range(len(node.given)):
        node.deferred(place)
    arrays = list(np.broadcast_arrays(*arrays))
    results = [formula(*map(term, row)) for row in zip(*(x.ravel() for x in arrays), strict=True)]
    return [tensor_of(results, arrays[0].shape, "bool" if name in _LOGIC else kind)]


def _is_small(x: Value) -> bool:
    if is_known(x):
        return dtype(x) in ("int32", "int64", "bool") and x.size <= MOST_FORMULAS
    return isinstance(x, Formulas)


def _moved(node: Node, arrays: list[Any], kind: str) -> Any:
    """The usual converter moves the elements' places in a list, and each is then looked up."""
    other, items = copy.copy(node), list[Any]()
    other.given = list(node.given)
    for place, array in enumerate(arrays):
        other.given[place] = np.arange(len(items), len(items) + array.size).reshape(array.shape)
        items += list(array.ravel())
    results = result if isinstance(result := other.convert(), list) else [result]
    if not all(map(_is_small, results)):
        return NotImplemented
    return [tensor_of([items[at] for at in x.ravel()], x.shape, kind) for x in results]
