"""Times a Hugging Face decoder's `generate()` with Tunery, with Inductor and eagerly, in turns."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import ROUNDS, SETTLE_SECONDS
from benchmarks.tuners import THREADS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A compiler turns a program into machine code. The hardest part of that work is"


def timed(generate: Callable[..., Any]) -> tuple[list[int], float, float]:
    """The tokens, the seconds until the first new one, and the seconds for all."""
    steps: list[float] = []

    def note(_: Any, scores: Any) -> Any:
        steps.append(time.perf_counter())
        return scores

    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    tokens = generate(logits_processor=[note])
    return tokens[0].tolist(), steps[0] - start, time.perf_counter() - start


def main(
    name: Annotated[str, typer.Argument(help="A decoder on the Hugging Face Hub.")] = SMOLLM2,
    cache: Annotated[str, typer.Option(help="dynamic or static.")] = "dynamic",
    tokens: Annotated[int, typer.Option(help="How many to generate.")] = 64,
    seconds: Annotated[float | None, typer.Option(help="Tunery's budget.")] = None,
    dynamic: Annotated[bool, typer.Option(help="Compile for varying sizes at once.")] = False,
    inductor: Annotated[bool, typer.Option(help="Time Inductor too.")] = True,
) -> None:
    torch.set_num_threads(THREADS)
    decoder = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    settings |= {"cache_implementation": cache, "pad_token_id": 0}
    settings |= AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    forwards = {"eager": decoder.forward}
    for backend in ("tunery", "inductor")[: 1 + inductor]:
        options = {"seconds": seconds} if backend == "tunery" else None
        forwards[backend] = torch.compile(
            decoder.forward, backend=backend, dynamic=dynamic or None, options=options
        )

    def run(side: str) -> tuple[list[int], float, float]:
        decoder.forward = forwards[side]
        return timed(lambda **more: decoder.generate(**settings, **more))

    with tempfile.TemporaryDirectory() as folder:
        for variable in ("TUNERY_HOME", "TUNERY_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[variable] = f"{folder}/{variable}"  # so that the first call finds nothing
        firsts = {}
        for side in forwards:
            torch._dynamo.pgo.reset_code_state()  # or it would know from another which sizes vary
            firsts[side] = run(side)
        times = np.array([[run(side)[2] for side in forwards] for _ in range(ROUNDS)])
    for (side, (made, to_first, to_last)), own in zip(firsts.items(), times.T, strict=True):
        ratios = times[:, 0] / own
        typer.echo(
            f"{side}: {tokens / np.median(own):.1f} tokens a second, {np.median(ratios):.2f} "
            f"({ratios.min():.2f}-{ratios.max():.2f}) of eager's speed; the first call took "
            f"{to_first:.1f} s to its first token and {to_last:.1f} s in all; "
            f"{'the same tokens as' if made == firsts['eager'][0] else 'OTHER TOKENS than'} eager"
        )


if __name__ == "__main__":
    typer.run(main)
