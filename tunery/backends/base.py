"""The interface of a back end, which holds all that is particular to one kind of device.

Every process loads every back end, including those that must not import TVM and those that have
only its runtime. So a back end's class imports TVM inside the methods that need it.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tunery.core.errors import InvalidError, TuneryError
from tunery.core.results import Verdict
from tunery.core.targets import TargetSpec, target_text
from tunery.measure.bench import Device
from tunery.measure.binary import Binary
from tunery.measure.messages import DeviceInfo
from tunery.measure.probes import Probe
from tunery.search.machine import Machine
from tunery.workloads.function import Function

if TYPE_CHECKING:
    from tunery.search.generic import Generic
    from tunery.search.rule import Rule

Config = dict[str, Any]  # TVM's target JSON


@dataclass(frozen=True)
class ResolvedTarget:
    """What a user's target means on this worker."""

    backend: "Backend"
    target: str  # the JSON that kernels are built for
    machine: Machine | None  # None where there are no rules for the kind
    device: DeviceInfo | None = None  # None where no measurer can run its code
    attached: bool = False  # the device is a measurer's that the worker did not start
    emulator_lacks: str | None = None
    description: str = ""  # as a user would type it

    @property
    def kind(self) -> str:
        return self.backend.kind

    @property
    def threads(self) -> int:
        return self.machine.threads if self.machine else 1


@dataclass(frozen=True)
class TaskSpec:
    """A function and a target, as plain data for a child process."""

    function: Function
    target: str
    machine: Machine


class Exported(NamedTuple):
    """A kernel as users download it, with the checks on its arguments compiled in."""

    library: Any
    source_name: str
    source: str
    links_here: bool = True  # otherwise users get an object file


class DoctorCheck(NamedTuple):
    """One line of `tunery doctor`. Either function raises if the machine lacks something."""

    name: str
    find: Callable[[], str | None]  # says what it found
    try_kernel: Callable[[], None] | None = None  # runs in a child process, with TVM


