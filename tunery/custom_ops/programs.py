"""A part's Relax function as a list of kernel calls, in the tables that operators.c runs.

TVM's virtual machine is not used, so that the library needs no TVM, and any number of threads can
run one part at once.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from onnx import helper
from tvm import IRModule, relax, tirx
from tvm.ir import Expr

from tunery.compiler.build.linked_weights import LinkedWeights
from tunery.compiler.passes.ranges import extent_at, ranges_of
from tunery.compiler.passes.relax_calls import kernel_called, operator_of, shape_of

_INFIX = {
    **{tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.Div: "/", tirx.Mod: "%"},
    **{tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">", tirx.GE: ">=", tirx.EQ: "==", tirx.NE: "!="},
    **{tirx.And: "&&", tirx.Or: "||"},
}
_FORMS = {
    **{kind: f"({{a}} {symbol} {{b}})" for kind, symbol in _INFIX.items()},
    tirx.Min: "least({a}, {b})",
    tirx.Max: "(-least(-{a}, -{b}))",
    tirx.FloorDiv: "floored({a}, {b})",
    tirx.FloorMod: "({a} - floored({a}, {b}) * {b})",
    tirx.Not: "(!{a})",
    tirx.Cast: "({value})",
    tirx.Select: "({condition} ? {true_value} : {false_value})",
}
HELPERS = """
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t floored(int64_t a, int64_t b) {
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}
"""


class UnrunnableError(Exception):
    """The function needs more than a list of kernel calls."""


@dataclass(eq=False)
class _Memory:
    home: str
    place: int = -1  # a slot gets its own once all the steps are known


@dataclass(frozen=True, eq=False)
class _Tensor:
    memory: _Memory
    dtype: str
    shape: Sequence[Expr]


@dataclass
class Program:
    """`steps` has each kernel's symbol and arguments. None stands for a copy."""

    module: IRModule
    weights: LinkedWeights
    steps: list[tuple[str | None, list[Any]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._function = function = self.module["main"]
        self.ranges = ranges_of(function)
        self.inputs = [
            _tensor(_Memory("INPUT", place), each) for place, each in enumerate(function.params)
        ]
        self._values: dict[Any, Any] = dict(zip(function.params, self.inputs, strict=True))
        for binding in (each for block in function.body.blocks for each in block.bindings):
            self._values[binding.var] = self._value_of(binding.value)
        results = self._value_of(function.body.body)
        results = results if isinstance(results, list) else [results]
        self.outputs = [self._as_output(*each) for each in enumerate(results)]
        self._slots = self._give_slots()

    def _value_of(self, value: Expr) -> Any:
        if isinstance(value, tvm.ir.GenericConst):
            return _tensor(_Memory("WEIGHT", self.weights.start_of(value.value)), value)
        if isinstance(value, relax.Tuple):
            return list(map(self._value_of, value.fields))
        if isinstance(value, relax.TupleGetItem):
            return self._value_of(value.tuple_value)[value.index]
        if isinstance(value.ty, tvm.ir.PrimType):
            return value
        if isinstance(value, tvm.ir.Var):
            return self._values[value]
        if not isinstance(value, relax.Call):
            raise UnrunnableError(f"it has a step of the kind {type(value).__name__}")
        if (start := self.weights.start_in(value)) is not None:
            return _tensor(_Memory("WEIGHT", start), value)
        if operator_of(value) in ("reshape", "memory.view"):
            return _tensor(self._value_of(value.args[0]).memory, value)
        if (kernel := kernel_called(value, self.module)) is not None:
            kinds = getattr(value.ty, "fields", [value.ty])
            results = [_tensor(_Memory("SLOT"), relax.Var("result", kind)) for kind in kinds]
            arguments = [*self._value_of(value.args[1]), *results]
            self.steps.append((str(kernel.attrs["global_symbol"]), arguments))
            return results if isinstance(value.ty, relax.TupleType) else results[0]
        if isinstance(value.op, tvm.ir.GlobalVar) and not getattr(value.ty, "fields", True):
            return None  # the check of the inputs, which the operator makes itself
        raise UnrunnableError(f"it calls {operator_of(value) or 'a function'}")

    def _as_output(self, place: int, tensor: Any) -> _Tensor:
        """Its kernel writes to ONNX Runtime's memory, unless the tensor has other memory."""
        if not isinstance(tensor, _Tensor):
            raise UnrunnableError("one of its results is not a tensor")
        if tensor.memory.home == "SLOT":
            tensor.memory.home, tensor.memory.place = "OUTPUT", place
            return tensor
        copy = _Tensor(_Memory("OUTPUT", place), tensor.dtype, tensor.shape)
        self.steps.append((None, [tensor, copy]))
        return copy

    def _give_slots(self) -> int:
        """A tensor takes the free slot that is nearest to it in size. Gives their number."""
        tops = {name: each.high for name, each in self.ranges.items()}
        used = [
            [x for x in arguments if isinstance(x, _Tensor) and x.memory.home == "SLOT"]
            for _, arguments in self.steps
        ]
        last = {each.memory: at for at, tensors in enumerate(used) for each in tensors}
        sizes, free, counts = list[int](), list[int](), dict[str, int]()
        for at, tensors in enumerate(used):
            for each in (each for each in tensors if each.memory.place < 0):
                if (key := self._text_of(each.shape)) not in counts:
                    counts[key] = math.prod(extent_at(extent, tops) for extent in each.shape)
                size = counts[key] * np.dtype(each.dtype).itemsize + 1
                if not free:
                    free.append(len(sizes))
                    sizes.append(size)
                slot = min(reversed(free), key=lambda n, size=size: abs(math.log(sizes[n] / size)))  # type: ignore[misc]
                free.remove(slot)
                each.memory.place, sizes[slot] = slot, max(sizes[slot], size)
            free += sorted({each.memory.place for each in tensors if last[each.memory] == at})
        return len(sizes)

    def _text_of(self, extents: Iterable[Expr]) -> str:
        return ";".join(map(self._formula, extents))

    def _formula(self, extent: Expr) -> str:
        if isinstance(extent, tirx.IntImm):
            return f"({int(extent)}LL)"
        if isinstance(extent, tvm.ir.Var) and extent.name in self.ranges:
            return f"sizes[{list(self.ranges).index(extent.name)}]"
        if (form := _FORMS.get(type(extent))) is None or "float" in str(extent.ty):
            raise UnrunnableError(f"the size {extent} does not follow from its inputs' shapes")
        names = (n for n in ("a", "b", "value", "condition", "true_value", "false_value"))
        return form.format(
            **{n: self._formula(getattr(extent, n)) for n in names if f"{{{n}}}" in form}
        )

    def axes(self) -> list[tuple[int, int]]:
        """For each of the ranges, an input and its axis that has that size."""
        found = {
            extent.name: (place, axis)
            for place, tensor in enumerate(self.inputs)
            for axis, extent in enumerate(tensor.shape)
            if isinstance(extent, tvm.ir.Var)
        }
        return [found[name] for name in self.ranges]

    def tables(self, name: str) -> str:
        """In C. They end with the fields of a `Part` that do not depend on its races."""
        extents, places = list[str](), dict[str, int]()

        def place_of_shape(shape: Iterable[Expr]) -> int:
            if (key := self._text_of(shape)) not in places:
                places[key] = len(extents)
                extents.extend(filter(None, key.split(";")))
            return places[key]

        numbers: dict[_Tensor, int] = {}

        def number_of(value: Any) -> int:
            if not isinstance(value, _Tensor):
                return ~place_of_shape([value])
            return numbers.setdefault(value, len(numbers))

        def described(each: _Tensor) -> str:
            kind, memory = tvm.DataType(each.dtype), each.memory
            dtype = _braced([kind.type_code, kind.bits, 1])
            shape = len(each.shape), place_of_shape(each.shape)
            return _braced([memory.home, memory.place, dtype, *shape])

        ports = [
            _braced([number_of(each), helper.np_dtype_to_tensor_dtype(np.dtype(each.dtype))])
            for each in (*self.inputs, *self.outputs)
        ]
        steps, arguments = [], list[int]()
        for symbol, given in self.steps:
            steps.append(
                _braced([f"__tvm_ffi_{symbol}" if symbol else 0, len(arguments), len(given)])
            )
            arguments += map(number_of, given)
        tensors = list(map(described, numbers))
        limits = zip(self.axes(), self.ranges.values(), strict=True)
        ranges = [number for axis, (low, high, _) in limits for number in (*axis, low, high)]
        counts = {"inputs": self.inputs, "outputs": self.outputs, "sizes": self.ranges}
        counts |= {"extents": extents, "tensors": tensors, "steps": steps}
        arrays: dict[str, tuple[str, Sequence[object]]]
        arrays = {"ports": ("Port", ports), "ranges": ("int64_t", ranges)}
        arrays |= {"tensor": ("Tensor", tensors), "step": ("Step", steps)}
        arrays["arguments"] = "int", arguments
        fields = [f".{key} = {len(each)}" for key, each in counts.items()]
        fields += [f".{key} = {name}_{key}" for key in (*arrays, "find_extents")]
        return "\n".join(
            [
                *(
                    f"int __tvm_ffi_{symbol}(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);"
                    for symbol in sorted({symbol for symbol, _ in self.steps if symbol})
                ),
                f"static void {name}_find_extents(const int64_t* sizes, int64_t* extents) {{",
                *(f"  extents[{place}] = {each};" for place, each in enumerate(extents)),
                "}",
                *(f"static const {t} {name}_{n}[] = {_braced(x)};" for n, (t, x) in arrays.items()),
                f"#define {name}_FIELDS .slots = {self._slots}, {', '.join(fields)}",
            ]
        )


def _tensor(memory: _Memory, like: Expr) -> _Tensor:
    if len(shape := shape_of(like)) != getattr(like.ty, "ndim", None):
        raise UnrunnableError("the shape of one of its tensors is not known ahead")
    return _Tensor(memory, str(like.ty.dtype), shape)


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"
