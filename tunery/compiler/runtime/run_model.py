"""Loads a built model, and runs it on NumPy arrays by input name. Loads only TVM's runtime.

model = runpy.run_path("log/run_model.py")["load"]("model.so")
outputs = model(input_ids=ids, attention_mask=mask)

Any number of threads may call one model, and so may the processes that are forked from this one.
A log's copy of this file needs no other script, so it can be shipped alone beside a library.
"""

import contextlib
import ctypes
import json
import math
import os
import queue
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
import numpy as np
import tvm_ffi

from .cuda_packages import enable_cuda, load_tvm_library

DESCRIPTION = "tunery_description"  # a function of the library, which gives JSON
# The extensions that compiled kernels may use, by LLVM's name: Linux's name, and NumPy's.
INSTRUCTIONS = {
    "ssse3": ("ssse3", "SSSE3"),
    "sse4.1": ("sse4_1", "SSE41"),
    "sse4.2": ("sse4_2", "SSE42"),
    "popcnt": ("popcnt", "POPCNT"),
    "lzcnt": ("abm", "LZCNT"),
    "bmi": ("bmi1", "BMI"),
    "fma": ("fma", "FMA3"),
    "avxvnni": ("avx_vnni", None),
    "dotprod": ("asimddp", "ASIMDDP"),
    "fullfp16": ("asimdhp", "ASIMDHP"),
    "fp16fml": ("asimdfhm", "ASIMDFHM"),
} | {
    name.replace("_", ""): (name, name.replace("_", "").upper())
    for name in (
        *("movbe", "bmi2", "f16c", "gfni", "avx", "avx2", "avx512f", "avx512bw", "avx512cd"),
        *("avx512dq", "avx512vl", "avx512ifma", "avx512vbmi", "avx512_vbmi2", "avx512_bitalg"),
        *("avx512_vpopcntdq", "avx512_vnni", "avx512_bf16", "avx512_fp16"),
        *("i8mm", "bf16", "sve", "sve2"),
    )
}
# TVM's idle threads would otherwise spin for a tenth of a second, which a CPU quota counts.
SPIN_COUNT = 10_000
_ONE_CORE_EACH, _SHARED_CORES = -2, -3  # TVM's modes of affinity
_POOLED_MEMORY = 2  # TVM's kind of allocator

Result = TypeVar("Result")


def missing_instructions(wanted: Iterable[str]) -> list[str]:
    """Those that this CPU lacks. NumPy is asked too, since under qemu Linux describes the host."""
    listed = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    probed = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    names = ((name, *INSTRUCTIONS[name]) for name in wanted)
    return [name for name, flag, key in names if flag not in listed or not probed.get(key, True)]


def usable_cpus() -> int:
    """How many CPUs this process can keep busy, by its affinity and its container's quota."""
    return max(1, math.ceil(min([len(os.sched_getaffinity(os.getpid())), *_cpu_quotas()])))


def _cpu_quotas() -> Iterator[float]:
    """Those of this process's control groups and of their parents, in version 2 or 1."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (Path(group), *Path(group).parents):
            folder = Path(f"/sys/fs/cgroup/{controllers}{level}")
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


class _Engine:
    """A virtual machine. If its kernels use TVM's pool of threads, it has a thread to own that."""

    def __init__(self, library: Any, device: str, threads: int | None) -> None:
        self._library, self._device, self._threads = library, device, threads
        self._machine: Any = None
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        if threads:
            threading.Thread(target=_serve, args=[self._inbox], name="tunery", daemon=True).start()
            weakref.finalize(self, self._inbox.put, None).atexit = False

    def run(self, work: Callable[[Any], Result]) -> Result:
        if not self._threads:  # waking a thread can take longer than such a model does
            return work(self._started())
        reply: queue.SimpleQueue[tuple[Result, Exception | None]] = queue.SimpleQueue()
        self._inbox.put([reply, lambda: work(self._started())])
        result, error = reply.get()
        if error:
            raise error
        return result

    def _started(self) -> Any:
        if self._machine is None:
            if self._threads:
                _start_pool(self._threads)
            self._machine = _machine_of(self._library, self._device)
        return self._machine


def _machine_of(library: Any, device: str) -> Any:
    """What tvm.runtime.vm.VirtualMachine wraps. The CPU comes last, for the sizes' arithmetic."""
    machine = library["vm_load_executable"]()
    kinds = (tvm_ffi.device(name).dlpack_device_type() for name in dict.fromkeys([device, "cpu"]))
    machine["vm_initialization"](*(word for kind in kinds for word in (kind, 0, _POOLED_MEMORY)))
    return machine


def _serve(inbox: Any) -> None:
    """It keeps nothing once it has replied: freeing a tensor here, as Python exits, would abort."""
    while request := inbox.get():
        request[0].put(_outcome(request.pop()))
        del request


