"""Writing a log, or a kernel's files, into a folder that may hold the user's own files too."""

import contextlib
import fcntl
import glob
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from tunery.backends.registry import backend_for
from tunery.core.errors import InvalidError, TuneryError, brief
from tunery.job_request import JobRequest
from tunery.logs import file_lists
from tunery.logs.log import LIBRARY_FILE, MANIFEST_FILE, RECORD_FILE, WORKLOAD_FILE
from tunery.logs.scripts import COMMON_SCRIPTS, COMPILER_FILE, MODEL_FILE, build_scripts, scripts
from tunery.workloads.model import Model

# Nothing can use a folder without these, so they leave first and arrive last.
_ESSENTIAL = (MANIFEST_FILE, RECORD_FILE, WORKLOAD_FILE, "kernel.json", "kernel.so", "kernel.o")
_IN_EVERY_LOG = (WORKLOAD_FILE, RECORD_FILE, MANIFEST_FILE, "workload_0.py", *COMMON_SCRIPTS)


def check_log_folder(folder: Path, field: str = "--out") -> None:
    """Refuse a folder in which no log could be written without loss."""
    _check(folder, _IN_EVERY_LOG, field)


def check_names(folder: Path, names: Collection[str], field: str = "--out") -> None:
    """The same for other files."""
    _check(folder, names, field)


def check_log_folder_for(
    folder: Path, requests: Sequence[JobRequest], field: str = "--out", with_library: bool = False
) -> None:
    """As `check_log_folder`, and also for the files that these jobs' log is known to need."""
    names, modules = list(_IN_EVERY_LOG), set()
    for request in requests:
        workload, target = request.workload, request.target
        if isinstance(workload, Model):
            names += [MODEL_FILE, *[LIBRARY_FILE] * with_library]
            modules |= {function.module for function in workload.functions}
        else:
            modules.add(workload.model_dump_json())
        if isinstance(target, dict):
            names += build_scripts(backend_for(target))
    _check(folder, [*names, *(f"workload_{index}.py" for index in range(len(modules)))], field)


def library_in(folder: Path) -> dict[str, Path]:
    """A log's library by its fingerprint, if this compiler built it and nobody has changed it."""
    ours = file_lists.our_files(folder, file_lists.LOG_LIST)
    is_current = ours.get(COMPILER_FILE) == file_lists.digest(scripts()[COMPILER_FILE])
    if not (is_current and LIBRARY_FILE in ours and MANIFEST_FILE in ours):
        return {}
    model = json.loads((folder / MANIFEST_FILE).read_bytes())["model"]
    return {model["comparison"]["fingerprint"]: folder.absolute() / LIBRARY_FILE}


def write_log(folder: Path, files: Mapping[str, str | bytes], field: str = "--out") -> None:
    """Put a log, or a kernel's files, in place of the last ones: all of them, or none."""
    new = file_lists.listed(files)
    if bad := [name for name in new if name in ("", "..") or Path(name).name != name]:
        raise TuneryError(f"{brief(bad[0])} cannot be the name of a log's file", field)
    try:
        _check_writable(folder, field)
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _replace(folder, new, _check(folder, new, field, new))
    except OSError as error:
        raise TuneryError(
            f"cannot write the log: {error}. The result is stored, and tunery download gives it",
            field,
        ) from None
    except InvalidError as error:
        cause = f"{error.cause}. The result is stored, and tunery download gives it"
        raise InvalidError(cause, field) from None


