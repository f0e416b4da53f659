"""The matrix shapes that TVM's stock intrinsics multiply, and the padding that each one costs."""

from dataclasses import dataclass
from typing import NamedTuple

from tunery.search.gpu.product import Product, Shape
from tunery.search.rules.base import DeclinedError

_NAMES = {"float16": "f16", "float32": "f32", "int8": "s8", "int4": "s4", "int32": "s32"}


class Intrinsics(NamedTuple):
    fill: str
    load_rows: str
    load_columns: str
    multiply: str
    store: str


@dataclass(frozen=True)
class Fragment:
    """One warp's product. Its row operand must lie in shared memory with the depth innermost."""

    shape: Shape
    dtype: str
    accumulators: tuple[str, ...]
    capability: int
    reads_columns_across: bool = True

    def intrinsics(self, accumulator: str, columns_across: bool) -> Intrinsics:
        shape, narrow, wide = _text(self.shape), _NAMES[self.dtype], _NAMES[accumulator]
        transposed = "" if columns_across else "_trans"
        return Intrinsics(
            f"wmma_fill_{shape}_{wide}",
            f"wmma_load_{shape}_{narrow}_a_shared_dyn",
            f"wmma_load_{shape}_{narrow}_b{transposed}_shared_dyn",
            f"wmma_sync_{shape}_{narrow}{narrow}{wide}{transposed}",
            f"wmma_store_{shape}_{wide}_shared_dyn",
        )


# These are the wmma ones. TVM's mma 16x16x16 and 16x16x32 never add less work, and its build
# leaves their operands in local memory. Its m16n8k8 moves blocks of 32x32x8, and stores them whole
# to global memory, so that a result can be neither cut back nor given an epilogue.
FRAGMENTS = (
    Fragment((16, 16, 16), "float16", ("float32", "float16"), 70),
    Fragment((16, 16, 16), "int8", ("int32",), 72),
    Fragment((8, 8, 32), "int4", ("int32",), 75, reads_columns_across=False),
)


def choose_fragment(product: Product, capability: int, most_added_work: float) -> Fragment:
    """The one that adds least work."""
    dtypes = product.rows.dtype, product.columns.dtype
    offered = [
        fragment
        for fragment in FRAGMENTS
        if {fragment.dtype} == set(dtypes) and product.accumulator in fragment.accumulators
    ]
    if not offered:
        raise DeclinedError(
            f"tensor cores multiply float16, int8 or int4, and here {' times '.join(dtypes)} is "
            f"summed in {product.accumulator}"
        )
    usable = [fragment for fragment in offered if fragment.capability <= capability]
    if not usable:
        needed = min(fragment.capability for fragment in offered)
        raise DeclinedError(f"tensor cores for {dtypes[0]} need sm_{needed} or later")
    best = min(usable, key=lambda fragment: product.added_work(fragment.shape))
    if (added := product.added_work(best.shape)) > most_added_work:
        raise DeclinedError(
            f"padding {_text(product.shape)} to {_text(product.padded(best.shape))} for fragments "
            f"of {_text(best.shape)} adds {added:.2f} times the original work; the limit is "
            f"{most_added_work:g}"
        )
    return best


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))
