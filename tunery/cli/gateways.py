"""The two places that the commands can ask: the store on this machine, or a server."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tunery.client import Client, job_path, unzipped
from tunery.core.comparison import Comparison
from tunery.core.compiled import CompileReport
from tunery.core.jobs import Job, JobState
from tunery.core.results import Timing
from tunery.core.settings import Settings
from tunery.core.targets import TargetSpec, target_text
from tunery.imports.folder import read_folder
from tunery.imports.report import ImportReport
from tunery.workers.tvm_tasks import TvmTasks

POLL_SECONDS = 0.5

Files = Mapping[str, str | bytes]


class Gateway(Protocol):
    def close(self) -> None: ...

    def job(self, job: str) -> Job: ...

    def jobs(self, state: str | None, limit: int) -> list[Job]: ...

    def cancel(self, job: str) -> Job: ...

    def follow(self, job: str) -> Iterator[Job]: ...

    def add_comparison(self, job: str, comparison: Comparison) -> Job:
        """The job with this comparison, also where the store keeps an earlier one."""

    def add_compiled(self, job: str, report: CompileReport) -> None: ...

    def import_folder(self, folder: Path, target: TargetSpec | None) -> ImportReport: ...

    def log_of_jobs(self, jobs: Sequence[str], top: int) -> Files: ...

    def log_of_target(
        self, target: TargetSpec, timing: Timing, device: str | None, threads: int | None, top: int
    ) -> Files: ...

    def kernel_files(self, job: str, function: str | None) -> Files: ...


class RemoteGateway(Client):
    _URL_FIELD = "--server"

    def add_comparison(self, job: str, comparison: Comparison) -> Job:
        return self._add_comparison(job, comparison)

    def add_compiled(self, job: str, report: CompileReport) -> None:
        self._server.send("PUT", f"{job_path(job)}/compiled", json=report.model_dump(mode="json"))

    def log_of_jobs(self, jobs: Sequence[str], top: int) -> Files:
        return self._log_files(jobs, top)

    def log_of_target(
        self, target: TargetSpec, timing: Timing, device: str | None, threads: int | None, top: int
    ) -> Files:
        query = {"target": target_text(target), "timing": timing, "device": device}
        return unzipped(
            self._server.send("GET", "v1/logs", query | {"threads": threads, "top": top})
        )

    def kernel_files(self, job: str, function: str | None) -> Files:
        return unzipped(self._server.send("GET", f"{job_path(job)}/kernel", {"function": function}))


class LocalGateway:
    def __init__(self, settings: Settings) -> None:
        from tunery.db.store import Store

        self.store = Store(settings)
        self._tvm_tasks = TvmTasks(settings)

    def close(self) -> None:
        self.store.close()

    def job(self, job: str) -> Job:
        return self.store.jobs.get(job)

    def jobs(self, state: str | None, limit: int) -> list[Job]:
        return self.store.jobs.newest(JobState(state) if state else None, limit, before=None)

    def cancel(self, job: str) -> Job:
        cancelled = self.store.jobs.cancel(job)
        self.store.uploads.sweep()
        return cancelled

    def add_comparison(self, job: str, comparison: Comparison) -> Job:
        self.store.comparisons.add(job, comparison)
        return self.job(job).model_copy(update={"comparison": comparison})

    def add_compiled(self, job: str, report: CompileReport) -> None:
        self.store.comparisons.add_compiled(job, report)

    def follow(self, job: str) -> Iterator[Job]:
        while not (update := self.job(job)).state.finished:
            yield update
            time.sleep(POLL_SECONDS)
        yield update

    def import_folder(self, folder: Path, target: TargetSpec | None) -> ImportReport:
        from tunery.imports.importer import import_folder

        return import_folder(self._tvm_tasks, self.store, read_folder(folder), target)

    def log_of_jobs(self, jobs: Sequence[str], top: int) -> Files:
        return self.store.records.log(self.store.records.of_jobs(jobs, top)).files()

    def log_of_target(
        self, target: TargetSpec, timing: Timing, device: str | None, threads: int | None, top: int
    ) -> Files:
        records = self.store.records
        return records.log(records.of_target(target, timing, device, threads, top)).files()

    def kernel_files(self, job: str, function: str | None) -> Files:
        records = self.store.records
        return self._tvm_tasks.kernel_files(records.log(records.of_function(job, function)))


def open_gateway(settings: Settings, server: str | None) -> contextlib.closing[Gateway]:
    return contextlib.closing(RemoteGateway(server) if server else LocalGateway(settings))
