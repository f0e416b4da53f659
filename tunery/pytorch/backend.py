"""Runs the graphs that Dynamo captures as builds, and leaves to PyTorch what it cannot build.

AOTAutograd first makes a graph one of pure ATen operators. Its own wrapper then changes the inputs
that the graph changes, and makes the results that are views.
"""

import functools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.aot_autograd import make_boxed_func

from tunery.core.problems import validated
from tunery.pytorch.importer import KEPT_WHOLE
from tunery.pytorch.jobs import Options, Tuner
from tunery.pytorch.partition import partitioned, symbols_in
from tunery.pytorch.parts import Part

NEEDS_GRADIENTS = "it needs gradients. Call it under torch.no_grad() for inference"

# By Dynamo's wrapper of this back end, of which each call of `torch.compile` makes one.
_spent = weakref.WeakKeyDictionary[Any, dict[str, float]]()


def compile_graph(
    graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    own = validated(Options, dict(options or {}))
    wrapper = InstructionTranslator.current_tx().output.compiler_fn
    spent = _spent.setdefault(wrapper, {"trials": 0, "seconds": 0})
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return _left(NEEDS_GRADIENTS, graph)
    if not all(each.is_cpu for each in tensors):
        return _left("not all its tensors are on the CPU", graph)
    if torch.is_autocast_enabled("cpu"):
        return _left("it runs under autocast", graph)
    decompositions = core_aten_decompositions().items()
    return aot_autograd(
        fw_compiler=lambda forward, _: make_boxed_func(_left(NEEDS_GRADIENTS, forward)),
        bw_compiler=lambda backward, _: make_boxed_func(backward),
        inference_compiler=functools.partial(_in_parts, own, spent),
        decompositions={op: rule for op, rule in decompositions if op not in KEPT_WHOLE},
    )(graph, examples)


def _left(reason: str, graph: Any) -> Any:
    warnings.warn(f"Tunery leaves a graph to PyTorch: {reason}", stacklevel=2)
    return graph


def _in_parts(options: Options, spent: dict[str, float], graph: Any, _: Sequence[Any]) -> Any:
    """Nothing is built yet, since only a call has real tensors to check a build on."""
    context = torch._guards.TracingContext.get()
    split, calls, reasons = partitioned(graph)
    if reasons:
        listed = "; ".join(f"{name} ({why})" for name, why in sorted(reasons.items()))
        warnings.warn(f"Tunery leaves some operators to PyTorch: {listed}", stacklevel=2)
    inputs, symbols = split.graph.find_nodes(op="placeholder"), symbols_in(split)
    # PyTorch changes weights in ways that leave no trace, so they are data unless frozen.
    known = context.fw_metadata
    static = set(known.static_input_indices) - set(known.mutated_inp_runtime_indices)
    weights = {inputs[place] for place in static if options.freezing}
    lengths = [len(split.get_submodule(call.target).graph.nodes) for call in calls]
    for number, call in enumerate(calls):
        frozen = {place for place, each in enumerate(call.args) if each in weights}
        tuner = Tuner(options, spent, share=lengths[number] / sum(lengths[number:]))
        own = split.get_submodule(call.target)
        part = Part(own, list(symbols), frozen, context.fake_mode.shape_env, tuner)
        split.set_submodule(call.target, part)
        call.args = list(symbols.values()), *call.args
    split.recompile()
    return make_boxed_func(split.forward)
