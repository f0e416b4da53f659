"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tunery.settings import Settings

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        from tunery import __version__

        typer.echo(f"tunery {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find fast, verified schedules for tensor operators, as logs that stock TVM applies."""


@app.command()
def tune(
    workload: Annotated[
        list[str],
        typer.Argument(
            help="A JSON file (- for standard input), or words: matmul m=512 n=512 k=512. "
            "An unknown operator gets a list of all.",
            show_default=False,
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option(help="cpu (the default), cuda, rocm:gfx90a, a TVM tag, or target JSON."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(help="Stop after this many candidates. 0 times nothing.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Stop after this long. 60 if there is no other budget.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the search.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the log to this folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the job as JSON.")] = False,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Tune on this server, not here.")
    ] = None,
) -> None:
    """Tune one workload. Ctrl-C keeps the best so far; the same command then goes on."""
    from tunery.cli.request import build_request
    from tunery.cli.tune import run

    with _reporting_errors():
        options = {"target": target, "trials": trials, "seconds": seconds, "seed": seed}
        request = build_request(workload, options)
        raise typer.Exit(run(request, _settings(), out, as_json, server))


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="Any but loopback needs TUNERY_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
) -> None:
    """Run the HTTP API, with a search worker and a CPU measurer."""
    from tunery.service import server

    def announce(url: str) -> None:
        typer.echo(f"Tunery is serving on {url} (API reference: {url}/docs)", err=True)

    with _reporting_errors():
        server.serve(_settings(), host, port, announce)


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def measurer(context: typer.Context) -> None:
    """Check and time kernels on a GPU or a Hexagon board."""
    from tunery.measurer import main  # it has its own parser, for machines without Typer

    raise typer.Exit(main(context.args))


@app.command()
def pack(
    workloads: Annotated[
        list[str], typer.Argument(help="One or more, each as tune takes it.", show_default=False)
    ],
    target: Annotated[str, typer.Option(help="Such as cuda:sm_90.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("pack.zip"),
    trials: Annotated[int, typer.Option(min=1, max=1000, help="Candidates a workload.")] = 24,
    peer_samples: Annotated[
        int, typer.Option(min=0, max=1000, help="Samples of MetaSchedule's space a workload.")
    ] = 8,
    seed: Annotated[int, typer.Option(help="Seeds the choice of candidates.")] = 0,
    python: Annotated[
        str | None, typer.Option(help="That machine's version, such as 3.12, if not this one's.")
    ] = None,
) -> None:
    """Build candidates into one file, which checks and times them on a machine with no network."""
    from tunery.cli.packs import make
    from tunery.cli.request import build_request, split_workloads

    with _reporting_errors():
        options = {"target": target, "trials": trials, "seed": seed}
        requests = [build_request(words, options) for words in split_workloads(workloads)]
        make(requests, _settings(), out.expanduser(), peer_samples, python)


@app.command("import")
def import_results(
    results: Annotated[str, typer.Argument(help="What a pack wrote.", show_default=False)],
) -> None:
    """Store the results of a pack as measured trials."""
    from tunery.cli.packs import store_results

    with _reporting_errors():
        store_results(results, _settings())


def _settings() -> "Settings":
    from pydantic import ValidationError

    from tunery.errors import InvalidError
    from tunery.problems import problems_of
    from tunery.settings import Settings

    try:
        return Settings()
    except ValidationError as error:
        problem = problems_of(error.errors())[0]
        raise InvalidError(problem.cause, f"TUNERY_{problem.field}".upper()) from None


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    from tunery.errors import InvalidError, TuneryError

    try:
        yield
    except TuneryError as error:
        for line in str(error).splitlines():
            typer.echo(f"error: {line}", err=True)
        raise typer.Exit(
            EXIT_BAD_INPUT if isinstance(error, InvalidError) else EXIT_FAILED
        ) from None
