"""Puts a CPU's kernel for one loop nest together with the function's other nests."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import Expr, Var
from tvm.tirx import Buffer, PrimFunc, Stmt

from ...tir.attributes import CONSTANTS, PACKING
from ...tir.chains import chains_in
from ...tir.nests import Axis, Nest
from ...tir.nodes import fixed, is_call, loads_in, long, nodes_of, place_of, substituted, uses
from ...tir.outline import Outline, stride_of
from ...tir.statements import (
    SERIAL,
    VECTORIZED,
    by_measure,
    loop,
    new_buffer,
    sequence,
    unproved,
    with_buffers,
)
from ...tir.vector_math import expanded
from .machine import PARALLEL_STEPS, Cpu
from .rows import RowsWriter

# TVM vectorises these calls, and then has no code for the result.
_SCALAR_ONLY = "tirx.cosh", "tirx.sinh"


class CpuOutline(Outline):
    @classmethod
    def of(cls, outline: Outline) -> Self:
        return cls(**vars(outline))

    def is_constant(self, buffer: Buffer) -> bool:
        """Whether it is an argument that may be packed ahead, since only `main` reads it."""
        places = [int(place) for place in self.function.attrs.get(CONSTANTS, [])]
        others = [*self.before, *(nest for nest, _ in self.epilogue), *self.after]
        is_declared = any(self.function.params[place].same_as(buffer) for place in places)
        return is_declared and not any(nest.reads_of(buffer) for nest in others)

    def elements_along(self, rows: Sequence[Axis], column: Axis) -> list[Expr]:
        """Those of the arguments that `finish` reads or writes, and that differ for each output."""
        found = [self.main.buffer[tuple(self.main.indices)]]
        for nest, own in self.epilogue:
            found += loads_in(substituted([nest.value, nest.buffer[tuple(nest.indices)]], own))
        return [
            each
            for each in {each.source: each for each in found}.values()
            if self.is_argument(each.source) and not loads_in(each.indices)
            if stride_of(each.source, each.indices, column.variable) == 1
            if any(uses(each, axis.variable) for axis in rows)
        ]

    def written(self, body: Stmt, cpu: Cpu, packings: Sequence["Packing"] = ()) -> "Written":
        """The whole kernel, with `body` for `main`. Earlier nests that are not read go."""

        def in_passes(chain: Sequence[Nest]) -> Stmt:
            steps = sum(fixed(nest.volume) or PARALLEL_STEPS for nest in chain)
            used = cpu if steps >= PARALLEL_STEPS else replace(cpu, threads=1)
            return RowsWriter(used).chain(chain, [])

        late = [each for each in packings if not each.is_ahead]
        statements = [
            *(each.statement for each in late),
            body,
            *(in_passes([n]) for n in self.after),
        ]
        read, before = [load.source for load in loads_in(statements)], list[Nest]()
        for nest in reversed(self.before):
            if place_of(nest.buffer, read) is not None or self.is_argument(nest.buffer):
                before.insert(0, nest)
                read += [load.source for load in loads_in(nest.value)]
        kept = [n for n in (self.main, *(n for n, _ in self.epilogue)) if self.is_stored(n)]
        buffers = [n.buffer for n in before + kept + self.after if not self.is_argument(n.buffer)]
        buffers += [each.buffer for each in late]
        whole = with_buffers(buffers, *map(in_passes, chains_in(before)), *statements)
        return Written(whole, [each for each in packings if each.is_ahead])

    def packing(self, weights: Buffer, packed: Buffer, statement: Stmt) -> "Packing":
        """Constant weights are marked, so that they are packed when the model is built."""
        if not self.is_constant(weights):
            return Packing(packed, statement, is_ahead=False)
        reads, writes = (
            [each[tuple(slice(long(0), long(extent)) for extent in each.shape)]]
            for each in (weights, packed)
        )
        block = s_tir.SBlock([], reads, writes, "pack", statement, annotations={PACKING: True})
        return Packing(packed, s_tir.SBlockRealize([], True, block), is_ahead=True)

    def _computed(self, value: Expr) -> Expr:
        return expanded(value)


@dataclass(frozen=True)
class Packing:
    buffer: Any
    statement: Any
    is_ahead: bool


class Written(NamedTuple):
    """A kernel's statement, and the packing that is done for it when the model is built."""

    body: Any
    packings: Sequence[Packing] = ()


