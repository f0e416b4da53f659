"""The pages of jobs for other devices: on emulators, and on measurers with stand-in devices."""

import re
import threading

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from playwright.sync_api import expect

from tests.dashboard.reading import (
    assert_times_were_seen,
    card,
    field,
    follow,
    job_shown,
    plotted,
    press,
    run_apply_tab,
)
from tests.models import small
from tests.standins import Measurer
from tests.support import Server, require_tools
from tunery.core.settings import Settings
from tunery.sandbox.cpu_lock import cpu_lock

pytestmark = pytest.mark.slow

ADD = {"op": "elementwise", "shape": [256]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, standin):
    with Server(tmp_path_factory.mktemp("server"), PATH=standin["PATH"]) as server:
        yield server


def test_a_waiting_job_starts_when_its_gpu_arrives(page, server, standin, tmp_path):
    records = card(page, "Best records").locator("tbody tr")
    for architecture in ("sm_80", "sm_90"):
        untimed = server.tune(ADD, target=f"cuda:{architecture}", trials=0)
    page.goto(f"/#/jobs/{untimed['id']}")
    expect(page.locator("dl")).to_contain_text("verified on an emulator")
    page.goto("/#/records?search=add")
    expect(records).to_have_text(
        [re.compile(f"cuda:sm_{n}.*on an emulator", re.S) for n in (90, 80)]
    )

    page.goto("/#/new?op=elementwise")
    page.get_by_role("radio", name="NVIDIA GPU no device").check()
    field(page, "Shape").fill("256")
    field(page, "Trials").fill("2")
    with cpu_lock(Settings().cpu_lock, threading.Event()):
        press(page, "Submit job")
        job_id = job_shown(page)
        expect(page.get_by_role("main")).to_contain_text("waiting for a measurer for cuda:sm_90")
    with Measurer(server.home, standin):
        expect(page.get_by_text("succeeded")).to_be_visible()
        expect(page.locator("dl")).to_contain_text("verified on the device")
        page.goto("/#/devices")
        expect(card(page, "Devices")).to_contain_text(re.compile("Stand-in.*ready", re.S))
    assert_times_were_seen(page, job_id, server.http.get)
    run_apply_tab(page, tmp_path)

    page.goto("/#/records")
    expected = "cuda:sm_90Stand-in.*GFLOP/s", "cuda:sm_80.*not measured"
    expect(records).to_have_text([re.compile(each, re.S) for each in expected])
    [[intensity, _]] = plotted(page, "Roofline of Stand-in")["records"]
    assert intensity == pytest.approx(1 / 12)


def test_a_worker_that_waits_for_the_cpu_is_not_busy(page, server):
    with cpu_lock(Settings().cpu_lock, threading.Event()):
        job_id = server.submit(trials=1)
        page.goto("/#/devices")
        expect(card(page, "Workers")).to_contain_text(re.compile(r"waiting\s*for the CPU"))
        expect(card(page, "Workers")).not_to_contain_text("busy")
        server.http.post(f"/v1/jobs/{job_id}/cancel")


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "qcom/hexagon-v68"])
def test_a_models_page_builds_it_for_each_device(page, server, standin, tmp_path, target):
    require_tools("hexagon" if "hexagon" in target else target.partition(":")[0])
    model = small.graph([make_node("Neg", ["x"], ["y"])], {"x": np.ones(64, "float32")})
    onnx.save(model, file := tmp_path / "neg.onnx")
    query = {"name": file.name, "target": target, "trials": 0, "check": False}
    job = server.http.post("/v1/models", params=query, content=file.read_bytes()).json()
    page.goto(f"/#/jobs/{job['id']}")
    expect(card(page, "Functions").locator("tbody tr")).to_contain_text("predicted")
    expect(page.get_by_text("succeeded")).to_be_visible()
    output = run_apply_tab(page, tmp_path, **standin)
    assert "covers 1 of 1" in output and ("(64,)" in output) == target.startswith("cuda")
    expect(card(page, "Run it in ONNX Runtime")).to_have_count(0)


def test_a_hexagon_jobs_page_counts_packets_and_gives_no_time(page, server):
    require_tools("hexagon")
    job = server.tune(ADD, target="qcom/hexagon-v68", trials=2)
    packets = f"{job['best']['packets']:,} packets"
    page.goto(f"/#/jobs/{job['id']}")
    expect(card(page, "Rules").locator("tbody tr").first).to_contain_text(packets)
    follow(page, "Compare trials")
    expect(card(page, "The leading trials")).to_contain_text(packets)
    assert not re.search("GFLOP|Brief timing|In the race", page.get_by_role("main").inner_text())
    page.goto("/#/records?search=hexagon+256")
    expect(card(page, "Best records").locator("tbody tr")).to_contain_text([packets])
