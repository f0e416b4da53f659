"""The tensor operations from which ONNX operators are built.

A tensor is a Relax expression, or a NumPy array if it is known at import. The functions here emit
into the current Relax block builder.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from ..tir.nodes import long, nodes_of, substituted
from ..tir.scalars import FLOATS, HALVES, number
from .extents import UnsupportedError as UnsupportedError
from .extents import is_ranged, ranged_variables, require_equal, same_shape, simplified

Tensor = Any

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool")
OPAQUE = 8  # TVM's pattern for a function that is never fused with another

_UNEQUAL_EXTENTS = "combining different extents that depend on the data is not supported"


def is_known(x: Tensor) -> bool:
    return isinstance(x, np.ndarray)


def shape(x: Tensor) -> list[Any]:
    """The extents, as ints. One that varies or depends on the data is a TIR expression."""
    if is_known(x):
        return list(x.shape)
    if x.ty.shape is None:
        raise UnsupportedError(_UNEQUAL_EXTENTS)
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in x.ty.shape.values]


def ranged_shape(x: Tensor, first_axis: int = 0) -> list[Any]:
    if not all(map(is_ranged, extents := shape(x)[first_axis:])):
        raise UnsupportedError("an input whose shape depends on the data is not supported")
    return extents


def fixed_shape(x: Tensor) -> list[int]:
    return [fixed_extent(x, axis) for axis in range(rank(x))]


def fixed_extent(x: Tensor, axis: int) -> int:
    if not isinstance(extent := shape(x)[axis], int):
        cause = f"varies as {extent}" if is_ranged(extent) else "depends on the data"
        raise UnsupportedError(f"axis {axis} of an input must be fixed, but {cause}")
    return extent


def rank(x: Tensor) -> int:
    return len(shape(x))


def dtype(x: Tensor) -> str:
    return str(x.dtype if is_known(x) else x.ty.dtype)


def checked_dtype(name: str) -> str:
    if name not in DTYPES:
        raise UnsupportedError(
            f"the type {'string' if name == 'object' else name} is not supported"
        )
    return name


def axis_of(axis: int, dimensions: int) -> int:
    """An axis that may count from the end, counted from the start."""
    if not -dimensions <= axis < dimensions:
        raise ValueError(f"axis {axis} is out of range for {dimensions} dimensions")
    return axis % dimensions


def replaced(items: Sequence[Any], place: int, *new: Any) -> list[Any]:
    return [*items[:place], *new, *items[place + 1 :]]


def expression(x: Any) -> Any:
    """Arrays as Relax constants, in lists too. Anything else stays as it is."""
    if isinstance(x, list):
        return [expression(item) for item in x]
    if not is_known(x):
        return x
    if not x.size:  # TVM cannot save an empty constant
        storage = relax.const(np.zeros(1, x.dtype), checked_dtype(dtype(x)))
        return relax.BlockBuilder.current().emit(relax.op.memory.view(storage, x.shape))
    return relax.const(x, checked_dtype(dtype(x)))


def known_if_empty(x: Tensor) -> Tensor:
    """There is nothing to learn from an empty tensor at run time."""
    extents = shape(x)
    empty = all(isinstance(size, int) for size in extents) and 0 in extents
    return np.zeros(extents, dtype(x)) if empty else x


def call(operator: Callable[..., Any], *arguments: Any, **attributes: Any) -> Tensor:
    """Emit a Relax operator."""
    result = relax.BlockBuilder.current().emit(operator(*expression(list(arguments)), **attributes))
    if result.ty.shape is None:  # this says which extents differ, where broadcasting is the cause
        broadcast_shape(*(shape(x) for x in arguments if hasattr(getattr(x, "ty", x), "shape")))
    return known_if_empty(result)


def compute(
    name: str, extents: Sequence[Any], element: Callable[..., Any], *xs: Tensor, fuses: bool = True
) -> Tensor:
    """Emit one loop nest. `element` takes the list of indices, and a TE tensor for each of `xs`.

    It may use formulas of the model's dimensions, of which the function then gets its own copies.
    """

    def stage(sizes: list[Any], copies: list[Any], *inputs: Any) -> Any:
        def body(*at: Any) -> Any:
            value = element(list(at), *inputs)
            return substituted(value, dict(zip(used, copies, strict=True))) if used else value

        return te.compute(list(map(long, sizes)), body, name=name)

    used: list[Any] = []
    if ranged_variables():
        inputs = (te.placeholder(list(map(long, shape(x))), dtype(x)) for x in xs)
        found = set(nodes_of(stage(list(extents), [], *inputs).op.body, tvm.ir.Var))
        used = [each for each in ranged_variables() if each in found]
        # TVM's fusion fails on a variable that is in none of the function's shapes.
        sizes = [long(size) for each in (extents, *map(shape, xs)) for size in each]
        fuses &= set(used) <= set(nodes_of(sizes, tvm.ir.Var))
    sizes = [simplified(size) for size in extents]
    return stages(name, stage, sizes, used, *xs, pattern=None if fuses else OPAQUE)


def stages(
    name: str,
    build: Callable[..., Any],
    *arguments: Any,
    pattern: int | None = None,
    attributes: Mapping[str, Any] = {},
) -> Any:
    """Emit one function, which `build` makes from TE tensors in place of the tensors here.

    `pattern` tells TVM what it may be fused with. A list of TE tensors gives a list of tensors.
    """
    builder, own = relax.BlockBuilder.current(), {"op_pattern": pattern} if pattern else {}
    settings = {"primfunc_name_hint": name, "primfunc_attrs": {**own, **attributes}}
    result = builder.emit_te(build, *expression(list(arguments)), **settings)
    if isinstance(result.ty, relax.TupleType):
        return [builder.emit(result[place]) for place in range(len(result.ty.fields))]
    return known_if_empty(result)


def positions(count: Any, fuses: bool = True) -> Tensor:
    if isinstance(count := simplified(count), int):
        return np.arange(count, dtype="int64")
    return compute("positions", [count], lambda at: at[0], fuses=fuses)


def elementwise(
    name: str, formula: Callable[..., Any], *xs: Tensor, inlines: bool = True
) -> Tensor:
    """Apply a TIR formula to tensors that broadcast. Half-precision ones are widened for it.

    A floating-point result is narrowed again if the first tensor was widened. With `inlines`, a
    known number becomes part of the function, and not an argument.
    """
    wide, extents = [widened(x) for x in xs], broadcast_shape(*map(shape, xs))
    inlined = [inlines and is_known(x) and x.size == 1 and dtype(x) != "uint64" for x in wide]
    inlined[0] &= not all(inlined)

    def element(at: list[Any], *inputs: Any) -> Any:
        loads = (_broadcast_load(tensor, at, extents) for tensor in inputs)
        pairs = zip(wide, inlined, strict=True)
        values = [tirx.const(x.item(), dtype(x)) if inline else next(loads) for x, inline in pairs]
        return formula(*values)

    passed = [x for x, inline in zip(wide, inlined, strict=True) if not inline]
    result = compute(name, extents, element, *passed)
    return cast(result, dtype(xs[0])) if dtype(result) == dtype(wide[0]) else result


def _broadcast_load(tensor: Any, at: Sequence[Any], extents: Sequence[Any]) -> Any:
    skipped = len(at) - len(tensor.shape)
    axes = zip(at[skipped:], tensor.shape, extents[skipped:], strict=True)
    return tensor(*(number(0, i) if _is_one(own) and not _is_one(n) else i for i, own, n in axes))


def _is_one(extent: Any) -> bool:
    return isinstance(extent, int | tirx.IntImm) and int(extent) == 1


def broadcast_shape(*shapes: Sequence[Any]) -> list[Any]:
    result = []
    for place in range(-max(map(len, shapes)), 0):
        sizes = [each[place] for each in shapes if len(each) >= -place]
        sizes = [size for size in sizes if not _is_one(size)] or [1]
        if not same_shape(sizes, sizes[:1] * len(sizes)):
            if not all(map(is_ranged, sizes)):
                raise UnsupportedError(_UNEQUAL_EXTENTS)
            if not all(isinstance(size, int) for size in sizes):
                raise UnsupportedError(
                    f"the extents {' and '.join(dict.fromkeys(map(str, sizes)))} must be equal, "
                    "but are not at all the sizes given. Narrow a range, or give a dimension as a "
                    "sum of others, as in total=past+new"
                )
            raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(sizes[0])
    return result


def cast(x: Tensor, to: str) -> Tensor:
    if dtype(x) == to:
        return x
    if is_known(x):
        return x.astype(to)
    if "bfloat16" in (dtype(x), to) and "float32" not in (dtype(x), to):
        x = cast(x, "float32")  # the only type that TVM converts bfloat16 to and from
    return call(relax.op.astype, x, to)


def widened(x: Tensor) -> Tensor:
    return cast(x, "float32") if dtype(x) in HALVES else x


def total_of(first: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        first = first if other is None else call(relax.op.add, first, other)
    return first


def scalar(value: float, like: Tensor) -> Tensor:
    return np.array(value).astype(dtype(like))


def reshape(x: Tensor, extents: Sequence[Any]) -> Tensor:
    """As in NumPy, one extent may be -1."""
    extents = [simplified(size) for size in extents]
    if is_known(x) and all(isinstance(size, int) for size in extents):
        return x.reshape(extents)
    if all(isinstance(size, int) for size in [*shape(x), *extents]):
        extents = np.broadcast_to(0, math.prod(shape(x))).reshape(extents).shape
        if list(extents) == shape(x):
            return x
    elif all(map(is_ranged, [*shape(x), *extents])):
        extents = _fitted(extents, shape(x))
        if same_shape(extents, shape(x)):
            return x
    return call(relax.op.reshape, x, list(extents))


def _fitted(extents: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """Equal factors cancel first, since TVM cannot divide by a formula."""
    rest, unmatched = list(old), []
    for size in (size for size in extents if str(size) != "-1"):
        place = next((at for at, each in enumerate(rest) if same_shape([size], [each])), None)
        unmatched += [size] if place is None else []
        rest = rest if place is None else replaced(rest, place)
    missing = simplified(math.prod(rest) // math.prod(unmatched))
    count = missing if "-1" in map(str, extents) else 1
    if not same_shape([math.prod(rest)], [math.prod(unmatched) * count]):
        raise UnsupportedError(
            f"the shape {old} does not fit {list(extents)} at all the sizes given"
        )
    return [missing if str(size) == "-1" else size for size in extents]


def view(x: Tensor, extents: Tensor, fixed: Sequence[Any] | None = None) -> Tensor:
    """The first elements of `x`, in a shape that a vector gives at run time.

    An extent that is not None in `fixed` is known already. Each of the others gets a variable.
    """
    builder, [count] = relax.BlockBuilder.current(), fixed_shape(extents)
    sizes = relax.call_pure_packed(
        "vm.builtin.tensor_to_shape", expression(extents), ty_args=relax.ShapeType(ndim=count)
    )
    result = builder.emit(relax.op.memory.view(expression(x), builder.emit(sizes)))
    named = [
        tirx.Var(builder.get_unique_name("extent"), "int64") if size is None else size
        for size in fixed or [None] * count
    ]
    return builder.match_cast(result, relax.TensorType(named, dtype(x)))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(rank(x))):
        return x
    return x.transpose(order) if is_known(x) else call(relax.op.permute_dims, x, list(order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(rank(x)))
    order.insert(axis_of(destination, rank(x)), order.pop(source))
    return transpose(x, order)


def along(x: Tensor, axis: int, dimensions: int) -> Tensor:
    """A vector, shaped so that it broadcasts along one axis of a tensor."""
    return reshape(x, [-1] + [1] * (dimensions - axis - 1))


def sliced(x: Tensor, picks: Mapping[int, range | tuple[Any, Any, int]]) -> Tensor:
    """The elements at valid indices on some axes: a range, or a first index, a count and a step."""
    extents, moves = shape(x), {}
    for axis, pick in picks.items():
        first, count, step = (pick.start, len(pick), pick.step) if isinstance(pick, range) else pick
        if step != 1 or not same_shape([count], [extents[axis]]):
            extents[axis], moves[axis] = simplified(count), (simplified(first), step)
    if not moves:
        return x
    numbers = [*extents, *(first for first, _ in moves.values())]
    if is_known(x) and all(isinstance(each, int) for each in numbers):
        for axis, (first, step) in moves.items():
            x = x.take(first + np.arange(extents[axis]) * step, axis)
        return x

    def element(at: list[Any], data: Any) -> Any:
        for axis, (first, step) in moves.items():
            at[axis] = first + at[axis] * step
        return data(*at)

    return compute("slice", extents, element, x)


def flipped(x: Tensor, *axes: int) -> Tensor:
    return sliced(x, {axis: (shape(x)[axis] - 1, shape(x)[axis], -1) for axis in axes})


def take(x: Tensor, indices: Tensor, axis: int, from_end: bool = False) -> Tensor:
    """NumPy's `take`. Only with `from_end` may an index be negative."""
    if is_known(x) and is_known(indices):
        return np.asarray(x.take(indices, axis))
    count = rank(indices)

    def element(at: list[Any], data: Any, places: Any) -> Any:
        index = places(*at[axis : axis + count]).astype("int64")
        if from_end:
            index = tirx.Select(index < 0, index + data.shape[axis], index)
        return data(*at[:axis], index, *at[axis + count :])

    return compute("take", replaced(shape(x), axis, *shape(indices)), element, x, indices)


def pick(x: Tensor, axis: int, index: int) -> Tensor:
    """One slice, without its axis. Every index shares one function, as steps of a loop should."""
    return take(x, np.array(index, "int64"), axis)


def concatenate(xs: Sequence[Tensor], axis: int) -> Tensor:
    xs = [x for x in xs if not is_known(x) or x.size] or xs
    if all(map(is_known, xs)):
        return np.concatenate(xs, axis)
    first, *others = (replaced(shape(x), axis_of(axis, rank(x))) for x in xs)
    for extents in others:
        if all(map(is_ranged, first + extents)):
            require_equal(extents, first, "the extents of the other axes")
    return xs[0] if len(xs) == 1 else call(relax.op.concat, list(xs), axis=axis)


def stack(xs: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_of(axis, rank(xs[0]) + 1)
    return concatenate([reshape(x, [*shape(x)[:axis], 1, *shape(x)[axis:]]) for x in xs], axis)
