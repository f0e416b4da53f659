"""An ONNX model and the sizes of its dimensions, as a Relax module."""

import shlex
from collections.abc import Mapping
from typing import Any

import tvm

from .. import dimensions
from ..dimensions import Dims
from ..passes.precision import compute_in_float32
from .importer import import_model


class DimensionError(ValueError):
    """The sizes that were given do not fit the model's dynamic dimensions."""

    def __init__(self, cause: str, unbound: tuple[str, ...] = ()) -> None:
        example = shlex.join(word for name in unbound for word in ("--dim", f"{name}=1"))
        super().__init__(f"{cause}, as in {example}" if unbound else cause)
        self.cause, self.unbound = cause, unbound


def module_of(model: Any, dims: Dims, only_ranges: bool = False) -> Any:
    ranges = dimensions.ranges_in(dims)
    variables = {name: tvm.tirx.Var(dimensions.identifier(name), "int64") for name in ranges}
    if len({each.name for each in variables.values()}) < len(variables):
        raise DimensionError("the names of two ranges differ only in punctuation")
    shapes = input_shapes(model.graph, dims, variables)
    module = import_model(
        model, shapes, {variables[n]: each for n, each in ranges.items()}, only_ranges
    )
    # The recipe does it too, but the module must be right when it goes straight to compile_relax.
    return compute_in_float32(module)


def input_shapes(graph: Any, dims: Dims, sizes: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The shape of each input of an ONNX graph. `sizes` has a value for each range in `dims`."""
    weights = {tensor.name for tensor in graph.initializer}
    axes: dict[str, list[Any]] = {
        value.name: [
            axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"{value.name}:{place}"
            for place, axis in enumerate(value.type.tensor_type.shape.dim)
        ]
        for value in graph.input
        if value.name not in weights
    }
    free = sorted({axis for shape in axes.values() for axis in shape if isinstance(axis, str)})
    if unknown := sorted(dims.keys() - set(free)):
        has = f"it has {', '.join(free)}" if free else "all its dimensions are fixed"
        raise DimensionError(f"the model has no dynamic dimension {unknown[0]}; {has}")
    # An exporter may name a dimension by the sum that it is.
    terms = {name: [term.strip() for term in name.split("+")] for name in free if "+" in name}
    derived = [n for n, each in terms.items() if all(t in free or t.isdecimal() for t in each)]
    dims = {name: name for name in derived} | dict(dims)
    if unbound := tuple(name for name in free if name not in dims):
        raise DimensionError(f"give a size to {', '.join(unbound)}", unbound)
    meanings = {name: dimensions.parsed(value) for name, value in dims.items()}
    sums = {name: each for name, each in meanings.items() if isinstance(each, dimensions.Sum)}
    values = {name: sizes.get(name, each) for name, each in meanings.items() if name not in sums}
    for name, each in sums.items():
        if lacking := [term for term in each.names if term not in dims or term in sums]:
            raise DimensionError(
                f"{name} is a sum, whose term {lacking[0]} needs a size or a range"
            )
        values[name] = sum((values[term] for term in each.names), start=each.constant)
    return {name: [values.get(axis, axis) for axis in shape] for name, shape in axes.items()}