def kernel_of(
    function: PrimFunc,
    variants: Sequence[Written],
    measure: Expr = None,
    limits: Sequence[int] = (),
) -> PrimFunc:
    """The function that chooses among variants `by_measure`. They must pack weights alike."""
    packed = [each.buffer for each in variants[0].packings]

    def own(variant: Written) -> Stmt:
        """TVM lets a buffer be allocated in only one place."""
        old = (each.buffer for each in nodes_of(variant.body, tirx.AllocBuffer))
        new = {each: new_buffer(each.shape, each.dtype, each.name) for each in old}
        new |= zip((each.buffer for each in variant.packings), packed, strict=False)
        renaming = tvm.ir.Var, lambda variable: new.get(variable, variable)
        widening = tirx.Cast, partial(_widened, function.params)
        return tvm_ffi.structural_map(variant.body, [renaming, widening, (tirx.For, _safe_loop)])

    whole = by_measure(measure, list(map(own, variants)), limits)
    if packed:  # TVM's pass that splits the two wants each in a block
        whole = sequence([*map(_kept_whole, packed), whole])
        rest = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "kernel", whole))
        whole = sequence([*(each.statement for each in variants[0].packings), rest])
    allocating = tirx.AllocBuffer, lambda each: sequence([each, _kept_whole(each.buffer)])
    whole = tvm_ffi.structural_map(
        whole, [allocating, (tirx.SeqStmt, lambda each: sequence(each.seq))]
    )
    root = s_tir.SBlock([], [], [], "root", whole, alloc_buffers=packed)
    return s_tir.renew_defs(function.with_body(s_tir.SBlockRealize([], True, root)))


def _safe_loop(each: Stmt) -> Stmt:
    """A loop that TVM would vectorise wrongly is left to LLVM.

    TVM cannot store a vector of truth values, and its `not` of a loaded one flips every bit.
    """
    if each.kind != VECTORIZED:
        return each
    stores = (store.buffer for store in nodes_of(each.body, tirx.BufferStore))
    names = (binding.var.ty for binding in nodes_of(each.body, tirx.Bind))
    loads = [load.ty for load in loads_in(each.body)] if nodes_of(each.body, tirx.Not) else []
    has_truths = any(str(x.dtype) == "bool" for x in itertools.chain(stores, names, loads))
    calls = nodes_of(each.body, tvm.ir.Call)
    is_scalar_only = any(call.op.name in _SCALAR_ONLY for call in calls)
    if not (has_truths or is_scalar_only or _would_lose_names(each)):
        return each
    return tirx.For(each.loop_var, each.min, each.extent, SERIAL, each.body)


def _would_lose_names(each: Stmt) -> bool:
    """TVM turns a statement that it cannot vectorise into a loop, without the values it names."""
    names = [binding.var for binding in nodes_of(each.body, tirx.Bind)]

    def needs_one_lane(call: Expr) -> bool:
        if is_call(call, "reinterpret") or call.op.get_attr("TVectorizable"):
            return False
        scalars = call.args[0] if is_call(call, "if_then_else") else call
        return any(uses(scalars, variable) for variable in (each.loop_var, *names))

    return bool(names) and any(map(needs_one_lane, nodes_of(each.body, tvm.ir.Call)))


def _kept_whole(buffer: Buffer) -> Stmt:
    """A read that TVM cannot bound, and later drops. Without it, TVM would shrink the buffer to
    what it takes for the accessed region, which is wrong for `named` and `flattened_rows`."""
    return loop(2, lambda i: tirx.Evaluate(buffer[(unproved(i),) * len(buffer.shape)]))


def _widened(arguments: Sequence[Var], cast: Expr) -> Expr:
    """TVM misreads some casts of a bfloat16 argument, so its bits are shifted here."""
    load = cast.value
    if not isinstance(load, tvm.ir.TensorLoad) or place_of(load.source, arguments) is None:
        return cast
    if (str(load.ty.dtype), str(cast.ty.dtype)) != ("bfloat16", "float32"):
        return cast
    bits = tirx.reinterpret("uint16", load).astype("uint32")
    return tirx.reinterpret("float32", bits << tirx.const(16, "uint32"))
