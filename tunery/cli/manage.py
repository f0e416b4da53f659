"""The commands that show or check a job, and that import a work folder."""

from pathlib import Path

import typer

from tunery.cli.check import ModelFile
from tunery.cli.common import read_settings
from tunery.cli.gateways import Gateway
from tunery.cli.progress import showing_progress, showing_stages
from tunery.cli.report import plain_console, print_json, print_report
from tunery.cli.tune import EXIT_INTERRUPTED, raise_for_failures
from tunery.core.errors import TuneryError
from tunery.core.jobs import Job, JobState
from tunery.core.targets import TargetSpec
from tunery.core.words import counted
from tunery.workers.comparing import Options
from tunery.workers.tvm_tasks import TvmTasks


def show(job: Job, as_json: bool, server: str | None = None) -> None:
    if as_json:
        return print_json(job)
    console = plain_console(stderr=False)
    because = job.error or (job.waiting_for and f"waiting for {job.waiting_for}")
    console.print(f"Job {job.id}: {job.state}" + (f" ({because})" if because else ""))
    return print_report(console, job, out=None, top=None, server=server)


def follow(gateway: Gateway, job_id: str, as_json: bool, server: str | None) -> int:
    job, status = gateway.job(job_id), plain_console(stderr=True)
    if job.state == JobState.QUEUED and not server:
        status.print("The job is queued. If no server is running, start tunery serve.")
    try:
        with showing_progress(status, job) as update:
            for job in gateway.follow(job_id):
                update(job)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    show(job, as_json, server)
    raise_for_failures([job])
    return 0


def check(gateway: Gateway, job_id: str, file: ModelFile, as_json: bool) -> None:
    with showing_stages(plain_console(stderr=True)) as say:
        job = file.check(gateway, gateway.job(job_id), TvmTasks(read_settings()), Options(say=say))
    show(job, as_json)
    if job.comparison and job.comparison.error:
        raise_for_failures([job])


def import_folder(gateway: Gateway, folder: Path, target: TargetSpec | None, as_json: bool) -> None:
    """It fails only if nothing could be used: most work folders have some failed entries."""
    report = gateway.import_folder(folder, target)
    for problem in report.problems:
        typer.echo(f"left out: {problem}", err=True)
    if as_json:
        print_json(report)
    for each in () if as_json else report.workloads:
        typer.echo(
            f"{each.title}: {counted(each.added, 'new record')}, {each.known:,} already stored"
        )
    if not any(each.added or each.known for each in report.workloads):
        raise TuneryError("holds no tuning record that can be used", str(folder))
    typer.echo(
        "Imported records are unverified. The next job for the same function tries them first.",
        err=True,
    )
