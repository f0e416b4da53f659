"""The two places where `tunery tune` can run a job."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Protocol

from tunery.errors import TuneryError, summary_of
from tunery.jobs import Job, JobRequest
from tunery.settings import Settings
from tunery.workers.workshop import Workshop

POLL_SECONDS = 0.1


class Run(Protocol):
    job: Job  # as it was at the start
    resumed: bool
    after_interrupt: str

    def follow(self) -> Iterator[Job]: ...

    def stop(self) -> Job: ...

    def log_files(self) -> dict[str, str]: ...


class EmbeddedRun:
    after_interrupt = "Run the same command again, or tunery serve, and the job goes on."

    def __init__(
        self, request: JobRequest, settings: Settings, stack: contextlib.ExitStack
    ) -> None:
        request.check_size(settings.max_tensor_bytes)
        workshop = stack.enter_context(contextlib.closing(Workshop(settings)))
        # These take a second to import, which TVM spends loading on another core.
        from tunery.db.store import Store
        from tunery.workers.worker import Worker

        self._store = stack.enter_context(contextlib.closing(Store(settings)))
        self._worker = Worker(self._store, workshop, settings)
        twin = self._store.jobs.unfinished_twin(request)
        self.resumed = twin is not None
        self.job = twin or self._store.jobs.submit(request, self._worker.token)
        self._failure: Exception | None = None
        self._done = threading.Event()
        threading.Thread(target=self._work, name="worker", daemon=True).start()
        stack.callback(self.stop)

    def _work(self) -> None:
        try:
            self._worker.run_job(self.job.id)
        except Exception as error:
            self._failure = error
        finally:
            self._done.set()

    def follow(self) -> Iterator[Job]:
        while not self._done.wait(POLL_SECONDS):
            yield self._store.jobs.get(self.job.id)
        if self._failure:
            cause = summary_of(getattr(self._failure, "orig", self._failure))
            raise TuneryError(f"the worker stopped: {cause}. {self.after_interrupt}")

    def stop(self) -> Job:
        self._worker.stop()
        self._done.wait()
        return self._store.jobs.get(self.job.id)

    def log_files(self) -> dict[str, str]:
        return self._store.records.job_log(self.job.id).files()


class RemoteRun:
    after_interrupt = "The job goes on at the server."
    resumed = False

    def __init__(
        self, request: JobRequest, settings: Settings, url: str, stack: contextlib.ExitStack
    ) -> None:
        from tunery.client import Client

        token = settings.token.get_secret_value() if settings.token else None
        self._client = stack.enter_context(contextlib.closing(Client(url, token)))
        self.job = self._client.submit(request)

    def follow(self) -> Iterator[Job]:
        return self._client.follow(self.job.id)

    def stop(self) -> Job:
        return self._client.job(self.job.id)

    def log_files(self) -> dict[str, str]:
        return self._client.log_files(self.job.id)
