"""From the command line's words, or a file, to job requests."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunery.backends.targets import named_target
from tunery.cli.files import existing, read_json_values
from tunery.core.errors import InvalidError, brief
from tunery.core.problems import validated
from tunery.core.settings import Settings
from tunery.core.targets import HOST_CPU
from tunery.job_request import Budget, JobRequest
from tunery.models.options import ModelOptions
from tunery.workers.tvm_tasks import TvmTasks
from tunery.workloads.catalog import OPERATORS
from tunery.workloads.fields import fold_keys
from tunery.workloads.ranges import has_ranges
from tunery.workloads.tir_json import is_tvm_json

MAX_LIST = 1000
PROBLEMS_SHOWN = 20
LIST_SUFFIXES = (".jsonl", ".ndjson")


def build_request(words: Sequence[str], options: Mapping[str, object]) -> JobRequest:
    """For where only one workload will do."""
    request = build_requests(words, options)
    if not isinstance(request, JobRequest):
        raise InvalidError("should hold one workload, not a list", words[0])
    return request


def build_requests(
    words: Sequence[str],
    options: Mapping[str, object],
    model: ModelOptions | None = None,
    tasks: TvmTasks | None = None,
    say: Callable[[str], None] = lambda stage: None,
) -> JobRequest | list[JobRequest]:
    """Options that were given override those in a file that holds whole requests."""
    given = {name: value for name, value in options.items() if value is not None}
    name, model, tasks = words[0], model or ModelOptions(), tasks or TvmTasks(Settings())
    suffix = Path(name).suffix.lower() if _names_file(words) else None
    if model.dims and suffix is None:
        raise InvalidError(
            "this option is for files. For an operator, write the range as its size: m=1..128",
            "--dim",
        )
    if suffix in (".onnx", ".py"):
        entries = _through_tvm(name, suffix, given, model, tasks, say)
        is_list = len(entries) > 1
    elif not model.prepack:
        raise InvalidError(
            "this option is only for an ONNX model or a Relax script", "--no-prepack"
        )
    elif model.inputs:
        raise InvalidError("this option is only for an ONNX model or a Relax script", "--inputs")
    else:
        typed = [("", {"workload": _from_words(words)})] if suffix is None else []
        entries, is_list = (typed, False) if typed else _from_json(name)
        entries = [(at, _with_ranges(name, x, given, model, tasks)) for at, x in entries]
    return _each(name, entries, given) if is_list else _request(name, entries[0][1], given)


def _with_ranges(
    name: str, data: Any, given: dict[str, object], model: ModelOptions, tasks: TvmTasks
) -> Any:
    """An entry whose sizes vary, as a model of one call. Any other is left as it is."""
    if not isinstance(data, dict):
        return data
    request = _as_request(data)
    if not (
        isinstance(workload := request["workload"], dict) and (model.dims or has_ranges(workload))
    ):
        return data
    if model.dims and "module" not in workload:
        raise InvalidError("this option is only for a model or a TIR function", "--dim")
    target = named_target((request | given).get("target", HOST_CPU))
    return request | {"workload": tasks.read_varying(workload, Path(name).name, target, model)}


def _through_tvm(
    name: str,
    suffix: str,
    given: dict[str, object],
    model: ModelOptions,
    tasks: TvmTasks,
    say: Callable[[str], None],
) -> list[tuple[str, Any]]:
    path = existing(Path(name))
    target = named_target(given.get("target", HOST_CPU))
    if suffix == ".onnx":
        budget = Budget.from_request(given)
        workloads = [tasks.read_onnx(path, path.name, target, model, True, budget, say)]
    else:
        workloads = tasks.read_script(path, target, model)
    return [(f"function {n}", {"workload": each}) for n, each in enumerate(workloads, 1)]


def _from_json(name: str) -> tuple[list[tuple[str, Any]], bool]:
    """Each entry with its place, and whether the file is a list."""
    values = read_json_values(name)
    if len(values) == 1 and isinstance(items := values[0][1], list):
        return [(f"entry {number}", item) for number, item in enumerate(items, 1)], True
    entries = [(f"line {line}", value) for line, value in values]
    return entries, len(values) > 1 or Path(name).suffix.lower() in LIST_SUFFIXES


def _each(name: str, entries: list[tuple[str, Any]], given: dict[str, object]) -> list[JobRequest]:
    """Nothing starts until the whole list is right."""
    if not 0 < len(entries) <= MAX_LIST:
        raise InvalidError(
            f"a list must hold 1 to {MAX_LIST:,} workloads, not {len(entries):,}", name
        )
    requests, problems = [], []
    for place, entry in entries:
        try:
            requests.append(_request(None, entry, given))
        except InvalidError as error:
            problems += [f"{name}, {place}: {line}" for line in str(error).splitlines()]
    if problems:
        raise InvalidError("\n".join(problems[:PROBLEMS_SHOWN]))
    return requests


def _request(name: str | None, data: Any, given: dict[str, object]) -> JobRequest:
    if not isinstance(data, dict):
        raise InvalidError(f"should hold one workload as a JSON object, not {brief(data)}", name)
    return validated(JobRequest, _as_request(data) | given)


def _as_request(data: dict[str, Any]) -> dict[str, Any]:
    data = {"op": "tir", "module": data} if is_tvm_json(data) else fold_keys(data)
    return data if "workload" in data else {"workload": data}


def _names_file(words: Sequence[str]) -> bool:
    first = words[0]
    if first.lower() in OPERATORS or "=" in first:
        return len(words) == 1 and "=" in first and Path(first).is_file()
    if first == "-" or "/" in first or "." in first or Path(first).exists():
        if len(words) > 1:
            raise InvalidError(
                f"give a file or an operator with its sizes, not both: {brief(' '.join(words))}"
            )
        return True
    return False


def _from_words(words: Sequence[str]) -> dict[str, str]:
    """Split at each `name=`, so that spaces and commas inside a value do no harm."""
    operator, *parts = re.split(r"[\s,]+([A-Za-z_][\w-]*)\s*=", " " + " ".join(words))
    pairs = [("op", operator)] if operator.strip() else []
    pairs += zip(parts[::2], parts[1::2], strict=True)
    workload: dict[str, str] = {}
    for name, value in pairs:
        if name in workload:
            raise InvalidError("given twice", f"workload.{name}")
        if stray := re.search(
            r"\S\s+((?!x\b)[A-Za-z_]\S*)" if name != "op" else r"\S\s+(\S+)", value
        ):
            raise InvalidError(
                f"{brief(stray[1])} is not of the form name=value, as in: matmul m=512 n=512 k=512",
                "workload",
            )
        workload[name] = value.strip()
    return workload


def split_workloads(words: Sequence[str]) -> list[list[str]]:
    """Each file, and each operator's name, starts another workload."""
    workloads: list[list[str]] = []
    for word in words:
        name = word.strip().split(" ")[0].lower().replace("-", "_")
        if not workloads or name in OPERATORS or Path(word[:255]).is_file():
            workloads.append([])
        workloads[-1].append(word)
    return workloads
