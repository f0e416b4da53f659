import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunery.backends.base import Backend, Config, DoctorCheck, Exported, ResolvedTarget
from tunery.backends.cpu.backend import export_with_llvm
from tunery.backends.hexagon import toolkit
from tunery.backends.hexagon.machine import Hexagon
from tunery.backends.linking import object_code
from tunery.core.errors import InvalidError, TuneryError, brief
from tunery.core.targets import TargetSpec, target_text
from tunery.measure.bench import Device
from tunery.measure.binary import Binary
from tunery.measure.messages import DeviceInfo
from tunery.workloads.tensors import TensorSpec

if TYPE_CHECKING:
    from tunery.search.rule import Rule


class HexagonBackend(Backend):
    kind = target_kind = "hexagon"
    model_target: ClassVar[Config] = {"kind": "llvm", "mtriple": "hexagon"}
    tunes_on_emulator = True
    runs_models = False
    snippet_ending = 'kernel.mod.write_to_file("kernel.o")'

    def owns(self, config: Config) -> bool:
        return super().owns(config) or str(config.get("mtriple", "")).startswith("hexagon")

    def resolve(
        self,
        requested: TargetSpec,
        config: Config,
        host: DeviceInfo,
        attached: Sequence[DeviceInfo],
    ) -> ResolvedTarget:
        """With no `mcpu`, the processor is that of an attached board."""
        boards = {json.loads(board.target)["mcpu"]: board for board in reversed(attached)}
        processor = config.get("mcpu") or next(iter(boards), f"hexagon{toolkit.ASSUMED_VERSION}")
        if (version := processor.removeprefix("hexagon")) not in toolkit.VERSIONS:
            known = ", ".join(f"hexagon{each}" for each in toolkit.VERSIONS)
            raise InvalidError(f"unknown mcpu {brief(processor)}; choose from {known}", "target")
        target, board = target_text(toolkit.target_for(version)), boards.get(processor)
        return ResolvedTarget(self, target, Hexagon(), board, attached=board is not None)

    def device_detail(self, config: Config, threads: int) -> str:
        return str(config["mcpu"])

    def rules(self) -> Sequence[type["Rule[Any]"]]:
        from tunery.backends.cpu.rules.vector_loops import VectorLoops
        from tunery.backends.hexagon.rules.sliced_pool import SlicedPool
        from tunery.backends.hexagon.rules.vrmpy import Vrmpy
        from tunery.search.plain import Plain

        return SlicedPool, Vrmpy, VectorLoops, Plain

    def build(self, module: Any, target: Any, machine: Hexagon, link: bool) -> Binary:
        from tunery.compiler.build.adaptations import adapted
        from tunery.tvm_compat.compiler import build_library

        code = object_code(build_library(adapted(module, target), target))
        return Binary(toolkit.shared_library(code) if link else b"", device_code=code)

    def export(self, module: Any, target: Any, machine: Hexagon) -> Exported:
        return export_with_llvm(module, target)

    def local_device(self, threads: int) -> Device:
        from tunery.backends.hexagon.qemu_device import QemuDevice

        return QemuDevice(Path(tempfile.mkdtemp()))

    def emulator_lacks(self) -> str | None:
        return toolkit.emulator_lacks()

    def doctor_checks(self) -> list[DoctorCheck]:
        return [
            DoctorCheck("build", lambda: toolkit.find(toolkit.LINKER), self._link_sample),
            DoctorCheck("emulate", _find_qemu, self._emulate_sample),
        ]

    def check_packable(self, requested: TargetSpec) -> None:
        raise InvalidError("a pack cannot run on Hexagon; attach the board instead", "target")

    def _build_sample(self, link: bool) -> Binary:
        import tvm

        from tunery.backends import sample_kernel

        target = tvm.target.Target(toolkit.target_for(toolkit.ASSUMED_VERSION))
        return self.build(sample_kernel.function(), target, Hexagon(), link)

    def _link_sample(self) -> None:
        self._build_sample(link=True)

    def _emulate_sample(self) -> None:
        from tunery.backends import sample_kernel
        from tunery.backends.hexagon.emulator import Executable, compile_harness

        x, out = sample_kernel.arguments()
        specs = [TensorSpec(name, x.shape, "float32") for name in ("x", "out")]
        executable = Executable(compile_harness(), self._build_sample(link=False).device_code)
        executable.run(specs, [x.view("uint8"), out.view("uint8")])
        sample_kernel.check(x, out)


def _find_qemu() -> str:
    if lacks := toolkit.emulator_lacks():
        raise TuneryError(lacks)
    return toolkit.find(toolkit.QEMU)
