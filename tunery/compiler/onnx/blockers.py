"""Collects all that keeps a model from being imported, so that one error can list it.

The import goes on past a node that is refused, with stand-ins of the types that onnx infers for
its results. A node that needs a result of unknown type is skipped.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper
from tvm import relax, tirx

from . import tensors
from .extents import with_any_size
from .formulas import as_tensor
from .node import Value, dtype_named, schema_of, type_of
from .tensors import UnsupportedError, is_known

MOST_LISTED = 50
# The name of a stand-in's extent that onnx cannot infer. An error about one proves nothing.
_GUESS = "extent_of_a_refused_result"


class BlockedError(Exception):
    """A value is missing, for a cause that is listed already."""


class Blockers:
    def __init__(self) -> None:
        self._errors: dict[str, Exception] = {}
        self._titles: list[str] = []
        self._causes: dict[str, str] = {}  # by the titles of the model's own nodes

    @property
    def is_outermost(self) -> bool:
        return len(self._titles) == 1

    @contextlib.contextmanager
    def inside(self, title: str, inputs: Sequence[Value]) -> Iterator[None]:
        """Note an error of this node, and go on after it."""
        self._titles.append(title)
        try:
            yield
        except BlockedError:
            pass
        except Exception as error:
            extents = str([x.ty for x in inputs if isinstance(x, relax.Var)])
            if _GUESS not in (str(error) if isinstance(error, UnsupportedError) else extents):
                self.add(error)
        finally:
            self._titles.pop()

    def add(self, error: Exception, titled: bool = True) -> None:
        [cause, *_] = str(error).strip().splitlines() or [type(error).__name__]
        # Formulas as a user would write them, and not as TVM prints them.
        cause = re.sub(r"\bT\.(?=\w+\()", "", re.sub(r"T\.int64\((-?\d+)\)", r"\1", cause))
        self._errors.setdefault(": ".join([*self._titles * titled, cause]), error)
        self._causes |= dict.fromkeys(self._titles[:1] * titled, cause)

    def raise_any(self) -> None:
        if not self._errors:
            return
        lines, errors = list(self._errors), list(self._errors.values())
        if lines[MOST_LISTED:]:
            lines[MOST_LISTED:] = [f"and {len(lines) - MOST_LISTED} more"]
        kind = UnsupportedError if isinstance(errors[0], UnsupportedError) else ValueError
        (error := kind("\n".join(lines))).causes = self._causes  # type: ignore[attr-defined]
        raise error from errors[0]


def stand_ins(proto: Any, opset: int, inputs: Sequence[Value]) -> list[Value]:
    """For each result of a refused node, a tensor of its type or else a `BlockedError`."""
    try:
        given = {name: as_tensor(x) for name, x in zip(proto.input, inputs, strict=True) if name}
        types = {name: type_of(x) for name, x in given.items()}
        small = {
            n: numpy_helper.from_array(x) for n, x in given.items() if is_known(x) and x.size < 64
        }
        schema, opsets = schema_of(proto, opset), [helper.make_opsetid(proto.domain, opset)]
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, small, None, opsets
        )
        sizes = {str(n): n for x in given.values() for n in tensors.shape(x)}
        return [
            _stand_in(inferred[name].tensor_type, sizes) if name else None for name in proto.output
        ]
    except Exception:  # onnx fails with errors of many types
        return [BlockedError()] * len(proto.output)


def _stand_in(kind: Any, sizes: Mapping[str, Any]) -> Value:
    def extent(axis: Any) -> Any:
        if axis.HasField("dim_value") or axis.dim_param in sizes:
            return sizes.get(axis.dim_param, axis.dim_value)
        return with_any_size(tirx.Var(_GUESS, "int64"))

    if not kind.HasField("shape"):
        return BlockedError()
    extents = list(map(extent, kind.shape.dim))
    return relax.Var("stand_in", relax.TensorType(extents, dtype_named(kind.elem_type)))
