"""Jobs with a bound on the error, through every way in. No test assumes which choice is faster."""

import json
import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.models import small
from tests.precision import networks
from tests.precision.networks import MARKUP, forced, images, rows, saved, worst_error
from tests.support import job_log, request, run_job, tunery
from tunery.client import Client
from tunery.compiler.build import build_model
from tunery.compiler.check.comparison import Check
from tunery.compiler.check.library import Library
from tunery.compiler.check.lowered_source import LoweredSource
from tunery.compiler.check.onnx_source import OnnxSource
from tunery.compiler.check.source import Reference
from tunery.compiler.runtime.run_model import Model
from tunery.core.errors import InvalidError
from tunery.logs.folder import write_log
from tunery.models import extraction
from tunery.models.options import ModelOptions
from tunery.models.source_files import SourceFile
from tunery.workers.calls import model_builds
from tunery.workers.comparing import Options
from tunery.workers.tvm_tasks import TvmTasks
from tunery.workloads.model import Precision

pytestmark = pytest.mark.slow

LAYERS = {"gated", MARKUP, "narrow", "y"}


def flags(paths):
    return [word for path in paths for word in ("--inputs", str(path))]


def loaded(library, log):
    model = runpy.run_path(str(log / "run_model.py"))["load"](str(library))
    return lambda example: model(example)["y"]


