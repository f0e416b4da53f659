"""Finding records by what users type."""

import pytest

from tests.db.steps import begun, model_job, operator_record, winning
from tests.support import request
from tunery.core.results import Timing
from tunery.core.roofs import Roof
from tunery.db import record_search
from tunery.db.leases import SliceResult
from tunery.db.record_search import Wanted
from tunery.workloads.function import Function
from tunery.workloads.tensors import TensorSpec


def test_records_are_searched(store, monkeypatch):
    monkeypatch.setattr(record_search, "READ_AT_ONCE", 3)
    shapes = {
        "conv": [(1, 64, 56, 56)],
        "pool": [(156, 560)],
        "100%": [(56,)],
        "product": [(32, 96), (48, 96), (32, 48)],
    }
    for threads, (name, own) in enumerate(shapes.items(), 1):
        dtype = "bfloat16" if name == "pool" else "float16"
        arguments = tuple(TensorSpec("56, 56", shape, dtype) for shape in own)
        lease, _ = begun(store, name, threads, arguments=arguments)
        store.leases.commit(lease, winning(1.0, rule=f"rule_{threads}"))

    def found(text="", before=None, **wanted):
        return [r.title.split()[1] for r in store.search.find(Wanted(text, **wanted), 9, before)]

    assert found() == ["product", "100%", "pool", "conv"] and found(before=2) == ["conv"]
    for text in ("CONV work", "56x56", "64, 56 X 56", "[1, 64, 56, 56]", "1", "rule_1", "conv 56"):
        assert found(text) == ["conv"], text
    assert found("56") == ["100%", "conv"] and found("bfloat16") == ["pool"]
    assert found("float16") == found(dtype="float16") == ["product", "100%", "conv"]
    assert found("32x48x96") == found("96x32x48") == ["product"]
    assert found("100%") == found(setup=3) == ["100%"]
    assert found("32x48x56") == found("56x5") == found("pool 56") == found("shape") == []
    assert found(timing=Timing.EMULATED) == found("\0", dtype="\0") == []
    record_sets = [
        (each.threads, each.requested_as, each.records) for each in store.search.record_sets()
    ]
    assert record_sets == [(threads, "cpu", 1) for threads in (1, 2, 3, 4)]


def test_records_are_found_by_an_operators_options_and_by_their_model(store):
    operator = request({"op": "elementwise", "shape": [9]}).workload
    function = Function("sum", "{}", "", (), 9)
    store.trials.intern_workload(function, operator.title(), operator.model_dump(mode="json"))
    store.leases.commit(begun(store, "sum")[0], winning(1.0))
    model_job(store, "fused_dense")[1](0, 1.0)

    def found(text):
        return [
            r.uses[0].function if r.uses else r.title
            for r in store.search.find(Wanted(text), 9, None)
        ]

    assert found("ADD") == [operator.title()] and "add" not in operator.title()
    assert found("minilm") == found("dense") == ["fused_dense"]
    assert found("function") == []


def test_a_word_finds_what_it_names_and_no_more(store):
    cube, square = "matmul m=64 n=64 k=64", "elementwise shape=64,64"
    conv, pool = "conv2d c=3 h=9 w=9 k=4 kernel=3 padding=1", "max_pool2d c=3 h=8 w=8 kernel=2"
    narrow = {name: f"matmul m=640 n=8 k=16 dtype={name}" for name in ("int8", "int4", "fp8")}
    decoded, on_gpu = "decode_matmul m=1 k=32 n=8", "softmax shape=7,5 dtype=fp16"
    everything = [cube, square, conv, f"{pool} dtype=uint8", *narrow.values(), decoded, on_gpu]
    for words in everything[:-1]:
        operator_record(store, words)
    operator_record(store, on_gpu, target={"kind": "cuda", "arch": "sm_80"}, device="A100")

    def found(text="", **wanted):
        records = store.search.find(Wanted(text, **wanted), 99, None)
        return {everything[each.trial_id - 1] for each in records}

    for text, expected in {
        "64x64x64": {cube},
        "add": {square},
        "int8": {narrow["int8"]},
        "uint8": {everything[3]},
        "INT4": {narrow["int4"], decoded},
        "float8": {narrow["fp8"]},
        "pool": {everything[3]},
        "m=64": {cube},
        "640x8x16 int4": {narrow["int4"]},
        "float32[64\N{MULTIPLICATION SIGN}64], float32[64\N{MULTIPLICATION SIGN}64]": {
            cube,
            square,
        },
        "softmax(float16[7, 5], float16[7, 5])": {on_gpu},
        "float32[7, 5]": set(),
        "sm_90": set(),
        **{text: {on_gpu} for text in ("fp16", "cuda", "sm_80", "cuda:sm_80", "a100")},
    }.items():
        assert found(text) == expected, text
    assert found(dtype="int4") == found("int4") and found("cpu") == set(everything[:-1])
    assert found(dtype="float8_e4m3fn") == {narrow["fp8"]} and found(dtype="float8_e5m2") == set()


def test_a_function_is_listed_under_each_model_that_has_it(store):
    first, tune = model_job(store, "fused_dense", name="distilbert.onnx")
    tune(0, 1.0)
    for _ in range(2):
        second, _ = model_job(store, "fused_dense", name="PaddleOCR.onnx")
    for text in ("", "bert", "paddle"):
        [record] = store.search.find(Wanted(text), 9, None)
        assert [use.job_id for use in record.uses] == [second, first]
    assert store.search.find(Wanted("add"), 9, None) == []


@pytest.mark.parametrize(
    ("dtypes", "sums_integers", "peak"),
    [
        (("float32", "uint8"), False, "float32"),
        (("float32", "uint8", "float32"), False, "float32"),
        (("float32", "bfloat16"), False, "float32"),
        (("uint8", "int8", "float32", "uint8"), True, "int8"),
        (("uint8", "uint8"), False, "int8"),
    ],
)
def test_a_record_has_the_roof_of_its_arithmetic(store, dtypes, sums_integers, peak):
    tensors = tuple(TensorSpec("x", (4,), dtype) for dtype in dtypes)
    store.trials.intern_workload(
        Function("1", "{}", "", tensors, 1e9, 1e6, sums_integers), "", None
    )
    lease, _ = begun(store)
    store.leases.commit(lease, winning(1.0))
    roof = Roof(peaks={"float32": 200, "bfloat16": 400, "int8": 800}, bandwidths={9: 90})
    store.leases.commit(lease, SliceResult(roof=roof))
    assert store.search.find(Wanted(), 9, None)[0].place.peak == peak
