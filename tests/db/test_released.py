"""What a released Tunery stored must keep opening. Add a dump for each new schema; change none."""

import contextlib
import json
import sqlite3
from pathlib import Path

import numpy as np
import pytest

from tests.support import apply_with_stock_tvm, job_log, random_arrays, request, run_job, tunery
from tunery.db.store import Store
from tunery.logs.folder import write_log

pytestmark = pytest.mark.slow

# Each holds one finished job of two trials for this workload.
DUMPS = sorted(Path(__file__).with_name("released").glob("*.sql"))
WORKLOAD = {"op": "matmul", "m": 7, "n": 17, "k": 5}
# From the second on, each also holds a model of that function and a broken one.
MODEL = [("product", 3, "reused"), ("broken", 1, "failed")]


@pytest.mark.parametrize("dump", DUMPS, ids=lambda path: path.stem)
def test_a_released_store_opens_whole(settings, tmp_path, dump):
    """On SQLite as it is, and on PostgreSQL after a copy."""
    settings.home.mkdir()
    with contextlib.closing(sqlite3.connect(settings.home / "tunery.db")) as database:
        database.executescript(dump.read_text())
    if settings.database_url:
        copied = tunery(settings.home, "copy-store", settings.database_url)
        assert "workloads: 1," in copied.stdout, copied.stderr
    with contextlib.closing(Store(settings)) as store:
        *models, job = store.jobs.newest(state=None, limit=9, before=None)
        for model in models:
            assert [(f.name, f.calls, f.state) for f in model.functions] == MODEL
            assert job_log(store, model.id).model["functions"][0]["workload"] == 0
        assert (job.state, job.best.verified, job.best.verified_on) == ("succeeded", True, "device")
        assert len(store.jobs.trials(job.id, limit=9)) == 2
        if dump.stem >= "0008":
            again = store.jobs.submit(request(WORKLOAD, trials=2), idempotency_key="first")
            assert again.id == job.id
        write_log(tmp_path, job_log(store, job.id).files())
        assert run_job(store, settings, request(WORKLOAD, trials=1)).state == "succeeded"
        with store.engine.connect() as connection:
            count = connection.exec_driver_sql("SELECT count(*) FROM workloads").scalar()
        assert count == 1, "the catalog must still give the function that was stored"
    # The dump's CPU may have instructions that this one lacks.
    manifest = json.loads((file := tmp_path / "manifest.json").read_text())
    file.write_text(json.dumps(manifest | {"target": {"kind": "llvm", "num-cores": 2}}))
    a, b = random_arrays((7, 5), (5, 17))
    np.testing.assert_allclose(apply_with_stock_tvm(tmp_path, [a, b]), a @ b, atol=1e-5)


def test_a_released_transpose_loses_its_count_of_operations(settings):
    settings = settings.model_copy(update={"database_url": None})
    settings.home.mkdir()
    with contextlib.closing(sqlite3.connect(settings.home / "tunery.db")) as database:
        database.executescript(DUMPS[-1].read_text())
        database.executescript("UPDATE workloads SET title = 'transpose dtype=float16 shape=7,5'")
    with contextlib.closing(Store(settings)) as store:
        best = store.jobs.newest(state=None, limit=9, before=None)[-1].best
    assert best.latency_s and best.gflops is None
