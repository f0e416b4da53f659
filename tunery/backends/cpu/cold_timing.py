"""Times a model's kernel as the model will run it: with its weights out of the cache."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tunery.measure.bench import Argument
from tunery.measure.timing import WINDOW_SECONDS
from tunery.tvm_compat.runtime import tensor_over
from tunery.workloads.tensors import Array, TensorSpec

ALIGNMENT = 64
MOST_CALLS_PER_WINDOW = 256


class ColdWeights:
    """Many copies of some weights, of which each call gets the next.

    Flushing the cache would also evict the inputs, which a model has just computed. Packed weights
    are cut from the same memory, since only their size bears on the time. Packed integers may list
    steps for the kernel to take, so those are copied.
    """

    def __init__(self, weights: dict[int, Argument], total_bytes: int) -> None:
        self.weights = weights
        own_bytes = sum(each.spec.nbytes for each in weights.values())
        count = max(2, math.ceil(total_bytes / own_bytes))
        self._copies = {place: _repeated(each.read(), count) for place, each in weights.items()}
        self._next = dict.fromkeys(weights, 0)
        self._copied = {place: each.tensor for place, each in weights.items()}

    def windows(self, function: Callable[..., None], tensors: list[Any], count: int) -> list[float]:
        for place, memory in self._copies.items():
            if str(tensors[place].dtype) == "int32" and tensors[place] is not self._copied[place]:
                content = np.from_dlpack(tensors[place]).reshape(-1).view(np.uint8)
                pitch, self._copied[place] = _aligned(content.size), tensors[place]
                copies = memory[: memory.size // pitch * pitch].reshape(-1, pitch)
                copies[:, : content.size], self._next[place] = content, 0
        times, calls = list[float](), 1
        while len(times) < count:
            first, *batch = (self._arguments(tensors) for _ in range(calls + 1))
            function(*first)  # wakes the threads
            start = time.perf_counter()
            for arguments in batch:
                function(*arguments)
            elapsed = time.perf_counter() - start
            if elapsed >= WINDOW_SECONDS or calls == MOST_CALLS_PER_WINDOW:
                times.append(elapsed / calls)
            else:
                calls = min(
                    math.ceil(1.2 * calls * WINDOW_SECONDS / elapsed), MOST_CALLS_PER_WINDOW
                )
        return times

    def _arguments(self, tensors: list[Any]) -> list[Any]:
        arguments = list(tensors)
        for place, memory in self._copies.items():
            spec = TensorSpec("", tuple(tensors[place].shape), str(tensors[place].dtype))
            if spec.nbytes > memory.size:  # packing has made it larger than all the copies
                continue
            start = self._next[place] if self._next[place] + spec.nbytes <= memory.size else 0
            arguments[place] = tensor_over(memory[start:][: spec.nbytes], spec.shape, spec.dtype)
            self._next[place] = start + _aligned(spec.nbytes)
        return arguments


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _repeated(content: Array, count: int) -> Array:
    pitch = _aligned(content.size)
    memory = np.zeros(count * pitch + ALIGNMENT, np.uint8)
    copies: Array = memory[-memory.ctypes.data % ALIGNMENT :][: count * pitch]
    copies.reshape(count, pitch)[:, : content.size] = content
    return copies
