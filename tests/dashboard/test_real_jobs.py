"""Real jobs, from the form to the log."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from playwright.sync_api import expect

from tests.dashboard.reading import (
    CURVE,
    HTML,
    assert_no_markup,
    assert_times_were_seen,
    card,
    curl_shown,
    doubling,
    expect_problem,
    field,
    follow,
    job_shown,
    plotted,
    press,
    run_apply_tab,
    run_curl,
    snippet,
)
from tests.support import (
    SMALL_MATMUL,
    environment,
    request,
    require_tools,
    wait_until,
)
from tunery.workloads.catalog import OPERATORS, parse_workload

pytestmark = pytest.mark.slow

SO_FAR = "best trial so far"


def check_first_job(server, with_tunery, with_curl, folder):
    """Each of the two commands submits the job. That is then cancelled, which saves its 30 s."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["sh", "-c", with_tunery], cwd=folder, env=environment(folder, PATH=path)
    ):
        [job] = wait_until(lambda: server.http.get("/v1/jobs").json()["jobs"])
        server.http.post(f"/v1/jobs/{job['id']}/cancel")
    second = run_curl(with_curl, folder)
    server.http.post(f"/v1/jobs/{second['id']}/cancel")
    assert (job["workload"], job["seconds"]) == (second["workload"], 30)


def test_from_the_form_to_the_log_and_a_second_job_cancelled(page, server, tmp_path):
    page.goto("/")
    first_job = [snippet(page, title) for title in ("With the command line", "With curl")]
    follow(page, "Fill in the form")
    check_first_job(server, *first_job, tmp_path)
    expect(card(page, "Target").get_by_role("radio", name="CPU 1 ready")).to_be_checked()
    for label, text in {"m": "37", "n": " 45 ", "k": "29", "Trials": "12"}.items():
        field(page, label).fill(text)
    press(page, "Submit job")
    job_id = job_shown(page)

    early = plotted(page, CURVE)[SO_FAR]
    wait_until(lambda: plotted(page, CURVE)[SO_FAR][-1][0] > early[-1][0])
    expect(page.get_by_text("succeeded")).to_be_visible()
    job, trials = server.job(job_id), server.trials(job_id)
    speeds = sorted(2 * 37 * 45 * 29 / t["latency_s"] / 1e9 for t in trials if t["latency_s"])
    wait_until(lambda: plotted(page, CURVE)[SO_FAR][-1][1] == pytest.approx(speeds[-1]))
    for title in (CURVE, "Predicted against measured"):

        def dots(title=title):
            by_rule = plotted(page, title).items()
            return sorted(
                y for rule, own in by_rule if rule not in (SO_FAR, "winner") for _, y in own
            )

        wait_until(lambda: dots() == pytest.approx(speeds))
    expect(card(page, "Rules")).to_contain_text("The kernel is a trace.")
    for rule in job["rules"]:
        expect(card(page, "Rules")).to_contain_text(rule["declined"] or rule["rule"])
    split = server.http.get(f"/dashboard/jobs/{job_id}/details").json()["time_split"]
    assert min(split.values()) > 0 and sum(split.values()) <= job["seconds_used"]
    expect(card(page, "Where the time went")).to_contain_text("Measurement")

    page.goto("/")
    assert_times_were_seen(page, job_id, server.http.get)
    field(page, "Left trial").fill("2")
    field(page, "Right trial").fill("1")
    for knob in [*trials[0]["knobs"], "Trial 1", "Trial 2"]:
        expect(card(page, "Two trials side by side")).to_contain_text(knob)
    field(page, "Right trial").fill("13")
    expect_problem(page, "Right trial", "There is no such trial.")

    follow(page, "Best kernel")
    expect(page.locator("pre .token.keyword").first).to_be_visible()
    for title, text in {
        "Schedule": "apply_trace",
        "Scheduled TIR": "prim_func",
        "Generated code": ".text",
    }.items():
        follow(page, title)
        expect(page.locator("pre")).to_contain_text(text)

    run_apply_tab(page, tmp_path)

    press(page, "Tune more")
    field(page, "Seconds").fill("600")
    press(page, "Start")
    wait_until(lambda: page.title() and job_id not in page.url)
    expect(page.get_by_text("running", exact=True)).to_be_visible()
    press(page, "Cancel job")
    expect(page.get_by_text("cancelled", exact=True)).to_be_visible()
    second = server.job(job_shown(page))
    assert (second["state"], second["workload"]) == ("cancelled", job["workload"])
    follow(page, "an earlier job")
    assert job_shown(page) == job_id
    follow(page, "a later job")
    assert job_shown(page) == second["id"]

    page.goto("/#/cost-model")
    expect(card(page, "The features that matter")).to_contain_text("Rule: its own estimate")
    assert plotted(page, "Training size over time")["examples"][-1][1] >= 12
    page.goto("/#/devices")
    for title in ("Devices", "Workers"):
        expect(
            card(page, title).get_by_role("img", name=re.compile(r"Load: (?!0%)"))
        ).to_be_visible()


