"""Runs a node test through `tunery compile`, with no race or check to drop a part."""

import tempfile
from pathlib import Path
from typing import Any

import onnx

from tunery.compiler.dimensions import Dims
from tunery.core.compiled import KERNELS_FILE, MODEL_FILE
from tunery.custom_ops.sessions import session_of
from tunery.models.source_files import SourceFile
from tunery.workers.calls import custom_ops


def run_compiled(
    model: Any, inputs: dict[str, Any], dims: Dims, log: Path
) -> tuple[list[Any], bool]:
    """The outputs, and whether a custom operator had a part in them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "source.onnx")
        file, out = SourceFile(folder / "source.onnx", "onnx", dims), folder / "out"
        parts = custom_ops.cut(file, "test", [], folder, 1).parts
        built = [(part, custom_ops.compile_part(part, log)) for part in parts]
        kept = [(part, each) for part, each in built if not isinstance(each, str)]
        out.mkdir()
        custom_ops.write(file, kept, {}, out)
        return session_of(out / MODEL_FILE, out / KERNELS_FILE, 1).run(None, inputs), bool(kept)
