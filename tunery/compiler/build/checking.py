"""What a build must pass before its library is handed over.

A log remembers the builds that have been compared with their sources. Any other is compared now.
"""

import hashlib
import json
import platform
from collections.abc import Callable, Mapping, Set
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule
from tvm.target import Target

from ..check.comparison import Check
from ..check.inputs import Files, InputsError, paths_in
from ..check.library import Library
from ..check.relax_source import RelaxSource
from ..check.source import Reference, UncheckableError, origin_of
from ..runtime.run_model import missing_instructions
from .executable import instructions_of


class CheckError(RuntimeError):
    """The built model disagrees with its source, or could not be compared with it."""

    def __init__(self, cause: str) -> None:
        advice = "--no-check, or check=False in Python, builds it all the same"
        super().__init__(f"{cause.rstrip('.')}. {advice}.")


def fingerprint(imported: IRModule, lowered: IRModule, manifest: Mapping[str, Any]) -> str:
    """It changes with the source, its weights and sizes, and all that goes to the compiler."""
    origin = origin_of(imported)
    parts = [origin and origin.digest, tvm_ffi.structural_hash(lowered)]
    parts += [manifest[key] for key in ("target", "pass_config", "environment", "tvm_version")]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def hashes_in(check: Mapping[str, Any]) -> set[int]:
    """Those of the functions of a model that a job has checked."""
    return {int(each) % 2**64 for each in check.get("functions", ())}


def has_agreed(build: str, workloads: Set[int], manifest: Mapping[str, Any]) -> bool:
    """Raises CheckError if a model with the same functions has failed, and this has not passed.

    That failure may have needed the user's own inputs, so a new comparison cannot overrule it.
    """
    checks = manifest.get("checks", ())
    own = [each for each in checks if each["fingerprint"] == build]
    for each in own or checks:
        if each["failure"] and (own or (workloads and hashes_in(each) == workloads)):
            raise CheckError(f"the model failed its check in job {each['job']}: {each['failure']}")
    return bool(own)


def require_runnable(target: Target) -> None:
    if target.kind.name != "llvm":
        lacks = None if tvm.device(target.kind.name).exist else f"a {target.kind.name} device"
    elif (kind := str(target.attrs.get("mtriple", "")).partition("-")[0]) not in (
        "",
        platform.machine(),
    ):
        lacks = f"a CPU of the kind {kind}"
    else:
        missing = missing_instructions(instructions_of(target))
        lacks = f"a CPU with the instructions {', '.join(missing)}" if missing else None
    if lacks:
        raise CheckError(f"the model cannot be checked here, so build it where there is {lacks}")


def require_agreement(imported: IRModule, load: Callable[[], Library], inputs: Files) -> Check:
    paths = paths_in(inputs)
    try:
        library = load()
        origin = origin_of(imported)
        source = origin.source() if origin else RelaxSource(imported, tvm.target.Target("llvm"))
        reference = Reference(source, library.model.engines.threads())
        check = Check(reference, paths)
        fault = check.fault_of(library)
        fault = check.at_last_sizes(fault) if fault else check.excess_of(library)
    except InputsError as error:
        raise ValueError(f"{paths[0] if len(paths) == 1 else 'inputs'}: {error}") from None
    except Exception as error:
        cause = str(error) if isinstance(error, UncheckableError) else repr(error)
        raise CheckError(f"the model could not be checked: {cause:.2000}") from error
    if fault:
        raise CheckError(fault)
    return check
