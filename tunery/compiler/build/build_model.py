"""Compiles a model with a log. Needs only TVM, and onnx for ONNX files.

    python log/build_model.py model.onnx model.so

or, with `recipe = runpy.run_path("log/build_model.py")`:

    executable, coverage = recipe["build"](recipe["load_onnx"]("model.onnx", {"batch": 1}), "log")

TVM finds a record only for the very function that was tuned, and says nothing when it finds
none. So a build runs the recipe that extracted the functions, and counts the records it found.

A build that Tunery has not checked is compared with its source first, which for an ONNX file
takes onnxruntime. One that disagrees is refused.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import IRModule, relax
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod
from tvm.target import Target
from tvm.tirx import PrimFunc

from .. import dimensions
from ..check.branches import Branches, thresholds_in
from ..check.inputs import Files
from ..check.library import Library, Paths
from ..check.source import origin_of
from ..dimensions import Dims, Sizes
from ..passes import recipe
from ..passes.ranges import ranges_of, variables_of, with_dims
from ..passes.relax_calls import entry_of
from ..runtime.run_model import load_library
from ..tir.notices import without_notices
from . import checking, executable, first_guess
from .apply import read_log as read_log
from .apply import replacements_in, sample_finder
from .by_size import choose_kernels
from .checking import CheckError as CheckError
from .limits import check_largest_tensor
from .linked_weights import LinkedWeights
from .log_files import WORKLOAD_FILE, Folder, lines_of, manifest_of
from .packed_weights import with_packing_apart


class Coverage(NamedTuple):
    """The functions that have a record or that their job left to a first guess, and the rest."""

    covered: list[str]
    missing: list[str]

    def __str__(self) -> str:
        total = len(self.covered) + len(self.missing)
        lacking = f"; not {', '.join(self.missing)}" if self.missing else ""
        return f"the log covers {len(self.covered)} of {total} functions{lacking}"


class Built(NamedTuple):
    executable: Any
    coverage: Coverage


class Applied(NamedTuple):
    """A model whose functions have been given their records."""

    module: Any
    coverage: Coverage
    workloads: set[int]  # the hashes of those of its functions that the log knows
    switches: list[Sizes]  # where a kernel changes its tiling
    strict: bool = True  # no first guess may need a wider tolerance


def load_onnx(source: Any, dims: Dims | None = None) -> IRModule:
    """A path or a ModelProto as a Relax module. An unnamed dimension is called `input:axis`.

    Each of `dims` is a size, a range such as "1..512", or a sum of other dimensions.
    """
    from ..check.onnx_source import imported

    is_path = isinstance(source, str | os.PathLike)
    return imported(Path(source).absolute() if is_path else source, dict(dims or {}))


def with_tuned_precision(module: IRModule, log: Folder) -> IRModule:
    """Only an ONNX file can be rewritten. A module that has been changed keeps its precision."""
    if not (precision := _model_in(manifest_of(log)).get("precision")):
        return module
    from ..check.lowered_source import LoweredSource
    from ..check.onnx_source import OnnxSource

    source = origin.source() if (origin := origin_of(module)) else None
    return LoweredSource(source, precision).as_relax() if isinstance(source, OnnxSource) else module


def prepare(
    module: IRModule, target: Target, prepack: bool = True, without: Collection[str] = ()
) -> IRModule:
    """The model as fused functions. Without `prepack`, they are those of `compile_relax`.

    `without` names optional passes to leave out, as a log's manifest does.
    """
    return recipe.prepare(module, target, prepack, without)


def build(
    module: IRModule,
    log: Folder,
    prepack: bool | None = None,
    *,
    check: bool = True,
    inputs: Files = None,
) -> Built:
    """Compile a Relax module, as its front end gave it. Raises CheckError if it fails the check.

    `inputs` is an .npz file for that check, or a list of them. A function that has no record gets
    its writer's first guess, with a warning.
    """
    plan = Plan(with_tuned_precision(module, log), log, prepack)
    plan.warn_of_gaps()
    must_check = check and plan.needs_check(inputs)
    built = plan.compiled()
    if must_check:
        plan.check(built, inputs)
    return Built(built, plan.applied.coverage)


def write_library(
    module: IRModule, log: Folder, path: Folder, *, check: bool = True, inputs: Files = None
) -> Applied:
    """Compile as `build` does, into a file that holds its weights once when it is loaded."""
    plan = Plan(with_tuned_precision(module, log), log)
    plan.warn_of_gaps()
    plan.write(Path(path), check, inputs)
    return plan.applied


class Plan:
    """A model with a schedule for every function: all that its library will be compiled from."""

    def __init__(self, module: IRModule, log: Folder, prepack: bool | None = None) -> None:
        self._log, self._manifest = Path(log), manifest_of(log)
        self.imported = _with_tuned_sizes(module, self._manifest)
        check_largest_tensor(self.imported)
        with without_notices(bool(self._manifest["build_script"])):
            self._target = tvm.target.Target(self._manifest["target"])
            self.applied = apply_records(self.imported, log, prepack)
            self.lowered = lowered(self.applied, self._target)
        if entry := entry_of(module):
            self.lowered = self.lowered.with_attr(executable.ENTRY, entry)

    def fingerprint(self) -> str:
        return checking.fingerprint(self.imported, self.lowered, self._manifest)

    def needs_check(self, inputs: Files = None) -> bool:
        """Raises CheckError if it is known to be wrong, or could not be checked here."""
        workloads = self.applied.workloads
        if checking.has_agreed(self.fingerprint(), workloads, self._manifest) and not inputs:
            return False
        checking.require_runnable(self._target)
        return True

    def has_gaps(self) -> bool:
        """Whether a function that could be tuned has no record."""
        not_tunable = _model_in(self._manifest).get("not_tunable", ())
        return bool(set(self.applied.coverage.missing) - set(not_tunable))

    def warn_of_gaps(self) -> None:
        if self.has_gaps():
            warnings.warn(str(self.applied.coverage), stacklevel=3)

    def compiled(self, weights: LinkedWeights | None = None) -> Any:
        parts = self.lowered, self._target, self._manifest, self._log
        with without_notices(bool(self._manifest["build_script"])):
            return executable.compile_module(*parts, weights)

    def paths(self) -> Paths:
        return Paths(Branches(self.lowered), thresholds_in(self.imported), self.applied.switches)

    def check(self, built: Any, inputs: Files) -> str:
        """Gives the name of what ran the source."""
        paths = self.paths()
        found = checking.require_agreement(self.imported, lambda: Library(built, paths), inputs)
        if found.unreached:
            branches = ", ".join(sorted(found.unreached))
            warnings.warn(f"no input that the check tried reached {branches}", stacklevel=3)
        return found.source.runner

    def write(self, path: Path, check: bool, inputs: Files = None) -> str | None:
        """The file appears whole or not at all. Gives what `check` does, if that was needed."""
        if path.is_dir() or not path.parent.is_dir():
            cause = "is a folder" if path.is_dir() else "is in a folder that does not exist"
            raise ValueError(f"{path} {cause}")
        must_check, runner = check and self.needs_check(inputs), None
        is_linked = path.suffix not in (".tar", ".wasm")
        with tempfile.TemporaryDirectory() as folder:
            weights, draft = LinkedWeights(Path(folder)), Path(folder, path.name)
            built = self.compiled(weights if is_linked else None)
            weights.export(built, str(draft))
            if must_check:
                runner = self.check(load_library(draft) if is_linked else built, inputs)
            _put_in_place(draft, path.resolve())
        return runner


def _put_in_place(draft: Path, path: Path) -> None:
    """A rename is atomic only within one file system, so the draft is copied beside the path."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        beside = Path(shutil.move(draft, folder))
        with beside.open("rb") as file:
            os.fsync(file.fileno())
        beside.replace(path)


