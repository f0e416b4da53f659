"""All the child processes of one worker, and the calls that each need a fresh one."""

import functools
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

from tunery.backends.base import Backend, ResolvedTarget, TaskSpec
from tunery.backends.registry import HOST
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.records import Record
from tunery.core.results import Verdict
from tunery.core.settings import Settings
from tunery.core.targets import HOST_CPU, TargetSpec, target_text
from tunery.measure import timing
from tunery.measure.cases.inputs import INPUT_STYLES, InputStyle
from tunery.measure.cases.ordinary import surviving_wide_inputs
from tunery.measure.clients import LocalMeasurer
from tunery.measure.clocks import Phase, spent_on
from tunery.measure.device_pool import DevicePool
from tunery.sandbox.processes import (
    Child,
    ChildCrashedError,
    ChildError,
    ChildTimeoutError,
    ForkServer,
    Pool,
    call_once,
)
from tunery.sandbox.remote import remote_module
from tunery.workers.attached import Attached
from tunery.workers.builder import Builder
from tunery.workloads.catalog import Workload
from tunery.workloads.function import Function
from tunery.workloads.operator import Operator

if TYPE_CHECKING:
    from tunery.backends import resolving
    from tunery.measure.cases import reference
    from tunery.workers.calls import compilation
    from tunery.workloads import loading
else:
    resolving = remote_module("tunery.backends.resolving")
    reference = remote_module("tunery.measure.cases.reference")
    compilation = remote_module("tunery.workers.calls.compilation")
    loading = remote_module("tunery.workloads.loading")

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

PRELOADED = ("tunery.workers.calls.preloaded",)
MAX_BUILD_PROCESSES = 16
BUILD_MEMORY_BYTES = 4 << 30
NUMPY_TIMEOUT = 5
EMULATOR_TIMEOUT = 240


class WorkerProcesses:
    """TVM starts loading as soon as this is made. Setting `abort` makes its calls raise."""

    def __init__(self, settings: Settings, abort: threading.Event | None = None) -> None:
        self._settings = settings
        self.abort = abort or threading.Event()
        self._start()
        self.attached = Attached(self._parent, settings)

    def _start(self) -> None:
        threads = self._settings.threads
        self._parent = ForkServer(threads, self.abort, PRELOADED)
        self.pool = Pool(self._parent, min(threads, MAX_BUILD_PROCESSES), BUILD_MEMORY_BYTES)
        self._local: dict[str, LocalMeasurer] = {}
        self.measurer = self._local_measurer(HOST)
        self.reader = self.child(None)  # it keeps the user's model that it has read

    def rest(self) -> None:
        """End the processes of a search, to free their memory. They start again when needed."""
        self.pool.close()
        for measurer in self._local.values():
            measurer.close()

    def restart(self) -> None:
        self.close()
        self._start()
        self.attached.parent = self._parent

    def close(self) -> None:
        self._parent.close()

    @property
    def scratch(self) -> Path:
        """A folder that is deleted with the processes."""
        return self._parent.scratch

    def builder(self, spec: TaskSpec) -> Builder:
        return Builder(self.pool, spec, self._settings.build_timeout)

    def call_once(
        self,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        timeout: float,
        memory: int | None = None,
    ) -> Result:
        """Run a function in a disposable process, under limits."""
        return call_once(self._parent, function, *arguments, timeout=timeout, memory_limit=memory)

    def child(self, memory: int | None) -> Child:
        """A process that keeps its state from call to call. The caller closes it."""
        return Child(self._parent, memory)

    def load(self, workload: Workload, backend: Backend = HOST) -> Function:
        """The workload as a function. A catalog operator's may depend on the back end."""
        settings = self._settings
        try:
            return self.pool.call(
                loading.load,
                workload,
                settings.max_tensor_bytes,
                backend.has_native_math,
                timeout=settings.build_timeout,
            )
        except ChildError as error:
            raise InvalidError(f"TVM cannot load the function: {error}", "workload") from None

    def resolve(self, target: TargetSpec, like: tuple[str, int] | None = None) -> ResolvedTarget:
        """`like` is the model and thread count that an attached device must have."""
        on_own_cpu = target == HOST_CPU and not self._settings.tracker
        devices = [] if on_own_cpu else self.attached.devices()
        attached = [each for each in devices if like in (None, (each.model, each.threads))]
        resolved = self._resolved(resolving.resolve_target, target, self.measurer.device, attached)
        if resolved.device or not resolved.backend.tunes_on_emulator:
            return resolved
        if lacks := resolved.backend.emulator_lacks():
            return replace(resolved, emulator_lacks=lacks)
        return replace(resolved, device=self._local_measurer(resolved.backend).device)

    def resolve_without_devices(self, target: TargetSpec) -> ResolvedTarget:
        return self._resolved(resolving.resolve_without_devices, target)

    def _resolved(
        self, resolve: Callable[..., ResolvedTarget], target: TargetSpec, *devices: object
    ) -> ResolvedTarget:
        try:
            return self.call_once(resolve, target, *devices, timeout=self._settings.build_timeout)
        except ChildError as error:
            raise InvalidError(f"TVM cannot use {target_text(target)}: {error}", "target") from None

    def measurer_for(self, target: ResolvedTarget) -> LocalMeasurer | DevicePool | None:
        if target.device is None:
            return None
        if target.attached:
            return self.attached.pool_of(target.device)
        return self._local_measurer(target.backend)

    def _local_measurer(self, backend: Backend) -> LocalMeasurer:
        if backend.kind not in self._local:
            threads = self._settings.threads
            self._local[backend.kind] = LocalMeasurer(self._parent, backend.local_device, threads)
        return self._local[backend.kind]

    @spent_on(Phase.MEASUREMENT)
    def emulate(self, spec: TaskSpec, record: Record, cases: Path) -> Verdict | str:
        """The host emulator's verdict on a kernel, or why it has none."""
        try:
            return self.call_once(
                compilation.emulate, spec, record, cases, timeout=EMULATOR_TIMEOUT
            )
        except ChildError as error:
            return f"the host emulator failed: {error}"

    def make_cases(self, name: str, function: Function, operator: Operator | None) -> Path:
        """Write the cases that the function's kernels must pass. The caller deletes the file."""
        path = self.scratch / f"{name}.npz"
        problem, timeout = "", self._settings.reference_timeout

        def write(style: InputStyle) -> bool:
            arguments = function, operator, self.measurer.device, style, path, timeout / 2
            return self.call_once(reference.write_cases, *arguments, timeout=timeout)

        for style in INPUT_STYLES:
            try:
                if surviving_wide_inputs(functools.partial(write, style), path, ChildError):
                    return path
                problem = "its results are not finite on any of the random inputs tried"
            except ChildCrashedError as error:
                overrun = re.search(r"an access is out of bounds.*(?=\))", str(error))
                problem = f"running it on random inputs failed: {overrun[0] if overrun else error}"
            except ChildTimeoutError as error:
                problem = f"running it unscheduled {error} (TUNERY_REFERENCE_TIMEOUT)"
                break
            except ChildError as error:
                problem = f"it does not build or run on this CPU: {error}"
                break
        raise TuneryError(f"the function cannot be checked: {problem}", "workload")

    @spent_on(Phase.MEASUREMENT)
    def time_numpy(self, operator: Operator) -> float | None:
        """None where NumPy is too slow to wait for, as it is on large float16 products."""
        try:
            return self.call_once(timing.time_numpy, operator, timeout=NUMPY_TIMEOUT)
        except ChildTimeoutError:
            return None
