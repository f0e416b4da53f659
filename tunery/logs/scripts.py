"""The code that a log carries: one copy of the compiler, and the scripts that users run."""

import functools
import io
import re
import zipfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import tunery.compiler
from tunery.backends.base import Backend
from tunery.backends.registry import backends

APPLY_FILE = "apply.py"
MODEL_FILE = "build_model.py"
RUN_FILE = "run_model.py"
LAYOUTS_FILE = "hexagon_layouts.py"
EXAMPLE_FILE = "example.py"  # goes with a kernel's files, and not with a log
COMPILER_FILE = "compiler.zip"
LAUNCHERS = APPLY_FILE, "prepack.py", "kernel_checks.py", MODEL_FILE
COMMON_SCRIPTS = COMPILER_FILE, RUN_FILE, *LAUNCHERS[:-1]


@functools.cache
def scripts() -> dict[str, bytes]:
    """Each file of code that a log or a kernel may carry, by its name there."""
    root, package = Path(tunery.compiler.__file__).parent, resources.files("tunery")
    sources = {str(p.relative_to(root)): p.read_bytes() for p in sorted(root.rglob("*.py"))}
    files = {COMPILER_FILE: zipped(sources), LAYOUTS_FILE: (package / "layouts.py").read_bytes()}
    files |= {
        b.build_script.name: b.build_script.read_bytes() for b in backends() if b.build_script
    }
    _, launching = _parted((package / "logs/launcher.py").read_bytes())
    files |= {name: _parted(sources[f"build/{name}"])[0] + launching for name in LAUNCHERS}
    finding = _parted(sources["runtime/cuda_packages.py"])[1].lstrip() + b"\n"
    for name in (RUN_FILE, EXAMPLE_FILE):  # each is shipped with no other script
        source = sources[f"runtime/{name}"]
        files[name] = re.sub(rb"from \.cuda_packages import .*\n", lambda _: finding, source)
    return files


def _parted(source: bytes) -> tuple[bytes, bytes]:
    """A module's docstring, and its code."""
    end = source.index(b'"""', 3) + 3
    return source[:end], source[end:]


def build_scripts(backend: Backend) -> list[str]:
    return [backend.build_script.name] if backend.build_script else []


def zipped(files: Mapping[str, str | bytes]) -> bytes:
    """With no dates in it, so that the same files give the same bytes."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            writer.writestr(member, content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()
