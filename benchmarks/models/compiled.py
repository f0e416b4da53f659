"""Times `tunery compile`'s result beside its source, both in ONNX Runtime.

Usage: python -m benchmarks.models.compiled CASE…
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.models.files import model_file
from benchmarks.models.runtimes import onnx_runtime
from benchmarks.models.suite import CASES
from benchmarks.timing import in_turns, started
from benchmarks.tuners import ENVIRONMENT, THREADS
from tunery.core.compiled import KERNELS_FILE, MODEL_FILE
from tunery.logs.log import LIBRARY_FILE

STARTS = 3
START_UP = """
import sys, onnxruntime
options = onnxruntime.SessionOptions()
for library in sys.argv[2:]:
    options.register_custom_ops_library(library)
onnxruntime.InferenceSession(sys.argv[1], options)
"""


def compile_case(name: str, model: Path, seconds: float, home: Path) -> str:
    """From an empty store."""
    case, start = CASES[name], time.monotonic()
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    words = [f"--dim={dimension}={size}" for dimension, size in case.dims.items()]
    for number, inputs in enumerate(case.inputs.values() if case.needs_examples else ()):
        np.savez(home / f"{number}.npz", **inputs())
        words.append(f"--inputs={home / f'{number}.npz'}")
    command = [sys.executable, "-m", "tunery", "compile", model, *words, f"--seconds={seconds}"]
    variables = ENVIRONMENT | {"TUNERY_HOME": str(home), "TUNERY_CACHE": str(home / "cache")}
    printed = subprocess.check_output([*command, "--json", "--out", home / "out"], env=variables)
    share = sum(part["share"] for part in json.loads(printed)["parts"])
    return f"{name}: {time.monotonic() - start:.0f} s, with {share:.0%} of its time compiled"


def start_up_seconds(*files: Path) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", START_UP, *files], check=True)
    return time.monotonic() - start


def main(
    names: Annotated[list[str], typer.Argument(help=", ".join(CASES))],
    seconds: Annotated[float, typer.Option(help="Tunery's budget.")] = 60,
    compiling: Annotated[bool, typer.Option(help="Without it, time the last run's.")] = True,
    folder: Annotated[Path, typer.Option(help="For the models.")] = Path("build/bench/models"),
) -> None:
    """A case's own library is timed too, if `benchmarks.models` has left one in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        case, home = CASES[name], folder / f"{name}-compiled"
        model, out = model_file(case, folder), home / "out"
        if compiling:
            typer.echo(compile_case(name, model, seconds, home))
        source = onnx_runtime(str(model), THREADS)
        outputs = {row: case.task(source, inputs()) for row, inputs in case.inputs.items()}
        np.savez(expected := home / "expected.npz", **outputs)
        del source
        sources = {
            "compiled": ("ONNX Runtime", out / MODEL_FILE),
            "source": ("ONNX Runtime", model),
        }
        if (library := folder / name / "log" / LIBRARY_FILE).exists():
            sources["library"] = "TVM", library
        commands = {
            title: ["benchmarks.models.contender", name, *map(str, (*each, THREADS, expected))]
            for title, each in sources.items()
        }
        with started(commands) as processes:
            for row in case.inputs:
                (_, own), *others = in_turns(processes, row).items()
                ratios = ((title, np.divide(times, own)) for title, times in others)
                listed = (
                    f"{np.median(x):.2f} ({min(x):.2f}-{max(x):.2f}) of the {t}" for t, x in ratios
                )
                typer.echo(f"  {row}: {statistics.median(own) * 1e3:.4g} ms, {', '.join(listed)}")
        files = [model], [out / MODEL_FILE, out.absolute() / KERNELS_FILE]
        starts = [[start_up_seconds(*each) for each in files] for _ in range(STARTS)]
        theirs, ours = np.median(starts, axis=0)
        typer.echo(f"  start-up: {ours:.2f} s against {theirs:.2f} s")


typer.run(main)
