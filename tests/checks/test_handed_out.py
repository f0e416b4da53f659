"""The snippets that are printed run when pasted, and all that users get has the checks in it."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
import tvm_ffi
from onnx import helper

from tests.checks import indirect
from tests.checks.indirect import ROWS, misaligned
from tests.checks.test_models import model_of
from tests.kernels import tir_workload
from tests.support import PATIENCE_SECONDS, Server, random_arrays, require_tools
from tunery import Client
from tunery.logs.snippets import snippet_for_job

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
FOLDER = Path("""my "best" {log}'s \\ place""")
HELPERS = """
import numpy as np, tvm, tvm_ffi
def error_of(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, IndexError) as error:
        return str(error)

def shifted(array, by=8):
    memory = np.from_dlpack(tvm.runtime.empty([array.nbytes + by], "uint8"))
    view = memory[by:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return tvm_ffi.from_dlpack(view)

table, ids = np.arange(3600, dtype="float32").reshape(50, 72), np.arange(37)
"""
EMBEDDING = """
tensors = [tvm.runtime.tensor(a, device) for a in (table, ids + 14, table[:37])]
assert "index 50 from ids" in error_of(kernel, *tensors)
tensors[1].copyfrom(ids + 13)
kernel(*tensors)
assert (tensors[2].numpy() == table[13:]).all()
"""


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def paste(snippet, then, folder, **variables):
    done = subprocess.run(
        [sys.executable, "-I", HERE / "pasting_user.py"],
        input=f"{snippet}\n{HELPERS}{then}",
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def tuned(client, workload, folder, top=1, **options):
    job = client.wait(client.submit(workload, **{"trials": 0} | options))
    client.download(job, folder / FOLDER, top)
    return job


def test_a_kernel_with_constant_weights(server, client, tmp_path):
    workload = {"op": "matmul", "m": 64, "n": 96, "k": 80, "constant_weights": True}
    job = tuned(client, workload, tmp_path)
    assert job.best.packs_ahead
    then = """
x, out = np.ones((64, 80), "float32"), tvm.runtime.empty((64, 96))
assert "(argument #0) is misaligned" in error_of(kernel, shifted(x), out)
kernel(tvm.runtime.tensor(x), out)
assert (out.numpy() == 80).all()
"""
    paste(snippet_for_job(job, FOLDER), then, tmp_path)

    folder = server.download(f"/v1/jobs/{job.id}/kernel", tmp_path / "kernel")
    example, arrays = runpy.run_path(str(folder / "example.py")), random_arrays((64, 80), (80, 96))
    for place, name in ((0, "#0"), (1, "#0"), (2, "#2")):  # `pack` takes the weight first
        tensors = [*map(tvm.runtime.tensor, arrays), tvm.runtime.empty((64, 96))]
        tensors[place] = misaligned(tensors[place].numpy())
        with pytest.raises(ValueError, match=rf"{name}\) is misaligned"):
            example["on_torch"](tensors)


def test_a_function_with_indices_from_python_and_from_c(server, client, tmp_path):
    job = tuned(client, tir_workload(indirect.embedding()), tmp_path, top=3, trials=3)
    then = f"device = tvm.cpu(){EMBEDDING}"
    then += 'assert "table (argument #0) is mis" in error_of(kernel, shifted(table), *tensors[1:])'
    # With one thread, TVM drops any error that is raised in a parallel loop.
    paste(snippet_for_job(job, FOLDER), then, tmp_path, TVM_NUM_THREADS="1")

    folder = server.download(f"/v1/jobs/{job.id}/kernel", tmp_path / "kernel")
    ffi, runtime = Path(tvm_ffi.__file__).parent, Path(tvm.__file__).with_name("lib")
    flags = [f"-I{ffi}/include", f"-L{ffi}/lib", f"-Wl,-rpath,{ffi}/lib", "-ltvm_ffi", "-ldl"]
    subprocess.run(["cc", "-D_GNU_SOURCE", HERE / "caller.c", *flags], cwd=folder, check=True)
    command = [folder / "a.out", runtime / "libtvm_runtime.so", folder / "kernel.so"]
    unaligned, outside, good = subprocess.check_output(command, text=True).splitlines()
    assert unaligned.startswith("ValueError: out (argument #2) is misaligned")
    assert outside.startswith("IndexError: index 50 from ids") and outside.endswith("0 to 49")
    assert good == "3599"


def test_cuda_on_the_stand_in_driver(standin, tmp_path):
    with Server(tmp_path / "home", PATH=standin["PATH"]) as server, Client(server.url) as client:
        job = tuned(client, tir_workload(indirect.embedding()), tmp_path, target="cuda:sm_90")
        server.download(f"/v1/jobs/{job.id}/kernel", tmp_path / "kernel")
    for_each = f"""{EMBEDDING}
view = tvm.runtime.empty([3601], "float32", device)._create_view((50, 72), relative_byte_offset=4)
assert "table.byte_offset" in error_of(kernel, view, *tensors[1:])
"""
    then = f"""device = tvm.cuda(){for_each}
kernel = tvm.runtime.load_module("kernel/kernel.so")["main"]{for_each}
with tvm_ffi.use_raw_stream(device, 1234):
    kernel(*tensors)
"""
    notes = tmp_path / "notes"
    snippet = snippet_for_job(job, FOLDER)
    paste(snippet, then, tmp_path, STANDIN_NOTES=str(notes), **standin)
    assert "stream 1234" in notes.read_text(), "it must wait for the caller's stream"


def test_rocm_is_built_with_the_checks(server, client, tmp_path):
    """TVM's wheel has no runtime for ROCm, so nothing is run."""
    require_tools("rocm")
    job = tuned(client, tir_workload(indirect.embedding()), tmp_path, target="rocm:gfx90a")
    then = 'print(kernel.mod.inspect_source("ll"))'
    host = paste(snippet_for_job(job, FOLDER), then, tmp_path)
    folder = server.download(f"/v1/jobs/{job.id}/kernel", tmp_path / "kernel")
    for library in (host.encode(), (folder / "kernel.so").read_bytes()):
        assert b"table (argument #0) is misaligned" in library and b"IndexError" in library


MODEL = """
main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
assert not coverage.missing
assert "index 50 from ids (argument #0)" in error_of(main, tvm.runtime.tensor(ids + 14))
assert (main(shifted(ids)).numpy() == table[ids]).all()
assert "ids (argument #0) is misaligned" in error_of(main, shifted(ids, 1))
assert (main(tvm.runtime.tensor(ids + 13)).numpy() == table[13:]).all()
"""
TABLE = np.arange(ROWS * 72, dtype="float32").reshape(ROWS, 72)


@pytest.mark.parametrize("prepack", [True, False])
def test_a_model_in_a_folder_with_a_space_in_a_dimension(client, tmp_path, prepack):
    nodes = [helper.make_node("Gather", ["table", "ids"], ["y"])]
    model = model_of(nodes, {"ids": np.arange(37)}, {"table": TABLE})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "token's count"
    source = Path("my models", "it's.onnx")
    (tmp_path / source.parent).mkdir()
    onnx.save(model, tmp_path / source)
    job = tuned(client, tmp_path / source, tmp_path, dims={"token's count": 37}, prepack=prepack)
    exporting = 'executable.export_library("m.so")\nexecutable = tvm.runtime.load_module("./m.so")'
    then = exporting + MODEL if prepack else MODEL
    paste(snippet_for_job(job, FOLDER, source), then, tmp_path)


def test_a_model_in_a_script(client, tmp_path):
    source = Path("my models", "lookup.py")
    (tmp_path / source.parent).mkdir()
    (tmp_path / source.with_name("weights.py")).write_text(
        "import numpy as np\nTABLE = np.arange(3600, dtype='float32').reshape(50, 72)\n"
    )
    text = """\
from tvm import relax
from weights import TABLE
WEIGHT = relax.const(TABLE)

@I.ir_module
class Lookup:
    @R.function
    def main(ids: R.Tensor((37,), "int64")):
        rows = R.take(WEIGHT, ids, axis=0)
        return rows
"""
    (tmp_path / source).write_text(text)
    ids, builder = (
        tvm.relax.Var("ids", tvm.relax.TensorType((37,), "int64")),
        tvm.relax.BlockBuilder(),
    )
    with builder.function("main", [ids]):
        builder.emit_func_output(builder.emit(tvm.relax.op.take(tvm.relax.const(TABLE), ids, 0)))
    job = tuned(client, builder.get(), tmp_path)
    paste(snippet_for_job(job, FOLDER, source), MODEL, tmp_path)
