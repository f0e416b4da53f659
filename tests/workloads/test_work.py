"""The work that the roofline credits a TIR function with, and the titles of TIR functions."""

import json

import pytest
import tvm
from tvm import te, topi

from tests.support import operator
from tunery.workloads.tir import TirFunction
from tunery.workloads.work import bytes_touched, operations_in

X = te.placeholder((8, 50), "float32", "x")


@pytest.mark.parametrize(
    ("words", "operations"),
    [("softmax shape=8,50", 5 * 400), ("matmul m=3 n=5 k=7", 210), ("transpose shape=8,50", 0)],
)
def test_a_polynomial_counts_as_the_function_that_it_stands_for(words, operations):
    counts = [operations_in(operator(words).prim_func(native)).total for native in (False, True)]
    assert counts == [pytest.approx(operations, rel=0.05)] * 2


def test_only_the_rows_of_a_table_that_are_read_count():
    table, ids = te.placeholder((1000, 16), "float32"), te.placeholder((4,), "int32")
    rows = te.compute((4, 16), lambda i, j: table[ids[i], j])
    assert bytes_touched(te.create_prim_func([table, ids, rows])) == 2 * 4 * 16 * 4 + 4 * 4


def test_a_function_is_titled_by_its_name_or_its_last_block():
    def title(module):
        return TirFunction(op="tir", module=module).title()

    function, shapes = te.create_prim_func([X, topi.sum(X, 1)]), "(float32[8, 50], float32[8])"
    assert title(tvm.ir.save_json(function)) == f"x_red{shapes}"
    assert title(tvm.ir.save_json(function.with_attr("global_symbol", "a\0b"))) == f"ab{shapes}"
    assert title(tvm.ir.save_json(tvm.IRModule({"totals": function}))) == f"totals{shapes}"
    damaged = json.loads(tvm.ir.save_json(function))
    damaged["nodes"][damaged["root_index"]]["data"]["params"] = 0
    assert title(damaged) == "TIR function"


def test_only_sums_of_integer_products_count_as_such():
    def share(function):
        counted = operations_in(function)
        return counted.in_integer_sums / counted.total

    rounded = te.compute(X.shape, lambda *at: te.round(X[at] * 3).astype("uint8"))
    assert share(te.create_prim_func([X, rounded])) == 0
    assert share(operator("decode_matmul m=2 k=64 n=8").prim_func()) == 0
    assert share(operator("matmul m=3 n=5 k=7 dtype=int8").prim_func()) == 1
