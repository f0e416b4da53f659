"""What the pages say of jobs and records in each state. The store is made up, with no worker."""

import contextlib
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.dashboard.reading import card, expect_problem, field, follow, plotted
from tests.db.steps import begun, failing, model_job, operator_record, winning
from tests.support import Server, request
from tunery.core.comparison import Comparison, SizeReport
from tunery.core.jobs import FunctionState
from tunery.core.results import TrialStatus
from tunery.core.settings import Settings
from tunery.db.functions import FunctionChange
from tunery.db.leases import Lease, SliceResult
from tunery.db.store import Store

pytestmark = pytest.mark.slow

COMPARISON = "Compared with its source"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with Server(home, TUNERY_REDIS_URL=f"redis+socket://{home}/none") as server:
        yield server


@pytest.fixture(scope="module")
def store(server):
    with contextlib.closing(Store(Settings(home=server.home))) as store:
        yield store


def main(page):
    return page.get_by_role("main")


def test_a_range_is_compared_at_the_top_with_its_speed_against_size(page, store):
    model = {"op": "model", "name": "m.onnx", "functions": [{"name": "dense", "module": "{}"}]}
    job = store.jobs.cancel(store.jobs.submit(request(model)).id)
    sizes = [
        SizeReport(
            sizes={"batch": 2, "length": n}, outcome="agrees", latency_s=n, source_latency_s=s
        )
        for n, s in ((1, 3), (64, 32))
    ]
    store.comparisons.add(
        job.id,
        Comparison(
            outcome="agrees", source="Peer", sizes=sizes, busy=True, unreached=["that branch"]
        ),
    )
    page.goto(f"/#/jobs/{job.id}")
    expect(page.get_by_role("region").first).to_have_accessible_name("Compared with its source")
    speeds = plotted(page, "Compared with its source")
    assert speeds == {"built model": [[1, 3], [64, 0.5]], "Peer": [[1, 1], [64, 1]]}
    shown = card(page, "Compared with its source")
    expect(shown).to_contain_text(
        re.compile(r"Speed\s*1\.22.*Worst size\s*0\.5\D.*length=64", re.S)
    )
    for sentence in (
        "slower than its source at 1 of the 2 sizes",
        "too busy",
        "reached that branch",
    ):
        expect(shown).to_contain_text(sentence)
    expect(card(page, "Functions")).to_contain_text("not tuned")
    follow(page, "Time and failures")
    page.goto("/#/?search=m.onnx")
    expect(page.locator("tbody tr")).to_contain_text(re.compile("1 function(?!s)"))


def test_a_loss_looks_like_one(page, store):
    job_id, _ = model_job(store, "lost", name="loser.onnx")
    store.jobs.cancel(job_id)
    sizes = [
        SizeReport(sizes={"n": n}, outcome="agrees", latency_s=1, source_latency_s=speed)
        for n, speed in ((1, 0.94), (8, 0.63), (64, 0.18))
    ]
    store.comparisons.add(job_id, Comparison(outcome="agrees", source="Peer", sizes=sizes))
    page.goto(f"/#/jobs/{job_id}")
    shown = card(page, COMPARISON)
    expect(shown.locator(".notice.bad")).to_contain_text("slower than its source at 3 of the 3")
    expect(shown.locator(".good")).to_have_count(0)
    expect(shown.locator("td .loss")).to_have_text(
        [re.compile(rf"0\.{digits}. slower") for digits in (94, 63, 18)]
    )
    page.goto("/#/?search=loser")
    expect(page.locator("td .loss")).to_have_text(re.compile(r"0\.474. slower"))


