"""Finding the inputs on which a function's result depends on its schedule or its device.

Two right kernels may disagree on such inputs, so a check must not use them.
"""

import math
from typing import Any

import ml_dtypes
import tvm
import tvm_ffi
from tvm import tirx

from tunery.compiler.tir.attributes import CONSTANTS
from tunery.compiler.tir.nodes import nodes_of, place_of
from tunery.workloads.inspection import executions, index_limits, spec_of
from tunery.workloads.tensors import Hazards

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_DIVISIONS = (tirx.Div, tirx.FloorDiv, tirx.Mod, tirx.FloorMod)
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul)
# Products and sums of float16 stay under this, which leaves room below its 65,504.
_HALF_ROOM = 2.0**15
# A value is at a tie if it is this near to one, plus this part of its size.
_TIE, _RELATIVE_TIE = 2.0**-8, 2.0**-20


def hazards_of(function: Any) -> Hazards:
    flow = _DataFlow(function)
    steered = flow.steers_execution()
    if nodes_of(function.body, tirx.While) or (steered and flow.decides_on_floats()):
        return Hazards(largest_float=0, integer_bits=0)
    halves = [node for node in flow.on_floats(_ARITHMETIC) if _dtype(node) == "float16"]
    terms = [n for store, n in flow.updates.items() if store.buffer.dtype == "float16"]
    largest = min(_HALF_ROOM ** (1 / 3), math.sqrt(_HALF_ROOM / max(terms, default=1)))
    safe_bits = (bits for bits in (64, 32, 31, 24, 16, 15, 12, 8) if not flow.overflows(bits))
    # A kernel may take the scales of rounded operands out of a sum, which infinities would show.
    scales = function.attrs.get(CONSTANTS, []) if _roundings_in(function.body) else []
    return Hazards(
        largest_float=largest if halves else None,
        integer_bits=0 if steered else next(safe_bits, 0),
        non_finite_arguments=tuple(sorted({*flow.clear_of_padding()} - {*map(int, scales)})),
        orders_nan=flow.orders_nan(),
        scales_freely=flow.scales_freely(),
        open_at_nan=bool(flow.on_floats((tirx.Max, tirx.Min, tirx.NE))),
        open_casts=bool(flow.casts_to_integers()),
        rounds_at_ties=bool(_last_roundings(function) and flow.casts_to_integers()),
        sum_scales=flow.sum_scales(),
    )


def reading(function: Any, keeps_nan: bool) -> Any:
    """The function, with each operation that devices disagree on settled in one of two ways.

    These are a maximum, a minimum or `!=` of NaN, a cast of a float that no integer holds, and
    the rounding of a result that is nearly halfway between two integers.
    """
    roundings = _last_roundings(function)

    def settle_tie(call: Any) -> Any:
        if place_of(call, roundings) is None:
            return call
        [value], side = call.args, 1 if keeps_nan else -1
        near, relative = (tirx.const(side * x, _dtype(call)) for x in (_TIE, _RELATIVE_TIE))
        return tirx.round(value + (tirx.abs(value) * relative + near))

    def settle(node: Any) -> Any:
        if isinstance(node, tirx.Cast):
            return _settled_cast(node, keeps_nan) if _casts_to_integer(node) else node
        if not _is_float(node.a):
            return node
        dtype = "float64" if _dtype(node.a) == "float64" else "float32"
        a, b = node.a.astype(dtype), node.b.astype(dtype)
        if isinstance(node, tirx.NE):
            return tirx.Select(tirx.isnan(a) | tirx.isnan(b), tirx.const(keeps_nan, "bool"), node)
        name = ("max" if isinstance(node, tirx.Max) else "min") + ("imum" if keeps_nan else "num")
        return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", a, b).astype(_dtype(node))

    def settle_scalar(node: Any) -> Any:
        return settle(node) if tvm.DataType(_dtype(node)).lanes == 1 else node

    kinds = (tirx.Max, tirx.Min, tirx.NE, tirx.Cast)
    body = tvm_ffi.structural_map(function.body, (tvm.ir.Call, settle_tie))
    return function.with_body(tvm_ffi.structural_map(body, (kinds, settle_scalar)))


def _last_roundings(function: Any) -> list[Any]:
    """Those after the last reduction. One before it rounds an operand, which must be exact."""
    found: list[Any] = []
    for store in nodes_of(function.body, tirx.BufferStore):
        loads = nodes_of(store.value, tvm.ir.TensorLoad)
        is_update = any(x.source.same_as(store.buffer) for x in loads)
        found = [] if is_update else [*found, *_roundings_in(store.value)]
    return found


