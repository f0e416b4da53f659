"""The search worker: takes a job's lease, runs a slice, commits it."""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy.exc import OperationalError

from tunery.backends.base import ResolvedTarget
from tunery.backends.registry import backends
from tunery.core.errors import TuneryError, summary_of
from tunery.core.faults import MachineError
from tunery.core.jobs import Job
from tunery.core.results import Timing
from tunery.core.roofs import ROOF
from tunery.core.settings import Settings
from tunery.core.words import counted
from tunery.db.leases import Lease, LeaseLostError, SliceResult
from tunery.db.store import Store
from tunery.db.turns import JOBS_TAKING_TURNS
from tunery.db.workers import Beat
from tunery.measure.clocks import Load, Phase, splitting_time
from tunery.measure.measurer import MeasurerLostError
from tunery.sandbox.cpu_lock import cpu_lock
from tunery.sandbox.processes import AbortedError, ForkServerLostError
from tunery.workers.kernels import Context
from tunery.workers.learning import load_cost_model
from tunery.workers.model_job import ModelJob
from tunery.workers.processes import WorkerProcesses
from tunery.workers.roof_job import RoofJob
from tunery.workers.tasks import NoMeasurerError, require_measurer
from tunery.workers.workload_job import WorkloadJob

logger = logging.getLogger(__name__)

IDLE_SECONDS = 0.5
HEARTBEAT_SECONDS = 0.5
LOOK_SECONDS = 2.0
# Another worker may have parked a job just after this one saw its measurer come.
UNPARK_SECONDS = 30.0

JobInHand = WorkloadJob | ModelJob | RoofJob


