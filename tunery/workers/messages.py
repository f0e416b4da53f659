"""Plain data that passes between the worker and its children."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from tunery.search.hardware import Cpu, Gpu, Machine
from tunery.workloads.function import Function


class TrialStatus(StrEnum):
    OK = "ok"
    BUILD_FAILED = "build_failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    WRONG = "wrong"


class Address(NamedTuple):
    host: str
    port: int
    key: str


@dataclass(frozen=True)
class DeviceInfo:
    """What a measurer says of its device."""

    kind: str
    model: str
    threads: int
    target: str  # JSON, as are all targets here
    l1_bytes: int = Cpu.l1_bytes
    l2_bytes: int = Cpu.l2_bytes
    gpu: Gpu | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return replace(cls(**data), gpu=Gpu(**data["gpu"]) if data["gpu"] else None)


@dataclass(frozen=True)
class ResolvedTarget:
    description: str
    target: str
    kind: str
    machine: Machine | None  # None where there are no rules for the kind
    device: DeviceInfo | None  # None where no attached measurer can run its code

    @property
    def threads(self) -> int:
        """One thread of the host launches a GPU's kernels."""
        return self.machine.threads if isinstance(self.machine, Cpu) else 1


@dataclass(frozen=True)
class TaskSpec:
    function: Function
    target: str
    machine: Machine


@dataclass(frozen=True)
class Verdict:
    status: TrialStatus
    cause: str | None = None
    latency_s: float | None = None
    pacer_s: float | None = None  # the pacer's time, taken in turns with the kernel's

    @property
    def ok(self) -> bool:
        return self.status == TrialStatus.OK
