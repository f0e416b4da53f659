"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tunery.cli import operating, options
from tunery.cli.common import read_settings, reporting_errors
from tunery.core.startup import collect_seldom

if TYPE_CHECKING:
    from tunery.cli.gateways import Gateway

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(operating.app)


def _print_version(asked: bool) -> None:
    if asked:
        from tunery.core.version import __version__

        typer.echo(f"tunery {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find fast kernels for a model or a tensor operator on Apache TVM, and check their results.

    You get a log: a folder with the best kernels, and scripts that build them with unmodified TVM.

    To start, run: tunery tune matmul m=512 n=512 k=512 --out log
    """
    collect_seldom()


@app.command()
def tune(
    workload: Annotated[
        list[str],
        typer.Argument(
            help="What to tune: an ONNX model, a TVMScript file, a JSON or JSON Lines file "
            "(- for standard input), or an operator with its sizes, such as "
            "matmul m=512 n=512 k=512. If the operator is unknown, the error lists the known ones.",
            show_default=False,
        ),
    ],
    target: options.Target = None,
    trials: options.Trials = None,
    seconds: options.Seconds = None,
    seed: options.Seed = None,
    priority: options.Priority = None,
    strict: options.Strict = False,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Write the log to this folder. A log holds the best kernels, "
            "and scripts that build them with unmodified TVM."
        ),
    ] = None,
    top: options.Top = 1,
    dim: options.Dim = None,
    prepack: Annotated[
        bool,
        typer.Option(
            help="Apply Tunery's passes to a model, which on a CPU also rearrange (pack) its "
            "weights at build time. Use --no-prepack to get a log for TVM's own compile_relax."
        ),
    ] = True,
    retune: options.Retune = False,
    inputs: options.Inputs = None,
    max_error: options.MaxError = None,
    check: options.Check = True,
    as_json: options.AsJson = False,
    server: options.Server = None,
) -> None:
    """Search for fast kernels for a model, an operator or a TIR function.

    Ctrl-C keeps the best result so far. Run the same command again to resume.
    """
    from tunery.cli.tune import command_of, run

    with reporting_errors():
        fields = {"target": target, "trials": trials, "seconds": seconds, "seed": seed}
        fields |= {"priority": priority, "strict": strict or None}
        model = dim, prepack, retune, inputs, max_error
        command = command_of(workload, fields, model, out, top, as_json, check)
        raise typer.Exit(run(command, read_settings(), server))


@app.command("compile")
def compile_model(
    model: Annotated[str, typer.Argument(help="The ONNX file.", show_default=False)],
    out: Annotated[
        Path, typer.Option(help="The folder for model.onnx and kernels.so.", show_default=False)
    ],
    dim: options.Dim = None,
    inputs: options.Inputs = None,
    max_error: options.MaxError = None,
    seconds: options.Seconds = None,
    trials: options.Trials = None,
    target: options.Target = None,
    seed: options.Seed = None,
    priority: options.Priority = None,
    strict: options.Strict = False,
    retune: options.Retune = False,
    check: options.Check = True,
    race: Annotated[
        bool,
        typer.Option(help="Keep a compiled part only at the sizes where it beats ONNX Runtime."),
    ] = True,
    as_json: options.AsJson = False,
    server: options.Server = None,
) -> None:
    """Make an ONNX model faster in ONNX Runtime, which then needs neither TVM nor Tunery.

    What Tunery cannot compile, or cannot make faster, stays as it was.
    """
    from tunery.cli.compile import run
    from tunery.cli.tune import command_of

    with reporting_errors():
        fields = {"target": target, "trials": trials, "seconds": seconds, "seed": seed}
        fields |= {"priority": priority, "strict": strict or None}
        given = dim, True, retune, inputs, max_error
        command = command_of([model], fields, given, out, 1, as_json, check)
        raise typer.Exit(run(command, read_settings(), server, race))


@app.command("check")
def check_model(
    job: options.JobId,
    model: Annotated[
        Path, typer.Argument(help="The model's ONNX or TVMScript file.", show_default=False)
    ],
    inputs: options.Inputs = None,
    as_json: options.AsJson = False,
    server: options.Server = None,
) -> None:
    """Build a tuned model on this machine, and compare its outputs and speed with your original."""
    from tunery.cli import manage
    from tunery.cli.check import ModelFile
    from tunery.cli.files import existing

    with _gateway(server) as gateway:
        manage.check(gateway, job, ModelFile(model, list(map(existing, inputs or ()))), as_json)


@app.command()
def jobs(
    state: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None,
        typer.Option(case_sensitive=False, help="List only the jobs in this state."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=100_000, help="List at most this many jobs.")
    ] = 50,
    as_json: options.AsJson = False,
    server: options.Server = None,
) -> None:
    """List jobs, the newest first. A job is one request to tune something."""
    from tunery.cli.report import plain_console, print_jobs, print_json

    with _gateway(server) as gateway:
        found = gateway.jobs(state, limit)
        print_json(found) if as_json else print_jobs(plain_console(stderr=False), found)


@app.command()
def show(
    job: options.JobId, as_json: options.AsJson = False, server: options.Server = None
) -> None:
    """Show a job's state and its best result so far."""
    from tunery.cli import manage

    with _gateway(server) as gateway:
        manage.show(gateway.job(job), as_json, server)


@app.command()
def follow(
    job: options.JobId, as_json: options.AsJson = False, server: options.Server = None
) -> None:
    """Show a job's progress until it ends. Ctrl-C leaves the job running."""
    from tunery.cli import manage

    with _gateway(server) as gateway:
        raise typer.Exit(manage.follow(gateway, job, as_json, server))


@app.command()
def cancel(
    job: options.JobId, as_json: options.AsJson = False, server: options.Server = None
) -> None:
    """Stop a job. The results that it has so far are kept."""
    from tunery.cli import manage

    with _gateway(server) as gateway:
        manage.show(gateway.cancel(job), as_json, server)


@app.command()
def download(
    job_ids: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[JOB]...",
            help="The ids of the jobs. If you give none, the log holds the best kernel of "
            "everything that has been tuned for --target.",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("log"),
    top: options.Top = 1,
    kernel: Annotated[
        bool,
        typer.Option(
            "--kernel",
            help="Instead of a log, write the TIR, schedule, source code and compiled library "
            "of one job's best kernel.",
        ),
    ] = False,
    function: Annotated[
        str | None,
        typer.Option(help="With --kernel and a model's job, the name of the function to write."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="If you give no job, take the kernels for this target. Default: cpu."),
    ] = None,
    timing: Annotated[
        Literal["measured", "emulated", "none"],
        typer.Option(
            help="If you give no job, take the kernels that were timed on a device (measured), "
            "ranked on an emulator (emulated), or never timed (none)."
        ),
    ] = "measured",
    device: Annotated[
        str | None,
        typer.Option(help="If the target was tuned on several device models, take this one."),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(
            min=1, help="If the target was tuned with several thread counts, take this one."
        ),
    ] = None,
    server: options.Server = None,
) -> None:
    """Write a log: a folder with the best kernels found, and scripts that build them with TVM."""
    from tunery.backends.targets import named_target
    from tunery.core.errors import InvalidError
    from tunery.core.results import Timing
    from tunery.core.targets import HOST_CPU
    from tunery.core.words import counted
    from tunery.logs.folder import write_log

    with _gateway(server) as gateway:
        out = _log_folder(out)
        if job_ids and (target or device or threads):
            raise InvalidError("give either job ids or --target, --device and --threads, not both")
        if kernel or function:
            if not job_ids or len(job_ids) > 1:
                raise InvalidError("give exactly one job id", "--kernel")
            files = gateway.kernel_files(job_ids[0], function)
        elif job_ids:
            files = gateway.log_of_jobs(job_ids, top)
        else:
            chosen = named_target(target or HOST_CPU)
            files = gateway.log_of_target(chosen, Timing(timing), device, threads, top)
        write_log(out, files)
        typer.echo(f"Wrote {counted(len(files), 'file')} to {out}.")


@app.command()
def pack(
    workloads: Annotated[
        list[str],
        typer.Argument(
            help="One or more operators or JSON files, each written as for tunery tune.",
            show_default=False,
        ),
    ],
    target: Annotated[
        str,
        typer.Option(help="The other machine's device, such as cuda:sm_90.", show_default=False),
    ],
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("pack.zip"),
    trials: Annotated[
        int,
        typer.Option(min=1, max=1000, help="How many candidate kernels to build per workload."),
    ] = 24,
    peer_samples: Annotated[
        int,
        typer.Option(
            min=0,
            max=1000,
            help="How many random MetaSchedule kernels to add per workload, for comparison.",
        ),
    ] = 8,
    seed: Annotated[int, typer.Option(help="The random seed for choosing candidates.")] = 0,
    python: Annotated[
        str | None,
        typer.Option(
            help="The other machine's Python version, such as 3.12. Default: this machine's."
        ),
    ] = None,
) -> None:
    """Make a pack: one file that checks and times candidate kernels on an offline machine.

    Run it there with Python, and give the results.json that it writes to tunery import.
    """
    from tunery.cli.packs import make
    from tunery.cli.request import build_request, split_workloads

    with reporting_errors():
        fields = {"target": target, "trials": trials, "seed": seed}
        requests = [build_request(words, fields) for words in split_workloads(workloads)]
        make(requests, read_settings(), out.expanduser(), peer_samples, python)


@app.command("import")
def import_results(
    results: Annotated[
        str,
        typer.Argument(
            help="A MetaSchedule work folder, or the results.json that a pack wrote.",
            show_default=False,
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option(help="Use this target instead of the one that the work folder names."),
    ] = None,
    as_json: options.AsJson = False,
    server: options.Server = None,
) -> None:
    """Store results from MetaSchedule, or from a pack (see tunery pack), in Tunery's database.

    Later jobs try MetaSchedule's schedules first. A pack's results count as measurements.
    """
    from tunery.backends.targets import named_target
    from tunery.cli import manage, packs
    from tunery.core.errors import InvalidError
    from tunery.imports.folder import names_work_folder

    if names_work_folder(path := Path(results).expanduser()):
        with _gateway(server) as gateway:
            return manage.import_folder(
                gateway, path, named_target(target) if target else None, as_json
            )
    with reporting_errors():
        if target or as_json or server:
            raise InvalidError(
                "is not a MetaSchedule work folder, so --target, --json and --server do not apply",
                results,
            )
        return packs.store_results(results, read_settings())


@contextlib.contextmanager
def _gateway(server: str | None) -> Iterator["Gateway"]:
    from tunery.cli.gateways import open_gateway

    with reporting_errors(), open_gateway(read_settings(), server) as gateway:
        yield gateway


def _log_folder(out: Path) -> Path:
    from tunery.logs.folder import check_log_folder

    check_log_folder(folder := out.expanduser())
    return folder
