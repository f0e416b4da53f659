"""`tunery tune`: run the jobs, show their progress, report their results."""

import contextlib
import importlib
import itertools
import signal
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunery.cli.check import ModelFile, check_varying_function
from tunery.cli.files import existing
from tunery.cli.progress import Wait, showing_progress, showing_stages
from tunery.cli.report import (
    plain_console,
    print_comparison,
    print_jobs,
    print_json,
    print_report,
    where_the_log_is,
)
from tunery.cli.request import build_requests
from tunery.cli.runs import Runner, runner_for
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.jobs import Job, JobState
from tunery.core.settings import Settings
from tunery.core.targets import target_text
from tunery.core.words import counted
from tunery.job_request import JobRequest
from tunery.logs.folder import check_log_folder, check_log_folder_for, library_in, write_log
from tunery.logs.log import LIBRARY_FILE
from tunery.logs.snippets import snippet_for_library
from tunery.models.options import ModelOptions, parse_dims
from tunery.models.source_files import SourceFile
from tunery.workers.comparing import Options
from tunery.workers.libraries import BuiltLog
from tunery.workers.processes import WorkerProcesses
from tunery.workers.tvm_tasks import TvmTasks
from tunery.workloads.model import Model

EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class Command:
    words: Sequence[str]  # if the first is an ONNX file or a script, that holds the models
    options: Mapping[str, Any]  # fields of a request
    model: ModelOptions
    out: Path | None
    top: int
    as_json: bool
    check: bool


def command_of(
    words: Sequence[str],
    fields: Mapping[str, Any],
    given: tuple[list[str] | None, bool, bool, list[Path] | None, float | None],
    out: Path | None,
    top: int,
    as_json: bool,
    check: bool,
) -> Command:
    """`given` has the values of --dim, --prepack, --retune, --inputs and --max-error."""
    dim, prepack, retune, inputs, max_error = given
    if inputs and not check:
        raise InvalidError(
            "these inputs are only used to check the model, and --no-check turns that off",
            "--inputs",
        )
    dims, examples = parse_dims(dim or [], "--dim"), list(map(existing, inputs or ()))
    model = ModelOptions(dims, prepack, retune, examples, max_error=max_error)
    model.check_max_error("--max-error", words[0].lower().endswith(".onnx"))
    return Command(words, fields, model, out and out.expanduser(), top, as_json, check)


def run(command: Command, settings: Settings, server: str | None) -> int:
    """Returns the exit status. Progress goes to stderr, and with `as_json` the report does too."""
    with contextlib.ExitStack() as stack:
        return _Run(command, settings, server, stack).to_the_end()


