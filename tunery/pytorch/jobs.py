"""Tuning a Relax module, and loading its library once that has agreed with eager PyTorch."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tunery.cli.report import plain_console
from tunery.cli.runs import runner_for
from tunery.compiler.build.build_model import Plan
from tunery.compiler.dimensions import Range
from tunery.compiler.passes.ranges import with_ranges
from tunery.compiler.runtime.run_model import Model, load
from tunery.core.comparison import Comparison, Outcome
from tunery.core.errors import TuneryError
from tunery.core.jobs import JobState
from tunery.core.problems import validated
from tunery.core.settings import Settings
from tunery.core.targets import HOST_CPU
from tunery.core.words import counted
from tunery.job_request import Budget, JobRequest
from tunery.logs.log import LIBRARY_FILE
from tunery.models.extraction import from_relax
from tunery.models.options import ModelOptions
from tunery.workers.libraries import unpack
from tunery.workers.processes import WorkerProcesses
from tunery.workloads.model import PYTORCH_PROGRAM


class Options(Budget):
    server: str | None = None
    freezing: bool = False


@dataclass
class Tuner:
    """Builds one part. Only its first build searches, with a share of the budget that is left."""

    options: Options
    spent: dict[str, float]  # trials and seconds, by all the module's graphs
    share: float

    def built_and_checked(
        self, module: Any, ranges: Mapping[str, Range], check: Callable[[Model, Plan], str | None]
    ) -> Model:
        """Raises TuneryError if `check` finds a fault."""
        module["main"] = with_ranges(module["main"], ranges)
        dims = {name: str(each) for name, each in ranges.items()}
        model = from_relax(module, PYTORCH_PROGRAM, HOST_CPU, ModelOptions())
        # The budget is all for the search, since the build and the check are needed anyway.
        model = model.model_copy(update={"dims": dims, "reserved_seconds": 0})
        request = validated(JobRequest, {"workload": model, **self._budget()})
        settings, status = Settings(), plain_console(stderr=True)
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            processes = stack.enter_context(contextlib.closing(WorkerProcesses(settings)))
            runner = runner_for(self.options.server, settings, processes, stack)
            job, _ = runner.start(request, lambda same: same)
            verb = "building" if request.trials == 0 else "tuning"
            functions = counted(len(model.functions), "function")
            status.print(f"Tunery is {verb} a graph of {functions} (job {job.id})")
            for _ in runner.follow(job):
                pass
            runner.stop()
            job = runner.gateway.job(job.id)
            self.spent["trials"] += job.trials_done
            self.spent["seconds"] += job.seconds_used
            if job.state != JobState.SUCCEEDED:
                raise TuneryError(f"job {job.id} did not succeed: {job.error or job.state}")
            log = unpack(runner.gateway.log_of_jobs([job.id], 1), folder / "log")
            with warnings.catch_warnings(action="ignore"):
                (plan := Plan(module, log)).write(log / LIBRARY_FILE, check=False)
            fault = check(built := load(log / LIBRARY_FILE), plan)
            comparison = Comparison(
                outcome=Outcome.FAILED if fault else Outcome.AGREES,
                reason=fault,
                source=f"PyTorch {torch.__version__} (eager)",
                inputs="the inputs of a call",
                fingerprint=plan.fingerprint(),
            )
            runner.gateway.add_comparison(job.id, comparison)
        if fault:
            raise TuneryError(f"the build of job {job.id} disagrees with eager PyTorch: {fault}")
        status.print("The built graph agrees with eager PyTorch")
        return built

    def _budget(self) -> dict[str, int]:
        share, self.share = self.share, 0
        given = self.options.model_dump(include=set(self.spent), exclude_none=True)
        own = {name: round((amount - self.spent[name]) * share) for name, amount in given.items()}
        return own if min(own.values(), default=0) > 0 else {"trials": 0}
