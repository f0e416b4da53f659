"""An NVIDIA GPU, as a measurer's device: the first of those that CUDA_VISIBLE_DEVICES allows.

A kernel of under 1 ms is timed as a CUDA graph of up to 256 calls, so that the host's cost of a
launch does not hide a difference of a microsecond.
"""

import ctypes
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunery.backends.cuda.graphs import time_as_graph
from tunery.backends.cuda.runtime import load_with_cubin, slice_of
from tunery.backends.gpu.machine import Gpu
from tunery.compiler.runtime.cuda_packages import load_cuda_runtime
from tunery.core.errors import TuneryError
from tunery.measure.bench import COLD_RUNS, Argument, Device
from tunery.measure.messages import DeviceInfo
from tunery.measure.timing import WINDOW_SECONDS
from tunery.workloads.tensors import Array, TensorSpec

# Of `cudaDeviceAttr`. TVM reports only the 48 KiB that a kernel gets without asking.
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
# Making a graph takes some microseconds for each of its kernels.
MOST_GRAPH_CALLS = 256


class CudaDevice(Device):
    """Raises TuneryError if there is no GPU to use."""

    def __init__(self, flush_l2: bool) -> None:
        try:
            self._runtime = load_cuda_runtime()
        except OSError as error:
            missing = "NVIDIA's driver" if "libcuda.so" in str(error) else "the CUDA 13 runtime"
            raise TuneryError(f"no CUDA GPU: {missing} does not load ({error})") from None
        # CUDA does not work in a fork of a process that has used it, and each session is a fork.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            model, gpu = child.submit(_probe).result()
        self._flush_bytes = 2 * gpu.l2_bytes if flush_l2 else 0
        target = json.dumps({"kind": "cuda", "arch": f"sm_{gpu.capability}"})
        # Records are kept by model, and times with a cold cache compare only with each other.
        self._info = DeviceInfo("cuda", model + " (cold L2)" * flush_l2, 1, target, gpu=gpu)

    def describe(self) -> DeviceInfo:
        return self._info

    def start_session(self) -> None:
        tvm.cuda().sync()

    def argument(self, spec: TensorSpec) -> Argument:
        return _GpuArgument(spec)

    def load(self, library: Path, device_code: bytes) -> Any:
        return load_with_cubin(library, device_code)

    def run(self, function: Any, tensors: list[Any]) -> float:
        function(*tensors)
        tvm.cuda().sync()  # a kernel's fault is reported only here
        return 0  # the first run also loads the cubin

    def windows(self, library: Any, tensors: list[Any], count: int) -> list[float]:
        if self._flush_bytes:
            return self._plain_windows(library, tensors, count)
        [once] = library.time_evaluator("main", tvm.cuda(), number=2)(*tensors).results
        if (calls := min(MOST_GRAPH_CALLS, int(WINDOW_SECONDS / max(once, 1e-7)))) < 2:
            return self._plain_windows(library, tensors, count)
        function = library["main"]
        return time_as_graph(self._runtime, lambda: function(*tensors), calls, count)

    def _plain_windows(self, library: Any, tensors: list[Any], count: int) -> list[float]:
        """TVM's timer puts a CUDA event before and after the runs."""
        runs = COLD_RUNS if self._flush_bytes else 1
        timer = library.time_evaluator(
            "main",
            tvm.cuda(),
            number=1,
            repeat=count * runs,
            min_repeat_ms=0 if self._flush_bytes else round(WINDOW_SECONDS * 1000),
            cache_flush_bytes=self._flush_bytes,
        )
        times = timer(*tensors).results
        return [statistics.median(times[at : at + runs]) for at in range(0, len(times), runs)]


class _GpuArgument(Argument):
    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        guarded = np.full(spec.nbytes + 2 * self.GUARD_BYTES, self.GUARD_VALUE, np.uint8)
        self._guarded = tvm.runtime.tensor(guarded, tvm.cuda())
        self._content = slice_of(self._guarded, self.GUARD_BYTES, spec.nbytes)
        self.tensor = self._content._create_view(spec.shape, spec.dtype)

    def write(self, content: Array) -> None:
        self._content.copyfrom(content)

    def read_with_guards(self) -> Array:
        return np.asarray(self._guarded.numpy())


def _probe() -> tuple[str, Gpu]:
    runtime, value = load_cuda_runtime(), ctypes.c_int()
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    if error := runtime.cudaGetDeviceCount(ctypes.byref(value)) or runtime.cudaDeviceGetAttribute(
        ctypes.byref(value), MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 0
    ):
        raise TuneryError(f"no CUDA GPU: {runtime.cudaGetErrorString(error).decode()}")
    device = tvm.cuda()
    return str(device.device_name), Gpu(
        shared_bytes=value.value,
        processors=device.multi_processor_count,
        warp_size=device.warp_size,
        max_threads=device.max_threads_per_block,
        l2_bytes=device.l2_cache_size_bytes,
        capability=int(device.compute_version.replace(".", "")),
    )
