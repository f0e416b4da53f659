"""From an ONNX file to a folder that ONNX Runtime runs alone.

The model is cut into parts. Each is tuned as a model of its own, compiled, and raced against its
own nodes. The parts that win are linked into one library, and the result is checked and timed.
"""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tunery.compiler.dimensions import identifier
from tunery.core.comparison import Comparison, Outcome
from tunery.core.compiled import (
    REPORT_FILE,
    CompiledPart,
    CompileReport,
    Race,
    Stayed,
)
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.jobs import Job
from tunery.core.problems import validated
from tunery.core.targets import HOST_CPU, TargetSpec
from tunery.custom_ops.parts import Part
from tunery.job_request import Budget, JobRequest
from tunery.models.options import ModelOptions
from tunery.models.source_files import SourceFile
from tunery.sandbox.processes import ChildError
from tunery.sandbox.remote import remote_module
from tunery.workers.libraries import memory_for, unpack
from tunery.workers.processes import Result
from tunery.workers.tvm_tasks import TIMEOUT, TvmTasks

if TYPE_CHECKING:
    from tunery.custom_ops.library import Compiled
    from tunery.workers.calls import custom_ops
else:
    custom_ops = remote_module("tunery.workers.calls.custom_ops")

# Of a budget, what is left for racing the parts and for timing the result.
RACES_SHARE = 0.15
LEAST_SECONDS = 1.0
# Below this speed over the source's, a loss is more than timing's noise.
LEAST_SPEED = 0.98

Log = Mapping[str, str | bytes]
# From a part's request and its file to the job that has ended, and its log.
Tuner = Callable[[JobRequest, Path], tuple[Job, Log]]


@dataclass(frozen=True)
class Order:
    path: Path
    name: str
    options: ModelOptions
    request: Mapping[str, Any]  # the other fields of each part's request
    is_local: bool = True
    checks: bool = True
    races: bool = True  # if not, every part is kept
    tuned: tuple[Job, Log] | None = None  # with these, no part gets a job of its own


class _Entry(NamedTuple):
    part: Part
    compiled: "Compiled"
    job: Job
    races: list[Race]
    table: list[list[int]]


def compile_model(
    tasks: TvmTasks,
    order: Order,
    tune: Tuner,
    folder: Path,
    say: Callable[[str], None] = lambda stage: None,
) -> tuple[CompileReport, dict[str, Path]]:
    """The report, and the result's files by name. They lie in `folder`, which must be empty."""
    compilation = _Compilation(tasks, order, tune, folder, say)
    report = compilation.finished()
    (compilation.out / REPORT_FILE).write_text(report.model_dump_json(indent=2), "utf-8")
    return report, {each.name: each for each in compilation.out.iterdir() if each.is_file()}


