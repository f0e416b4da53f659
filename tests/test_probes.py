"""The probes that measure a roof: a real job on the CPU, and the GPUs' on their emulators."""

from dataclasses import replace

import pytest
import tvm

from tests.support import request, require_tools, run_job, run_queued
from tunery.backends.registry import backend_named
from tunery.db.record_search import Wanted

pytestmark = pytest.mark.slow

PLAIN = {"float16", "bfloat16", "float32", "float64", "int8"}
FLOAT8 = {"float8_e4m3fn", "float8_e5m2"}


def test_a_job_measures_the_cpus_roof_and_counts_an_earlier_releases_work(store, settings):
    run_job(store, settings, request(trials=1))
    with store.engine.begin() as connection:
        connection.exec_driver_sql(
            "UPDATE workloads SET touched_bytes = NULL, sums_integers = NULL"
        )
    assert store.search.find(Wanted(), 9, None)[0].place is None
    [record_set] = store.search.record_sets()
    job = run_queued(store, settings, store.roofs.measure(record_set.setup).job)
    assert (job.state, job.error, job.has_log) == ("succeeded", None, False)
    roof = store.roofs.of(record_set.setup).roof
    assert roof.peaks.keys() == PLAIN and len(roof.bandwidths) >= 4
    [record] = store.search.find(Wanted(), 9, None)
    assert record.place.intensity == pytest.approx(
        2 * 37 * 45 * 29 / 4 / (37 * 29 + 29 * 45 + 37 * 45)
    )
    assert record.place.peak == "float32" and record.place.share > 0


@pytest.mark.parametrize(
    ("kind", "architecture", "dtypes"),
    [
        ("cuda", "sm_80", PLAIN | {"tf32", "int4"}),
        ("cuda", "sm_90", PLAIN | FLOAT8 | {"tf32"}),
        ("rocm", "gfx942", PLAIN),
    ],
)
def test_a_gpus_probes_compile_and_do_the_work_that_they_claim(
    kind, architecture, dtypes, tmp_path
):
    require_tools(kind)
    backend = backend_named(kind)
    config, gpu = backend.complete_target({"arch": architecture, "mcpu": architecture}, None)
    target, gpu = tvm.target.Target(config), replace(gpu, processors=1, l2_bytes=1 << 15)
    probes = list(backend.probes(target, gpu))
    assert {dtype for probe, _ in probes for dtype in probe.dtypes} == dtypes
    for probe, module in probes:
        # Those with no matrix instruction are the same on both of NVIDIA's.
        if architecture == "sm_80" and (probe.level_bytes or probe.growth == 1):
            continue
        assert backend.build(module, target, gpu, link=True).encode()
        verdict = backend.emulate(module, target, gpu, probe.write_cases(tmp_path / "c.npz", 3), 1)
        assert getattr(verdict, "ok", False), (probe.dtypes, verdict)
