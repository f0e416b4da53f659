"""The folder named by `--out`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from tunery.errors import InvalidError, TuneryError
from tunery.logs import MANIFEST_FILE, RECORD_FILE, WORKLOAD_FILE


def check_log_folder(folder: Path) -> None:
    """Refuse before tuning a folder that could not be written, or only at a loss."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not existing.is_dir():
        raise InvalidError(f"{existing} is a file, not a folder", "--out")
    if not os.access(existing, os.W_OK):
        raise InvalidError(f"{existing} is not writable", "--out")
    taken = [
        name
        for name in (WORKLOAD_FILE, RECORD_FILE, MANIFEST_FILE)
        if (folder / name).exists() and (folder / name).stat().st_size
    ]
    if taken and not _holds_only_our_log(folder):
        raise InvalidError(
            f"{folder / taken[0]} holds data that Tunery did not write and would replace; "
            "choose another folder",
            "--out",
        )


def _holds_only_our_log(folder: Path) -> bool:
    """Stock MetaSchedule adds its own records to any folder that it is given."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        records = (folder / RECORD_FILE).read_bytes().splitlines()
        return "tunery_version" in manifest and len(records) <= len(manifest["workloads"])
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write_log(folder: Path, files: Mapping[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise TuneryError(
            f"cannot write the log: {error}. The result is stored, and --trials 0 gives it again",
            "--out",
        ) from None
