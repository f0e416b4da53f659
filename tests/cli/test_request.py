import json

import pytest
import tvm

from tests import functions
from tests.models.small import relax_model
from tests.support import request
from tunery.cli.request import build_request, build_requests
from tunery.core.errors import InvalidError
from tunery.logs.folder import check_log_folder
from tunery.models.options import parse_dims

CONV = {"op": "conv2d", "c": 3, "h": 9, "w": 9, "k": 4, "kernel": [3, 2], "bias": True}
TEXT = json.dumps(CONV, indent=2)


@pytest.mark.parametrize(
    "words",
    [
        "conv2d c=3 h=9 w=9 k=4 kernel=3x2 bias=true",
        "Conv2D C=3 H=9 W=9 K=4 kernel=[3, 2] bias=True dtype=FP32",
        "conv2d c = 3, h = 9, w = 9, k = 4, kernel = 3 x 2, bias = yes",
        "op=conv2d c=3 h=9 w=9 k=4 kernel=(3,2) bias=1",
    ],
)
def test_words(words):
    assert build_request(words.split(), {}) == build_request([words], {}) == request(CONV)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        ("\r\n" + TEXT.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps({"workload": CONV}).encode(),
    ],
    ids=["clean", "windows", "powershell", "whole request"],
)
def test_files(tmp_path, content):
    (tmp_path / "conv.json").write_bytes(content)
    assert build_request([str(tmp_path / "conv.json")], {"seed": None}) == request(CONV)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.json", json.dumps([CONV, {"workload": CONV, "seed": 3}]).encode()),
        (
            "list.jsonl",
            '\r\n{0}\r\n\r\n{{"workload": {0}, "seed": 3}}'.format(json.dumps(CONV)).encode(
                "utf-8-sig"
            ),
        ),
    ],
)
def test_lists(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    expected = [request(CONV, trials=2), request(CONV, trials=2, seed=3)]
    assert build_requests([str(tmp_path / name)], {"trials": 2}) == expected


def test_a_script_gives_each_of_its_functions_and_models(tmp_path):
    """As TVM prints it, with its imports in comments, and as Windows saves it."""
    text = f"{functions.write_diagonal.script()}\n\n{relax_model().script()}\nprint('hello')"
    (tmp_path / "two.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    first, second = build_requests([str(tmp_path / "two.py")], {})
    tvm.ir.assert_structural_equal(
        tvm.ir.load_json(first.workload.module), functions.write_diagonal
    )
    assert sorted(function.calls for function in second.workload.functions) == [1, 2]


def test_a_script_that_fails_is_named(tmp_path):
    (tmp_path / "bad.py").write_text("import nothing_of_the_kind")
    with pytest.raises(InvalidError, match=r"bad\.py: running it raised ModuleNotFoundError"):
        build_requests([str(tmp_path / "bad.py")], {})


@pytest.mark.parametrize("words", [["a=1", "b=2"], [" a = 1, b=2,"], ["a=1,b=2", "a=1"]])
def test_dimensions(words):
    assert parse_dims(words, "--dim") == {"a": 1, "b": 2}


@pytest.mark.parametrize("word", ["batch", "batch=0", "=1", "batch=1,024", "a=1,a=2"])
def test_bad_dimensions(word):
    with pytest.raises(InvalidError, match="--dim: '"):
        parse_dims([word], "--dim")


def test_options_override_a_request_file(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps({"workload": CONV, "trials": 9, "seed": 4}))
    built = build_request([str(tmp_path / "job.json")], {"trials": 2, "seed": None})
    assert (built.trials, built.seed) == (2, 4)


def test_a_bare_tir_file(tmp_path):
    text = tvm.ir.save_json(functions.scaled_dense)
    (tmp_path / "dense.json").write_text(text)
    expected = request({"op": "tir", "module": text})
    assert build_request([str(tmp_path / "dense.json")], {}) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("matmul 512 512 512", "'512' is not of the form name=value"),
        ("matmul m=4 n=4 k=4 bias", "'bias' is not of the form name=value"),
        ("matmul m=4 n=4 k=4 m=5", "workload.m: given twice"),
        ("matmul m=1,024 n=4 k=4", "workload.m: .*integer"),
        ("matmul m= n=4 k=4", "workload.m: .*integer"),
        ("gemm m=4", "unknown operator 'gemm'"),
        ("missing.json", "missing.json: cannot be read: No such file"),
    ],
)
def test_bad_words(words, message):
    with pytest.raises(InvalidError, match=message):
        build_request(words.split(), {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"op": "matmul",\n "m": 4,}', "not valid JSON.*line 2"),
        ("", "not valid JSON"),
        ('{"op": "matmul", "m": 4, "m": 5}', "m: given twice"),
        ("1", "one workload as a JSON object"),
        ("[]", "1 to 1,000 workloads"),
        (f"[{TEXT}, 1]", "entry 2: should hold one workload"),
        (f'{json.dumps(CONV)}\n\n{{"op": "matmul"}}', "line 3: workload.m: give it a value"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InvalidError, match=message):
        build_request([str(tmp_path / "bad.json")], {})


def test_a_folder_with_someone_elses_records_is_not_overwritten(tmp_path):
    check_log_folder(tmp_path / "new" / "nested")
    (tmp_path / "database_tuning_record.json").write_text("[0, []]\n")
    with pytest.raises(InvalidError, match="did not write"):
        check_log_folder(tmp_path)
    with pytest.raises(InvalidError, match="is a file"):
        check_log_folder(tmp_path / "database_tuning_record.json" / "log")
