"""Helpers that drive Tunery as its users do."""

import contextlib
import fcntl
import functools
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from tests.forked import Forked
from tunery.backends.hexagon import toolkit as hexagon
from tunery.backends.rocm import toolkit as rocm
from tunery.core.errors import TuneryError
from tunery.core.settings import Settings
from tunery.job_request import JobRequest
from tunery.service.context import Service
from tunery.workers.admission import Admission
from tunery.workers.attached import Attached
from tunery.workers.processes import WorkerProcesses
from tunery.workers.tvm_tasks import TvmTasks
from tunery.workers.worker import Worker
from tunery.workloads.catalog import parse_workload

TUNERY = [sys.executable, "-m", "tunery"]
PATIENCE_SECONDS = 400
SMALL_MATMUL = {"op": "matmul", "m": 37, "n": 45, "k": 29}


def service_of(store, working=True):
    """For an app in this process, with no worker. All share one set of TVM's processes."""
    return Service(store, lambda: None, lambda: working, TvmTasks(Settings()), _admission())


@functools.cache
def _admission():
    return Admission(Settings())


def operator(words):
    name, *pairs = words.split()
    return parse_workload({"op": name, **dict(pair.split("=") for pair in pairs)})


def request(workload=SMALL_MATMUL, **options):
    return JobRequest.model_validate({"workload": workload, **options})


_warm = {}


def _warm_processes(settings):
    """Loading TVM takes longer than most jobs here, so the last one is kept while it fits."""
    variables = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    key = repr((settings.model_dump(exclude={"home", "database_url"}), variables))
    if key not in _warm:
        for stale in _warm.values():
            stale.close()
        _warm.clear()
        _warm[key] = WorkerProcesses(settings)
    _warm[key].attached = Attached(_warm[key]._parent, settings)
    return _warm[key]


def job_log(store, job_id):
    return store.records.log(store.records.of_jobs([job_id]))


def run_job(store, settings, job_request, make_processes=None):
    return run_queued(store, settings, store.jobs.submit(job_request), make_processes)


def run_queued(store, settings, job, make_processes=None):
    own = contextlib.closing(make_processes(settings)) if make_processes else None
    with own or contextlib.nullcontext(_warm_processes(settings)) as processes:
        Worker(store, processes, settings).run_job(job.id)
    return store.jobs.get(job.id)


def require_tools(kind):
    """Skips for lack of a Debian package. `.ci/run` installs them all."""
    try:
        if kind == "rocm":
            rocm.check_compiler()
            hexagon.find((("llvm-objdump-22",), "llvm-22"))
        elif kind == "hexagon" and (lacks := hexagon.emulator_lacks()):
            pytest.skip(lacks)
    except TuneryError as lacks:
        pytest.skip(str(lacks))


@contextlib.contextmanager
def network_lock(changing):
    """Chromium drops its requests, even to loopback, whenever a link comes or goes."""
    with Path(tempfile.gettempdir(), f"tunery-tests-{os.getuid()}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if changing else fcntl.LOCK_SH)
        yield


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


def environment(home, **variables):
    return os.environ | {"TUNERY_HOME": str(home)} | variables


def tunery(home, *arguments, cwd=None, input="", **variables):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        for stream, text in zip(streams, (input, "", ""), strict=True):
            stream.write_text(text)
        process = Forked(arguments, environment(home, **variables), streams, cwd)
        status = process.wait(PATIENCE_SECONDS)
        return subprocess.CompletedProcess(arguments, status, *map(Path.read_text, streams[1:]))


def wait_until_gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    assert processes
    wait_until(lambda: not any(map(alive, processes)))


def apply_with_stock_tvm(log, inputs, function_json=None):
    """Run a log's kernel in a process that cannot import tunery; returns its last argument."""
    np.savez(log / "inputs.npz", *inputs)
    if function_json:
        (log / "function.json").write_text(function_json)
    script = Path(__file__).with_name("stock_tvm_user.py")
    subprocess.run([sys.executable, "-I", script, log], check=True, timeout=PATIENCE_SECONDS)
    return np.load(log / "output.npy")


def random_arrays(*shapes):
    random = np.random.default_rng(7)
    return [random.uniform(-1, 1, shape).astype("float32") for shape in shapes]


class Server:
    """`tunery serve` in a process of its own."""

    def __init__(self, home, port=0, **variables):
        home.mkdir(exist_ok=True)
        self.home = home
        self.output = home / "server.txt"
        self.output.write_text("")
        streams = os.devnull, os.devnull, self.output
        self.process = Forked(["serve", "--port", port], environment(home, **variables), streams)
        self.url = wait_until(self._announced)[0]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        assert self.http.get("/healthz").status_code == 200

    def _announced(self):
        assert self.process.poll() is None, self.output.read_text()
        return re.search(r"http://[\d.]+:\d+(?= )", self.output.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait(PATIENCE_SECONDS)

    def submit(self, workload=SMALL_MATMUL, **options):
        response = self.http.post("/v1/jobs", json={"workload": workload, **options})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}").json()

    def trials(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}/trials").json()["trials"]

    def finished(self, job_id):
        wait_until(lambda: self.job(job_id)["state"] not in ("queued", "running"))
        return self.job(job_id)

    def tune(self, workload=SMALL_MATMUL, **options):
        return self.finished(self.submit(workload, **options))

    def download(self, path, folder):
        response = self.http.get(path)
        assert response.status_code == 200, response.text
        zipfile.ZipFile(io.BytesIO(response.content)).extractall(folder)
        return folder


def build_with_stock_tvm(log):
    """Build a log's records in a process that cannot import tunery; returns its manifest."""
    script = Path(__file__).with_name("stock_tvm_builder.py")
    subprocess.run([sys.executable, "-I", script, log], check=True, timeout=PATIENCE_SECONDS)
    return json.loads((log / "manifest.json").read_text())
