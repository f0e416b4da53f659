"""A device's roof: the most arithmetic and memory traffic that probes have reached on it."""

from collections.abc import Collection
from typing import Self, TypeVar

from pydantic import BaseModel

# The `op` of a job that measures a roof. Only the dashboard submits one.
ROOF = "roof"
# The name of the peak for float32 operands that tensor cores may round.
TF32 = "tf32"

Key = TypeVar("Key")


class Place(BaseModel):
    """Where a kernel stands on a roofline. The last three are None until there is a roof."""

    intensity: float  # the operations that it really does, for each byte that it touches
    gflops: float  # of those operations
    peak: str | None = None  # the dtype whose peak bounds it
    bandwidth: float | None = None  # the one that bounds data of its size
    share: float | None = None  # its speed over the most that the roof allows it


class Roof(BaseModel):
    peaks: dict[str, float] = {}  # billions of operations a second, by the operands' dtype
    bandwidths: dict[int, float] = {}  # GB/s, by the bytes of data that the probe went over

    def raised_by(self, other: Self) -> "Roof":
        """The higher of each figure, since other work on a machine can only lower one."""
        bandwidths = sorted(_higher(self.bandwidths, other.bandwidths).items())
        return Roof(peaks=_higher(self.peaks, other.peaks), bandwidths=dict(bandwidths))

    def place_of(
        self,
        operations: float,
        nbytes: float,
        dtypes: Collection[str],
        seconds: float,
        cold: int = 0,
    ) -> Place:
        """`cold` is how many bytes are read between one call and the next, if that is more."""
        place = Place(intensity=operations / nbytes, gflops=operations / seconds / 1e9)
        if self.peaks:
            place.peak = self._fastest_of(dtypes)
            place.bandwidth = self._bandwidth_for(max(nbytes, cold))
            least_ns = max(operations / self.peaks[place.peak], nbytes / place.bandwidth)
            place.share = least_ns / 1e9 / seconds
        return place

    def _fastest_of(self, dtypes: Collection[str]) -> str:
        """The dtype whose peak bounds a function on these. One with no peak counts as float32."""
        names = {*dtypes, *("int8" for each in dtypes if each in ("uint8", "int4"))}
        return max(self.peaks.keys() & names or {"float32"}, key=lambda d: (self.peaks[d], d))

    def _bandwidth_for(self, nbytes: float) -> float:
        """The best of the probes that are larger than this, and of the next smaller one.

        Kernels are timed with warm caches, so a part of their data may lie in the faster cache.
        """
        start = max((size for size in self.bandwidths if size <= nbytes), default=0)
        return max(rate for size, rate in self.bandwidths.items() if size >= start)


def gflops_of(operations: float, seconds: float | None) -> float | None:
    """None for a function that only moves data, and for one that was not timed."""
    return operations / seconds / 1e9 if operations and seconds else None


def _higher(known: dict[Key, float], new: dict[Key, float]) -> dict[Key, float]:
    return known | {key: max(rate, known.get(key, 0)) for key, rate in new.items()}
