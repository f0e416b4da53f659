"""What the rules need to know of a machine."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass(frozen=True)
class Cpu:
    threads: int
    vector_bytes: int
    vector_registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    kind: ClassVar[str] = "cpu"

    def lanes(self, dtype: str) -> int:
        return max(1, self.vector_bytes // np.dtype(dtype).itemsize)


@dataclass(frozen=True)
class Hexagon(Cpu):
    """One hardware thread, with HVX for integers."""

    threads: int = 1
    vector_bytes: int = 128
    vector_registers: int = 32

    kind: ClassVar[str] = "hexagon"

    def lanes(self, dtype: str) -> int:
        is_integer = np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize <= 4
        return super().lanes(dtype) if is_integer else 1


@dataclass(frozen=True)
class Gpu:
    shared_bytes: int  # the most that one block can ask for
    processors: int = 108
    warp_size: int = 32
    max_threads: int = 1024
    l2_bytes: int = 40 << 20
    capability: int = 0  # NVIDIA's compute capability times ten; 0 for other makers
    gfx: str = ""  # AMD's name for its architecture

    # The widest load or store that one thread makes.
    VECTOR_BYTES: ClassVar[int] = 16

    def lanes(self, dtype: str) -> int:
        return self.VECTOR_BYTES // np.dtype(dtype).itemsize

    @property
    def kind(self) -> str:
        return "rocm" if self.gfx else "cuda"

    @property
    def tile_scope(self) -> str:
        """Only a dynamic array can take all of NVIDIA's. For AMD, TVM has no barrier on one."""
        return "shared" if self.gfx else "shared.dyn"

    @property
    def static_shared_bytes(self) -> int:
        return min(self.shared_bytes, 48 << 10) if self.capability else self.shared_bytes

    @property
    def copies_in_background(self) -> bool:
        """From global to shared memory, with no register on the way."""
        return self.capability >= 80


Machine = Cpu | Gpu


def vector_unit(architecture: str, features: frozenset[str]) -> tuple[int, int]:
    """The width in bytes and the number of vector registers, from LLVM's feature names."""
    if "avx512f" in features:
        return 64, 32
    if "avx" in features:
        return 32, 16
    return 16, 32 if architecture in ("aarch64", "arm64") else 16
