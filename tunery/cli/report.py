"""What `tunery tune` prints at the end."""

from pathlib import Path

from rich.console import Console
from rich.text import Text

from tunery.cli.snippets import snippet_for
from tunery.jobs import Best, Job
from tunery.workers.timing import format_time


def format_speed(best: Best) -> str:
    if best.packets:
        return f"{best.packets:,} packets"
    if best.latency_s is None:
        return "not timed"
    return f"{format_time(best.latency_s)}, {best.gflops:.4g} GFLOP/s"


def print_report(console: Console, job: Job, out: Path | None) -> None:
    if job.best is None or job.device is None:
        console.print("No kernel has been verified yet.")
        return
    best, device = job.best, job.device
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
    rows["rule"] = best.rule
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
    if out:
        console.print(f"\nThe log is in {out}. Stock TVM applies it:\n")
    else:
        console.print("\nAdd --trials 0 --out log to write the log. Stock TVM then applies it:\n")
    console.print(snippet_for(device, best, out or Path("log")))
