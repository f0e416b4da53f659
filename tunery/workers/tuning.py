"""One job's slices: what a worker does between taking a lease and committing."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from random import Random

from tunery.db.leases import Champion, Progress
from tunery.db.store import Store
from tunery.db.trials import NewTrial, StoredRecord
from tunery.gpu.launches import too_large_to_emulate
from tunery.jobs import Job, RuleReport, Timing, TrialStatus
from tunery.search.candidates import Candidate, Observation
from tunery.search.strategy import Pick, Round, Search
from tunery.settings import Settings
from tunery.workers.learning import Learner
from tunery.workers.messages import ResolvedTarget, Verdict
from tunery.workers.referee import FINAL_RACE_SECONDS, RACE_SECONDS, Entrant, Pacer, Referee
from tunery.workers.tasks import stored_task
from tunery.workers.workshop import Workshop
from tunery.workloads.catalog import Workload
from tunery.workloads.function import Function
from tunery.workloads.operator import Operator

ROUND_SIZE = 8
SLICE_SECONDS = 4.0
# With no result after this many trials, the fault is not in the choice of candidates.
HOPELESS_TRIALS = 32
PRECEDENTS = 2
# From this share of the budget on, the search turns to the neighbours of its best.
CLOSING_SHARE = 0.7
CHALLENGERS = 2
FINALISTS = 5
# Kept back from a time budget for the final race and for timing NumPy.
FINISH_SECONDS = 2.0
# The slowest that a right kernel is expected to be, in seconds an operation.
SLOWEST_OPERATION = {Timing.MEASURED: 1e-8, Timing.EMULATED: 1e-5}


class Tuning:
    """Holds only what is costly to make again. The job's state is in the store."""

    def __init__(
        self,
        job: Job,
        workload: Workload,
        function: Function,
        target: ResolvedTarget,
        store: Store,
        workshop: Workshop,
        settings: Settings,
        guided: bool,
    ) -> None:
        self._job_id = job.id
        self._target = target
        self._operator = workload if isinstance(workload, Operator) else None
        self._measurer = workshop.measurer_for(target)
        self._trials = store.trials
        self._workshop = workshop
        self._run_timeout = settings.run_timeout
        self.task, self._spec = stored_task(store.trials, workload, function, target)
        self._function = self._spec.function
        self._compiler = workshop.compiler(self._spec)
        offers = self._compiler.offers(store.trials.precedents(self.task, PRECEDENTS))
        self.rules = [RuleReport(rule=offer.rule, declined=offer.declined) for offer in offers]
        self._search = Search(self._compiler, offers)
        self._learner = Learner(store.trials, target.kind, self.task, guided)
        self._seconds_per_trial: float | None = None

    def close(self) -> None:
        if "_cases" in vars(self):
            self._cases.unlink(missing_ok=True)

    def advance(self, job: Job, slice_start: float) -> Progress:
        try:
            return self._advance(job, slice_start)
        finally:
            if self._measurer:
                self._measurer.release()

    def _advance(self, job: Job, slice_start: float) -> Progress:
        progress = Progress()
        record = self._trials.record(self.task)
        if job.trials == 0:
            if record is None:
                self._predict(progress)
            progress.finished = True
            return progress
        history = self._trials.history(self.task)
        deadline = math.inf
        if job.seconds is not None:
            reserve = min(FINISH_SECONDS, job.seconds / 5)
            deadline = slice_start + job.seconds - job.seconds_used - reserve
        count = self._round_size(job, deadline)
        hopeless = record is None and job.trials_done >= HOPELESS_TRIALS
        if count and not hopeless:
            self._round(job, history, record, count, deadline, progress)
        if not progress.trials:
            self._finish(history, record, progress)
        return progress

    @cached_property
    def _cases(self) -> Path:
        return self._workshop.make_cases(self._job_id, self._function, self._operator)

    @cached_property
    def _referee(self) -> Referee:
        assert self._measurer is not None
        slowest = SLOWEST_OPERATION[self._measurer.device.timing] * self._function.flops
        limit = max(self._run_timeout, slowest)
        return Referee(self._measurer, self._compiler, self._trials, self._cases, limit)

    def _round_size(self, job: Job, deadline: float) -> int:
        """As many as fit a slice and the budgets. The first round is short, and always runs."""
        builders = self._workshop.pool.size
        remaining = deadline - time.monotonic()
        if job.trials_done and remaining < (self._seconds_per_trial or 0):
            return 0
        count = builders
        if self._seconds_per_trial:
            affordable = int(min(SLICE_SECONDS, remaining) / self._seconds_per_trial)
            count = min(max(ROUND_SIZE, 2 * builders), max(1, affordable))
        return count if job.trials is None else min(count, max(0, job.trials - job.trials_done))

    def _round(
        self,
        job: Job,
        history: dict[int, Observation],
        record: StoredRecord | None,
        count: int,
        deadline: float,
        progress: Progress,
    ) -> None:
        referee = self._referee
        start = time.monotonic()
        picks = self._search.next_round(
            list(history.values()),
            Round(count, job.trials_done, job.budget_used >= CLOSING_SHARE, job.trials is None),
            lambda: self._learner.scorer(len(history)),
            Random(f"{job.seed} {len(history)}"),
        )
        holder = referee.stored_entrants([record.trial_id] if record else [], progress)
        to_beat = history[record.trial_id].latency_s if record and holder else None
        pacer = Pacer(holder[0].binary, to_beat) if to_beat else None
        challengers: list[Entrant] = []
        for latency, entrant in self._try(picks, pacer, deadline, progress):
            if len(challengers) == CHALLENGERS or latency > (to_beat or math.inf):
                break
            if referee.passes(entrant, progress):
                challengers.append(entrant)
        if challengers:
            referee.crown([*holder, *challengers], record, RACE_SECONDS, progress, to_beat)
        if progress.trials:
            self._seconds_per_trial = (time.monotonic() - start) / len(progress.trials)

    def _try(
        self, picks: Sequence[Pick], pacer: Pacer | None, deadline: float, progress: Progress
    ) -> list[tuple[float, Entrant]]:
        """Build and measure. Returns those that gave the right result, the fastest first."""
        timed = []
        for trial, binary in self._build(picks):
            if binary is not None:
                if progress.trials and time.monotonic() > deadline:
                    continue
                self._referee.measure(trial, binary, pacer)
                if trial.comparable_s:
                    timed.append((trial.comparable_s, Entrant(trial, binary)))
                    pacer = pacer or Pacer(binary, trial.comparable_s)
            progress.trials.append(trial)
        return sorted(timed, key=lambda pair: pair[0])

    def _build(self, picks: Sequence[Pick]) -> Iterator[tuple[NewTrial, bytes | None]]:
        traces = [pick.candidate.trace for pick in picks if isinstance(pick.candidate, Candidate)]
        binaries = iter(self._compiler.build(traces, link=self._measurer is not None))
        for pick in picks:
            if isinstance(pick.candidate, Candidate):
                built = next(binaries)
            else:
                built = Verdict(TrialStatus.BUILD_FAILED, pick.candidate.cause)
            if isinstance(built, Verdict):
                yield NewTrial(pick.candidate, built.status, built.cause, score=pick.score), None
            else:
                yield NewTrial(pick.candidate, TrialStatus.OK, score=pick.score), built

    def _finish(
        self, history: dict[int, Observation], record: StoredRecord | None, progress: Progress
    ) -> None:
        """Race the fastest trials once more, with the last resort if none of them will do."""
        referee = self._referee
        times = {i: seen.latency_s for i, seen in history.items() if seen.latency_s}
        leaders = [record.trial_id] if record else []
        leaders += [i for i in sorted(times, key=times.__getitem__) if i not in leaders]
        # Slow kernels get a shorter final: each finalist runs a dozen times or more.
        size = FINALISTS if not record or (record.latency_s or 0) < 0.05 else 2
        finalists: list[Entrant] = []
        while leaders and not finalists:
            finalists, leaders = referee.stored_entrants(leaders[:size], progress), leaders[size:]
        has_record = record is not None and record.trial_id not in progress.retracted
        if not finalists and not has_record:
            tried = self._try(list(self._last_resorts()), None, math.inf, progress)
            finalists = [entrant for _, entrant in tried if referee.passes(entrant, progress)]
        latency = referee.crown(finalists, record, FINAL_RACE_SECONDS, progress)
        if latency and progress.champion:
            [winner] = [
                entrant for entrant in finalists if entrant.trial == progress.champion.trial
            ]
            progress.speed_vs_numpy = self._speed_vs_numpy(winner, latency)
        if not progress.champion and not has_record:
            progress.error = self._no_result(progress)
        self._learner.retrain(len(history))
        progress.finished = True

    def _speed_vs_numpy(self, winner: Entrant, before_s: float) -> float | None:
        """NumPy is timed between two timings of the winner, since the machine's speed drifts."""
        if self._operator is None or not self._operator.in_numpy() or self._target.kind != "cpu":
            return None
        numpy_s = self._workshop.time_numpy(self._operator)
        after_s = numpy_s and self._referee.time(winner)
        return numpy_s / ((before_s + after_s) / 2) if numpy_s and after_s else None

    def _predict(self, progress: Progress) -> None:
        """Time nothing: take the best predicted guess that builds and, if it can run, passes."""
        if stored := self._trials.record(self.task, timed=False):
            progress.champion = Champion(stored.trial_id, None, Timing.NONE)
            return
        guesses = self._search.best_guesses_first(self._learner.scorer(0))
        with ThreadPoolExecutor(1) as background:
            # The reference is computed during the first build, which takes only one core.
            obstacle = background.submit(self._prepare_check)
            for pick in itertools.chain(guesses, self._last_resorts()):
                [(trial, binary)] = self._build([pick])
                progress.trials.append(trial)
                if binary is not None and self._passes(trial, binary, obstacle.result(), progress):
                    progress.champion = Champion(trial, None, Timing.NONE)
                    return
        progress.error = self._no_result(progress)

    def _prepare_check(self) -> str | None:
        """Make the cases, or say why no kernel can be checked."""
        if not self._measurer:
            if not self._target.on_gpu:
                return self._target.emulator_lacks or "no attached measurer can run it"
            if excess := too_large_to_emulate(self._function):
                return excess
        self._cases  # noqa: B018 (makes them, once)
        return None

    def _passes(
        self, trial: NewTrial, binary: bytes, obstacle: str | None, progress: Progress
    ) -> bool:
        """One that cannot be checked passes unverified, and keeps the reason."""
        if self._measurer:
            return self._referee.passes(Entrant(trial, binary), progress)
        assert isinstance(trial.candidate, Candidate)
        outcome = obstacle or self._workshop.emulate(self._spec, trial.candidate.trace, self._cases)
        if isinstance(outcome, str):
            trial.cause = outcome
        else:
            trial.status, trial.cause, trial.verified = outcome.status, outcome.cause, outcome.ok
        return trial.status == TrialStatus.OK

    def _last_resorts(self) -> Iterator[Pick]:
        yield from map(Pick, self._compiler.schedule(self._search.last_resorts))

    def _no_result(self, progress: Progress) -> str:
        if progress.trials:
            return f"no schedule worked, not even the last resort: {progress.trials[-1].cause}"
        reasons = "; ".join(f"{r.rule}: {r.declined}" for r in self.rules if r.declined)
        return f"no rule applies ({reasons})"