class Backend:
    """By itself it stands for a kind of target that TVM knows and Tunery has no rules for."""

    kind: str  # the name that users and the store know its devices by
    target_kind: str  # the `kind` in TVM's target JSON
    # For a short form such as cuda:sm_90, the option that it sets and the pattern of its values.
    short_form: ClassVar[tuple[str, str] | None] = None
    is_host: ClassVar[bool] = False  # the worker's own processor is a device of this kind
    has_native_math: ClassVar[bool] = False  # it has fast instructions for exp and the like
    # The compiler's first guess is near a tuned kernel's speed, so a function needs no record.
    guesses_well: ClassVar[bool] = False
    takes_int4: ClassVar[bool] = False
    # Where no device is attached, `local_device` gives an emulated one that can be tuned on.
    tunes_on_emulator: ClassVar[bool] = False
    tvm_device: ClassVar[str] = "cpu"
    torch_device: ClassVar[str] = "cpu"
    # What a model's passes are told of the target, before the real one is known.
    model_target: ClassVar[Config] = {"kind": "llvm"}
    why_no_ranges: ClassVar[str | None] = "its kernels need extents that are fixed"

    # What a build from its logs needs.
    pass_config: ClassVar[Mapping[str, bool]] = {}
    environment: ClassVar[Mapping[str, str]] = {}
    build_script: ClassVar[Path | None] = None  # its `build` takes the place of `tvm.compile`
    runs_models: ClassVar[bool] = True  # in stock TVM's own runtime
    snippet_ending: ClassVar[str] = ""  # Python to show after `kernel` has been built

    def preload(self) -> None:
        """Import what child processes will need, so that the fork server does it only once."""
        self.rules()

    # Targets

    def parse_name(self, name: str) -> Config | None:
        """The target that a name such as `cuda` or `cuda:sm_90` stands for, if it is its own."""
        kind, colon, value = name.partition(":")
        if kind != self.target_kind:
            return None
        if not colon:
            return {"kind": kind}
        if self.short_form and re.fullmatch(self.short_form[1], value):
            return {"kind": kind, self.short_form[0]: value}
        return None

    def name_of(self, config: Config) -> str:
        """Its kind, with the architecture if the target has one, as in `cuda:sm_90`."""
        architecture = config.get(self.short_form[0] if self.short_form else "mcpu")
        return f"{self.kind}:{architecture}" if architecture else self.kind

    def owns(self, config: Config) -> bool:
        return bool(config["kind"] == self.target_kind)

    def resolve(
        self,
        requested: TargetSpec,
        config: Config,
        host: DeviceInfo,
        attached: Sequence[DeviceInfo],
    ) -> ResolvedTarget:
        """Complete a target, and find a device for it. `config` is `requested` as TVM reads it.

        `host` is the worker's own CPU, and `attached` has the other devices of this kind.
        """
        return ResolvedTarget(self, target_text(config), None)

    def device_detail(self, config: Config, threads: int) -> str:
        """What a report says of a device, beside its model."""
        return f"threads: {threads}"

    # Schedules and builds

    def rules(self) -> Sequence[type["Rule[Any]"]]:
        """Its rules, in the order in which their guesses are tried."""
        return ()

    def check_tools(self, config: Config) -> None:
        """Raise TuneryError if this machine lacks a program that builds for the target need."""

    def build(self, module: Any, target: Any, machine: Any, link: bool) -> Binary:
        """Compile a scheduled function for a measurer. Without `link`, it need not be runnable."""
        raise NotImplementedError

    def export(self, module: Any, target: Any, machine: Any) -> Exported:
        raise NotImplementedError

    # Running kernels

    def local_device(self, threads: int) -> Device:
        """The device of the measurer that a worker starts for itself."""
        raise NotImplementedError

    def emulator_lacks(self) -> str | None:
        """What this machine lacks for an emulated `local_device`, if anything."""
        return None

    def why_not_emulated(self, function: Function) -> str | None:
        """With no measurer, why `emulate` cannot check a function's kernels. None if it can."""
        return self.emulator_lacks() or "no attached measurer can run it"

    def emulate(
        self, module: Any, target: Any, machine: Any, cases: Path, tolerance: float
    ) -> Verdict | str:
        """Check a scheduled function on this CPU. Returns a verdict, or why there is none."""
        raise NotImplementedError

    def device_in_process(self, config: Config, host: DeviceInfo) -> str | None:
        """The model of the device on which this very process could run the target's code."""
        return host.model if self.resolve(config, config, host, []).device else None

    def doctor_checks(self) -> list[DoctorCheck]:
        return []

    # The roofline

    def probes(self, target: Any, machine: Any) -> Iterable[tuple[Probe, Any]]:
        """The kernels that measure a device's roof, each with its module."""
        raise TuneryError(f"Tunery has no probes to measure the roof of a {self.kind} device")

    def share_of_operations(self, rule: str, knobs: Mapping[str, Any]) -> float:
        """The part of its function's operations that a rule's kernel really does."""
        return 1.0

    # Packs

    def check_packable(self, requested: TargetSpec) -> None:
        """Raise InvalidError if no pack can be made for the target."""
        raise InvalidError(f"a pack cannot run on {self.kind}", "target")

    def stock_space(self) -> type["Generic[Any]"]:
        """MetaSchedule's space, whose samples a pack times beside Tunery's kernels."""
        raise NotImplementedError

    def pack_libraries(self) -> list[tuple[Path, PurePath]]:
        """Libraries that a pack should carry, each with its place among the pack's packages."""
        return []

    def pack_device(self, config: Config, threads: int) -> Device:
        """The device on which a pack runs. Raises TuneryError if this machine has none."""
        raise TuneryError(f"a pack cannot run on {self.kind}")

    def with_threads(self, machine: Any, threads: int) -> Any:
        """The machine as it was where a pack ran with so many threads."""
        return machine
