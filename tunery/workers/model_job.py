"""The slices of a model's job. Each works on one function, and they share the budget.

First every function is loaded, and then each gets a time, the heaviest first, unless the model
came with a profile. The budget goes where `search.budget` expects most, and the functions that
matter end with a final race. One that is never worth a trial may keep the compiler's first guess.
The last slice compares an uploaded model with its build.
"""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tunery.backends.base import ResolvedTarget, TaskSpec
from tunery.core.comparison import WEIGHTS_ELSEWHERE, Comparison, unchecked
from tunery.core.errors import TuneryError
from tunery.core.faults import raise_if_machine_fault
from tunery.core.jobs import FunctionState, Job, Outlook
from tunery.core.records import Scope
from tunery.core.roofs import Roof
from tunery.db.best_trials import TaskKey
from tunery.db.functions import FunctionChange, roof_share
from tunery.db.leases import Lease, SliceResult
from tunery.db.models import FunctionRow, SetupRow
from tunery.db.uploads import Role
from tunery.job_request import USUAL_TRIAL_SECONDS
from tunery.models.source_files import SourceFile
from tunery.search.budget import Prospect, may_gain_much, most_promising
from tunery.workers import comparing
from tunery.workers.allowance import Allowance
from tunery.workers.kernels import Context
from tunery.workers.libraries import memory_for
from tunery.workers.model_functions import Distinct, distinct, weighed_by_size
from tunery.workers.roof_job import CACHED_BYTES, RoofJob
from tunery.workers.tasks import check_buildable, check_tools, stored_setup
from tunery.workers.tuning import CHALLENGERS, Tuning
from tunery.workloads.function import Function
from tunery.workloads.tir import TirFunction
from tunery.workloads.tir_json import checked

# Each keeps its cases on disk.
KEPT_TUNINGS = 32
# A function with less of the model's time than these gets no search, and no final race.
SEARCH_SHARE, FINAL_SHARE = 0.001, 0.03
FINAL_SECONDS = 1.0
# A function is timed as written only if this estimate of what that takes fits a tenth of the
# time that is left.
UNTUNED_SECONDS_PER_OPERATION = 3e-9
# A device's roof is measured, if the store has none, for a search that is at least this long.
ROOF_SECONDS = 12
# With no roof, the fastest function is taken to have reached this share of it.
TOP_ROOF_SHARE = 0.85
LOADED_AT_ONCE = 64
# A function's first trials also pay for its cases.
FIRST_TRIAL_SECONDS, SECONDS_PER_BYTE = 0.5, 2e-8
OPEN = FunctionState.WAITING, FunctionState.TUNING

# What was done on a function, and where that leaves it.
Step = tuple[SliceResult, FunctionChange]


