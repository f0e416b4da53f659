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
    device_code: bytes = b""  # a GPU's kernels, which `code` launches

    def encode(self) -> bytes:
        packed = [[position, vars(spec)] for position, spec in self.packed.items()]
        return json.dumps([len(self.code), packed]).encode() + b"\n" + self.code + self.device_code

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        header, _, code = bytes(encoded).partition(b"\n")
        length, specs = json.loads(header)
        packed = {position: TensorSpec.from_json(spec) for position, spec in specs}
        return cls(code[:length], packed, code[length:])
