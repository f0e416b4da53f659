"""The lines that take a user from a job to a running result. Python runs as a file or typed."""

import shlex
from pathlib import Path

from tunery.backends.registry import backend_for
from tunery.core.compiled import KERNELS_FILE, REPORT_FILE
from tunery.core.compiled import MODEL_FILE as ONNX_FILE
from tunery.core.jobs import Best, Device, Job
from tunery.logs.log import LIBRARY_FILE
from tunery.logs.scripts import APPLY_FILE, MODEL_FILE, RUN_FILE
from tunery.workloads.model import PYTORCH_PROGRAM, RELAX_MODULE

APPLY = """\
import runpy
apply = runpy.run_path({script!r})
[function] = apply["functions"]({folder!r})  # or your own, as you submitted it
"""
VARYING = APPLY.replace('"functions"', '"varying_functions"')
KERNEL = """\
kernel = apply["build"](function, {folder!r})"""
WITH_PACKED_WEIGHTS = """\
import numpy as np
# Put your own weights in place of these ones. The kernel then takes the other arguments.
tensors, places = function["main"].params, map(int, function["main"].attrs["layout_free_buffers"])
constants = {{i: np.ones(list(map(int, tensors[i].shape)), str(tensors[i].dtype)) for i in places}}
kernel = apply["build"](function, {folder!r}, constants)"""

RECIPE = """\
import runpy
recipe = runpy.run_path({recipe!r})
"""
FROM_ONNX = """\
module = recipe["load_onnx"]({source!r}, {dims!r})  # or your own Relax module
"""
FROM_SCRIPT = """\
import sys, tvm
from tvm.script import ir, relax, tirx
sys.path.insert(0, {parent!r})  # for what the file imports
defined = runpy.run_path({source!r}, dict(I=ir, R=relax, T=tirx))
modules = [each for each in defined.values() if isinstance(each, tvm.IRModule)]
module = next(m for m in modules if tvm.relax.Function in map(type, m.functions.values()))
"""
BUILD = """\
executable, coverage = recipe["build"](module, {folder!r})
print(coverage)
model = runpy.run_path({runtime!r})["Model"](executable)
"""
FOR_ANOTHER_MACHINE = """\
# This machine cannot run the result, so it cannot compare it with its source either.
executable, coverage = recipe["build"](module, {folder!r}, check=False)
print(coverage)"""
LOAD = """\
import runpy
model = runpy.run_path({runtime!r})["load"]({library!r})
"""
RUN = """\
inputs = model.zeros()  # NumPy arrays by name: put your own in their place
outputs = model(inputs)
print({{name: array.shape for name, array in outputs.items()}})"""
IN_ONNX_RUNTIME = """\
import json, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library({kernels!r})
session = onnxruntime.InferenceSession({model!r}, options)
# Put your own arrays in place of these zeros.
inputs = {{name: np.zeros(**x) for name, x in json.load(open({report!r}))["inputs"].items()}}
print([output.shape for output in session.run(None, inputs)])"""


def source_of(job: Job) -> Path | None:
    """The ONNX or TVMScript file that a job's model came from, as far as its name tells."""
    name = job.whole_model.name if job.whole_model else job.workload.get("name", "")
    if job.functions is None or job.workload.get("varying_function"):
        return None
    if name in (PYTORCH_PROGRAM, RELAX_MODULE):
        return None
    return Path(name if name.lower().endswith((".onnx", ".py")) else "model.onnx")


def snippet_for_job(job: Job, folder: Path, source: Path | None = None) -> str | None:
    """None if there is no log, or if only the program that submitted the model can build it.

    `source` is the ONNX or TVMScript file, as the user gave it.
    """
    if job.functions is None:
        return _for_kernel(job.device, job.best, folder) if job.device and job.best else None
    model = job.workload
    if not (job.device and job.has_log) or job.whole_model or model["name"] == PYTORCH_PROGRAM:
        return None
    if model.get("varying_function"):
        return (VARYING + KERNEL).format(script=str(folder / APPLY_FILE), folder=str(folder))
    source = (source or source_of(job) or Path("model.onnx")).expanduser()
    template = RECIPE + (FROM_SCRIPT if source.suffix.lower() == ".py" else FROM_ONNX)
    template += BUILD + RUN if backend_for(job.device.target).runs_models else FOR_ANOTHER_MACHINE
    return template.format(
        recipe=str(folder / MODEL_FILE),
        runtime=str(folder / RUN_FILE),
        source=str(source),
        parent=str(source.parent),
        dims=model["dims"],
        folder=str(folder),
    )


def snippet_for_library(folder: Path) -> str:
    return (LOAD + RUN).format(runtime=str(folder / RUN_FILE), library=str(folder / LIBRARY_FILE))


def snippet_for_onnx_runtime(folder: Path) -> str:
    files = {"kernels": KERNELS_FILE, "model": ONNX_FILE, "report": REPORT_FILE}
    return IN_ONNX_RUNTIME.format(**{key: str(folder / name) for key, name in files.items()})


def command_to_check(job: Job) -> str | None:
    """The command that compares a job's model with its file, less any `--server`."""
    if not (source := source_of(job)) or job.whole_model:
        return None
    examples = ["--inputs", "example.npz"] if job.workload.get("precision") else []
    return shlex.join(["tunery", "check", job.id, *examples, _as_argument(source)])


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _for_kernel(device: Device, best: Best, folder: Path) -> str:
    template = APPLY + (WITH_PACKED_WEIGHTS if best.packs_ahead else KERNEL)
    text = template.format(script=str(folder / APPLY_FILE), folder=str(folder))
    return f"{text}\n{backend_for(device.target).snippet_ending}".rstrip()