class ModelJob:
    def __init__(self, job: Job, target: ResolvedTarget, context: Context) -> None:
        check_tools(target)
        self.target = target
        self._scope = Scope.of_job(job.strict)
        self._context = context
        self._store = context.store
        self._setup_id: int | None = None
        self._tunings: dict[int, Tuning] = {}
        self._latencies: dict[int, list[float | None]] = {}
        self._tried_untuned: set[int] = set()
        self._tried_roof = False
        self._weight_bytes = max(job.workload.get("cold_bytes", {}).values(), default=0)
        self._model, self._profile = job.workload, job.workload.get("profile", {})

    def close(self) -> None:
        for tuning in self._tunings.values():
            tuning.close()

    def advance(self, lease: Lease, job: Job, slice_start: float) -> SliceResult:
        leases = self._store.leases
        rows = self._store.functions.of(job.id)
        if unloaded := [row for row in rows if not row.workload_id and not row.error]:
            leases.begin_on(lease, None)
            return self._load(unloaded[:LOADED_AT_ONCE])
        if self._setup_id is None:
            ids = [row.workload_id for row in rows if row.workload_id]
            self._setup_id = stored_setup(self._store.trials, self.target, ids)
        leases.begin_on(lease, self._setup_id)
        if self._wants_roof(job, slice_start):
            self._tried_roof = True
            probes = RoofJob(job, self.target, self._context)
            with contextlib.closing(probes), contextlib.suppress(TuneryError):  # it can do without
                return SliceResult(roof=probes.measure(self._weight_bytes))
        return self._step(job, self._store.functions.of(job.id), slice_start)

    def _wants_roof(self, job: Job, slice_start: float) -> bool:
        left = Allowance.of(job, slice_start, reserve_s=0)
        seconds = min(left.deadline - slice_start, (left.trials or math.inf) * USUAL_TRIAL_SECONDS)
        is_due = self._model.get("may_guess") and job.trials != 0 and seconds >= ROOF_SECONDS
        if not is_due or self._tried_roof:
            return False
        largest = max(Roof.model_validate(self._setup().roof or {}).bandwidths, default=0)
        return not largest or largest <= CACHED_BYTES < self._weight_bytes // 4

    def _setup(self) -> SetupRow:
        assert self._setup_id is not None
        return self._store.functions.setup(self._setup_id)

    def _load(self, rows: Sequence[FunctionRow]) -> SliceResult:
        processes, changes = self._context.processes, {}

        def load(text: str) -> Function | str:
            try:
                function = processes.load(
                    TirFunction.model_construct(op="tir", module=checked(text))
                )
                check_buildable(function, self.target)
            except TuneryError as error:
                raise_if_machine_fault(error)
                return error.cause
            return function

        texts = [self._store.functions.module(row.job_id, row.position) for row in rows]
        for row, function in zip(rows, processes.pool.map(load, texts), strict=True):
            if isinstance(function, str):
                changes[row.position] = FunctionChange(FunctionState.FAILED, function)
            else:
                workload_id, _ = self._store.trials.intern_workload(function, function.title, None)
                changes[row.position] = FunctionChange(workload_id=workload_id)
        return SliceResult(functions=changes)

    def _step(self, job: Job, rows: Sequence[FunctionRow], slice_start: float) -> SliceResult:
        sampled_at, profile = job.workload.get("sampled_at", {}), self._profile
        merged, in_all = distinct(rows), Allowance.of(job, slice_start, reserve_s=0)
        estimated = weighed_by_size(merged, sampled_at, lambda each: each.work)
        if first := self._first_step(job, estimated, in_all):
            return first
        functions = weighed_by_size(merged, sampled_at, lambda each: each.cost)
        whole = sum(function.cost for function in functions)
        searching = [f for f in functions if f.row.state in OPEN and f.cost > SEARCH_SHARE * whole]
        finalists = [
            each
            for each in searching
            if each.row.trials_done and each.cost >= FINAL_SHARE * whole
            # A sample needs no trace, and its first round has raced all that it has.
            if each.row.trials_done > CHALLENGERS or each.row.name not in sampled_at
            # A model that was profiled is raced as a whole.
            if not profile
        ]
        allowance = Allowance.of(job, slice_start, FINAL_SECONDS * len(finalists))
        time_left = allowance.deadline - time.monotonic()
        for function in () if profile else sorted(searching, key=lambda each: -each.cost):
            affordable = 10 * function.flops * UNTUNED_SECONDS_PER_OPERATION < time_left
            is_new = function.row.untuned_s is None and function.id not in self._tried_untuned
            if is_new and affordable and function.row.name not in sampled_at:
                self._tried_untuned.add(function.id)
                return self._on(function, _time_untuned)
        prospects = self._prospects(searching, functions)
        has_budget, chosen = allowance.trials != 0 and time_left > 0, most_promising(prospects)
        if has_budget and chosen is not None:
            done = searching[chosen].row.trials_done
            own = replace(allowance, trials_done=done, may_converge=True)
            return self._on(searching[chosen], lambda tuning: _search_on(tuning, own))
        outlook = None if job.outlook else self._outlook(job, prospects, has_budget)
        if finalists and in_all.deadline > time.monotonic():
            result = self._on(max(finalists, key=lambda each: each.cost), _finish)
        else:
            result = self._end(job, rows)
        return replace(result, outlook=outlook)

    def _end(self, job: Job, rows: Sequence[FunctionRow]) -> SliceResult:
        if unsettled := [row for row in rows if row.state in OPEN]:
            changes = {row.position: FunctionChange(self._last_state(row)) for row in unsettled}
            return SliceResult(functions=changes)
        # A model is built whether or not its functions have records, if they are functions at all.
        if rows and not any(row.workload_id for row in rows):
            return SliceResult(error=f"no function could be tuned; {rows[0].name}: {rows[0].error}")
        comparison = self._compare_upload(job)
        return SliceResult(comparison=comparison, error=comparison.error, finished=True)

    def _last_state(self, row: FunctionRow) -> FunctionState:
        """A first guess that no rule has offered was in no race, so the profile speaks for it."""
        if row.best_trial is None:
            return FunctionState.GUESSED
        guess = self._profile.get(row.name)
        if guess and (row.best_latency_s or 0) > guess["latency_s"]:
            tried = self._store.trials.history(self._task(row.best_trial.workload_id), self._scope)
            if not any(each.proposal.rule == guess["rule"] for each in tried.values()):
                return FunctionState.GUESSED
        return FunctionState.TUNED

    def _first_step(
        self, job: Job, functions: list[Distinct], allowance: Allowance
    ) -> SliceResult | None:
        """Deal with the heaviest function that has no record and no time, if there is one."""
        lacking = [
            each
            for each in functions
            if each.row.state != FunctionState.GUESSED and not (each.row.best_trial or each.cost)
        ]
        if not lacking:
            return None
        heaviest = max(lacking, key=lambda each: each.work)
        is_light = heaviest.work < SEARCH_SHARE * sum(each.work for each in functions)
        is_spent = allowance.trials == 0 or time.monotonic() > allowance.deadline
        if job.workload.get("may_guess") and (is_light or is_spent):
            guessed = FunctionChange(FunctionState.GUESSED)
            return SliceResult(functions={r.position: guessed for f in lacking for r in f.rows})
        return self._on(heaviest, lambda t: _first_result(t, heaviest, allowance, len(lacking)))

    def _compare_upload(self, job: Job) -> Comparison:
        uploads, records = self._store.uploads, self._store.records
        with contextlib.ExitStack() as stack:
            paths: dict[Role, list[Path]] = {role: [] for role in Role}
            for role in Role:
                for upload_id in uploads.of_job(job.id, role):
                    file = stack.enter_context(tempfile.TemporaryFile())
                    uploads.copy(upload_id, role, file)
                    paths[role].append(Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"))
            if not paths[Role.MODEL]:
                return unchecked(WEIGHTS_ELSEWHERE)
            [model] = paths[Role.MODEL]
            return comparing.compare(
                self._context.processes,
                SourceFile(model, "onnx", job.workload["dims"], is_local=False),
                records.log(records.of_jobs([job.id])).files(),
                self._context.settings.reference_timeout,
                comparing.Options(paths[Role.INPUTS], memory=memory_for(model)),
            )

    def _on(self, function: Distinct, work: Callable[[Tuning], Step]) -> SliceResult:
        """Whatever goes wrong with one function fails it alone. A machine's fault ends the job."""
        self._latencies.pop(function.id, None)
        try:
            result, change = work(self._tuning(function))
        except TuneryError as error:
            raise_if_machine_fault(error)
            result, change = SliceResult(error=error.cause), FunctionChange()
        if result.error:
            lost = function.row.best_trial_id in (None, *result.retracted)
            state = FunctionState.FAILED if lost else FunctionState.TUNED
            change = FunctionChange(state, result.error)
        if tuning := self._tunings.get(function.id):
            change.rules = [report.model_dump() for report in tuning.rules]
        if change.state not in (None, *OPEN) and function.id in self._tunings:
            self._tunings.pop(function.id).close()
        changes = {row.position: change for row in function.rows}
        return replace(result, workload_id=function.id, functions=changes, error=None)

    def _tuning(self, function: Distinct) -> Tuning:
        tuning = self._tunings.pop(workload_id := function.id, None)
        if tuning is None:
            target = self.target
            assert target.machine is not None
            spec = TaskSpec(self._store.trials.function(workload_id), target.target, target.machine)
            rule = self._profile.get(function.row.name, {}).get("rule")
            task = self._task(workload_id)
            tuning = Tuning(task, spec, None, target, self._scope, self._context, rule)
        if len(self._tunings) >= KEPT_TUNINGS:
            self._tunings.pop(next(iter(self._tunings))).close()
        self._tunings[workload_id] = tuning
        return tuning

    def _task(self, workload_id: int) -> TaskKey:
        assert self._setup_id is not None
        return TaskKey(workload_id, self._setup_id)

    def _prospects(
        self, searching: Sequence[Distinct], functions: Sequence[Distinct]
    ) -> dict[int, Prospect]:
        """By the functions' places in `searching`."""
        setup, whole, prospects = self._setup(), sum(each.cost for each in functions), {}
        speeds = {each.id: each.flops * each.calls / each.cost for each in functions if each.cost}
        top_speed = max(speeds.values(), default=0) or 1
        for place, function in enumerate(searching):
            if function.id not in self._latencies:
                history = self._store.trials.history(self._task(function.id), self._scope).values()
                self._latencies[function.id] = [seen.latency_s for seen in history]
            tuning = self._tunings.get(function.id)
            first_s = FIRST_TRIAL_SECONDS + function.nbytes * SECONDS_PER_BYTE
            pace = (tuning and tuning.seconds_per_trial) or first_s
            of_top = TOP_ROOF_SHARE * speeds[function.id] / top_speed
            of_roof = roof_share(function.row, setup, self._model) or of_top
            latencies = self._latencies[function.id]
            prospects[place] = Prospect(function.cost / whole, of_roof, latencies, pace)
        return prospects

    def _outlook(
        self, job: Job, prospects: Mapping[int, Prospect], has_budget: bool
    ) -> Outlook | None:
        """There is none if nothing was searched, or if the budget ran out with no roof known."""
        if has_budget:
            return Outlook.EXHAUSTED if prospects or job.trials_done else None
        if not (prospects and self._setup().roof):
            return None
        return Outlook.PROMISING if may_gain_much(list(prospects.values())) else Outlook.POOR


def _first_result(tuning: Tuning, function: Distinct, allowance: Allowance, lacking: int) -> Step:
    """With no trial left for it, a function still gets a schedule, which is not timed."""
    done = function.row.trials_done
    if allowance.trials == 0:
        return tuning.predict(), FunctionChange(FunctionState.TUNED)
    share = allowance.trials and max(1, allowance.trials // lacking)
    return _search_on(tuning, replace(allowance, trials=share, trials_done=done))


def _search_on(tuning: Tuning, allowance: Allowance) -> Step:
    result = tuning.search(allowance)
    return (result, FunctionChange(FunctionState.TUNING)) if result.trials else _finish(tuning)


def _finish(tuning: Tuning) -> Step:
    return tuning.finish(), FunctionChange(FunctionState.TUNED)


def _time_untuned(tuning: Tuning) -> Step:
    return SliceResult(), FunctionChange(untuned_s=tuning.time_untuned())
