"""Reading an ONNX file, with errors that name the cause. TVM may crash here on one from outside."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from tunery.compiler.check.lowered_source import LoweredSource
from tunery.compiler.check.onnx_source import OnnxSource, imported
from tunery.compiler.dimensions import Dims
from tunery.compiler.onnx.files import external_tensors, read_model
from tunery.compiler.onnx.loading import DimensionError
from tunery.core.errors import InvalidError, brief, summary_of
from tunery.models.source_files import SourceFile


def read_onnx(path: Path, name: str, is_local: bool) -> onnx.ModelProto:
    """Only a user's own file may name other files to read."""
    try:
        model = (
            read_model(path) if is_local else onnx.load(path, "protobuf", load_external_data=False)
        )
    except DecodeError:
        raise InvalidError("is not an ONNX model, or is cut short", name) from None
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InvalidError(f"cannot be read: {summary_of(error)}", name) from None
    if not model.graph.output:
        raise InvalidError("is not an ONNX model: it has no graph with an output", name)
    if tensor := next(external_tensors(model), None):
        raise InvalidError(
            f"tensor {brief(tensor.name)} is in another file, which is not read here; save "
            "the model as one file, or use tunery tune --server, which extracts on your side",
            name,
        )
    return model


def onnx_source(file: SourceFile) -> OnnxSource:
    model = read_onnx(file.path, file.path.name, file.is_local)
    source = OnnxSource(model, file.dims, file.path.absolute() if file.is_local else None)
    try:
        return LoweredSource(source, file.precision) if file.precision else source
    except ValueError as error:
        raise InvalidError(str(error), "model") from None


def as_relax(path: Path, name: str, dims: Dims, is_local: bool = True) -> Any:
    """The file as a module, which remembers its source."""
    model = read_onnx(path, name, is_local)
    with naming_the_cause(name, is_local):
        return imported(model, dict(dims), path.absolute() if is_local else None)


@contextlib.contextmanager
def naming_the_cause(name: str, is_local: bool) -> Iterator[None]:
    try:
        yield
    except InvalidError:
        raise
    except DimensionError as error:
        if is_local:
            raise InvalidError(str(error), name) from None
        example = ",".join(f"{dimension}=1" for dimension in error.unbound)
        raise InvalidError(error.cause + (example and f", as in {example}"), "dim") from None
    except Exception as error:
        # The importer gives a line to each node that it refuses.
        lines = "\n".join(map(summary_of, str(error).splitlines()))
        raise InvalidError(lines if hasattr(error, "causes") else summary_of(error), name) from None
