"""The sizes that Dynamo leaves open, as the variables and the ranges of one build."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from tvm import tirx

from tunery.compiler.dimensions import Range
from tunery.compiler.tir.nodes import long

# Dynamo does not know how large a size will get, so a build covers a multiple of the first: the
# largest of these at which all its tensors together take no more than MOST_BYTES.
HEADROOMS = 256, 64, 16, 4
MOST_BYTES = 512 << 20

_FORMULAS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": tirx.max,
    "Min": tirx.min,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


def formula_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Variables:
    """Symbols that have one value share a variable, and one that is not positive is a constant.

    Dynamo gives a symbol to each tensor of a cache, so no two layers would share a kernel.
    """

    def __init__(self, values: Mapping[Any, int]) -> None:
        named = dict.fromkeys(value for value in values.values() if value > 0)
        names = {value: f"size{place}" for place, value in enumerate(named)}
        self.first = {name: value for value, name in names.items()}
        self.in_tir = {name: tirx.Var(name, "int64") for name in self.first}
        self._meanings = {symbol: names.get(value, value) for symbol, value in values.items()}

    def sizes_in(self, values: Mapping[Any, int]) -> dict[str, int] | None:
        """The size of each variable, or None if the symbols are not alike as they first were."""
        sizes = {m: values[symbol] for symbol, m in self._meanings.items() if isinstance(m, str)}
        return sizes if self._values_at(sizes) == values else None

    def _values_at(self, sizes: Mapping[Any, Any]) -> dict[Any, Any]:
        return {symbol: sizes.get(m, m) for symbol, m in self._meanings.items()}

    def shape_at(self, shape: Iterable[Any], sizes: Mapping[str, int]) -> list[int]:
        values = self._values_at(sizes)
        return [int(formula_of(extent).xreplace(values)) for extent in shape]

    def extent(self, size: Any) -> Any:
        """An integer or a SymInt as an expression of TIR."""
        if isinstance(size, int):
            return long(size)
        values = self._values_at(self.in_tir)

        def converted(formula: Any) -> Any:
            if formula.is_Atom:
                return long(int(formula) if formula.is_Integer else values[formula])
            if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
                return math.prod([converted(formula.base)] * int(formula.exp))
            return functools.reduce(_FORMULAS[type(formula).__name__], map(converted, formula.args))

        return converted(formula_of(size))

    def ranges(self, tensors: Sequence[Any], shape_env: Any) -> dict[str, Range]:
        """`tensors` are the fake ones that the build computes."""
        for headroom in HEADROOMS:
            highs = {name: headroom * size for name, size in self.first.items()}
            taken = (math.prod(self.shape_at(x.shape, highs)) * x.element_size() for x in tensors)
            if sum(taken) <= MOST_BYTES:
                break
        lows = dict.fromkeys(highs, 1)
        for symbol, name in self._meanings.items():
            if isinstance(name, str):
                bounds = shape_env.var_to_range[symbol]
                lows[name] = int(max(lows[name], bounds.lower))
                highs[name] = int(min(highs[name], bounds.upper))
        return {name: Range(lows[name], highs[name], (size,)) for name, size in self.first.items()}

    def meet_guards(self, sizes: Mapping[str, int], shape_env: Any) -> bool:
        """Dynamo would not call the graph with sizes that do not."""
        values = self._values_at(sizes)
        guards = (shape_env.replace(each.expr).xreplace(values) for each in shape_env.guards)
        return sympy.false not in guards
