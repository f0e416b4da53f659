"""Turning a workload into a checked TIR function. TVM may crash here: use a disposable process."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm_ffi.serialization import from_json_graph_str

from tunery.compiler.tir.nodes import nodes_of
from tunery.core.errors import InvalidError, brief, summary_of
from tunery.tvm_compat.compiler import as_looked_up, importable_script
from tunery.workloads.bounds import overruns
from tunery.workloads.catalog import Workload
from tunery.workloads.function import Function
from tunery.workloads.inspection import executions, spec_of, written_arguments
from tunery.workloads.operator import Operator
from tunery.workloads.tensors import DTYPES, check_size
from tunery.workloads.work import bytes_touched, operations_in

FIELD = "workload.module"


def load(workload: Workload, max_tensor_bytes: int, native_math: bool = False) -> Function:
    if isinstance(workload, Operator):
        module = as_looked_up(workload.prim_func(native_math))
    else:
        module = _read(workload.module)
        _check_contents(module)
    function = module["main"]
    arguments = tuple(spec_of(parameter) for parameter in function.params)
    temporaries = [spec_of(buffer) for buffer in _temporaries(function)]
    steps = sum(count for _, count in executions(function))
    check_size([*arguments, *temporaries], steps, max_tensor_bytes)
    operations, in_integer_sums = operations_in(function)
    return Function(
        structural_hash=str(tvm_ffi.structural_hash(module) % 2**64),
        module=tvm.ir.save_json(module),
        script=importable_script(module),
        arguments=arguments,
        flops=workload.flops() if isinstance(workload, Operator) else operations,
        touched_bytes=bytes_touched(function),
        sums_integers=2 * in_integer_sums > operations,
    )


def _read(text: str) -> Any:
    try:
        # Its version has been checked, so TVM's slow search for other releases' names is left out.
        loaded = from_json_graph_str(text)
    except Exception as error:
        raise InvalidError(f"TVM cannot read it: {summary_of(error)}", FIELD) from None
    if isinstance(loaded, tvm.IRModule):
        functions = list(loaded.functions.values())
        if len(functions) != 1 or not isinstance(functions[0], tirx.PrimFunc):
            names = sorted(variable.name_hint for variable in loaded.get_global_vars())
            raise InvalidError(
                f"the module must hold one TIR function and no more; it holds {brief(names)}", FIELD
            )
    return as_looked_up(loaded)


def _check_contents(module: Any) -> None:
    function = module["main"]
    for parameter in function.params:
        if not tirx.is_buffer_var(parameter):
            raise InvalidError(
                f"argument {brief(parameter.name)} is not a tensor; pass a scalar as a tensor of "
                "shape [], or fix its value with PrimFunc.specialize",
                FIELD,
            )
    for buffer in [*function.params, *_temporaries(function)]:
        _check_buffer(buffer)
    for buffer in _temporaries(function):
        if buffer.strides or not _is_zero(buffer.elem_offset):
            raise InvalidError(
                f"temporary {brief(buffer.name)} may have no strides or offset", FIELD
            )
    if overrun := next(overruns(function), None):
        raise InvalidError(f"an access is out of bounds: {overrun}", FIELD)
    for store in nodes_of(function.body, tirx.BufferStore):
        is_argument = any(store.buffer.same_as(parameter) for parameter in function.params)
        casts = nodes_of(store.value, tirx.Cast)
        if (is_argument and store.buffer.dtype == "int4") or any(
            c.ty.dtype == "int4" for c in casts
        ):
            raise InvalidError("int4 may only be an input: TVM cannot make or store one", FIELD)
    if not written_arguments(function):
        raise InvalidError("the function writes to none of its arguments", FIELD)


def _check_buffer(buffer: Any) -> None:
    name = brief(buffer.name)
    if not all(isinstance(extent, tirx.IntImm) for extent in buffer.shape):
        raise InvalidError(
            f"tensor {name} has a dynamic shape; fix its extents with PrimFunc.specialize, or give "
            "them ranges with the command line's --dim or the client's dims",
            FIELD,
        )
    if any(int(extent) < 1 for extent in buffer.shape):
        shape = list(spec_of(buffer).shape)
        raise InvalidError(f"tensor {name} has a zero or negative extent: {shape}", FIELD)
    if str(buffer.dtype) not in DTYPES:
        raise InvalidError(
            f"tensor {name} has dtype {buffer.dtype}; choose from {', '.join(DTYPES)}", FIELD
        )
    if buffer.layout is not None and not _has_plain_layout(buffer):
        raise InvalidError(f"tensor {name} has a layout other than row-major", FIELD)


def _has_plain_layout(buffer: Any) -> bool:
    plain = tirx.decl_buffer(buffer.shape, buffer.dtype).layout
    return buffer.layout.is_trivial() or bool(tvm_ffi.structural_equal(buffer.layout, plain))


def _is_zero(value: Any) -> bool:
    return isinstance(value, tirx.IntImm) and int(value) == 0


def _temporaries(function: Any) -> list[Any]:
    in_blocks = [b for block in nodes_of(function.body, s_tir.SBlock) for b in block.alloc_buffers]
    return in_blocks + [alloc.buffer for alloc in nodes_of(function.body, tirx.AllocBuffer)]