def build(log, *arguments):
    command = [sys.executable, "-I", log / "build_model.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_tuned_model_keeps_its_bound_and_its_log_repeats_it(tmp_path):
    model, log, home = networks.products(), tmp_path / "log", tmp_path / "home"
    path, paths = saved(tmp_path, model, rows(6, sizes=(24, 30, 17)))
    bound = "--max-error", "0.05", "--trials", "0"
    run = tunery(home, "tune", str(path), *flags(paths), *bound, "--out", str(log), "--json")
    assert run.returncode == 0, run.stderr
    job, ours = json.loads(run.stdout), loaded(log / "model.so", log)
    found = job["comparison"]["precision"]
    assert job["workload"]["dims"] == {"rows": "17..30"}
    assert (found["layers"].keys(), found["examples"]) == (LAYERS, 3)
    seen = worst_error(ours, model, rows(6, sizes=(24, 30, 17))[::2])
    assert found["error"] == pytest.approx(seen, rel=0.01, abs=1e-6)
    unseen, again = rows(8, seed=9), tmp_path / "again.so"
    assert worst_error(ours, model, unseen) <= 0.05
    assert f"{found['layers'][MARKUP]:<9}  {MARKUP}" in run.stderr
    assert "on 3 examples that did not calibrate it; the bound is 0.05" in run.stderr

    assert build(log, path, again).returncode == 0
    np.testing.assert_array_equal(loaded(again, log)(unseen[0]), ours(unseen[0]))
    for given in ([], paths[1::2]):
        run = tunery(home, "check", job["id"], str(path), *flags(given))
        assert run.returncode and "one example that did not calibrate it" in run.stderr


@pytest.fixture
def checked(store, settings, tmp_path):
    """Runs a job whose layers are all in one precision, and writes its log."""

    def checked(model, examples, precision, max_error):
        path, paths = saved(tmp_path, model, examples)
        options = extraction.with_example_sizes(path, "model", ModelOptions(inputs=paths), True)
        chosen = forced(model, examples[:2], precision, max_error)
        file = SourceFile(path, "onnx", options.dims, precision=chosen)
        workload = model_builds.read_onnx(file, "model", "cpu", options)
        workload = workload.model_copy(update={"precision": Precision(**chosen)})
        job = run_job(store, settings, request(workload, trials=0))
        file, how = SourceFile(path, "onnx", options.dims), Options(paths, tmp_path / "model.so")
        found = TvmTasks(settings).compare(file, job_log(store, job.id).files(), how)
        store.comparisons.add(job.id, found)
        write_log(tmp_path / "log", job_log(store, job.id).files())
        return found, path, paths

    return checked


@pytest.mark.parametrize(
    ("make", "examples", "precision", "least"),
    [
        (networks.products, rows, "bfloat16", 0.001),
        (networks.products, rows, "int8", 0.005),
        (networks.products, rows, "int8_b128", 0.005),
        (networks.convolutions, images, "bfloat16", 0.0005),
        (networks.convolutions, images, "int8", 0.002),
    ],
)
def test_each_precision_builds(checked, tmp_path, make, examples, precision, least):
    found, _, _ = checked(model := make(), examples(4), precision, 0.04)
    assert found.outcome == "agrees", found.reason
    assert set(found.precision.layers.values()) == {precision}
    seen = worst_error(loaded(tmp_path / "model.so", tmp_path / "log"), model, examples(4)[2:])
    assert least < seen == pytest.approx(found.precision.error, rel=0.01)


@pytest.mark.filterwarnings("ignore:the log covers")  # no job has seen the reverted functions
@pytest.mark.parametrize(("max_error", "left"), [(0.14, "int4_b32"), (0.001, "float32")])
def test_a_library_past_its_bound_goes_back_to_exact_layers(checked, tmp_path, max_error, left):
    found, path, _ = checked(model := networks.products(), rows(4), "int4_b32", max_error)
    assert found.outcome == "agrees", found.reason
    assert {"gated", MARKUP} <= set(found.precision.reverted)
    assert (found.precision.layers["gated"], found.precision.layers["y"]) == ("float32", left)
    ours = loaded(tmp_path / "model.so", tmp_path / "log")
    assert worst_error(ours, model, rows(4)[2:]) <= max_error
    build_model.write_library(
        build_model.load_onnx(path, {"rows": 24}), tmp_path / "log", again := tmp_path / "again.so"
    )
    np.testing.assert_array_equal(loaded(again, tmp_path / "log")(rows(1)[0]), ours(rows(1)[0]))


def test_a_log_builds_other_weights_only_once_examples_have_judged_them(checked, tmp_path):
    _, _, paths = checked(networks.products(), rows(4), "int8", 0.04)
    log, other = tmp_path / "log", networks.products(seed=5)
    assert json.loads((log / "manifest.json").read_text())["format_version"] == 2
    module = build_model.load_onnx(other, {"rows": 24})
    with pytest.raises(ValueError, match="did not calibrate"):
        build_model.build(module, log)
    ours = Model(build_model.build(module, log, inputs=paths).executable)
    assert 0.005 < worst_error(lambda example: ours(example)["y"], other, rows(4)[2:]) < 0.04

    spiky = rows(1)[0]["x"]
    spiky[0, 0] = 1e3
    np.savez(tmp_path / "spiky.npz", x=spiky)
    onnx.save(networks.products(), path := tmp_path / "same.onnx")
    run = build(log, path, tmp_path / "refused.so", "--inputs", tmp_path / "spiky.npz")
    assert run.returncode and "past the bound of 0.04" in run.stderr
    assert not (tmp_path / "refused.so").exists()


def test_the_rounding_of_lower_precisions_excuses_no_real_fault(tmp_path):
    chosen, log = forced(networks.products(), rows(2), "int8", 0.9), small.write_empty_log(tmp_path)
    right, wrong = networks.products(), networks.products()
    weights = wrong.graph.initializer[-1]
    weights.CopyFrom(numpy_helper.from_array(1.1 * numpy_helper.to_array(weights), weights.name))
    right, wrong = (LoweredSource(OnnxSource(x, {"rows": 24}), chosen) for x in (right, wrong))
    _, paths = saved(tmp_path, networks.products(), rows(3))
    plan = build_model.Plan(wrong.as_relax(), log)
    fault = Check(Reference(right, 1), paths).fault_of(Library(plan.compiled(), plan.paths()))
    assert "disagrees with ONNX Runtime" in fault


def test_an_upload_takes_a_bound_and_a_repeated_request_gives_the_same_job(server, tmp_path):
    path, paths = saved(tmp_path, networks.products(), rows(4))
    ids = [server.http.post("/v1/inputs", content=x.read_bytes()).json()["id"] for x in paths]

    def submit(**query):
        query, key = {"trials": 0, "inputs": ids} | query, {"Idempotency-Key": "bounded"}
        return server.http.post("/v1/models", params=query, content=path.read_bytes(), headers=key)

    for query in ({"max_error": "nan"}, {"max_error": 0.05, "inputs": ids[:3]}):
        assert submit(**query).json()["errors"][0]["field"] == "max_error"
    job = server.finished(submit(max_error=0.05).json()["id"])
    found = job["comparison"]["precision"]
    assert (found["layers"].keys(), found["examples"]) == (LAYERS, 2) and found["error"] <= 0.05
    assert submit(max_error=0.05).json()["id"] == job["id"]


def test_the_client_takes_a_bound(server, tmp_path):
    path, paths = saved(tmp_path, model := networks.convolutions(), images(4))
    with Client(server.url) as client:
        job = client.wait(client.submit(path, inputs=paths, max_error=0.03, trials=0))
        ours = Model(client.compile(path, job).executable)
        with pytest.raises(InvalidError, match="only for an ONNX file"):
            client.submit(small.relax_model(), inputs=paths, max_error=0.03)
    assert job.comparison.precision.layers.keys() == {"first", "second", "third"}
    assert worst_error(lambda example: ours(example)["y"], model, images(8)[4:]) <= 0.03


@pytest.mark.parametrize(
    ("places", "more", "cause"),
    [
        ([], [], "at least 4 files of real inputs"),
        ([0, 1, 2], [], "(got 3)"),
        ([0, 1, 2, 3], ["--max-error", "5"], "above 0 and below 1"),
        ([0, 1, 2, 3], ["--max-error", "nan"], "above 0 and below 1"),
        ([0, 1, 2, 3], ["--no-prepack"], "compile_relax"),
        ([0, 1, 2, 1], [], "files 2 and 4 hold the same example"),
        ([0, 1, 2, 3], ["--dim", "rows=1..20"], "file 1 of 4: have rows=24"),
        ([0, 1, 2, 3], ["--target", "cuda:sm_90"], "only for a CPU"),
        ([0] * 101, [], "past the limit of 100"),
    ],
)
def test_what_cannot_be_searched_is_refused(tmp_path, places, more, cause):
    path, paths = saved(tmp_path, networks.products(), rows(4))
    words = str(path), *flags(paths[place] for place in places), "--max-error", "0.05", *more
    run = tunery(tmp_path / "home", "tune", *words)
    assert run.returncode and cause in run.stderr, run.stderr


def test_examples_size_a_model_and_without_a_bound_nothing_is_rounded(tmp_path):
    path, paths = saved(tmp_path, networks.products(), rows(2))
    model = extraction.from_onnx_file(path, "model", "cpu", ModelOptions(inputs=paths), True)
    plain = extraction.from_onnx_file(path, "model", "cpu", ModelOptions({"rows": 24}), True)
    assert (model.dims, model.precision, model.functions) == ({"rows": 24}, None, plain.functions)