def _roundings_in(root: Any) -> list[Any]:
    return [each for each in nodes_of(root, tvm.ir.Call) if _name(each) in ("round", "nearbyint")]


def _settled_cast(cast: Any, high: bool) -> Any:
    dtype, value = _dtype(cast), cast.value.astype("float64")
    limits = ml_dtypes.iinfo(dtype)
    low, top = (tirx.const(float(limit), "float64") for limit in (limits.min - 1, limits.max + 1))
    fits = tirx.all(value > low, value < top)
    return tirx.Select(fits, cast, tirx.const(5 if high else 0, dtype))


def _dtype(expression: Any) -> str:
    return str(expression.ty.dtype)


def _is_float(expression: Any) -> bool:
    return "float" in _dtype(expression)


def _casts_to_integer(cast: Any) -> bool:
    return _is_float(cast.value) and "int" in _dtype(cast)


def _name(call: Any) -> str:
    return str(call.op.name).rpartition(".")[2]


def _choice(node: Any) -> list[Any]:
    """The condition and the two values of a select, or nothing for another expression."""
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    is_choice = isinstance(node, tvm.ir.Call) and _name(node) == "if_then_else"
    return list(node.args) if is_choice else []


def _largest(dtype: str) -> float:
    """The greatest magnitude of an integer dtype."""
    bits = int(tvm.DataType(dtype).bits)
    return 2.0 ** (bits - 1) if dtype.startswith("int") else 2.0**bits - 1


class _DataFlow:
    """What a function does with the values that it loads."""

    def __init__(self, function: Any) -> None:
        self._function, self._body = function, function.body
        named = nodes_of(self._body, (tirx.Bind, tirx.Let))
        self._values = {each.var: each.value for each in named}
        # The stores that read their own tensor, each with the length of its chain of updates.
        self.updates: dict[Any, float] = {}
        for store, count in executions(function):
            if own := [o for o in self._loads(store.value) if o.source.same_as(store.buffer)]:
                in_place = all(tvm_ffi.structural_equal(o.indices, store.indices) for o in own)
                size = spec_of(store.buffer).size if in_place else 1
                self.updates[store] = max(count / size, 1)

    def _loads(self, expression: Any) -> list[Any]:
        """The loads in an expression, and in the values of its variables."""
        loads, pending = [], [expression]
        seen: set[Any] = set()
        while pending:
            loads += nodes_of(current := pending.pop(), tvm.ir.TensorLoad)
            named = {v for v in nodes_of(current, tvm.ir.Var) if v in self._values} - seen
            seen |= named
            pending += [self._values[variable] for variable in named]
        return loads

    def on_floats(self, kinds: Any) -> list[Any]:
        """The operations of these kinds whose operands are floats that depend on the inputs."""
        return [n for n in nodes_of(self._body, kinds) if _is_float(n.a) and self._loads(n)]

    def casts_to_integers(self) -> list[Any]:
        casts = nodes_of(self._body, tirx.Cast)
        return [cast for cast in casts if _casts_to_integer(cast) and self._loads(cast)]

    def sum_scales(self) -> tuple[int, ...]:
        scales = (
            node.b.source
            for node in self.on_floats(tirx.Mul)
            if isinstance(node.b, tvm.ir.TensorLoad)
            if [_dtype(load) for load in self._loads(node.a)] == ["int32"]
        )
        places = {place_of(each, self._function.params) for each in scales}
        return tuple(sorted(place for place in places if place is not None))

    def _float_calls(self) -> set[str]:
        calls = nodes_of(self._body, tvm.ir.Call)
        return {_name(c) for c in calls if any(_is_float(a) and self._loads(a) for a in c.args)}

    def decides_on_floats(self) -> bool:
        """Whether a float can become an integer or a condition."""
        inspects = self._float_calls() & {"reinterpret", "isnan"}
        return bool(inspects or self.on_floats(_COMPARISONS) or self.casts_to_integers())

    def steers_execution(self) -> bool:
        """Whether an input reaches an index, a loop's bounds, an integer divisor or a shift."""
        operations = nodes_of(self._body, (*_DIVISIONS, tirx.LShift, tirx.RShift))
        steering = [node.b for node in operations if not _is_float(node)]
        steering += [
            end for loop in nodes_of(self._body, tirx.For) for end in (loop.min, loop.extent)
        ]
        return bool(index_limits(self._function)) or any(map(self._loads, steering))

    def orders_nan(self) -> bool:
        """Whether a condition could see NaN or a number, depending on the order of a reduction."""
        reductions = (s for s, terms in self.updates.items() if terms > 1 and _is_float(s.value))
        selects = any(not isinstance(store.value, _ARITHMETIC) for store in reductions)
        return selects and self.decides_on_floats()

    def clear_of_padding(self) -> tuple[int, ...]:
        """The arguments whose infinities cannot be multiplied by a zero of padding.

        Such a product is NaN, unless a schedule lets the compiler see the zero and drop the term.
        """
        paddings = [
            self._loads(node)
            for node in nodes_of(self._body, (tirx.Select, tvm.ir.Call))
            if (parts := _choice(node))
            and not self._loads(parts[0])
            and any(isinstance(part, tirx.FloatImm) and part.value == 0 for part in parts[1:])
        ]
        multiplies = any(self._loads(m.a) and self._loads(m.b) for m in self.on_floats(tirx.Mul))
        return tuple(
            index
            for index, argument in enumerate(self._function.params)
            if not multiplies
            or all(any(load.source.same_as(argument) for load in loads) for loads in paddings)
        )

    def scales_freely(self) -> bool:
        """Whether its rounding errors shrink with its inputs, unlike those of exp(x) - 1."""
        sums = self.on_floats((tirx.Add, tirx.Sub))
        adds_constant = any(not self._loads(term) for node in sums for term in (node.a, node.b))
        exact = {"if_then_else", "fabs", "isnan", "reinterpret"}
        return not adds_constant and self._float_calls() <= exact

    def overflows(self, bits: int) -> bool:
        """Whether signed arithmetic can overflow, which is undefined, on inputs of so many bits."""
        bounds = _Bounds(self._values)
        for argument in self._function.params:
            if str(argument.dtype).startswith("int"):
                bounds.tensors[argument] = min(_largest(str(argument.dtype)), 2.0 ** (bits - 1))
        written = set()
        for store in nodes_of(self._body, tirx.BufferStore):
            bound = bounds.of(store.value)
            if _is_float(store.value):
                continue
            if store in self.updates and (before := bounds.tensors.get(store.buffer)) is not None:
                if isinstance(store.value, tirx.Add | tirx.Sub):
                    total = before + (bound - before) * self.updates[store]
                    bound = bounds.result(total, _dtype(store.value))
                elif isinstance(store.value, tirx.Mul) and self.updates[store] > 1:
                    bound = bounds.result(math.inf, _dtype(store.value))
            if store.buffer in written:
                bound = max(bound, bounds.tensors[store.buffer])
            written.add(store.buffer)
            bounds.tensors[store.buffer] = bound
        return bounds.overflowed


