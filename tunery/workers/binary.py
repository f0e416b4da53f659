"""A built candidate, as the bytes that go to a measurer. Needs no TVM."""

import json
from dataclasses import dataclass, field
from typing import Self

from tunery.workloads.tensors import TensorSpec


@dataclass(frozen=True)
class Binary:
    """`code` exports `main`, and with `packed` also `pack`: see `prepack.Split`."""

    code: bytes
    packed: dict[int, TensorSpec] = field(default_factory=dict)  # by argument position

    def encode(self) -> bytes:
        header = [[position, vars(spec)] for position, spec in self.packed.items()]
        return json.dumps(header).encode() + b"\n" + self.code

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        header, _, code = bytes(encoded).partition(b"\n")
        packed = {position: TensorSpec.from_json(spec) for position, spec in json.loads(header)}
        return cls(code, packed)
