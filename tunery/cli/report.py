"""What `tunery tune` prints at the end."""

from pathlib import Path

from rich.console import Console
from rich.text import Text

from tunery.jobs import Best, Job
from tunery.logs import PREPACK_FILE

SNIPPET = """\
import os
os.environ.setdefault("TVM_NUM_THREADS", "{threads}")  # TVM would use only half the cores
import tvm
from tvm.s_tir import meta_schedule as ms

database = ms.database.JSONDatabase(work_dir={folder!r})
[record] = database.get_all_tuning_records()
schedule = ms.tir_integration.compile_tir(database, record.workload.mod, record.target)
"""
COMPILE = "kernel = tvm.compile(schedule.mod, record.target)"
PACK_AND_COMPILE = """\
import runpy
build = runpy.run_path({recipe!r})["build"]
# Give it the constant arguments by position. The kernel then takes the others.
kernel = build(schedule.mod, record.target, constants={{1: weight}})"""


def format_time(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.4g} {unit}"
    return f"{seconds / 1e-9:.4g} ns"


def format_speed(best: Best) -> str:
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
    if best.gflops is not None:
        rows["speed"] = f"{best.gflops:.4g} GFLOP/s"
    if job.speed_vs_numpy:
        rows["NumPy"] = f"{job.speed_vs_numpy:.2f}x NumPy's speed"
    if best.packs_ahead:
        rows["weights"] = "packed ahead, which the latency leaves out"
    rows["rule"] = best.rule
    rows["results"] = "verified" if best.verified else "not verified: built, but never run"
    rows["device"] = f"{device.model or 'none attached'}, threads: {device.threads}"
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
    folder = out or Path("log")
    console.print(SNIPPET.format(threads=device.threads, folder=str(folder)), end="")
    recipe = str(folder / PREPACK_FILE)
    console.print(PACK_AND_COMPILE.format(recipe=recipe) if best.packs_ahead else COMPILE)
