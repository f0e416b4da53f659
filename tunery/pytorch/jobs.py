"""Tuning an exported program, and loading the library that has agreed with eager PyTorch."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tunery.cli.report import plain_console, speed_lines
from tunery.cli.runs import runner_for
from tunery.compiler.dimensions import Dims
from tunery.compiler.runtime.run_model import Model, load
from tunery.core.comparison import Outcome
from tunery.core.errors import TuneryError
from tunery.core.jobs import JobState
from tunery.core.problems import validated
from tunery.core.settings import Settings
from tunery.core.targets import HOST_CPU
from tunery.core.words import counted
from tunery.job_request import Budget, JobRequest
from tunery.logs.log import LIBRARY_FILE
from tunery.models.extraction import from_relax, source_file_of
from tunery.models.options import ModelOptions
from tunery.models.torch_programs import NAME, module_of
from tunery.models.torch_source import as_array
from tunery.workers.comparing import Options
from tunery.workers.processes import WorkerProcesses
from tunery.workers.tvm_tasks import TvmTasks


def built_and_checked(program: Any, given: Dims, budget: Budget, server: str | None) -> Model:
    """Raises TuneryError unless it has given eager's results."""
    module, dims = module_of(program, given)
    model = from_relax(module, NAME, HOST_CPU, ModelOptions(dims))
    request = validated(JobRequest, {"workload": model, **budget.model_dump()})
    settings, status = Settings(), plain_console(stderr=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = stack.enter_context(contextlib.closing(WorkerProcesses(settings)))
        runner = runner_for(server, settings, processes, stack)
        job, _ = runner.start(request, lambda same: same)
        functions = counted(len(model.functions), "function")
        status.print(f"Tunery is tuning a graph of {functions} (job {job.id})")
        for _ in runner.follow(job):
            pass
        runner.stop()
        if (job := runner.gateway.job(job.id)).state != JobState.SUCCEEDED:
            raise TuneryError(f"job {job.id} did not succeed: {job.error or job.state}")
        log, inputs = runner.gateway.log_of_jobs([job.id], 1), folder / "inputs.npz"
        np.savez(inputs, *map(as_array, program.example_inputs[0]))
        source, library = source_file_of(program, dims, folder), folder / LIBRARY_FILE
        tasks = TvmTasks(settings, processes, waits=budget.trials != 0)
        comparison = tasks.compare(source, log, Options([inputs], library))
        runner.gateway.add_comparison(job.id, comparison)
        if comparison.outcome != Outcome.AGREES:
            raise TuneryError(f"the check of job {job.id} did not pass: {comparison.reason}")
        status.print("The tuned graph agrees with eager PyTorch")
        for line in speed_lines(comparison):
            status.print(f"  {line}")
        return load(library)
