"""What the steps of a compilation tell each other about the parts of a model."""

from pathlib import Path
from typing import Any, NamedTuple


class Part(NamedTuple):
    """Nodes that could become one custom operator. `file` has them as a model of their own."""

    number: int
    nodes: list[int]  # their places, with those that only compute sizes and constants for them
    inputs: list[str]
    outputs: list[Any]  # ONNX's value infos
    dims: dict[str, int | str]
    file: Path
    examples: list[Path]  # .npz files of its inputs, as they are when the model runs
    share: float  # of the source's time
    is_fixed: bool  # the model allows its inputs no other shapes

    @property
    def name(self) -> str:
        return f"Part{self.number + 1}"


class Partition(NamedTuple):
    parts: list[Part]
    staying: dict[int, str]  # why, for each node that is in no part and computes from the data
    operators: dict[int, str]  # for each node that computes from the data
    examples: list[Path]  # inputs of the whole model, at the sizes where it is timed
    inputs: dict[str, Any]  # the dtype and the shape of each, in the first of those
