"""Building candidates, and emulating those for a GPU. Runs in the build processes."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from tunery import logs, prepack, tensor_intrinsics
from tunery.cuda.emulator.running import Emulator
from tunery.cuda.emulator.translation import NotCoveredError
from tunery.cuda.launches import Program
from tunery.cuda.lowering import compile_cubin, lower
from tunery.search.candidates import packs_ahead
from tunery.search.hardware import Gpu
from tunery.tvm_compat import build_library
from tunery.workers.binary import Binary
from tunery.workers.checking import WrongError, load_cases
from tunery.workers.compiling import task_of
from tunery.workers.messages import TaskSpec, TrialStatus, Verdict
from tunery.workloads.inspection import spec_of


def build(spec: TaskSpec, trace: str, link: bool) -> bytes:
    """An encoded `Binary`. Without `link` it only shows that the trace builds, and cannot run."""
    target = task_of(spec).target
    if isinstance(spec.machine, Gpu):
        library, program = _lower_for_gpu(spec, trace)
        cubin = compile_cubin(program.source, target)
        return Binary(linked(library) if link else b"", device_code=cubin).encode()
    module = _applied(spec, trace)
    module, positions = prepack.split(module) if packs_ahead(trace) else (module, [])
    library = build_library(module, target)
    packed = {position: spec_of(module["main"].params[position]) for position in positions}
    return Binary(linked(library) if link else _object_code(library), packed).encode()


def emulate(spec: TaskSpec, trace: str, cases: Path) -> Verdict | str:
    """The host emulator's verdict, or why it has none."""
    try:
        Emulator(_lower_for_gpu(spec, trace)[1]).check(*load_cases(cases))
    except NotCoveredError as reason:
        return f"the host emulator does not cover it: {reason}"
    except WrongError as error:
        return Verdict(TrialStatus.WRONG, f"on the host emulator, {error}")
    return Verdict(TrialStatus.OK)


def _applied(spec: TaskSpec, trace: str) -> Any:
    """By way of a log, so that what is checked and timed is what users get."""
    task, function = task_of(spec), spec.function
    tensor_intrinsics.register_for(trace)
    with tempfile.TemporaryDirectory() as folder:
        workload = logs.workload_line(function.structural_hash, function.module)
        record = logs.record_line(0, trace, None, json.loads(spec.target), function.arguments)
        Path(folder, logs.WORKLOAD_FILE).write_text(workload, encoding="utf-8")
        Path(folder, logs.RECORD_FILE).write_text(record, encoding="utf-8")
        database = ms.database.JSONDatabase(work_dir=folder)
        scheduled = ms.tir_integration.compile_tir(database, task.module, task.target)
    if scheduled is None:
        raise RuntimeError("TVM does not find the record in its own log")
    return scheduled.mod


def _lower_for_gpu(spec: TaskSpec, trace: str) -> tuple[Any, Program]:
    task = task_of(spec)
    return lower(_applied(spec, trace), task.target, task.gpu)


def _object_code(library: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library.write_to_file(str(path := Path(folder, "kernel.o")))
        return path.read_bytes()


def linked(library: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        library.export_library(str(path), fcompile=_link, workspace_dir=folder)
        return path.read_bytes()


def _link(library: str, objects: Sequence[str]) -> None:
    """TVM's own linking takes several times as long, and wants a C++ compiler."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-shared", "-o", library, *objects, "-lm"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise RuntimeError(f"no C compiler: {compiler[0]} is not on PATH (set CC)") from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"linking failed: {error.stderr}") from None
