"""Every block of the README and of each walk-through is run, with smaller sizes and budgets."""

import contextlib
import json
import re
import signal
import stat
import uuid
from importlib.machinery import PathFinder

import httpx
import psycopg
import pytest

from tests.fleet.composed import READY
from tests.fleet.servers import Redis, free_port
from tests.support import wait_until
from tests.walkthroughs.reader import DOCS, WITHOUT_TUNERY, Reader

pytestmark = pytest.mark.slow

AGREES = "The kernel agrees with NumPy."
# The page's `embed` is called again, with ONNX Runtime as its model.
AGAINST_ONNX_RUNTIME = """
import onnxruntime
session = onnxruntime.InferenceSession("minilm/onnx/model.onnx")
def model(**inputs):
    return {"last_hidden_state": session.run(None, inputs)[0]}
np.testing.assert_allclose(question, embed("How do I make my model faster?"), atol=1e-5)
"""
AGAINST_THE_SOURCE = """
import numpy as np
source = onnxruntime.InferenceSession("minilm/onnx/model.onnx")
inputs = {each.name: np.ones((1, 5), "int64") for each in source.get_inputs()}
np.testing.assert_allclose(session.run(None, inputs), source.run(None, inputs), atol=1e-4)
"""
AGAINST_EAGER = "torch.testing.assert_close(y, network(x).detach(), atol=1e-4, rtol=1e-4)"


def manifest(log):
    return json.loads((log / "manifest.json").read_text())


def test_the_model_walkthrough(tmp_path):
    changes = {"--seconds 60": "--trials 0", '"seconds": 20': '"trials": 0', "128": 16}
    with Reader("walkthrough-model.md", tmp_path, changes) as reader:
        reader.shell()
        reader.sees(reader.shell())
        assert manifest(tmp_path / "log")["model"]["comparison"]["outcome"] == "agrees"
        assert re.search(r"the log covers (\d+) of \1 functions", reader.shell())
        reader.sees(reader.python(WITHOUT_TUNERY, AGAINST_ONNX_RUNTIME))

        if not PathFinder.find_spec("torch"):
            pytest.skip("its last section needs PyTorch, which .ci/run installs")
        output = reader.python(after=AGAINST_EAGER)
        assert output.count("agrees with eager PyTorch") == 1 and "leaves a graph" not in output


def test_the_gpu_walkthrough(tmp_path, standin):
    changes = {"256": 64, "4096": 64, "--seconds 60": "--trials 1"}
    with Reader("walkthrough-gpu.md", tmp_path, changes) as reader:
        reader.sees(reader.shell())
        assert manifest(tmp_path / "untimed")["timing"] == "none"

        reader.variables = standin
        [measurer] = reader.start("Measuring on")
        reader.sees(measurer.said())
        reader.sees(reader.shell())
        tuned = manifest(tmp_path / "log")
        assert tuned["timing"] == "measured" and "Stand-in" in str(tuned["device"])
        assert measurer.stop(signal.SIGINT) in (0, 130)
        assert AGREES in reader.python(WITHOUT_TUNERY)


def test_the_service_walkthrough(tmp_path, postgres):
    name, port = f"test_{uuid.uuid4().hex}", free_port()
    changes = {"kernel_owner": name, "kernel_store": name}
    changes |= {"5432": postgres.port, "8000": port, "9190": free_port()}
    changes |= {"512": 48, "32 trials": "2 trials", "--trials 32": "--trials 2"}
    with (
        contextlib.closing(Redis(tmp_path)) as redis,
        Reader("walkthrough-service.md", tmp_path, changes | {"6379": redis.port}) as reader,
    ):
        with psycopg.connect(postgres.new_database(), autocommit=True) as administrator:
            for statement in reader.take("sql").splitlines():
                administrator.execute(statement)
        reader.shell()
        settings = tmp_path / "service.env"
        assert stat.S_IMODE(settings.stat().st_mode) == 0o600
        parts = reader.start(
            *(READY[part] for part in ("api", "tracker", "measurer-cpu", "worker"))
        )

        token = re.search(r"TUNERY_TOKEN=(\w+)", settings.read_text())[1]
        reader.changes["YOUR_TOKEN"] = token
        reader.sees(report := reader.shell())
        job_id = reader.changes["JOB_ID"] = re.search(r"\(job (\w+)\)", report)[1]
        assert f"job {job_id}: " in parts[-1].said()
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            assert http.get("/v1/jobs").status_code == 401
            http.headers["Authorization"] = f"Bearer {token}"
            [device] = wait_until(lambda: http.get("/v1/devices").json()["devices"])
            assert device["state"] == "ready"

        reader.variables = {"TUNERY_TOKEN": token}  # the client's terminal has exported it
        reader.shell()
        assert manifest(tmp_path / "log")["timing"] == "measured"
        for part in reversed(parts):
            assert part.stop(signal.SIGINT) == 0, part.said()
            # Celery rightly warns of a worker that runs as root.
            assert not re.search("Traceback|(?<!Security)Warning", part.said()), part.said()
        assert AGREES in reader.python(WITHOUT_TUNERY)
        assert not list(tmp_path.rglob("tunery.db")), "all state is in PostgreSQL"


def test_the_readme(tmp_path):
    port = free_port()
    changes = {"--seconds 60": "--trials 0", "--seconds 20": "--trials 1", "8000": port}
    changes |= {"1..256": "1..8", "128": 16, '"seconds": 20': '"trials": 0'}
    with Reader("../README.md", tmp_path, changes) as reader:
        assert "The result agrees with ONNX Runtime" in reader.shell()
        reader.python(WITHOUT_TUNERY, AGAINST_THE_SOURCE)
        # These two run the tests, so it is CI that runs them.
        commands = {line.partition("#")[0].strip() for line in reader.take("sh").splitlines()}
        assert commands <= set((DOCS.parent / ".ci/run").read_text().splitlines())
        assert reader.shell().count("verified") >= 3
        reader.python(WITHOUT_TUNERY)
        reader.start("startup complete")
        reader.variables = {"no_proxy": "localhost"}
        assert '"state":"queued"' in reader.shell()
