"""The calls in a Relax module: of operators, and between its own functions."""

from typing import Any

import tvm
from tvm import IRModule, relax
from tvm.ir import Expr
from tvm.tirx import PrimFunc

# An attribute of the Relax functions that make up an `If`, which are not inlined.
# It names that `If`.
IS_BRANCH = "tunery.is_branch"
# Attributes of a model's function: the names that its file gives, which need not be identifiers.
INPUT_NAMES, OUTPUT_NAMES = "tunery.input_names", "tunery.output_names"


def inline_calls(module: IRModule) -> IRModule:
    """Replace calls between Relax functions by their bodies, unless they are recursive.

    TVM's passes see one function at a time, and would not know that a weight is constant.
    """
    recursive = {each for group in relax.analysis.detect_recursion(module) for each in group}
    functions = relax_functions(module)
    callees = {each: functions[each] for each in called_functions(module) - recursive}
    if not callees:
        return module
    module = module.clone()
    for variable, function in functions.items():
        module[variable] = function.inline_functions(callees)
    passes = relax.transform
    tidying = passes.CanonicalizeBindings(), passes.ConvertToDataflow(1), passes.Normalize()
    return tvm.transform.Sequential([*tidying, passes.DeadCodeElimination()])(module)


def operator_of(value: Any) -> str | None:
    is_operator = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return value.op.name.removeprefix("relax.") if is_operator else None


def relax_functions(module: IRModule) -> dict[Any, Any]:
    return {
        name: each for name, each in module.functions.items() if isinstance(each, relax.Function)
    }


def rewritten(mutator: Any, module: IRModule) -> IRModule:
    """What a mutator makes of each Relax function, without the bindings that it leaves unused."""
    for variable, function in relax_functions(module).items():
        changed = relax.analysis.remove_all_unused(mutator.visit_expr(function))
        mutator.builder_.update_func(variable, changed)
    return mutator.builder_.get()


def entry_of(module: IRModule) -> str | None:
    """`main`, or else the only function that no other calls."""
    names = [each.name_hint for each in relax_functions(module).keys() - called_functions(module)]
    return "main" if "main" in names else str(names[0]) if len(names) == 1 else None


def called_functions(module: IRModule) -> set[Any]:
    """The Relax functions that another one calls, but for the branches of an `If`."""
    functions = relax_functions(module)
    used = (relax.analysis.all_global_vars(function) for function in functions.values())
    plain = {name for name, function in functions.items() if IS_BRANCH not in function.attrs}
    return {variable for variables in used for variable in variables} & plain


def kernel_called(call: Expr, module: IRModule) -> PrimFunc | None:
    is_kernel = getattr(call.op, "name", "") == "relax.call_tir"
    return (
        module[call.args[0]] if is_kernel and isinstance(call.args[0], tvm.ir.GlobalVar) else None
    )


def shape_of(value: Expr) -> list[Expr]:
    """It is empty where the shape is not known."""
    return list(getattr(getattr(value.ty, "shape", None), "values", ()))
