"""The slices of a job for one workload."""

from dataclasses import replace

from tunery.backends.base import ResolvedTarget
from tunery.core.jobs import Job
from tunery.core.records import Scope
from tunery.db.leases import Lease, SliceResult
from tunery.workers.allowance import Allowance
from tunery.workers.kernels import Context
from tunery.workers.tasks import check_buildable, check_tools, stored_task
from tunery.workers.tuning import Tuning
from tunery.workloads.catalog import parse_workload
from tunery.workloads.operator import Operator

# Kept back from a time budget for the final race and for timing NumPy.
FINISH_SECONDS = 2.0


class WorkloadJob:
    def __init__(self, job: Job, target: ResolvedTarget, context: Context) -> None:
        self.target = target
        self._store = context.store
        workload = parse_workload(self._store.leases.workload_request(job.id))
        function = context.processes.load(workload, target.backend)
        check_tools(target)
        check_buildable(function, target)
        task, spec = stored_task(self._store.trials, workload, function, target)
        operator = workload if isinstance(workload, Operator) else None
        self._scope = Scope.of_job(job.strict)
        self._tuning = Tuning(task, spec, operator, target, self._scope, context)

    def close(self) -> None:
        self._tuning.close()

    def advance(self, lease: Lease, job: Job, slice_start: float) -> SliceResult:
        tuning = self._tuning
        self._store.leases.begin(lease, tuning.task, tuning.rules)
        if job.trials == 0:
            is_known = self._store.trials.has_reusable_record(tuning.task, self._scope)
            return replace(SliceResult() if is_known else tuning.predict(), finished=True)
        result = tuning.search(Allowance.of(job, slice_start, FINISH_SECONDS))
        return result if result.trials else replace(tuning.finish(), finished=True)
