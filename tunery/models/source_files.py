"""Where a user's model is, in a form that a child process can read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunery.compiler.dimensions import Dims
from tunery.workloads.model import Model


@dataclass(frozen=True)
class SourceFile:
    path: Path
    # "onnx", "script", "program" from torch.export.save, or from tvm.ir.save_json either "json"
    # for a Relax module or "function" for a TIR function whose sizes vary
    format: str
    dims: Dims = field(default_factory=dict)
    place: int = 0  # among the Relax modules of a script
    is_local: bool = True  # only then may it name other files to read
    precision: Mapping[str, Any] | None = None  # a `Precision`'s fields, which rewrite an ONNX file


def varying_source(model: Model, folder: Path) -> SourceFile:
    """The function that a model of one call was made from, saved in `folder`."""
    (path := folder / "function.json").write_text(model.varying_function or "", "utf-8")
    return SourceFile(path, "function", model.dims)
