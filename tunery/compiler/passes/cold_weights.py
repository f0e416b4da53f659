"""Marks the functions whose weights will have left the cache by the time they run again.

A kernel timed alone would find its weights in the cache, which it does not in a large model. So the
measurer gives each call the next of many copies, which add up to the size that is marked here. That
size is part of the function, so only models of similar size share a record.
"""

import math
from typing import Any

import tvm
from tvm import IRModule

from ..tir.attributes import COLD_BYTES, CONSTANTS
from ..tir.nodes import nodes_of
from .relax_calls import relax_functions

# It is one of a few sizes, so that models of like size share their records.
SIZES = 4 << 20, 16 << 20, 64 << 20
# Weights that are smaller stay in a core's own cache, or take no time to load.
SMALLEST_MODEL, SMALLEST_WEIGHTS = 2 << 20, 1 << 10


def mark_cold_weights(module: IRModule) -> IRModule:
    """Run this after `AttachAttrLayoutFreeBuffers`, which marks the constant arguments."""
    if (total := weight_bytes(module)) < SMALLEST_MODEL:
        return module
    size, module = min(SIZES, key=lambda each: abs(math.log(each / total))), module.clone()
    for variable, function in module.functions_items():
        if cold_arguments(function):
            module[variable] = function.with_attr(COLD_BYTES, size)
    return module


def weight_bytes(module: IRModule) -> int:
    constants = nodes_of(list(relax_functions(module).values()), tvm.ir.GenericConst)
    return sum(_bytes(tensor) for tensor in {each.value for each in constants})


def cold_arguments(function: Any) -> list[int]:
    """The places of a function's weights, but for the small ones."""
    places = map(int, function.attrs.get(CONSTANTS, []))
    return [place for place in places if _bytes(function.params[place]) >= SMALLEST_WEIGHTS]


def _bytes(tensor: Any) -> int:
    return math.prod(map(int, tensor.shape)) * int(tvm.DataType(str(tensor.dtype)).bits) // 8