class _Run:
    def __init__(
        self, command: Command, settings: Settings, server: str | None, stack: contextlib.ExitStack
    ) -> None:
        self._wait, self._status = Wait(), plain_console(stderr=True)
        self._command, self._server = command, server
        self._file = ModelFile(Path(command.words[0]), command.model.inputs)
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._first_guess: BuiltLog | None = None
        self._refusals: list[str] = []
        processes = stack.enter_context(contextlib.closing(WorkerProcesses(settings)))
        self._tasks = TvmTasks(settings, processes, waits=command.options["trials"] != 0)
        self._read()
        for request in () if server else self._requests:
            request.check_size(settings.max_tensor_bytes)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        self._runner: Runner = runner_for(server, settings, processes, stack)

    def _read(self) -> None:
        if (command := self._command).out:
            check_log_folder(command.out)
        with showing_stages(self._status, self._wait) as say:
            if self._file.format and self._file.path.is_file():
                say(f"Reading {self._file.path}")
                # This takes a second, which TVM spends loading on another core.
                importlib.import_module("tunery.workers.worker")
            asked = command.words, command.options, command.model
            requests = build_requests(*asked, self._tasks, say)
        self._is_list = not isinstance(requests, JobRequest)
        self._requests = [requests] if isinstance(requests, JobRequest) else requests
        if command.out and len({target_text(each.target) for each in self._requests}) > 1:
            raise InvalidError(
                "a log can hold only one target, but the list names several", "--out"
            )
        if command.out:
            with_library = command.check and len(self._requests) == 1
            check_log_folder_for(command.out, self._requests, with_library=with_library)
        if isinstance(requests, JobRequest) and self._file.format:
            self._wait = replace(self._wait, seconds=requests.budget.time_limit(for_a_model=True))

    def to_the_end(self) -> int:
        command, jobs = self._command, self._run_in_turn()
        if not jobs and self._requests:
            return EXIT_INTERRUPTED
        left, library = len(self._requests) - len(jobs), self._folder / LIBRARY_FILE
        interrupted = bool(left) or not all(job.state.finished for job in jobs)
        if command.check and not interrupted:
            try:
                self._check_models(jobs, library)
            except KeyboardInterrupt:
                interrupted = True
        if command.as_json:
            print_json(jobs if self._is_list else jobs[0])
        has_library = len(jobs) == 1 and library.exists()
        if command.out and (with_results := [job.id for job in jobs if job.is_usable]):
            built = {LIBRARY_FILE: library.read_bytes()} if has_library else {}
            log = self._runner.gateway.log_of_jobs(with_results, command.top)
            write_log(command.out, {**log, **built})
        if interrupted:
            unstarted = f" {counted(left, 'workload')} in the list had not started." if left else ""
            self._status.print(f"Interrupted. {self._runner.after_interrupt}{unstarted}")
        self._report(jobs, interrupted, has_library)
        raise_for_failures(jobs, self._is_list, self._refusals)
        return EXIT_INTERRUPTED if interrupted else 0

    def _run_in_turn(self) -> list[Job]:
        runner, started = self._runner, []
        with contextlib.suppress(KeyboardInterrupt):
            for request in list(self._requests):
                try:
                    job, resumed = runner.start(request, self._profiled)
                except InvalidError as error:  # from a server, and no reason to stop a list
                    if not self._is_list:
                        raise
                    self._requests.remove(request)
                    self._refusals.append(f"{request.workload.title()}: {error}")
                    continue
                started.append(job.id)
                done = counted(job.trials_done, "trial")
                verb = f"Resuming after {done}:" if resumed else "Tuning"
                self._status.print(f"{verb} {job.title} (job {job.id})")
                wait = self._wait if self._file.format else None
                with showing_progress(self._status, job, wait) as show:
                    for update in runner.follow(job):
                        show(update)
        runner.stop()
        return list(map(runner.gateway.job, started))

    def _profiled(self, request: JobRequest) -> JobRequest:
        model = request.workload
        if self._file.format != "onnx" or not isinstance(model, Model) or request.trials == 0:
            return request
        source = SourceFile(self._file.path, "onnx", model.dims)
        with showing_stages(self._status, self._wait) as say:
            start = self._tasks.profiled(source, request, self._folder, self._wait.start, say)
        self._first_guess = start.first_guess
        return start.request

    def _check_models(self, jobs: list[Job], library: Path) -> None:
        """Replaces each model's job by the same with its comparison."""
        gateway, tasks, places = self._runner.gateway, self._tasks, itertools.count()
        out = self._command.out
        with showing_stages(self._status, self._wait) as say:
            for index, (job, request) in enumerate(zip(jobs, self._requests, strict=True)):
                if not isinstance(model := request.workload, Model):
                    continue
                place = None if model.varying_function else next(places)
                options = Options(say=say, built=library_in(out) if out else {})
                if job.state == JobState.SUCCEEDED and place is None:
                    jobs[index] = check_varying_function(gateway, job, model, tasks, options)
                elif job.state == JobState.SUCCEEDED and self._file.format:
                    options = replace(options, library=library, first_guess=self._first_guess)
                    jobs[index] = self._file.check(gateway, job, tasks, options, place or 0)

    def _report(self, jobs: Sequence[Job], interrupted: bool, has_library: bool) -> None:
        report, out = plain_console(stderr=self._command.as_json), self._command.out
        if self._is_list:
            print_jobs(report, jobs)
            for job in jobs:
                print_comparison(report, job, self._server)
            if out and any(job.is_usable for job in jobs):
                report.print(f"\n{where_the_log_is(out)}")
        elif jobs[0].has_log or jobs[0].comparison or interrupted:
            source = self._file.path if self._file.format else None
            top = self._command.top if jobs[0].is_usable else None
            print_report(report, jobs[0], out, top, source, self._server)
            if out and has_library:
                report.print("\nThe library that was checked is ready. This Python runs it:\n")
                report.print(snippet_for_library(out))


def raise_for_failures(
    jobs: Iterable[Job], named: bool = False, refusals: Sequence[str] = ()
) -> None:
    failures = [f"{job.title}: " * named + job.failure for job in jobs if job.failure]
    if causes := [*refusals, *failures]:
        raise TuneryError("\n".join(causes))
