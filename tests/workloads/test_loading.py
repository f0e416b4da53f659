import json

import pytest
import tvm
from pydantic import ValidationError
from tvm import te, topi

from tests import functions
from tests.functions import traced
from tests.kernels import tir_workload
from tunery.errors import InvalidError
from tunery.workloads.catalog import parse_workload

NEGATE = traced(topi.negative, (4,))


def edited(change):
    graph = json.loads(tvm.ir.save_json(NEGATE))
    change(graph)
    return graph


def first(graph, kind):
    return next(node for node in graph["nodes"] if node["type"] == kind and node["data"])


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (NEGATE.script(), "not TVMScript"),
        ({"nodes": []}, "root_index"),
        (edited(lambda g: g["metadata"].update(tvm_version="0.26.0")), "saved by TVM '0.26.0'"),
        (edited(lambda g: g.update(root_index=10**6)), "root_index"),
        (edited(lambda g: g["nodes"].append({"type": "ffi.Function"})), "not TIR"),
        (edited(lambda g: first(g, "ffi.Array")["data"].append(g["root_index"])), "precede"),
        (tvm.ir.save_json(NEGATE.body), "not a PrimFunc"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_json_that_is_refused_without_tvm(module, cause):
    with pytest.raises(ValidationError, match=cause):
        parse_workload({"op": "tir", "module": module})


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (traced(topi.negative, (te.var("n"),)), "dynamic shape"),
        (traced(topi.negative, (4, 0)), "zero or negative extent"),
        (traced(topi.identity, ((4,), "int4")), "int4 may only be an input"),
        (traced(topi.negative, (1 << 20, 1 << 20)), "past the limit"),
        (functions.write_out_of_bounds, "'y' has extent 8, and is indexed from 0 to 8"),
        (traced(lambda x: te.compute((4, 3), lambda i, j: x[2 * i - j]), (9,)), "from -2 to 6"),
        (functions.call_the_system, "call_extern"),
        (functions.import_a_file, "imports code"),
        (functions.take_a_scalar, "'scale' is not a tensor"),
        (tvm.IRModule({"a": NEGATE, "b": functions.write_diagonal}), "one TIR function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_function_that_is_refused_once_loaded(workshop, function, cause):
    with pytest.raises(InvalidError, match=cause):
        workshop.load(parse_workload(tir_workload(function)))


def test_json_that_crashes_tvm_harms_nothing(workshop):
    cyclic = edited(lambda g: first(g, "tirx.For")["data"].update(body=g["root_index"]))
    with pytest.raises(InvalidError, match="TVM cannot"):
        workshop.load(parse_workload({"op": "tir", "module": cyclic}))
    assert workshop.load(parse_workload(tir_workload(NEGATE))).flops == 4


def test_every_spelling_of_a_function_is_one_workload(workshop):
    text = tvm.ir.save_json(NEGATE)
    in_module = tvm.ir.save_json(tvm.IRModule({"other_name": NEGATE}))
    spellings = [text, json.loads(text), "\ufeff" + text.replace("\n", "\r\n"), in_module]
    loaded = [workshop.load(parse_workload({"op": "tir", "module": m})) for m in spellings]
    assert len({function.structural_hash for function in loaded}) == 1
