"""Building a user's model from a log, and timing libraries in turns, all in child processes."""

import contextlib
import functools
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tunery.core.comparison import UnlinkableError
from tunery.core.errors import TuneryError
from tunery.logs import log as logs
from tunery.measure.turns import times_in_turns
from tunery.models.source_files import SourceFile
from tunery.sandbox.processes import (
    Child,
    ChildCrashedError,
    ChildError,
    ChildTimeoutError,
    Hosted,
)
from tunery.sandbox.remote import remote_module
from tunery.workers.processes import BUILD_MEMORY_BYTES, Result, WorkerProcesses
from tunery.workloads.tensors import Array

if TYPE_CHECKING:
    from tunery.workers.calls import model_builds, sides
else:
    model_builds = remote_module("tunery.workers.calls.model_builds")
    sides = remote_module("tunery.workers.calls.sides")

# A race decides by a few percent, so it takes longer than a timing.
RACE_SECONDS = 1.5
# The importer and constant folding each hold copies of the weights, which may also be widened.
COPIES_OF_A_MODEL = 16

Inputs = Sequence[Array]


class BrokenError(Exception):
    """The model does not build, or fails when it runs."""


class BuiltLog(NamedTuple):
    """A log's folder, with the model's library in it."""

    folder: Path
    fingerprint: str
    functions_known: int  # how many of the model's are in the log

    @property
    def library(self) -> Path:
        return self.folder / logs.LIBRARY_FILE


def memory_for(upload: Path) -> int:
    """The most that a process may take to read or to build an uploaded model."""
    return BUILD_MEMORY_BYTES + COPIES_OF_A_MODEL * upload.stat().st_size


def unpack(log: Mapping[str, str | bytes], folder: Path, **changes: Any) -> Path:
    """Write a log with this package's scripts, and with changes to its manifest's `model`."""
    folder.mkdir()
    files = logs.with_own_scripts(log)
    manifest = json.loads(files[logs.MANIFEST_FILE])
    manifest["model"] = (manifest["model"] or {}) | changes
    for name, content in (files | {logs.MANIFEST_FILE: json.dumps(manifest).encode()}).items():
        (folder / name).write_bytes(content)
    return folder


class Libraries:
    """Builds and loads one model's libraries. `timeout` and `memory` hold for each step."""

    def __init__(
        self, processes: WorkerProcesses, source: SourceFile, timeout: float, memory: int | None
    ) -> None:
        self.source, self._processes, self._timeout = source, processes, timeout
        self._memory = memory
        self.builder: Child = processes.child(memory) if memory else processes.reader
        self.built: Mapping[str, Path] = {}  # earlier libraries, by their fingerprints
        self.cpu = processes.measurer.device

    def ask(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call a function of `model_builds`, in the process that has the model."""
        place = self.source, self.cpu.target
        return self.builder.call(function, *place, *arguments, timeout=self._timeout)

    def sample_inputs(self) -> dict[str, list[Array]]:
        return self.ask(model_builds.sample_inputs)

    def build(self, log: Path, operators: int | None = None) -> BuiltLog:
        with blaming_the_model("does not build"):
            identity = self.ask(model_builds.build, log, operators, self.built)
        return BuiltLog(log, *identity)

    @contextlib.contextmanager
    def loaded(self, built: BuiltLog, threads: int) -> Iterator["sides.Candidate"]:
        guard = functools.partial(blaming_the_model, "fails when it runs")
        with contextlib.closing(self._hosted()) as hosted:
            with guard():
                hosted.start(sides.Candidate, built.folder, threads)
            yield cast("sides.Candidate", _Side(hosted, sides.Candidate, guard))

    @contextlib.contextmanager
    def reference(self, threads: int) -> Iterator["sides.Reference"]:
        with contextlib.closing(self._hosted()) as hosted:
            hosted.start(sides.Reference, self.source, self.cpu.target, threads)
            yield cast("sides.Reference", _Side(hosted, sides.Reference, contextlib.nullcontext))

    def speed_of(
        self, built: BuiltLog, rival: BuiltLog, threads: int, inputs: Sequence[Inputs]
    ) -> float:
        """One library's speed over another's, as the geometric mean over the inputs."""
        with self.loaded(built, threads) as own, self.loaded(rival, threads) as other:
            times = times_in_turns([own.time, other.time], inputs, RACE_SECONDS)
        return statistics.geometric_mean(theirs / ours for ours, theirs in times)

    def _hosted(self) -> Hosted[Any]:
        return Hosted(self._processes.child(self._memory), self._timeout)


class _Side:
    """Stands for an object in a child process. Each call of a method runs within `guard`."""

    def __init__(self, hosted: Hosted[Any], kind: Any, guard: Callable[[], Any]) -> None:
        self._hosted, self._kind, self._guard = hosted, kind, guard

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self._guard():
                return self._hosted.call(getattr(self._kind, name), *arguments)

        return call


@contextlib.contextmanager
def blaming_the_model(what: str) -> Iterator[None]:
    """Running out of time or of memory is the machine's fault, and leaves the model unchecked."""
    try:
        yield
    except (ChildTimeoutError, UnlinkableError):
        raise
    except (ChildError, TuneryError) as error:
        killed = isinstance(error, ChildCrashedError) and "SIGKILL" in str(error)
        if killed or any(word in str(error) for word in ("MemoryError", "bad_alloc")):
            raise
        raise BrokenError(f"the model {what}: {error}") from None
