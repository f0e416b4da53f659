"""Puts `kernel_checks` into a scheduled model, with errors that name the model's own inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import IRModule, relax, tirx
from tvm.ir import Expr
from tvm.target import Target
from tvm.tirx import PrimFunc, Stmt

from ..dimensions import Range
from ..kernels.cpu.machine import is_cpu
from ..passes.ranges import ranges_of
from ..tir.attributes import TRUSTS_INPUTS
from ..tir.nodes import is_call, nodes_of
from .index_sites import Flow, Site, counts_from_the_end, marked
from .kernel_checks import (
    IS_CHECKED,
    alignment_checks,
    assertion,
    checked_functions,
    host_function,
    unaligned,
)


def checked_model(module: IRModule, target: Target) -> IRModule:
    """The model's functions check their inputs' alignment, and its kernels their indices."""
    if takes_any_address(target):
        module = _without_alignment(module)
    checker = _Checker(module, target)
    functions = {
        variable: checker.checked(variable.name_hint, function)
        for variable, function in module.functions.items()
        if isinstance(function, relax.Function)
    }
    result = checker.builder.get().clone()
    for variable, function in functions.items():
        result[variable] = function
    # The kernels that checked ones have replaced would be compiled for nothing.
    used = set(nodes_of(list(result.functions.values()), tvm.ir.GlobalVar))
    for variable, sites in checker.sites.items():
        if sites and variable not in used:
            del result[variable]
    return result.with_attr(IS_CHECKED, True)


def takes_any_address(target: Target) -> bool:
    """Whether a model's inputs need be aligned only as their elements are.

    NumPy's arrays and memory-mapped weights are rarely aligned any better, and a CPU's unaligned
    loads cost nothing extra at an aligned address.
    """
    return is_cpu(target)


def _without_alignment(module: IRModule) -> IRModule:
    module = module.clone()
    for variable, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            buffers = {
                each: unaligned(each) for each in function.params if tirx.is_buffer_var(each)
            }
            change = tvm.ir.Var, lambda each, buffers=buffers: buffers.get(each, each)
            module[variable] = tvm_ffi.structural_map(function, change)
    return module


class _Checker:
    def __init__(self, module: IRModule, target: Target) -> None:
        self.module, self.target = module, target
        self.builder = relax.BlockBuilder(module.clone())
        self.names = {variable.name_hint for variable in module.functions}
        self.sites: dict[Any, list[Site]] = {}
        self.entries: dict[Any, Any] = {}

    def checked(self, name: str, function: relax.Function) -> relax.Function:
        origins = _Origins(self.module, function)
        body = tvm_ffi.structural_map(
            function.body, (tvm.ir.Call, lambda call: self._call(call, origins))
        )
        if "global_symbol" in function.attrs and (first := list(self._inputs(name, function))):
            body = relax.SeqExpr([relax.BindingBlock(first), *body.blocks], body.body)
        parts = function.params, body, function.ret_ty, function.is_pure, function.attrs
        return self.builder.normalize(relax.Function(*parts))

    def _inputs(self, name: str, function: relax.Function) -> Iterator[Any]:
        """A call that checks every tensor passed in. The others are allocated by the VM."""
        tensors = [
            (place, *each)
            for place, parameter in enumerate(function.params)
            for each in _tensors(parameter.name, parameter, parameter.ty)
        ]
        if not tensors or TRUSTS_INPUTS in function.attrs:
            return
        given = [unaligned(buffer) for _, buffer, _ in tensors]
        steps = list[Any]()
        for (place, buffer, _), argument in zip(tensors, given, strict=True):
            if takes_any_address(self.target):
                buffer = unaligned(buffer, tvm.DataType(str(buffer.dtype)).itemsize)
            steps += alignment_checks([buffer], [argument], place)
        steps += _range_checks(tensors, ranges_of(function))
        symbol = self._unused(f"{name}_inputs")
        callee = self.builder.add_func(host_function(symbol, given, steps), symbol)
        call = relax.Call(callee, [value for _, _, value in tensors])
        yield relax.VarBinding(relax.Var("inputs_checked", relax.TupleType([])), call)

    def _call(self, call: Expr, origins: "_Origins") -> Expr:
        if not (kernel := _kernel_of(call, self.module)):
            return call
        variable, function = call.args[0], kernel
        if variable not in self.sites:
            self.sites[variable] = marked(function)[1]
        sites = self.sites[variable]
        if all(_is_constant_in_range(call, site) for site in sites):
            return call

        def wording(site: Site) -> tuple[str, bool]:
            return origins.wording(call, site)

        # Two calls of one kernel share its checks only if their errors read the same.
        key = variable, tuple(map(wording, sites))
        if key not in self.entries:
            symbol = self._unused(f"{variable.name_hint}_checked")
            entry, inner = checked_functions(function, symbol, self.target, wording)
            for name, callee in inner.items():
                self.builder.add_func(callee, name)
            self.entries[key] = self.builder.add_func(entry, symbol)
        return relax.Call(call.op, [self.entries[key], *call.args[1:]], call.attrs, call.ty_args)

    def _unused(self, name: str) -> str:
        while name in self.names or f"{name}_body" in self.names:
            name += "_"
        self.names |= {name, f"{name}_body"}
        return name


def _range_checks(
    tensors: Sequence[tuple[int, Any, Any]], ranges: Mapping[str, Range]
) -> Iterator[Stmt]:
    """Memory is planned for the ranges, and the importer has relied on them."""
    waiting = dict(ranges)
    for place, buffer, tensor in tensors:
        for axis, extent in enumerate(getattr(tensor.ty.shape, "values", ()) if waiting else ()):
            if isinstance(extent, tvm.ir.Var) and (known := waiting.pop(extent.name, None)):
                message = (
                    f"axis {axis} of {buffer.name} (argument #{place}) is out of range: this model "
                    f"was built for {extent.name} from {known.low} to {known.high}"
                )
                size = buffer.shape[axis]
                yield assertion(tirx.all(size >= known.low, size <= known.high), message)


def _kernel_of(call: Expr, module: IRModule) -> PrimFunc | None:
    if not (is_call(call, "relax.call_tir") or is_call(call, "relax.call_tir_inplace")):
        return None
    return module[call.args[0]] if isinstance(call.args[0], tvm.ir.GlobalVar) else None


def _is_constant_in_range(call: Expr, site: Site) -> bool:
    arguments = call.args[1].fields
    if not site.as_stored or len(site.sources) != 1 or site.sources[0] >= len(arguments):
        return False
    if not isinstance(constant := arguments[site.sources[0]], tvm.ir.GenericConst):
        return False
    if not isinstance(site.buffer.shape[site.axis], tirx.IntImm):
        return False
    indices = constant.value.numpy()
    return bool(np.all((indices >= 0) & (indices < int(site.buffer.shape[site.axis]))))


def _tensors(name: str, value: Expr, kind: Any) -> Iterator[tuple[Any, Any]]:
    """Each tensor of known rank and type in an argument: a buffer like it, and the tensor."""
    if isinstance(kind, relax.TupleType):
        for place, field in enumerate(kind.fields):
            yield from _tensors(f"{name}[{place}]", relax.TupleGetItem(value, place), field)
    elif isinstance(kind, relax.TensorType) and kind.ndim >= 0 and kind.dtype:
        extents = getattr(kind.shape, "values", [None] * kind.ndim)
        shape = [e if isinstance(e, tirx.IntImm) else tirx.Var("n", "int64") for e in extents]
        yield tirx.decl_buffer(shape, kind.dtype, name), value


class _Origins:
    """Where the values in a Relax function come from."""

    def __init__(self, module: IRModule, function: relax.Function) -> None:
        self.module, self.parameters = module, list(function.params)
        self.is_exported = "global_symbol" in function.attrs
        bindings = nodes_of(function.body, (relax.VarBinding, relax.MatchCast))
        self.values = {binding.var: binding.value for binding in bindings}

    def wording(self, call: Expr, site: Site) -> tuple[str, bool]:
        arguments = list(call.args[1].fields)
        indices = [arguments[place] for place in site.sources if place < len(arguments)]
        names = self._inputs_of(indices)
        origin = f"from {' and '.join(names)} " if names else ""
        shape = ", ".join(map(str, map(_plain, site.buffer.shape)))
        place = f"axis {site.axis} of a tensor of shape [{shape}] in {call.args[0].name_hint}"
        wraps = site.from_the_end or (len(indices) == 1 and self._wraps(indices[0], site))
        return f"{origin}is out of range for {place}", wraps

    def _inputs_of(self, values: list[Expr]) -> list[str]:
        seen, waiting = set(), nodes_of(values, tvm.ir.Var)
        while waiting:
            if (variable := waiting.pop()) not in seen:
                seen.add(variable)
                waiting += nodes_of(self.values.get(variable, []), tvm.ir.Var)
        return [
            parameter.name + f" (argument #{place})" * self.is_exported
            for place, parameter in enumerate(self.parameters)
            if parameter in seen
        ]

    def _wraps(self, indices: Expr, site: Site) -> bool:
        """Whether the kernel that made these indices added the extent to the negative ones.

        ONNX's operators are imported so, and the error should show the index as it was given.
        """
        call: Any = self.values.get(indices)
        while isinstance(call, tvm.ir.Var) or is_call(call, "relax.reshape"):
            call = self.values.get(call if isinstance(call, tvm.ir.Var) else call.args[0])
        extent = site.buffer.shape[site.axis]
        if not (kernel := _kernel_of(call, self.module)) or not isinstance(extent, tirx.IntImm):
            return False
        known = {}
        for parameter, argument in zip(kernel.params, call.args[1].fields, strict=False):
            if isinstance(argument, tvm.ir.GenericConst) and "int" in str(parameter.dtype):
                values = np.unique(argument.value.numpy()).tolist()
                known[parameter] = int(extent) if int(extent) in values else values[0]
        flow = Flow(kernel)
        stored = flow.stores.get(kernel.params[-1], [])
        return bool(stored) and all(
            counts_from_the_end(flow.formula(value), int(extent), known) for value in stored
        )


def _plain(extent: Expr) -> Expr | int:
    return int(extent) if isinstance(extent, tirx.IntImm) else extent