def lowered(applied: Applied, target: Target) -> IRModule:
    """With first guesses for the rest, and with a call of its own for each packing of weights."""
    module = first_guess.schedule_the_rest(applied.module, target, applied.strict)
    return with_packing_apart(module, target)


def coverage(module: IRModule, log: Folder, prepack: bool | None = None) -> Coverage:
    """What `build` would find or, without `prepack`, what `compile_relax` would."""
    module = _with_tuned_sizes(with_tuned_precision(module, log), manifest_of(log))
    return apply_records(module, log, prepack).coverage


def _with_tuned_sizes(module: IRModule, manifest: Mapping[str, Any]) -> IRModule:
    if ranges_of(module):
        return module
    dims, names = _model_in(manifest).get("dims", {}), variables_of(module)
    return with_dims(module, {name: dims[name] for name in names & dims.keys()})


def apply_records(module: IRModule, log: Folder, prepack: bool | None = None) -> Applied:
    database, manifest = read_log(log)
    target = tvm.target.Target(manifest["target"])
    if prepack is None:
        prepack = _model_in(manifest).get("prepack", True)
    module = prepare(module, target, prepack, _model_in(manifest).get("without", ()))
    strict = manifest.get("strict", True)
    lines = [int(value) % 2**64 for value, _ in lines_of(log, WORKLOAD_FILE, manifest)]
    uses_records = lines and not _model_in(manifest).get("keeps_first_guess")
    functions = [(v.name_hint, f) for v, f in module.functions.items() if isinstance(f, PrimFunc)]
    wanted, kernel_of = _unscheduled(module), sample_finder(log, manifest)
    by_size = choose_kernels(module, target, kernel_of if uses_records else lambda _: None, strict)
    functions += [(sample.name, sample.function) for sample in by_size.samples]
    names = [(tvm_ffi.structural_hash(_normalize_mod(f)) % 2**64, name) for name, f in functions]
    hashes = {value for value, _ in names}
    guessed = {int(value) % 2**64 for value in manifest.get("guessed", ())}
    checked = (each for check in manifest.get("checks", ()) for each in checking.hashes_in(check))
    workloads, kernels = hashes & {*lines, *guessed, *checked}, by_size.kernels
    if uses_records:
        kernels = replacements_in(module, log, manifest) | kernels
        with target, database:
            module = relax.transform.MetaScheduleApplyDatabase()(module)
    else:
        guessed.update(lines)
    for variable, function in kernels.items():
        module[variable] = function
    missing = (_unscheduled(module) | by_size.guessed) - {n for h, n in names if h in guessed}
    found = Coverage(sorted(wanted - missing), sorted(missing))
    return Applied(module, found, workloads, by_size.switches, strict)


