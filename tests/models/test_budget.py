"""A model's job spends its time on what matters, and leaves the library that it checked."""

import json
import runpy
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node as node

from tests.models import small
from tests.support import job_log, request, run_job, tunery
from tunery.compiler.build import build_model
from tunery.logs.folder import write_log
from tunery.models.extraction import from_onnx_file
from tunery.models.options import ModelOptions

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
INPUTS = {
    "x": RANDOM.normal(size=(256, 512)).astype("float32"),
    "flag": RANDOM.normal(size=4).astype("float32"),
}


@pytest.fixture
def model_file(tmp_path):
    """Two products, and a step on four numbers."""
    sizes = {"wide": (512, 512), "narrow": (512, 96)}
    weights = {name: RANDOM.normal(size=shape).astype("float32") for name, shape in sizes.items()}
    nodes = [
        node("MatMul", ["x", "wide"], ["hidden"]),
        node("MatMul", ["hidden", "narrow"], ["y"]),
        node("Tanh", ["flag"], ["z"]),
    ]
    onnx.save(small.graph(nodes, INPUTS, weights, ("y", "z")), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_light_function_gets_no_trial_and_the_log_has_the_library(tmp_path, model_file):
    arguments = ["tune", model_file, "--trials", 4, "--json", "--out", log := tmp_path / "log"]
    result = tunery(tmp_path / "home", *arguments)
    assert result.returncode == 0, result.stderr
    job = json.loads(result.stdout)
    *products, light = job["functions"]
    assert sum(each["trials_done"] for each in products) == 4 and job["best"]["verified"]
    assert (light["state"], light["trials_done"]) == ("guessed", 0) and light["latency_s"]
    assert "A guessed function" in result.stderr and str(log / "model.so") in result.stderr

    outputs = runpy.run_path(str(log / "run_model.py"))["load"](log / "model.so")(INPUTS)
    expected = onnxruntime.InferenceSession(model_file).run(None, INPUTS)
    for actual, reference in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-4 * reference.max())

    # A library that no check stands behind must not stay beside other records.
    assert tunery(tmp_path / "home", *arguments, "--no-check").returncode == 0
    assert not (log / "model.so").exists()

    (log / "model.so").write_text("mine")
    refused = tunery(tmp_path / "home", *arguments)
    assert refused.returncode and "model.so holds data that Tunery did not write" in refused.stderr
    assert (log / "model.so").read_text() == "mine" and "Tuning" not in refused.stderr


@pytest.mark.parametrize("prepack", [True, False])
def test_with_no_time_left_a_function_keeps_its_first_guess(
    store, settings, tmp_path, model_file, prepack
):
    model = from_onnx_file(model_file, "model", "cpu", ModelOptions(prepack=prepack), True)
    job = run_job(store, settings, request(model, seconds=0.01))
    states = [function.state for function in job.functions]
    # TVM's compile_relax has no first guess, so each of its functions needs a record.
    assert states == ["guessed" if prepack else "tuned"] * 3

    write_log(tmp_path / "log", job_log(store, job.id).files())
    with warnings.catch_warnings(action="error", category=UserWarning):
        built = build_model.build(build_model.load_onnx(model_file), tmp_path / "log")
    assert (len(built.coverage.covered), built.coverage.missing) == (3, [])


def test_the_time_that_reading_took_does_not_make_another_job(store, model_file):
    first, second = (
        from_onnx_file(model_file, "model", "cpu", ModelOptions(), True) for _ in range(2)
    )
    assert 0 < first.reserved_seconds != second.reserved_seconds
    job = store.jobs.submit(request(first, seconds=60))
    assert store.jobs.unfinished_twin(request(second, seconds=60)).id == job.id
