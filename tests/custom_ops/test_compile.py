"""`tunery compile` gives a folder that ONNX Runtime runs alone, whatever the model holds."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnx import helper
from onnx.helper import make_node as node

from tests.custom_ops.conftest import compile_file, options_for, session_in, tokens
from tests.models import small
from tests.support import PATIENCE_SECONDS, tunery
from tunery import Client
from tunery.core.errors import InvalidError
from tunery.custom_ops import library
from tunery.custom_ops.sessions import session_of
from tunery.models.source_files import SourceFile
from tunery.workers.calls import custom_ops

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(2)
ORT = Path(sys.prefix, "onnxruntime")  # .ci/run installs it


def floats(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def assert_agrees(session, source, feed):
    pairs = zip(session.run(None, feed), source.run(None, feed), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def operators_run(folder, feed, tmp_path):
    options = options_for(folder)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    (session := session_in(folder, options)).run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    return {each["args"]["op_name"] for each in events if "op_name" in each.get("args", {})}


def test_it_is_right_inside_its_ranges_and_outside_them(encoder, tmp_path):
    session, source = session_in(encoder / "out"), session_of(encoder / "source.onnx")
    for size in (1, 1), (4, 64), (3, 17), (5, 2), (1, 65), (0, 3), (2, 0):
        assert_agrees(session, source, tokens(*size))
    assert operators_run(encoder / "out", tokens(4, 64), tmp_path) == {"Part1Fits", "If", "Part1"}
    assert "Tanh" in operators_run(encoder / "out", tokens(4, 65), tmp_path)
    first, second, _ = session.run(None, tokens(1, 3))
    assert not np.shares_memory(first, second)


def test_the_folder_stands_for_the_source_and_needs_no_tvm(encoder):
    out, source = encoder / "out", session_of(encoder / "source.onnx")
    names = {each.name for each in out.glob("[!.]*")} - {"tunery_report.json"}
    assert names == {"model.onnx", "kernels.so", "config.json", "tokenizer.json"}
    session = session_in(out)
    assert list(map(str, session.get_inputs())) == list(map(str, source.get_inputs()))
    assert [each.name for each in session.get_outputs()] == ["y", "again", "x"]
    assert session.get_modelmeta().custom_metadata_map == {"licence": "kept"}
    listed = subprocess.check_output(
        ["readelf", "-dW", "--dyn-syms", out / "kernels.so"], text=True
    )
    assert "tvm" not in listed.lower() and "RegisterCustomOps" in listed


def test_a_bad_input_is_an_error_and_the_session_goes_on(encoder):
    session, errors = session_in(encoder / "out"), onnxruntime.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.InvalidArgument, match=r"index 50 from ids.* is out of range"):
        session.run(None, {"ids": np.full((4, 64), 50)})
    with pytest.raises(errors.InvalidArgument, match="rank"):
        session.run(None, {"ids": np.zeros(3, "int64")})
    assert_agrees(session, session_of(encoder / "source.onnx"), tokens(4, 64))


@pytest.mark.parametrize("threads", [1, 3])
def test_eight_callers_share_a_session_and_only_its_own_threads_run(encoder, threads):
    options, source = options_for(encoder / "out"), session_of(encoder / "source.onnx")
    options.intra_op_num_threads = threads
    session = session_in(encoder / "out", options)
    before = psutil.Process().num_threads()
    assert_agrees(session, source, tokens(4, 64))
    assert psutil.Process().num_threads() <= before

    def call(seed):
        assert_agrees(session, source, tokens(1 + seed % 5, 1 + seed * 7 % 64, seed))

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(400)))


def test_workers_that_fork_use_the_parents_session(encoder):
    session, feed = session_in(encoder / "out"), tokens(4, 64)
    expected, context = session.run(None, feed)[0], multiprocessing.get_context("fork")

    def work():
        os._exit(int(not np.array_equal(session.run(None, feed)[0], expected)))

    workers = [context.Process(target=work) for _ in range(3)]
    for each in workers:
        each.start()
    for each in workers:
        each.join(PATIENCE_SECONDS)
        each.kill()
    assert [each.exitcode for each in workers] == [0] * 3


@pytest.mark.skipif(not ORT.is_dir(), reason="it needs conda-forge's onnxruntime-cpp")
def test_a_cpp_program_runs_it_on_the_oldest_onnx_runtime(encoder, tmp_path):
    """That program also holds Tunery's declarations against the real header."""
    [header] = ORT.glob("include/**/onnxruntime_cxx_api.h")
    command = [
        "g++",
        "-std=c++17",
        Path(__file__).with_name("client.cc"),
        "-o",
        tmp_path / "client",
    ]
    command += [f"-I{header.parent}", f"-I{Path(library.__file__).parent}", f"-L{ORT / 'lib'}"]
    subprocess.run([*command, f"-Wl,-rpath,{ORT / 'lib'}", "-lonnxruntime"], check=True)
    printed = subprocess.check_output([tmp_path / "client", encoder / "out"], text=True)
    version, *values = printed.split()
    expected = session_of(encoder / "source.onnx").run(None, {"ids": np.arange(40)[None]})[0]
    assert version.startswith("1.20.")
    np.testing.assert_allclose(list(map(float, values)), expected.ravel(), atol=1e-4)


