"""The instructions that multiply and add, and which one a product gets on a target.

An instruction takes 32-bit words, each of which holds `group` neighbouring terms of the sum.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Expr
from tvm.target import Target, codegen
from tvm.tirx import Stmt

_BYTES = "int8", "uint8"


@dataclass(frozen=True)
class Multiplier:
    name: str
    dtype: str  # of the sums
    lanes: int
    add_products: Callable[[Any, Any, Any], Any]  # from vectors of sums, left and right words
    group: int = 1
    term: str | None = None  # the dtype of the left terms within a word
    llvm_code: str | None = None  # of a function that `add_products` calls
    spare_registers: int = 1
    right: str | None = None  # the dtype of the right terms, where they are bytes
    saturates: bool = False  # for some right terms, which must be halved
    in_32_bits: Callable[[Any], Any] = lambda sums: sums  # what a vector of sums stands for

    @property
    def word(self) -> str:
        return self.dtype if self.group == 1 else "int32"

    def offset_for(self, left: str) -> int:
        """What is added to left terms of this dtype, if the instruction takes the other sign."""
        if self.group != 4 or left == self.term:
            return 0
        return 128 if left == "int8" else -128

    def code_of(self, term: Expr) -> Expr:
        """A term as a number of the word's dtype."""
        if self.term == "bfloat16":
            return tirx.reinterpret("int32", term.astype("float32")) >> 16
        return term.astype(self.dtype)

    def word_of(self, codes: Sequence[Expr]) -> Expr:
        """The first code goes in the lowest bits."""
        if self.group == 1:
            return codes[0]
        bits = 32 // self.group
        parts = ((code & 2**bits - 1) << place * bits for place, code in enumerate(codes))
        return functools.reduce(tirx.bitwise_or, parts)

    def available(self, statement: Stmt) -> Stmt:
        if self.llvm_code is None:
            return statement
        code = tvm.ir.StringImm(self.llvm_code)
        return tirx.AttrStmt(tirx.const(0, "int32"), "pragma_import_llvm", code, statement)


def plain(dtype: str, lanes: int) -> Multiplier:
    return Multiplier("plain", dtype, lanes, lambda sums, left, right: sums + left * right)


def _has(feature: str, target: Target) -> bool:
    return bool(codegen.target_has_features(feature, target))


def _has_vnni(target: Target, lanes: int) -> bool:
    return _has("avx512vnni" if lanes == 16 else "avxvnni", target)


def _has_pmadd(target: Target, lanes: int) -> bool:
    return _has({4: "ssse3", 8: "avx2", 16: "avx512bw"}[lanes], target)


def for_operands(
    left: str, right: str, target: Target, lanes: int, may_halve: bool = False
) -> Multiplier | None:
    """The target's instruction for several terms of these dtypes, if it has one."""
    if (left, right) == ("bfloat16", "bfloat16"):
        return _vdpbf16ps() if _has("avx512bf16", target) and lanes == 16 else None
    if left not in _BYTES or right not in (*_BYTES, "int16"):
        return None
    if right in _BYTES and _has("dotprod", target):
        return _dot(right)
    if right == "int8" and _has_vnni(target, lanes):
        return _vpdpbusd(lanes)
    if right == "int8" and may_halve and _has_pmadd(target, lanes):
        return replace(_pmaddubsw(lanes), saturates=True)
    return _pmaddwd(lanes) if _has({4: "sse2", 8: "avx2", 16: "avx512bw"}[lanes], target) else None


def for_codes(bits: int, block: int, target: Target, lanes: int) -> Multiplier | None:
    """The same for int8 on the left and codes from 0 on the right, in sums of `block` terms."""
    if _has_vnni(target, lanes):
        return _swapped(_vpdpbusd(lanes))
    if bits == 4 and _has_pmadd(target, lanes):
        is_short = block // 2 * 15 * 128 < 2**15  # each lane of 16 bits gets half of the terms
        return _swapped(_in_16_bits(lanes) if is_short else _pmaddubsw(lanes))
    return for_operands("int8", "int8", target, lanes)


