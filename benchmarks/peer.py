"""Stock MetaSchedule on one case. Usage: python -m benchmarks.peer CASE TARGET TRIALS FOLDER.

Prints the clock and the best latency so far after each batch.
"""

import json
import sys
import time
import types
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

from benchmarks.suite import CASES


def blank_intrinsics() -> None:
    """Importing them takes over 30 s, which also runs out the stock builder's time limit."""
    sys.modules["tvm.s_tir.tensor_intrin"] = types.ModuleType("tvm.s_tir.tensor_intrin")


@tvm.ir.utils.derived_object
class Curve(ms.measure_callback.PyMeasureCallback):  # type: ignore[misc]
    def apply(self, _scheduler: Any, _task: int, _picks: Any, _builds: Any, runs: Any) -> None:
        times = [[float(each) for each in run.run_secs] for run in runs if run.run_secs]
        if times:
            best = min(sum(each) / len(each) for each in times)
            print("curve", json.dumps([time.time(), best]), flush=True)


def main(case: str, target: str, trials: str, folder: str) -> None:
    blank_intrinsics()
    ms.tune_tir(
        CASES[case].function(),
        tvm.target.Target(json.loads(target)),
        folder,
        max_trials_global=int(trials),
        builder=ms.builder.LocalBuilder(initializer=blank_intrinsics),
        measure_callbacks=[*ms.measure_callback.MeasureCallback.create("default"), Curve()],
        seed=1,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
