"""From a scheduled Relax module to the executable that users load."""

import json
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import IRModule, relax, tirx
from tvm.target import Target, codegen

from ..kernels.cpu.machine import is_cpu
from ..passes.ranges import ranges_of
from ..passes.relax_calls import INPUT_NAMES, OUTPUT_NAMES, relax_functions
from ..runtime.run_model import DESCRIPTION, INSTRUCTIONS
from ..tir.nodes import fixed, nodes_of
from .adaptations import adapted
from .cuda_compiler import compiled
from .cuda_graphs import captured, suits_graphs, with_planned_workspaces
from .kernel_cache import compiled_apart
from .linked_weights import LinkedWeights
from .model_checks import checked_model, takes_any_address
from .own_results import with_own_results
from .packed_weights import with_packed_weights

ENTRY = "tunery.entry"  # an attribute of a module: the function that users call
# The compiler gains little from these, so it is denied them, and a library runs on more CPUs.
_UNUSED_INSTRUCTIONS = "sse4a", "tbm", "avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16"


def compile_module(
    module: IRModule,
    target: Target,
    manifest: Mapping[str, Any],
    log: Path,
    weights: LinkedWeights | None = None,
) -> Any:
    """With `weights`, the result runs only once they have exported it, with a CPU's kernels."""
    links = weights if target.kind.name == "llvm" else None
    module = with_packed_weights(module, links.linked if links else relax.const)
    module = checked_model(with_own_results(module, target), target)
    module = _with_description(adapted(module, target), target, manifest)
    if links:
        module = links.taken_from(module)
    # Left to choose, tvm.compile would fuse and schedule again for a GPU.
    pipeline = _keeping_views() if ranges_of(module) else relax.get_pipeline("default_build")
    if suits_graphs(module, target):
        pipeline = _with_graphs()
    target = code_target(target)
    if script := manifest["build_script"]:
        return runpy.run_path(str(log / script))["build"](module, target, pipeline)
    options = options_of(manifest, target)
    if weights and is_cpu(target):
        apart = tvm.transform.module_pass(
            lambda lowered, _: compiled_apart(lowered, target, options, weights.folder), opt_level=0
        )
        pipeline = tvm.transform.Sequential([pipeline, apart])
    with target, tvm.transform.PassContext(opt_level=3, config=options):
        return compiled(module, target, relax_pipeline=pipeline)


def code_target(target: Target) -> Target:
    if unused := [f"-{name}" for name in _UNUSED_INSTRUCTIONS if name in _features_of(target)]:
        config = dict(target.export())
        target = tvm.target.Target(config | {"mattr": [*config.get("mattr", ()), *unused]})
    return target


def options_of(manifest: Mapping[str, Any], target: Target) -> dict[str, Any]:
    # LLVM shares common subexpressions too, and TVM's pass for that takes up to a third of a build.
    return {"tirx.disable_cse_tir": is_cpu(target), **manifest["pass_config"]}


def instructions_of(target: Target) -> list[str]:
    """The extensions that a CPU needs, to run this target's code."""
    return sorted(_features_of(target) & INSTRUCTIONS.keys())


def _features_of(target: Target) -> set[str]:
    is_llvm = target.kind.name == "llvm"
    return set(map(str, codegen.llvm_get_cpu_features(target))) if is_llvm else set()


def _with_description(module: IRModule, target: Target, manifest: Mapping[str, Any]) -> IRModule:
    """What `run_model` needs to know goes into the library, so that it is the only file to ship."""
    exported = {
        variable.name_hint: function
        for variable, function in relax_functions(module).items()
        if "global_symbol" in function.attrs
    }
    entry = str(module.attrs.get(ENTRY) or min(exported, default=""))
    if entry not in exported:
        return module
    function = exported[entry]
    names = list(function.attrs.get(INPUT_NAMES) or [each.name for each in function.params])
    # Relax lets several arguments have one name.
    names = [f"{n}_{at}" if n in names[:at] else n for at, n in enumerate(map(str, names))]
    description = {
        "entry": entry,
        "inputs": {n: _described(x.ty) for n, x in zip(names, function.params, strict=True)},
        "outputs": list(map(str, function.attrs.get(OUTPUT_NAMES, []))),
        "device": "cpu" if target.kind.name == "llvm" else target.kind.name,
        "threads": manifest["threads"],
        "is_parallel": any(map(_is_parallel, module.functions.values())),
        "takes_any_address": takes_any_address(target),
        "ranges": {name: each[:2] for name, each in ranges_of(function).items()},
        "instructions": instructions_of(target),
    }
    builder = relax.BlockBuilder(module)
    with builder.function(DESCRIPTION, []):
        builder.emit_func_output(tvm.ir.StringImm(json.dumps(description)))
    return builder.get()


def _is_parallel(function: Any) -> bool:
    return any(loop.kind == tirx.ForKind.PARALLEL for loop in nodes_of(function.body, tirx.For))


def _described(kind: Any) -> dict[str, Any]:
    extents = getattr(getattr(kind, "shape", None), "values", ())
    shape = [str(extent) if fixed(extent) is None else int(extent) for extent in extents]
    return {"dtype": str(getattr(kind, "dtype", "")), "shape": shape}


def _keeping_views() -> Any:
    """TVM's own pipeline turns each reshape into a copy, and cannot undo that if extents vary."""
    return _pipeline([relax.transform.LegalizeOps(skip_ops=["relax.reshape"])])


def _with_graphs() -> Any:
    passes, own = relax.transform, tvm.transform.module_pass(opt_level=0)
    first = own(with_planned_workspaces), passes.LegalizeOps(), passes.RewriteDataflowReshape()
    return _pipeline(first, [own(captured)])


def _pipeline(first: Sequence[Any], once_planned: Sequence[Any] = ()) -> Any:
    """TVM's own steps for a build, from the point where its operators have been lowered."""
    passes = relax.transform
    return tvm.transform.Sequential(
        [
            *first,
            passes.ToNonDataflow(),
            passes.RemovePurityChecking(),
            passes.CallTIRRewrite(),
            passes.StaticPlanBlockMemory(),
            *once_planned,
            passes.LowerAllocTensor(),
            passes.KillAfterLastUse(),
            passes.LowerRuntimeBuiltin(),
            passes.ComputePrimValue(),
            passes.VMShapeLower(),
            passes.AttachGlobalSymbol(),
        ]
    )
