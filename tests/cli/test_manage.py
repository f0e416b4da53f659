"""Lists of workloads, and the commands that look after jobs: on a server, and on its store."""

import json
import re

import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

from tests import functions
from tests.support import SMALL_MATMUL, tunery

pytestmark = pytest.mark.slow


@pytest.fixture(params=["server", "store"])
def command(request, server, tmp_path):
    if request.param == "server":
        return lambda *words: tunery(tmp_path / "home", *words, "--server", server.url)
    return lambda *words: tunery(server.home, *words)


def records_in(folder):
    return len(ms.database.JSONDatabase(work_dir=str(folder)))


def test_a_list_gives_one_log_though_one_of_its_jobs_fails(command, tmp_path, request):
    overrun = {"op": "tir", "module": tvm.ir.save_json(functions.write_out_of_bounds)}
    lines = map(json.dumps, [SMALL_MATMUL, overrun, {"op": "reduce", "shape": "9x9"}])
    (tmp_path / "list.jsonl").write_text("\n".join(lines))
    result = command(
        "tune", tmp_path / "list.jsonl", "--trials", 0, "--json", "--out", tmp_path / "log"
    )
    states = [job["state"] for job in json.loads(result.stdout)]
    on_server = request.node.callspec.id == "server"  # which makes no job of it
    assert states == ["succeeded", *["failed"] * (not on_server), "succeeded"]
    assert result.returncode == 1 and re.search(r"error: \w+\(float32\[.*\): ", result.stderr)
    assert records_in(tmp_path / "log") == 2


def test_looking_after_jobs(command, server, tmp_path):
    waiting = server.submit(target="cuda:sm_90")
    running = server.submit({"op": "matmul", "m": 20, "n": 40, "k": 24}, trials=4)
    followed = command("follow", running)
    assert followed.returncode == 0 and "GFLOP/s" in followed.stdout
    assert "queued (waiting for a measurer for" in command("show", waiting).stdout
    assert json.loads(command("cancel", waiting, "--json").stdout)["state"] == "cancelled"
    _, newest, older = command("jobs", "--limit", 2).stdout.splitlines()
    assert (newest.split()[:3], older.split()[:2]) == (
        [running, "succeeded", "4"],
        [waiting, "cancelled"],
    )

    assert command("download", running, "--top", 3, "--out", tmp_path / "log").returncode == 0
    assert records_in(tmp_path / "log") == 3
    assert command("download", "--out", tmp_path / "log").returncode == 0
    assert records_in(tmp_path / "log") == 1
    assert command("download", running, "--kernel", "--out", tmp_path).returncode == 0
    assert (tmp_path / "kernel.so").exists()
    missing = command("show", "nothing")
    assert (missing.returncode, missing.stderr) == (1, "error: id: there is no job 'nothing'\n")