def _swapped(unit: Multiplier) -> Multiplier:
    def add_products(sums: Any, left: Any, right: Any) -> Any:
        return unit.add_products(sums, right, left)

    return replace(unit, add_products=add_products, term=unit.right, right=unit.term)


def _intrinsic(name: str, result: str, dtype: str, words: Sequence[Expr], *first: Any) -> Expr:
    kind = tvm.DataType(result)
    count = kind.lanes * kind.bits // tvm.DataType(dtype).bits
    terms = (tirx.reinterpret(f"{dtype}x{count}", each) for each in words)
    return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *first, *terms)


def _vpdpbusd(lanes: int) -> Multiplier:
    def add_products(sums: Any, *words: Any) -> Any:
        return _intrinsic(
            f"x86.avx512.vpdpbusd.{lanes * 32}", f"int32x{lanes}", "int8", words, sums
        )

    return Multiplier("vpdpbusd", "int32", lanes, add_products, 4, "uint8", right="int8")


def _pairs_of_halves(lanes: int, *words: Any) -> Expr:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    return _intrinsic(f"x86.{name}", f"int32x{lanes}", "int16", words)


def _pairs_of_bytes(lanes: int, *words: Any) -> Expr:
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    return _intrinsic(f"x86.{name}", f"int16x{2 * lanes}", "int8", words)


def _widened(lanes: int, halves: Expr) -> Expr:
    return _pairs_of_halves(lanes, halves, tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes))


def _pmaddwd(lanes: int) -> Multiplier:
    """Bytes are widened for it."""

    def add_products(sums: Expr, *words: Any) -> Expr:
        return sums + _pairs_of_halves(lanes, *words)

    return Multiplier("pmaddwd", "int32", lanes, add_products, 2, "int16", spare_registers=4)


def _pmaddubsw(lanes: int) -> Multiplier:
    """The sum of two neighbouring products must fit in 16 bits."""

    def add_products(sums: Expr, *words: Any) -> Expr:
        return sums + _widened(lanes, _pairs_of_bytes(lanes, *words))

    return Multiplier("pmaddubsw", "int32", lanes, add_products, 4, "uint8", None, 4, "int8")


def _in_16_bits(lanes: int) -> Multiplier:
    """As `_pmaddubsw`, for sums that are so short that they are widened only at their end."""

    def add_products(sums: Expr, *words: Any) -> Expr:
        halves = tirx.reinterpret(f"int16x{2 * lanes}", sums) + _pairs_of_bytes(lanes, *words)
        return tirx.reinterpret(f"int32x{lanes}", halves)

    widened = functools.partial(_widened, lanes)
    return replace(_pmaddubsw(lanes), add_products=add_products, in_32_bits=widened)


def _dot(dtype: str) -> Multiplier:
    name = "sdot" if dtype == "int8" else "udot"

    def add_products(sums: Any, *words: Any) -> Any:
        return _intrinsic(f"aarch64.neon.{name}", "int32x4", dtype, words, sums)

    return Multiplier(name, "int32", 4, add_products, 4, dtype, right=dtype)


# TVM turns every bfloat16 into another type, so the instruction is called from LLVM's language.
_VDPBF16PS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr <16 x float> @tunery_dpbf16ps(<16 x float> %s, <16 x i32> %a, <16 x i32> %b) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %s, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}
"""


def _vdpbf16ps() -> Multiplier:
    """It takes subnormal numbers as zero."""

    def add_products(*operands: Any) -> Any:
        return tirx.call_pure_extern("float32x16", "tunery_dpbf16ps", *operands)

    return Multiplier("vdpbf16ps", "float32", 16, add_products, 2, "bfloat16", _VDPBF16PS)
