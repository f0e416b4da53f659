"""The CPU measurer: a TVM RPC server whose sessions check kernels and time them.

Each session is a process of its own, so a kernel that crashes or hangs ends only that.
"""

import contextlib
import dataclasses
import itertools
import json
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunery.errors import summary_of
from tunery.jobs import TrialStatus
from tunery.tvm_compat import serve_rpc, settle_threads, tensor_over, use_threads
from tunery.workers.checking import Case, load_cases, mismatch, poison
from tunery.workers.measurers.host import describe_host
from tunery.workers.messages import Verdict
from tunery.workers.timing import WINDOW_SECONDS, typical
from tunery.workloads.tensors import Array, TensorSpec

KEPT_CASE_FILES = 16
WINDOWS = 8
# Roughly what one kernel's timing may cost before it gets fewer windows.
TIMING_SECONDS = 0.2


def start(key: str, threads: int) -> int:
    """Serve on loopback in the background, and return the port."""
    use_threads(threads)
    service = _Service(threads)
    for name in ("describe", "last_exit", "has_cases", "receive_cases", "check", "measure", "race"):
        tvm.register_global_func(f"tunery.{name}", getattr(service, name), override=True)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=serve_rpc, args=(listener, key, service.note_exit), daemon=True).start()
    return int(listener.getsockname()[1])


class _Service:
    """The functions that a client can call. Each session inherits a copy when it is forked."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._folder = Path(tempfile.mkdtemp())
        self._last_exit = 0
        self._loaded: tuple[str, _Bench] | None = None
        self._serial = itertools.count()

    def note_exit(self, code: int) -> None:
        self._last_exit = code

    def last_exit(self) -> int:
        """How the previous session ended: its client saw only that the connection closed."""
        return self._last_exit

    def describe(self) -> str:
        return json.dumps(dataclasses.asdict(describe_host(self._threads)))

    def has_cases(self, name: str) -> bool:
        return self._cases_path(name).exists()

    def receive_cases(self, name: str, offset: int, chunk: bytes, last: bool) -> None:
        partial = self._folder / "upload"
        with partial.open("ab" if offset else "wb") as file:
            file.write(chunk)
        if last:
            partial.rename(self._cases_path(name))
            stored = sorted(self._folder.glob("*.npz"), key=lambda path: path.stat().st_mtime)
            for path in stored[:-KEPT_CASE_FILES]:
                path.unlink()

    def check(self, cases: str, limit: float, binary: bytes) -> str:
        """Run every case, with both poisons."""
        bench = self._bench(cases)
        with _verdict() as result:
            kernel = self._load(binary)
            for case, high in itertools.product(bench.cases, (True, False)):
                bench.check(kernel, case, high, limit)
        return _encoded(result[0])

    def measure(self, cases: str, limit: float, cutoff: float, binary: bytes) -> str:
        """Check on the first case, then time: briefly if the kernel is slower than `cutoff`."""
        bench = self._bench(cases)
        with _verdict() as result:
            kernel = self._load(binary)
            latency = bench.check(kernel, bench.cases[0], True, limit)
            # A first run also pays for page faults and for waking the threads.
            if latency < max(2 * cutoff, 0.02):
                latency = bench.windows(kernel, 1, limit)[0]
            if latency < cutoff:
                count = min(WINDOWS, max(1, int(TIMING_SECONDS / latency)))
                latency = typical([latency, *bench.windows(kernel, count, limit)])
            result[0] = Verdict(TrialStatus.OK, latency_s=latency)
        return _encoded(result[0])

    def race(self, cases: str, limit: float, seconds: float, *binaries: bytes) -> str:
        """Time kernels in turns, so that a slow spell of the machine falls on all of them."""
        bench = self._bench(cases)
        bench.fill(bench.cases[0], high=True)
        kernels = [self._load(binary) for binary in binaries]
        windows: list[list[float]] = [[] for _ in kernels]
        deadline = time.monotonic() + seconds
        while len(windows[0]) < 4 or time.monotonic() < deadline:
            for kernel, times in zip(kernels, windows, strict=True):
                times += bench.windows(kernel, 2, limit)
        return json.dumps([typical(times) for times in windows])

    def _cases_path(self, name: str) -> Path:
        return self._folder / f"{Path(name).stem}.npz"

    def _bench(self, cases: str) -> "_Bench":
        if self._loaded is None:
            settle_threads()
        if self._loaded is None or self._loaded[0] != cases:
            self._loaded = None  # frees the last workload's tensors first
            self._loaded = cases, _Bench(*load_cases(self._cases_path(cases)))
            self._cases_path(cases).touch()
        return self._loaded[1]

    def _load(self, binary: bytes) -> Any:
        # The loader answers a name that it has seen with the library that it loaded then.
        path = self._folder / f"kernel{next(self._serial)}.so"
        path.write_bytes(binary)
        try:
            return tvm.runtime.load_module(str(path))
        finally:
            path.unlink()


class _WrongError(Exception):
    pass


@contextlib.contextmanager
def _verdict() -> Iterator[list[Verdict]]:
    result = [Verdict(TrialStatus.OK)]
    try:
        yield result
    except _WrongError as error:
        result[0] = Verdict(TrialStatus.WRONG, str(error))
    except Exception as error:
        result[0] = Verdict(TrialStatus.CRASHED, f"the kernel failed: {summary_of(error)}")


def _encoded(verdict: Verdict) -> str:
    return json.dumps(dataclasses.asdict(verdict))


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


class _Bench:
    """One workload's cases, and the tensors that its kernels run on."""

    def __init__(self, specs: list[TensorSpec], cases: list[Case]) -> None:
        self.cases = cases
        self._arguments = [_Argument(spec) for spec in specs]
        self._tensors = [argument.tensor for argument in self._arguments]

    def fill(self, case: Case, high: bool) -> None:
        for index, argument in enumerate(self._arguments):
            argument.array[...] = case.initial.get(index, poison(argument.spec.dtype, high))

    def check(self, kernel: Any, case: Case, high: bool, limit: float) -> float:
        """Run once and judge the result; returns how long the run took."""
        self.fill(case, high)
        function = kernel["main"]
        with _time_limit(limit):
            start = time.perf_counter()
            function(*self._tensors)
            elapsed = time.perf_counter() - start
        for index, argument in enumerate(self._arguments):
            spec = argument.spec
            if argument.overrun:
                raise _WrongError(f"the kernel wrote outside {spec.name}")
            if index in case.expected:
                tolerance = case.tolerance.get(index)
                if problem := mismatch(spec, argument.array, case.expected[index], tolerance):
                    raise _WrongError(problem)
            elif not np.array_equal(argument.array, case.initial[index]):
                raise _WrongError(f"the kernel changed its input {spec.name}")
        return elapsed

    def windows(self, kernel: Any, count: int, limit: float) -> list[float]:
        """The time of one run, from each of `count` windows of runs."""
        timer = kernel.time_evaluator(
            "main", tvm.cpu(), number=1, repeat=count, min_repeat_ms=round(WINDOW_SECONDS * 1000)
        )
        with _time_limit(limit * (count + 1)):
            return list(timer(*self._tensors).results)
