"""Work that needs TVM and is no job's: reading or checking what users send, and kernel files."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.backends.base import TaskSpec
from tunery.core.comparison import Comparison
from tunery.core.errors import BusyError, ConflictError, InvalidError, TuneryError
from tunery.core.problems import validated
from tunery.core.settings import Settings
from tunery.core.targets import HOST_CPU, TargetSpec, target_text
from tunery.job_request import Budget, JobRequest
from tunery.logs.log import Log
from tunery.models.options import ModelOptions
from tunery.models.source_files import SourceFile
from tunery.sandbox.cpu_lock import cpu_lock
from tunery.sandbox.processes import AbortedError, ChildError
from tunery.sandbox.remote import remote_module
from tunery.workers import comparing, profiling
from tunery.workers.libraries import Libraries, memory_for
from tunery.workers.processes import BUILD_MEMORY_BYTES, Arguments, Result, WorkerProcesses
from tunery.workloads.model import Model, Precision
from tunery.workloads.tir import TirFunction

if TYPE_CHECKING:
    from tunery.models import extraction, script
    from tunery.workers.calls import kernel_files, model_builds, precision_search
else:
    extraction = remote_module("tunery.models.extraction")
    script = remote_module("tunery.models.script")
    kernel_files = remote_module("tunery.workers.calls.kernel_files")
    model_builds = remote_module("tunery.workers.calls.model_builds")
    precision_search = remote_module("tunery.workers.calls.precision_search")

MOST_WAITING = 8
TIMEOUT = 600
# The search over precision aims at this share of the budget, or of so many seconds without one.
PRECISION_SHARE, USUAL_PRECISION_BUDGET, MOST_PRECISION_SECONDS = 0.25, 60, 120


class TvmTasks:
    """Runs them one at a time, each in processes of its own, and never while a kernel is timed."""

    def __init__(
        self, settings: Settings, shared: WorkerProcesses | None = None, waits: bool = True
    ) -> None:
        """With `shared`, all run in those processes. Unless it `waits`, they start at once."""
        self.settings, self._shared, self._waits = settings, shared, waits
        self._places = threading.BoundedSemaphore(MOST_WAITING)
        self._abort = threading.Event()

    def close(self) -> None:
        self._abort.set()

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """A place in the line, for a server to take before it accepts an upload."""
        if not self._places.acquire(blocking=False):
            raise BusyError(f"{MOST_WAITING} uploads and builds are under way; try again later")
        try:
            yield
        finally:
            self._places.release()

    def read_onnx(
        self,
        path: Path,
        name: str,
        target: TargetSpec,
        options: ModelOptions,
        is_local: bool,
        budget: Budget | None = None,
        say: Callable[[str], None] = lambda stage: None,
    ) -> Model:
        """With a `max_error`, the layers' precisions are chosen first, with part of the budget."""
        # A user's own model may have weights of any size in other files.
        memory = None if is_local else memory_for(path)
        options = self.with_example_sizes(path, name, options, is_local)
        file = SourceFile(path, "onnx", options.dims, is_local=is_local)
        if options.max_error is None:
            return self._read(name, memory, model_builds.read_onnx, file, name, target, options)
        say("Choosing each layer's precision")
        limit = (budget or Budget()).time_limit(for_a_model=True) or USUAL_PRECISION_BUDGET
        seconds = min(PRECISION_SHARE * limit, MOST_PRECISION_SECONDS)
        precision = self._precision_of(file, name, target, options, seconds, memory)
        say("Reading the model in those precisions")
        file = replace(file, precision=precision.model_dump(mode="json"))
        model = self._read(name, memory, model_builds.read_onnx, file, name, target, options)
        reserved = model.reserved_seconds + precision.seconds
        return model.model_copy(update={"precision": precision, "reserved_seconds": reserved})

    def with_example_sizes(
        self, path: Path, name: str, options: ModelOptions, is_local: bool
    ) -> ModelOptions:
        if not options.inputs:
            return options
        memory, sized = None if is_local else memory_for(path), extraction.with_example_sizes
        return self._read(name, memory, sized, path, name, options, is_local)

    def _precision_of(
        self,
        file: SourceFile,
        name: str,
        target: TargetSpec,
        options: ModelOptions,
        seconds: float,
        memory: int | None,
    ) -> Precision:
        with self.processes() as processes:
            cpu = processes.measurer.device
            spelled = cpu.target
            if target != HOST_CPU:
                resolved = processes.resolve(target)
                if not (resolved.backend.is_host and resolved.device) or resolved.attached:
                    cause = "precision is searched only for a CPU whose code this machine can run"
                    raise InvalidError(cause, "target")
                spelled = resolved.target
            arguments = file, name, options, spelled, cpu.threads, seconds
            try:
                choose = precision_search.choose
                return processes.call_once(choose, *arguments, timeout=TIMEOUT, memory=memory)
            except ChildError as error:
                raise InvalidError(f"its precisions cannot be chosen: {error}", name) from None

    def read_script(self, path: Path, target: TargetSpec, options: ModelOptions) -> list[Any]:
        return self._read(path.name, None, script.read, path, target, options)

    def read_varying(
        self, workload: Mapping[str, Any], name: str, target: TargetSpec, options: ModelOptions
    ) -> Model:
        """A catalog operator that has a range, or a TIR function whose extents are variables."""
        if "module" not in workload:
            return self._read(name, None, extraction.from_varying_operator, workload, target)
        text = validated(TirFunction, workload).module
        return self._read(name, None, extraction.from_saved_function, text, name, target, options)

    def profiled(
        self,
        source: SourceFile,
        request: JobRequest,
        folder: Path,
        started_at: float,
        say: Callable[[str], None],
    ) -> profiling.Start:
        """See `profiling`. Only a model that is tuned for this machine's own CPU is profiled."""
        with self.processes() as processes, contextlib.suppress(TuneryError):
            target = processes.resolve(request.target)
            is_here = target.backend.is_host and target.device and not target.attached
            if is_here and isinstance(model := request.workload, Model) and model.may_guess:
                if model.precision:
                    source = replace(source, precision=model.precision.model_dump(mode="json"))
                libraries = Libraries(processes, source, self.settings.reference_timeout, None)
                return profiling.profiled(libraries, request, target, folder, started_at, say)
        return profiling.Start(request)

    def compare(
        self, source: SourceFile, log: Mapping[str, str | bytes], options: comparing.Options
    ) -> Comparison:
        """Build a user's own model with its log, and compare the two. See `comparing.compare`."""
        timeout = self.settings.reference_timeout
        with self.processes() as processes:
            return comparing.compare(processes, source, log, timeout, options)

    def kernel_files(self, log: Log) -> dict[str, bytes]:
        """The files of the one record in a log."""
        [entry] = log.entries
        with self.processes() as processes:
            machine = processes.resolve(log.target).machine
            assert machine is not None
            spec = TaskSpec(entry.function, target_text(log.target), machine)
            try:
                return processes.call_once(
                    kernel_files.kernel_files,
                    spec,
                    entry.best.record,
                    log.threads,
                    timeout=TIMEOUT,
                    memory=BUILD_MEMORY_BYTES,
                )
            except ChildError as error:
                raise ConflictError(f"the kernel does not build: {error}") from None

    def _read(
        self,
        name: str,
        memory: int | None,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        with self.processes() as processes:
            try:
                child = processes.child(memory) if memory else processes.reader
                return child.call(function, *arguments, timeout=TIMEOUT)
            except ChildError as error:
                raise InvalidError(f"TVM cannot read it: {error}", name) from None

    @contextlib.contextmanager
    def processes(self) -> Iterator[WorkerProcesses]:
        """Fresh processes or the shared ones, once no kernel is being timed on this machine."""
        try:
            with contextlib.ExitStack() as stack:
                if self._waits:
                    stack.enter_context(cpu_lock(self.settings.cpu_lock, self._abort))
                if (processes := self._shared) is None:
                    processes = WorkerProcesses(self.settings, self._abort)
                    stack.callback(processes.close)
                yield processes
        except AbortedError:
            raise TuneryError("the server is stopping") from None
