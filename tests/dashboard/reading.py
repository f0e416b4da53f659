"""Reading the dashboard's pages as a user would."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from playwright.sync_api import expect
from tvm import te

from tests.support import PATIENCE_SECONDS, environment, wait_until

CURVE = "Best speed against time"
SECONDS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}
HTML = "<img src=x onerror=alert(1)><script>alert(2)</script>"

_PLOTTED = """canvas => Object.fromEntries((Chart.getChart(canvas)?.data.datasets ?? []).map(
  ({ label, crowd, data }) => [label, (crowd ?? data).map(({ x, y }) => [x, y])]))"""


def card(page, title):
    return page.get_by_role("region", name=title)


def field(page, label):
    """A letter stands for an operator's size, whose label ends with it."""
    is_letter = len(label) == 1
    return page.get_by_label(re.compile(rf"\({label}\)$") if is_letter else label, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("main").get_by_role("link", name=name, exact=True).click()


def plotted(page, title):
    """The points of a card's chart, by series."""
    return wait_until(lambda: card(page, title).locator("canvas").evaluate(_PLOTTED))


def expect_problem(page, label, pattern):
    expect(field(page, label)).to_have_attribute("aria-invalid", "true")
    expect(field(page, label)).to_have_accessible_description(
        re.compile(re.escape(pattern)) if isinstance(pattern, str) else pattern
    )


def job_shown(page):
    page.wait_for_url("**/#/jobs/*")
    return page.url.partition("#/jobs/")[2].partition("?")[0]


def assert_no_markup(page):
    assert page.locator("main img, main script").count() == 0


def assert_times_were_seen(page, job_id, get):
    """Each kernel's time on a finished job's pages is one in the API, and the winner leads."""
    job = get(f"/v1/jobs/{job_id}").json()
    best, trials = job["best"], get(f"/v1/jobs/{job_id}/trials").json()["trials"]
    seen = [best["latency_s"], *filter(None, (trial["latency_s"] for trial in trials))]
    [winner] = (trial["number"] for trial in trials if trial["id"] == best["trial_id"])

    def times(region):
        found = re.findall(r"([\d.]+) (ns|µs|ms|s)\b", region.inner_text())
        shown = [float(figure) * SECONDS[unit] for figure, unit in found]
        assert shown and set(map(rounded, shown)) <= set(map(rounded, seen)), (shown, seen)
        return list(map(rounded, shown))

    def rounded(seconds):
        return f"{seconds:.2e}"

    page.goto(f"/#/jobs/{job_id}")
    first = card(page, "Rules").locator("tbody tr").first
    expect(first).to_contain_text(re.compile(rf"{best['rule']}\s+winner"))
    expect(card(page, "Rules").locator("p").first).to_contain_text(f"{best['rule']} won")
    brief, raced = rounded(trials[winner - 1]["latency_s"]), rounded(best["latency_s"])
    assert times(first) == [brief, raced]
    assert times(page.locator("dl > div", has_text="Latency")) == [rounded(best["latency_s"])]
    series = plotted(page, CURVE)
    [[_, top]] = series["winner"]
    assert not best["gflops"] or top == pytest.approx(best["gflops"])
    for _, speed in (point for points in series.values() for point in points):
        assert top * best["latency_s"] / speed in [pytest.approx(each) for each in seen]

    follow(page, "Compare trials")
    leaders, pair = card(page, "The leading trials"), card(page, "Two trials side by side")
    expect(leaders.locator("tbody tr").first).to_contain_text(
        re.compile(rf"Trial {winner}\s+winner")
    )
    assert times(leaders)[:2] == [brief, raced]
    expect(pair.get_by_role("row", name="In the race")).to_contain_text(re.compile(r"\d"))
    assert times(pair.get_by_role("row", name="Brief timing"))[0] == brief
    assert times(pair.get_by_role("row", name="In the race"))[0] == raced


def run_apply_tab(page, folder, **variables):
    """Download the log of the job shown, and run both snippets as they stand."""
    follow(page, "Apply")
    download(page, "Download the log", folder)
    run_shown(page, "Unpack it", folder)
    return run_shown(page, "Then run this", folder, **variables)


def download(page, button, folder):
    with page.expect_download(timeout=PATIENCE_SECONDS * 1000) as started:
        press(page, button)
    started.value.save_as(folder / started.value.suggested_filename)


def run_shown(page, title, folder, **variables):
    """The output of a snippet of Python or of shell, which must give no warning."""
    program = [sys.executable, "-I"] if "Python" in title or "Then run" in title else ["sh"]
    variables = environment(folder / "home", **variables)
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    options = {"cwd": folder, "env": variables, "timeout": PATIENCE_SECONDS, "text": True}
    done = subprocess.run([*program, "-c", snippet(page, title)], capture_output=True, **options)
    assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
    return done.stdout


def snippet(page, title):
    return page.get_by_role("group", name=title).inner_text()


def curl_shown(page):
    return snippet(page, "The same request with curl")


def run_curl(command, folder):
    command = command.replace("curl", "curl --silent --noproxy '*'", 1)
    return json.loads(subprocess.check_output(["sh", "-c", command], cwd=folder))


def doubling(name):
    x = te.placeholder((33, 65), "float32", name)
    return tvm.ir.save_json(te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] * 2)]))