def _check_writable(folder: Path, field: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.exists(existing):  # noqa: PTH110
        raise InvalidError(f"{existing} is a link that leads nowhere", field)
    if not existing.is_dir():
        raise InvalidError(f"{existing} is a file, not a folder", field)
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InvalidError(f"{existing} is not writable", field)


def _check(
    folder: Path, names: Collection[str], field: str, new: Mapping[str, bytes] | None = None
) -> dict[str, str]:
    """Refuse to replace what is the user's. Returns the digests of the files that may go."""
    _check_writable(folder, field)
    own_list = file_lists.list_name(names)
    ours, theirs = file_lists.our_files(folder, own_list), []
    for name in dict.fromkeys([*names, own_list]):
        if name in ours or not os.path.lexists(folder / name):
            continue
        content = file_lists.content_of(folder / name)
        # TVM makes its two files, empty, in any folder that it is asked to read.
        is_blank = content == b"" and name in (WORKLOAD_FILE, RECORD_FILE)
        if content is None or not (
            is_blank or name == own_list or content == (new or {}).get(name)
        ):
            theirs.append(name)
        elif name != own_list:
            ours[name] = file_lists.digest(content)
    if theirs:
        first, *others = theirs
        written = dict(file_lists.entries_of(folder / own_list) or [])
        cause = "holds data that Tunery did not write and would replace"
        if first in written:
            cause = "was changed, so it holds data that Tunery did not write and would replace"
        more = f" (as for {', '.join(others)})" if others else ""
        raise InvalidError(
            f"{folder / first} {cause}{more}; move it, or choose another folder", field
        )
    return ours


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two writers take turns. Not every network file system can lock a folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(folder: Path, new: Mapping[str, bytes], old: Mapping[str, str]) -> None:
    """Write the new files aside, move the old ones out, and move the new ones in.

    An error undoes the moves. While they go on, the list names the files of both sets, so that
    after a kill the next run knows them all for its own.
    """
    own_list = file_lists.list_name(new)
    staging = folder / own_list.replace(".sha256", ".partial")
    if staging.is_dir():
        shutil.rmtree(staging)  # which refuses a link
    arriving, leaving, both = staging / "new", staging / "old", staging / "both"
    coming = dict(file_lists.entries_in(new[own_list]))
    moves = [(folder / name, leaving / name) for name in sorted(old, key=_rank)]
    moves += [(arriving / name, folder / name) for name in sorted(coming, key=_rank, reverse=True)]
    listing, started = file_lists.content_of(folder / own_list), []
    staging.mkdir()
    try:
        arriving.mkdir()
        leaving.mkdir()
        for name, content in new.items():
            _write(arriving / name, content)
            _outdate_bytecode(folder / name, arriving / name)
        _write(both, file_lists.list_text([*old.items(), *coming.items()]))
        _write(leaving / own_list, listing or b"")
        both.replace(folder / own_list)
        for move in moves:
            started.append(move)
            move[0].replace(move[1])
        (arriving / own_list).replace(folder / own_list)
    except BaseException:
        _undo(started)
        if (leaving / own_list).exists() and not both.exists():
            (leaving / own_list).replace(folder / own_list)
            if listing is None:
                (folder / own_list).unlink()
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)
    _remove_bytecode(folder, [*old, *coming])


def _undo(moves: Sequence[tuple[Path, Path]]) -> None:
    for source, destination in reversed(moves):
        if not source.exists():
            destination.replace(source)


def _rank(name: str) -> int:
    return _ESSENTIAL.index(name) if name in _ESSENTIAL else len(_ESSENTIAL)


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _outdate_bytecode(old: Path, new: Path) -> None:
    """Python reuses bytecode, wherever it keeps it, for a source of the same size and second."""
    if old.suffix == ".py" and old.exists():
        before, now = int(old.stat().st_mtime), int(new.stat().st_mtime)
        if 0 <= before - now < 60:
            os.utime(new, (before + 1, before + 1))


def _remove_bytecode(folder: Path, names: Sequence[str]) -> None:
    if (cache := folder / "__pycache__").is_symlink():
        return
    with contextlib.suppress(OSError):
        stems = {glob.escape(name.removesuffix(".py")) for name in names if name.endswith(".py")}
        stale = [path for stem in stems for path in cache.glob(f"{stem}.*.pyc")]
        for path in stale:
            path.unlink()
        if stale:
            cache.rmdir()  # if that has emptied it
