"""Finding the indices of a TIR function that depend on data, and what range each must lie in."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr
from tvm.tirx import Buffer, PrimFunc, Stmt

from ..tir.nodes import is_call, nodes_of, substituted
from ..tir.statements import is_trusted

_MARK = "checked_index"


class Site(NamedTuple):
    """One axis of `buffer`, indexed by values that come from the arguments in `sources`."""

    buffer: Any
    axis: int
    sources: tuple[int, ...]
    from_the_end: bool  # a negative index has had the extent added
    as_stored: bool  # the index is an element of an argument, unchanged


class Mark(NamedTuple):
    """An index that must be at least 0 and less than `extent`."""

    site: int
    index: Any
    extent: Any


def mark_of(node: Expr) -> Mark | None:
    if is_call(node, "call_pure_extern") and node.args[0].value == _MARK:
        return Mark(int(node.args[1]), node.args[2], node.args[3])
    return None


def has_marks(root: Any) -> bool:
    return any(map(mark_of, nodes_of(root, tvm.ir.Call)))


class Flow:
    """What the variables and buffers of a function are computed from."""

    def __init__(self, function: PrimFunc) -> None:
        self.arguments = {each: place for place, each in enumerate(function.params)}
        self.values: dict[Any, Any] = {}
        self.loops: dict[Any, Any] = {}
        self.stores: dict[Any, list[Any]] = {}
        self.views: dict[Any, Any] = {}
        kinds = (tirx.For, tirx.Bind, tirx.Let, tirx.BufferStore, s_tir.SBlockRealize)
        for node in nodes_of(function.body, kinds):
            if isinstance(node, tirx.For):
                self.loops[node.loop_var] = node
            elif isinstance(node, tirx.BufferStore):
                self.stores.setdefault(node.buffer, []).append(node.value)
            elif isinstance(node, s_tir.SBlockRealize):
                axes = (axis.var for axis in node.block.iter_vars)
                self.values.update(zip(axes, node.iter_values, strict=True))
                self.views |= {view.buffer: view.source.source for view in node.block.match_buffers}
            elif not is_trusted(node.value):
                self.values[node.var] = node.value

    def loaded(self, expression: Any) -> Iterator[Buffer]:
        """The buffers that an expression reads, itself or through its variables."""
        for node in nodes_of(expression, (tvm.ir.TensorLoad, tvm.ir.Var)):
            if isinstance(node, tvm.ir.TensorLoad):
                yield node.source
            elif node in self.values:
                yield from self.loaded(self.values[node])
            elif node in self.loops:
                yield from self.loaded([self.loops[node].min, self.loops[node].extent])

    def depends_on_data(self, expression: Any) -> bool:
        return next(self.loaded(expression), None) is not None

    def sources(self, expression: Expr) -> tuple[int, ...]:
        """The positions of the arguments whose values reach an expression."""
        seen, waiting = set(), list(self.loaded(expression))
        while waiting:
            if (buffer := waiting.pop()) not in seen:
                seen.add(buffer)
                waiting += self.loaded(self.stores.get(buffer, []))
                waiting += [self.views[buffer]] if buffer in self.views else []
        return tuple(place for each, place in self.arguments.items() if each in seen)

    def formula(self, expression: Expr, within: tuple[Any, ...] = ()) -> Expr:
        """The expression with its variables, and each buffer that has one formula, written out."""

        def expanded(node: Expr) -> Expr:
            if not isinstance(node, tvm.ir.TensorLoad):
                return self.formula(self.values[node], within) if node in self.values else node
            stored = self.stores.get(node.source, [])
            if stored and node.source not in within:
                formulas = [self.formula(each, (*within, node.source)) for each in stored]
                if len({_without_places(each) for each in formulas}) == 1:
                    return formulas[0]
            return node

        return tvm_ffi.structural_map(expression, ((tvm.ir.TensorLoad, tvm.ir.Var), expanded))

    def ranges(self) -> Any:
        """An analyzer that knows the ranges of the loops, and the values made from them."""
        analyzer = tvm.sym.Analyzer()
        for variable, loop in self.loops.items():
            if isinstance(loop.min, tirx.IntImm) and isinstance(loop.extent, tirx.IntImm):
                analyzer.bind(variable, tvm.ir.Range.from_min_extent(loop.min, loop.extent))
        return analyzer


def _without_places(formula: Expr) -> str:
    """A schedule may copy a statement, with other indices."""
    return str(with_loads(formula, lambda load: tirx.Var(load.source.name, load.ty)))


def with_loads(expression: Expr, value_of: Callable[[Any], Any]) -> Expr:
    return tvm_ffi.structural_map(expression, (tvm.ir.TensorLoad, value_of), order="pre")


def counts_from_the_end(formula: Expr, extent: int, known: dict[Any, int] | None = None) -> bool:
    """Whether a formula of one integer gives it back, plus `extent` if it is negative."""
    known = known or {}
    loads = [load for load in nodes_of(formula, tvm.ir.TensorLoad) if load.source not in known]
    if len({load.source for load in loads}) != 1 or loads[0].ty.dtype not in ("int32", "int64"):
        return False

    def gives(index: int) -> int | None:
        filled = with_loads(formula, lambda x: tirx.const(known.get(x.source, index), x.ty.dtype))
        result = tvm.sym.Analyzer().simplify(filled)
        return int(result) if isinstance(result, tirx.IntImm) else None

    tried = (-extent - 7, -extent - 1, -1, 0, extent, extent + 7)
    return extent < 2**30 and all(gives(index) == index + extent * (index < 0) for index in tried)


def marked(function: PrimFunc) -> tuple[Any, list[Site]]:
    """The function's body with a `Mark` around each index that may be out of range."""
    marker = _Marker(function)
    accesses = nodes_of(function.body, (tvm.ir.TensorLoad, tirx.BufferStore))
    if not (marker.flow.views or marker.flow.depends_on_data([x.indices for x in accesses])):
        return function.body, []
    body = tvm_ffi.structural_map(function.body, (s_tir.SBlock, marker.scatter))
    steps = [
        ((tvm.ir.TensorLoad, tirx.BufferStore), marker.access),
        (s_tir.MatchBufferRegion, marker.view),
        ((tirx.Select, tirx.And, tirx.Or), _lazily),
    ]
    return tvm_ffi.structural_map(body, steps), marker.sites


