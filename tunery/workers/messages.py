"""Plain data that passes between the worker and its children."""

from dataclasses import dataclass
from typing import NamedTuple

from tunery.jobs import TrialStatus
from tunery.search.hardware import Cpu
from tunery.workloads.function import Function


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
    l1_bytes: int
    l2_bytes: int


@dataclass(frozen=True)
class ResolvedTarget:
    description: str
    target: str
    kind: str
    cpu: Cpu | None  # None where there are no rules for the kind
    device: DeviceInfo | None  # None where no attached measurer can run its code


@dataclass(frozen=True)
class TaskSpec:
    function: Function
    target: str
    cpu: Cpu


@dataclass(frozen=True)
class Verdict:
    status: TrialStatus
    cause: str | None = None
    latency_s: float | None = None
    pacer_s: float | None = None  # the pacer's time, taken in turns with the kernel's

    @property
    def ok(self) -> bool:
        return self.status == TrialStatus.OK