class Worker:
    """Run `serve` or `run_job` on one thread; `stop` and `wake` may be called from any."""

    def __init__(
        self, store: Store, processes: WorkerProcesses, settings: Settings, guided: bool = True
    ) -> None:
        """Unless `guided`, the search has no cost model, as when gathering trials for one."""
        self._context = Context(store, processes, settings, guided)
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.token = f"{self.name} {uuid.uuid4().hex}"
        processes.attached.health = store.devices
        self._store = store
        self._settings = settings
        self._stopping = threading.Event()
        self._abort = processes.abort
        self._wake = threading.Event()
        self._processes = processes
        self._jobs: dict[str, JobInHand] = {}
        self._next_look = self._next_unpark = 0.0
        self._load = Load()
        self._job_in_hand: str | None = None

    def wake(self) -> None:
        """A job has been queued."""
        self._wake.set()

    def stop(self) -> None:
        """Drop the slice under way, and queue its job again."""
        self._stopping.set()
        self._abort.set()
        self._wake.set()

    def serve(self) -> None:
        """Give every job a slice in turn, until stopped."""
        leases = self._store.leases
        reporter = threading.Thread(target=self.keep_reporting, name="reporter", daemon=True)
        reporter.start()
        load_cost_model()
        with contextlib.suppress(AbortedError, TuneryError, ForkServerLostError):
            self._processes.measurer.device  # noqa: B018 (so that it is listed before any job)
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self.tidy()
                turns = (Lease(job_id, self.token) for job_id in leases.next_in_turn())
                if lease := next(filter(leases.take, turns), None):
                    with self._holding(lease):
                        self._slice(lease, may_wait=True)
                    continue
            except AbortedError:
                pass
            except ForkServerLostError:
                self._restart()
            except OperationalError:
                logger.exception("the store failed; trying again")
            self._wake.wait(IDLE_SECONDS)
        for job_id in self._jobs:
            if leases.take(lease := Lease(job_id, self.token)):
                leases.release(lease, requeue=True)
        reporter.join()

    def take_turn(self, job_id: str, turn: int) -> None:
        """One slice, unless that turn has been taken or another job now ranks higher.

        A job with 0 trials gets the slice instead, since its own message may be behind many.
        """
        leases, called = self._store.leases, Lease(job_id, self.token)
        instant = (Lease(each, self.token) for each in leases.next_in_turn(instant_only=True))
        if lease := next(filter(leases.take, instant), None):
            leases.uncall(job_id, turn)
        elif job_id in leases.next_in_turn() and leases.take(called, turn):
            lease = called
        else:
            return
        with self._holding(lease):
            self._slice(lease, may_wait=True)
        self.tidy()

    def tidy(self) -> None:
        """Between slices: forget finished jobs, and give parked ones a turn if a measurer came."""
        self._forget_finished()
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + LOOK_SECONDS
        self._store.uploads.sweep()
        attached = self._processes.attached
        untracked = attached.untracked()
        if attached.has_newcomer(untracked) or now > self._next_unpark:
            self._next_unpark = now + UNPARK_SECONDS
            self._store.leases.unpark_all()
        attached.meet_newcomers(untracked)

    def keep_reporting(self) -> None:
        """Keep this worker and its devices listed, until stopped. Run it on a thread of its own."""
        emulates = any(each.tunes_on_emulator and not each.emulator_lacks() for each in backends())
        while not self._stopping.is_set():
            with contextlib.suppress(OperationalError):
                self._report(emulates)
            self._stopping.wait(LOOK_SECONDS)
        with contextlib.suppress(OperationalError):
            self._store.workers.forget(self.name)

    def _report(self, emulates: bool) -> None:
        attached, measurer = self._processes.attached, self._processes.measurer
        # Asking would start TVM's server from this thread, so it waits to have been asked.
        attached.report(None if self._settings.tracker else vars(measurer).get("device"))
        loads = attached.loads | {socket.gethostname(): measurer.load}
        shares = {name: share for name, load in loads.items() if (share := load.share())}
        self._store.workers.beat(
            Beat(self.name, self._job_in_hand, self._load.share(), shares, emulates)
        )

    def run_job(self, job_id: str) -> None:
        """Run one job and no other, until it finishes or the worker is stopped."""
        lease = Lease(job_id, self.token)
        while self._unfinished(job_id):
            if not self._store.leases.take(lease):
                self._stopping.wait(IDLE_SECONDS / 5)
                continue
            with self._holding(lease):
                while self._unfinished(job_id):
                    self._slice(lease, may_wait=False)
        self._forget_finished()

    def _unfinished(self, job_id: str) -> bool:
        return not self._stopping.is_set() and bool(self._store.leases.unfinished([job_id]))

    @contextlib.contextmanager
    def _holding(self, lease: Lease) -> Iterator[None]:
        """Keep the lease alive, and abort the work as soon as it is lost."""
        done, died = threading.Event(), False

        def heartbeat() -> None:
            while not done.wait(min(HEARTBEAT_SECONDS, self._settings.lease_seconds / 4)):
                try:
                    self._store.leases.renew(lease)
                except LeaseLostError:
                    self._abort.set()
                except OperationalError:
                    logger.warning("job %s: its lease could not be renewed", lease.job_id)

        thread = threading.Thread(target=heartbeat, name="lease", daemon=True)
        thread.start()
        self._job_in_hand = lease.job_id
        try:
            yield
        except (AbortedError, LeaseLostError):
            pass
        except ForkServerLostError:
            logger.warning("job %s: the build processes have died", lease.job_id)
            died = True
            self._restart()
        finally:
            self._job_in_hand = None
            done.set()
            thread.join()
            self._abort.clear()
            if self._stopping.is_set():
                self._abort.set()
            self._store.leases.release(lease, requeue=self._stopping.is_set(), died=died)

    def _restart(self) -> None:
        self._jobs.clear()
        self._processes.restart()

    def _slice(self, lease: Lease, may_wait: bool) -> None:
        """Advance a job, or fail it: no job's trouble may stop the worker."""
        leases = self._store.leases
        try:
            return self._advance(lease)
        except MeasurerLostError:
            # The slice is dropped. The next one looks for a measurer again, and waits if need be.
            logger.warning("job %s: its measurer has gone", lease.job_id)
            if kept := self._jobs.pop(lease.job_id, None):
                kept.close()
            return None
        except NoMeasurerError as missing:
            set_aside = "; ".join(self._store.devices.why_set_aside(missing.kind))
            wanted = f"{missing} ({set_aside})" if set_aside else str(missing)
            if may_wait:
                logger.debug("job %s: waiting for %s", lease.job_id, wanted)
                return leases.park(lease, wanted)
            cause = f"target: it needs {wanted}"
            if not set_aside:
                cause += (
                    ", and none is attached; start tunery measurer on a machine with that device, "
                    "or ask for 0 trials"
                )
        except MachineError as error:
            cause = (
                f"{error} (on the worker {self.name})" if self._settings.redis_url else str(error)
            )
        except TuneryError as error:
            cause = str(error)
        except (AbortedError, LeaseLostError, ForkServerLostError, OperationalError):
            raise
        except Exception as error:
            logger.exception("job %s failed", lease.job_id)
            cause = f"internal error: {type(error).__name__}: {summary_of(error)}"
        logger.info("job %s: failed: %s", lease.job_id, cause)
        return leases.commit(lease, SliceResult(error=cause))

    def _advance(self, lease: Lease) -> None:
        """Run one slice of a job, and commit it. A job with trials holds the CPU meanwhile."""
        leases, start = self._store.leases, time.monotonic()
        job = self._store.jobs.get(lease.job_id)
        target = self._jobs[job.id].target if job.id in self._jobs else self._target_of(job)
        if job.trials != 0:
            require_measurer(target)
        if measurer := self._processes.measurer_for(target):
            measurer.refresh()
        times_here, asked_at = bool(measurer and measurer.shares_our_cpu), time.monotonic()

        def say_waiting() -> None:
            what = "the CPU" if times_here else "a turn to build on the worker's CPU"
            leases.set_waiting(lease, f"{what}, which another Tunery process is using")

        lock = cpu_lock(self._settings.cpu_lock, self._abort, say_waiting, shared=not times_here)
        with contextlib.nullcontext() if job.trials == 0 else lock, self._load.busy():
            start += time.monotonic() - asked_at
            try:
                with splitting_time() as split:
                    result = self._job(job, target).advance(lease, job, start)
            finally:
                if measurer:
                    measurer.release()
            waited_s = measurer.waited_s if measurer else 0
            split[Phase.MEASUREMENT] = max(0, split[Phase.MEASUREMENT] - waited_s)
            result = replace(result, seconds=time.monotonic() - start - waited_s, time_split=split)
            on_emulator = not measurer or measurer.device.timing == Timing.EMULATED
            leases.commit(lease, replace(result, on_emulator=on_emulator))
        if result.comparison:
            self._store.uploads.sweep()
        ending = result.error or ("finished" if result.finished else "goes on")
        done = counted(len(result.trials), "trial"), result.seconds, ending
        logger.info("job %s: %s in %.1f s; %s", job.id, *done)

    def _target_of(self, job: Job) -> ResolvedTarget:
        """A job stays on the model of device on which it has begun."""
        device = job.device if job.trials_done or job.workload["op"] == ROOF else None
        target = self._processes.resolve(
            job.target, (device.model or "", device.threads) if device else None
        )
        if (
            self._settings.tracker
            and target.backend.is_host
            and not target.attached
            and job.trials != 0
        ):
            target = replace(target, device=None)  # a fleet's workers do not time on their own CPUs
        if target.device is None and job.trials != 0 and device and device.model:
            wanted = f"a measurer with {device.model}, on which it has begun"
            raise NoMeasurerError(wanted, target.kind)
        return target

    def _job(self, job: Job, target: ResolvedTarget) -> JobInHand:
        """A job's state in memory, which is kept for the jobs that had the latest turns."""
        kinds: dict[str, type[JobInHand]] = {"model": ModelJob, ROOF: RoofJob}
        kind = kinds.get(job.workload["op"], WorkloadJob)
        kept = self._jobs.pop(job.id, None) or kind(job, target, self._context)
        if len(self._jobs) >= JOBS_TAKING_TURNS:
            self._jobs.pop(next(iter(self._jobs))).close()
        self._jobs[job.id] = kept
        return kept

    def _forget_finished(self) -> None:
        if self._jobs:
            for job_id in set(self._jobs) - self._store.leases.unfinished(list(self._jobs)):
                self._jobs.pop(job_id).close()