def _lazily(choice: Expr) -> Expr:
    """These evaluate all their operands, even one whose index the first has found to be bad."""
    if isinstance(choice, tirx.Select):
        parts = choice.condition, choice.true_value, choice.false_value
    elif isinstance(choice, tirx.And):
        parts = choice.a, choice.b, tirx.const(False)
    else:
        parts = choice.a, tirx.const(True), choice.b
    is_scalar = str(parts[0].ty.dtype) == "bool"
    return tirx.if_then_else(*parts) if is_scalar and has_marks(parts[1:]) else choice


class _Marker:
    def __init__(self, function: PrimFunc) -> None:
        self.flow = Flow(function)
        self.analyzer = self.flow.ranges()
        self.sites: list[Site] = []

    def access(self, node: Any) -> Any:
        stores = isinstance(node, tirx.BufferStore)
        buffer = node.buffer if stores else node.source
        if not self.flow.depends_on_data(node.indices):
            return node
        indices = [self._index(buffer, axis, index) for axis, index in enumerate(node.indices)]
        if stores:
            return tirx.BufferStore(buffer, node.value, indices)
        return tirx.BufferLoad(buffer, indices)

    def view(self, view: Any) -> Any:
        source = view.source
        region = [
            tvm.ir.Range.from_min_extent(
                self._mark(source.source, axis, part.min, part.extent - 1), part.extent
            )
            for axis, part in enumerate(source.region)
        ]
        return s_tir.MatchBufferRegion(
            view.buffer, tvm.ir.TensorRegion(source.source, region, source.ty)
        )

    def scatter(self, block: Stmt) -> Stmt:
        """TOPI's scatters index a flattened tensor, where a bad index may land in another row."""
        finder = _SCATTERS.get(block.name_hint)

        def by_axis(store: Any) -> Any:
            shape = store.buffer.shape
            is_static = all(isinstance(extent, tirx.IntImm) for extent in shape)
            if not finder or not is_static or not self.flow.depends_on_data(store.indices):
                return store
            strides = [math.prod(map(int, shape[axis + 1 :])) for axis in range(len(shape))]
            flat = sum(index * stride for index, stride in zip(store.indices, strides, strict=True))
            indices = store.indices
            for axis, part in finder(flat, list(map(int, shape)), strides):
                indices = _replaced(indices, part, self._mark(store.buffer, axis, part))
            return tirx.BufferStore(store.buffer, store.value, indices)

        return tvm_ffi.structural_map(block, (tirx.BufferStore, by_axis)) if finder else block

    def _index(self, buffer: Buffer, axis: int, index: Expr) -> Expr:
        if not self.flow.depends_on_data(index):
            return index
        if isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm):
            reach = int(index.stride) * (int(index.lanes) - 1)
            lowest = self._mark(buffer, axis, index.base + min(reach, 0), abs(reach))
            return tirx.Ramp(lowest - min(reach, 0), index.stride, index.lanes)
        if tvm.DataType(str(index.ty.dtype)).lanes > 1:
            raise ValueError(f"cannot check the vector of indices into {buffer.name}: use a loop")
        return self._mark(buffer, axis, index)

    def _mark(self, buffer: Buffer, axis: int, index: Expr, reach: Any = 0) -> Expr:
        """`reach` is how far past the index the access goes."""
        if not self.flow.depends_on_data(index):
            return index
        extent = self.analyzer.simplify(buffer.shape[axis] - reach)
        is_static = isinstance(extent, tirx.IntImm)
        if is_static and self._stays_below(index, int(extent)):
            return index
        formula = self.flow.formula(index)
        wraps = is_static and counts_from_the_end(formula, int(extent))
        if isinstance(formula, tirx.Cast) and formula.ty.dtype == "int64":
            formula = formula.value
        is_read = isinstance(formula, tvm.ir.TensorLoad) and formula.source in self.flow.arguments
        as_stored = is_read and is_static and int(reach) == 0
        site = Site(buffer, axis, self.flow.sources(index), wraps, as_stored)
        same = (n for n, s in enumerate(self.sites) if s[1:] == site[1:] and s[0].same_as(buffer))
        if (number := next(same, len(self.sites))) == len(self.sites):
            self.sites.append(site)
        return tirx.call_pure_extern(str(index.ty.dtype), _MARK, number, index, extent)

    def _stays_below(self, index: Expr, extent: int) -> bool:
        """As a clipped index does, or a byte in a table of 256."""
        while any(name in self.flow.values for name in nodes_of(index, tvm.ir.Var)):
            index = substituted(index, self.flow.values)
        bound = self.analyzer.const_int_bound(index)
        return bool(bound.min_value >= 0 and bound.max_value < extent)


