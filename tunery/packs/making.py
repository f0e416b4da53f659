"""Choosing and building the candidates of a pack."""

import dataclasses
import json
from random import Random
from typing import Any

from tunery.db.store import Store
from tunery.db.trials import TaskKey
from tunery.errors import InvalidError, TuneryError
from tunery.jobs import JobRequest
from tunery.models.model import Model
from tunery.packs import RESULTS_FORMAT
from tunery.search.candidates import Candidate, Observation
from tunery.search.strategy import Round, Search
from tunery.targets import TargetSpec
from tunery.workers.compiler import Compiler
from tunery.workers.learning import Learner
from tunery.workers.processes import ChildError
from tunery.workers.tasks import check_buildable, stored_task
from tunery.workers.tuning import PRECEDENTS
from tunery.workers.workshop import Workshop
from tunery.workloads.tir_json import TVM_VERSION

_EXTRAS = "tunery.packs.extras"
EXTRAS_TIMEOUT = 600


class Pack:
    def __init__(self, store: Store, workshop: Workshop, target: TargetSpec) -> None:
        if target in ({"kind": "cuda"}, {"kind": "rocm"}):
            raise InvalidError("name the GPU's architecture, as in cuda:sm_90", "target")
        self._store, self._trials = store, store.trials
        self._workshop = workshop
        self._target = workshop.resolve(target)
        if self._target.kind == "hexagon":
            raise InvalidError("a pack cannot run on Hexagon; attach the board instead", "target")
        self.files: dict[str, bytes] = {}
        self.plan: dict[str, Any] = {
            "format_version": RESULTS_FORMAT,
            "tvm_version": TVM_VERSION,
            "target": target,
            "built_for": json.loads(self._target.target),
            "threads": self._target.threads,
            "workloads": [],
        }

    def add(self, request: JobRequest, peer_samples: int) -> dict[str, Any]:
        """Returns the workload's entry in the plan."""
        workshop, target, workload = self._workshop, self._target, request.workload
        if isinstance(workload, Model):
            raise InvalidError("a pack takes operators and functions, and not a model", "workload")
        function = workshop.load(workload, target.on_gpu)
        check_buildable(function, target)
        task, spec = stored_task(self._trials, workload, function, target)
        compiler = workshop.compiler(spec)
        candidates = self._choose(task, compiler, request.trials or 1, request.seed)
        binaries = compiler.build([candidate.trace for candidate in candidates])
        try:
            recipe, reference = self._extra("reference", spec.function)
            peers = (
                self._extra("peer_traces", spec, peer_samples, request.seed) if peer_samples else []
            )
        except ChildError as error:
            raise TuneryError(f"cannot pack {workload.title()}: {error}") from None
        entry = {
            "title": workload.title(),
            "workload": workload.model_dump(mode="json"),
            "flops": function.flops,
            "recipe": dataclasses.asdict(recipe),
            "reference": self._keep(reference),
            "trials": [
                {**vars(candidate.proposal), "trace": candidate.trace, "file": self._keep(binary)}
                for candidate, binary in zip(candidates, binaries, strict=True)
                if isinstance(binary, bytes)
            ],
            "peers": [self._keep(b) for b in compiler.build(peers) if isinstance(b, bytes)],
        }
        if not entry["trials"]:
            cause = getattr(binaries[-1], "cause", None) if binaries else "no rule applies"
            raise TuneryError(f"cannot pack {workload.title()}: {cause}")
        self.plan["workloads"].append(entry)
        return entry

    def _choose(self, task: TaskKey, compiler: Compiler, count: int, seed: int) -> list[Candidate]:
        """The record, to be timed beside its challengers, and what a search would try next."""
        stored = self._trials.history(task)
        history, random = list(stored.values()), Random(seed)
        learner = Learner(self._store, self._target.kind, task, guided=True)
        search = Search(compiler, compiler.offers(self._trials.precedents(task, PRECEDENTS)))
        chosen = []
        if record := self._trials.record(task):
            trace = self._trials.trace(record.trial_id)
            chosen.append(compiler.replay(stored[record.trial_id].proposal, trace))
        while len(chosen) < count:
            plan = Round(count - len(chosen))
            picks = search.next_round(history, plan, lambda: learner.scorer(len(stored)), random)
            if not picks:
                break
            for candidate in (pick.candidate for pick in picks):
                chosen.append(candidate)
                # With no times yet, the first rule's candidates stand in as the ones to breed from.
                leads = not stored and candidate.proposal.rule == search.guesses[0].rule
                fingerprint = getattr(candidate, "fingerprint", None)
                history.append(Observation(candidate.proposal, fingerprint, 1.0 if leads else None))
        usable = chosen or compiler.schedule(search.last_resorts)
        return [candidate for candidate in usable if isinstance(candidate, Candidate)]

    def _extra(self, function: str, *arguments: object) -> Any:
        return self._workshop.pool.call(f"{_EXTRAS}:{function}", *arguments, timeout=EXTRAS_TIMEOUT)

    def _keep(self, content: bytes) -> str:
        name = f"built/{len(self.files)}.so"
        self.files[name] = content
        return name
