"""Choosing what to measure next: the best guesses, evolution under the cost model, a descent.

The first candidates are imported records, then the guesses of rules that write a whole kernel, and
then the other guesses, as the cost model ranks them. The knobs of the two stored records of the
nearest shapes count as guesses. The first of all answers a job with 0 trials. MetaSchedule's
samples may not be vectorised, so they do that only when no other guess works.

A later round tries any new record of a function with the same shapes, or else breeds two
generations by mutating the fastest measured and the best predicted. A rule's share grows with its
best speed. A quarter of the trials go to untried rules or to random picks, so that the cost model's
mistakes are found. A mutation runs the rule again and never edits a trace, since a trace fixes the
padding that suits its own tiles.

After 24 trials without a gain of 2%, and in the last 30% of a budget, it tries the fastest
candidate's neighbours, which differ in one knob. It has converged when those are used up and 64
trials have brought no gain.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from random import Random
from typing import NamedTuple, Protocol

from tunery.search.candidates import (
    GENERIC,
    Candidate,
    Knobs,
    Observation,
    Proposal,
    RuleOffer,
    Unschedulable,
)
from tunery.workloads.tensors import Array

Scorer = Callable[[Sequence[Array]], list[float]]

GENERATIONS = 2
OFFSPRING_PER_PICK = 2  # in each generation
POPULATION = 128
ELITE = 8  # parents from each rule
FRESH_SHARE = 0.2
EXPLORING_SHARE = 0.25
# After this many generations that bring nothing new, the space counts as exhausted.
BARREN_GENERATIONS = 8
# A trial is a gain if it beats the last gain by more than timing's noise.
GAIN = 0.98
# Trials without a gain before the local descent starts, and before the search may stop.
DESCEND_AFTER = 24
CONVERGED_AFTER = 64


class Variation(NamedTuple):
    rule: str
    parent: Knobs | None  # None asks for a fresh sample
    seed: int


class Explorer(Protocol):
    """Runs the rules. A call may take a while and use every core."""

    def vary(self, variations: Sequence[Variation]) -> list[Proposal]: ...

    def neighbours(self, proposal: Proposal) -> list[Proposal]: ...

    def schedule(self, proposals: Sequence[Proposal]) -> list[Candidate | Unschedulable]: ...


@dataclass(frozen=True)
class Pick:
    candidate: Candidate | Unschedulable
    score: float | None = None


@dataclass(frozen=True)
class Round:
    size: int
    trials_done: int = 0  # by this job, whereas the history is every job's
    closing: bool = False  # the budget is nearly spent
    may_converge: bool = False
    borrowed: Sequence[Proposal] = ()  # the records of functions with the same shapes


class Search:
    """Everything that matters is in the history, so a search can be made anew at any round."""

    def __init__(self, explorer: Explorer, offers: Sequence[RuleOffer]) -> None:
        self._explorer = explorer
        self._offers = [offer for offer in offers if not offer.declined and not offer.last_resort]
        self._rules = {offer.rule for offer in self._offers}
        self._preferred = {offer.rule for offer in self._offers if offer.preferred}
        ranking = [_proposals([offer]) for offer in self._offers if offer.ranks_own_guesses]
        # Such rules take turns, so that each one's best is among the first trials.
        self._leading = [each for turn in zip_longest(*ranking) for each in turn if each]
        others = _proposals([offer for offer in self._offers if not offer.ranks_own_guesses])
        self.guesses = sorted(others, key=lambda each: each.rule not in self._preferred)
        self.last_resorts = _proposals([offer for offer in offers if offer.last_resort])
        self._population: dict[str, Candidate] = {}  # scheduled, but not measured yet
        self._duplicates: set[str] = set()  # proposals that gave a program already known
        self._seen: set[str] = set()
        self._measured: set[str | None] = set()
        self._guesses_adopted = False

    def ranked_guesses(self, score: Scorer | None) -> list[Pick]:
        """The untried guesses: those of preferred rules first, and within that the best predicted.

        Those that gave no schedule come last.
        """
        picks = self._untried(self.guesses, len(self.guesses))
        failed = [pick for pick in picks if isinstance(pick.candidate, Unschedulable)]
        if score is None:
            return picks
        ranked = self._rank(picks, score)
        ranked.sort(key=lambda pick: pick.candidate.proposal.rule not in self._preferred)
        return ranked + failed

    def best_guesses_first(self, score: Scorer | None) -> Iterator[Pick]:
        """With no model the rules' own order holds, so each is scheduled only when it is wanted."""
        for guess in self._leading if score else self._leading + self.guesses:
            yield from self._untried([guess], 1)
        if score:
            # These are random samples, which may have no vectors at all.
            ranked = self.ranked_guesses(score)
            yield from sorted(ranked, key=lambda pick: pick.candidate.proposal.rule == GENERIC)

    def next_round(
        self,
        history: Sequence[Observation],
        plan: Round,
        scorer: Callable[[], Scorer | None],
        random: Random,
    ) -> list[Pick]:
        """Programs that have not been tried; none once the search is exhausted or has converged."""
        self._measured = {observation.fingerprint for observation in history}
        self._seen = {observation.proposal.key for observation in history} | self._duplicates
        if not self._offers:
            return []
        if history and (picks := self._borrow(plan)):
            return picks
        if picks := self._untried(self._leading, plan.size):
            return picks
        score = scorer()
        if score is None:
            if picks := self._untried(self.guesses, plan.size):
                return picks
        elif not self._guesses_adopted:
            self._guesses_adopted = True
            picks = self.ranked_guesses(score)
            if not history and picks:
                return picks[: plan.size]
        score = score or (lambda features: [random.random() for _ in features])
        stale = min(_trials_since_gain(history), plan.trials_done)
        if plan.closing or stale >= DESCEND_AFTER:
            if picks := self._descend(history, score):
                return picks[: plan.size]
            if plan.may_converge and stale >= CONVERGED_AFTER:
                return []
        self._population = {
            fingerprint: candidate
            for fingerprint, candidate in self._population.items()
            if fingerprint not in self._measured
        }
        self._seen |= {candidate.proposal.key for candidate in self._population.values()}
        weights = self._rule_weights(history)
        ranked = self._evolve(history, plan.size, weights, score, random)
        untried = weights.keys() - {observation.proposal.rule for observation in history}
        return _select(ranked, plan.size, weights, untried, random)

    def _untried(self, proposals: Sequence[Proposal], count: int) -> list[Pick]:
        """The first of these proposals that give new programs."""
        waiting = [proposal for proposal in proposals if proposal.key not in self._seen]
        picks: dict[str, Pick] = {}
        known = {candidate.proposal.key: candidate for candidate in self._population.values()}
        while waiting and (wanted := count - len(picks)):
            batch, waiting = waiting[:wanted], waiting[wanted:]
            fresh = iter(self._explorer.schedule([p for p in batch if p.key not in known]))
            for result in (known.get(proposal.key) or next(fresh) for proposal in batch):
                identity = getattr(result, "fingerprint", result.proposal.key)
                if identity in self._measured:
                    self._duplicates.add(result.proposal.key)
                else:
                    picks.setdefault(identity, Pick(result))
        return list(picks.values())

    def _borrow(self, plan: Round) -> list[Pick]:
        """Knobs that do not suit this function are no failure of its search."""
        picks = self._untried([p for p in plan.borrowed if p.rule in self._rules], plan.size)
        unsuited = [pick for pick in picks if isinstance(pick.candidate, Unschedulable)]
        self._duplicates |= {pick.candidate.proposal.key for pick in unsuited}
        return [pick for pick in picks if isinstance(pick.candidate, Candidate)]

    def _descend(self, history: Sequence[Observation], score: Scorer) -> list[Pick]:
        """The untried neighbours of the fastest trial, the best predicted first."""
        timed = [o for o in history if o.latency_s and o.proposal.rule in self._rules]
        if not timed:
            return []
        steps = self._explorer.neighbours(min(timed, key=lambda o: o.latency_s or 0).proposal)
        return self._rank(self._untried(steps, len(steps)), score)

    def _rank(self, picks: Sequence[Pick], score: Scorer) -> list[Pick]:
        """Those that are not measured now stay in the population."""
        candidates = [pick.candidate for pick in picks if isinstance(pick.candidate, Candidate)]
        self._population |= {candidate.fingerprint: candidate for candidate in candidates}
        return _by_score(candidates, score)

    def _rule_weights(self, history: Sequence[Observation]) -> dict[str, float]:
        """Effort goes to the rules that do well, and to those that have had little chance."""
        overall = min((o.latency_s for o in history if o.latency_s), default=0.0)
        weights = {}
        for offer in self._offers:
            own = [o for o in history if o.proposal.rule == offer.rule]
            speed = max((overall / o.latency_s for o in own if o.latency_s), default=0.0)
            weights[offer.rule] = speed**3 + 0.5 / (2 + len(own))
        return weights

    def _evolve(
        self,
        history: Sequence[Observation],
        count: int,
        weights: dict[str, float],
        score: Scorer,
        random: Random,
    ) -> list[Pick]:
        """Breed from the fastest measured, then from the best predicted. Returns the best first."""
        timed = sorted((o for o in history if o.latency_s), key=lambda o: o.latency_s or 0)
        parents = [observation.proposal for observation in timed]
        ranked: list[Pick] = []
        for generation in range(BARREN_GENERATIONS):
            if generation >= GENERATIONS and len(ranked) >= count:
                break
            # Once the favourites run dry, every rule gets the same chance.
            odds = weights if generation < GENERATIONS else dict.fromkeys(weights, 1.0)
            size = max(count, 4) * OFFSPRING_PER_PICK
            self._adopt([_variation(parents, odds, random) for _ in range(size)])
            ranked = _by_score(list(self._population.values()), score)[:POPULATION]
            leaders = [pick.candidate.proposal for pick in ranked[: ELITE // 2]]
            parents = leaders + [observation.proposal for observation in timed]
        kept = [pick.candidate for pick in ranked if isinstance(pick.candidate, Candidate)]
        self._population = {candidate.fingerprint: candidate for candidate in kept}
        return ranked

    def _adopt(self, variations: Sequence[Variation]) -> None:
        proposals = {proposal.key: proposal for proposal in self._explorer.vary(variations)}
        novel = [proposal for key, proposal in proposals.items() if key not in self._seen]
        self._seen.update(proposals)
        for result in self._explorer.schedule(novel):
            if isinstance(result, Candidate) and result.fingerprint not in self._measured:
                self._population.setdefault(result.fingerprint, result)


def _by_score(candidates: Sequence[Candidate], score: Scorer) -> list[Pick]:
    scores = score([candidate.features for candidate in candidates]) if candidates else []
    return sorted(map(Pick, candidates, scores), key=lambda pick: -(pick.score or 0))


def _trials_since_gain(history: Sequence[Observation]) -> int:
    mark, since = math.inf, 0
    for observation in history:
        since += 1
        if observation.latency_s and observation.latency_s < mark * GAIN:
            mark, since = observation.latency_s, 0
    return since


def _proposals(offers: Sequence[RuleOffer]) -> list[Proposal]:
    return [Proposal(offer.rule, knobs) for offer in offers for knobs in offer.guesses]


def _variation(parents: Sequence[Proposal], weights: dict[str, float], random: Random) -> Variation:
    [rule] = random.choices(list(weights), list(weights.values()))
    elite = [parent.knobs for parent in parents if parent.rule == rule][:ELITE]
    parent = None
    if elite and random.random() >= FRESH_SHARE:
        [parent] = random.choices(elite, [1 / (2 + place) for place in range(len(elite))])
    return Variation(rule, parent, random.getrandbits(32))


def _select(
    ranked: list[Pick], count: int, weights: dict[str, float], untried: set[str], random: Random
) -> list[Pick]:
    """Mostly the best predicted. So that the model's mistakes come to light, the others are the
    best of each rule that has had no trial, or else drawn at random."""
    trusted = count - int(count * EXPLORING_SHARE)
    picks, rest = ranked[:trusted], ranked[trusted:]
    while rest and len(picks) < count:
        rules = [pick.candidate.proposal.rule for pick in rest]
        [drawn] = random.choices(range(len(rest)), [weights[rule] ** 0.5 for rule in rules])
        waiting = untried - {pick.candidate.proposal.rule for pick in picks}
        place = next((place for place, rule in enumerate(rules) if rule in waiting), drawn)
        picks.append(rest.pop(place))
    return picks
