"""Comparing a built model with its source: first the outputs, and then the time.

The source and the built model each run in a child process. If they disagree, both are cut short
again and again, until the first operator at which they differ is found. Before all that, a tuned
model is raced against its first guess, and the faster is the one that is compared.
"""

import contextlib
import functools
import json
import math
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from tunery.backends.registry import backend_for
from tunery.compiler.check.comparison import Check
from tunery.compiler.check.inputs import InputsError
from tunery.compiler.check.source import UncheckableError
from tunery.compiler.dimensions import label_of
from tunery.core.comparison import (
    EXACT,
    Comparison,
    Outcome,
    OutputReport,
    PrecisionReport,
    SizeReport,
    unchecked,
)
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.words import counted
from tunery.logs import log as logs
from tunery.measure.turns import times_in_turns
from tunery.models.source_files import SourceFile
from tunery.sandbox.processes import ChildError
from tunery.sandbox.remote import remote_module
from tunery.workers.libraries import (
    BrokenError,
    BuiltLog,
    Inputs,
    Libraries,
    unpack,
)
from tunery.workers.processes import WorkerProcesses
from tunery.workloads.model import with_reverted

if TYPE_CHECKING:
    from tunery.models import script
    from tunery.workers.calls import sides
else:
    script = remote_module("tunery.models.script")

# The machine is too busy for timing if others take this much of a core that the model needs.
BUSY_CORES = 0.25
# Up to this size, a source is loaded while its model is built. Above it, memory counts for more.
SMALL_SOURCE_BYTES = 128 << 20
# Above this share of the first guess's speed, a loss is within timing's noise.
LEAST_SPEED = 0.98
# While a model is past its bound on the error, these shares of its rounded layers go back in turn.
REVERTED_SHARES = 0.2, 0.5, 1


@dataclass(frozen=True)
class Options:
    inputs: Sequence[Path] = ()  # the user's own, in .npz files
    library: Path | None = None  # where a library that agrees is moved
    first_guess: BuiltLog | None = None  # if it has been built already
    built: Mapping[str, Path] = field(default_factory=dict)  # as in `Libraries`
    memory: int | None = None  # the most that each step may take
    say: Callable[[str], None] = lambda stage: None


