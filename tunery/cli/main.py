"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tunery.cli import operating
from tunery.cli.common import read_settings, reporting_errors
from tunery.core.startup import collect_seldom

if TYPE_CHECKING:
    from tunery.cli.gateways import Gateway

Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="Use the Tunery server at this URL instead of this machine's database."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Top = Annotated[
    int,
    typer.Option(min=1, max=100, help="How many of each function's best kernels the log holds."),
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.npz",
        help="Compare the built model with your original on these inputs, saved by numpy.savez. "
        "Repeat the option for each example. Default: random inputs.",
    ),
]
JobId = Annotated[
    str,
    typer.Argument(
        metavar="JOB", help="The job's id, as listed by tunery jobs.", show_default=False
    ),
]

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
    target: Annotated[
        str | None,
        typer.Option(
            help="The device to tune for: cpu (the default), cuda, cuda:sm_90, rocm:gfx90a, "
            "a TVM target tag, or a TVM target as JSON."
        ),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            help="Stop after trying this many candidate kernels. "
            "With 0 trials, you get the best predicted schedule at once, untimed, "
            "unless an earlier job has stored a result."
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            help="Stop after this many seconds, which for a model include building and checking "
            "it. If you give neither this nor --trials, an operator gets 60 and a model 300."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The random seed of the search.")] = None,
    priority: Annotated[
        int | None,
        typer.Option(help="On a server, jobs with a higher priority run first. Default: 0."),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict",
            help="Do not use kernels that have larger rounding errors than usual, "
            "such as Winograd convolutions.",
        ),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Write the log to this folder. A log holds the best kernels, "
            "and scripts that build them with unmodified TVM."
        ),
    ] = None,
    top: Top = 1,
    dim: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=SIZE",
            help="Give a model's dynamic dimension a size (batch=1) or a range (seq=1..512). "
            "Repeat the option for each dimension.",
        ),
    ] = None,
    prepack: Annotated[
        bool,
        typer.Option(
            help="Apply Tunery's passes to a model, which on a CPU also rearrange (pack) its "
            "weights at build time. Use --no-prepack to get a log for TVM's own compile_relax."
        ),
    ] = True,
    retune: Annotated[
        bool,
        typer.Option(
            "--retune",
            help="Also tune those functions of a model for which an earlier job found a kernel. "
            "By default, such kernels are reused.",
        ),
    ] = False,
    inputs: Inputs = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            help="Let an ONNX model's layers take lower precisions, while each output stays "
            "within this relative error, such as 0.05. It needs --inputs at least four times."
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            help="After tuning a model, build it and compare its outputs and speed "
            "with your original."
        ),
    ] = True,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Search for fast kernels for a model, an operator or a TIR function.

    Ctrl-C keeps the best result so far. Run the same command again to resume.
    """
    from tunery.cli.files import existing
    from tunery.cli.tune import Command, run
    from tunery.core.errors import InvalidError
    from tunery.models.options import ModelOptions, parse_dims

    with reporting_errors():
        options = {"target": target, "trials": trials, "seconds": seconds, "seed": seed}
        options |= {"priority": priority, "strict": strict or None}
        if inputs and not check:
            raise InvalidError(
                "these inputs are only used to check the model, and --no-check turns that off",
                "--inputs",
            )
        dims, examples = parse_dims(dim or [], "--dim"), list(map(existing, inputs or ()))
        model = ModelOptions(dims, prepack, retune, examples, max_error=max_error)
        model.check_max_error("--max-error", workload[0].lower().endswith(".onnx"))
        command = Command(workload, options, model, out and out.expanduser(), top, as_json, check)
        raise typer.Exit(run(command, read_settings(), server))


@app.command("check")
def check_model(
    job: JobId,
    model: Annotated[
        Path, typer.Argument(help="The model's ONNX or TVMScript file.", show_default=False)
    ],
    inputs: Inputs = None,
    as_json: AsJson = False,
    server: Server = None,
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
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """List jobs, the newest first. A job is one request to tune something."""
    from tunery.cli.report import plain_console, print_jobs, print_json

    with _gateway(server) as gateway:
        found = gateway.jobs(state, limit)
        print_json(found) if as_json else print_jobs(plain_console(stderr=False), found)


@app.command()
def show(job: JobId, as_json: AsJson = False, server: Server = None) -> None:
    """Show a job's state and its best result so far."""
    from tunery.cli import manage

    with _gateway(server) as gateway:
        manage.show(gateway.job(job), as_json)


@app.command()
def follow(job: JobId, as_json: AsJson = False, server: Server = None) -> None:
    """Show a job's progress until it ends. Ctrl-C leaves the job running."""
    from tunery.cli import manage

    with _gateway(server) as gateway:
        raise typer.Exit(manage.follow(gateway, job, as_json))


@app.command()
def cancel(job: JobId, as_json: AsJson = False, server: Server = None) -> None:
    """Stop a job. The results that it has so far are kept."""
    from tunery.cli import manage

    with _gateway(server) as gateway:
        manage.show(gateway.cancel(job), as_json)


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
    top: Top = 1,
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
    server: Server = None,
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
        options = {"target": target, "trials": trials, "seed": seed}
        requests = [build_request(words, options) for words in split_workloads(workloads)]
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
    as_json: AsJson = False,
    server: Server = None,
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
