"""Reading a log's own files, and refusing a log that is damaged or is for another TVM."""

import codecs
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm_ffi.serialization import from_json_graph_str

Folder = str | os.PathLike[str]
FORMAT_VERSIONS = 1, 2  # the second has a model in lower precision
MANIFEST_FILE = "manifest.json"
WORKLOAD_FILE, RECORD_FILE = "database_workload.json", "database_tuning_record.json"
_KEYS = "target", "threads", "imports", "environment", "pass_config", "build_script", "workloads"


class LogError(ValueError):
    """The log cannot be used as it is."""


def manifest_of(log: Folder) -> dict[str, Any]:
    path = Path(log, MANIFEST_FILE)
    manifest = _parsed(path, _content(path))
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        raise _damaged(path, "is not a log's manifest")
    if (version := manifest["format_version"]) not in FORMAT_VERSIONS:
        raise LogError(
            f"the log in {log} has format_version {version!r:.80}, and these scripts read only "
            f"up to {FORMAT_VERSIONS[-1]}. Use the scripts that came with it"
        )
    # A release's later uploads, such as 0.27.0.post1, read the same JSON.
    if _release(made_by := manifest.get("tvm_version")) != _release(tvm.__version__):
        raise LogError(
            f"the log in {log} is for TVM {made_by!s:.80}, and this is TVM {tvm.__version__}. "
            "One release cannot read another's records"
        )
    if lacking := [key for key in _KEYS if key not in manifest]:
        raise _damaged(path, f"lacks the key {lacking[0]}")
    return manifest


def lines_of(log: Folder, name: str, manifest: Mapping[str, Any]) -> list[Any]:
    """The JSON on each line of one of the two database files."""
    path, workloads = Path(log, name), manifest["workloads"]
    content = _content(path).removeprefix(codecs.BOM_UTF8)
    lines = [_parsed(path, line) for line in content.splitlines() if line.strip()]
    wanted = sum(1 + len(each.get("runners_up", ())) * (name == RECORD_FILE) for each in workloads)
    if len(lines) < wanted:  # stock MetaSchedule may have added its own
        raise _damaged(path, f"is cut short: it has {len(lines)} of its {wanted} lines")
    return lines


def module_in(log: Folder, name: str) -> Any:
    """TVM's `load_json` would look for other releases' names first, at five times the cost."""
    path = Path(log, name)
    return _parsed(path, _content(path), lambda data: from_json_graph_str(data.decode("utf-8-sig")))


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _damaged(path, f"cannot be read ({error.strerror})") from None


def _parsed(path: Path, content: bytes, parse: Callable[[bytes], Any] = json.loads) -> Any:
    try:
        return parse(content)
    except ValueError:
        raise _damaged(path, "is cut short or damaged: it is not valid JSON") from None


def _damaged(path: Path, cause: str) -> LogError:
    return LogError(f"{path} {cause}. Download the log again")


def _release(version: object) -> str:
    return str(version).partition(".post")[0]
