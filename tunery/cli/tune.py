"""`tunery tune`: run a job, show its progress, report its result."""

import contextlib
import signal
from pathlib import Path

from rich.console import Console

from tunery.cli.log_folder import check_log_folder, write_log
from tunery.cli.progress import showing_progress
from tunery.cli.report import print_report
from tunery.cli.runs import EmbeddedRun, RemoteRun, Run
from tunery.errors import TuneryError
from tunery.jobs import JobRequest, JobState
from tunery.settings import Settings

EXIT_INTERRUPTED = 130


def run(
    request: JobRequest, settings: Settings, out: Path | None, as_json: bool, server: str | None
) -> int:
    """Returns the exit status. Progress goes to stderr, and with `as_json` the report does too."""
    if out:
        out = out.expanduser()
        check_log_folder(out)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    status = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    report = Console(stderr=as_json, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with contextlib.ExitStack() as stack:
        running: Run = (
            RemoteRun(request, settings, server, stack)
            if server
            else EmbeddedRun(request, settings, stack)
        )
        with contextlib.suppress(KeyboardInterrupt):
            verb = (
                f"Resuming after {running.job.trials_done} trials:" if running.resumed else "Tuning"
            )
            status.print(f"{verb} {running.job.title} (job {running.job.id})")
            with showing_progress(status, running.job) as show:
                for update in running.follow():
                    show(update)
        job = running.stop()
        if as_json:
            print(job.model_dump_json(indent=2), flush=True)
        if out and job.best:
            write_log(out, running.log_files())
    if not job.state.finished:
        status.print(f"Interrupted. {running.after_interrupt}")
    if job.best or not job.state.finished:
        print_report(report, job, out)
    if job.state in (JobState.FAILED, JobState.CANCELLED):
        raise TuneryError(job.error or "the job was cancelled")
    return 0 if job.state.finished else EXIT_INTERRUPTED
