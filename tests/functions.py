"""TIR functions as users write them: not from the catalog, and not all well behaved."""

from tvm import te, topi
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def scaled_dense(
    x: T.Buffer((53, 70), "float32"),
    weights: T.Buffer((41, 70), "float32"),
    offset: T.Buffer((41,), "float32"),
    y: T.Buffer((53, 41), "float32"),
):
    product = T.sblock_alloc_buffer((53, 41), "float32")
    for depth, column, row in T.grid(70, 41, 53):
        with T.sblock("größe"):
            d, c, r = T.axis.remap("RSS", [depth, column, row])
            with T.init():
                product[r, c] = T.float32(0)
            product[r, c] += weights[c, d] * x[r, d]
    for row, column in T.grid(53, 41):
        with T.sblock("größe"):
            r, c = T.axis.remap("SS", [row, column])
            y[r, c] = T.max(product[r, c] * T.float32(0.5) + offset[c], T.float32(0))


@T.prim_func(s_tir=True)
def running_sum_without_blocks(x: T.Buffer((300,), "float32"), y: T.Buffer((300,), "float32")):
    y[0] = x[0]
    for i in range(299):
        y[i + 1] = y[i] + x[i + 1]


@T.prim_func(s_tir=True)
def update_in_place(x: T.Buffer((40, 50), "float32"), y: T.Buffer((40, 50), "float32")):
    for i, j in T.grid(40, 50):
        with T.sblock("update"):
            vi, vj = T.axis.remap("SS", [i, j])
            y[vi, vj] = y[vi, vj] * T.float32(0.5) + x[vi, vj]


@T.prim_func(s_tir=True)
def write_diagonal(x: T.Buffer((30,), "float32"), y: T.Buffer((30, 30), "float32")):
    for i in range(30):
        with T.sblock("diagonal"):
            vi = T.axis.remap("S", [i])
            y[vi, vi] = x[vi]


@T.prim_func(s_tir=True)
def guarded_triangle(x: T.Buffer((32,), "float32"), y: T.Buffer((32,), "float32")):
    for i in range(32):
        y[i] = T.float32(0)
        for j in range(5):
            if i + j < 32:
                y[i] += x[i + j]
        for j in range(i + 1):
            y[i] += x[i - j]


@T.prim_func(s_tir=True)
def write_out_of_bounds(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(9):
        y[i] = x[0]


@T.prim_func(s_tir=True)
def call_the_system(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    y[0] = T.call_extern("float32", "getpid")


@T.prim_func(s_tir=True)
def import_a_file(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in T.serial(8, annotations={"pragma_import_llvm": "kernel.ll"}):
        y[i] = x[i]


@T.prim_func(s_tir=True)
def take_a_scalar(x: T.Buffer((8,), "float32"), scale: T.float32, y: T.Buffer((8,), "float32")):
    for i in range(8):
        y[i] = x[i] * scale


def traced(compute, *inputs):
    """A function from tensor expressions. Each input is a shape, or a shape and a dtype."""
    specs = [spec if spec and isinstance(spec[-1], str) else (spec, "float32") for spec in inputs]
    tensors = [te.placeholder(shape, dtype, f"in{i}") for i, (shape, dtype) in enumerate(specs)]
    outputs = compute(*tensors)
    return te.create_prim_func([*tensors, *(outputs if isinstance(outputs, list) else [outputs])])


def product(a, b, dtype=None):
    k = te.reduce_axis((0, a.shape[1]), "k")
    dtype = dtype or a.dtype
    return te.compute(
        (a.shape[0], b.shape[1]),
        lambda i, j: te.sum(a[i, k].astype(dtype) * b[k, j].astype(dtype), axis=k),
    )


def attention(q, k, v):
    return product(topi.nn.softmax(product(q, topi.transpose(k))), v)


def causal_mask(x):
    return te.compute(
        x.shape, lambda i, j: te.if_then_else(j <= i, x[i, j], te.const(-float("inf"), "float32"))
    )


def embedding(table, ids):
    return te.compute((ids.shape[0], table.shape[1]), lambda i, j: table[ids[i], j])
