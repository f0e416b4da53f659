"""What `tunery tune` prints at the end."""

from pathlib import Path

from rich.console import Console
from rich.text import Text

from tunery.jobs import Best, Job
from tunery.logs import MANIFEST_FILE, PREPACK_FILE
from tunery.workers.timing import format_time

SNIPPET = """\
import os
os.environ.setdefault("TVM_NUM_THREADS", "{threads}")  # TVM would use only half the cores
import tvm
from tvm.s_tir import meta_schedule as ms

database = ms.database.JSONDatabase(work_dir={folder!r})
[record] = database.get_all_tuning_records()
schedule = ms.tir_integration.compile_tir(database, record.workload.mod, record.target)
"""
GPU_SNIPPET = """\
import importlib, json, os
manifest = json.load(open({manifest!r}))
os.environ.update(manifest["environment"])  # nvcc, without fast math
for name in manifest["imports"]:
    importlib.import_module(name)  # TVM's tensor intrinsics, which take half a minute
import tvm
from tvm.s_tir import meta_schedule as ms

database = ms.database.JSONDatabase(work_dir={folder!r})
[record] = database.get_all_tuning_records()
schedule = ms.tir_integration.compile_tir(database, record.workload.mod, record.target)
with record.target, tvm.transform.PassContext(config=manifest["pass_config"]):
    kernel = tvm.compile(schedule.mod, record.target)"""
COMPILE = "kernel = tvm.compile(schedule.mod, record.target)"
PACK_AND_COMPILE = """\
import runpy
build = runpy.run_path({recipe!r})["build"]
# Give it the constant arguments by position. The kernel then takes the others.
kernel = build(schedule.mod, record.target, constants={{1: weight}})"""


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
    on_gpu = device.target["kind"] == "cuda"
    if best.verified:
        rows["results"] = "verified" if device.model else "verified on the host emulator"
    else:
        rows["results"] = f"not verified: {best.unverified_because or 'built, but never run'}"
    detail = device.target["arch"] if on_gpu else f"threads: {device.threads}"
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
    folder = out or Path("log")
    if on_gpu:
        console.print(GPU_SNIPPET.format(manifest=str(folder / MANIFEST_FILE), folder=str(folder)))
        return
    console.print(SNIPPET.format(threads=device.threads, folder=str(folder)), end="")
    recipe = str(folder / PREPACK_FILE)
    console.print(PACK_AND_COMPILE.format(recipe=recipe) if best.packs_ahead else COMPILE)