def _replaced(root: Any, old: Any, new: Any) -> Any:
    return tvm_ffi.structural_map(
        root, (type(old), lambda node: new if tvm_ffi.structural_equal(node, old) else node)
    )


def _distinct(nodes: Sequence[Any]) -> list[Any]:
    return [
        node
        for place, node in enumerate(nodes)
        if not any(tvm_ffi.structural_equal(node, other) for other in nodes[:place])
    ]


def _step_of(part: Any, flat: Any) -> int:
    """How far the flat index moves when a part of it goes from 0 to 1."""
    zeros = {name: tirx.const(0, name.ty.dtype) for name in _scalars(flat)}
    ends = []
    for value in (0, 1):
        filled = _replaced(flat, part, tirx.const(value, part.ty.dtype))
        filled = with_loads(filled, lambda load: tirx.const(0, load.ty.dtype))
        ends.append(int(tvm.sym.Analyzer().simplify(substituted(filled, zeros))))
    return ends[1] - ends[0]


def _scalars(root: Any) -> list[Any]:
    return [name for name in nodes_of(root, tvm.ir.Var) if not tirx.is_buffer_var(name)]


def _of_scatter_nd(flat: Any, _: list[int], strides: list[int]) -> Iterator[tuple[int, Any]]:
    """It loads an index for each of the first axes, starting with the last of them."""
    loads = _distinct(nodes_of(flat, tvm.ir.TensorLoad))[::-1]
    return enumerate(sorted(loads, key=lambda load: -_step_of(load, flat)))


def _of_scatter_elements(
    flat: Any, shape: list[int], strides: list[int]
) -> Iterator[tuple[int, Any]]:
    """It has one index, to which it adds the extent of the axis if it is negative."""
    for part in _distinct(nodes_of(flat, tirx.Add)):
        if _scalars(with_loads(part, lambda load: tirx.const(1, load.ty.dtype))):
            continue
        for axis, extent in enumerate(shape):
            if counts_from_the_end(part, extent) and _step_of(part, flat) == strides[axis]:
                yield axis, part
                return


_SCATTERS = {"scatter_nd_generic": _of_scatter_nd, "scatter_elements_generic": _of_scatter_elements}
