"""Tunes every workload that TVM's own test collection builds. Fails unless all are verified."""

import contextlib
from pathlib import Path

import typer
from tvm.s_tir.meta_schedule.testing.te_workload import CONFIGS, create_te_workload

from benchmarks.service import Service, as_tir


def main(trials: int = 4, folder: Path = Path("build/bench/coverage")) -> None:
    verified = []
    with contextlib.closing(Service(folder)) as service:
        for name, index in [(n, i) for n, (_, sizes) in CONFIGS.items() for i in range(len(sizes))]:
            try:
                function = create_te_workload(name, index)
            except RuntimeError as error:
                typer.echo(f"{name} {index}: TVM does not build it: {error}")
                continue
            job, wait_s = service.run(as_tir(function), trials)
            verified.append(job.best is not None and job.best.verified)
            result = f"{job.best.rule}, {job.best.gflops:.0f} GFLOP/s" if job.best else job.error
            typer.echo(f"{name} {index}: {result}, {job.trials_failed} failed, {wait_s:.0f} s")
    typer.echo(f"{sum(verified)} of {len(verified)} verified")
    raise typer.Exit(0 if all(verified) else 1)


typer.run(main)
