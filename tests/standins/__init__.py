"""Devices that are not there: see `cuda.cpp`, `hip.cpp` and `board.py`."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import tvm

from tests.support import TUNERY, environment, wait_until
from tunery.backends.cuda import emulator
from tunery.compiler.runtime.cuda_packages import packaged

HERE = Path(__file__).parent


def install(folder):
    """Returns the environment variables under which a process sees the stand-in."""
    runtime = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
    wanted = re.findall(r" U (cu\w+)", subprocess.check_output(["nm", "-D", runtime], text=True))
    headers = packaged("include")[0], Path(emulator.__file__).parent
    source = (HERE / "cuda.cpp").read_text()
    unused = "".join(
        f"int {name}() {{ abort(); }}\n" for name in wanted if f" {name}(" not in source
    )
    (folder / "unused.cpp").write_text(f'#include <stdlib.h>\nextern "C" {{{unused}}}')
    (folder / "versions").write_text("libcudart.so.13 { global: cuda*; };")
    library = ["c++", "-shared", "-fPIC", "-w", "-std=c++17", *(f"-I{each}" for each in headers)]
    sources = [HERE / "cuda.cpp", "unused.cpp", "-Wl,--version-script=versions"]
    for name, inputs in (("libcudart.so.13", sources), ("libcuda.so.1", ["-xc", os.devnull])):
        subprocess.run(
            [*library, *inputs, f"-Wl,-soname,{name}", "-o", name], cwd=folder, check=True
        )
    subprocess.run([*library, HERE / "hip.cpp", "-o", "libamdhip64.so"], cwd=folder, check=True)
    nvcc = sys.executable, HERE / "nvcc.py", folder
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, nvcc))} "$@"\n')
    (folder / "nvcc").chmod(0o755)
    hidden = {}
    if (rocm := Path(os.environ.get("ROCM_PATH", "/opt/rocm"))).is_dir():
        # A real HIP would be loaded first, so only the bitcode beside it is left in sight.
        (folder / "amdgcn").symlink_to(next(rocm.glob("**/amdgcn"), rocm))
        hidden = {"ROCM_PATH": str(folder)}
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return {"LD_LIBRARY_PATH": str(folder), "PATH": path} | hidden


class Measurer:
    """`tunery measurer` in a process of its own."""

    def __init__(self, home, variables, *options, command=(*TUNERY, "measurer")):
        home.mkdir(exist_ok=True)
        self.output = home / "measurer.txt"
        with self.output.open("w") as output:
            self.process = psutil.Popen(
                [*command, *options], env=environment(home, **variables), stderr=output
            )
        self.port = int(wait_until(self._announced)[1])

    def _announced(self):
        assert self.process.poll() is None, self.output.read_text()
        return re.search(r"Measuring on .*:(\d+)\n", self.output.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(60) == 0


class Board:
    """`board.py` in a process of its own, with `folder` for its files."""

    def __init__(self, folder, key=""):
        folder.mkdir(exist_ok=True)
        self._output = folder / "board.txt"
        with self._output.open("w") as output:
            command = [sys.executable, HERE / "board.py", key]
            self.process = psutil.Popen(command, stdout=output, cwd=folder)
        self.port = int(wait_until(self._lines)[0])

    def _lines(self):
        assert self.process.poll() is None
        return self._output.read_text().split()

    def events(self):
        return self._lines()[1:]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in (*self.process.children(True), self.process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