def voice():
    """A random operator, a length that the data decides, and a loop, around two heavy parts."""
    value = helper.make_tensor_value_info
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Add", ["v", "v"], ["next"])],
        "body",
        [value("i", 7, []), value("go", 9, []), value("v", 1, None)],
        [value("again", 9, []), value("next", 1, None)],
    )
    nodes = [
        node("MatMul", ["x", "first"], ["encoded"]),
        node("Sigmoid", ["encoded"], ["gates"]),
        node("RandomNormalLike", ["gates"], ["noise"], scale=0.1, seed=5.0),
        node("Add", ["gates", "noise"], ["noisy"]),
        node("Greater", ["x", "zero"], ["positive"]),
        node("Gather", ["positive", "origin"], ["chosen"], axis=1),
        node("Compress", ["noisy", "chosen"], ["frames"], axis=0),
        node("Transpose", ["frames"], ["turned"]),
        node("Unsqueeze", ["turned", "axes"], ["signal"]),
        node("ConvTranspose", ["signal", "up"], ["wave"], strides=[4], pads=[2, 2]),
        node("Tanh", ["wave"], ["y"]),
        node("Loop", ["steps", "", "gates"], ["doubled"], body=body),
    ]
    constants = {"first": floats(256, 256) / 16, "up": floats(256, 32, 8) / 40, "axes": [0]}
    constants |= {"zero": np.float32(0), "origin": np.int64(0), "steps": np.int64(2)}
    return small.varying(nodes, {"x": ["length", 256]}, constants, ("y", "doubled"))


def test_what_cannot_be_compiled_stays_and_the_examples_give_the_sizes(encoder, tmp_path):
    onnx.save(voice(), source := tmp_path / "voice.onnx")
    for length in (60, 200):
        np.savez(tmp_path / f"{length}.npz", x=floats(length, 256))
    examples = (f"--inputs={tmp_path / f'{length}.npz'}" for length in (60, 200))
    report = compile_file(source, out := tmp_path / "out", *examples)
    compiled = {name for part in report["parts"] for name in part["operators"]}
    stayed = {name: each["reason"] for each in report["stayed"] for name in each["operators"]}
    assert compiled >= {"MatMul", "ConvTranspose"} and len(report["parts"]) == 2
    assert {"length": "60..200"} in [part["dims"] for part in report["parts"]]
    assert "no kernel" in stayed["RandomNormalLike"] and "control flow" in stayed["Loop"]
    assert "depends on the data" in stayed["Compress"]
    assert report["comparison"]["outcome"] == "agrees"
    assert operators_run(out, {"x": floats(100, 256)}, tmp_path) >= {"Part1", "Part2", "Loop"}

    # Two libraries in one process, and on one set of options.
    options = options_for(out, encoder / "out")
    assert_agrees(
        session_in(encoder / "out", options), session_of(encoder / "source.onnx"), tokens(2, 9)
    )
    for length in (3, 100, 300):
        ours, theirs = session_in(out, options), session_of(source)
        assert_agrees(ours, theirs, feed := {"x": floats(length, 256)})
    assert not np.array_equal(ours.run(None, feed)[0], ours.run(None, feed)[0])


