"""`tunery compile`: tune a model's parts, and write the folder that ONNX Runtime runs."""

import contextlib
import signal
import tempfile
from pathlib import Path

from rich.console import Console

from tunery.backends.targets import named_target
from tunery.cli.check import ModelFile
from tunery.cli.files import existing
from tunery.cli.gateways import open_gateway
from tunery.cli.progress import Wait, showing_progress
from tunery.cli.report import plain_console, speed_lines
from tunery.cli.runs import runner_for
from tunery.cli.tune import EXIT_INTERRUPTED, Command
from tunery.compiler.dimensions import label_of
from tunery.core.comparison import Outcome
from tunery.core.compiled import CompileReport
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.jobs import Job
from tunery.core.settings import Settings
from tunery.core.words import counted
from tunery.custom_ops.folders import check_folder, side_files, write_folder
from tunery.job_request import JobRequest
from tunery.logs.snippets import snippet_for_onnx_runtime
from tunery.models.source_files import SourceFile
from tunery.workers.comparing import Options
from tunery.workers.compiling import Log, Order, compile_model
from tunery.workers.processes import WorkerProcesses
from tunery.workers.tvm_tasks import TvmTasks
from tunery.workloads.model import Model

MOST_KINDS_SHOWN = 6


def run(command: Command, settings: Settings, server: str | None, races: bool) -> int:
    """Returns the exit status."""
    path, out, status = existing(Path(command.words[0])), command.out, plain_console(stderr=True)
    assert out is not None
    if path.suffix.lower() != ".onnx":
        raise InvalidError("should be an ONNX model, whose name ends in .onnx", str(path))
    check_folder(out)
    request = {name: value for name, value in command.options.items() if value is not None}
    request["target"] = named_target(request.get("target", "cpu"))
    order = Order(path.absolute(), path.name, command.model, request, True, command.check, races)
    with contextlib.ExitStack() as stack:
        folder, wait = Path(stack.enter_context(tempfile.TemporaryDirectory())), Wait()
        processes = stack.enter_context(contextlib.closing(WorkerProcesses(settings)))
        tasks = TvmTasks(settings, processes)
        signal.signal(signal.SIGTERM, signal.default_int_handler)

        def say(stage: str) -> None:
            status.print(f"{wait}  {stage}")

        def tune(request: JobRequest, file: Path) -> tuple[Job, Log]:
            def profiled(asked: JobRequest) -> JobRequest:
                model = asked.workload
                if not isinstance(model, Model) or asked.trials == 0:
                    return asked
                source = SourceFile(file, "onnx", model.dims)
                return tasks.profiled(source, asked, file.parent, start.start, say).request

            with contextlib.ExitStack() as own:
                runner, start = runner_for(server, settings, processes, own), Wait()
                job, _ = runner.start(request, profiled)
                status.print(f"Tuning {job.title} (job {job.id})")
                with showing_progress(status, job, wait) as show:
                    for update in runner.follow(job):
                        show(update)
                runner.stop()
                job = runner.gateway.job(job.id)
                if job.is_usable and job.workload.get("precision"):  # its check keeps the bound
                    checked = ModelFile(file, command.model.inputs)
                    job = checked.check(runner.gateway, job, tasks, Options(say=say))
                if job.failure or not job.is_usable:
                    raise TuneryError(job.failure or f"job {job.id} is {job.state}")
                processes.reader.close()
                return job, runner.gateway.log_of_jobs([job.id], 1)

        try:
            report, files = compile_model(tasks, order, tune, folder, say)
        except KeyboardInterrupt:
            status.print("Interrupted. The kernels that were found are kept for the next run.")
            return EXIT_INTERRUPTED
        write_folder(out, side_files(path) | files)
    with open_gateway(settings, server) as gateway:
        for job_id in report.jobs:
            gateway.add_compiled(job_id, report)
    if command.as_json:
        print(report.model_dump_json(indent=2))
    print_report(plain_console(stderr=command.as_json), report, out)
    return 0


def _listed(operators: dict[str, int]) -> str:
    kinds = [f"{count} {name}" for name, count in operators.items()]
    rest = sum(list(operators.values())[MOST_KINDS_SHOWN:])
    return ", ".join([*kinds[:MOST_KINDS_SHOWN], *[counted(rest, "other")] * bool(rest)])


def print_report(console: Console, report: CompileReport, out: Path) -> None:
    for part in report.parts:
        console.print(f"\n{part.name} is compiled. It had {part.share:.0%} of the source's time.")
        console.print(f"  nodes    {_listed(part.operators)}")
        for race in part.races:
            where = f" at {label_of(race.sizes)}" * bool(race.sizes)
            loss = ", so ONNX Runtime keeps the sizes near these" * (not race.is_won)
            console.print(f"  speed    {race.speed:.2f}x{where}{loss}")
    if report.stayed:
        console.print("\nThese nodes stay with ONNX Runtime:")
    for each in report.stayed:
        console.print(f"  {_listed(each.operators)}: {each.reason}")
    if found := report.comparison:
        verdict = f"agrees with {found.source} on {found.inputs}"
        console.print(
            f"\nThe result {verdict if found.outcome == Outcome.AGREES else 'is unchecked'}."
        )
        for line in speed_lines(found):
            console.print(f"  {line}")
    else:
        console.print("\nNothing was compiled, so the result is the source as it was.")
    for note in report.notes:
        console.print(note)
    console.print(f"\nThe model is in {out}. This Python runs it, and needs only onnxruntime:\n")
    console.print(snippet_for_onnx_runtime(out.absolute()))
