"""The pages over a store of made-up trials, behind tokens, with no worker to change it."""

import contextlib
import json
import random
import re
import zipfile
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from tests.dashboard.reading import (
    CURVE,
    HTML,
    assert_no_markup,
    assert_times_were_seen,
    card,
    expect_problem,
    field,
    follow,
    plotted,
    press,
)
from tests.db.steps import begun, failing, winning
from tests.fleet.servers import free_port
from tests.support import Server, request, wait_until
from tunery.core.records import NO_LIMIT
from tunery.core.results import Timing, TrialStatus
from tunery.core.roofs import Roof
from tunery.core.settings import Settings
from tunery.cost_model.accuracy import Pairs
from tunery.db.devices import Sighting
from tunery.db.leases import Lease, SliceResult
from tunery.db.models import WorkerRow, now
from tunery.db.store import Store
from tunery.db.winners import Winner
from tunery.db.workers import Beat
from tunery.measure.messages import DeviceInfo
from tunery.workloads.tensors import TensorSpec

pytestmark = pytest.mark.slow

SQUARE = TensorSpec("a", (500, 500), "float32")  # a million bytes


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with contextlib.closing(Store(Settings(home=home))) as store:
        for _ in range(25):
            store.jobs.cancel(store.jobs.submit(request({"op": "softmax", "shape": [9]})).id)
        ids = {}
        for threads, timing in enumerate(Timing, 1):
            lease, _ = begun(store, timing, threads, arguments=(SQUARE,))
            cost = {Timing.MEASURED: 0.01, Timing.EMULATED: 1215}.get(timing)
            store.leases.commit(lease, failing(TrialStatus.BUILD_FAILED, HTML))
            store.leases.commit(lease, winning(cost, timing=timing))
            store.leases.commit(lease, SliceResult(error=HTML))
            ids[timing] = lease.job_id
        waiting = Lease(store.jobs.submit(request(target="cuda:sm_90")).id, "mine")
        store.leases.take(waiting)
        store.leases.park(waiting, f"a measurer for {HTML}")
        store.devices.saw([Sighting(HTML, "1", DeviceInfo("cuda", HTML, 1, "{}"), "gpus:9090")])
        store.leases.release(waiting)
        store.workers.beat(Beat(HTML, waiting.job_id, 0.5, {HTML: 0.25}, False))
        with store.engine.begin() as connection:  # so that it is never taken for dead
            connection.execute(update(WorkerRow).values(last_heard_at=now() + timedelta(days=1)))
        store.trials.save_cost_model("cpu", b"", 120, {"stride": 0.75, "steps": 0.25})
        for right in (20, 30, 45, 45):
            store.trainings.add("cpu", 120, Pairs(50, right))
        yield SimpleNamespace(home=home, store=store, ids=ids, port=free_port())


def serving(stored):
    no_queue = f"redis+socket://{stored.home}/none"
    tokens = {"TUNERY_TOKEN": "writer", "TUNERY_READ_TOKEN": "reader"}
    return Server(stored.home, stored.port, TUNERY_REDIS_URL=no_queue, **tokens)


@pytest.fixture(scope="module")
def server(stored):
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(serving(stored)).url
        yield SimpleNamespace(
            url=url, stop=stack.close, start=lambda: stack.enter_context(serving(stored))
        )


