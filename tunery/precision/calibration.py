"""What the examples show of the tensor that each group of layers reads."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tunery.compiler.check.onnx_source import open_session
from tunery.compiler.precision.forms import BFLOAT16, BLOCKS, INT8, Choice, packed
from tunery.compiler.precision.layers import Array, Group, groups_in

Example = Mapping[str, Array]

# How much of the spread between a product's input channels moves into its weights (SmoothQuant).
MIGRATION = 0.7
# A few rows say little about which channels are loud. After this many, half of that much moves.
HALF_TRUSTED_ROWS = 16
# Weights of 4 bits save only memory traffic, which bounds no product with more rows than this.
FEW_ROWS = 32


class Site(NamedTuple):
    """A group of layers that is ready for any precision."""

    group: Group
    shape: tuple[int, ...]  # of its input, in the example where that is of the median size
    calibration: dict[str, Any]

    def choice(self, precision: str) -> Choice:
        calibration = self.calibration if precision == INT8 or precision in BLOCKS else {}
        return {"layers": self.group.names, "precision": precision, **calibration}

    def precisions(self) -> list[str]:
        """The lower ones that it can take, the most exact first."""
        if self.group.is_convolution:
            return [BFLOAT16, INT8]
        fitting = {name: bits for name, (bits, size) in BLOCKS.items() if not self.shape[-1] % size}
        wide, narrow = ([name for name in fitting if fitting[name] == bits] for bits in (8, 4))
        narrow *= math.prod(self.shape[:-1]) <= FEW_ROWS
        return list(dict.fromkeys([BFLOAT16, *wide[:1], *wide[-1:], INT8, *narrow]))


def calibrated(model: onnx.ModelProto, examples: Sequence[Example], threads: int) -> list[Site]:
    """A group is left out if its input is always empty, or it ever meets NaN or an infinity."""
    groups, outputs = groups_in(model.graph), model.graph.output
    count, names = len(outputs), list(dict.fromkeys(group.input for group in groups))
    known = {value.name for value in outputs}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    session = open_session(model.SerializeToString(), threads, exact=True, spins=False)
    del outputs[count:]
    seen: list[list[tuple[tuple[int, ...], Array]]] = [[] for _ in groups]
    for example in examples if groups else ():
        tensors = dict(zip(names, session.run(names, example), strict=True))
        for group, own in zip(groups, seen, strict=True):
            if (x := tensors[group.input]).size and x.ndim > 1:
                channel = 1 if group.is_convolution else x.ndim - 1
                axes = tuple(axis for axis in range(x.ndim) if axis != channel)
                own.append((x.shape, np.stack([x.min(axes), x.max(axes), x.mean(axes)])))
    sites = []
    for group, own in zip(groups, seen, strict=True):
        arrays = [*(summary for _, summary in own), *(layer.weights for layer in group.layers)]
        if own and all(np.isfinite(each).all() for each in arrays):
            shape = sorted((shape for shape, _ in own), key=math.prod)[len(own) // 2]
            rows = sum(math.prod(shape[:-1]) for shape, _ in own)
            calibration = _calibration(group, rows, *np.stack(arrays[: len(own)], 1))
            sites.append(Site(group, shape, calibration))
    return sites


def _calibration(
    group: Group, rows: int, lows: Array, highs: Array, means: Array
) -> dict[str, Any]:
    """Each array is by example and then by channel."""
    if group.is_convolution:
        ends = [float(lows.min(initial=0)), float(highs.max(initial=0))]
        return {"range": ends, "means": packed(means.mean(0))}
    peaks = _floored(np.maximum(-lows, highs).max(0))
    weights = _floored(np.max([np.abs(layer.weights).max(1) for layer in group.layers], 0))
    factors = peaks**MIGRATION / weights ** (1 - MIGRATION)
    return {"smoothing": packed(factors ** (rows / (rows + HALF_TRUSTED_ROWS)))}


def _floored(sizes: Array) -> Array:
    """Over their median, and at least 1: a channel that was quiet here may be loud elsewhere."""
    return np.asarray(np.maximum(sizes / (np.median(sizes) or sizes.max() or 1), 1))
