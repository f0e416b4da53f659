"""The two sides of a comparison. Each lives in a child process, where it may crash or hang."""

import functools
import json
import os
import pickle
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from tunery.compiler.build.packed_weights import PACKED
from tunery.compiler.build.single_function import as_model
from tunery.compiler.check.inputs import Example, InputsError, with_flags_turned
from tunery.compiler.check.library import Library
from tunery.compiler.check.relax_source import RelaxSource
from tunery.compiler.check.source import Reference as SourceReference
from tunery.compiler.check.source import Runner, Source, Timed
from tunery.compiler.passes.ranges import with_dims
from tunery.compiler.runtime.run_model import load_library
from tunery.core.comparison import UnlinkableError
from tunery.core.errors import InvalidError, summary_of
from tunery.logs.log import LIBRARY_FILE
from tunery.measure.timing import pin_threads, typical
from tunery.measure.turns import median_seconds
from tunery.models.onnx_files import onnx_source
from tunery.models.source_files import SourceFile
from tunery.models.torch_source import TorchSource
from tunery.tvm_compat.runtime import use_threads
from tunery.workloads.tensors import Array

PATHS_FILE = "paths.pickle"  # beside a library
LONG_SECONDS = 2
PROFILE_SECONDS = 0.15
# What a build adds to the name of a function.
_SUFFIXES = re.compile(f"({PACKED})?(_checked_*)?$")


def open_source(file: SourceFile, cpu_target: str) -> Source:
    if file.format == "onnx":
        return onnx_source(file)
    if file.format == "program":
        if sys.modules.get("torch", sys) is None:  # hidden from TVM
            del sys.modules["torch"]
        import torch

        torch.set_num_threads(int(os.environ.get("TVM_NUM_THREADS", 1)))
        return TorchSource(torch.export.load(file.path), file.dims)
    loaded = tvm.ir.load_json(file.path.read_text("utf-8"))
    module = with_dims(as_model(loaded) if file.format == "function" else loaded, file.dims)
    return RelaxSource(module, tvm.target.Target(json.loads(cpu_target)))


class _LongRuns(dict[str, float]):
    """The times of the check's runs that took so long that another would tell no more."""

    def noting(self, run: Runner, inputs: Sequence[Array]) -> list[Array]:
        start, outputs = time.perf_counter(), run(inputs)
        seconds, shapes = time.perf_counter() - start, str([each.shape for each in inputs])
        # The very first run also pays for loading the weights.
        self[shapes] = min(seconds, self.get(shapes, seconds)) if self else 0
        return outputs

    def time_of(self, inputs: Sequence[Array]) -> float | None:
        seconds = self.get(str([each.shape for each in inputs]), 0)
        return seconds if seconds > LONG_SECONDS else None


class Reference(SourceReference):
    """The user's model, run and timed without Tunery."""

    def __init__(self, file: SourceFile, cpu_target: str, threads: int) -> None:
        use_threads(threads)
        super().__init__(open_source(file, cpu_target), threads)
        self._checked_runs = _LongRuns()

    def load(self, operators: int | None) -> None:
        super().load(operators)
        run = self._run
        self._run = lambda inputs: self._checked_runs.noting(run, inputs)

    @functools.cached_property
    def _timed(self) -> Timed:
        if timed := self._whole.timed(self._threads):
            self._checked_runs.clear()
        pin_threads()
        return timed or (lambda inputs: lambda: self._run(inputs))

    def examples(self, paths: Sequence[Path]) -> list[Example]:
        try:
            return super().examples(paths)
        except InputsError as error:
            raise InvalidError(str(error), "inputs") from None

    def time(self, inputs: Sequence[Array]) -> float:
        self._perturbed.clear()
        infer = self._timed(inputs)
        return self._checked_runs.time_of(inputs) or median_seconds(infer)

    def cpu_seconds(self) -> float:
        return time.process_time()


class Candidate(Library):
    """A library that has been built in a log's folder, loaded as users load it."""

    def __init__(self, log: Path, threads: int) -> None:
        try:
            library = load_library(log / LIBRARY_FILE)
        except Exception as error:
            raise UnlinkableError(f"this machine cannot load it: {summary_of(error)}") from None
        super().__init__(library, pickle.loads((log / PATHS_FILE).read_bytes()), threads)
        self._checked_runs = _LongRuns()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._checked_runs.noting(super().run, inputs)

    def profile(self, inputs: Sequence[Array]) -> tuple[dict[str, float], float]:
        """The time of one call of each function that these inputs reach, and of the whole model."""
        calls, start = defaultdict[str, list[float]](list), 0.0

        def note(_: Any, name: str, is_before: bool, *rest: Any) -> None:
            nonlocal start
            if not is_before:
                calls[name].append(time.perf_counter() - start)
            start = time.perf_counter()

        for each in (*with_flags_turned(inputs), inputs):
            whole_s, deadline = self.time(each), time.perf_counter() + PROFILE_SECONDS
            self.run_watched(each, note)
            while time.perf_counter() < deadline:
                self.run_watched(each, note)
        return {_SUFFIXES.sub("", name): typical(times) for name, times in calls.items()}, whole_s

    def time(self, inputs: Sequence[Array]) -> float:
        """As users call it, but with the inputs and the outputs on the device."""
        model = self.model
        tensors = list(map(model.tensor, model.inputs, inputs))
        return self._checked_runs.time_of(inputs) or median_seconds(
            lambda: model.engines.run(lambda vm: (vm[model.entry](*tensors), model.device.sync()))
        )

    def cpu_seconds(self) -> float:
        return time.process_time()
