"""The API's speed and memory over a large store, which is filled with copies of one real job."""

import contextlib
import http.client
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from sqlalchemy import Connection, Table, func, insert, literal, select, update

from benchmarks.tuners import ENVIRONMENT
from tunery.core.settings import Settings
from tunery.db.models import Base
from tunery.db.store import Store
from tunery.job_request import JobRequest
from tunery.workers.processes import WorkerProcesses
from tunery.workers.worker import Worker

# Its records are traces. A million replacements would take tens of gigabytes.
WORKLOAD = {"op": "matmul", "m": 96, "n": 80, "k": 64}
REAL_TRIALS, COPIES = 10, 10
IN_THE_LOG = 1000
CLIENTS, SECONDS = 16, 10
JOBS, WORKLOADS, SETUPS, TRIALS, RECORDS = map(
    Base.metadata.tables.__getitem__, ("jobs", "workloads", "setups", "trials", "records")
)


def first_row(connection: Connection, table: Table) -> dict[str, Any]:
    return dict(connection.execute(select(table).order_by(*table.primary_key)).mappings().first())


def grow(connection: Connection, numbers: range) -> None:
    """A workload, a job, 100 trials and a record for each number. The real job is number 1."""
    job, workload = first_row(connection, JOBS), first_row(connection, WORKLOADS)
    connection.execute(
        insert(WORKLOADS), [workload | {"id": n, "structural_hash": str(n)} for n in numbers]
    )
    own = [{"number": n, "id": f"{n:032x}", "workload_id": n} for n in numbers]
    connection.execute(
        insert(JOBS),
        [job | each | {"setup_id": 2 + (each["number"] > IN_THE_LOG + 1)} for each in own],
    )
    is_new = JOBS.c.number >= numbers.start
    for copy in range(COPIES):
        columns = {column.name: column for column in TRIALS.c if column.name != "id"}
        columns |= {"job_id": JOBS.c.id, "number": TRIALS.c.number + copy * REAL_TRIALS}
        columns |= {"workload_id": JOBS.c.workload_id, "setup_id": JOBS.c.setup_id}
        copies = select(*columns.values()).join_from(JOBS, TRIALS, TRIALS.c.job_id == job["id"])
        connection.execute(insert(TRIALS).from_select(columns, copies.where(is_new)))
    best = select(func.min(TRIALS.c.id)).where(TRIALS.c.job_id == JOBS.c.id, TRIALS.c.verified)
    connection.execute(update(JOBS).where(is_new).values(best_trial_id=best.scalar_subquery()))
    parts = JOBS.c.setup_id, literal("measured"), JOBS.c.workload_id, JOBS.c.best_trial_id
    records = select(*parts, JOBS.c.best_latency_s).where(is_new)
    connection.execute(insert(RECORDS).from_select(RECORDS.c.keys(), records))


def p95_ms(port: int, paths: Sequence[str]) -> float:
    deadline = time.monotonic() + SECONDS

    def client(seed: int) -> list[float]:
        connection, draw, times = (
            http.client.HTTPConnection("127.0.0.1", port),
            random.Random(seed),
            [],
        )
        while (start := time.monotonic()) < deadline:
            connection.request("GET", draw.choice(paths))
            answer = connection.getresponse()
            assert b"latency_s" in answer.read()
            times.append(time.monotonic() - start)
        return times

    with ThreadPoolExecutor(CLIENTS) as clients:
        times = [each for own in clients.map(client, range(CLIENTS)) for each in own]
    return statistics.quantiles(times, n=20)[-1] * 1e3


def download_s(port: int) -> float:
    start, connection = time.monotonic(), http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/v1/logs?device=In+the+log")
    assert connection.getresponse().read().count(b"workload_") >= 2 * IN_THE_LOG
    return time.monotonic() - start


def measure(settings: Settings, count: int) -> str:
    # With a queue named, it is a fleet's API. Nothing is submitted, so it never connects.
    queue = f"redis+socket://{settings.home}/none"
    variables = ENVIRONMENT | {"TUNERY_DATABASE_URL": settings.store_url, "TUNERY_REDIS_URL": queue}
    command = [sys.executable, "-m", "tunery", "serve", "--port", "0"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as api:
        try:
            port = int(re.findall(r":(\d+) ", api.stderr.readline())[0])
            numbers = range(2, count + 2)
            status = p95_ms(port, [f"/v1/jobs/{n:032x}" for n in numbers])
            record = p95_ms(port, [f"/v1/records?structural_hash={n}" for n in numbers])
            log = statistics.median(download_s(port) for _ in range(3))
            peak = int(
                re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{api.pid}/status").read_text())[0]
            )
        finally:
            api.terminate()
    sizes = f"{count * REAL_TRIALS * COPIES:,} | {count:,}"
    return f"| {sizes} | {status:.0f} ms | {record:.0f} ms | {log:.2f} s | {peak >> 10} MiB |"


def main(
    database_url: Annotated[str | None, typer.Option(help="An empty one. Default: SQLite.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home), database_url=database_url)
        store = Store(settings)
        if store.jobs.totals().jobs:
            raise SystemExit("the database must be empty")
        with contextlib.closing(WorkerProcesses(settings)) as processes:
            job = store.jobs.submit(JobRequest(workload=WORKLOAD, trials=REAL_TRIALS))
            Worker(store, processes, settings).run_job(job.id)
        with store.engine.begin() as connection:
            setup, devices = first_row(connection, SETUPS), {2: "In the log", 3: "Another"}
            connection.execute(
                insert(SETUPS), [setup | {"id": n, "device": d} for n, d in devices.items()]
            )
        typer.echo("| Trials | Workloads | Job, p95 | Record, p95 | Log of 1,000 | API's peak |")
        typer.echo("|---" * 6 + "|")
        for before, count in ((0, 1000), (1000, 10_000)):
            with store.engine.begin() as connection:
                grow(connection, range(before + 2, count + 2))
                connection.exec_driver_sql("ANALYZE")
            os.sync()
            typer.echo(measure(settings, count))


if __name__ == "__main__":
    typer.run(main)
