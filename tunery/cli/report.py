"""What the commands print about jobs."""

from collections.abc import Sequence
from pathlib import Path

from pydantic_core import to_json
from rich.console import Console
from rich.text import Text

from tunery.jobs import Best, Device, FunctionReport, Job
from tunery.snippets import snippet_for, snippet_for_model
from tunery.workers.timing import format_time


def format_speed(best: Best) -> str:
    if best.packets:
        return f"{best.packets:,} packets"
    if best.latency_s is None:
        return "not timed"
    return f"{format_time(best.latency_s)}, {best.gflops:.4g} GFLOP/s"


def plain_console(stderr: bool) -> Console:
    """Users' text is never read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_json(value: object) -> None:
    print(to_json(value, indent=2).decode(), flush=True)


def print_report(console: Console, job: Job, out: Path | None, top: int | None) -> None:
    """With `top`, the records in a log, it also shows how to apply that log."""
    if job.functions:
        _print_functions(console, job.functions)
    if job.best is None or job.device is None:
        console.print(
            "Some have no kernel yet." if job.has_log else "No kernel has been verified yet."
        )
        return
    _print_best(console, job, job.best, job.device)
    if top is None:
        return
    if out:
        console.print(f"\nThe log is in {out}. Stock TVM applies it:\n")
    else:
        console.print(
            f"\ntunery download {job.id} --out log writes the log. Stock TVM applies it:\n"
        )
    if job.functions:
        console.print(snippet_for_model(job.workload, out or Path("log")))
    else:
        console.print(snippet_for(job.device, job.best, out or Path("log"), top))


def print_jobs(console: Console, jobs: Sequence[Job]) -> None:
    rows = [
        [
            job.id,
            job.state,
            str(job.trials_done),
            format_speed(job.best) if job.best else "",
            job.title,
        ]
        for job in jobs
    ]
    _print_table(console, ["job", "state", "trials", "best", "workload"], rows)


def _print_functions(console: Console, functions: Sequence[FunctionReport]) -> None:
    rows = [
        [
            "" if each.share is None else f"{each.share:.1%}",
            str(each.calls),
            _cost(each.untuned_s, each.untuned_packets),
            _cost(each.latency_s, each.packets) or ("not timed" if each.rule else ""),
            each.rule or "",
            str(each.trials_done) if each.state in ("tuning", "tuned") else each.state,
            each.name,
        ]
        for each in functions
    ]
    console.print()
    _print_table(console, ["share", "calls", "before", "after", "rule", "trials", "function"], rows)
    for each in functions:
        if each.error:
            console.print(f"{each.name}: {each.error}")
    if any(each.state == "reused" for each in functions):
        console.print("Reused functions had a record already. --retune searches on for them.")


def _cost(seconds: float | None, packets: int | None) -> str:
    return f"{packets:,} packets" if packets else format_time(seconds) if seconds else ""


def _print_table(console: Console, heads: list[str], rows: list[list[str]]) -> None:
    """Rich's tables cut long names to the terminal's width, even in a pipe."""
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    for row in (heads, *rows):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        console.print(line.rstrip(), style="dim" if row is heads else None)


def _print_best(console: Console, job: Job, best: Best, device: Device) -> None:
    rows = {
        "latency": f"{format_time(best.latency_s)} ({best.timing})"
        if best.latency_s
        else "not timed"
    }
    if best.packets:
        rows = {"packets": f"{best.packets:,} (emulated; a count, and not a time)"}
    if best.gflops is not None:
        rows["speed"] = f"{best.gflops:.4g} GFLOP/s"
    if job.speed_vs_numpy:
        rows["NumPy"] = f"{job.speed_vs_numpy:.2f}x NumPy's speed"
    if best.packs_ahead:
        rows["weights"] = "packed ahead, which the latency leaves out"
    if not job.functions:
        rows["rule"] = best.rule
    elif best.latency_s:
        rows["latency"] = (
            f"{format_time(best.latency_s)} (the sum of its functions, each measured alone)"
        )
    if best.rewrite:
        rows["record"] = "a function that replaces yours, with the same arguments"
    if best.verified:
        rows["results"] = "verified" if device.model else "verified on the host emulator"
    else:
        rows["results"] = f"not verified: {best.unverified_because or 'built, but never run'}"
    on_cpu = device.target["kind"] == "llvm" and device.target.get("mtriple") != "hexagon"
    detail = device.target.get("arch") or device.target.get("mcpu")
    detail = f"threads: {device.threads}" if on_cpu else detail
    rows["device"] = f"{device.model or 'none attached'}, {detail}"
    rows["search"] = (
        f"{job.trials_done} trials ({job.trials_failed} failed), {job.seconds_used:.1f} s"
    )
    console.print(
        f"\n{'Best' if job.state.finished else 'Best so far'} for {job.title}", style="bold"
    )
    for name, value in rows.items():
        console.print(Text.assemble((f"  {name:<9}", "dim"), value))
