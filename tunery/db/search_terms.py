"""What a user types to find records, and whether a record matches it."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tunery.workloads.fields import dtype_named
from tunery.workloads.tensors import DTYPES, STORAGE_DTYPES, TensorSpec

KNOWN_DTYPES = (*DTYPES, *STORAGE_DTYPES)
ANY_FLOAT8 = "float8", "fp8"
# A shorter word would be found inside too many models' names, as `add` is in PaddleOCR.
SHORTEST_INFIX = 4

_BETWEEN_EXTENTS = re.compile(r"(?<=\d)\s*[x\N{MULTIPLICATION SIGN},*]\s*(?=\d)")
_SHAPE = re.compile(r"(?:(\w*)[\[(])?(\d+(?:x\d+)*)[\])]*", re.ASCII)


class Facts(NamedTuple):
    """All by which one record can be found."""

    names: Sequence[str]  # its titles, its rule, its device, and its names in models
    models: Sequence[str]
    operator: dict[str, Any]  # a catalog operator's fields, or none
    tensors: Sequence[TensorSpec]
    flops: float


Test = Callable[[Facts], bool]


def tests_for(text: str) -> list[Test]:
    """One for each word. A shape that is typed with spaces, as in `64, 3, 3`, is one word."""
    joined = _BETWEEN_EXTENTS.sub(lambda found: found[0].strip(), text.lower())
    # A title has a name before its tensors, and a page has commas between them.
    words = (word.strip(",:") for word in re.sub(r"\((?=[a-z])", " ", joined).split())
    return [_test_for(word) for word in words if word]


def has_dtype(name: str) -> Test:
    wanted = set(STORAGE_DTYPES) if name.lower() in ANY_FLOAT8 else {dtype_named(name)}
    return lambda facts: bool(wanted & _dtypes_of(facts))


def _test_for(word: str) -> Test:
    if dtype_named(word) in KNOWN_DTYPES:
        return has_dtype(word)
    if shape := _SHAPE.fullmatch(_BETWEEN_EXTENTS.sub("x", word)):
        extents = tuple(map(int, shape[2].split("x")))
        if dtype := shape[1] and dtype_named(shape[1]):
            return lambda facts: any((x.dtype, x.shape) == (dtype, extents) for x in facts.tensors)
        return lambda facts: _is_in_a_row(extents, facts) or _are_sides(extents, facts)
    # It starts a word, so `add` is not found in `padding`, nor `m=64` in `m=640`.
    start = re.compile(rf"(?<![a-z0-9]){re.escape(word)}" + r"(?!\S)" * ("=" in word))
    return lambda facts: (
        any(start.search(each.lower()) for each in _texts_of(facts))
        or (len(word) >= SHORTEST_INFIX and any(word in name.lower() for name in facts.models))
    )


def _texts_of(facts: Facts) -> list[str]:
    """A title leaves out the fields that have their defaults."""
    values = [each for each in facts.operator.values() if isinstance(each, str)]
    return [*facts.names, *facts.models, *values]


def _dtypes_of(facts: Facts) -> set[str]:
    """Values of under 8 bits lie packed in tensors of another dtype."""
    dtypes = {each.dtype for each in facts.tensors}
    if facts.operator.get("dtype") == "int4":
        return dtypes - {"uint8"} | {"int4"}
    return dtypes | {"int4"} if facts.operator.get("bits") == 4 else dtypes


def _is_in_a_row(extents: tuple[int, ...], facts: Facts) -> bool:
    shapes = (each.shape for each in facts.tensors)
    return any(x[at : at + len(extents)] == extents for x in shapes for at in range(len(x)))


def _are_sides(extents: tuple[int, ...], facts: Facts) -> bool:
    """Whether they are those of a matrix product, in any order."""
    if {"m", "n", "k"} <= facts.operator.keys():
        return sorted(extents) == sorted(facts.operator[side] for side in "mnk")
    if facts.operator or len(extents) != 3 or facts.flops < 2 * math.prod(extents):
        return False
    matrices = [sorted(each.shape[-2:]) for each in facts.tensors]
    wanted = list(map(sorted, itertools.combinations(extents, 2)))
    return all(matrices.count(each) >= wanted.count(each) for each in wanted)
