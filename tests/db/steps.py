"""A worker's steps on the store, with made-up trials."""

import json
from dataclasses import replace

import numpy as np

from tests.support import operator, request
from tunery.core.jobs import FunctionState
from tunery.core.records import Record
from tunery.core.results import Timing, TrialStatus
from tunery.db.best_trials import TaskKey
from tunery.db.functions import FunctionChange
from tunery.db.leases import Lease, SliceResult
from tunery.db.trials import NewTrial
from tunery.db.winners import Winner
from tunery.search.candidates import Candidate, Proposal, Unschedulable
from tunery.workloads.function import Function


def begun(
    store, workload="1", threads=2, token="mine", arguments=(), job=None, device="Chip", target=None
):
    job = job or store.jobs.submit(request())
    lease = Lease(job.id, token)
    assert store.leases.take(lease)
    function = Function(workload, "{}", "", arguments, flops=1e9, touched_bytes=1e6)
    workload_id, _ = store.trials.intern_workload(function, f"workload {workload}", None)
    kind, config = (target["kind"], target) if target else ("cpu", {"kind": "llvm"})
    task = TaskKey(
        workload_id, store.trials.intern_setup(kind, json.dumps(config), device, threads)
    )
    store.leases.begin(lease, task, [])
    return lease, task


def winning(latency, rule="rule", timing=Timing.MEASURED, trace="[[], []]", beaten=(), knobs=()):
    candidate = Candidate(Proposal(rule, dict(knobs)), str(latency), Record(trace), np.zeros(2))
    trial = NewTrial(
        candidate, TrialStatus.OK, None, latency, latency, verified=True, timing=timing
    )
    return SliceResult([trial], Winner(trial, latency, timing, frozenset(beaten)))


def failing(status, cause):
    return SliceResult([NewTrial(Unschedulable(Proposal("other", {}), cause), status, cause)])


def model_job(store, *names, **fields):
    """A running model, with a function that gives one of its functions a trial."""
    functions = [{"name": name, "module": "{}"} for name in names]
    model = {"op": "model", "name": "MiniLM.onnx", "functions": functions} | fields
    job = store.jobs.submit(request(model))
    store.leases.take(lease := Lease(job.id, "mine"))
    ids = [store.trials.intern_workload(Function(n, "{}", "", (), 1e9), "", None)[0] for n in names]
    loaded = {place: FunctionChange(workload_id=each) for place, each in enumerate(ids)}
    store.leases.commit(lease, SliceResult(functions=loaded))
    store.leases.begin_on(lease, store.trials.intern_setup("cpu", '{"kind": "llvm"}', "Chip", 2))

    def tune(place, latency):
        change = {place: FunctionChange(FunctionState.TUNING)}
        store.leases.commit(
            lease, replace(winning(latency), workload_id=ids[place], functions=change)
        )

    return job.id, tune


def operator_record(store, words, **where):
    """A measured record of a catalog operator."""
    own = operator(words)
    function = Function(words, "{}", "", tuple(own.tensors()), own.flops(), 1e6, False)
    store.trials.intern_workload(function, own.title(), own.model_dump(mode="json"))
    lease, _ = begun(store, words, job=store.jobs.submit(request(own.model_dump())), **where)
    store.leases.commit(lease, replace(winning(1.0), finished=True))
