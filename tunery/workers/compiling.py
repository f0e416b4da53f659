"""Scheduling and building. Runs in the build processes."""

import functools
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from random import Random

import tvm
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from tunery import logs, prepack
from tunery.cost_model.features import FeatureExtractor
from tunery.search.candidates import Candidate, Knobs, Proposal, RuleOffer, packs_ahead
from tunery.search.rules.base import DeclinedError, Task
from tunery.search.rules.registry import CPU_RULES, RuleSet
from tunery.tvm_compat import build_library, trace_text
from tunery.workers.binary import Binary
from tunery.workers.messages import TaskSpec
from tunery.workloads.inspection import spec_of


@functools.lru_cache(maxsize=16)
def _tools(spec: TaskSpec) -> tuple[RuleSet, FeatureExtractor]:
    module = tvm.ir.load_json(spec.function.module)
    target = tvm.target.Target(json.loads(spec.target))
    task = Task(module, target, spec.cpu)
    return RuleSet(task), FeatureExtractor(task)


def rule_names() -> list[str]:
    return [rule.name for rule in CPU_RULES]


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
    rules, extractor = _tools(spec)
    rule = rules[proposal.rule]
    scheduled = rule.apply(proposal.knobs)
    trace = trace_text(scheduled)
    timed = prepack.split(scheduled.mod).module if packs_ahead(trace) else scheduled.mod
    return Candidate(
        proposal=proposal,
        fingerprint=f"{tvm_ffi.structural_hash(scheduled.mod) % 2**64:016x}",
        trace=trace,
        features=extractor.features(timed["main"], rule, proposal.knobs),
    )


def build(spec: TaskSpec, trace: str, link: bool) -> bytes:
    """Build a trace by way of a log, so that what is checked and timed is what users get.

    Returns an encoded `Binary`: a shared library, or without `link` an object file.
    """
    task = _tools(spec)[0].task
    function = spec.function
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload = logs.workload_line(function.structural_hash, function.module)
        record = logs.record_line(0, trace, None, json.loads(spec.target), function.arguments)
        (folder / logs.WORKLOAD_FILE).write_text(workload, encoding="utf-8")
        (folder / logs.RECORD_FILE).write_text(record, encoding="utf-8")
        database = ms.database.JSONDatabase(work_dir=name)
        scheduled = ms.tir_integration.compile_tir(database, task.module, task.target)
        if scheduled is None:
            raise RuntimeError("TVM does not find the record in its own log")
        built = folder / "kernel.o"
        module, positions = (
            prepack.split(scheduled.mod) if packs_ahead(trace) else (scheduled.mod, [])
        )
        build_library(module, task.target).write_to_file(str(built))
        packed = {position: spec_of(module["main"].params[position]) for position in positions}
        return Binary((_link(built) if link else built).read_bytes(), packed).encode()


def _link(object_file: Path) -> Path:
    """TVM's own export takes several times as long, and wants a C++ compiler."""
    library = object_file.with_suffix(".so")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-shared", "-o", str(library), str(object_file), "-lm"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise RuntimeError(f"no C compiler: {compiler[0]} is not on PATH (set CC)") from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"linking failed: {error.stderr}") from None
    return library
