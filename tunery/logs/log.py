"""Logs: the two files of TVM's JSONDatabase, a manifest, replacement functions, and scripts."""

import base64
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunery import layouts
from tunery.backends.base import Backend
from tunery.backends.registry import backend_for
from tunery.core.records import Record
from tunery.core.results import Timing
from tunery.core.version import __version__
from tunery.logs.scripts import COMMON_SCRIPTS, LAYOUTS_FILE, MODEL_FILE, build_scripts, scripts
from tunery.workloads.function import Function
from tunery.workloads.model import RECIPE
from tunery.workloads.tensors import TensorSpec

# A log with lower precisions has a version of its own, so that older compilers refuse it.
FORMAT_VERSION, LOWERED_FORMAT_VERSION = 1, 2
WORKLOAD_FILE = "database_workload.json"
RECORD_FILE = "database_tuning_record.json"
MANIFEST_FILE = "manifest.json"
LIBRARY_FILE = "model.so"  # only where the model's weights are
INTRINSICS_MODULE = "tvm.s_tir.tensor_intrin"

# TVM drops a record that has no time, or a time of 1e10.
UNMEASURED_SECONDS = 1e9
MOST_RECORDS = 100  # for each workload


@dataclass(frozen=True)
class LoggedRecord:
    record: Record
    rule: str
    latency_s: float | None = None
    packets: int | None = None
    timing: Timing = Timing.NONE
    verified: bool = False

    def summary(self) -> dict[str, Any]:
        return {"rule": self.rule, "latency_s": self.latency_s, "packets": self.packets}


# What TVM's database holds beside a replacement until some trace has passed every case.
_AS_WRITTEN = LoggedRecord(Record(), "plain")


@dataclass(frozen=True)
class LogEntry:
    title: str
    operator: dict[str, Any] | None
    function: Function
    best: LoggedRecord
    plain: LoggedRecord | None = None  # the best trace, if `best` is a replacement
    runners_up: Sequence[LoggedRecord] = ()  # all traces
    in_a_model: bool = False


@dataclass(frozen=True)
class Log:
    tvm_version: str
    target: dict[str, Any]
    device: str | None
    threads: int
    timing: Timing
    entries: Sequence[LogEntry]
    model: dict[str, Any] | None = None
    checks: Sequence[dict[str, Any]] = ()
    varying_functions: Sequence[dict[str, Any]] = ()
    guessed: Sequence[str] = ()  # the hashes of the functions that jobs left to a first guess
    strict: bool = True  # no first guess may need a wider tolerance

    def files(self) -> dict[str, str | bytes]:
        names = [*COMMON_SCRIPTS, *build_scripts(backend_for(self.target))]
        if self.model or self.guessed or any(entry.in_a_model for entry in self.entries):
            names.append(MODEL_FILE)
        if any((entry.operator or {}).get("layout") == layouts.BLOCKS for entry in self.entries):
            names.append(LAYOUTS_FILE)
        return {**self.records_files(), **{name: scripts()[name] for name in names}}

    def records_files(self) -> dict[str, str]:
        """All but the scripts that build it."""
        backend = backend_for(self.target)
        lines = [_Line(index, entry) for index, entry in enumerate(self.entries)]
        manifest = self._manifest(backend, lines)
        files = {
            WORKLOAD_FILE: "".join(line.workload() for line in lines),
            RECORD_FILE: "".join(text for line in lines for text in line.records(self.target)),
            MANIFEST_FILE: json.dumps(manifest, indent=2) + "\n",
        }
        for line in lines:
            files |= line.files()
        return files

    def _manifest(self, backend: Backend, lines: Sequence["_Line"]) -> dict[str, Any]:
        needs_intrinsics = any(
            each.record.uses_intrinsics for line in lines for each in line.traces
        )
        is_lowered = self.model and self.model.get("precision")
        return {
            "format_version": LOWERED_FORMAT_VERSION if is_lowered else FORMAT_VERSION,
            "tunery_version": __version__,
            "tvm_version": self.tvm_version,
            "target": self.target,
            "device": self.device,
            "threads": self.threads,
            "timing": self.timing,
            "imports": [INTRINSICS_MODULE] if needs_intrinsics else [],
            **_build_settings(backend),
            "model": self.model,
            "recipe": RECIPE,
            "checks": self.checks,
            "guessed": self.guessed,
            "strict": self.strict,
            "workloads": [line.description() for line in lines],
        } | ({"varying_functions": self.varying_functions} if self.varying_functions else {})


