"""Builds a function's best kernel from a log. Needs only TVM.

    build = runpy.run_path("log/apply.py")["build"]
    kernel = build(function, "log")
    kernel(*tensors)

The best kernel is a replacement function if the log has one, and otherwise a trace in TVM's
database, which `compile_tir` would find too.
"""

import json
import os
import runpy
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod
from tvm.tirx import PrimFunc

from ..runtime.cuda_packages import enable_cuda
from ..runtime.run_model import usable_cpus
from ..tir.notices import without_notices
from . import prepack, tensor_intrinsics
from .cuda_compiler import compiled
from .kernel_checks import checked
from .log_files import (
    RECORD_FILE,
    WORKLOAD_FILE,
    Folder,
    LogError,
    lines_of,
    manifest_of,
    module_in,
)

enable_cuda()


def build(function: Any, log: Folder, constants: Mapping[int, Any] | None = None) -> Any:
    """A kernel that takes the function's own arguments, and checks them.

    On a CPU, `constants` may give some of them as NumPy arrays, by position. They are packed once,
    and the kernel takes the others.
    """
    manifest = manifest_of(log)
    with without_notices(bool(manifest["build_script"])):
        module, target = scheduled(function, log), tvm.target.Target(manifest["target"])
        if constants is not None and "tunery.varies" in module.attrs:
            raise ValueError("a kernel for a range of sizes takes no constants")
        if constants is not None:
            return prepack.build(module, target, constants)
        if script := manifest["build_script"]:
            return runpy.run_path(str(Path(log, script)))["build"](module, target)
        with target, tvm.transform.PassContext(config=manifest["pass_config"]):
            return compiled(checked(module, target), target)


def scheduled(function: Any, log: Folder) -> Any:
    """The module that `build` compiles. Raises LookupError if the log is for other functions."""
    manifest = manifest_of(log)
    # TVM adds attributes to a bare function, and it may have been submitted in a module.
    in_module = (
        [tvm.IRModule({"main": function})] if isinstance(function, tvm.tirx.PrimFunc) else []
    )
    forms = [_normalize_mod(each) for each in (function, *in_module)]
    for entry in manifest.get("varying_functions", ()):
        if any(_is_same(module, tvm.ir.load_json(entry["function"])) for module in forms):
            from .single_function import varying_kernel

            if failure := entry.get("failure"):
                raise LogError(f"the function failed its check: {failure}")
            _set_environment(manifest)
            own, target = tvm.ir.load_json(entry["function"]), tvm.target.Target(manifest["target"])
            return varying_kernel(own, entry["dims"], target, sample_finder(log, manifest))
    for module in forms:
        if (replacement := replacement_of(module, log, manifest)) is not None:
            _set_environment(manifest)
            return replacement
    database, _ = read_log(log)
    for module in forms:
        target = tvm.target.Target(manifest["target"])
        if (schedule := ms.tir_integration.compile_tir(database, module, target)) is not None:
            return schedule.mod
    raise LookupError(f"the log in {log} has no record for exactly this function")


def functions(log: Folder) -> list[Any]:
    """The log's functions as modules, in the order of its manifest."""
    lines = lines_of(log, WORKLOAD_FILE, manifest_of(log))
    return [ms.database.Workload.from_json(line).mod for line in lines]


def varying_functions(log: Folder) -> list[Any]:
    """Those that were tuned for a range. `functions` lists each at the sizes that were tuned."""
    entries = manifest_of(log).get("varying_functions", ())
    return [tvm.ir.load_json(entry["function"]) for entry in entries]


def _is_same(module: IRModule, function: Any) -> bool:
    pair = _normalize_mod(module["main"]), _normalize_mod(function)
    return bool(tvm_ffi.structural_equal(*pair, map_free_vars=True))


def replacement_of(module: IRModule, log: Folder, manifest: Mapping[str, Any]) -> Any:
    """The scheduled module that replaces a normalised one, or None."""
    wanted = tvm_ffi.structural_hash(module) % 2**64
    for workload in manifest.get("workloads", ()):
        replacement = workload.get("replacement")
        if replacement and int(replacement["for_hash"]) % 2**64 == wanted:
            return module_in(log, replacement["module"])
    return None


def sample_finder(log: Folder, manifest: Mapping[str, Any]) -> Callable[[Any], Any]:
    """It gives the recorded kernel for a varying function at one size, or None."""

    def kernel_of(sample: PrimFunc) -> Any:
        found = replacement_of(_normalize_mod(sample), log, manifest)
        return found and found["main"]

    return kernel_of


def replacements_in(model: IRModule, log: Folder, manifest: Mapping[str, Any]) -> dict[Any, Any]:
    """For each TIR function of a model that the log replaces, the function to put in its place."""
    found = {}
    for variable, old in model.functions.items():
        if isinstance(old, tvm.tirx.PrimFunc):
            module = replacement_of(_normalize_mod(old), log, manifest)
            if module is not None:
                # The model's attributes say how it is called, and the others how it is built.
                own = module["main"].without_attr("global_symbol")
                found[variable] = own.with_attrs({**old.attrs, "tirx.is_scheduled": True})
    return found


def read_log(log: Folder) -> tuple[Any, dict[str, Any]]:
    """A log's database and manifest. It also sets what the manifest asks of this process."""
    _set_environment(manifest := manifest_of(log))
    # TVM gets copies, since it would make a missing file anew, and appends to those that it has.
    with tempfile.TemporaryDirectory() as folder:
        for name in (WORKLOAD_FILE, RECORD_FILE):
            lines = [json.dumps(line, ensure_ascii=False) for line in lines_of(log, name, manifest)]
            if name == RECORD_FILE and manifest["imports"]:
                # Those imports take half a minute, and the records need only a few intrinsics.
                lines = list(map(tensor_intrinsics.with_own_names, lines))
            Path(folder, name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return ms.database.JSONDatabase(work_dir=folder), manifest


def _set_environment(manifest: Mapping[str, Any]) -> None:
    """Left alone, TVM takes half the cores, and pins its threads whatever the process may use."""
    os.environ.update(manifest["environment"])
    threads = min(manifest["threads"], usable_cpus())
    if {os.environ.setdefault("TVM_NUM_THREADS", str(threads)), str(threads)} != {
        str(os.cpu_count())
    }:
        os.environ.setdefault("TVM_BIND_THREADS", "0")
