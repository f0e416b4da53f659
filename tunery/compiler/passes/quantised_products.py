"""Gives a CPU's products their narrow operands, and lets each round its own input."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import tvm
from tvm import IRModule, relax, topi
from tvm.ir import Expr

from ..kernels.cpu.halved_panels import LARGEST_PAIR
from ..tir.attributes import LARGE_WEIGHTS, QUANTISER, ROUNDED_BLOCK
from ..tir.decoded_products import rounded_product
from ..tir.nests import nests_of
from ..tir.nodes import nodes_of
from .groups import Graph, grouped
from .precision import PRODUCTS, asking_for_float32
from .relax_calls import kernel_called, operator_of, relax_functions, rewritten, shape_of

# Past this share of pairs, a vector in four is halved, and widening the weights is faster.
MOST_LARGE_PAIRS, PAIRS = 1 / 64, 1 << 14


def with_narrow_operands(module: IRModule) -> IRModule:
    """Where the model allows rounding to int8, or has rounded both operands to bfloat16."""
    return relax.transform.DeadCodeElimination()(rewritten(_Narrower(module), module))


@relax.expr_functor.mutator
class _Narrower(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, module: IRModule) -> None:
        super().__init__(module)
        self._module = module

    def visit_call_(self, call: Expr) -> Expr:
        call = self.visit_expr_post_order(call)
        if operator_of(call) in PRODUCTS:
            return self._in_bfloat16(call)
        kernel = kernel_called(call, self._module)
        if kernel is None or not (block := kernel.attrs.get(ROUNDED_BLOCK)):
            return call
        x, words, *_ = operands = call.args[1].fields
        bits = 32 * int(shape_of(words)[0]) // int(shape_of(x)[-1])
        return self.builder_.call_te(
            rounded_product, bits, int(block), *operands, primfunc_name_hint="rounded_matmul"
        )

    def _in_bfloat16(self, call: Expr) -> Expr:
        data, weights = call.args
        cast: Any = self.lookup_binding(data) if isinstance(data, relax.DataflowVar) else None
        is_rounded = operator_of(cast) == "astype" and str(cast.args[0].ty.dtype) == "bfloat16"
        if not (is_rounded and isinstance(weights, tvm.ir.GenericConst)):
            return call
        narrow = (wide := weights.value.numpy()).astype("bfloat16")
        if wide.dtype != "float32" or not np.array_equal(narrow.astype("float32"), wide):
            return call
        operands = [cast.args[0], relax.const(narrow)]
        return relax.Call(call.op, operands, asking_for_float32(call.attrs, is_product=True))


def lowered_multiply(builder: Any, call: Expr) -> Expr:
    """TVM writes a constant number into the function. Two scales are both left as arguments."""
    if all(each.ty.ndim == 0 and "float" in str(each.ty.dtype) for each in call.args):
        return builder.call_te(topi.multiply, *call.args)
    return tvm.ir.Op.get("relax.multiply").get_attr("FLegalize")(builder, call)


def mark_large_weights(module: IRModule) -> IRModule:
    """It changes only which exact instruction a product gets, so a sample of the weights does."""
    shares = defaultdict[Any, list[float]](list)
    for call in nodes_of(list(relax_functions(module).values()), relax.Call):
        for each in call.args[1].fields if kernel_called(call, module) is not None else ():
            if (
                isinstance(each, tvm.ir.GenericConst)
                and each.ty.ndim > 1
                and each.ty.dtype == "int8"
            ):
                values = np.random.default_rng(0).choice(
                    np.from_dlpack(each.value).ravel(), (2, PAIRS)
                )
                shares[call.args[0]].append((abs(values.sum(0, "int16")) > LARGEST_PAIR).mean())
    module = module.clone()
    for variable in (each for each, own in shares.items() if np.mean(own) > MOST_LARGE_PAIRS):
        module[variable] = module[variable].with_attr(LARGE_WEIGHTS, True)
    return module


def fuse_quantisers(module: IRModule) -> IRModule:
    """Run this after `FuseTIR`. A product takes in the kernel that rounds only its input."""

    def members_of(graph: Graph, last: Expr) -> list[Expr]:
        kernel = _kernel_of(graph, last)
        operands = graph.inputs_of([last]) if kernel is not None else []
        members = next(filter(None, (_quantiser_of(graph, x, last) for x in operands)), [])
        is_product = members and any(nest.factors() for nest in nests_of(kernel) or ())
        return [*members, last] if is_product else []

    return relax.transform.FuseTIR()(grouped(module, members_of, "quantised_product"))


def _kernel_of(graph: Graph, value: Expr) -> Any:
    call = graph.values.get(value)
    return kernel_called(call, graph.module) if isinstance(call, relax.Call) else None


def _quantiser_of(graph: Graph, operand: Expr, reader: Expr) -> list[Expr]:
    """The variables of a quantiser that gives this value, if they serve only this reader."""
    item = graph.values.get(operand)
    if not isinstance(item, relax.TupleGetItem):
        return []
    kernel = _kernel_of(graph, whole := item.tuple_value)
    if kernel is None or QUANTISER not in kernel.attrs:
        return []
    items = [
        name
        for name, value in graph.values.items()
        if isinstance(value, relax.TupleGetItem) and value.tuple_value.same_as(whole)
    ]
    read = Counter(graph.values[reader].args[1].fields)
    is_own = graph.is_private(whole, len(items)) and all(
        graph.is_private(each, read[each]) for each in items
    )
    return [whole, *items] if is_own else []