def _outcome(work: Callable[[], Result]) -> tuple[Result | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


class Engines:
    """What makes a library's calls, as many at once as the CPUs allow.

    TVM's virtual machine serves one call at a time. And each thread that runs a parallel loop gets
    a pool of threads, which a fork does not copy, so callers hand such work over.
    """

    def __init__(self, library: Any, described: Mapping[str, Any], threads: int | None) -> None:
        self._library, self._described, self._threads = library, described, threads
        os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(SPIN_COUNT))
        self._reset()
        _ALL_ENGINES.add(self)

    def _reset(self) -> None:
        self._all: list[_Engine] = []
        self._idle: queue.LifoQueue[_Engine] = queue.LifoQueue()
        self._turn = threading.Lock()

    def threads(self) -> int:
        """How many threads one call uses."""
        given = self._threads or int(os.environ.get("TVM_NUM_THREADS") or 0)
        return given or min(int(self._described["threads"]), usable_cpus())

    def machine(self) -> Any:
        """A new virtual machine, which no engine uses."""
        return _machine_of(self._library, self._described["device"])

    def run(self, work: Callable[[Any], Result]) -> Result:
        """Give `work` a virtual machine, once one is free."""
        with self._turn:
            if not self._all:
                self._start()
            engine = self._idle.get()
        try:
            return engine.run(work)
        finally:
            self._idle.put(engine)

    def _start(self) -> None:
        threads, device = self.threads(), self._described["device"]
        pool = threads if self._described.get("is_parallel", True) else None
        for _ in range(max(1, usable_cpus() // (pool or 1)) if device == "cpu" else 1):
            self._all.append(engine := _Engine(self._library, device, pool))
            self._idle.put(engine)

    def _pause(self) -> None:
        self._turn.acquire()
        for _ in self._all:
            self._idle.get()

    def _resume(self) -> None:
        for engine in self._all:
            self._idle.put(engine)
        self._turn.release()


_ALL_ENGINES: weakref.WeakSet[Engines] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    """Wait for the calls under way, or the child could inherit a lock that one of them holds."""
    _forking.engines = sorted(_ALL_ENGINES, key=id)
    for engines in _forking.engines:
        engines._pause()


def _after_fork(step: Callable[[Engines], None]) -> None:
    while _forking.engines:
        step(_forking.engines.pop())


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(Engines._resume),
    after_in_child=lambda: _after_fork(Engines._reset),
)


def _start_pool(threads: int) -> None:
    """Left alone, TVM takes half the cores, and pins its threads whatever the process may use."""
    cpus = sorted(os.sched_getaffinity(os.getpid()))
    configure = tvm_ffi.get_global_func("runtime.config_threadpool")
    # The first list of CPUs sets the pool's size.
    configure(_SHARED_CORES, threads, [str(cpus[0])] * threads)
    if threads == len(cpus) and os.environ.get("TVM_BIND_THREADS") != "0":
        # Two threads that share a core, and wait for each other by spinning, run at half speed.
        configure(_ONE_CORE_EACH, threads, list(map(str, cpus)))
        os.sched_setaffinity(0, cpus[:1])
    else:
        configure(_SHARED_CORES, threads, list(map(str, cpus * threads)))


class Model:
    """`inputs` has each input's dtype and shape by name, and `outputs` the outputs' names."""

    def __init__(self, library: Any, threads: int | None = None) -> None:
        """`threads` is for one call. By default it is as tuned, if the process may use so many."""
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise ValueError(f"threads must be a whole number above 0, not {threads!r}")
        library = library if isinstance(library, tvm_ffi.Module) else library.jit()
        try:
            described = json.loads(_machine_of(library, "cpu")[DESCRIPTION]())
        except AttributeError:
            raise ValueError("the library is not a model that build_model.py has built") from None
        if missing := missing_instructions(described.get("instructions", ())):
            raise RuntimeError(
                f"the model was built for a CPU with the instructions {', '.join(missing)}, which "
                "this one lacks. Tune it on this machine, or with a --target that both can run"
            )
        self.inputs: dict[str, dict[str, Any]] = described["inputs"]
        self.outputs: list[str] = described["outputs"]
        self.engines = Engines(library, described, threads)
        self.entry, self._ranges = described["entry"], described.get("ranges", {})
        self.device = tvm_ffi.device(described["device"])
        self._is_on_cpu = described["device"] == "cpu"
        self._takes_any_address = described.get("takes_any_address")

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **more: Any) -> dict[str, Any]:
        """An array is copied only if it is not contiguous or has another dtype."""
        given = {**(inputs or {}), **more}
        if given.keys() != self.inputs.keys():
            lacking, extra = self.inputs.keys() - given.keys(), given.keys() - self.inputs.keys()
            cause = f"has no input {min(extra)!r}" if extra else f"needs the input {min(lacking)!r}"
            raise ValueError(f"the model {cause}; it takes {', '.join(self.inputs)}")
        results = self.run([given[name] for name in self.inputs])
        names = self.outputs or [f"output_{place}" for place in range(len(results))]
        return dict(zip(names, results, strict=True))

    def zeros(self) -> dict[str, Any]:
        """Inputs of the least sizes that the model takes, other than 0."""
        least = {name: min(max(low, 1), high) for name, (low, high) in self._ranges.items()}

        def size(extent: int | str) -> int:
            return sum(int(t) if t.isdigit() else least.get(t, 1) for t in _terms_of(extent))

        return {n: np.zeros([*map(size, x["shape"])], x["dtype"]) for n, x in self.inputs.items()}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The same as a call, with the inputs and the outputs in the model's order."""

        def infer(machine: Any) -> list[Any]:
            # A GPU's results are copied here, before the next call can use their memory.
            results = machine[self.entry](*map(self.tensor, self.inputs, inputs))
            return list(map(self._array, flattened(results)))

        try:
            return self.engines.run(infer)
        except Exception:
            if cause := self._misfit(list(map(np.shape, inputs))):
                raise ValueError(cause) from None
            raise

    def tensor(self, name: str, value: Any) -> Any:
        """An input as TVM's tensor, on the model's device."""
        array, dtype = np.asarray(value), self.inputs[name]["dtype"]
        if array.dtype != dtype:
            converted = array.astype(dtype)
            if "float" not in dtype and not np.array_equal(converted, array):
                raise ValueError(f"{name} has values that its dtype, {dtype}, lacks")
            array = converted
        is_usable = array.flags.c_contiguous and array.flags.aligned and array.size
        if self._takes_any_address and is_usable and dtype != "bfloat16":
            return tvm_ffi.from_dlpack(array)
        allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
        tensor = allocate(tvm_ffi.Shape(array.shape), tvm_ffi.dtype(dtype), self.device, None)
        _copy("FromBytes", tensor, np.ascontiguousarray(array))
        return tensor

    def _array(self, result: Any) -> Any:
        if not hasattr(result, "__dlpack__"):
            return np.array(result)
        if self._is_on_cpu and result.dtype != "bfloat16" and 0 not in result.shape:
            return np.from_dlpack(result)
        _copy("ToBytes", result, array := np.empty(result.shape, str(result.dtype)))
        return array

    def _misfit(self, shapes: Sequence[tuple[int, ...]]) -> str | None:
        """What is wrong with the first input whose shape the model does not take."""
        taken = {name: each["shape"] for name, each in self.inputs.items()}
        sizes: dict[str, tuple[int, str]] = {}  # with the input that gave each
        for (name, extents), shape in zip(taken.items(), shapes, strict=True):
            if len(extents) == len(shape):
                sizes = {e: (size, name) for e, size in zip(extents, shape, strict=True)} | sizes
        for (name, extents), shape in zip(taken.items(), shapes, strict=True):
            listed = ", ".join(map(str, extents))
            cause = f"{name} has shape {list(shape)}, and the model takes [{listed}]"
            if len(extents) != len(shape):
                return cause
            for extent, size in zip(extents, shape, strict=True):
                low, high = self._ranges.get(extent, (size, size))
                if not low <= size <= high:
                    return f"{cause}. It was built for {extent} from {low} to {high}"
                terms = _terms_of(extent)
                named = {term: sizes[term] for term in terms if term in sizes}
                values = [int(t) if t.isdigit() else named.get(t, [math.nan])[0] for t in terms]
                if abs(sum(values) - size) > 0:  # never for a formula that is not a sum
                    given = (f", where {t} is {n} as in {at}" for t, (n, at) in named.items())
                    return cause + "".join(given)
        return None


