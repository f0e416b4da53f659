"""Writing TIR statements, over extents that may be variables."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.target.codegen import llvm_lookup_intrinsic_id
from tvm.tirx import Buffer, Stmt

from .nests import Axis, Nest
from .nodes import fixed, is_call, long, substituted

SERIAL, PARALLEL, VECTORIZED = tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED
Point = dict[Any, Any]  # a value for each of some axes' variables


def loop(extent: Expr | int, body: Callable[[Any], Any], kind: Any = SERIAL) -> Stmt:
    if fixed(extent) == 1:
        return body(long(0))
    index = tirx.Var("i", "int64")
    return tirx.For(index, long(0), long(extent), kind, body(index))


def loops(axes: Sequence[Axis], point: Point, body: Callable[[Point], Any]) -> Stmt:
    if not axes:
        return body(point)
    first, *rest = axes
    return loop(first.extent, lambda index: loops(rest, point | {first.variable: index}, body))


def sequence(statements: Iterable[Any]) -> Stmt:
    """A statement that is None is left out."""
    flat = [
        part for each in statements if each is not None for part in getattr(each, "seq", [each])
    ]
    return tirx.SeqStmt(flat) if flat[1:] else flat[0] if flat else tirx.Evaluate(0)


def either(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """An `if`, of which only one side is written where the condition is a constant."""
    if (known := fixed(tvm.sym.Analyzer().simplify(condition))) is not None:
        return first() if known else second()
    return when(condition, first(), second())


def when(condition: Expr, statement: Stmt, otherwise: Stmt | None = None) -> Stmt:
    return tirx.IfThenElse(condition, statement, otherwise)


def with_buffers(buffers: Sequence[Buffer], *statements: Any) -> Stmt:
    return sequence([*map(tirx.AllocBuffer, buffers), *statements])


def by_measure(measure: Expr, bodies: Sequence[Stmt], limits: Sequence[int]) -> Stmt:
    """Each body but the last serves while `measure` is at most its limit."""
    whole = bodies[-1]
    for body, limit in list(zip(bodies[:-1], limits, strict=True))[::-1]:
        whole = when(unproved(measure) <= long(limit), body, whole)
    return whole


def point_at(axes: Sequence[Axis], position: Expr) -> Point:
    """The point at a position in row-major order.

    TVM can flatten floored quotients again, but flooring by a variable costs a test of each sign.
    """
    point, moving = {axis.variable: long(0) for axis in axes}, [a for a in axes if a.moves]
    for variable, extent in moving[:0:-1]:
        if fixed(extent) is None:
            point[variable] = tirx.truncmod(position, extent)
            position = tirx.truncdiv(position, extent)
        else:
            point[variable], position = position % extent, position // extent
    return point | {axis.variable: position for axis in moving[:1]}


def located(axes: Sequence[Axis], position: Expr) -> tuple[list[Any], Point]:
    """As `point_at`, after statements that name its coordinates if they divide by a variable."""
    point, divides = point_at(axes, position), None in (fixed(axis.extent) for axis in axes[1:])
    return named(point) if divides else ([], point)


def position_at(axes: Sequence[Axis], point: Point) -> Expr:
    position = long(0)
    for variable, extent in axes:
        position = position * extent + point[variable]
    return position


def counter(extent: Expr | int) -> Axis:
    return Axis(tirx.Var("i", "int64"), long(extent))


def named(values: Point) -> tuple[list[Any], Point]:
    """Statements that give each value a variable, and those variables. Constants stay.

    TVM's prover can spend minutes on indices that divide by a variable. It does not look into a
    call of LLVM, which LLVM then removes, and the pass that shrinks buffers stops at `~`.
    """

    def hidden(value: Expr) -> Expr:
        operands = (~value).astype("uint64"), tirx.const(0, "uint64")
        return tirx.call_llvm_intrin("uint64", "llvm.umax", *operands)

    names = {key: tirx.Var("at", "uint64") for key, value in values.items() if fixed(value) is None}
    steps = [tirx.Bind(name, hidden(values[key])) for key, name in names.items()]
    return steps, values | {key: ~name.astype("int64") for key, name in names.items()}


def trusted(listed: Expr, most: Expr | int) -> tuple[Stmt, Expr]:
    """As `named`, for an index or a count that a kernel has stored itself, and need not check."""
    name, operands = (
        tirx.Var("listed", "uint64"),
        (long(x).astype("uint64") for x in (listed, most)),
    )
    clipped = tirx.call_llvm_intrin("uint64", "llvm.umin", *operands)
    return tirx.Bind(name, clipped), unproved(name.astype("int64"))


def is_trusted(value: Expr) -> bool:
    """A function from outside may not call LLVM, so only `trusted` gives such a value."""
    return is_call(value, "call_llvm_intrin") and int(value.args[0]) == llvm_lookup_intrinsic_id(
        "llvm.umin"
    )


def unproved(value: Expr) -> Expr:
    """The same count, in a form that TVM's prover does not see into."""
    return value if fixed(value) is not None else ~~value


def new_buffer(shape: Sequence[Expr | int], dtype: Any, name: str, scope: str = "global") -> Buffer:
    """No other buffer shares a local one's memory. TVM puts only small global ones on the stack."""
    return tirx.decl_buffer(list(map(long, shape)), str(dtype), name, scope=scope, layout=None)


def store(nest: Nest, value: Expr, point: Point) -> Stmt:
    indices = [substituted(index, point) for index in nest.indices]
    return tirx.BufferStore(nest.buffer, substituted(value, point), indices)


def parts(extent: Expr | int, size: Any) -> Expr:
    """How many parts of a size cover an extent."""
    return unproved(tirx.truncdiv(long(extent) + (size - 1), size))
