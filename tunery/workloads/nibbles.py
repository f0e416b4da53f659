"""Signed 4-bit values, two to a byte along the last axis, the first in the low bits."""

from typing import Any

import numpy as np

from tunery.workloads.tensors import Array, TensorSpec


def as_bytes(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.name, (*spec.shape[:-1], -(-spec.shape[-1] // 2)), "uint8")


def pack(values: Array) -> Array:
    bits = values.astype(np.int8).view(np.uint8) & 15
    bits = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, bits.shape[-1] % 2)])
    return np.asarray(bits[..., ::2] | bits[..., 1::2] << 4)


def unpack(packed: Array, shape: tuple[int, ...]) -> Array:
    pairs = np.stack([packed << 4, packed], axis=-1).view(np.int8) >> 4
    return np.asarray(pairs.reshape(*shape[:-1], -1)[..., : shape[-1]])


def compute_unpacked(packed: Any, shape: tuple[int, ...]) -> Any:
    from tvm import te

    def value(*index: Any) -> Any:
        *line, place = index
        bits = (packed[(*line, place // 2)].astype("int32") >> (place % 2 * 4)) & 15
        return ((bits ^ 8) - 8).astype("int8")

    return te.compute(shape, value, name=f"{packed.name}_unpacked")
