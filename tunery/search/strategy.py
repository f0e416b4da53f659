"""Choosing what to measure next: the rules' guesses first, then evolution under the cost model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, Protocol

from tunery.search.candidates import (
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


class Variation(NamedTuple):
    rule: str
    parent: Knobs | None  # None asks for a fresh sample
    seed: int


class Explorer(Protocol):
    """Runs the rules. Either call may take a while and use every core."""

    def vary(self, variations: Sequence[Variation]) -> list[Proposal]: ...

    def schedule(self, proposals: Sequence[Proposal]) -> list[Candidate | Unschedulable]: ...


@dataclass(frozen=True)
class Pick:
    candidate: Candidate | Unschedulable
    score: float | None = None


class Search:
    """Everything that matters is in the history, so a search can be made anew at any round."""

    def __init__(self, explorer: Explorer, offers: Sequence[RuleOffer]) -> None:
        self._explorer = explorer
        self._offers = [offer for offer in offers if not offer.declined and not offer.last_resort]
        self._last_resorts = [offer for offer in offers if offer.last_resort]
        self._population: dict[str, Candidate] = {}  # scheduled, but not measured yet
        self._seen: set[str] = set()
        self._measured: set[str | None] = set()

    def guesses(self) -> list[Proposal]:
        return _proposals(self._offers)

    def last_resorts(self) -> list[Proposal]:
        return _proposals(self._last_resorts)

    def next_round(
        self,
        history: Sequence[Observation],
        count: int,
        scorer: Callable[[], Scorer | None],
        random: Random,
    ) -> list[Pick]:
        """Up to `count` programs that have not been tried; none when there are no more."""
        self._measured = {observation.fingerprint for observation in history}
        self._seen = {observation.proposal.key for observation in history}
        self._population = {
            fingerprint: candidate
            for fingerprint, candidate in self._population.items()
            if fingerprint not in self._measured
        }
        if picks := self._untried_guesses(count):
            return picks
        if not self._offers:
            return []
        self._seen |= {candidate.proposal.key for candidate in self._population.values()}
        score = scorer() or (lambda features: [random.random() for _ in features])
        weights = self._rule_weights(history)
        ranked = self._evolve(history, count, weights, score, random)
        return _select(ranked, count, weights, random)

    def _untried_guesses(self, count: int) -> list[Pick]:
        waiting = [guess for guess in self.guesses() if guess.key not in self._seen]
        picks: list[Pick] = []
        while waiting and len(picks) < count:
            batch, waiting = waiting[: count - len(picks)], waiting[count - len(picks) :]
            for result in self._explorer.schedule(batch):
                if isinstance(result, Candidate) and result.fingerprint in self._measured:
                    self._drop_guess(result.proposal)
                    continue
                self._measured.add(getattr(result, "fingerprint", None))
                picks.append(Pick(result))
        return picks

    def _drop_guess(self, duplicate: Proposal) -> None:
        self._offers = [
            RuleOffer(offer.rule, tuple(g for g in offer.guesses if g != duplicate.knobs))
            if offer.rule == duplicate.rule
            else offer
            for offer in self._offers
        ]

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
            candidates = list(self._population.values())
            scores = score([candidate.features for candidate in candidates]) if candidates else []
            picks = map(Pick, candidates, scores)
            ranked = sorted(picks, key=lambda pick: -(pick.score or 0))[:POPULATION]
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
    ranked: list[Pick], count: int, weights: dict[str, float], random: Random
) -> list[Pick]:
    """Mostly the best predicted, and a few at random so that the model's mistakes come to light."""
    trusted = count - int(count * EXPLORING_SHARE)
    picks, rest = ranked[:trusted], ranked[trusted:]
    while rest and len(picks) < count:
        odds = [weights[pick.candidate.proposal.rule] ** 0.5 for pick in rest]
        [place] = random.choices(range(len(rest)), odds)
        picks.append(rest.pop(place))
    return picks
