"""Compiles parts with their logs, and links them as one library of custom operators."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import IRModule, relax, tirx
from tvm.support import cc
from tvm_ffi import libinfo

from tunery.compiler.build import build_model, executable
from tunery.compiler.build.kernel_cache import compile_to, separable
from tunery.compiler.build.linked_weights import LinkedWeights
from tunery.compiler.build.log_files import manifest_of
from tunery.compiler.build.model_checks import checked_model
from tunery.compiler.build.packed_weights import with_packed_weights
from tunery.compiler.dimensions import Sizes
from tunery.compiler.tir.nodes import is_call, nodes_of
from tunery.custom_ops.parts import Part
from tunery.custom_ops.programs import HELPERS, Program, UnrunnableError

# Each of ONNX Runtime's threads gets several tasks, which it shares out as they end.
TASKS_PER_THREAD = 8
# The extensions that a C compiler can ask an x86 CPU about. Others come with one of these.
_ASKABLE = """
    ssse3 sse4.1 sse4.2 popcnt bmi bmi2 fma avx avx2 avxvnni gfni avx512f avx512bw avx512cd avx512dq
    avx512vl avx512ifma avx512vbmi avx512vbmi2 avx512bitalg avx512vpopcntdq avx512vnni avx512bf16
""".split()  # noqa: SIM905
# For AArch64: the entry of Linux's auxiliary vector that has an extension, and its bit there.
_CAPABILITIES = {
    "fullfp16": ("AT_HWCAP", 10),
    "dotprod": ("AT_HWCAP", 20),
    "sve": ("AT_HWCAP", 22),
    "fp16fml": ("AT_HWCAP", 23),
    "sve2": ("AT_HWCAP2", 1),
    "i8mm": ("AT_HWCAP2", 13),
    "bf16": ("AT_HWCAP2", 14),
}


class Compiled(NamedTuple):
    """A part whose kernels and weights are files in a folder of its own."""

    name: str
    folder: Path
    tables: str
    sizes: list[str]
    axes: list[tuple[int, int]]  # for each of the sizes, an input and its axis
    switches: list[Sizes]
    most_arguments: int
    most_axes: int
    threads: int
    instructions: list[str]


def compile_part(part: Part, log: Path, folder: Path) -> Compiled:
    """Raises UnrunnableError if it needs TVM's runtime."""
    module = build_model.load_onnx(part.file, part.dims)
    plan = build_model.Plan(build_model.with_tuned_precision(module, log), log)
    folder.mkdir()
    manifest, weights = manifest_of(log), LinkedWeights(folder)
    target, module = tvm.target.Target(manifest["target"]), plan.lowered
    with target:
        module = with_packed_weights(module, weights.linked)
        module = relax.transform.LegalizeOps(skip_ops=["relax.reshape"])(module)
    if part.number:  # the first part's kernels keep their names, by which the cache knows them
        module = _with_prefix(module, part.name)
    module = relax.transform.AttachGlobalSymbol()(checked_model(module, target))
    program = Program(module, weights)
    kernels = {v: f for v, f in module.functions_items() if isinstance(f, tirx.PrimFunc)}
    kernels = {v: f for v, f in kernels.items() if v.name_hint != "main_inputs"}
    if any(is_call(call, "call_packed") for call in nodes_of(list(kernels.values()), tvm.ir.Call)):
        raise UnrunnableError("one of its kernels calls TVM's runtime")
    apart = separable(tvm.IRModule(kernels))
    rest = {variable: each for variable, each in kernels.items() if variable not in apart}
    units = [*[tvm.IRModule(rest)] * bool(rest), *apart.values()]
    files = {folder / f"{place}.o": each for place, each in enumerate(units)}
    compile_to(files, executable.code_target(target), executable.options_of(manifest, target))
    return Compiled(
        *(part.name, folder, program.tables(part.name)),
        *(list(program.ranges), program.axes(), plan.applied.switches),
        max((len(arguments) for _, arguments in program.steps), default=1),
        max((len(each.shape) for each in program.inputs), default=1),
        manifest["threads"],
        executable.instructions_of(target),
    )


def _with_prefix(module: IRModule, prefix: str) -> IRModule:
    """So that the kernels of two parts cannot share a name."""
    builder = relax.BlockBuilder()
    names = {
        variable: builder.add_func(function, f"{prefix}_{variable.name_hint}")
        for variable, function in module.functions_items()
        if isinstance(function, tirx.PrimFunc)
    }
    renaming = tvm.ir.GlobalVar, lambda each: names.get(each, each)
    builder.add_func(tvm_ffi.structural_map(module["main"], renaming), "main")
    return builder.get()


def link(
    path: Path, domain: str, parts: Sequence[Compiled], races: Mapping[str, Sequence[Sequence[int]]]
) -> None:
    """`races` has for a part the sizes at which it was raced, each followed by whether it won."""
    folder = path.with_suffix(".sources")
    folder.mkdir(exist_ok=True)
    (folder / "parts.h").write_text(_header(domain, parts, races))
    (folder / "exports").write_text("{ global: RegisterCustomOps; local: *; };")
    includes = folder, libinfo.find_include_path(), libinfo.find_dlpack_include_path()
    command = [cc.get_cc(), "-shared", "-fPIC", "-O2", *(f"-I{each}" for each in includes)]
    command += ["-x", "c", Path(__file__).with_name("operators.c"), "-x", "none", "-o", path]
    command += [file for each in parts for file in sorted(each.folder.glob("*.o"))]
    # Its threads' scratch is freed by its own code, so the library is never unloaded.
    command += ["-lm", "-pthread", "-Wl,--as-needed,--no-undefined,--build-id=none,-z,nodelete"]
    command += ["-Xlinker", f"--version-script={folder / 'exports'}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"the library does not link: {result.stderr[-2000:]}")


def _header(
    domain: str, parts: Sequence[Compiled], races: Mapping[str, Sequence[Sequence[int]]]
) -> str:
    needed = {name for each in parts for name in each.instructions}
    tests = [f'__builtin_cpu_supports("{name}")' for name in _ASKABLE if name in needed]
    tests += [
        f"(getauxval({e}) >> {bit} & 1)" for n, (e, bit) in _CAPABILITIES.items() if n in needed
    ]
    limits = {
        "PARTS": len(parts),
        "TASKS": TASKS_PER_THREAD * max((each.threads for each in parts), default=1),
        "MOST_ARGUMENTS": max((each.most_arguments for each in parts), default=1),
        "MOST_AXES": max([1, *(each.most_axes for each in parts)]),
    }
    lines = ["#include <sys/auxv.h>", f'#define DOMAIN "{domain}"', HELPERS]
    lines += [f"#define {name} {value}" for name, value in limits.items()]
    lines.append(f"static int has_instructions(void) {{ return {' && '.join(tests) or 1}; }}")
    for each in parts:
        name, own = each.name, races.get(each.name, ())
        numbers = ", ".join(str(int(number)) for race in own for number in race)
        lines += [LinkedWeights(each.folder).declaration(f"{name}_weights"), each.tables]
        lines.append(f"static const int64_t {name}_race[] = {{{numbers}}};")
        fields = f"{name}_weights, {name}_FIELDS, .races = {len(own)}, .race = {name}_race"
        lines.append(f'static const Part {name} = {{{{"{name}", "{name}Fits"}}, {fields}}};')
    lines.append(f"static const Part* parts[] = {{{', '.join(f'&{x.name}' for x in parts)}}};")
    return "\n".join([*lines, ""])
