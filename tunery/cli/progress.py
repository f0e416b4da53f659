"""Live progress: a bar on a terminal, and a line now and then in a pipe."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, SpinnerColumn, Task, TextColumn
from rich.text import Text

from tunery.cli.report import format_speed
from tunery.core.jobs import Job
from tunery.core.words import counted

QUIET_SECONDS = 5


@dataclass(frozen=True)
class Wait:
    """How long a user has waited for a command, and how long they were ready to."""

    seconds: float | None = None
    start: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def __str__(self) -> str:
        return f"{self.elapsed:6.1f} s"


class _WaitColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(str(task.fields["wait"]))


@contextlib.contextmanager
def _bar(console: Console, wait: Wait) -> Iterator[Callable[[str, float | None], None]]:
    """It takes what is going on, and the share that is done if that is known."""
    columns = (
        SpinnerColumn(),
        BarColumn(20),
        _WaitColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Seldom redrawn, since kernels are being timed on the same cores.
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=None, wait=wait)

        def show(text: str, share: float | None) -> None:
            share = max(share or 0, wait.elapsed / wait.seconds) if wait.seconds else share
            total = None if share is None else 1
            bar.update(task, total=total, completed=min(0.99, share or 0), description=text)

        yield show


@contextlib.contextmanager
def showing_stages(console: Console, wait: Wait | None = None) -> Iterator[Callable[[str], None]]:
    """For the work before and after a model's search."""
    wait = wait or Wait()
    if not console.is_terminal:
        yield lambda stage: console.print(f"{wait}  {stage}")
        return
    with _bar(console, wait) as show:
        yield lambda stage: show(stage, None)


@contextlib.contextmanager
def showing_progress(
    console: Console, job: Job, wait: Wait | None = None
) -> Iterator[Callable[[Job], None]]:
    """With `wait`, the time that is shown is the user's, and not only the job's."""
    if not console.is_terminal:
        yield _line_printer(console, wait)
        return
    with _bar(console, wait or Wait()) as show:
        show(_status(job), 0)
        yield lambda job: show(_status(job), job.budget_used)


def _line_printer(console: Console, wait: Wait | None) -> Callable[[Job], None]:
    shown: tuple[object, ...] = (None, None)
    shown_at, shown_trials = time.monotonic(), 0

    def show(job: Job) -> None:
        nonlocal shown, shown_at, shown_trials
        # A model's best changes with every round.
        news = job.best.trial_id if job.best and not job.functions else None, job.waiting_for
        due = time.monotonic() - shown_at > QUIET_SECONDS and job.trials_done > shown_trials
        if (news != shown or due) and not job.state.finished:
            console.print(f"{wait.elapsed if wait else job.seconds_used:6.1f} s  {_status(job)}")
            shown, shown_at, shown_trials = news, time.monotonic(), job.trials_done

    return show


def _status(job: Job) -> str:
    if job.waiting_for:
        return f"waiting for {job.waiting_for}"
    trials = counted(job.trials_done, "trial")
    if job.workload.get("profile") and not job.trials_done:
        return "starting the search"
    if job.best is None and job.functions:
        names = {f.function for f in job.functions}
        lacking = {
            f.function for f in job.functions if not (f.rule or f.error or f.state == "guessed")
        }
        ready = f"{len(names - lacking)} of {counted(len(names), 'function')}"
        return f"{trials}, with a result for {ready}"
    if job.best is None:
        return f"{trials}, no result yet" if job.trials_done else "starting"
    if not job.best.latency_s and not job.best.packets:
        return f"{trials}, with an untimed result"
    if job.workload.get("sampled_at"):  # its best is a sum over several sizes
        return trials
    return f"{trials}, best {format_speed(job.best)}"
