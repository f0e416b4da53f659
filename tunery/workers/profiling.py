"""What comes before a model's search, where its file is: building its first guess and timing that.

The model is also built without each of the passes that only usually pay, while there is time, and
the fastest build stands. Its profile then tells the search where the time goes.

That takes up to a quarter of the budget. A build must be 3% faster to replace the usual one. A
library of over 1.3 times the file's size gives way to a smaller one unless it is 5% faster.
"""

import contextlib
import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tunery.backends.base import ResolvedTarget
from tunery.core.errors import TuneryError
from tunery.core.results import Timing
from tunery.job_request import USUAL_TRIAL_SECONDS, JobRequest
from tunery.logs.log import Log
from tunery.sandbox.processes import ChildError
from tunery.sandbox.remote import remote_module
from tunery.workers.libraries import RACE_SECONDS, BrokenError, BuiltLog, Inputs, Libraries, unpack
from tunery.workloads.model import WINOGRAD, Model
from tunery.workloads.tir_json import TVM_VERSION

if TYPE_CHECKING:
    from tunery.workers.calls import model_builds
else:
    model_builds = remote_module("tunery.workers.calls.model_builds")

# The most of a budget that goes to other builds than the usual one.
CHOICES_SHARE = 0.25
# Another build must be this much faster, which is more than timing's noise.
MARGIN = 1.03
# A library this many times as large as its source must be this much faster than a smaller one.
LARGE_LIBRARY, LARGE_MARGIN = 1.3, 1.05
# The last build and its check take about so many builds, and so many runs at each tuned size.
LAST_BUILDS, CHECK_RUNS, CHECK_SECONDS = 1.2, 20, 4
# The check of a model in lower precision also loads the original, and several perturbed copies.
LOWERED_CHECK_BUILDS = 0.8


class Start(NamedTuple):
    request: JobRequest
    first_guess: BuiltLog | None = None


def profiled(
    libraries: Libraries,
    request: JobRequest,
    target: ResolvedTarget,
    folder: Path,
    started_at: float,
    say: Callable[[str], None],
) -> Start:
    """The request with a profile, and its first guess, built in `folder`.

    If that build fails, the request stays as it is, and the model's check finds the cause.
    """
    try:
        return _Profiler(libraries, request, target, folder, say).start(started_at)
    except (BrokenError, ChildError, TuneryError) as error:
        say(f"The search goes without a profile: {error!s:.200}")
        return Start(request)


class _Profiler:
    def __init__(
        self,
        libraries: Libraries,
        request: JobRequest,
        target: ResolvedTarget,
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        assert isinstance(request.workload, Model)
        self._libraries, self._request, self._model = libraries, request, request.workload
        self._target, self._folder, self._say = target, folder, say

    def start(self, started_at: float) -> Start:
        self._say("Building the first guess")
        before = time.monotonic()
        built = self._build([])
        build_s, inputs = time.monotonic() - before, self._libraries.sample_inputs()
        without, built = self._fastest(built, build_s, list(inputs.values()))

        self._say("Profiling the first guess")
        model, strict = self._model, self._request.strict or WINOGRAD in without
        if passes := [name for name in without if name != WINOGRAD]:
            model = self._libraries.ask(
                model_builds.extracted_without, model, self._request.target, passes
            )
        times, run_s = self._times_of(built, inputs)
        profile = self._libraries.ask(model_builds.profile_of, model, strict, times)
        later_s = LAST_BUILDS * build_s + CHECK_RUNS * run_s + CHECK_SECONDS
        later_s += LOWERED_CHECK_BUILDS * build_s if self._model.precision else 0
        reserved = time.monotonic() - started_at + later_s
        model = model.model_copy(update={"profile": profile, "reserved_seconds": reserved})
        return Start(self._request.model_copy(update={"workload": model, "strict": strict}), built)

    def _fastest(
        self, built: BuiltLog, build_s: float, inputs: Sequence[Inputs]
    ) -> tuple[list[str], BuiltLog]:
        """What the model is faster without, and that build."""
        without: list[str] = []
        spent = self._model.precision.seconds if self._model.precision else 0
        seconds = CHOICES_SHARE * self._seconds() - spent
        last_start = time.monotonic() + seconds - (2 * build_s + RACE_SECONDS)
        has_time = time.monotonic() < last_start
        for name in self._libraries.ask(model_builds.choices_of, self._model) if has_time else ():
            if time.monotonic() > last_start or (name == WINOGRAD and self._request.strict):
                continue
            self._say(f"Trying the model without {name.replace('_', ' ')}")
            with contextlib.suppress(BrokenError):
                other = self._build([*without, name])
                speed = self._libraries.speed_of(other, built, self._target.threads, inputs)
                is_smaller = self._is_large(built) and not self._is_large(other)
                if speed > (1 / LARGE_MARGIN if is_smaller else MARGIN):
                    built, other, without = other, built, [*without, name]
                shutil.rmtree(other.folder)
        return without, built

    def _seconds(self) -> float:
        budget = self._request.budget
        by_trials = budget.trials and budget.trials * USUAL_TRIAL_SECONDS
        return min(filter(None, [budget.time_limit(for_a_model=True), by_trials]))

    def _is_large(self, built: BuiltLog) -> bool:
        source = self._libraries.source.path
        return built.library.stat().st_size > LARGE_LIBRARY * source.stat().st_size

    def _build(self, without: Sequence[str]) -> BuiltLog:
        config, threads = json.loads(self._target.target), self._target.threads
        strict = self._request.strict or WINOGRAD in without
        log = Log(TVM_VERSION, config, None, threads, Timing.NONE, [], strict=strict).files()
        folder = self._folder / "-".join(["guess", *without])
        return self._libraries.build(unpack(log, folder, dims=self._model.dims, without=without))

    def _times_of(
        self, built: BuiltLog, inputs: Mapping[str, Inputs]
    ) -> tuple[dict[str, float], float]:
        """One call of each function, by the job's name for it, and one run at each size in all."""
        times, run_s = dict[str, float](), 0.0
        with self._libraries.loaded(built, self._target.threads) as library:
            for label, arrays in inputs.items():
                own, seconds = library.profile(arrays)
                times = own | times | {f"{name} at {label}": each for name, each in own.items()}
                run_s += seconds
        return times, run_s
