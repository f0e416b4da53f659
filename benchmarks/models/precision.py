"""Float32 models under a bound on the error, beside the runtimes and ONNX Runtime's quantisers.

The sentences are from Python's own reference manual, and the photographs come with scikit-image.
Speeds and errors are taken on those that no calibration and no search has seen.
"""

import importlib.util
import re
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks.models.runtimes import RUNTIMES
from benchmarks.models.suite import CASES, MINILM, Arrays
from benchmarks.timing import in_turns, started
from benchmarks.tuners import THREADS, tune
from tunery.compiler.check.bound import relative_error
from tunery.logs.log import LIBRARY_FILE

GIVEN, SENTENCES, MOST_TOKENS = 8, 32, 128
PHOTOGRAPHS = """
    astronaut.png coffee.png chelsea.png rocket.jpg motorcycle_left.png camera.png ihc.png grass.png
    hubble_deep_field.jpg retina.jpg gravel.png brick.png coins.png cell.png clock_motion.png
    moon.png page.png text.png
""".split()  # noqa: SIM905
SIDE, MEANS, DEVIATIONS = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
COLUMNS = "Model", "Runtime", "Latency", "Tunery's speed over it", "Mean error", "Worst error"


def sentences() -> list[Arrays]:
    """The shortest and the longest come first, so that the examples give the whole range."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    prose = sorted(each for each in paragraphs if re.fullmatch(r"[A-Z][a-z]+ .{80,}\.", each))
    drawn = np.random.default_rng(0).choice(prose, SENTENCES, replace=False)
    rows = [np.array([tokenizer.encode(str(each)).ids]) for each in drawn]
    ends = min(rows, key=np.size), max(rows, key=np.size)
    rows.sort(key=lambda ids: all(ids is not end for end in ends))
    return [{"input_ids": x, "attention_mask": 0 * x + 1, "token_type_ids": 0 * x} for x in rows]


def photographs() -> list[Arrays]:
    from PIL import Image, ImageOps

    if not (package := importlib.util.find_spec("skimage")):
        raise SystemExit("The photographs come with scikit-image, so install that.")
    folder = Path(str(package.origin)).with_name("data")
    images = (
        ImageOps.fit(Image.open(folder / x).convert("RGB"), (SIDE, SIDE)) for x in PHOTOGRAPHS
    )
    scaled = ((np.asarray(each) / 255 - MEANS) / DEVIATIONS for each in images)
    return [{"pixel_values": x.transpose(2, 0, 1)[None].astype("float32", "C")} for x in scaled]


def dynamic(model: Path, out: Path, examples: list[Arrays]) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(model, out, per_channel=True, reduce_range=not _has_vnni())


def static(model: Path, out: Path, examples: list[Arrays]) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    left = iter(examples)
    options = {"per_channel": True, "reduce_range": not _has_vnni()}
    reader = SimpleNamespace(get_next=lambda: next(left, None))
    quantize_static(model, out, reader, activation_type=QuantType.QUInt8, **options)


def _has_vnni() -> bool:
    """Without it ONNX Runtime's sums saturate, so its manual advises weights of 7 bits."""
    return "vnni" in Path("/proc/cpuinfo").read_text()


class Task(NamedTuple):
    inputs: Callable[[], list[Arrays]]
    quantiser: Callable[[Path, Path, list[Arrays]], None]


TASKS = {"minilm": Task(sentences, dynamic), "resnet50": Task(photographs, static)}


def run_tunery(model: Path, given: list[Path], home: Path, *budget: object) -> str:
    start, inputs = time.monotonic(), [f"--inputs={path}" for path in given]
    job, _ = tune(home, model, *inputs, *budget, "--out", home / "log")
    found = job["comparison"]["precision"]
    layers = list(found["layers"].values())
    counts = ", ".join(f"{layers.count(name)} in {name}" for name in sorted(set(layers)))
    seconds = time.monotonic() - start
    return f"{job['title']}: {seconds:.0f} s; layers: {counts}; error seen: {found['error']:.3f}"


def compare(name: str, model: Path, home: Path, unseen: list[Path]) -> Iterator[str]:
    quantiser = f"ONNX Runtime, quantize_{TASKS[name].quantiser.__name__}"
    sources = {"Tunery": ("TVM", home / "log" / LIBRARY_FILE)}
    sources |= {f"{each}, float32": (each, model) for each in ("ONNX Runtime", "OpenVINO")}
    sources[quantiser] = "ONNX Runtime", home / "quantised.onnx"
    outputs = {}
    for title, (runtime, path) in sources.items():
        infer = RUNTIMES[runtime](str(path), THREADS)
        outputs[title] = [np.array(*infer(dict(np.load(each))).values()) for each in unseen]
        del infer
    commands = {
        title: ["benchmarks.models.on_examples", *map(str, (*each, THREADS, *unseen))]
        for title, each in sources.items()
    }
    with started(commands) as processes:
        times = in_turns(processes)
    for title, rounds in times.items():
        errors = list(map(relative_error, outputs[title], outputs["ONNX Runtime, float32"]))
        ratios = np.divide(rounds, times["Tunery"])
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f}-{ratios.max():.2f})"
        cells = (
            name,
            title,
            f"{statistics.median(rounds) * 1e3:.4g} ms",
            ratio * (title != "Tunery"),
        )
        yield f"| {' | '.join(cells)} | {np.mean(errors):.3f} | {max(errors):.3f} |"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(TASKS))] = None,
    max_error: float = 0.05,
    seconds: Annotated[float, typer.Option(help="Tunery's budget.")] = 60,
    tuning: Annotated[bool, typer.Option(help="Without it, time the last run's builds.")] = True,
    folder: Annotated[Path, typer.Option(help="For models and logs.")] = Path("build/bench/models"),
) -> None:
    """Tune each model from an empty store. `python -m benchmarks.models` writes their files."""
    for name in names or TASKS:
        model, home = folder / f"{CASES[name].model}.onnx", folder / f"{name}-precision"
        if not model.exists():
            raise SystemExit(f"{model} is missing. Run: python -m benchmarks.models {name}")
        examples = TASKS[name].inputs()
        paths = [home / f"{place}.npz" for place in range(len(examples))]
        if tuning:
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            for path, example in zip(paths, examples, strict=True):
                np.savez(path, **example)
            budget = "--max-error", max_error, "--seconds", seconds
            typer.echo(run_tunery(model, paths[:GIVEN], home, *budget))
            TASKS[name].quantiser(model, home / "quantised.onnx", examples[:GIVEN])
        head = f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|"
        typer.echo("\n".join([head, *compare(name, model, home, paths[GIVEN:]), ""]))


if __name__ == "__main__":
    typer.run(main)
