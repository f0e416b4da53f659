"""From a Relax module or an ONNX file to a `Model`. TVM may crash here on a file from outside."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from tunery.backends.base import Backend
from tunery.backends.registry import HOST, backend_for
from tunery.backends.tvm_targets import tvm_target
from tunery.compiler.build import build_model
from tunery.compiler.build.limits import check_largest_tensor
from tunery.compiler.build.samples import samples_in
from tunery.compiler.build.single_function import as_model, variables_in
from tunery.compiler.check import relax_source
from tunery.compiler.check.inputs import Input, InputsError, read_examples
from tunery.compiler.check.onnx_source import OnnxSource
from tunery.compiler.check.source import UncheckableError
from tunery.compiler.dimensions import (
    MAX_SIZE,
    Dims,
    Range,
    Sizes,
    label_of,
    ranges_in,
    usual_sizes,
)
from tunery.compiler.onnx.loading import DimensionError, input_shapes
from tunery.compiler.passes import relax_calls
from tunery.compiler.passes.cold_weights import weight_bytes
from tunery.compiler.passes.ranges import ranges_of, variables_of, with_dims
from tunery.compiler.tir.attributes import COLD_BYTES
from tunery.compiler.tir.nests import is_varying
from tunery.compiler.tir.nodes import nodes_of
from tunery.core.errors import InvalidError, summary_of
from tunery.core.problems import validated
from tunery.core.targets import HOST_CPU, TargetSpec
from tunery.models import torch_programs
from tunery.models.onnx_files import as_relax, naming_the_cause, read_onnx
from tunery.models.options import ModelOptions, checked_dims
from tunery.models.source_files import SourceFile, varying_source
from tunery.models.torch_programs import is_program
from tunery.tvm_compat.compiler import as_looked_up
from tunery.workloads import loading
from tunery.workloads.model import MAX_FUNCTIONS, PYTORCH_PROGRAM, RELAX_MODULE, Model
from tunery.workloads.ranges import VaryingOperator
from tunery.workloads.tir import TirFunction
from tunery.workloads.tir_json import checked

# Reading, building and checking a model take about this many times as long as reading it alone.
FIXED_READINGS, RANGE_READINGS = 6, 8
ANY_SIZE = Range(0, MAX_SIZE)


def as_workload(source: Any, target: TargetSpec, options: ModelOptions) -> Model | dict[str, str]:
    """What a program holds: a PrimFunc, a module, or the path of an ONNX file."""
    if isinstance(source, str | os.PathLike):
        return from_onnx_file(Path(source), Path(source).name, target, options, is_local=True)
    if is_program(source):
        module, dims = torch_programs.module_of(source, options.dims)
        return from_relax(module, PYTORCH_PROGRAM, target, replace(options, dims=dims))
    if not isinstance(source, tvm.IRModule | tvm.tirx.PrimFunc):
        kind = type(source).__name__
        raise InvalidError(
            f"give a dict, a PrimFunc, an IRModule or a path, not {kind}", "workload"
        )
    if is_relax(source):
        return from_relax(source, RELAX_MODULE, target, options)
    if options.dims:
        return from_varying_function(source, "TIR function", target, options)
    return {"op": "tir", "module": tvm.ir.save_json(source)}


def from_varying_operator(fields: Mapping[str, Any], target: TargetSpec) -> Model:
    operator = VaryingOperator(fields)
    function = operator.prim_func(_backend_for(target).has_native_math)
    return from_varying_function(function, operator.name(), target, ModelOptions(operator.dims))


def from_saved_function(text: str, name: str, target: TargetSpec, options: ModelOptions) -> Model:
    return from_varying_function(tvm.ir.load_json(text), name, target, options)


def from_varying_function(
    source: Any, name: str, target: TargetSpec, options: ModelOptions
) -> Model:
    """`source` is a PrimFunc or a module of one. The options have a size for each variable."""
    functions = list(source.functions.values()) if isinstance(source, tvm.IRModule) else [source]
    if len(functions) != 1 or not isinstance(function := functions[0], tvm.tirx.PrimFunc):
        raise InvalidError("should hold one TIR function", name)
    if not (names := {each.name for each in variables_in(function)}):
        raise InvalidError("only a model or a function with symbolic extents takes them", "dims")
    if lacking := sorted(names - options.dims.keys()):
        raise InvalidError(f"give a range to {', '.join(lacking)}, such as 1..128", name)
    if not ranges_in(options.dims):
        raise InvalidError("give a range, or fix its extents with PrimFunc.specialize", "dims")
    try:
        module = as_model(function)
    except ValueError as error:
        raise InvalidError(str(error), name) from None
    model = from_relax(module, name, target, options)
    for reason in model.not_tunable.values():
        raise InvalidError(f"it cannot be tuned for a range: {reason}", name)
    saved = tvm.ir.save_json(function)
    return model.model_copy(update={"varying_function": saved, "may_guess": False})


def source_file_of(model: Any, dims: Dims, folder: Path) -> SourceFile:
    """A model as a child process can read it. One that is not a file yet is saved in `folder`."""
    if isinstance(model, str | os.PathLike):
        return SourceFile(Path(model).absolute(), "onnx", dims)
    if isinstance(model, Model):
        return varying_source(model, folder)
    if is_program(model):
        torch_programs.save(model, folder / "program.pt2")
        return SourceFile(folder / "program.pt2", "program", dims)
    (folder / "module.json").write_text(tvm.ir.save_json(model), "utf-8")
    # A module that was imported from the job's ONNX file has its fixed sizes bound already.
    unbound = {name: dims[name] for name in dims.keys() & variables_of(model)}
    return SourceFile(folder / "module.json", "json", unbound)


def is_relax(value: object) -> bool:
    return isinstance(value, tvm.IRModule) and bool(relax_calls.relax_functions(value))


def from_relax(module: Any, name: str, target: TargetSpec, options: ModelOptions) -> Model:
    start = time.monotonic()

    def sized(dims: Dims) -> Any:
        try:
            return with_dims(module, dims)
        except ValueError as error:
            raise InvalidError(str(error), name) from None

    if options.inputs:
        given = sized(options.dims)
        signature, ranges = functools.partial(relax_source.signature_of, given), ranges_of(given)
        free = sorted(variables_of(given) - ranges.keys())
        options = _with_example_sizes(options, signature, ranges, free)
    module = sized(options.dims)
    return model_of(module, name, target, options, start)


def from_onnx_file(
    path: Path, name: str, target: TargetSpec, options: ModelOptions, is_local: bool
) -> Model:
    start = time.monotonic()
    options = with_example_sizes(path, name, options, is_local)
    return model_of(as_relax(path, name, options.dims, is_local), name, target, options, start)


def with_example_sizes(
    path: Path, name: str, options: ModelOptions, is_local: bool
) -> ModelOptions:
    """Check any examples against an ONNX file. They size the dimensions that the options do not."""
    if not options.inputs:
        return options
    model, ranges = read_onnx(path, name, is_local), ranges_in(options.dims)
    free: Sequence[str] = ()
    try:
        input_shapes(model.graph, options.dims, usual_sizes(ranges))
    except DimensionError as error:  # any other fault of the sizes comes up again below
        free = error.unbound
    with naming_the_cause(name, is_local):
        source = OnnxSource(model, {**options.dims, **dict.fromkeys(free, str(ANY_SIZE))})
        return _with_example_sizes(options, source.signature, ranges, free)


def _with_example_sizes(
    options: ModelOptions,
    signature_at: Callable[[Sizes], Sequence[Input]],
    ranges: Mapping[str, Range],
    free: Sequence[str],
) -> ModelOptions:
    try:
        allowed = {**ranges, **dict.fromkeys(free, ANY_SIZE)}
        seen = [sizes for sizes, _ in read_examples(options.inputs, signature_at, allowed)]
    except (InputsError, UncheckableError) as error:
        raise InvalidError(str(error), "inputs") from None
    found = {n: f"{min(each[n] for each in seen)}..{max(each[n] for each in seen)}" for n in free}
    return replace(options, dims={**options.dims, **checked_dims(found, "inputs")})


def _check_takes_ranges(backend: Backend, options: ModelOptions) -> None:
    if backend.why_no_ranges:
        raise InvalidError(f"{backend.kind} takes no range, since {backend.why_no_ranges}", "dim")
    if not options.prepack:
        raise InvalidError("a log for compile_relax cannot hold a range of sizes", "prepack")


def model_of(
    module: Any, name: str, target: TargetSpec, options: ModelOptions, start: float
) -> Model:
    """`start` is when the reading of the model began."""
    backend = _backend_for(target)
    # The passes ask only what kind of device it is, and a GPU's limits for sorts and scans.
    for_target = tvm.target.Target(backend.model_target)
    if ranges_of(module):
        _check_takes_ranges(backend, options)
    try:
        check_largest_tensor(module)
    except ValueError as error:
        raise InvalidError(str(error), name) from None
    try:
        prepared = build_model.prepare(module, for_target, options.prepack, options.without)
        tasks = ms.relax_integration.extract_tasks(prepared, for_target)
        samples = samples_in(prepared)
        calls = _calls_through(prepared, relax_calls.called_functions(module), for_target)
    except Exception as error:
        raise InvalidError(f"TVM cannot lower the model: {summary_of(error)}", name) from None
    if (count := len(tasks) + len(samples)) > MAX_FUNCTIONS:
        raise InvalidError(
            f"the model has {count:,} distinct functions, past the limit of {MAX_FUNCTIONS:,}", name
        )
    functions, not_tunable, sampled_at, sampled = [], {}, {}, set()
    cold = {v.name_hint for v, each in prepared.functions.items() if COLD_BYTES in each.attrs}
    for sample in samples:
        label, lowered = label_of(sample.sizes), as_looked_up(sample.function)
        saved, own = json.loads(tvm.ir.save_json(lowered)), f"{sample.name} at {label}"
        if own not in sampled_at and not _why_not_tunable(lowered, saved):
            functions.append({"name": own, "calls": sample.calls, "module": saved})
            sampled_at[own] = label
            sampled.add(sample.name)
    for task in sorted(tasks, key=lambda task: task.task_name):
        lowered, own = task.dispatched[0], str(task.task_name)
        if own in sampled:
            continue
        saved = json.loads(tvm.ir.save_json(lowered))
        if reason := _why_not_tunable(lowered, saved):
            not_tunable[own] = reason
        else:
            count = calls.get(tvm_ffi.structural_hash(lowered), task.weight)
            functions.append({"name": own, "calls": count, "module": saved})
    model = {"op": "model", "name": name, "functions": functions, "not_tunable": not_tunable}
    how = {"dims": options.dims, "prepack": options.prepack, "retune": options.retune}
    how |= {"without": list(options.without), "may_guess": backend.guesses_well and options.prepack}
    names, weights = (str(each["name"]) for each in functions), weight_bytes(prepared)
    how["cold_bytes"] = {name: weights for name in names if name.partition(" at ")[0] in cold}
    reserved = (time.monotonic() - start) * (RANGE_READINGS if samples else FIXED_READINGS)
    return validated(Model, model | how | {"sampled_at": sampled_at, "reserved_seconds": reserved})


def _calls_through(prepared: Any, callees: set[Any], target: Any) -> dict[int, int]:
    """Each TIR function's calls, by its hash, where Relax functions call one another.

    TVM counts the places that call it, and not how often each of those is reached.
    """
    if not callees:
        return {}
    names, inlined = {callee.name_hint for callee in callees}, relax_calls.inline_calls(prepared)
    kept = {
        variable: function
        for variable, function in inlined.functions.items()
        if variable.name_hint not in names
    }
    tasks = ms.relax_integration.extract_tasks(tvm.IRModule(kept), target)
    return {tvm_ffi.structural_hash(task.dispatched[0]): task.weight for task in tasks}


def _why_not_tunable(lowered: Any, saved: dict[str, Any]) -> str | None:
    """The loader's own messages tell a user what to change, but TVM wrote this function."""
    if is_varying(lowered["main"]):
        return "its shapes are not known until it runs"
    try:
        loading.load(TirFunction.model_construct(op="tir", module=checked(saved)), sys.maxsize)
    except InvalidError:
        calls = nodes_of(lowered["main"].body, tvm.ir.Call)
        if any("call_" in getattr(call.op, "name", "") for call in calls):
            return "it calls a library"
        return "no schedule rule takes its form"
    return None


def _backend_for(target: TargetSpec) -> Backend:
    if target == HOST_CPU:
        return HOST
    return backend_for(target if isinstance(target, dict) else json.loads(str(tvm_target(target))))