def _unscheduled(module: IRModule) -> set[str]:
    return {
        variable.name_hint
        for variable, function in module.functions.items()
        if isinstance(function, tvm.tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled")
    }


def _model_in(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return manifest.get("model") or {}


def _tune_command(log: Path, model: str, dims: Dims, manifest: Mapping[str, Any]) -> str:
    """It writes to a new folder, since this log still serves the sizes that it was tuned for."""
    words = ["tunery", "tune", model]
    words += [word for name, size in dims.items() for word in ("--dim", f"{name}={size}")]
    if (target := _model_in(manifest).get("target") or json.dumps(manifest["target"])) != "cpu":
        words += ["--target", target]
    if not _model_in(manifest).get("prepack", True):
        words.append("--no-prepack")
    if precision := _model_in(manifest).get("precision"):
        words += ["--max-error", str(precision["max_error"]), "--inputs", "EACH_EXAMPLE.npz"]
    folder = log.resolve() if log.name in ("", "..") else log
    suffix = "x".join(re.sub(r"\W+", "-", str(size)) for size in dims.values()) or "new"
    return shlex.join([*words, "--out", f"{folder}-{suffix}"])


def _dimension(word: str) -> tuple[str, int | str]:
    name, _, size = word.rpartition("=")
    if not name.strip():
        raise argparse.ArgumentTypeError(f"{word!r} is not a name and a size, as in batch=1")
    try:
        return name.strip(), dimensions.written(size)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{word!r} {error}") from None


def main(log: Path) -> None:
    from google.protobuf.message import DecodeError

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the ONNX file")
    parser.add_argument("library", help="the file to write, such as model.so")
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        type=_dimension,
        metavar="NAME=SIZE",
        help="default: as it was tuned",
    )
    parser.add_argument(
        "--inputs", action="append", metavar="FILE.npz", help="compare with the source on these"
    )
    parser.add_argument(
        "--no-check",
        "--force",
        action="store_true",
        help="build without comparing, even a model that has failed its check",
    )
    arguments = parser.parse_args()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        manifest = manifest_of(log)
        dims = _model_in(manifest).get("dims", {}) | dict(arguments.dim)
        plan = Plan(with_tuned_precision(load_onnx(arguments.model, dims), log), log)
        runner = plan.write(Path(arguments.library), not arguments.no_check, arguments.inputs)
    except RuntimeError as error:  # of the check, or of a compiler
        sys.exit(f"error: {error}")
    except DecodeError:
        parser.error(f"{arguments.model} is not an ONNX model, or is cut short")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if runner:
        print(f"The built model agrees with {runner}.")
    print(f"Wrote {arguments.library}: {plan.applied.coverage}")
    if plan.has_gaps():
        print("The others have an untuned kernel, which may be slower. This command tunes them:")
        print(f"  {_tune_command(log, arguments.model, dims, manifest)}")