def sign_in(page, path, token="writer"):
    page.goto(f"/#{path}")
    field(page, "Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def views(stored):
    job = f"/jobs/{stored.ids[Timing.MEASURED]}"
    return {
        "/": "softmax",
        "/new": "The same request with curl",
        job: "Where the time went",
        f"{job}?tab=compare&b=1": HTML,
        f"{job}?tab=apply": "log/apply.py",
        "/records": "Measure the roof",
        "/devices": "gpus:9090",
        "/cost-model": "stride",
        "/nowhere": "No such page",
    }


def test_a_token_is_asked_for_kept_and_obeyed(page, stored):
    page.goto("/#/new")
    field(page, "Token").fill("wröng")
    press(page, "Sign in")
    expect_problem(page, "Token", "The server has no such token.")
    sign_in(page, "/new", " reader ")
    page.reload()
    expect(page.get_by_role("button", name="Submit job")).to_be_disabled()
    expect(page.locator("pre")).to_contain_text("Bearer $TUNERY_TOKEN")
    page.goto("/#/records?target=1-measured")
    with page.expect_download() as download:
        card(page, "Logs").get_by_role("button").click()
    assert json.loads(zipfile.ZipFile(download.value.path()).read("manifest.json"))["threads"] == 1
    assert download.value.suggested_filename == "tunery-log-cpu-Chip-1-thread-measured.zip"
    press(page, "Sign out")
    page.reload()
    expect(field(page, "Token")).to_be_visible()


def test_only_the_page_itself_is_open_and_its_policy_is_enforced(page):
    page.foreseen += ["TrustedHTML", "TrustedScript", "Content Security Policy"]
    policy = page.goto("/").headers["content-security-policy"]
    assert "script-src 'self';" in policy and "unsafe" not in policy
    for path in ("dashboard/fleet", "dashboard/records", "v1/jobs"):
        assert page.request.get(path).status == 401
    attempt = (
        "html => { try { document.body.innerHTML = html } catch (error) { return error.name } }"
    )
    assert page.evaluate(attempt, HTML) == "TypeError"


def test_every_view_has_a_url_fits_a_phone_and_keeps_html_as_text(page, stored):
    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, "/")
    with_html = set()
    for path, text in views(stored).items():
        page.goto(f"/#{path}")
        page.reload()
        expect(page.get_by_role("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert_no_markup(page)
        with_html |= {path} if HTML in page.get_by_role("main").inner_text() else set()
    assert {"/devices", f"/jobs/{stored.ids[Timing.MEASURED]}"} <= with_html


def test_jobs_are_paged_and_filtered(page, stored):
    rows = page.locator("tbody tr")
    sign_in(page, "/")
    expect(rows).to_have_count(25)
    follow(page, "Older")
    expect(rows).to_have_count(4)
    field(page, "Search").press_sequentially("K=29 MATMUL")
    expect(field(page, "Search")).to_have_value("K=29 MATMUL")
    field(page, "State").select_option("failed")
    expect(rows).to_have_count(3)
    page.reload()
    expect(rows).to_have_count(3)
    field(page, "State").select_option("")
    field(page, "Target").select_option(label="cuda:sm_90")
    expect(rows).to_have_text([re.compile("Waiting for a measurer for <img")])


def test_what_was_not_measured_never_looks_as_if_it_were(page, stored):
    shown = {
        Timing.MEASURED: "100 GFLOP/s",
        Timing.EMULATED: "1,215 packets emulated",
        Timing.NONE: "not measured",
    }
    sign_in(page, "/")
    for timing, text in shown.items():
        for path in ("/", "/records", f"/jobs/{stored.ids[timing]}"):
            page.goto(f"/#{path}")
            expect(page.locator(f".result[data-timing={timing}]")).to_contain_text(text)
        if timing != Timing.MEASURED:
            expect(card(page, "Rules")).to_be_visible()
            assert not re.search(r"GFLOP|[\d,]+ (ms|min)", page.get_by_role("main").inner_text())
    page.goto(f"/#/jobs/{stored.ids[Timing.EMULATED]}")
    assert plotted(page, CURVE)["rule"] == [[0, 1215]]
    expect(card(page, CURVE).locator(".chip")).to_have_text("emulated")


def test_the_keyboard_reaches_a_job_and_the_theme_is_kept(page, stored):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    sign_in(page, "/?state=failed")
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(3)
    for key in ["Tab", "Enter", *["Tab"] * 5, "Enter"]:
        page.keyboard.press(key)
    page.wait_for_url(f"**/{stored.ids[Timing.NONE]}")
    expect(page.get_by_role("main")).to_be_focused()
    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    field(page, "Theme").select_option("light")
    page.reload()
    assert background() == light


def test_the_cost_model_is_judged_over_time(page):
    sign_in(page, "/cost-model")
    assert [y for _, y in plotted(page, "Rank accuracy")["accuracy"]] == [0.4, 0.6, 0.9, 0.9]
    expect(page.locator("dl")).to_contain_text("70%over 200 pairs")


def test_the_roof_is_measured_by_one_job_that_the_page_follows(page, stored):
    store, roofline = stored.store, card(page, "Roofline")
    sign_in(page, "/records?search=500x500")
    assert plotted(page, "Roofline") == {"records": [[1000, 100]]}
    for ending in (SliceResult(error="no compiler"), SliceResult(finished=True)):
        page.get_by_role("button", name="Measure the roof").dblclick()
        expect(roofline).to_contain_text("Measuring the roof")
        page.reload()
        [job] = store.jobs.newest("queued", 9, None, "Roof of Chip")
        store.leases.take(lease := Lease(job.id, "mine"))
        store.leases.park(lease, "a measurer with Chip")
        store.leases.release(lease)
        expect(roofline).to_contain_text("waiting for a measurer with Chip")
        store.leases.unpark_all()
        store.leases.take(lease)
        roof = ending.finished and Roof(peaks={"float32": 200}, bandwidths={9: 80, 10**9: 20})
        store.leases.commit(lease, replace(ending, roof=roof))
        expect(roofline).to_contain_text(ending.error or "Measure the roof again")
    lines = wait_until(lambda: plotted(page, "Roofline").get("float32 peak, 200 GFLOP/s"))
    assert lines[0] == [2.5, 200] and plotted(page, "Roofline")["main memory, 20 GB/s"][1] == [
        10,
        200,
    ]
    expect(card(page, "Best records")).to_contain_text("50%")
    field(page, "Search").fill("500x50")
    expect(card(page, "Best records").get_by_text("No record matches")).to_be_in_viewport()
    page.goto(f"/#/jobs/{job.id}")
    expect(page.get_by_role("main")).to_contain_text("This job measures the most arithmetic")


def test_with_noisy_timings_every_time_was_seen_and_the_winner_is_first(page, stored):
    """The winner's own trial fell in a slow spell, and the scale of the ratios is far off."""
    noise, (lease, _) = random.Random(5), begun(stored.store, "noise", threads=7)
    trials = []
    for number in range(30):
        latency = noise.uniform(1.2e-4, 9e-4)
        [trial] = winning(latency, f"rule_{number % 3}", knobs={"depth": NO_LIMIT}).trials
        trials.append(replace(trial, comparable_s=latency * noise.uniform(0.1, 9)))
    [slowest] = winning(1.69e-3, "steady").trials
    result = SliceResult([*trials, slowest], Winner(slowest, 1.58e-4), finished=True)
    stored.store.leases.commit(lease, result)
    sign_in(page, "/")
    headers = {"Authorization": "Bearer reader"}
    assert_times_were_seen(page, lease.job_id, lambda path: page.request.get(path, headers=headers))
    expect(card(page, "Two trials side by side")).to_contain_text("no limit")
    follow(page, "Search")
    rival = min(trial.latency_s for trial in trials) * 1e6
    expect(card(page, "Rules").locator("p").first).to_have_text(
        re.compile(
            rf"steady won the race.*brief\s+timings.* 1\.69 ms .* {rival:.0f} µs, so the race", re.S
        )
    )


def test_the_apis_description_needs_no_other_host(page):
    page.goto("/docs")
    expect(page.get_by_text("/v1/jobs/{id}/cancel").first).to_be_visible()


def test_a_crowd_is_drawn_whole_under_an_earlier_jobs_record(page, stored):
    store = stored.store
    store.leases.commit(begun(store, "crowd", threads=8)[0], winning(0.5))
    lease, _ = begun(store, "crowd", threads=8)
    store.leases.commit(lease, SliceResult([winning(1 + n / 1000).trials[0] for n in range(1500)]))
    sign_in(page, f"/jobs/{lease.job_id}?against=trials")
    expect(card(page, "Rules")).to_contain_text("from an earlier job")
    series = plotted(page, CURVE)
    assert series["an earlier job's record"] == [[0, 2], [1500, 2]]
    assert len(series["rule"]) == 1500
    canvas = card(page, CURVE).locator("canvas")
    dot = "c => { const { x, y } = Chart.getChart(c).getDatasetMeta(2).data[50]; return { x, y } }"
    canvas.click(position=canvas.evaluate(dot))
    expect(card(page, "Two trials side by side")).to_contain_text(re.compile(r"Trial \d{3}"))


def test_a_page_follows_its_job_through_a_restart_and_a_retraction(page, server, stored):
    page.foreseen.append("net::ERR_")
    lease, task = begun(stored.store, "restart", threads=9)
    stored.store.leases.commit(lease, winning(0.5))
    sign_in(page, f"/jobs/{lease.job_id}")
    assert plotted(page, CURVE)["rule"] == [[0, 2]]
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    assert plotted(page, CURVE)["rule"] == [[0, 2]]
    wrong = {stored.store.trials.best(task).trial_id: (TrialStatus.WRONG, "it differs")}
    stored.store.leases.commit(lease, SliceResult(retracted=wrong))
    stored.store.leases.commit(lease, winning(1.0))
    server.start()
    wait_until(lambda: plotted(page, CURVE)["rule"] == [[0, 1]])
    expect(card(page, "Failures")).to_contain_text("it differs")
    expect(page.get_by_role("alert")).to_have_count(0)
