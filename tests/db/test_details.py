"""The queries behind the dashboard."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest

from tests.db.steps import begun, failing, model_job, winning
from tests.support import request
from tunery.cli.report import plain_console
from tunery.cli.tables import print_functions
from tunery.core.errors import InvalidError, NotFoundError
from tunery.core.results import Timing, TrialStatus
from tunery.core.roofs import Roof
from tunery.cost_model.accuracy import Pairs
from tunery.db import job_details, trainings, workers
from tunery.db.leases import Lease, SliceResult
from tunery.db.record_search import Wanted
from tunery.db.workers import Beat
from tunery.job_request import Budget
from tunery.workloads.tensors import TensorSpec


def test_failures_that_differ_in_numbers_are_one_and_time_adds_up(store):
    lease, _ = begun(store)
    assert store.details.details(lease.job_id, None).time_split is None
    for cause in ("no compiler", "off by 0.25 at 3", "off by -1e+07 at 12"):
        store.leases.commit(lease, failing(TrialStatus.WRONG, cause))
        store.leases.commit(lease, SliceResult(time_split={"build": 1.5, "search": 0}))
    details = store.details.details(lease.job_id, None)
    found = [(group.cause, group.count, group.first) for group in details.failures]
    assert found == [("off by 0.25 at 3", 2, 2), ("no compiler", 1, 1)]
    assert details.time_split == {"build": 4.5, "search": 0}
    with pytest.raises(NotFoundError, match="no function"):
        store.details.details(lease.job_id, "absent")


def test_points_come_in_pages(store, monkeypatch):
    monkeypatch.setattr(job_details, "POINTS_A_PAGE", 2)
    lease, _ = begun(store)
    for progress in (failing(TrialStatus.CRASHED, "it crashed"), winning(2.0), winning(1.0)):
        store.leases.commit(lease, progress)
    pages = [store.details.points(lease.job_id, None, after) for after in (0, 2, 3)]
    found = [(page.cost, page.more, page.failed_earlier) for page in pages]
    assert found == [([None, 2], True, 0), ([1], False, 1), ([], False, 1)]
    assert {page.timing for page in pages} == {Timing.MEASURED}


def test_decisions_that_tvm_drew_are_named_by_their_step(store):
    steps = [[name, [], [], []] for name in ("GetLoops", "SamplePerfectTile")]
    lease, _ = begun(store)
    store.leases.commit(lease, winning(1.0, trace=json.dumps([steps, [[1, [4, 8]]]])))
    best = store.details.decisions(lease.job_id, None, None)
    assert (best.number, best.decisions) == (1, {"SamplePerfectTile 1": [4, 8]})
    later = begun(store)[0].job_id
    assert store.details.decisions(later, None, None).number is None
    both = [store.details.details(job, None) for job in (lease.job_id, later)]
    assert [(each.winner, each.inherited) for each in both] == [(1, False), (None, True)]
    assert store.details.decisions(lease.job_id, None, 2) is None


def test_shares_wait_for_every_function_and_none_is_tuning_once_the_job_has_ended(store):
    def functions(job_id):
        return [(each.name, each.state, each.share) for each in store.jobs.get(job_id).functions]

    whole, tune = model_job(store, "a", "b")
    tune(0, 1.0)
    assert functions(whole) == [("a", "tuning", None), ("b", "waiting", None)]
    tune(1, 3.0)
    assert functions(whole) == [("b", "tuning", 0.75), ("a", "tuning", 0.25)]
    part, tune = model_job(store, "c", "d")
    tune(0, 1.0)
    store.jobs.cancel(part)
    assert functions(part) == [("c", "tuned", None), ("d", "waiting", None)]


def test_a_range_has_its_shares_at_each_size(store, capsys):
    sampled = {f"{f} at n={n}": f"n={n}" for n in (1, 8) for f in ("dense", "norm")}
    job_id, tune = model_job(store, *sampled, "fixed", sampled_at=sampled)
    for place, latency in enumerate((2.0, 1.0, 16.0, 3.0, 1.0)):
        tune(place, latency)
    functions = store.jobs.get(job_id).functions
    at = {n: {f.function: f.shares[n] for f in functions if n in f.shares} for n in ("n=1", "n=8")}
    assert at["n=1"] == {"dense": 0.5, "norm": 0.25, "fixed": 0.25}
    assert at["n=8"] == {"dense": 0.8, "norm": 0.15, "fixed": 0.05}
    assert [each.share for each in functions] == [0.8, 0.5, 0.25, 0.25, 0.15]
    print_functions(plain_console(stderr=False), store.jobs.get(job_id))
    shown = re.findall(r"^At (.*):|^([\d.]+%).* (\w+)$", capsys.readouterr().out, re.M)
    assert " ".join(filter(None, itertools.chain(*shown))) == (
        "n=1 50.0% dense 25.0% norm 25.0% fixed n=8 80.0% dense 15.0% norm 5.0% fixed"
    )


def test_a_function_with_no_trial_is_not_called_tuned(store):
    first, tune = model_job(store, "a")
    tune(0, 1.0)
    second, _ = model_job(store, "a", retune=True)
    states = [store.jobs.cancel(each).functions[0].state for each in (first, second)]
    assert states == ["tuned", "reused"]


def test_a_timed_record_takes_the_place_of_an_untimed_one(store):
    def shown():
        records = [
            (r.title[-1], r.timing, r.verified_on) for r in store.search.find(Wanted(), 9, None)
        ]
        assert len(records) == sum(each.records for each in store.search.record_sets())
        return sorted(records)

    for name, device in (("a", "Chip"), ("b", None), ("c", None)):
        untimed = replace(winning(None, timing=Timing.NONE), on_emulator=not device)
        store.leases.commit(begun(store, name, device=device)[0], untimed)
    assert shown() == [
        ("a", "none", "device"),
        ("b", "none", "emulator"),
        ("c", "none", "emulator"),
    ]
    for name in "ab":
        store.leases.commit(begun(store, name)[0], winning(1.0))
    assert shown() == [
        ("a", "measured", "device"),
        ("b", "measured", "device"),
        ("c", "none", "emulator"),
    ]


def test_one_job_measures_a_roof_and_each_record_has_the_roof_of_its_dtype(store):
    for dtype, rule in (("float32", "rule"), ("uint8", "rule"), ("float64", "winograd")):
        lease, task = begun(store, dtype, arguments=(TensorSpec("a", (4,), dtype),))
        store.leases.commit(lease, winning(0.01, rule, knobs={"side": 4}))
    with ThreadPoolExecutor(4) as threads:
        [job_id] = {each.job.id for each in threads.map(store.roofs.measure, [task.setup_id] * 8)}
    store.leases.take(lease := Lease(job_id, "mine"))
    peaks = {"float32": 200, "int8": 800, "float64": 100}
    for roof in (Roof(peaks=peaks, bandwidths={1000: 90, 10**9: 9}), Roof(peaks={"int8": 1})):
        store.leases.commit(lease, SliceResult(roof=roof))
    shares = {r.place.peak: r.place.share for r in store.search.find(Wanted(), 9, None)}
    assert shares == pytest.approx({"float32": 0.5, "int8": 0.125, "float64": 0.25})
    assert store.roofs.measure(task.setup_id).job.id == job_id
    store.leases.commit(lease, SliceResult(finished=True))
    assert store.roofs.measure(task.setup_id).job.id != job_id
    with pytest.raises(NotFoundError, match="no such device"):
        store.roofs.measure(99)


def test_workers_and_what_waits_for_them(store, monkeypatch):
    held, _ = begun(store)
    store.workers.beat(Beat("a", None, 0, {}, False))
    queued = [store.jobs.submit(request()).id for _ in range(3)]
    store.leases.take(parked := Lease(queued[1], "mine"))
    store.leases.park(parked, "a GPU")
    store.leases.release(parked)
    waiting = [(each.waiting_for, each.jobs, each.oldest_id) for each in store.workers.waiting()]
    assert waiting == [("its turn", 2, queued[0]), ("a GPU", 1, queued[1])]
    for name in "aab":
        store.workers.beat(Beat(name, held.job_id, 0.5, {"gpu": 0.25}, False))
    store.workers.forget("b")
    [worker] = store.workers.all()
    assert (worker.name, worker.state, worker.job_title) == ("a", "busy", "matmul m=37 n=45 k=29")

    def state_after(seconds):
        monkeypatch.setattr(
            workers, "now", lambda: worker.last_heard_at + timedelta(seconds=seconds)
        )
        return store.workers.all()[0].state

    assert [state_after(seconds) for seconds in (5, 7, 16)] == ["busy", "silent", "offline"]
    store.jobs.cancel(held.job_id)
    assert state_after(0) == "idle"


def test_only_the_latest_trainings_of_each_kind_are_kept(store, monkeypatch):
    monkeypatch.setattr(trainings, "KEPT_TRAININGS", 2)
    for examples, kind in enumerate(["cuda", "cpu", "cpu", "cpu"]):
        store.trials.save_cost_model(kind, b"", examples)
        store.trainings.add(kind, examples, Pairs(2, 1))
    kept = {r.kind: [each.examples for each in r.trainings] for r in store.trainings.reports()}
    assert kept == {"cpu": [2, 3], "cuda": [0]}


def test_tuning_more_keeps_the_request_and_the_limits(store, settings):
    first = store.jobs.submit(request(target="cuda:sm_80", seed=7, priority=3, trials=5))
    more = store.jobs.tune_more(first.id, Budget())
    kept = {"title", "workload", "target", "seed", "priority", "state"}
    assert more.model_dump(include=kept) == first.model_dump(include=kept)
    assert (more.trials, more.seconds) == (None, 60) and more.id != first.id
    links = [store.details.details(job.id, None) for job in (first, more)]
    assert [(each.continues, each.continued_by) for each in links] == [
        (None, [more.id]),
        (first.id, []),
    ]
    store.jobs._settings = settings.model_copy(update={"max_trials": 9})
    with pytest.raises(InvalidError, match="TUNERY_MAX_TRIALS"):
        store.jobs.tune_more(first.id, Budget(trials=10))