class _Bounds:
    """Upper bounds on the magnitudes of integer expressions."""

    # Indices are taken to stay under this.
    INDEX = 2.0**24

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values
        self.tensors: dict[Any, float] = {}
        self.overflowed = False

    def result(self, bound: float, dtype: str) -> float:
        """Narrow integers wrap. Unsigned ones span their range in every case, wide or not."""
        self.overflowed |= dtype in ("int32", "int64") and bound >= _largest(dtype)
        return min(bound, _largest(dtype))

    def of(self, node: Any) -> float:
        if isinstance(node, tirx.IntImm):
            return abs(float(int(node)))
        if isinstance(node, tvm.ir.TensorLoad):
            return self.tensors.get(node.source, _largest(_dtype(node)))
        if isinstance(node, tvm.ir.Var):
            return self.of(self._values[node]) if node in self._values else self.INDEX
        dtype, operands = _dtype(node), [self.of(operand) for operand in _operands(node)]
        if "int" not in dtype:
            return 1 if dtype == "bool" else math.inf
        if isinstance(node, (*_ARITHMETIC, tirx.LShift)):
            if not nodes_of(node, tvm.ir.TensorLoad) and max(operands) <= self.INDEX:
                return self.INDEX
            a, b = operands
            b = 2 ** min(b, 64) if isinstance(node, tirx.LShift) else b
            bound = self.result(a + b if isinstance(node, tirx.Add | tirx.Sub) else a * b, dtype)
            return _largest(dtype) if dtype.startswith("u") else bound
        if (
            isinstance(node, tirx.BitwiseAnd)
            and isinstance(node.b, tirx.IntImm)
            and int(node.b) > 0
        ):
            return operands[1]
        if isinstance(node, (*_DIVISIONS, tirx.RShift, tirx.Max, tirx.Min)) or _choice(node):
            return max(operands)
        if isinstance(node, tirx.Cast) and dtype.startswith("int") and not _is_float(node.value):
            return min(operands[0], _largest(dtype))
        return _largest(dtype)


def _operands(node: Any) -> list[Any]:
    if isinstance(node, tvm.ir.Call):
        return list(node.args)
    names = ("a", "b", "value", "body")
    found = _choice(node) or [getattr(node, name, None) for name in names]
    return [operand for operand in found if hasattr(operand, "ty")]
