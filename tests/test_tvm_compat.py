"""Each workaround does its job. The RPC listener's is in workers/test_measurer.py, and the
generic space's in search/test_rules.py."""

import contextlib
import copy
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te

from tests import functions
from tests.functions import traced
from tests.kernels import HOST, assert_matches_numpy, task_of
from tests.support import operator
from tunery.tvm_compat import compiler as tvm_compat
from tunery.tvm_compat import runtime as runtime_compat


def in_new_process(code):
    command = [
        sys.executable,
        "-c",
        f"import os, sys, tvm; from tunery.tvm_compat import compiler as c, runtime as r; {code}",
    ]
    return subprocess.check_output(command, text=True).split()


@pytest.mark.slow
def test_the_thread_pool_has_the_size_asked_for():
    code = "r.use_threads(os.cpu_count()); r.settle_threads(); print(tvm.runtime.num_threads())"
    assert in_new_process(code) == [str(os.cpu_count())]


@pytest.mark.slow
def test_a_tune_context_does_not_import_the_intrinsics():
    code = (
        "from tests.kernels import *; from tests.functions import write_diagonal as f;"
        "c.tune_context(c.as_looked_up(f), HOST, c.generic_space('llvm'));"
        "print(any('tensor_intrin.' in name for name in sys.modules))"
    )
    assert in_new_process(code) == ["False"]


def test_a_script_with_an_int4_constant_can_be_imported(tmp_path):
    padded = operator("conv2d c=8 h=3 w=3 k=8 kernel=3 padding=1 layout=HWNC dtype=int4")
    module = tvm_compat.as_looked_up(padded.prim_func())
    assert "T.int4(0)" in module.script()
    (tmp_path / "script.py").write_text(tvm_compat.importable_script(module))
    assert tvm_ffi.structural_equal(runpy.run_path(f"{tmp_path}/script.py")["Module"], module)


def test_an_empty_trace_gets_an_instruction():
    schedule = task_of(functions.running_sum_without_blocks).new_schedule()
    instructions, _ = json.loads(tvm_compat.trace_text(schedule))
    assert len(instructions) == 1


def test_a_trace_has_no_unicode_escapes():
    # TVM annotates the very function, which other tests use.
    schedule = task_of(copy.deepcopy(functions.update_in_place)).new_schedule()
    schedule.annotate(schedule.get_sblock("update"), "note", "größe")
    assert "größe" in tvm_compat.trace_text(schedule)


def test_rfactor_works_beside_a_block_without_loops():
    mean = operator("reduce shape=64 function=mean")
    schedule = task_of(mean.prim_func()).new_schedule()
    _, lanes = schedule.split(schedule.get_loops("reduce")[0], [None, 8])
    tvm_compat.rfactor(schedule, lanes, axis=0)
    assert_matches_numpy(mean, schedule.mod)


def test_a_function_of_any_name_is_built_as_main():
    module = tvm_compat.as_looked_up(functions.write_diagonal)
    assert module["main"].attrs["global_symbol"] == "write_diagonal"
    assert tvm_compat.build_library(module, HOST).implements_function("main")


def test_a_tensor_shares_its_memory():
    memory = tvm.runtime.tensor(np.zeros(8, "uint8"))
    tensor = runtime_compat.tensor_over(np.from_dlpack(memory), (2, 2), "bfloat16")
    tensor.copyfrom(np.ones((2, 2), "bfloat16"))
    assert list(memory.numpy().view("bfloat16")) == [1] * 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_which_dtypes_tvm_can_fill_with_vectors(dtype):
    schedule = tvm.s_tir.Schedule(traced(lambda: te.compute((8,), lambda i: te.const(1, dtype))))
    schedule.vectorize(schedule.get_loops("compute")[0])
    works = tvm_compat.can_fill_with_vectors(dtype)
    with contextlib.nullcontext() if works else pytest.raises(TypeError, match="dtype mismatch"):
        tvm_compat.build_library(schedule.mod, HOST)
