import contextlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.models.files import model_file
from benchmarks.models.runtimes import onnx_runtime
from benchmarks.models.suite import CASES
from benchmarks.timing import in_turns, started
from benchmarks.tuners import ENVIRONMENT, THREADS, tune
from tunery.compiler.dimensions import ranges_in
from tunery.job_request import DEFAULT_MODEL_SECONDS
from tunery.logs.log import LIBRARY_FILE, MANIFEST_FILE, RECORD_FILE
from tunery.logs.scripts import COMPILER_FILE

HEAD = "| Model | Input | Runtime | Latency | Tunery's speed over it |\n" + "|---" * 5 + "|"


def build(model: Path, log: Path) -> str:
    command = [sys.executable, log / "build_model.py", model, log / LIBRARY_FILE]
    return re.findall(r"Wrote .*?: (.*)", subprocess.check_output(command, text=True))[0]


def run_tunery(name: str, seconds: float, folder: Path) -> str:
    """From an empty store. Returns a line about the job, whose own check must pass."""
    case, home = CASES[name], folder / name
    shutil.rmtree(home, ignore_errors=True)
    model, dims = model_file(case, folder), [f"--dim={n}={size}" for n, size in case.dims.items()]
    start = time.monotonic()
    job, _ = tune(home, model, *dims, "--seconds", seconds, "--out", home / "log")
    wall_s, comparison = time.monotonic() - start, job["comparison"]
    error = max(each["largest_error"] for each in comparison["outputs"])
    guessed = sum(each["state"] == "guessed" for each in job["functions"])
    gain = comparison.get("speed_vs_first_guess")
    return (
        f"{name}: {wall_s:.0f} s with its check ({comparison['outcome']}, off by {error:.1e}), "
        f"{job['trials_done']} trials ({job['trials_failed']} failed) "
        f"in {job['seconds_used']:.0f} s, "
        f"{_light_share(job):.1%} of that on light functions, "
        f"{guessed} of {len(job['functions'])} functions guessed, "
        + (f"{gain:.2f} times the first guess" if gain else "no race with the first guess")
        + ", which was kept" * comparison.get("keeps_first_guess", False)
    )


def _light_share(job: dict[str, Any]) -> float:
    """Of a job's time, what went to functions with under 0.1% of the model's at their own size."""
    sampled_at, functions = job["workload"].get("sampled_at", {}), job["functions"]
    whole = Counter[str | None]()
    for each in functions:
        whole[sampled_at.get(each["name"])] += each["calls"] * (each["untuned_s"] or 0)
    light = (
        each["seconds_used"]
        for each in functions
        if each["calls"] * (each["untuned_s"] or 0) < whole[sampled_at.get(each["name"])] / 1000
    )
    return float(sum(light) / job["seconds_used"])


def run_peer(name: str, model: Path, like: Path, wall_s: float, folder: Path) -> str:
    """It has no time budget, so it is stopped. Its log gets Tunery's recipe."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    target = json.dumps(json.loads((like / MANIFEST_FILE).read_bytes())["target"])
    command = [sys.executable, "-m", "benchmarks.models.peer", name, model, target, folder]
    with (folder / "output.txt").open("w") as output:
        peer = subprocess.Popen(
            command, env=ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            raise SystemExit(f"MetaSchedule ended with {peer.wait(wall_s)}; see {output.name}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(peer.pid, signal.SIGKILL)
        peer.wait()
    for file in [*like.glob("*.py"), like / COMPILER_FILE]:
        shutil.copy(file, folder)
    manifest = json.loads((like / MANIFEST_FILE).read_bytes()) | {"workloads": [], "checks": []}
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest))
    whole_lines, _, _ = (folder / RECORD_FILE).read_text().rpartition("\n")
    (folder / RECORD_FILE).write_text(whole_lines + "\n")
    return f"MetaSchedule: {len(whole_lines.splitlines())} trials; {build(model, folder)}"


def compare(name: str, folder: Path, rivals: bool) -> Iterator[str]:
    """Rows of the table. A case of one fixed size joins in if it has been tuned in this folder."""
    case, home = CASES[name], folder / name
    model = model_file(case, folder)
    source = onnx_runtime(str(model), THREADS)
    outputs = {row: case.task(source, inputs()) for row, inputs in case.inputs.items()}
    np.savez(expected := home / "expected.npz", **outputs)
    del source
    sources = {"Tunery": (name, "TVM", home / "log" / LIBRARY_FILE)}
    sources["ONNX Runtime"] = name, "ONNX Runtime", model
    if rivals and case.runs_on_openvino:
        runtime = "OpenVINO, rounding" if case.quantiser == "four_bits" else "OpenVINO"
        sources["OpenVINO"] = name, runtime, model
    if rivals and (case.on_hub or case.has_torch_twin):
        runtime = "torch.compile" if ranges_in(case.dims) else "torch.compile, frozen"
        sources[runtime] = name, runtime, case.on_hub or model
    if (peer := home / "peer" / LIBRARY_FILE).exists():
        sources["MetaSchedule"] = name, "TVM", peer
    for twin in case.fixed_twins:
        if (library := folder / twin / "log" / LIBRARY_FILE).exists():
            sources[f"Tunery, for {twin} alone"] = twin, "TVM", library
    commands = {
        title: ["benchmarks.models.contender", *map(str, (*each, THREADS, expected))]
        for title, each in sources.items()
    }
    with started(commands) as processes:
        for row in case.inputs:
            able = {t: p for t, p in processes.items() if row in CASES[sources[t][0]].inputs}
            times = in_turns(able, row)
            for title, rounds in times.items():
                ratios = np.divide(rounds, times["Tunery"])
                ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f}-{ratios.max():.2f})"
                latency = f"{statistics.median(rounds) * 1e3:.4g} ms"
                yield f"| {name} | {row} | {title} | {latency} | {ratio * (title != 'Tunery')} |"
        peaks = (f"{title} {peak_mib(process.pid)} MiB" for title, process in processes.items())
        yield f"Peak memory: {', '.join(peaks)}"


def peak_mib(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) // 1024


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(CASES))] = None,
    seconds: Annotated[float, typer.Option(help="Tunery's budget.")] = DEFAULT_MODEL_SECONDS,
    peer: Annotated[bool, typer.Option(help="Give MetaSchedule as long, at fixed sizes.")] = False,
    rivals: Annotated[bool, typer.Option(help="Also time OpenVINO and torch.compile.")] = True,
    tuning: Annotated[bool, typer.Option(help="Without it, time the last run's builds.")] = True,
    folder: Annotated[Path, typer.Option(help="For models and logs.")] = Path("build/bench/models"),
) -> None:
    """Tune each model from an empty store, and time the library that it leaves."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or [
        each for each in CASES if "@" not in each and not CASES[each].needs_examples
    ]:
        case, home = CASES[name], folder / name
        if tuning:
            typer.echo(run_tunery(name, seconds, folder))
        if tuning and peer and not ranges_in(case.dims):
            model = model_file(case, folder)
            typer.echo(run_peer(name, model, home / "log", seconds, home / "peer"))
        if "@" not in name:  # a case for one size is timed beside its range
            typer.echo("\n".join([HEAD, *compare(name, folder, rivals), ""]))


typer.run(main)
