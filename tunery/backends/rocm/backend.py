import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunery.backends.base import Config
from tunery.backends.gpu.backend import GpuBackend
from tunery.backends.gpu.machine import Gpu
from tunery.backends.rocm import toolkit
from tunery.core.errors import InvalidError, brief
from tunery.measure.bench import Device
from tunery.measure.binary import Binary
from tunery.measure.probes import Probe

if TYPE_CHECKING:
    from tunery.search.rule import Rule

ASSUMED_GFX = "gfx90a"


class RocmBackend(GpuBackend):
    kind = target_kind = "rocm"
    tvm_device = "rocm"
    short_form = "mcpu", r"gfx[0-9a-f]{3,4}"
    source_name = "kernel.ll"
    model_target: ClassVar[Config] = {"kind": "rocm", "mcpu": ASSUMED_GFX}
    pass_config = toolkit.PASS_CONFIG
    runs_models = False
    build_script = Path(__file__).with_name("build_rocm.py")

    def complete_target(self, given: Config, device: Gpu | None) -> tuple[Config, Gpu]:
        gfx = given.get("mcpu", device.gfx if device else ASSUMED_GFX)
        if gfx not in toolkit.PROCESSORS:
            known = ", ".join(toolkit.PROCESSORS)
            cause = f"{brief(gfx)} is not one with 64-wide wavefronts, which TVM assumes: {known}"
            raise InvalidError(cause, "target")
        limits = toolkit.PROCESSORS[gfx], toolkit.WAVEFRONT, toolkit.MAX_THREADS, 8 << 20
        return self.limited(gfx, given, device or Gpu(toolkit.SHARED_BYTES, *limits, gfx=gfx))

    def runs_on(self, given: Config, device: Gpu) -> bool:
        return bool(given.get("mcpu", device.gfx) == device.gfx)

    def rules(self) -> Sequence[type["Rule[Any]"]]:
        from tunery.backends.rocm.mfma import Mfma
        from tunery.backends.rocm.written import MfmaAttention, MfmaProduct

        return MfmaProduct, MfmaAttention, Mfma, *super().rules()

    def check_tools(self, config: Config) -> None:
        toolkit.check_compiler()

    def find_compiler(self) -> None:
        toolkit.check_compiler()

    def find_emulator_tools(self) -> str:
        toolkit.check_compiler()  # the emulator runs the IR that this compiler has optimised
        return super().find_emulator_tools()

    def compile(self, module: Any, target: Any) -> Any:
        from tunery.backends.rocm.build_rocm import build_as_given
        from tunery.tvm_compat.compiler import exported

        return build_as_given(exported(module), target).mod

    def build(self, module: Any, target: Any, machine: Gpu, link: bool) -> Binary:
        """TVM's wheel has no runtime for ROCm, so the measurer makes the launches from a plan."""
        from tunery.backends.rocm.hsaco import hsaco_of

        library, program = self.lower(module, target, machine)
        if program.launches is None:
            raise ValueError("it runs loops or branches on the host, which the measurer cannot")
        plan = dataclasses.asdict(dataclasses.replace(program, source=""))
        return Binary(json.dumps(plan).encode(), device_code=hsaco_of(library))

    def build_for_emulator(self, source: str, library: Path) -> None:
        from tunery.backends.rocm import emulator

        emulator.build(source, library)

    def probes(self, target: Any, machine: Gpu) -> Iterable[tuple[Probe, Any]]:
        from tunery.backends.rocm.probes import matrix_core_probes

        return *super().probes(target, machine), *matrix_core_probes(machine)

    def open_device(self, flush_l2: bool) -> Device:
        from tunery.backends.rocm.device import RocmDevice

        return RocmDevice(flush_l2)
