"""The slices of a job that measures a device's roof. Each slice times every probe once."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tunery.backends.base import ResolvedTarget
from tunery.core.errors import TuneryError
from tunery.core.jobs import Job
from tunery.core.roofs import Roof
from tunery.core.words import counted
from tunery.db.leases import Lease, SliceResult
from tunery.measure.clocks import Phase, spent_on
from tunery.measure.probes import Probe, check_and_time, time_probe
from tunery.measure.runner import RACE_SECONDS, Runner
from tunery.sandbox.processes import ChildError
from tunery.sandbox.remote import remote_module
from tunery.workers.kernels import Context
from tunery.workers.tasks import NoMeasurerError, check_tools, stored_setup
from tunery.workloads.tir import TirFunction

if TYPE_CHECKING:
    from tunery.workers.calls import compilation
else:
    compilation = remote_module("tunery.workers.calls.compilation")

# A machine has slow spells of some seconds, and the roof keeps each probe's best round.
ROUNDS = 3
# A probe on more data than this takes so much memory that only a larger model waits for it.
CACHED_BYTES = 64 << 20


class _Ready(NamedTuple):
    """A probe that has been checked, with enough repeats to be timed."""

    probe: Probe
    binary: bytes
    repeats: int
    runner: Runner


class RoofJob:
    def __init__(self, job: Job, target: ResolvedTarget, context: Context) -> None:
        assert target.device is not None
        found, wanted = target.device, job.device or target.device
        if (found.model, found.threads) != (wanted.model, wanted.threads):
            threads = counted(wanted.threads, "thread")
            raise NoMeasurerError(f"a measurer with {wanted.model} and {threads}", target.kind)
        check_tools(target)
        self.target, self._context = target, context
        self._setup_id = stored_setup(context.store.trials, target, [])
        self._cases: list[Path] = []
        self._ready: list[_Ready] = []
        self._rounds = 0

    def close(self) -> None:
        for path in self._cases:
            path.unlink(missing_ok=True)

    def advance(self, lease: Lease, job: Job, slice_start: float) -> SliceResult:
        self._context.store.leases.begin_on(lease, self._setup_id)
        if not self._ready:
            self._count_work()
        roof, self._rounds = self.measure(), self._rounds + 1
        return SliceResult(roof=roof, finished=self._rounds == ROUNDS or job.budget_used >= 1)

    def measure(self, for_bytes: int | None = None) -> Roof:
        """Time every probe once or, briefly, only those that bound a model of so many bytes."""
        if not self._ready:
            built = self._built()
            if for_bytes is not None:  # the first probe for each peak and each bandwidth
                firsts = {(x[0].dtypes, x[0].level_bytes): x for x in reversed(built)}
                most = max(for_bytes, CACHED_BYTES)
                built = [each for each in firsts.values() if each[0].level_bytes <= most]
            self._ready = [self._calibrated(*each) for each in built]
        roof, seconds = Roof(), RACE_SECONDS if for_bytes is None else 0
        for probe, binary, repeats, runner in self._ready:
            rate = probe.work * repeats / time_probe(runner, binary, seconds) / 1e9
            bandwidths = {probe.level_bytes: rate} if probe.level_bytes else {}
            roof = roof.raised_by(
                Roof(peaks=dict.fromkeys(probe.dtypes, rate), bandwidths=bandwidths)
            )
        return roof

    def _count_work(self) -> None:
        """Workloads that an earlier release stored lack some of the counts that place them."""
        trials = self._context.store.trials
        for workload_id in trials.uncounted(self._setup_id):
            workload = TirFunction.model_construct(
                op="tir", module=trials.function(workload_id).module
            )
            try:
                trials.intern_workload(self._context.processes.load(workload), "", None)
            except TuneryError:
                continue  # it stays off the roofline

    @spent_on(Phase.BUILD)
    def _built(self) -> list[tuple[Probe, bytes]]:
        target, timeout = self.target, 4 * self._context.settings.build_timeout
        assert target.machine is not None
        try:
            return self._context.processes.call_once(
                compilation.build_probes, target.target, target.machine, timeout=timeout
            )
        except ChildError as error:
            raise TuneryError(f"the probes do not build: {error}") from None

    def _calibrated(self, probe: Probe, binary: bytes) -> _Ready:
        processes, repeats = self._context.processes, 1
        measurer = processes.measurer_for(self.target)
        assert measurer is not None
        while True:
            self._cases.append(processes.scratch / f"{uuid.uuid4().hex}.npz")
            cases = probe.write_cases(self._cases[-1], repeats)
            runner = Runner(measurer, cases, self._context.settings.run_timeout)
            if not (more := probe.more_repeats(repeats, check_and_time(runner, binary))):
                return _Ready(probe, binary, repeats, runner)
            repeats = more
