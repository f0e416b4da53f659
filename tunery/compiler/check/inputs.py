"""Inputs for a whole model: the user's own, random ones that it can take, and variations."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..dimensions import MAX_SIZE, Range, Sizes
from .agreement import FLOAT_DTYPES, Array

# Activations this much larger reach the ends of the ranges of erf, exp and the like.
LARGE_SCALE = 30
# Integers of these widths, or their squares or cubes, have more digits than a float holds.
INTEGER_BITS = (10, 15, 20, 31, 62)
SMALL_INTEGER = 100
# The user's examples are all held in memory.
MOST_EXAMPLES, MOST_EXAMPLE_BYTES = 100, 2 << 30

Example = tuple[Sizes, list[Array]]  # the arrays are in the model's order
Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class InputsError(ValueError):
    """The user's file of inputs does not suit the model."""


def paths_in(files: Files) -> tuple[Path, ...]:
    """Users may give one file of inputs, or a list of them."""
    listed = [files] if isinstance(files, str | os.PathLike) else files
    return tuple(Path(each).absolute() for each in listed or () if each)


def read_examples(
    paths: Sequence[Path],
    signature_at: Callable[[Sizes], Sequence[Input]],
    ranges: Mapping[str, Range],
) -> list[Example]:
    """One from each .npz file."""
    if len(paths) > MOST_EXAMPLES:
        raise InputsError(f"{len(paths):,} files are past the limit of {MOST_EXAMPLES}")
    if sum(map(_unpacked_bytes, paths)) > MOST_EXAMPLE_BYTES:
        raise InputsError(f"the arrays are past the limit of {MOST_EXAMPLE_BYTES >> 30} GiB in all")
    examples = []
    for number, path in enumerate(paths, 1):
        try:
            examples.append(read_own_inputs(path, signature_at, ranges))
        except InputsError as error:
            which = f"file {number} of {len(paths)}: " * (len(paths) > 1)
            raise InputsError(f"{which}{error}") from None
    return examples


def _unpacked_bytes(path: Path) -> int:
    """Or 0 for a file that cannot be read, of which its reader says more."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
    return 0


def read_own_inputs(
    path: Path, signature_at: Callable[[Sizes], Sequence[Input]], ranges: Mapping[str, Range]
) -> Example:
    """The sizes that an .npz file's arrays have, and the arrays in the model's order.

    They are matched by name, or by place.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            arrays = dict(saved)
    except zipfile.BadZipFile:
        raise InputsError("is not an .npz file, as numpy.savez writes it") from None
    except Exception as error:
        raise InputsError(f"cannot be read: {error!s:.500}") from None
    # No extent or sum of extents is one of these, so each shows the axes of its dimension.
    marks = {name: (MAX_SIZE + 1) * (2 * place + 3) for place, name in enumerate(ranges)}
    marked = signature_at(marks)
    names = [spec.name for spec in marked]
    if list(arrays) == [f"arr_{place}" for place in range(len(names))]:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if missing := [name for name in names if not isinstance(arrays.get(name), np.ndarray)]:
        raise InputsError(
            f"has no array named {missing[0]!r:.80}; it has {list(arrays)!r:.500}, and the "
            f"model takes {names!r:.500}"
        )
    given = {
        m: n for spec in marked for m, n in zip(spec.shape, arrays[spec.name].shape, strict=False)
    }
    sizes = {name: given.get(marks[name], each.usual) for name, each in ranges.items()}
    for name, (low, high, _) in ranges.items():
        if not low <= sizes[name] <= high:
            raise InputsError(f"have {name}={sizes[name]}, which is not in {low}..{high}")
    return sizes, [_converted(arrays[spec.name], spec) for spec in signature_at(sizes)]


def _converted(array: Array, spec: Input) -> Array:
    """NumPy's default dtypes are seldom the model's, so any that holds the same values will do."""
    if array.shape != spec.shape:
        shapes = f"has shape {list(array.shape)}, and the model takes {list(spec.shape)}"
        raise InputsError(f"{spec.name!r:.80} {shapes}")
    if spec.dtype == "bfloat16" and array.dtype == "V2":
        return array.view(spec.dtype)  # how NumPy saves a dtype that it does not know
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype, order="C")
        if spec.dtype in FLOAT_DTYPES:
            fits = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            fits = np.array_equal(converted, array)
        if fits:
            return converted
    raise InputsError(f"{spec.name!r:.80} has values that its dtype, {spec.dtype}, lacks")


