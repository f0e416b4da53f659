"""An ONNX file whose layers have been given lower precisions.

The library must agree with the rewritten graph, and keep a bound on its error against the file.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

from ..precision.rewrite import lowered
from .bound import Bound
from .onnx_source import OnnxSource, digest_of, imported
from .source import Runner, Timed, origin_of, with_origin


class LoweredSource(OnnxSource):
    def __init__(self, original: OnnxSource, precision: Mapping[str, Any]) -> None:
        """`precision` is as in a log's manifest."""
        model, self._original = original._model(), original
        super().__init__(lowered(model, precision["choices"]), original._dims)
        self.bound = Bound(precision["max_error"], precision["calibrated_on"])
        self._identity = [digest_of(model), self.bound]
        self._runners = functools.cache(original.reference)

    def as_relax(self) -> Any:
        origin = origin_of(module := imported(self._held, self._dims))
        return with_origin(
            module, lambda: self, json.dumps([origin and origin.digest, *self._identity])
        )

    def original(self, threads: int) -> Runner:
        return self._runners(threads)

    def timed(self, threads: int) -> Timed:
        run = self.original(threads)
        return self._original.timed(threads) or (lambda inputs: lambda: run(inputs))