class _Line:
    """An entry as a log holds it: a function and its traces in TVM's database, and its files."""

    def __init__(self, index: int, entry: LogEntry) -> None:
        self._index, self._entry, self._function = index, entry, entry.function
        self._replacement = entry.best.record.replacement
        first = (entry.plain or _AS_WRITTEN) if self._replacement else entry.best
        self.traces = [first, *entry.runners_up]

    def workload(self) -> str:
        return workload_line(self._function.structural_hash, self._function.module)

    def records(self, target: dict[str, Any]) -> Iterator[str]:
        """TVM applies the lowest time. A runner-up's was taken apart, and may be lower."""
        seconds = self.traces[0].latency_s or UNMEASURED_SECONDS
        for place, each in enumerate(self.traces):
            seconds = max(each.latency_s or 0, seconds * 1.0001) if place else seconds
            yield record_line(
                self._index, each.record.trace, seconds, target, self._function.arguments
            )

    def files(self) -> dict[str, str]:
        files = {f"workload_{self._index}.py": self._function.script}
        if self._replacement:
            files[f"replacement_{self._index}.py"] = self._replacement.script
            files[f"replacement_{self._index}.json"] = self._replacement.module
        return files

    def description(self) -> dict[str, Any]:
        entry, (first, *others) = self._entry, self.traces
        replacement = self._replacement and {
            "module": f"replacement_{self._index}.json",
            "for_hash": entry.function.structural_hash,
            **entry.best.summary(),
            "tolerance": self._replacement.tolerance,
            "packs_ahead": entry.best.record.packs_ahead,
        }
        return {
            "title": entry.title,
            "operator": entry.operator,
            "script": f"workload_{self._index}.py",
            "arguments": [vars(argument) for argument in entry.function.arguments],
            **first.summary(),
            "timing": first.timing,
            "runners_up": [each.summary() for each in others],
            "replacement": replacement,
            "verified": first.verified,
            "packs_ahead": first.record.packs_ahead,
        }


def _build_settings(backend: Backend) -> dict[str, Any]:
    return {
        "pass_config": backend.pass_config,
        "environment": backend.environment,
        "build_script": backend.build_script.name if backend.build_script else None,
    }


def with_own_scripts(files: Mapping[str, str | bytes]) -> dict[str, bytes]:
    """A log's data, to be built by this package's code, whatever code a server has put with it.

    The manifest's settings are this package's too, since they name a script and set variables.
    """
    manifest = json.loads(files[MANIFEST_FILE])
    backend = backend_for(manifest["target"])
    own = {name: content for name, content in files.items() if name.endswith(".json")}
    own |= {name: scripts()[name] for name in (*COMMON_SCRIPTS, *build_scripts(backend))}
    own[MANIFEST_FILE] = json.dumps(manifest | _build_settings(backend))
    return {name: each.encode() if isinstance(each, str) else each for name, each in own.items()}


def workload_line(structural_hash: str, module: str) -> str:
    content = module.encode()
    packed = struct.pack("<Q", len(content)) + content  # TVM's stream format for a string
    return json.dumps([structural_hash, base64.b64encode(packed).decode()]) + "\n"


def record_line(
    index: int,
    trace: str,
    latency_s: float | None,
    target: dict[str, Any],
    arguments: Sequence[TensorSpec],
) -> str:
    signature = [["TENSOR", argument.dtype, argument.shape] for argument in arguments]
    rest = json.dumps([[latency_s or UNMEASURED_SECONDS], target, signature], ensure_ascii=False)
    return f"[{index},[{trace},{rest[1:]}]\n"
