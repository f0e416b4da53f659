"""Every workaround for TVM, with its reason. `tests/test_tvm_compat.py` covers each one."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from socket import socket
from typing import Any, NoReturn

import tvm
import tvm.rpc.server
import tvm_ffi
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod


def use_threads(count: int) -> None:
    """Size this process's thread pool; call it before any kernel runs.

    TVM halves the core count on x86, and pins its threads to the first cores whether or not
    the process may use them.
    """
    os.environ["TVM_NUM_THREADS"] = str(count)
    if count != os.cpu_count():
        os.environ["TVM_BIND_THREADS"] = "0"


def settle_threads() -> None:
    """Start the thread pool, and keep the calling thread off the cores that TVM pinned it to.

    TVM leaves that thread free, and while it shares a core with a worker a kernel runs at half
    speed.
    """
    tvm.runtime.num_threads()
    if "TVM_BIND_THREADS" not in os.environ and hasattr(os, "sched_setaffinity"):
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        masks = [os.sched_getaffinity(thread) for thread in threads]
        taken = {core for mask in masks if len(mask) == 1 for core in mask}
        if free := os.sched_getaffinity(0) - taken:
            os.sched_setaffinity(0, free)


def as_looked_up(function_or_module: Any) -> Any:
    """The module that `compile_tir` hashes when it is given this function or module."""
    return _normalize_mod(function_or_module)


def tune_context(module: Any, target: Any, space: Any = None, seed: int = 1) -> Any:
    """A TuneContext without its constructor's import of tensor intrinsics, which takes 30 s."""
    context = ms._ffi_api.TuneContext(module, target, space, None, "main", 1, seed, None)
    ms._ffi_api.TuneContextInitialize(context)
    return context


def generic_space() -> Any:
    """TVM's design space for CPUs.

    Left to choose by target, it asks on AVX-512 and AArch64 for intrinsics that are not
    registered here, and that a user's TVM would have to import before reading the log.
    """
    return ms.space_generator.PostOrderApply(
        sch_rules=list(ms.ScheduleRule.create("llvm")),
        postprocs=list(ms.Postproc.create("llvm")),
        mutator_probs=dict(ms.Mutator.create("llvm")),
    )


def trace_text(schedule: Any) -> str:
    """A schedule's trace as JSON that `JSONDatabase` keeps.

    The database drops a record with an empty trace, so that gets one instruction without
    effect. `as_json` leaves TIR constants in its result, and TVM's parser knows no \\u escapes.
    """
    if not schedule.trace.insts:
        schedule.sample_categorical([1], [1.0])
    return json.dumps(
        schedule.trace.as_json(), default=constant_value, separators=(",", ":"), ensure_ascii=False
    )


def constant_value(constant: Any) -> int | float:
    value: int | float = constant.value
    return bool(value) if constant.ty.dtype == "bool" else value


def rfactor(schedule: Any, loop: Any, axis: int) -> Any:
    """TVM's rfactor fails a check if any block has no loop around it."""
    root = schedule.get_sblock(schedule.mod["main"].body.block.name_hint)
    for block in schedule.get_child_blocks(root):
        if not schedule.get_loops(block):
            schedule.add_unit_loop(block)
    return schedule.rfactor(loop, factor_axis=axis)


def can_fill_with_vectors(dtype: str) -> bool:
    """TVM fails to lower a vector store of a bfloat16 constant, such as a sum's first value."""
    return dtype != "bfloat16"


def build_library(module: Any, target: Any) -> Any:
    """Build a module and export each function by its name there, whatever it was called."""
    functions = {
        variable.name_hint: function.with_attr("global_symbol", variable.name_hint)
        for variable, function in module.functions.items()
    }
    return tvm.tirx.build(tvm.IRModule(functions, attrs=module.attrs), target)


def tensor_over(memory: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """A tensor that shares a NumPy byte array. DLPack alone would not carry bfloat16."""
    return tvm.runtime.from_dlpack(memory)._create_view(shape, dtype)


def serve_rpc(listener: socket, key: str, on_session_end: Callable[[int], None]) -> NoReturn:
    """Run TVM's RPC server on a socket, one forked process a session.

    The stock server cannot take a port from the system, and its listener dies for good with
    the first session that crashes. This one goes on, and reports each session's exit code.
    """

    def serve_session(connection: socket, *_: object) -> None:
        with connection:
            if (pid := os.fork()) == 0:
                try:
                    listener.close()
                    tvm.rpc._ffi_api.ServerLoop(connection.fileno())
                finally:
                    os._exit(0)
            on_session_end(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    tvm.rpc.server._serving = serve_session
    tvm.rpc.server._listen_loop(listener, listener.getsockname()[1], key, None, None, None)
    raise AssertionError("the listener does not return")


def nodes_of(root: Any, kind: Any) -> list[Any]:
    """Every node of a type under `root`, children first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