def test_a_range_lists_each_function_once_with_its_share_at_one_size(page, store):
    sampled = {f"{name} at n={n}": f"n={n}" for n in (1, 8, 64) for name in "fgh"}
    job_id, tune = model_job(store, *sampled, name="ranged.onnx", sampled_at=sampled)
    for place, latency in enumerate((1, 1, 2, 10, 6, 4, 80, 10, 10)):
        tune(place, latency)
    page.goto(f"/#/jobs/{job_id}")
    rows = card(page, "Functions").last.locator("tbody tr")
    for size, shares in {"n=8": "f50 g30 h20", "n=64": "f80 g10 h10"}.items():
        field(page, "Tuned size").select_option(size)
        expect(rows).to_have_text(
            [re.compile(rf"^{x[0]}\D.*\D{x[1:]}%", re.S) for x in shares.split()]
        )
    assert list(plotted(page, "The heaviest functions")) == ["after"], "none has a time before"
    expect(page.get_by_role("columnheader", name="Before")).to_have_count(0)
    expect(main(page)).not_to_contain_text("Sum of the functions")
    page.goto("/#/?search=ranged")
    expect(page.locator("tbody tr")).to_contain_text("3 functions")


def test_a_job_that_has_started_is_never_said_not_to_have(page, store):
    job_id, _ = model_job(store, "light", "late")
    page.goto(f"/#/jobs/{job_id}?function=late")
    expect(card(page, "Rules")).to_contain_text("has not had its turn yet")
    guessed = SliceResult(functions={0: FunctionChange(FunctionState.GUESSED)}, finished=True)
    store.leases.commit(Lease(job_id, "mine"), guessed)
    expect(card(page, "Rules")).to_contain_text("The job ended before any rule was tried")
    page.goto(f"/#/jobs/{job_id}?function=light")
    expect(card(page, "Rules")).to_contain_text("has the compiler's first guess")

    job = store.jobs.submit(request())
    page.goto(f"/#/jobs/{job.id}")
    expect(card(page, "Rules")).to_contain_text("has not started yet")
    expect(main(page)).to_contain_text("a worker, and none is running. Start tunery worker.")
    begun(store, "started", job=job)
    expect(card(page, "Rules")).to_contain_text("The first trials are under way")


def test_trials_past_the_budget_and_their_failures_read_plainly(page, store):
    lease, _ = begun(store, "over", job=store.jobs.submit(request(trials=2)))
    for _ in range(2):
        store.leases.commit(lease, failing(TrialStatus.BUILD_FAILED, "the build failed: no room"))
    store.leases.commit(lease, replace(winning(1.0), finished=True))
    page.goto(f"/#/jobs/{lease.job_id}")
    expect(page.locator("dl > div", has_text="Trials")).to_have_text(
        re.compile(r"Trials\s*3\s*for a budget of 2, since")
    )
    expect(card(page, "Failures").locator("tbody tr")).to_have_text(
        re.compile(r"^build failed\s*no room")
    )


def test_records_are_filtered_and_searched_as_the_page_shows_them(page, store):
    for words in ("matmul m=24 n=8 k=16 dtype=int4", "matmul m=24 n=8 k=16 dtype=fp8"):
        operator_record(store, words)
    operator_record(store, "transpose shape=11,13")
    model_job(store, "shared", name="one.onnx")[1](0, 1.0)
    model_job(store, "shared", name="two.onnx")
    rows = card(page, "Best records").locator("tbody tr")
    page.goto("/#/records")
    for dtype in ("int4", "float8_e4m3fn"):
        field(page, "Data type").select_option(dtype)
        expect(rows).to_have_text([re.compile(f"dtype={dtype}")])
    tensors = rows.locator("small").first.inner_text()
    field(page, "Data type").select_option("")
    field(page, "Search").fill("transpose")
    expect(rows).to_have_text([re.compile(r"^transpose(?!.*GFLOP).*1 s", re.S)])
    field(page, "Search").fill(tensors)
    expect(rows).to_have_text([re.compile("dtype=float8")])
    field(page, "Search").fill("shared")
    expect(rows).to_have_text([re.compile("In two.onnx, one.onnx")])

    page.goto("/#/records?target=abacus")
    expect_problem(page, "Target", "No record is for this target")
    expect(rows).to_have_count(0)
