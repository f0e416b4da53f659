"""In TE, a product with weights of a few bits, which are stored in words along the sum.

The words are `packed[k // (32 / bits), n]`, and each block of the sum has a scale and a zero point.
"""

from typing import Any

from tvm import te, tirx

from .scalars import magnitude_of

LARGEST_LEVEL = 127
# A block whose values are all smaller is scaled as if one were this large, to keep clear of 1 / 0.
LEAST_PEAK = 1e-30
_INFINITY, _QUIET = 0x7F800000, 0x00400000  # as bits, and the bit that makes it NaN


def _weight(bits: int, tensors: list[Any], word: Any, place: Any, block: Any, n: Any) -> Any:
    packed, scale, *zeros = tensors
    shift, mask = (place * bits).astype("uint32"), tirx.const(2**bits - 1, "uint32")
    zero = zeros[0][block, n] if zeros else tirx.const(2 ** (bits - 1), "float32")
    # Through int32, since x86 has no conversion from unsigned lanes before AVX-512.
    code = (packed[word, n] >> shift & mask).astype("int32")
    return (code.astype("float32") - zero) * scale[block, n]


def decoded_product(bits: int, size: int, x: Any, *weights: Any) -> Any:
    """As the catalog's decode_matmul, with blocks of `size`."""
    (*rows, depth), columns, per_word = x.shape, weights[0].shape[1], 32 // bits

    def decode(k: Any, n: Any) -> Any:
        return _weight(bits, list(weights), k // per_word, k % per_word, k // size, n)

    def element(*at: Any) -> Any:
        return te.sum(x(*at[:-1], step) * weight[step, at[-1]], step)

    weight, step = te.compute([depth, columns], decode, "weight"), te.reduce_axis((0, depth), "k")
    return te.compute([*rows, columns], element, "matmul")


def may_round(depth: int, bits: int, size: int) -> bool:
    """Whether `rounded_product` takes it. ONNX Runtime rounds in these cases too."""
    return bits in (4, 8) and size in (16, 32, 64, 128, 256) and depth % size == 0


def rounded_product(bits: int, size: int, x: Any, *weights: Any) -> Any:
    """The same, after each block of `x` is rounded to int8 with a scale of its own."""
    (*rows, depth), columns, per_word = x.shape, weights[0].shape[1], 32 // bits
    blocks, top = depth // size, tirx.const(LARGEST_LEVEL, "float32")

    def peak(*at: Any) -> Any:
        """As bits, among which NaN is the greatest, so that it reaches the result."""
        i = te.reduce_axis((0, size), "i")
        return te.max(magnitude_of(x(*at[:-1], at[-1] * size + i)), i)

    def level(*at: Any) -> Any:
        *row, block, i = at
        least = magnitude_of(tirx.const(LEAST_PEAK, "float32"))
        factor = top / tirx.reinterpret("float32", tirx.max(peaks(*row, block), least))
        return tirx.round(x(*row, block * size + i) * factor).astype("int32").astype("int8")

    def step(*at: Any) -> Any:
        """An infinity has no level either, so it counts as NaN."""
        value = tirx.Select(tirx.EQ(peaks(*at), _INFINITY), peaks(*at) + _QUIET, peaks(*at))
        return tirx.reinterpret("float32", value) / top

    def element(*at: Any) -> Any:
        *row, n = at
        block, i = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, size), "i")
        word = block * (size // per_word) + i // per_word
        weight = _weight(bits, list(weights), word, i % per_word, block, n)
        value = levels(*row, block, i).astype("float32") * steps(*row, block)
        return te.sum(value * weight, [block, i])

    peaks = te.compute([*rows, blocks], peak, "peaks")
    levels = te.compute([*rows, blocks, size], level, "levels")
    steps = te.compute(peaks.shape, step, "steps")
    return te.compute([*rows, columns], element, "matmul")
