"""Running the rules. Runs in the build processes."""

import contextlib
import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import tvm
import tvm_ffi

from tunery import prepack, rewrites, tensor_intrinsics
from tunery.cost_model.features import FeatureExtractor
from tunery.search.candidates import IMPORTED, Candidate, Knobs, Proposal, RuleOffer, packs_ahead
from tunery.search.rules.base import DeclinedError, Rule, Task
from tunery.search.rules.generic import Generic
from tunery.search.rules.plain import Plain
from tunery.search.rules.registry import RuleSet
from tunery.tvm_compat import importable_script, trace_text
from tunery.workers.messages import TaskSpec

KEPT_TASKS = 64


@functools.lru_cache(maxsize=KEPT_TASKS)
def task_of(spec: TaskSpec) -> Task:
    module = tvm.ir.load_json(spec.function.module)
    return Task(module, tvm.target.Target(json.loads(spec.target)), spec.machine)


@functools.lru_cache(maxsize=KEPT_TASKS)
def _tools(spec: TaskSpec) -> tuple[RuleSet, FeatureExtractor]:
    return RuleSet(task_of(spec)), FeatureExtractor(task_of(spec))


def rule_names(spec: TaskSpec) -> list[str]:
    return list(RuleSet(task_of(spec)).kinds)


def offer(spec: TaskSpec, name: str, precedents: Sequence[Knobs]) -> RuleOffer:
    """What did well on similar functions comes right after the rule's own first guess."""
    try:
        rule = _tools(spec)[0][name]
        first, *rest = rule.guesses()
        adapted = [knobs for knobs in map(rule.adapt, precedents) if knobs]
        return RuleOffer(name, (first, *adapted, *rest), last_resort=rule.last_resort)
    except DeclinedError as reason:
        return RuleOffer(name, declined=str(reason))


def vary(spec: TaskSpec, name: str, parent: Knobs | None, seed: int) -> Proposal:
    """A mutation of the parent, or without one a fresh sample."""
    rule = _tools(spec)[0][name]
    random = Random(seed)
    return Proposal(name, rule.sample(random) if parent is None else rule.mutate(parent, random))


def neighbours(spec: TaskSpec, proposal: Proposal) -> list[Proposal]:
    rule = _tools(spec)[0][proposal.rule]
    return [Proposal(proposal.rule, knobs) for knobs in rule.neighbours(proposal.knobs)]


def schedule(spec: TaskSpec, proposal: Proposal) -> Candidate:
    rule = _tools(spec)[0][proposal.rule]
    return _candidate(spec, proposal, rule.apply(proposal.knobs), rule)


def replay(spec: TaskSpec, proposal: Proposal, trace: str) -> Candidate:
    """A candidate that another release may have made, whose rule this one may not have."""
    tensor_intrinsics.register_for(trace)
    rules = _tools(spec)[0]
    scheduled = rules.task.new_schedule()
    tvm.s_tir.Trace.apply_json_to_schedule(json.loads(trace), scheduled)
    try:
        candidate = _candidate(spec, proposal, scheduled, rules[proposal.rule])
    except (DeclinedError, KeyError, TypeError):
        candidate = _candidate(spec, proposal, scheduled, Plain(rules.task))
    return replace(candidate, trace=trace)


def seed(spec: TaskSpec, trace: str) -> Candidate:
    """An imported trace, as a point of MetaSchedule's space if it is one, to be bred from."""
    candidate = replay(spec, Proposal(IMPORTED, {}), trace)
    decisions = [decision for _, decision in json.loads(trace)[1]]
    with contextlib.suppress(DeclinedError):
        rule = _tools(spec)[0][Generic.name]
        assert isinstance(rule, Generic)
        for knobs in rule.points_with(decisions):
            with contextlib.suppress(RuntimeError, ValueError, TypeError):
                if fingerprint_of(rule.apply(knobs).mod) == candidate.fingerprint:
                    return replay(spec, Proposal(rule.name, knobs), trace)
    return candidate


def fingerprint_of(module: Any) -> str:
    return f"{tvm_ffi.structural_hash(module) % 2**64:016x}"


def _as_rewrite(module: Any) -> str:
    rewrite = rewrites.Rewrite(
        structural_hash=str(tvm_ffi.structural_hash(module) % 2**64),
        module=tvm.ir.save_json(module),
        script=importable_script(module),
        trace=trace_text(tvm.s_tir.Schedule(module)),
    )
    return rewrites.encode(rewrite)


def _candidate(spec: TaskSpec, proposal: Proposal, scheduled: Any, rule: Rule) -> Candidate:
    extractor = _tools(spec)[1]
    trace = _as_rewrite(scheduled.mod) if rule.rewrites else trace_text(scheduled)
    timed = prepack.split(scheduled.mod).module if packs_ahead(trace) else scheduled.mod
    return Candidate(
        proposal=proposal,
        fingerprint=fingerprint_of(scheduled.mod),
        trace=trace,
        features=extractor.features(timed["main"], rule, proposal.knobs),
    )
