"""Real models, from the form to a model that runs."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from playwright.sync_api import expect

from tests.dashboard.reading import (
    CURVE,
    HTML,
    assert_no_markup,
    card,
    curl_shown,
    doubling,
    download,
    expect_problem,
    field,
    follow,
    job_shown,
    plotted,
    press,
    run_apply_tab,
    run_curl,
    run_shown,
)
from tests.models import small
from tests.precision import networks
from tests.support import tunery, wait_until

pytestmark = pytest.mark.slow

COMPARISON, COMPILED = "Compared with its source", "Inside ONNX Runtime"


def test_an_onnx_file_is_submitted(page, server, tmp_path):
    page.foreseen.append("422")
    onnx.save(small.onnx_model(), file := tmp_path / "<b>small & co.onnx")
    page.goto("/#/new?source=onnx")
    field(page, "ONNX file").set_input_files(file)
    press(page, "Submit job")
    expect_problem(page, "Dynamic dimensions", re.compile("as in batch=1"))
    field(page, "Dynamic dimensions").fill("batch=2")
    press(page, "Submit job")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{file.name} batch=2")
    expect(card(page, COMPARISON)).to_contain_text("is made when tuning ends")
    press(page, "Cancel job")
    expect(page.get_by_text("cancelled", exact=True)).to_be_visible()
    expect(card(page, COMPARISON)).to_contain_text("The built model was not checked")


def test_a_model_is_compared_with_its_source(page, server, tmp_path):
    page.foreseen.append("422")
    x = np.array([0, 1, 2], "float32")
    model = small.graph([onnx.helper.make_node("Neg", ["x"], [HTML])], {"x": x}, outputs=[HTML])
    onnx.save(model, tmp_path / "neg.onnx")
    np.savez(tmp_path / "short.npz", x=x[:2])
    np.savez(tmp_path / "my inputs.npz", x=x * 21)
    page.goto("/#/new?source=onnx")
    field(page, "ONNX file").set_input_files(tmp_path / "neg.onnx")
    field(page, "Trials").fill("0")
    field(page, "Inputs to compare on").set_input_files(tmp_path / "short.npz")
    press(page, "Submit job")
    expect_problem(page, "Inputs to compare on", re.compile(r"has shape \[2\]"))
    field(page, "Inputs to compare on").set_input_files(tmp_path / "my inputs.npz")
    by_curl = server.finished(run_curl(curl_shown(page), tmp_path)["id"])
    assert by_curl["comparison"]["outputs"][0]["largest_value"] == 42

    press(page, "Submit job")
    job = server.finished(job_shown(page))
    shown = card(page, COMPARISON)
    expect(shown).to_contain_text("The built model gives the outputs of ONNX Runtime")
    expect(shown.get_by_role("row").last).to_have_text(f"{HTML}agrees042")
    speed = float(re.search(r"Speed\s+([\d.]+)", shown.inner_text())[1])
    assert speed == pytest.approx(job["comparison"]["speed_vs_source"], rel=0.01)
    assert_no_markup(page)
    assert "(3,)" in run_apply_tab(page, tmp_path)

    failure = {"outcome": "failed", "reason": "it is wrong", "operator": HTML}
    server.http.put(f"/v1/jobs/{job['id']}/comparison", json=failure)
    page.reload()
    expect(shown).to_contain_text(f"The built model failed this check, first at {HTML}.")
    expect(page.get_by_role("main")).to_contain_text("its log refuses to build it")
    expect(page.get_by_role("link", name="Run the model")).to_have_count(0)
    assert_no_markup(page)


def test_a_bound_on_the_error_is_asked_for_and_each_layer_is_shown(page, server, tmp_path):
    page.foreseen.append("422")
    nodes = [onnx.helper.make_node("Conv", ["x", "w"], [HTML])]
    weights, examples = networks.weights(0, w=(16, 16, 1, 1)), networks.images(4)
    model = small.graph(nodes, examples[0], weights, outputs=[HTML])
    path, paths = networks.saved(tmp_path, model, examples)
    page.goto("/#/new?source=onnx")
    field(page, "ONNX file").set_input_files(path)
    field(page, "Trials").fill("0")
    field(page, "Largest relative error").fill("0.05")
    field(page, "Inputs to compare on").set_input_files(paths[:2])
    press(page, "Submit job")
    expect_problem(page, "Largest relative error", re.compile("at least 4 files"))
    field(page, "Inputs to compare on").set_input_files(paths)
    press(page, "Submit job")
    found = server.finished(job_shown(page))["comparison"]["precision"]
    shown = card(page, "Precision")
    expect(shown).to_contain_text("on 2 examples that did not calibrate it")
    shown.get_by_text("Each layer's precision").click()
    expect(shown.get_by_role("row").last).to_have_text(HTML + found["layers"][HTML])
    assert_no_markup(page)


def test_a_model_shows_its_functions_and_is_tuned_more(page, server):
    functions = [
        {"name": HTML, "calls": 3, "module": doubling("x")},
        {"name": "broken", "module": "{}"},
    ]
    job = server.tune({"op": "model", "name": HTML, "functions": functions}, trials=2)
    page.goto(f"/#/jobs/{job['id']}")
    expect(page.get_by_role("heading", level=1)).to_have_text(HTML)
    expect(card(page, "Functions").last).to_contain_text(job["functions"][1]["error"])
    both, [tuned, _] = plotted(page, "The heaviest functions"), job["functions"]
    assert both["before"] == [[pytest.approx(tuned["untuned_s"]), HTML]]
    assert both["after"] == [[pytest.approx(tuned["latency_s"]), HTML]]
    follow(page, HTML)
    expect(card(page, "Rules")).to_contain_text("It does not apply:")
    assert tuned["rule"] in plotted(page, CURVE)
    assert_no_markup(page)

    more = server.http.post(f"/v1/jobs/{job['id']}/more", json={"trials": 1}).json()
    more = server.finished(more["id"])
    state = "tuned" if more["trials_done"] else "reused"  # its rules may have nothing new
    assert [f["state"] for f in more["functions"]] == [state, "failed"]
    assert more["workload"] == job["workload"] | {"retune": True}


def test_a_model_that_cannot_be_checked_says_why_once(page, server):
    x = np.ones((8, 8), ml_dtypes.bfloat16)  # ONNX Runtime has no such product
    model = small.graph([node("MatMul", ["x", "x"], ["y"])], {"x": x}).SerializeToString()
    page.goto(f"/#/jobs/{server.http.post('/v1/models?trials=0', content=model).json()['id']}")
    expect(page.locator(".notice")).to_have_text([re.compile("not checked.*MatMul.*again", re.S)])


def run_compiled(page, folder):
    run_shown(page, "Unpack the model", folder)
    return run_shown(page, "Run it from Python", folder)


def test_a_range_gets_from_its_page_to_a_running_model_and_is_tuned_more(page, server, tmp_path):
    page.foreseen.append("422")
    file, other = tmp_path / "my model.onnx", tmp_path / "other.onnx"
    for path, operator in ((file, "Neg"), (other, "Abs")):
        onnx.save(small.varying([node(operator, ["x"], ["y"])], {"x": ["length", 5]}), path)
    page.goto("/#/new?source=onnx")
    field(page, "ONNX file").set_input_files(file)
    field(page, "Dynamic dimensions").fill("length=2..4")
    field(page, "Trials").fill("0")
    press(page, "Submit job")
    first = job_shown(page)
    sizes = server.finished(first)["comparison"]["sizes"]
    timed = sorted(each["sizes"]["length"] for each in sizes if each["latency_s"])
    assert [x for x, _ in plotted(page, COMPARISON)["built model"]] == timed

    follow(page, "Run the model")
    expect(card(page, "Run it in ONNX Runtime")).to_be_in_viewport()
    press(page, "Download the compiled model")
    expect_problem(page, "The model's ONNX file", "Choose a file.")
    field(page, "The model's ONNX file").set_input_files(file)
    download(page, "Download the compiled model", tmp_path)
    assert re.fullmatch(r"\[\([234], 5\)\]\n", run_compiled(page, tmp_path))
    expect(card(page, COMPILED)).to_be_visible()
    assert "{'y': (2, 5)}" in run_apply_tab(page, tmp_path)

    def tune_more(model, problem=None):
        page.goto(f"/#/jobs/{first}")
        page.reload()
        expect(card(page, COMPARISON)).to_be_visible()
        press(page, "Tune more")
        field(page, "Trials").fill("0")
        field(page, "The model's ONNX file").set_input_files(model)
        press(page, "Start")
        if problem:
            return expect_problem(page, "The model's ONNX file", problem)
        wait_until(lambda: page.title() and first not in page.url)
        return server.finished(job_shown(page))

    tune_more(other, "It is not the model that this job tuned.")
    assert tune_more(file)["comparison"]["outcome"] == "agrees"
    unchecked = tune_more([])
    expect(card(page, COMPARISON)).to_contain_text("The built model was not checked")
    assert "agrees with ONNX Runtime" in run_shown(page, "To compare the two", tmp_path)
    assert server.job(unchecked["id"])["comparison"]["outcome"] == "agrees"


@pytest.fixture
def with_a_determinant(tmp_path):
    """Tunery lacks `Det`, so only the other nodes can be compiled."""
    nodes = [
        node("MatMul", ["x", "w"], ["t"]),
        node("Erf", ["t"], ["y"]),
        node("Det", ["m"], ["d"]),
    ]
    shapes, weights = {"x": ["rows", 128], "m": [2, 2]}, networks.weights(0, w=(128, 256))
    model = small.varying(nodes, shapes, weights, outputs=["y", "d"])
    onnx.save(model, file := tmp_path / "mixed.onnx")
    return file


def test_a_model_that_is_refused_whole_is_compiled_in_parts(page, with_a_determinant, tmp_path):
    page.foreseen.append("422")
    page.goto("/#/new?source=onnx")
    field(page, "ONNX file").set_input_files(with_a_determinant)
    field(page, "Dynamic dimensions").fill("rows=32")
    field(page, "Trials").fill("0")
    press(page, "Submit job")
    expect_problem(page, "ONNX file", re.compile("not supported by Tunery: Det"))
    download(page, "Compile it in parts", tmp_path)
    job_shown(page)
    expect(card(page, COMPILED).get_by_role("row", name="1 Det")).to_contain_text("Det")
    assert run_compiled(page, tmp_path) == "[(32, 256), ()]\n"


def test_a_compilation_from_the_command_line_has_a_page(page, server, with_a_determinant, tmp_path):
    options = "--dim", "rows=24", "--trials", 0, "--no-race", "--server", server.url
    done = tunery(tmp_path, "compile", with_a_determinant, *options, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    job_id = re.search(r"job (\w+)", done.stderr)[1]
    page.goto(f"/#/jobs/{job_id}?tab=apply")
    shown = card(page, COMPILED)
    for text in (
        "mixed.onnx is partly compiled",
        "gives the outputs of",
        "1 MatMul, 1 Erf",
        "1 Det",
    ):
        expect(shown).to_contain_text(text)
    expect(page.get_by_role("main")).not_to_contain_text("not checked")
    expect(card(page, "Apply the log")).to_have_count(0)
    field(page, "The model's ONNX file").set_input_files(with_a_determinant)
    download(page, "Download the compiled model", tmp_path)
    assert run_compiled(page, tmp_path) == "[(24, 256), ()]\n"