def test_sizes_near_a_lost_race_go_to_onnx_runtime(encoder, tmp_path):
    file = SourceFile(encoder / "source.onnx", "onnx", {"batch": 1, "length": "1..64"})
    [part] = custom_ops.cut(file, "source", [], tmp_path, 2).parts
    (tmp_path / "out").mkdir()
    compiled = custom_ops.compile_part(part, small.write_empty_log(tmp_path / "log"))
    races, table = custom_ops.race(part, compiled, 2)
    assert sorted(row[0] for row in table) == [1, 8, 64] and all(x.speed > 0 for x in races)
    custom_ops.write(
        file, [(part, compiled)], {"Part1": [[1, 1], [8, 0], [64, 1]]}, tmp_path / "out"
    )
    used = (
        "Part1" in operators_run(tmp_path / "out", tokens(1, n), tmp_path) for n in (2, 5, 20, 30)
    )
    assert list(used) == [True, False, False, True]


def test_a_model_of_fixed_sizes_holds_its_weights_once(tmp_path):
    feed = {"x": floats(8, 300)}
    model = small.graph([node("MatMul", ["x", "w"], ["y"])], feed, {"w": floats(300, 300)})
    onnx.save(model, source := tmp_path / "source.onnx")
    compile_file(source, tmp_path / "out")
    assert (tmp_path / "out" / "model.onnx").stat().st_size < 1000
    assert_agrees(session_in(tmp_path / "out"), session_of(source), feed)


def test_a_model_with_nothing_to_compile_is_not_refused(tmp_path):
    feed = {"x": np.array(["a", "B"], object)}
    model = small.graph([node("Concat", ["x", "x"], ["y"], axis=0)], feed)
    onnx.save(model, source := tmp_path / "source.onnx")
    report = compile_file(source, tmp_path / "out", "--race")
    assert not report["parts"] and report["stayed"][0]["operators"] == {"Concat": 1}
    assert list(session_in(tmp_path / "out").run(None, feed)[0]) == ["a", "B"] * 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.onnx", "--out", "."], "model.onnx holds data that Tunery did not write"),
        (["model.onnx", "--out", "out"], "give a size to batch, length"),
        (["cut.onnx", "--out", "out"], "is not an ONNX model, or is cut short"),
        (["model.onnx", "--out", "out", "--target", "cuda:sm_80"], "only for a CPU"),
    ],
)
def test_a_bad_command_is_refused_and_nothing_is_lost(encoder, tmp_path, words, cause):
    (tmp_path / "model.onnx").write_bytes(content := (encoder / "source.onnx").read_bytes())
    (tmp_path / "cut.onnx").write_bytes(content[:999])
    result = tunery(tmp_path / "home", "compile", *words, cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr, result.stderr
    assert (tmp_path / "model.onnx").read_bytes() == content and not (tmp_path / "out").exists()


def test_the_client_gets_the_same_folder_from_a_server(encoder, server, tmp_path):
    source, dims = encoder / "source.onnx", {"batch": 2, "length": 9}
    np.savez(example := tmp_path / "example.npz", **tokens(2, 9))
    with Client(server.url) as client:
        report = client.compile_onnx(source, tmp_path / "out", inputs=example)
        assert all(part.dims == dims for part in report.parts) and (report.parts or report.stayed)
        with pytest.raises(InvalidError, match="give a size to batch"):
            client.compile_onnx(source, tmp_path / "other")
    assert (tmp_path / "out" / "tokenizer.json").exists()
    assert_agrees(session_in(tmp_path / "out"), session_of(source), tokens(2, 9))
