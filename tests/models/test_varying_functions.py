"""Catalog operators and TIR functions that are tuned once for a range of sizes."""

import json
import re
import runpy

import numpy as np
import pytest
import tvm

from tests.kernels import HOST, assert_close, inputs_for
from tests.support import Server, operator, tunery
from tunery import Client
from tunery.compiler.build.single_function import varying_kernel
from tunery.core.errors import InvalidError
from tunery.models.extraction import from_varying_operator

SCRIPT = """
@T.prim_func(s_tir=True)
def scaled_sums(x_handle: T.handle, y_handle: T.handle):
    rows, width = T.int32(), T.int32()
    x = T.match_buffer(x_handle, (rows, width), "float32")
    y = T.match_buffer(y_handle, (rows,), "float32")
    for i, k in T.grid(rows, width):
        with T.sblock("y"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                y[vi] = T.float32(0)
            y[vi] = y[vi] + x[vi, vk] * T.float32(2)
"""


def fields_of(words):
    name, *pairs = words.split()
    return {"op": name, **dict(pair.split("=") for pair in pairs)}


def assert_right_at(kernel, words, size):
    """Every range in `words` gets the size."""
    static = operator(re.sub(r"\d+\.\.\d+", str(size), words))
    inputs = inputs_for(static)
    out = tvm.runtime.tensor(np.full(static.output_shape(), 77, static.output_dtype))
    kernel(*map(tvm.runtime.tensor, inputs), out)
    assert_close(static, out.numpy(), inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "matmul m=1..40 n=1..40 k=1..40 batch=1..40 transpose_b=true",
        "matmul m=1..40 n=19 k=21 dtype=int8",
        "matmul m=1..40 n=32 k=21 dtype=fp16 bias=true activation=gelu",
        "decode_matmul m=1..40 n=24 k=64 zero_point=true",
        "conv2d n=1..40 c=3 h=6 w=7 k=5 kernel=3 padding=1",
        "max_pool2d n=1..40 c=3 h=6 w=7 kernel=2",
        "softmax shape=1..40,1..40",
        "layer_norm shape=1..40,1..40",
        "rms_norm shape=1..40,24",
        "elementwise shape=1..40,5 function=silu",
        "transpose shape=1..40,7",
    ],
)
def test_the_catalog_matches_numpy_at_any_size(words):
    model = from_varying_operator(fields_of(words), "cpu")
    function = tvm.ir.load_json(model.varying_function)
    module = varying_kernel(function, model.dims, tvm.target.Target(HOST), lambda sample: None)
    kernel = tvm.compile(module, HOST).jit()["main"]
    for size in (1, 7, 33):
        assert_right_at(kernel, words, size)


@pytest.mark.slow
def test_an_operator_from_the_command_line(tmp_path):
    words = "matmul m=1..64 n=40 k=24 bias=true"
    done = tunery(tmp_path, "tune", words, "--trials", "9", "--out", "log", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "m=64: " in done.stdout and 'apply["varying_functions"]' in done.stdout
    apply = runpy.run_path(str(tmp_path / "log/apply.py"))
    [function] = apply["varying_functions"](tmp_path / "log")
    body = apply["scheduled"](function, tmp_path / "log")["main"].body.block.body
    assert isinstance(body, tvm.tirx.IfThenElse), "one row and 64 rows take different tilings"
    kernel = apply["build"](function, tmp_path / "log")
    for size in (1, 2, 3, 23, 64, 100):  # the last is past the range
        assert_right_at(kernel, words, size)


@pytest.mark.slow
def test_a_function_from_a_script_and_from_the_client(tmp_path):
    (tmp_path / "sums.py").write_text(SCRIPT)
    function = tvm.script.from_source(SCRIPT, {"T": tvm.script.tirx})
    done = tunery(tmp_path, "tune", "sums.py", "--dim", "rows=1..9", cwd=tmp_path)
    assert done.returncode == 2 and "give a range to width" in done.stderr
    words = ["sums.py", "--dim", "rows=1..9,width=1..70", "--trials", "0", "--json"]
    job = json.loads(tunery(tmp_path, "tune", *words, cwd=tmp_path).stdout)
    assert job["comparison"]["outcome"] == "agrees"
    with Server(tmp_path) as server, Client(server.url) as client:
        job = client.wait(client.submit(function, dims={"rows": "1..9", "width": 50}, trials=2))
        assert job.comparison.outcome == "agrees"
        client.download(job, tmp_path / "log")
    kernel = runpy.run_path(str(tmp_path / "log/apply.py"))["build"](function, tmp_path / "log")
    x = np.random.default_rng(0).normal(size=(5, 50)).astype("float32")
    kernel(tvm.runtime.tensor(x), y := tvm.runtime.empty([5], "float32"))
    np.testing.assert_allclose(y.numpy(), 2 * x.sum(1), atol=1e-4)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("matmul m=9..2 n=4 k=4", "m: '9..2' ends before it starts"),
        (
            "conv2d c=3 h=8..16 w=8 k=4 kernel=3",
            "h: this field cannot be a range in conv2d; only n can",
        ),
        ("matmul m=1..8 n=4 k=4 constant_weights=true", "combined with constant_weights or int4"),
        ("matmul m=1..8 n=4", "k: give it a value"),
    ],
)
def test_what_cannot_vary(words, cause):
    with pytest.raises(InvalidError, match=cause):
        from_varying_operator(fields_of(words), "cpu")
