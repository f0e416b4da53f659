"""Reading a user's model and building it. A process that does both reads the file only once."""

import ctypes
import json
import pickle
import shutil
import tempfile
import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tunery.compiler.build.build_model import Plan, prepare
from tunery.compiler.build.linked_weights import LinkedWeights
from tunery.compiler.check.inputs import random_inputs
from tunery.compiler.check.source import origin_of
from tunery.compiler.dimensions import identifier, label_of, samples_of
from tunery.compiler.kernels.cpu.choice import families_of, variants_of
from tunery.compiler.kernels.cpu.machine import cpu_of
from tunery.compiler.passes.ranges import ranges_of
from tunery.compiler.passes.recipe import OPTIONAL
from tunery.compiler.tir.nests import nests_of
from tunery.core.comparison import UnlinkableError
from tunery.core.errors import summary_of
from tunery.core.targets import TargetSpec
from tunery.logs.log import LIBRARY_FILE
from tunery.models import extraction
from tunery.models.onnx_files import as_relax, naming_the_cause, onnx_source
from tunery.models.options import ModelOptions
from tunery.models.source_files import SourceFile
from tunery.workers.calls.sides import PATHS_FILE, open_source
from tunery.workloads.model import WINOGRAD, Model, Profiled
from tunery.workloads.tensors import Array

_last_read: dict[str, Any] = {}


def read_onnx(file: SourceFile, name: str, target: TargetSpec, options: ModelOptions) -> Model:
    start = time.monotonic()
    if file.precision:
        with naming_the_cause(name, file.is_local):
            module = onnx_source(file).as_relax()
    else:
        module = as_relax(file.path, name, file.dims, file.is_local)
    _last_read[_key_of(file)] = module
    _release_memory()
    return extraction.model_of(module, name, target, options, start)


def _key_of(file: SourceFile) -> str:
    status = file.path.stat()
    version = status.st_size, status.st_mtime_ns
    return json.dumps(
        [str(file.path.absolute()), file.dims, version, file.precision], sort_keys=True
    )


def _module(file: SourceFile, cpu_target: str) -> Any:
    if (key := _key_of(file)) not in _last_read:
        _last_read.clear()
        _last_read[key] = open_source(file, cpu_target).as_relax()
    return _last_read[key]


def _release_memory() -> None:
    """glibc keeps what has been freed, which here is several copies of the weights."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def build(
    file: SourceFile, cpu_target: str, log: Path, operators: int | None, built: Mapping[str, Path]
) -> tuple[str, int]:
    """Put into a log the library of the first so many operators, or with None of all.

    `built` has libraries that need not be compiled again, by their fingerprints.
    Gives its fingerprint, and how many of its functions the log knows.
    """
    part = operators and open_source(file, cpu_target).up_to(operators)
    module = part.as_relax() if part else _module(file, cpu_target)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        plan = Plan(module, log)
        (log / PATHS_FILE).write_bytes(pickle.dumps(plan.paths()))
        identity = plan.fingerprint(), len(plan.applied.workloads)
        if earlier := built.get(identity[0]):
            shutil.copy(earlier, log / LIBRARY_FILE)
            return identity
        executable = plan.compiled(weights := LinkedWeights(Path(folder)))
        del plan
        _release_memory()
        try:
            weights.export(executable, str(log / LIBRARY_FILE))
        except Exception as error:
            raise UnlinkableError(f"this machine cannot link it: {summary_of(error)}") from None
    return identity


def sample_inputs(file: SourceFile, cpu_target: str) -> dict[str, list[Array]]:
    """Random ones for each size at which the model is tuned, by its label."""
    origin = origin_of(module := _module(file, cpu_target))
    source = origin.source() if origin else open_source(file, cpu_target)
    limits, full_masks = source.index_limits(), source.needs_full_masks()
    names, inputs = {identifier(name): name for name in source.ranges()}, {}
    for sizes in samples_of(ranges_of(module)) or [{}]:
        signature = source.signature({names[variable]: size for variable, size in sizes.items()})
        inputs[label_of(sizes)] = next(random_inputs(signature, limits, full_masks))
    return inputs


def choices_of(file: SourceFile, cpu_target: str, model: Model) -> list[str]:
    """What the model could be built without, of those choices that change it at all."""
    module, target = _module(file, cpu_target), tvm.target.Target(json.loads(cpu_target))

    def identity(without: Collection[str]) -> set[int]:
        functions = prepare(module, target, without=without).functions.values()
        return {tvm_ffi.structural_hash(f) for f in functions if isinstance(f, tvm.tirx.PrimFunc)}

    firsts = (families_of(f, target, cpu_of(target), {})[0] for _, f in _loop_nests(model))
    winograd, usual = any(each.name == WINOGRAD for each in firsts), identity(())
    return [*[WINOGRAD] * winograd, *(name for name in OPTIONAL if identity([name]) != usual)]


def extracted_without(
    file: SourceFile, cpu_target: str, model: Model, target: TargetSpec, without: Sequence[str]
) -> Model:
    options = ModelOptions(model.dims, retune=model.retune, without=tuple(without))
    module = _module(file, cpu_target)
    other = extraction.model_of(module, model.name, target, options, time.monotonic())
    return other.model_copy(update={"precision": model.precision})


def profile_of(
    _: SourceFile, cpu_target: str, model: Model, strict: bool, times: dict[str, float]
) -> dict[str, Profiled]:
    """For each function that has a time: that, and what its first guess is."""
    target = tvm.target.Target(json.loads(cpu_target))
    profile = {}
    for name, function in _loop_nests(model):
        if name in times:
            [(family, knobs)] = variants_of(function, target, [({}, None)], strict)
            profile[name] = Profiled(latency_s=times[name], rule=family.name, knobs=knobs)
    return profile


def _loop_nests(model: Model) -> Iterator[tuple[str, Any]]:
    functions = ((each.name, tvm.ir.load_json(each.module)["main"]) for each in model.functions)
    return ((name, function) for name, function in functions if nests_of(function))