def test_errors_stand_beside_their_fields(page, server):
    page.foreseen.append("422")
    page.goto("/#/new?op=conv2d")
    for label, text in {"c": "", "h": "1,024", "Window": "0", "Seconds": HTML}.items():
        field(page, label).fill(text)
    page.get_by_role("radio", name="Another").check()
    field(page, "Its name or JSON").fill("abacus")
    press(page, "Submit job")
    causes = {
        "c": "^Give it a value",
        "h": "integer",
        "Window": r"^Input [^.]* 1 \(got 0\)\.$",
        "Seconds": "<img src",
    }
    for label, cause in (causes | {"Its name or JSON": "abacus"}).items():
        expect_problem(page, label, re.compile(cause))
    expect(field(page, "c")).to_be_focused()
    expect(field(page, "Input channels (c)")).to_have_attribute("placeholder", "such as 64")
    expect(field(page, "w")).to_have_value("56")
    assert_no_markup(page)

    field(page, "c").fill("8")
    expect(field(page, "c")).to_have_attribute("aria-invalid", "false")
    expect_problem(page, "h", re.compile("integer"))
    field(page, "Operator").select_option("softmax")
    expect(page.locator("[aria-invalid=true]")).to_have_count(0)
    field(page, "Seconds").fill("")
    for text, cause in {" ": "Name a target", "nvidia/nvidia-h1000": "nvidia-h1000"}.items():
        field(page, "Its name or JSON").fill(text)
        press(page, "Submit job")
        expect_problem(page, "Its name or JSON", re.compile(cause))
    page.get_by_role("radio", name="CPU").check()
    field(page, "Shape").fill("60000, 60000")
    press(page, "Submit job")
    expect(card(page, "Workload").get_by_role("alert")).to_contain_text("limit")
    assert not server.http.get("/v1/jobs?search=softmax").json()["jobs"]

    page.get_by_role("link", name="Records").click()
    page.go_back()
    expect(field(page, "Shape")).to_have_value("60000, 60000")
    page.reload()
    field(page, "Operator").select_option("conv2d")
    expect(field(page, "h")).to_have_value("1,024")


def test_every_operator_and_preset_makes_a_valid_request(page):
    def body():
        return request(**json.loads(curl_shown(page).split("'")[-2]))

    page.goto("/#/new")
    for name, operator in OPERATORS.items():
        field(page, "Operator").select_option(name)
        expect(page.locator("pre")).to_contain_text(f'"{name}"')
        for label in card(page, "Workload").locator("label").all_inner_texts():
            assert re.fullmatch(r"[A-Z][\w ]+( \(\w\))?", label) and "_" not in label, label
        assert body().workload == parse_workload(operator.example())
    presets = page.evaluate("import('./dashboard/static/form/presets.js').then(m => m.PRESETS)")
    for name, workload in presets.items():
        field(page, "Preset").select_option(name)
        assert body().workload == parse_workload(workload)
    for name, choice in {
        "Tensor-core product": "NVIDIA",
        "Hexagon sliced pooling": "Hexagon",
        "ResNet stem": "CPU",
    }.items():
        field(page, "Preset").select_option(name)
        expect(page.get_by_role("radio", name=choice)).to_be_checked()


def test_a_tir_file_whose_names_hold_html(page, server, tmp_path):
    page.foreseen.append("422")
    page.goto("/#/new?source=tir")
    press(page, "Submit job")
    expect_problem(page, "TIR file", "Choose a file.")
    file = tmp_path / "it's $(a) file.json"
    file.write_text("@T.prim_func")
    field(page, "TIR file").set_input_files(file)
    press(page, "Submit job")
    expect_problem(page, "TIR file", re.compile("For TVMScript, use tunery tune"))
    (model := tmp_path / "model.onnx").write_bytes(b"\x08\x07\x12\xff\x00pytorch")
    field(page, "TIR file").set_input_files(model)
    press(page, "Submit job")
    expect_problem(
        page, "TIR file", re.compile(r"^The file is not the JSON [ -~]*tab ONNX model\.")
    )

    function = tvm.ir.load_json(doubling("x"))
    file.write_text(tvm.ir.save_json(tvm.IRModule({"a": function, "b": function})))
    field(page, "TIR file").set_input_files(file)
    press(page, "Submit job")
    expect_problem(page, "TIR file", re.compile("must hold one TIR function"))

    file.write_text(doubling(HTML), "utf-8-sig", newline="\r\n")
    press(page, "Submit job")
    expect_problem(page, "TIR file", re.compile("has changed"))
    field(page, "TIR file").set_input_files(file)
    field(page, "Trials").fill("0")
    press(page, "Submit job")
    expect(page.locator(".result")).to_contain_text("not measured")
    expect(page.get_by_role("main")).to_contain_text(f"{HTML}: float32[33")
    title = "compute(float32[33, 65], float32[33, 65])"
    expect(page.get_by_role("heading", level=1)).to_have_text(title)
    assert_no_markup(page)

    page.goto("/#/new?source=tir")
    file.write_text(json.dumps({"op": "tir", "module": doubling("x")}))
    field(page, "TIR file").set_input_files(file)
    field(page, "Trials").fill("0")
    expect(page.locator("pre")).not_to_contain_text('"module"')
    assert server.finished(run_curl(curl_shown(page), tmp_path)["id"])["state"] == "succeeded"


@pytest.mark.parametrize(
    ("workload", "target"),
    [
        (SMALL_MATMUL | {"constant_weights": True}, "cpu"),
        (
            {"op": "attention", "batch": 1, "heads": 1, "queries": 16, "keys": 32, "head_dim": 16},
            "cpu",
        ),
        ({"op": "elementwise", "shape": [64]}, "rocm:gfx942"),
        ({"op": "elementwise", "shape": [64]}, "qcom/hexagon-v68"),
    ],
    ids=["constant weights", "replacement", "rocm", "hexagon"],
)
def test_the_snippets_apply_each_kind_of_log(page, server, tmp_path, workload, target):
    require_tools("hexagon" if "hexagon" in target else target.partition(":")[0])
    job = server.tune(workload, target=target, trials=0)
    assert job["best"]["packs_ahead"] == ("constant_weights" in workload)
    page.goto(f"/#/jobs/{job['id']}")
    kind = "replacement" if workload["op"] == "attention" else "trace"
    expect(card(page, "Rules")).to_contain_text(f"The kernel is a {kind}.")
    run_apply_tab(page, tmp_path)
