"""What the GPU rules' property tests draw from."""

from hypothesis import strategies as st

from tests.search import spaces
from tests.search.spaces import EPILOGUE, operators, small

# Primes, whole fragments and vectors, and one more or less than those.
SIDES = st.sampled_from([9, 15, 16, 17, 24, 40, 64, 67, 96, 127])
DEPTHS = st.sampled_from([13, 16, 24, 33, 64, 100, 136, 256])
WORDS = st.sampled_from([16, 24, 32, 96, 136, 256])
NARROW = st.sampled_from(["float16", "float16", "int8", "int4"])
ANY = st.sampled_from(["float32", "float32", "float16", "float64", "int8"])
RELU = {"bias": st.booleans(), "activation": st.sampled_from(["none", "relu"])}


def matmuls(dtype, **fields):
    flags = dict.fromkeys(("transpose_a", "transpose_b"), st.booleans())
    shape = {"m": SIDES, "n": SIDES, "k": DEPTHS, "batch": st.sampled_from([None, None, 3])}
    return operators("matmul", dtype=dtype, **flags | shape | RELU | fields)


def convolutions(dtype, **fields):
    usual = {
        "n": st.sampled_from([1, 2, 7]),
        "c": st.sampled_from([6, 8, 14, 16, 24, 32]),
        "k": st.sampled_from([18, 24, 32, 66]),
        "groups": st.sampled_from([1, 1, 1, 2]),
        "h": st.integers(6, 9),
        "w": st.sampled_from([7, 8, 12]),
        "kernel": small(1, 3),
        "stride": small(1, 2),
        "dilation": small(1, 2),
        "padding": small(0, 2),
        "layout": st.sampled_from(["NCHW", "NHWC", "HWNC"]),
    }
    return operators("conv2d", dtype=dtype, **usual | RELU | fields)


INT4, NO, YES = st.just("int4"), st.just(False), st.just(True)
BY_RULE = {
    "tensorcore": st.one_of(
        matmuls(NARROW),
        convolutions(NARROW),
        matmuls(st.just("float16"), **EPILOGUE),
        matmuls(INT4, k=WORDS, transpose_a=NO, transpose_b=YES),
        convolutions(INT4, c=WORDS, groups=st.just(1), layout=st.just("HWNC")),
    ),
    "shared_tiles": st.one_of(
        matmuls(ANY),
        convolutions(ANY),
        operators("decode_matmul", **spaces.PACKED | {"m": SIDES, "n": SIDES}),
        spaces.TRANSPOSED,
    ),
    "split_sums": st.one_of(
        matmuls(ANY, m=st.sampled_from([1, 1, 3]), k=st.sampled_from([33, 64, 250, 1024, 4104])),
        operators("decode_matmul", m=st.just(1), **spaces.PACKED | {"k": WORDS | st.just(4160)}),
        operators(
            "reduce",
            shape=st.lists(st.sampled_from([3, 37, 64, 120]), min_size=2, max_size=3),
            axes=st.sampled_from([None, [0], [-1], [0, -1]]),
            function=st.sampled_from(["mean", "max"]),
            keepdims=st.booleans(),
        ),
    ),
    "block_rows": st.one_of(
        *(operators(name, shape=spaces.ROWS) for name in ("softmax", "layer_norm", "rms_norm"))
    ),
    "decode_transpose": st.one_of(
        operators("decode_transpose", **spaces.PACKED | {"k": DEPTHS | st.just(160), "n": SIDES}),
        operators("transpose", shape=st.lists(SIDES, min_size=2, max_size=2)),
        operators(
            "transpose",
            shape=st.lists(st.sampled_from([5, 16, 33]), min_size=3, max_size=3),
            axes=st.sampled_from([[0, 2, 1], [2, 1, 0], [2, 0, 1], [1, 2, 0]]),
        ),
    ),
    "thread_loops": st.one_of(
        spaces.ELEMENTWISE, spaces.CHAINS, spaces.REDUCTIONS, spaces.CONVOLUTIONS, spaces.TRANSPOSES
    ),
    "generic": st.one_of(matmuls(st.just("float32")), spaces.CHAINS, spaces.REDUCTIONS),
    "plain": st.one_of(spaces.OTHER_PRODUCTS, spaces.CHAINS, spaces.ELEMENTWISE),
}