class _Compilation:
    def __init__(
        self, tasks: TvmTasks, order: Order, tune: Tuner, folder: Path, say: Callable[[str], None]
    ) -> None:
        self._tasks, self._order, self._tune, self._say = tasks, order, tune, say
        self._start, self.out, self._notes = time.monotonic(), folder / "result", list[str]()
        self._budget, self._job_ids = Budget.from_request(order.request), list[str]()
        self._threads = self._threads_for(order.request.get("target", HOST_CPU))
        self._options = tasks.with_example_sizes(
            order.path, order.name, order.options, order.is_local
        )
        self._file = SourceFile(order.path, "onnx", self._options.dims, is_local=order.is_local)
        self.out.mkdir()
        say("Finding the parts that can be compiled")
        given = order.name, self._options.inputs, folder, self._threads
        try:
            self._partition = self._call(custom_ops.cut, self._file, *given)
        except ChildError as error:
            raise InvalidError(f"it cannot be read: {error}", order.name) from None
        self._staying = dict(self._partition.staying)
        if self._options.max_error and self._staying:
            if order.tuned:
                raise InvalidError("its precisions are for a model that is compiled whole", "job")
            self._options = replace(self._options, max_error=None)
            self._notes.append("Precision is lowered only in a model that is compiled whole.")

    def _threads_for(self, target: TargetSpec) -> int:
        with self._tasks.processes() as processes:
            resolved = processes.resolve(target) if target != HOST_CPU else None
            if resolved and not (resolved.backend.is_host and resolved.device):
                cause = "a model is compiled only for a CPU whose code this machine can run"
                raise InvalidError(cause, "target")
            return processes.measurer.device.threads

    def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        memory = None if self._order.is_local else memory_for(self._order.path)
        with self._tasks.processes() as processes:
            return processes.call_once(function, *arguments, timeout=TIMEOUT, memory=memory)

    def finished(self) -> CompileReport:
        parts, entries = self._partition.parts, list[_Entry]()
        for place, part in enumerate(parts):
            try:
                entries.append(
                    self._entry_of(part, part.share / sum(x.share for x in parts[place:]))
                )
            except (ChildError, _LeftError) as error:
                self._leave(part, str(error))
        comparison = self._written(entries)
        while entries and comparison and (cause := _fault_in(comparison, self._order.races)):
            # The lightest goes first, since the others have the most to gain.
            self._leave(entries.pop().part, cause)
            comparison = self._written(entries)
        reasons = defaultdict[str, list[int]](list)
        for place, reason in sorted(self._staying.items()):
            reasons[reason].append(place)
        return CompileReport(
            name=self._order.name,
            dims=dict(self._options.dims),
            inputs=self._partition.inputs,
            jobs=list(dict.fromkeys(self._job_ids)),
            parts=list(map(self._described, entries)),
            stayed=[Stayed(reason=why, operators=self._kinds(x)) for why, x in reasons.items()],
            comparison=comparison,
            notes=self._notes,
        )

    def _kinds(self, nodes: Iterable[int]) -> dict[str, int]:
        operators = self._partition.operators
        return dict(Counter(operators[each] for each in nodes if each in operators).most_common())

    def _described(self, entry: _Entry) -> CompiledPart:
        part, own = entry.part, {"job": entry.job.id, "races": entry.races}
        kinds = self._kinds(part.nodes)
        return CompiledPart(
            name=part.name, operators=kinds, share=part.share, dims=part.dims, **own
        )

    def _leave(self, part: Part, reason: str) -> None:
        self._staying |= dict.fromkeys(self._partition.operators.keys() & part.nodes, reason)

    def _tuned(self, part: Part, title: str, share: float) -> tuple[Job, Log]:
        """`share` is the part's, of what is left of the budget."""
        order, budget = self._order, self._budget
        seconds, trials = budget.time_limit(for_a_model=True), budget.trials
        if seconds:
            left = seconds * (1 - RACES_SHARE) - (time.monotonic() - self._start)
            seconds = max(left * share, LEAST_SECONDS)
        own = Budget(seconds=seconds, trials=trials and max(1, round(trials * part.share)))
        examples = self._options.inputs if self._options.max_error else ()
        options = replace(self._options, dims=part.dims, inputs=examples)
        self._say(f"Reading {title}")
        try:
            target = order.request.get("target", HOST_CPU)
            model = self._tasks.read_onnx(part.file, title, target, options, True, own, self._say)
            request = validated(
                JobRequest, {**order.request, **own.model_dump(), "workload": model}
            )
            return self._tune(request, part.file)
        except TuneryError as error:
            if options.max_error and isinstance(error, InvalidError):
                raise
            raise _LeftError(f"their tuning failed: {error}") from None

    def _entry_of(self, part: Part, share: float) -> _Entry:
        order = self._order
        title = f"{order.name} {part.name}" if self._partition.staying else order.name
        job, log = order.tuned or self._tuned(part, title, share)
        self._job_ids.append(job.id)
        self._say(f"Compiling {title}")
        compiled = self._call(
            custom_ops.compile_part, part, unpack(log, part.file.with_name("log"))
        )
        if isinstance(compiled, str):
            raise _LeftError(f"their part cannot be a custom operator, since {compiled}")
        if not order.races:
            return _Entry(part, compiled, job, [], [])
        self._say(f"Racing {title} against ONNX Runtime")
        races, table = self._call(custom_ops.race, part, compiled, self._threads)
        if not any(each.is_won for each in races):
            best = max(each.speed for each in races)
            raise _LeftError(f"compiled, they ran at no more than {best:.2f} times its speed")
        return _Entry(part, compiled, job, races, table)

    def _written(self, entries: list[_Entry]) -> Comparison | None:
        """Write the model with these parts, and compare it with its source."""
        pairs = [(each.part, each.compiled) for each in entries]
        tables = {each.part.name: each.table for each in entries}
        try:
            self._call(custom_ops.write, self._file, pairs, tables, self.out)
        except ChildError as error:
            raise TuneryError(f"the result cannot be written: {error}") from None
        if not entries:
            return None
        options, is_whole = self._options, not self._partition.staying
        found = Comparison(outcome=Outcome.UNCHECKED, reason="the check was turned off")
        found.source = "ONNX Runtime"
        try:
            if self._order.checks:
                self._say("Checking the result against its source")
                names = {identifier(each) for each in options.dims}
                switches = [x for e in entries for x in e.compiled.switches if x.keys() <= names]
                given = options.inputs, options.max_error, switches * is_whole, self._threads
                found = self._call(custom_ops.check, self._file, self.out, *given)
            if found.outcome != Outcome.FAILED and self._order.races:
                self._say("Timing both")
                timing = self._partition.examples, self._threads
                found.sizes = self._call(custom_ops.timed, self._file, self.out, *timing)
                times = ((each.latency_s, each.source_latency_s) for each in found.sizes)
                means = map(statistics.geometric_mean, zip(*times, strict=True))
                found.latency_s, found.source_latency_s = means
                found.sizes = [each for each in found.sizes if each.sizes]
        except ChildError as error:
            return Comparison(outcome=Outcome.FAILED, reason=f"it could not be run: {error}"[:2000])
        return found


class _LeftError(Exception):
    """A part stays with ONNX Runtime. The message says why."""


def _fault_in(comparison: Comparison, is_raced: bool) -> str | None:
    if comparison.outcome == Outcome.FAILED:
        return f"with them compiled, the model failed its check: {comparison.reason}"
    if is_raced and (speed := comparison.speed_vs_source or 1) < LEAST_SPEED:
        return f"with them compiled, the whole model ran at {speed:.2f} times its speed"
    return None
