"""Compiles a CPU model's kernels one by one on all cores, and keeps them for later builds."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
from tvm import IRModule, relax, tirx
from tvm.target import Target, codegen
from tvm.tirx import PrimFunc

from ..runtime.run_model import usable_cpus
from ..tir.nests import is_varying
from ..tir.nodes import nodes_of

MOST_BYTES = 256 << 20
DIGEST_BYTES = hashlib.sha256().digest_size


def compiled_apart(
    module: IRModule, target: Target, options: Mapping[str, Any], folder: Path
) -> IRModule:
    """The module with only the names of its kernels. Their object files are put in `folder`."""
    kernels = separable(module)
    paths = [folder / f"kernel_{place}.o" for place in range(len(kernels))]
    compile_to(dict(zip(paths, kernels.values(), strict=True)), target, options)
    module = module.clone()
    for variable, function in kernels.items():
        module[variable] = relax.ExternFunc(function.attrs["global_symbol"])
    return module


def compile_to(files: Mapping[Path, Any], target: Target, options: Mapping[str, Any]) -> None:
    """Write each function's or module's code to its file, in the format that its suffix names."""

    def write(path: Path, function: Any) -> None:
        is_one = isinstance(function, tirx.PrimFunc)
        own = {**options, **(without_argument_checks(function) if is_one else {})}
        entry = _cache_folder() / _key_of(function, target, own, path.suffix)
        if (code := _read(entry)) is not None:
            path.write_bytes(code)
            return
        with target, tvm.transform.PassContext(opt_level=3, config=own):
            tirx.build(function, target).write_to_file(str(path))
        with contextlib.suppress(OSError):  # a build needs no cache
            _store(entry, path.read_bytes())

    # TVM lets go of Python's lock while it compiles.
    with ThreadPoolExecutor(usable_cpus()) as threads:
        list(threads.map(write, files, files.values()))
    with contextlib.suppress(OSError):
        _trim()


def without_argument_checks(function: PrimFunc) -> dict[str, bool]:
    """The options for a kernel whose caller is known to pass the right shapes and dtypes.

    TVM's checks of those take half of LLVM's time. A kernel keeps them if its sizes vary, or if it
    has checks of its own, which the same option would remove.
    """
    is_bare = not is_varying(function) and not nodes_of(function.body, tirx.AssertStmt)
    return {"tirx.disable_assert": is_bare}


def separable(module: IRModule) -> dict[Any, PrimFunc]:
    """The kernels that neither call another TIR function nor are called by one."""
    functions = {v: f for v, f in module.functions_items() if isinstance(f, tirx.PrimFunc)}
    mentions = {
        variable: {str(each.value) for each in nodes_of(function.body, tvm.ir.StringImm)}
        | {each.name_hint for each in nodes_of(function.body, tvm.ir.GlobalVar)}
        for variable, function in functions.items()
    }
    names, mentioned = {each.name_hint for each in functions}, set().union(*mentions.values())
    # One must stay, since TVM exports a library for the target of its functions.
    staying = min(functions, key=lambda v: len(nodes_of(functions[v], tirx.For)), default=None)
    return {
        variable: function
        for variable, function in functions.items()
        if not variable.same_as(staying) and variable.name_hint not in mentioned
        if names.isdisjoint(mentions[variable]) and "global_symbol" in function.attrs
    }


def _key_of(function: PrimFunc, target: Target, options: Mapping[str, Any], suffix: str) -> str:
    """From all that the compiler is given, so an entry is never out of date."""
    versions = tvm.__version__, codegen.llvm_version_major()
    parts = [tvm.ir.save_json(function), str(target), options, versions, suffix]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest() + ".kernel"


def _cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("TUNERY_CACHE") or f"{shared}/tunery"))  # noqa: PTH111


def _read(entry: Path) -> bytes | None:
    """An entry starts with the digest of its name and code, which a damaged one does not match."""
    with contextlib.suppress(OSError):
        content = entry.read_bytes()
        if content[:DIGEST_BYTES] == _digest(entry, code := content[DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                entry.touch()
            return code
    return None


def _store(entry: Path, code: bytes) -> None:
    entry.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry.parent, suffix=entry.suffix, delete=False) as file:
        file.write(_digest(entry, code) + code)
    Path(file.name).replace(entry)


def _digest(entry: Path, code: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + code).digest()


def _trim() -> None:
    """Delete the entries that were used longest ago, and any that a killed build left."""
    entries, total = {each: each.stat() for each in _cache_folder().glob("*.kernel")}, 0
    for entry in sorted(entries, key=lambda each: -entries[each].st_mtime):
        if (total := total + entries[entry].st_size) > MOST_BYTES:
            entry.unlink(missing_ok=True)
