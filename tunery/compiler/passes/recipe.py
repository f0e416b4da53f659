"""The recipe: the passes that turn a model into functions."""

from collections.abc import Collection
from functools import partial
from typing import Any

import tvm
from tvm import IRModule, relax
from tvm.target import Target

from ..kernels.cpu.machine import is_cpu
from ..tir import vector_math
from ..tir.notices import without_notices
from . import precision
from .attention_groups import group_attention
from .channels_last import with_channels_last
from .cold_weights import mark_cold_weights
from .merged_products import merge_products
from .quantised_products import (
    fuse_quantisers,
    lowered_multiply,
    mark_large_weights,
    with_narrow_operands,
)
from .ranges import ranges_of
from .relax_calls import inline_calls
from .reshapes import lowered_reshape, with_fewer_reshapes

# A CPU's passes that usually pay, and that the search may find a model to be faster without.
OPTIONAL = {
    "channels_last": with_channels_last,
    "merged_products": merge_products,
    "fused_attention": group_attention,
}
_LOWERINGS = {
    "relax.reshape": lowered_reshape,
    "relax.multiply": lowered_multiply,
    "relax.take": without_notices()(tvm.ir.Op.get("relax.take").get_attr("FLegalize")),
}


def prepare(
    module: IRModule, target: Target, prepack: bool, without: Collection[str] = ()
) -> IRModule:
    """Without `prepack`, these are the passes of TVM's own `compile_relax`."""
    # A module remembers its last result. The passes ask a CPU's target for nothing more.
    key = is_cpu(target) or str(target), prepack, set(without), set(module.functions.values())
    if getattr(module, "tunery_prepared", [None])[0] != key:
        module.tunery_prepared = key, _prepared(module, target, prepack, without)
    return module.tunery_prepared[1].clone()


def _prepared(
    module: IRModule, target: Target, prepack: bool, without: Collection[str]
) -> IRModule:
    optional = {name: name not in without and step for name, step in OPTIONAL.items()}
    passes, cpu, llvm = relax.transform, is_cpu(target), target.kind.name == "llvm"
    libraries = relax.pipeline.library_dispatch_passes(target)
    # A GPU has a kernel for attention only in narrow dtypes, and at a fixed size.
    gpu_attention = not llvm and not ranges_of(module)
    steps: list[Any] = [
        inline_calls,
        passes.DecomposeOpsForInference(),
        partial(precision.compute_in_float32, widen_products=llvm),
        cpu and with_narrow_operands,
        with_fewer_reshapes,
        cpu and optional["merged_products"],
        cpu and optional["fused_attention"],
        gpu_attention and partial(group_attention, dtypes=precision.NARROW),
        *libraries,
        passes.LegalizeOps(_LOWERINGS),
        passes.AnnotateTIROpPattern(),
        passes.FoldConstant(),
        passes.FuseOps(),
        passes.FuseTIR(),
        cpu and fuse_quantisers,
        passes.RewriteDataflowReshape(),
        passes.DeadCodeElimination(),
        cpu and optional["channels_last"],
        llvm and vector_math.expand_calls,
        passes.AttachAttrLayoutFreeBuffers(),
        cpu and mark_large_weights,
        cpu and mark_cold_weights,
    ]
    with target, tvm.transform.PassContext(opt_level=3):
        for step in filter(None, steps) if prepack else [*libraries, relax.get_pipeline("zero")]:
            module = step(module)
    return module
