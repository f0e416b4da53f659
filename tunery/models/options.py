"""How a model is to be read, as users give it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunery.compiler.dimensions import Dims, tunable
from tunery.core.errors import InvalidError, brief

FEWEST_EXAMPLES = 4  # for a search over precision


@dataclass(frozen=True)
class ModelOptions:
    dims: Dims = field(default_factory=dict)
    prepack: bool = True
    retune: bool = False
    inputs: Sequence[Path] = ()  # .npz files, on which the built model is compared with its source
    without: tuple[str, ...] = ()  # the optional passes to leave out
    max_error: float | None = None  # allows lower precision

    def check_max_error(self, field: str, is_onnx: bool) -> None:
        """Refuse a bound that cannot be searched under. `field` is its name where it was given."""
        if (bound := self.max_error) is None:
            return
        if isinstance(bound, bool) or not isinstance(bound, int | float) or not 0 < bound < 1:
            cause = f"should be above 0 and below 1, such as 0.05 for 5% (got {brief(bound)})"
        elif not is_onnx:
            cause = "precision is searched only for an ONNX file"
        elif not self.prepack:
            cause = "a log for compile_relax cannot hold lower precisions"
        elif len(self.inputs) < FEWEST_EXAMPLES:
            cause = (
                f"it needs at least {FEWEST_EXAMPLES} files of real inputs, since half of them "
                f"calibrate and the others judge the error (got {len(self.inputs)})"
            )
        else:
            return
        raise InvalidError(cause, field)


def parse_dims(words: Iterable[str], where: str) -> dict[str, int | str]:
    """Each word is `name=value`, or several of those with commas between."""
    dims: dict[str, int | str] = {}
    # A comma that a number follows is among a range's typical sizes.
    parts = (part for word in words for part in re.split(r",(?! *\d+ *(?:,|$))", word))
    for word in filter(str.strip, parts):
        name, _, text = (part.strip() for part in word.rpartition("="))
        if not name:
            raise InvalidError(f"{brief(word)} is not a name and a size, as in batch=1", where)
        value = checked_dims({name: text}, where)[name]
        if dims.setdefault(name, value) != value:
            raise InvalidError(f"{brief(name)} is given two sizes", where)
    return dims


def checked_dims(dims: Dims, where: str) -> dict[str, int | str]:
    result = {}
    for name, value in dims.items():
        try:
            result[name] = tunable(value)
        except ValueError as error:
            raise InvalidError(f"{brief(f'{name}={value}')} {error}", where) from None
    return result
