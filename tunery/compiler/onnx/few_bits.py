"""Weights of a few bits, with a scale for each block. They stay packed in the built model."""

import math
from typing import Any

import numpy as np
from tvm import tirx

from ..tir.attributes import ROUNDED_BLOCK
from ..tir.decoded_products import decoded_product, may_round
from . import tensors
from .indexing import checked_indices, from_start
from .levels import NIBBLES, Dequantized
from .node import Node, converts
from .tensors import Tensor, axis_of, cast, dtype, is_known, rank, replaced, shape, widened

_INT8_ACCURACY = 4


def _unpacked(data: Any, bits: int) -> Any:
    """Each byte of each row as its codes, the lowest bits first."""
    codes = data[..., None] >> np.arange(0, 8, bits, dtype="uint8") & np.uint8(2**bits - 1)
    return codes.reshape(*data.shape[:-1], -1)


def _packed(codes: Any, bits: int) -> Any:
    """The reverse. Each row is filled up to whole words of 32 bits."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (32 // bits))])
    parts = (codes[..., place :: 8 // bits] << place * bits for place in range(8 // bits))
    return np.ascontiguousarray(sum(parts))


def _unsigned(levels: Any, zero: Any | None) -> tuple[Any, Any, int]:
    """Known levels as codes from 0, their zero point in float32, and their bits."""
    bits = 4 if dtype(levels) in NIBBLES else 8
    offset = 0 if dtype(levels).startswith("u") else 2 ** (bits - 1)
    zero = np.zeros((), "float32") if zero is None else zero.astype("float32")
    return (levels.astype("int16") + offset).astype("uint8"), zero + offset, bits


def _product(
    x: Tensor, data: Any, scale: Any, zero: Any | None, bits: int, block: int, rounds: bool
) -> Tensor:
    """The weights' arrays have a row for each column. `data` has its codes packed in bytes."""
    words = data.view("<u4")[:, : -(-shape(x)[-1] // (32 // bits))]
    weights = [words, scale]
    if zero is not None and (zero != 2 ** (bits - 1)).any():
        weights.append(np.broadcast_to(zero, scale.shape))
    rounds &= dtype(x) == "float32" and may_round(shape(x)[-1], bits, block)
    return tensors.stages(
        "decode_matmul",
        lambda *given: decoded_product(bits, block, *given),
        *(widened(x), *(np.ascontiguousarray(each.T) for each in weights)),
        attributes={ROUNDED_BLOCK: block} if rounds else {},
    )


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(node: Node) -> Tensor:
    x, depth, columns = node.input(0), node.attribute("K"), node.attribute("N")
    bits, block = node.choice("bits", 4, 8, 2), node.attribute("block_size")
    if shape(x)[-1] != depth:
        raise ValueError(f"K is {depth}, but the input has the shape {shape(x)}")
    blocks, data = -(-depth // block), np.ascontiguousarray(node.constant(1)).reshape(columns, -1)
    if (zero := node.constant(3, None)) is not None:
        zero = zero.reshape(columns, -1)
        zero = _unpacked(zero, bits)[:, :blocks] if dtype(zero) == "uint8" else zero
        zero = zero.astype("float32")
    scale, bias = widened(node.constant(2)).reshape(columns, blocks), node.optional(5)
    rounds = node.attribute("accuracy_level", 0) == _INT8_ACCURACY
    result = _product(x, data, scale, zero, bits, block, rounds)
    return cast(tensors.total_of(result, None if bias is None else widened(bias)), dtype(x))


def times_packed(x: Tensor, weights: Dequantized) -> Tensor | None:
    """x @ weights, if those are a known matrix of 4 bits, or of 8 with blocks along the sum."""
    [term, *others], (axis, block) = weights.terms, weights.block or (0, 0)
    is_matrix = all(each is None or is_known(each) for each in term) and rank(term.levels) == 2
    if others or not is_matrix or axis or is_known(x) or shape(x)[-1] != len(term.levels):
        return None
    kinds = (*NIBBLES, "int8", "uint8") if block else NIBBLES
    if dtype(term.levels) not in kinds or (not block and 0 in term.varies_along()):
        return None
    (depth, columns), (codes, zero, bits) = term.levels.shape, _unsigned(term.levels, term.zero)
    size = -(-depth // (block := block or depth)), columns
    scale, zero = (np.broadcast_to(each, size).T for each in (term.scale, zero))
    return cast(_product(x, _packed(codes.T, bits), scale, zero, bits, block, False), dtype(x))


@converts("com.microsoft.GatherBlockQuantized")
def _gather_blocks(node: Node) -> Tensor:
    table, scale, zero = node.constant(0), node.constant(2), node.constant(3, None)
    bits, block = node.choice("bits", 4, 8, 2), node.attribute("block_size", 128)
    axis = axis_of(node.attribute("gather_axis", 0), table.ndim)
    blocked = axis_of(node.attribute("quantize_axis", 1), table.ndim)
    extents = list(table.shape)
    if dtype(table) == "uint8":  # it has its codes packed already, as its zero points do
        extents[-1] *= 8 // bits
        zero = 2 ** (bits - 1) if zero is None else _unpacked(zero, bits)[..., : scale.shape[-1]]
    else:
        codes, zero, bits = _unsigned(table, zero)
        table = _packed(codes, bits)
    if list(scale.shape) != replaced(extents, blocked, math.ceil(extents[blocked] / block)):
        raise ValueError(f"the scales do not fit {extents} in blocks of {block}")
    indices, zero = checked_indices(node.input(1), extents[axis]), np.asarray(zero, "float32")
    count, per_byte = rank(indices), 8 // bits

    def element(at: list[Any], data: Any, places: Any, scales: Any, zeros: Any) -> Any:
        index = from_start(places(*at[axis : axis + count]), extents[axis])
        *row, last = at = [*at[:axis], index, *at[axis + count :]]
        byte = data(*row, last // per_byte).astype("int32")
        code = byte >> (last % per_byte * bits).astype("int32") & tirx.const(2**bits - 1, "int32")
        own = replaced(at, blocked, at[blocked] // block)
        return (code.astype("float32") - zeros(*own[: zero.ndim])) * scales(*own)

    size = replaced(extents, axis, *shape(indices))
    result = tensors.compute("take_blocks", size, element, table, indices, widened(scale), zero)
    return cast(result, dtype(scale))
