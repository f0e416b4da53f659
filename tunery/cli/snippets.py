"""The Python that applies a log, for each kind of target."""

from pathlib import Path

from tunery.jobs import Best, Device
from tunery.logs import MANIFEST_FILE, PREPACK_FILE, ROCM_FILE

THREADS = """\
import os
os.environ.setdefault("TVM_NUM_THREADS", "{threads}")  # TVM would use only half the cores
"""
MANIFEST = """\
import importlib, json, os
manifest = json.load(open({manifest!r}))
os.environ.update(manifest["environment"])
for name in manifest["imports"]:
    importlib.import_module(name)  # TVM's tensor intrinsics, which take half a minute
"""
LOOK_UP = """\
import tvm
from tvm.s_tir import meta_schedule as ms

database = ms.database.JSONDatabase(work_dir={folder!r})
[record] = database.get_all_tuning_records()
schedule = ms.tir_integration.compile_tir(database, record.workload.mod, record.target)
"""
COMPILE = "kernel = tvm.compile(schedule.mod, record.target)"
PACK_AND_COMPILE = """\
import runpy
build = runpy.run_path({prepack!r})["build"]
# Give it the constant arguments by position. The kernel then takes the others.
kernel = build(schedule.mod, record.target, constants={{1: weight}})"""
FOR_CUDA = f"""\
with record.target, tvm.transform.PassContext(config=manifest["pass_config"]):
    {COMPILE}"""
FOR_ROCM = """\
import runpy
kernel = runpy.run_path({rocm!r})["build"](schedule.mod, record.target)"""
FOR_HEXAGON = 'tvm.compile(schedule.mod, record.target).mod.write_to_file("kernel.o")'


def snippet_for(device: Device, best: Best, folder: Path) -> str:
    kind = "hexagon" if device.target.get("mtriple") == "hexagon" else device.target["kind"]
    if last := {"cuda": FOR_CUDA, "rocm": FOR_ROCM, "hexagon": FOR_HEXAGON}.get(kind):
        template = MANIFEST + LOOK_UP + last
    else:
        template = THREADS + LOOK_UP + (PACK_AND_COMPILE if best.packs_ahead else COMPILE)
    return template.format(
        threads=device.threads,
        folder=str(folder),
        manifest=str(folder / MANIFEST_FILE),
        prepack=str(folder / PREPACK_FILE),
        rocm=str(folder / ROCM_FILE),
    )
