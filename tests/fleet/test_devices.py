"""One job on several devices, which are simulated: see `benchmarks.fleet.simulated`."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.fleet.composed import ROOT
from tests.fleet.servers import Part, free_port
from tests.support import PATIENCE_SECONDS, SMALL_MATMUL, TUNERY, request, wait_until
from tunery.core.settings import Settings
from tunery.db.devices import FAILURES_ALLOWED
from tunery.db.workers import Beat
from tunery.measure import rpc_client
from tunery.measure.clients import AttachedMeasurer
from tunery.measure.measure_queue import MeasureQueue
from tunery.measure.tracker import Tracker
from tunery.workers import attached
from tunery.workers.builder import Builder
from tunery.workers.processes import WorkerProcesses
from tunery.workers.worker import Worker

pytestmark = pytest.mark.slow

KEY = "a-key-of-enough-length"
NAMES = "a", "b", "c"


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("devices"), free_port()
    variables = os.environ | {"TUNERY_TRACKER": f"127.0.0.1:{port}", "TUNERY_MEASURER_KEY": KEY}
    with contextlib.ExitStack() as stack:

        def start(name, ready, *command):
            (folder / name).mkdir()
            # The kernel may hang up on a whole process group if one of its members is stopped.
            options = {"env": variables, "cwd": ROOT, "start_new_session": True}
            part = Part(command, folder / name / "output", ready, **options)
            return stack.enter_context(contextlib.closing(part))

        start("tracker", "Tracking", *TUNERY, "tracker", "--port", port)
        simulated = sys.executable, "-m", "benchmarks.fleet.simulated", 0.25
        parts = {n: start(n, "listed on", *simulated, folder / n, "--name", n) for n in NAMES}
        for part in parts.values():
            part.await_ready()
        yield SimpleNamespace(folder=folder, tracker=("127.0.0.1", port), parts=parts)


@pytest.fixture
def settings(tmp_path, devices):
    for name, file in itertools.product(NAMES, ("slow", "broken")):
        (devices.folder / name / file).unlink(missing_ok=True)
    return Settings(home=tmp_path, tracker=devices.tracker, measurer_key=KEY, slice_seconds=0.5)


@pytest.fixture
def processes(settings):
    with contextlib.closing(WorkerProcesses(settings)) as processes:
        yield processes


def tune(store, processes, settings, trials, rows=37):
    worker = Worker(store, processes, settings)
    processes.attached.report()
    worker.run_job(
        job_id := store.jobs.submit(request(SMALL_MATMUL | {"m": rows}, trials=trials)).id
    )
    job = store.jobs.get(job_id)
    assert (job.state, job.trials_done, job.best.verified) == ("succeeded", trials, True)
    assert not [
        trial for trial in store.jobs.trials(job_id, 99) if trial.status in ("wrong", "crashed")
    ]
    processes.attached.report()
    return {device.name: device for device in store.devices.all()}


def test_a_job_uses_every_device_at_once_and_builds_meanwhile(
    store, processes, settings, monkeypatch
):
    """No timing may end until all three have begun, and the third is built after the others."""
    measure, busy, all_busy = AttachedMeasurer.measure, set(), threading.Event()

    def held(self, cases, limit, binary, baseline):
        if any(rounds.values()):  # the first round has no baseline, and is one batch
            busy.add(self.address)
            if len(busy) == len(NAMES):
                all_busy.set()
            assert all_busy.wait(PATIENCE_SECONDS)
        return measure(self, cases, limit, binary, baseline)

    def build_once_a_device_is_busy(self, traces, link=True):
        if queued:
            wait_until(lambda: busy)
        return build(self, traces, link)

    def noting(self, built):
        queued.extend(built if rounds.setdefault(self, bool(self._baseline)) else [])
        add(self, built)

    build, add, queued, rounds = Builder.build, MeasureQueue.add, [], {}
    monkeypatch.setattr(AttachedMeasurer, "measure", held)
    monkeypatch.setattr(Builder, "build", build_once_a_device_is_busy)
    monkeypatch.setattr(MeasureQueue, "add", noting)
    patient = settings.model_copy(update={"slice_seconds": 30})
    assert {device.state for device in tune(store, processes, patient, 9).values()} == {"ready"}
    assert all_busy.is_set()


def test_two_workers_share_the_devices(store, processes, settings):
    with contextlib.closing(WorkerProcesses(settings)) as second, ThreadPoolExecutor() as threads:
        jobs = [
            threads.submit(tune, store, w, settings, 5, n)
            for n, w in ((11, processes), (12, second))
        ]
        assert all(job.result() for job in jobs)


def test_a_device_whose_timings_drift_is_set_aside(store, processes, settings, devices):
    (devices.folder / "b" / "slow").touch()
    patient = settings.model_copy(update={"slice_seconds": 30})
    listed = tune(store, processes, patient, 30)
    assert [device.state for device in listed.values()] == ["ready", "set_aside", "ready"]
    assert "takes 3.0 times as long" in listed["b"].reason


def test_a_broken_device_is_set_aside_and_blames_no_kernel(store, processes, settings, devices):
    hasty = settings.model_copy(update={"slice_seconds": 0.01})
    with ThreadPoolExecutor() as threads:
        job = threads.submit(tune, store, processes, hasty, 18)
        wait_until(lambda: store.jobs.totals().trials)
        (devices.folder / "c" / "broken").touch()
    assert [device.state for device in job.result().values()] == ["ready", "ready", "set_aside"]
    assert "known to be right" in job.result()["c"].reason


def test_with_every_device_broken_a_job_waits_and_the_record_stays(
    store, processes, settings, devices
):
    tune(store, processes, settings, 1)
    [task] = store.trials.measured_tasks("cpu")
    record = store.trials.best(task)
    for name in NAMES:
        (devices.folder / name / "broken").touch()
    worker, job = Worker(store, processes, settings), store.jobs.submit(request(trials=9))
    for turn in range(FAILURES_ALLOWED + 1):
        worker.take_turn(job.id, turn)
    store.workers.beat(Beat(worker.name, None, 0, {}, False))
    job = store.jobs.get(job.id)
    assert (job.state, job.trials_done, store.trials.best(task)) == ("queued", 0, record)
    assert "c is set aside" in job.waiting_for and "known to be right" in job.waiting_for


def test_a_frozen_measurer_is_left_out_until_it_beats_again(processes, devices, monkeypatch):
    monkeypatch.setattr(attached, "FROZEN_SECONDS", 3)
    [device] = processes.attached.devices()
    pool = processes.attached.pool_of(device)
    devices.parts["a"].process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: pool.refresh() or pool.size == 2)
    finally:
        devices.parts["a"].process.send_signal(signal.SIGCONT)
    wait_until(lambda: pool.refresh() or pool.size == 3)


def test_without_the_key_the_tracker_gives_nothing_to_use(devices):
    with Tracker(devices.tracker, "another") as stranger, Tracker(devices.tracker, KEY) as member:
        assert (stranger.entries(), stranger.strangers()) == ([], 3)
        entry = member.entries()[0]
    with pytest.raises(RuntimeError):
        rpc_client.describe(entry.address("another"))
