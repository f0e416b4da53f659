"""From the command line's words, or a file, to a job request."""

import contextlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunery.errors import InvalidError, brief, summary_of
from tunery.jobs import MAX_REQUEST_BYTES, JobRequest
from tunery.problems import problems_of
from tunery.workloads.catalog import OPERATORS
from tunery.workloads.fields import fold_keys
from tunery.workloads.tir import is_tvm_json


def build_request(words: Sequence[str], options: Mapping[str, object]) -> JobRequest:
    """Options that were given override those in a file that holds a whole request."""
    request = _from_file(words[0]) if _names_file(words) else {"workload": _from_words(words)}
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return JobRequest.model_validate(request | given)
    except ValidationError as error:
        raise InvalidError("\n".join(map(str, problems_of(error.errors())))) from None


def _names_file(words: Sequence[str]) -> bool:
    first = words[0]
    if first.lower() in OPERATORS or "=" in first:
        return len(words) == 1 and "=" in first and Path(first).is_file()
    if first == "-" or "/" in first or "." in first or Path(first).exists():
        if len(words) > 1:
            raise InvalidError(f"give a file or words, not both: {brief(' '.join(words))}")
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


def read_json(name: str) -> Any:
    try:
        with (
            contextlib.nullcontext(sys.stdin.buffer)
            if name == "-"
            else Path(name).open("rb") as file
        ):
            content = file.read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        raise InvalidError(f"cannot be read: {error.strerror}", name) from None
    if len(content) > MAX_REQUEST_BYTES:
        raise InvalidError(f"is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB", name)
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except InvalidError as error:
        raise InvalidError(str(error), name) from None
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"is not valid JSON: {summary_of(error)}", name) from None


def _from_file(name: str) -> dict[str, Any]:
    data = read_json(name)
    if not isinstance(data, dict):
        raise InvalidError(f"should hold one workload as a JSON object, not {brief(data)}", name)
    if is_tvm_json(data):
        return {"workload": {"op": "tir", "module": data}}
    data = fold_keys(data)
    return data if "workload" in data else {"workload": data}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise InvalidError("given twice", key)
        result[key] = value
    return result
