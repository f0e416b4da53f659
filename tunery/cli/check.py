"""Comparing a built model with the user's file, which stays on this machine."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tunery.cli.files import existing
from tunery.cli.gateways import Gateway
from tunery.core.errors import InvalidError
from tunery.core.jobs import Job
from tunery.models.source_files import SourceFile, varying_source
from tunery.workers.comparing import Options
from tunery.workers.tvm_tasks import TvmTasks
from tunery.workloads.model import Model

FORMATS = {".onnx": "onnx", ".py": "script"}


@dataclass(frozen=True)
class ModelFile:
    """A model's file as the user named it, and any .npz files of inputs."""

    path: Path
    inputs: Sequence[Path]

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.path.suffix.lower())

    def check(
        self, gateway: Gateway, job: Job, tasks: TvmTasks, options: Options, place: int = 0
    ) -> Job:
        """Store the comparison with the job. `place` counts the Relax modules of a script."""
        job.check_comparable()
        if self.format is None:
            raise InvalidError("should be an ONNX model or a TVMScript file", str(self.path))
        source = SourceFile(existing(self.path), self.format, job.workload["dims"], place)
        log, options = gateway.log_of_jobs([job.id], 1), replace(options, inputs=self.inputs)
        return gateway.add_comparison(job.id, tasks.compare(source, log, options))


def check_varying_function(
    gateway: Gateway, job: Job, model: Model, tasks: TvmTasks, options: Options
) -> Job:
    with tempfile.TemporaryDirectory() as folder:
        source, log = varying_source(model, Path(folder)), gateway.log_of_jobs([job.id], 1)
        return gateway.add_comparison(job.id, tasks.compare(source, log, options))
