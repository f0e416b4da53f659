"""A worker's steps on the store, with made-up trials."""

import numpy as np

from tests.support import request
from tunery.db.leases import Champion, Lease, Progress
from tunery.db.trials import NewTrial, TaskKey
from tunery.jobs import TrialStatus
from tunery.search.candidates import Candidate, Proposal
from tunery.workloads.function import Function


def begun(store, workload="1", threads=2, token="mine", arguments=()):
    job = store.jobs.submit(request())
    lease = Lease(job.id, token)
    assert store.leases.take(lease)
    function = Function(workload, "{}", "", arguments, flops=1e9)
    workload_id, _ = store.trials.intern_workload(function, f"workload {workload}", None)
    task = TaskKey(
        workload_id, store.trials.intern_setup("cpu", '{"kind": "llvm"}', "Chip", threads)
    )
    store.leases.begin(lease, task, [])
    return lease, task


def winning(latency, rule="rule"):
    candidate = Candidate(Proposal(rule, {}), str(latency), "[]", np.zeros(2))
    trial = NewTrial(candidate, TrialStatus.OK, None, latency, latency, verified=True)
    return Progress([trial], Champion(trial, latency))
