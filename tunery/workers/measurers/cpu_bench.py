"""Running kernels on one workload's tensors, inside a measurer's session."""

import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from tunery.tvm_compat import tensor_over
from tunery.workers.checking import Case, mismatch, poison
from tunery.workers.timing import WINDOW_SECONDS
from tunery.workloads.tensors import Array, TensorSpec


class WrongError(Exception):
    pass


@dataclass(eq=False)
class Kernel:
    library: Any
    packed: dict[int, TensorSpec]


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Nothing can interrupt a kernel, so SIGALRM's default action ends the session."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class _Argument:
    """A tensor between two guard bands, which show a write just outside it."""

    GUARD_BYTES = 4096
    GUARD_VALUE = 0xA5
    ALIGNMENT = 64

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        memory = np.full(spec.nbytes + 2 * self.GUARD_BYTES, self.GUARD_VALUE, np.uint8)
        start = self.GUARD_BYTES - memory.ctypes.data % self.ALIGNMENT
        before, self.bytes, after = np.split(memory, [start, start + spec.nbytes])
        self._guards = before, after
        self.array: Array = self.bytes.view(spec.dtype).reshape(spec.shape)
        self.tensor = tensor_over(self.bytes, spec.shape, spec.dtype)

    @property
    def overrun(self) -> bool:
        return any((guard != self.GUARD_VALUE).any() for guard in self._guards)


class Bench:
    """One workload's cases, and the tensors that its kernels run on."""

    def __init__(self, specs: list[TensorSpec], cases: list[Case]) -> None:
        self.cases = cases
        self._arguments = [_Argument(spec) for spec in specs]
        self._packed: dict[Kernel, dict[int, _Argument]] = {}  # from the inputs as they are now

    def fill(self, case: Case, high: bool) -> None:
        self._packed.clear()
        for index, argument in enumerate(self._arguments):
            argument.array[...] = case.initial.get(index, poison(argument.spec.dtype, high))

    def check(self, kernel: Kernel, case: Case, high: bool, limit: float) -> float:
        """Run once and judge the result; returns how long the run took."""
        self.fill(case, high)
        function, tensors = kernel.library["main"], self._tensors(kernel, limit)
        packed = list(self._packed[kernel].values())
        as_packed = [argument.bytes.copy() for argument in packed]
        with _time_limit(limit):
            start = time.perf_counter()
            function(*tensors)
            elapsed = time.perf_counter() - start
        for argument, before in zip(packed, as_packed, strict=True):
            if argument.overrun or not np.array_equal(argument.bytes, before):
                raise WrongError("the kernel wrote to or outside its packed weights")
        for index, argument in enumerate(self._arguments):
            spec = argument.spec
            if argument.overrun:
                raise WrongError(f"the kernel wrote outside {spec.name}")
            if index in case.expected:
                tolerance = case.tolerance.get(index)
                if problem := mismatch(spec, argument.array, case.expected[index], tolerance):
                    raise WrongError(problem)
            elif not np.array_equal(argument.array, case.initial[index]):
                raise WrongError(f"the kernel changed its input {spec.name}")
        return elapsed

    def take_turns(self, kernels: list[Kernel], windows: list[list[float]], limit: float) -> None:
        """Add to each kernel's times, so that a slow spell of the machine falls on all alike."""
        for kernel, times in zip(kernels, windows, strict=True):
            times += self.windows(kernel, 2, limit)

    def windows(self, kernel: Kernel, count: int, limit: float) -> list[float]:
        """The time of one run, from each of `count` windows of runs."""
        tensors = self._tensors(kernel, limit)
        timer = kernel.library.time_evaluator(
            "main", tvm.cpu(), number=1, repeat=count, min_repeat_ms=round(WINDOW_SECONDS * 1000)
        )
        with _time_limit(limit * (count + 1)):
            return list(timer(*tensors).results)

    def _tensors(self, kernel: Kernel, limit: float) -> list[Any]:
        """The arguments of a call, with the kernel's constant weights packed."""
        if kernel not in self._packed:
            packed = {position: _Argument(spec) for position, spec in kernel.packed.items()}
            for argument in packed.values():
                argument.array[...] = poison(argument.spec.dtype, high=True)
            if packed:
                both = [*(self._arguments[position] for position in packed), *packed.values()]
                with _time_limit(limit):
                    kernel.library["pack"](*(argument.tensor for argument in both))
            self._packed[kernel] = packed
        arguments = dict(enumerate(self._arguments)) | self._packed[kernel]
        return [argument.tensor for argument in arguments.values()]
