"""The folder that a log is written to."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from tunery.errors import InvalidError, TuneryError
from tunery.logs import MANIFEST_FILE, RECORD_FILE, WORKLOAD_FILE


def check_log_folder(folder: Path, field: str = "--out") -> None:
    """Refuse before tuning a folder that could not be written, or only at a loss."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not existing.is_dir():
        raise InvalidError(f"{existing} is a file, not a folder", field)
    if not os.access(existing, os.W_OK):
        raise InvalidError(f"{existing} is not writable", field)
    taken = [
        name
        for name in (WORKLOAD_FILE, RECORD_FILE, MANIFEST_FILE)
        if (folder / name).exists() and (folder / name).stat().st_size
    ]
    if taken and not _holds_only_our_log(folder):
        raise InvalidError(
            f"{folder / taken[0]} holds data that Tunery did not write and would replace; "
            "choose another folder",
            field,
        )


def _holds_only_our_log(folder: Path) -> bool:
    """Stock MetaSchedule adds its own records to any folder that it is given."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        records = (folder / RECORD_FILE).read_bytes().splitlines()
        ours = sum(1 + len(each.get("runners_up", [])) for each in manifest["workloads"])
        return "tunery_version" in manifest and len(records) <= ours
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def write_log(folder: Path, files: Mapping[str, str | bytes], field: str = "--out") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise TuneryError(
            f"cannot write the log: {error}. The result is stored, and tunery download gives it",
            field,
        ) from None