def random_inputs(
    signature: Sequence[Input], limits: Mapping[str, int], full_masks: bool = False
) -> Iterator[list[Array]]:
    """Sets of inputs to try in turn, until the source gives finite results on one.

    `limits` has the inputs that index a table, each with the table's length. Other wide integers
    are 0 or 1, which suits masks, token types and flags. The later sets suit logarithms,
    divisions and lengths.
    """
    random = np.random.default_rng(0)

    def draw(spec: Input, positive: bool, constant: int | None) -> Array:
        drawn: Array
        if spec.dtype in FLOAT_DTYPES:
            drawn = (
                random.uniform(0.25, 1, spec.shape) if positive else random.normal(size=spec.shape)
            )
        elif constant is not None and spec.name not in limits:
            drawn = np.full(spec.shape, constant)
        elif spec.name in limits:
            highest = min(limits[spec.name] - 1, int(ml_dtypes.iinfo(spec.dtype).max))
            drawn = random.integers(highest, size=spec.shape, endpoint=True)
        elif spec.dtype in ("int8", "uint8"):
            drawn = random.integers(256, size=spec.shape)
        else:
            drawn = np.asarray(random.random(spec.shape) < 0.75)
            if spec.shape and drawn.size:
                drawn[..., 0] = True  # `with_a_row_hidden` has the other case
        return np.asarray(drawn).astype(spec.dtype)

    for positive, constant in ((False, None), (True, None), (False, 1), (True, 1), (True, 0)):
        if constant or not full_masks:
            yield [draw(spec, positive, constant) for spec in signature]


def varied(
    inputs: Sequence[Array], places: Collection[int], change: Callable[[Array], Array]
) -> list[list[Array]]:
    """One set in which the inputs at these places are changed, or none if there are no places."""
    changed = [
        np.asarray(change(array)).astype(array.dtype) if place in places else array
        for place, array in enumerate(inputs)
    ]
    return [changed] if places else []


def with_flags_turned(inputs: Sequence[Array]) -> list[list[Array]]:
    flags = [place for place, each in enumerate(inputs) if each.dtype == bool and each.size == 1]
    return varied(inputs, flags, np.invert)


def enlarged(inputs: Sequence[Array], but: Collection[int]) -> list[list[Array]]:
    floats = [place for place, each in enumerate(inputs) if each.dtype.name in FLOAT_DTYPES]
    return varied(inputs, set(floats) - set(but), lambda array: array * LARGE_SCALE)


def with_a_row_hidden(inputs: Sequence[Array], masks: Collection[int]) -> list[list[Array]]:
    """The first row of each mask is zeros, as for the padding of a batch."""

    def hidden(mask: Array) -> Array:
        rows = mask.reshape(-1, mask.shape[-1]).copy()
        rows[0] = 0
        return rows.reshape(mask.shape)

    return varied(inputs, [at for at in masks if inputs[at].ndim and inputs[at].size], hidden)


def with_small_integers(inputs: Sequence[Array], places: Collection[int]) -> list[list[Array]]:
    """Positive ones, and then ones of both signs."""
    random = np.random.default_rng(2)

    def draw(signed: bool) -> Callable[[Array], Array]:
        def drawn(array: Array) -> Array:
            low = -SMALL_INTEGER if signed and array.dtype.kind == "i" else 2
            return random.integers(low, SMALL_INTEGER, array.shape)

        return drawn

    return [*varied(inputs, places, draw(False)), *varied(inputs, places, draw(True))]


def with_large_integers(inputs: Sequence[Array], places: Collection[int]) -> list[list[Array]]:
    """They are odd, so that a float which rounds one, or a product of them, changes it."""
    random = np.random.default_rng(3)

    def draw(bits: int) -> Callable[[Array], Array]:
        def drawn(array: Array) -> Array:
            width = min(bits, 8 * array.itemsize - 2)
            return random.integers(1 << (width - 1), 1 << width, array.shape) | 1

        return drawn

    return [each for bits in INTEGER_BITS for each in varied(inputs, places, draw(bits))]
