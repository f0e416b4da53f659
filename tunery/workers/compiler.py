"""The worker's side of `compiling` and `building`: each call spread over the build processes."""

from collections.abc import Sequence
from typing import Any

from tunery.jobs import TrialStatus
from tunery.search.candidates import Candidate, Proposal, RuleOffer, Unschedulable
from tunery.search.strategy import Variation
from tunery.workers.clocks import Phase, spent_on
from tunery.workers.messages import TaskSpec, Verdict
from tunery.workers.processes import ChildError, Pool

_COMPILING = "tunery.workers.compiling"
_BUILDING = "tunery.workers.building"

# Leaders are raced again later, and their builds are the slow ones.
KEPT_BINARIES = 128


class Compiler:
    def __init__(self, pool: Pool, spec: TaskSpec, timeout: float) -> None:
        self._pool = pool
        self._spec = spec
        self._timeout = timeout
        self._binaries: dict[tuple[str, bool], bytes] = {}

    @spent_on(Phase.SEARCH)
    def offers(self, precedents: Sequence[Proposal]) -> list[RuleOffer]:
        def ask(rule: str) -> RuleOffer:
            own = [precedent.knobs for precedent in precedents if precedent.rule == rule]
            try:
                offer: RuleOffer = self._call("offer", rule, own)
            except ChildError as error:
                return RuleOffer(rule, declined=f"the rule failed on this function: {error}")
            return offer

        names = self._call("rule_names")
        return self._pool.map(ask, names)

    def vary(self, variations: Sequence[Variation]) -> list[Proposal]:
        def vary(variation: Variation) -> Proposal | None:
            try:
                proposal: Proposal = self._call("vary", *variation)
            except ChildError:
                return None  # TVM's samplers give up on some draws, and there are always more
            return proposal

        return [proposal for proposal in self._pool.map(vary, variations) if proposal]

    def neighbours(self, proposal: Proposal) -> list[Proposal]:
        try:
            return list(self._call("neighbours", proposal))
        except ChildError:
            return []  # the search goes on by evolution

    def schedule(self, proposals: Sequence[Proposal]) -> list[Candidate | Unschedulable]:
        def schedule(proposal: Proposal) -> Candidate | Unschedulable:
            try:
                candidate: Candidate = self._call("schedule", proposal)
            except ChildError as error:
                return Unschedulable(proposal, f"scheduling failed: {error}")
            return candidate

        return self._pool.map(schedule, proposals)

    def replay(self, proposal: Proposal, trace: str) -> Candidate | Unschedulable:
        try:
            candidate: Candidate = self._call("replay", proposal, trace)
        except ChildError as error:
            return Unschedulable(proposal, f"its trace does not apply: {error}")
        return candidate

    def seed(self, trace: str) -> Candidate | None:
        try:
            candidate: Candidate = self._call("seed", trace)
        except ChildError:
            return None  # it applied when it was imported, but not for this target
        return candidate

    @spent_on(Phase.BUILD)
    def build(self, traces: Sequence[str], link: bool = True) -> list[bytes | Verdict]:
        """Each trace's binary, or why it has none."""

        def build(trace: str) -> bytes | Verdict:
            try:
                return self._binaries.get((trace, link)) or self._call(
                    "build", trace, link, module=_BUILDING
                )
            except ChildError as error:
                return Verdict(TrialStatus.BUILD_FAILED, f"the build failed: {error}")

        results = self._pool.map(build, traces)
        for trace, result in zip(traces, results, strict=True):
            if isinstance(result, bytes):
                self._binaries[trace, link] = result
        self._binaries = dict(list(self._binaries.items())[-KEPT_BINARIES:])
        return results

    def _call(self, function: str, *arguments: object, module: str = _COMPILING) -> Any:
        return self._pool.call(
            f"{module}:{function}", self._spec, *arguments, timeout=self._timeout
        )