def compare(
    processes: WorkerProcesses,
    source: SourceFile,
    log: Mapping[str, str | bytes],
    timeout: float,
    options: Options,
) -> Comparison:
    """`log` has the files of one model's log, and `timeout` holds for each step.

    It raises only for a source or inputs that are not the job's.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        libraries = Libraries(processes, source, timeout, options.memory)
        libraries.built = options.built
        stack.callback(libraries.builder.close)
        run = _Run(processes, libraries, log, Path(folder), timeout, options)
        try:
            result, built = run.fastest_that_agrees()
            for share in REVERTED_SHARES:
                if result.precision and not result.precision.is_kept and run.revert(share):
                    result, built = run.fastest_that_agrees()
        except InputsError as error:
            raise InvalidError(str(error), "inputs") from None
        except InvalidError:
            raise
        except (ChildError, TuneryError, UncheckableError) as error:
            return unchecked(f"{run.step} failed: {error}"[:2000])
        if built and options.library and result.outcome == Outcome.AGREES:
            shutil.move(built.library, options.library)
        return result


class _Run:
    def __init__(
        self,
        processes: WorkerProcesses,
        libraries: Libraries,
        log: Mapping[str, str | bytes],
        folder: Path,
        timeout: float,
        options: Options,
    ) -> None:
        self.step = "reading the source"
        self._processes, self._libraries, self._options = processes, libraries, options
        self._files, self._folder, self._timeout = log, folder, timeout
        self._log = unpack(log, folder / "log")
        self._manifest = json.loads((self._log / logs.MANIFEST_FILE).read_bytes())
        self._threads = min(libraries.cpu.threads, self._manifest["threads"])
        self._first_guess, self._model = options.first_guess, self._manifest["model"]

    def revert(self, share: float) -> bool:
        """Put a share of the rounded layers back in float32. False if there are none."""
        precision = self._model["precision"]
        rounded = [each["layers"] for each in precision["choices"] if each["precision"] != EXACT]
        layers = [name for names in rounded[: math.ceil(share * len(rounded))] for name in names]
        self._model["precision"] = with_reverted(precision, layers)
        self._model["reverted"] += layers
        self._first_guess = None
        if layers:
            self._options.say(f"Past the bound: {counted(len(layers), 'layer')} back to float32")
        return bool(layers)

    def fastest_that_agrees(self) -> tuple[Comparison, BuiltLog | None]:
        cpu, target = self._libraries.cpu, self._manifest["target"]
        find_device = backend_for(target).device_in_process
        self._device = self._processes.call_once(find_device, target, cpu, timeout=self._timeout)
        if self._device is None:
            self._threads = cpu.threads
            self._retarget_log(json.loads(cpu.target))
        source = self._loadable(self._libraries.source)
        self._libraries.source = replace(source, precision=self._model.get("precision"))
        if self._model.get("precision") and source.format != "onnx":
            raise InvalidError("the job lowered an ONNX file's precision, so give that", "model")

        earlier = self._model.get("comparison") or {}
        speed, keeps = earlier.get("speed_vs_first_guess"), earlier.get("keeps_first_guess", False)
        tuned = functools.cache(self._build)
        self._options.say("Building the model")
        may_race = self._model.get("may_guess") and not self._model.get("reverted")
        if not speed and may_race and self._manifest["workloads"]:
            speed = self._speed_vs_first_guess(tuned)
            if speed and speed < LEAST_SPEED and (guess := self._first_guess):
                result, built = self._compare(lambda: guess)
                if result.outcome == Outcome.AGREES:
                    result.speed_vs_first_guess, result.keeps_first_guess = speed, True
                    return result, built
        result, built = self._compare(tuned)
        result.speed_vs_first_guess, result.keeps_first_guess = speed, keeps
        return result, built

    def _speed_vs_first_guess(self, tuned: Callable[[], BuiltLog]) -> float | None:
        """None if either cannot be built, or does not run on random inputs."""
        libraries, self.step = self._libraries, "building the model"
        with contextlib.suppress(BrokenError):
            built = tuned()
            with contextlib.suppress(ChildError):
                if self._first_guess is None:
                    log = unpack(self._files, self._folder / "guess", keeps_first_guess=True)
                    self._first_guess = libraries.build(log)
                inputs = list(libraries.sample_inputs().values())
                libraries.builder.close()
                self._options.say("Racing it against the first guess")
                race = built, self._first_guess, self._threads, inputs
                if (speed := libraries.speed_of(*race)) >= LEAST_SPEED:
                    return speed
                return statistics.geometric_mean([speed, libraries.speed_of(*race)])  # to be sure
        return None

    def _build(self) -> BuiltLog:
        if self._first_guess and not self._manifest["workloads"]:
            return self._first_guess
        built = self._libraries.build(self._log)
        known = len(self._manifest["workloads"]) + len(self._manifest.get("guessed", ()))
        if built.functions_known < known and not self._model.get("reverted"):
            raise InvalidError(
                f"it has {built.functions_known} of the job's {known} functions, so another model "
                "was tuned, or a release with other passes tuned it",
                "model",
            )
        return built

    def _compare(self, build: Callable[[], BuiltLog]) -> tuple[Comparison, BuiltLog | None]:
        libraries, built = self._libraries, None
        with contextlib.ExitStack() as stack:
            building = stack.enter_context(ThreadPoolExecutor(1)).submit(build)
            stack.push(self._stop_on_interrupt)
            if libraries.source.path.stat().st_size > SMALL_SOURCE_BYTES:
                building.exception()
                libraries.builder.close()
            self.step = "running the source"
            self._reference = stack.enter_context(libraries.reference(self._threads))
            result = self._described(check := Check(self._reference, self._options.inputs))
            try:
                self.step = "building the model"
                result.fingerprint = (built := building.result()).fingerprint
                libraries.builder.close()
                self.step = "running the built model and the source"
                self._options.say(f"Checking it against {check.source.runner}")
                candidate = stack.enter_context(libraries.loaded(built, self._threads))
                fault = check.fault_of(candidate)
            except BrokenError as error:
                fault = str(error)
            self._judge(result, check, fault)
            if check.source.bound and not fault:
                self._judge_error(result, check, candidate)
            if result.outcome == Outcome.AGREES:
                self._options.say("Timing both")
                # The outputs agree, and that stands even if the timing fails.
                with contextlib.suppress(ChildError, BrokenError):
                    self._time(result, check, candidate)
        result.sizes.sort(key=lambda report: list(report.sizes.values()))
        return result, built

    def _stop_on_interrupt(self, kind: type[BaseException] | None, *_: object) -> None:
        """Or Ctrl-C would wait for the build."""
        if kind is KeyboardInterrupt:
            self._processes.abort.set()

    def _described(self, check: Check) -> Comparison:
        cpu, ranges = self._libraries.cpu, check.source.ranges
        return Comparison(
            outcome=Outcome.AGREES,
            source=check.source.runner,
            inputs=("the inputs that were given" if self._options.inputs else "random inputs")
            + f" at {label_of(check.first_sizes)}, and random ones at other sizes" * bool(ranges),
            device=f"{cpu.model}, threads: {self._threads}"
            if self._device in (None, cpu.model)
            else f"{self._device}; the source on the CPU",
        )

    def _judge(self, result: Comparison, check: Check, fault: str | None) -> None:
        runner, ranges = check.source.runner, check.source.ranges
        result.outputs = [OutputReport.of(name, each) for name, each in check.outputs.items()]
        result.sizes = [
            SizeReport(
                sizes=sizes, outcome=Outcome.UNCHECKED if why else Outcome.AGREES, reason=why
            )
            for sizes, why in check.sizes
            if ranges
        ]
        if fault:
            for last in result.sizes[-1:]:
                last.outcome = Outcome.FAILED
            result.operator = self._first_to_differ(check)
            culprit = f". The first operator that differs is {result.operator}" * bool(
                result.operator
            )
            result.outcome = Outcome.FAILED
            result.reason = check.at_last_sizes(fault).rstrip(".") + culprit
        elif self._device is None:
            result.outcome = Outcome.UNCHECKED
            result.reason = (
                "this machine cannot run the target's code. Built for this CPU instead, without "
                f"the tuned schedules, the model agrees with {runner}. The log's build_model.py "
                "checks the library itself, on a machine that can run it"
            )
        result.unreached = [] if fault else sorted(check.unreached)

    def _judge_error(self, result: Comparison, check: Check, candidate: "sides.Candidate") -> None:
        if excess := check.excess_of(candidate):
            result.outcome, result.reason = Outcome.FAILED, excess
        finite = {name: error for name, error in check.errors.items() if math.isfinite(error)}
        for output in result.outputs:
            output.relative_error = finite.get(output.name)
        choices = self._model["precision"]["choices"]
        result.precision = PrecisionReport(
            max_error=self._model["precision"]["max_error"],
            error=max(finite.values()) if finite == check.errors else None,
            examples=len(check.judges),
            layers={name: each["precision"] for each in choices for name in each["layers"]},
            reverted=self._model["reverted"],
        )

    def _time(self, result: Comparison, check: Check, candidate: "sides.Candidate") -> None:
        start, others_before = time.monotonic(), self._others_cpu_seconds(candidate)
        reports = [each for each in result.sizes if label_of(each.sizes) in check.to_time]
        inputs = [check.to_time[label_of(each.sizes)] for each in reports] or [check.first_inputs]
        times = times_in_turns([candidate.time, self._reference.time], inputs)
        for report, (ours, theirs) in zip(reports, times, strict=False):
            report.latency_s, report.source_latency_s = ours, theirs
        ours, theirs = map(statistics.geometric_mean, zip(*times, strict=True))
        result.latency_s, result.source_latency_s = ours, theirs
        taken = (self._others_cpu_seconds(candidate) - others_before) / (time.monotonic() - start)
        result.busy = taken > max(0, len(os.sched_getaffinity(0)) - self._threads) + BUSY_CORES

    def _others_cpu_seconds(self, candidate: "sides.Candidate") -> float:
        """What has gone to anything but the two sides, on the CPUs that they may use."""
        allowed, cpus = os.sched_getaffinity(0), enumerate(psutil.cpu_times(percpu=True))
        used = sum(t.user + t.nice + t.system + t.steal for cpu, t in cpus if cpu in allowed)
        return used - self._reference.cpu_seconds() - candidate.cpu_seconds()

    def _loadable(self, source: SourceFile) -> SourceFile:
        if source.format != "script":
            return source
        saved = self._folder / "source.json"
        arguments = source.path, source.place, saved
        self._processes.call_once(script.save_relax_module, *arguments, timeout=self._timeout)
        return replace(source, path=saved, format="json")

    def _retarget_log(self, target: dict[str, Any]) -> None:
        """An empty log for this CPU still puts the importer and the passes to the test."""
        self._manifest |= {"target": target, "workloads": [], "guessed": [], "build_script": None}
        self._manifest |= {"imports": [], "environment": {}, "pass_config": {}}
        (self._log / logs.MANIFEST_FILE).write_text(json.dumps(self._manifest))
        for name in (logs.WORKLOAD_FILE, logs.RECORD_FILE):
            (self._log / name).write_text("")

    def _first_to_differ(self, check: Check) -> str | None:
        """None if a part of the source cannot be run alone."""
        operators, inputs = check.source.operators, check.inputs
        agreeing, differing = 0, len(operators)
        try:
            while differing - agreeing > 1:
                count = (agreeing + differing) // 2
                if self._agrees_up_to(count, check, inputs):
                    agreeing = count
                else:
                    differing = count
        except (ChildError, TuneryError):
            return None
        return operators[differing - 1] if operators else None

    def _agrees_up_to(self, count: int, check: Check, inputs: Inputs) -> bool:
        self._reference.load(count)
        try:
            built = self._libraries.build(self._log, count)
            with self._libraries.loaded(built, self._threads) as candidate:
                return not check.compare(candidate, inputs)
        except BrokenError:
            return False
