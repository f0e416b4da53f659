"""Whose turn it is, and what happens when a message or a worker is lost."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import update

from tests.db.steps import begun, winning
from tests.support import request, wait_until
from tunery.core.errors import ConflictError, InvalidError
from tunery.db.leases import Lease
from tunery.db.models import WorkerRow, now
from tunery.db.store import Store
from tunery.db.workers import Beat
from tunery.workers.worker import Worker

WEEK = 7 * 24 * 3600


def test_the_highest_priority_goes_first_and_equals_take_turns(store):
    low, first, second = (store.jobs.submit(request(priority=p)).id for p in (-1, 5, 5))
    turns = []
    for _ in range(4):
        lease = Lease(store.leases.next_in_turn()[0], "mine")
        store.leases.take(lease)
        store.leases.release(lease)
        turns.append(lease.job_id)
    assert turns == [first, second] * 2
    assert all(store.leases.take(Lease(job_id, "others")) for job_id in (first, second))
    assert store.leases.next_in_turn() == [low], "a spare worker does not stand idle"


def next_turns(store, count):
    turns = []
    for _ in range(count):
        lease = Lease(store.leases.next_in_turn()[0], "mine")
        assert store.leases.take(lease)
        store.leases.release(lease)
        turns.append(lease.job_id)
    return turns


def test_jobs_with_no_trials_go_before_any_number_of_long_ones(store):
    long = [store.jobs.submit(request(seconds=WEEK)).id for _ in range(40)]
    assert next_turns(store, 20) == long[:16] + long[:4]
    instant = [store.jobs.submit(request(trials=0)).id for _ in range(6)]
    store.jobs.submit(request(trials=0, priority=-1))
    assert store.leases.call_next() == (instant[0], 0)
    assert next_turns(store, 12) == instant * 2, "a model needs many slices"
    for job_id in instant:
        store.jobs.cancel(job_id)
    assert next_turns(store, 1) == [long[4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "budget", [{}, {"trials": 64}, {"seconds": 30, "trials": 10**6}, {"seconds": WEEK, "trials": 9}]
)
def test_a_short_job_takes_turns_with_the_oldest(store, budget):
    long = [store.jobs.submit(request(seconds=WEEK)).id for _ in range(20)]
    next_turns(store, 16)
    short = store.jobs.submit(request(**budget)).id
    assert next_turns(store, 34) == [short, *long[:16]] * 2


def test_a_job_says_when_it_waits_for_a_turn(store):
    def waits_for(job_id):
        return store.jobs.get(job_id).waiting_for

    alone = store.jobs.submit(request())
    assert alone.waiting_for == "a worker, and none is running"
    store.workers.beat(Beat("worker", None, 0, {}, False))
    assert waits_for(alone.id) is None
    running, _ = begun(store, job=alone)
    equal, lower = (store.jobs.submit(request(priority=p)).id for p in (0, -1))
    expected = [None, "its turn", "jobs of a higher priority"]
    assert list(map(waits_for, (alone.id, equal, lower))) == expected
    assert [job.waiting_for for job in store.jobs.newest(None, 9, None)] == expected[::-1]

    store.leases.release(running)
    begun(store, job=store.jobs.get(equal))
    assert (waits_for(alone.id), waits_for(equal)) == ("its turn", None)
    assert store.jobs.cancel(lower).waiting_for is None


def test_a_dead_workers_last_word_does_not_count(store):
    job_id, cpu = store.jobs.submit(request()).id, "the CPU"
    store.workers.beat(Beat("host:1", job_id, 0, {}, False))
    store.leases.take(lease := Lease(job_id, "host:1 token"))
    store.leases.set_waiting(lease, cpu)
    assert store.jobs.get(job_id).waiting_for == cpu
    assert [(each.state, each.waiting_for) for each in store.workers.all()] == [("waiting", cpu)]
    with store.engine.begin() as connection:
        connection.execute(update(WorkerRow).values(last_heard_at=now() - timedelta(seconds=7)))
    assert store.jobs.get(job_id).waiting_for == "a worker, and none is running"
    store.workers.beat(Beat("host:2", None, 0, {}, False))
    assert store.jobs.get(job_id).waiting_for.startswith("another worker")
    assert store.workers.waiting()[0].waiting_for.startswith("another worker")


def test_in_a_fleet_a_job_with_no_trials_does_not_wait_for_its_message(store, settings, processes):
    long = store.jobs.submit(request(seconds=WEEK))
    message = store.leases.call_next()
    instant = store.jobs.submit(request({"op": "reduce", "shape": [9]}, trials=0))
    Worker(store, processes, settings).take_turn(*message)
    assert store.jobs.get(instant.id).state == "succeeded"
    assert store.leases.call_next() == message == (long.id, 0)


def test_a_job_is_called_once_and_again_only_when_its_message_may_be_lost(store):
    job = store.jobs.submit(request())
    with ThreadPoolExecutor(4) as executor:
        calls = list(executor.map(lambda _: store.leases.call_next(), range(8)))
    assert list(filter(None, calls)) == [(job.id, 0)]

    store.leases.seconds = 0.01
    other = store.jobs.submit(request())
    assert store.leases.call_next() == (other.id, 0) == wait_until(store.leases.call_next)


def test_a_turn_that_is_delivered_twice_is_taken_once(store):
    job = store.jobs.submit(request())
    _, turn = store.leases.call_next()
    lease = Lease(job.id, "mine")
    assert store.leases.take(lease, turn)
    store.leases.release(lease)
    assert not store.leases.take(lease, turn)
    assert store.leases.call_next() == (job.id, turn + 1)


def test_a_slice_that_kills_three_workers_fails_its_job(store):
    store.leases.seconds = 0.01

    def take_over(name):
        wait_until(lambda: store.leases.next_in_turn())
        return store.leases.take(lease := Lease(first.job_id, f"{name} token")) and lease

    first, _ = begun(store)
    take_over("a:1")
    store.leases.commit(take_over("b:2"), winning(1.0))  # the count starts again
    assert take_over("c:3")
    store.leases.release(take_over("d:4"), died=True)
    job = store.jobs.get(first.job_id)
    assert (job.state, job.best.latency_s) == ("failed", 1.0)
    assert (
        "after 1 trial, 3 workers in a row died" in job.error and "d:4 lost its build" in job.error
    )


def test_two_jobs_may_write_the_first_record_at_once(store):
    leases = [begun(store, token=str(n))[0] for n in range(4)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(store.leases.commit, leases, map(winning, (1.0, 2.0, 3.0, 4.0))))
    assert store.jobs.totals().trials == 4
    assert store.trials.best(begun(store)[1]).latency_s == 1


def test_an_idempotency_key_gives_one_job(store):
    with ThreadPoolExecutor(6) as executor:
        jobs = executor.map(lambda _: store.jobs.submit(request(), None, "key\0"), range(6))
    assert len({job.id for job in jobs}) == sum(store.jobs.totals().jobs.values()) == 1
    with pytest.raises(ConflictError, match="used for another request"):
        store.jobs.submit(request(seed=1), None, "key\0")


def test_limits_on_budgets(settings):
    jobs = Store(settings.model_copy(update={"max_trials": 10, "max_seconds": 20})).jobs
    assert [jobs.submit(request(**b)).seconds for b in ({}, {"trials": 10}, {"seconds": 5})] == [
        20,
        20,
        5,
    ]
    for name, value in (("trials", 11), ("seconds", 21)):
        with pytest.raises(InvalidError, match=f"{name}: the limit here is {value - 1} "):
            jobs.submit(request(**{name: value}))