def _terms_of(extent: int | str) -> list[str]:
    """The numbers and the names of dimensions whose sum it is."""
    return re.findall(r"[^\s+()]+", re.sub(r"T\.int\d+", "", str(extent)))


def _copy(direction: str, tensor: Any, array: Any) -> None:
    copy = tvm_ffi.get_global_func(f"runtime.TVMTensorCopy{direction}")
    copy(tensor, array.ctypes.data_as(ctypes.c_void_p), array.nbytes)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    return Model(load_library(path), threads)


def load_library(path: str | os.PathLike[str]) -> Any:
    load_tvm_library("runtime")
    load_tvm_library("runtime_extra")  # it has the sorts
    enable_cuda()
    # The loader knows a library by its path, and would give the old one for a file that has been
    # replaced. So each file gets its own spelling of that path.
    file = Path(path).resolve()
    spelling = "".join("/." if bit == "1" else "//" for bit in f"{file.stat().st_ino:b}")
    return tvm_ffi.get_global_func("ffi.ModuleLoadFromFile")(f"{spelling}{file}")


def flattened(result: Any) -> list[Any]:
    """The tensors, shapes and numbers in a result. A shape is a tuple, and TVM's arrays are not."""
    if isinstance(result, Sequence) and not isinstance(result, tuple | str):
        return [item for part in result for item in flattened(part)]
    return [] if result is None else [result]
