"""Finding the mistakes that only TVM can see, before a request becomes a job."""

import functools
import threading

from tunery.backends.base import ResolvedTarget
from tunery.backends.targets import parse_target
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.faults import raise_if_machine_fault
from tunery.core.settings import Settings
from tunery.core.targets import HOST_CPU, TargetSpec, target_text
from tunery.sandbox.processes import ForkServerLostError
from tunery.workers.processes import WorkerProcesses
from tunery.workers.tasks import check_buildable, check_target
from tunery.workloads.catalog import Submission
from tunery.workloads.tir import TirFunction

KEPT_TARGETS = 256


class Admission:
    """Its processes start with the first request that needs TVM, and stay for the next.

    A check takes milliseconds, so it does not wait for the CPU as other work does.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._processes: WorkerProcesses | None = None
        self._resolved = functools.lru_cache(KEPT_TARGETS)(self._resolve)

    def close(self) -> None:
        with self._lock:
            processes, self._processes = self._processes, None
        if processes:
            processes.close()

    def check(self, target: TargetSpec, workload: Submission | None = None) -> None:
        """Raise the error with which the job would fail at its start, on any worker."""
        if target == HOST_CPU and not isinstance(workload, TirFunction):
            return
        try:
            resolved = self._resolved(target_text(target))
            if isinstance(workload, TirFunction):
                check_buildable(self._started().load(workload, resolved.backend), resolved)
        except InvalidError as error:
            raise_if_machine_fault(error)
            raise
        except ForkServerLostError:
            self.close()
            raise TuneryError("the process that checks requests has died; try again") from None

    def _resolve(self, target: str) -> ResolvedTarget:
        check_target(resolved := self._started().resolve_without_devices(parse_target(target)))
        return resolved

    def _started(self) -> WorkerProcesses:
        with self._lock:
            self._processes = self._processes or WorkerProcesses(self._settings)
            return self._processes
