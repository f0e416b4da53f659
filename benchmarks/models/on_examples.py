"""One contender in a process of its own. For each line it gives its mean time on some examples.

Usage: python -m benchmarks.models.on_examples RUNTIME SOURCE THREADS EXAMPLE.npz...
"""

import sys

import numpy as np

from benchmarks.calls import median_call
from benchmarks.models.contender import ROUND_SECONDS, WARM_UP_SECONDS
from benchmarks.models.runtimes import RUNTIMES
from tunery.measure.timing import pin_threads


def main(runtime: str, source: str, threads: str, *files: str) -> None:
    infer, examples = RUNTIMES[runtime](source, int(threads)), [dict(np.load(x)) for x in files]

    def run_all() -> None:
        for example in examples:
            infer(example)

    run_all()
    if runtime == "ONNX Runtime":
        pin_threads()
    print("ready", flush=True)
    for _ in sys.stdin:
        median_call(run_all, WARM_UP_SECONDS, least_calls=1)
        print(median_call(run_all, ROUND_SECONDS, least_calls=1) / len(examples), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
