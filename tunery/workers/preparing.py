"""Working out what a target means here. Runs in a child process."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm.target import Target, codegen

from tunery.errors import InvalidError, brief, summary_of
from tunery.hexagon import toolkit as hexagon
from tunery.search.hardware import Cpu, Hexagon, vector_unit
from tunery.targets import HOST_CPU, TargetSpec, target_name, target_text
from tunery.workers.gpu_targets import resolve_cuda, resolve_rocm, runs_on
from tunery.workers.messages import DeviceInfo, ResolvedTarget

# LLVM lists these among a CPU's features, but they are hints and need no instruction.
_TUNING_HINTS = ("fast-", "slow-", "prefer-", "false-deps", "idiv", "tuning-", "no-", "use-")
_TUNING_NAMES = ("fusion", "vzeroupper", "allow-light", "sbb-dep", "faster-", "branch-hint")

# Options that do more than describe a machine: they reach LLVM's command line, or change results.
_REFUSED_OPTIONS = ("cl-opt", "llvm-options", "libs", "fast-math")


def resolve_target(
    requested: TargetSpec, device: DeviceInfo, attached: Sequence[DeviceInfo]
) -> ResolvedTarget:
    """`device` is this machine's CPU. An attached CPU that can run the target goes before it."""
    architecture = _architecture(Target(json.loads(device.target)))
    for cpu in (each for each in attached if each.kind == "cpu"):
        # Kernels are linked here, so only a CPU of this architecture can load them.
        can_load = _architecture(Target(json.loads(cpu.target))) == architecture
        if can_load and (resolved := _resolve(requested, cpu, [])).device:
            return replace(resolved, attached=True)
    resolved = _resolve(requested, device, [each for each in attached if each.kind != "cpu"])
    return replace(resolved, attached=resolved.kind != "cpu" and resolved.device is not None)


def _resolve(
    requested: TargetSpec, device: DeviceInfo, attached: Sequence[DeviceInfo]
) -> ResolvedTarget:
    target = _parse(json.loads(device.target) if requested == HOST_CPU else requested)
    config = json.loads(str(target))
    description = target_name(requested)
    if target.kind.name in ("cuda", "rocm"):
        return _resolve_gpu(requested, config, attached)
    if target.kind.name == "hexagon" or config.get("mtriple", "").startswith("hexagon"):
        return _resolve_hexagon(description, config, attached)
    if target.kind.name != "llvm":
        return ResolvedTarget(description, target_text(config), target.kind.name, None, None)

    host = Target(json.loads(device.target))
    architecture = _architecture(target)
    features = _features(target)
    runs_here = architecture == _architecture(host) and features <= _features(host)
    unit = vector_unit(architecture, features)
    if runs_here:
        cpu = Cpu(device.threads, *unit, device.l1_bytes, device.l2_bytes)
    else:
        cpu = Cpu(max(1, config.get("num-cores", device.threads)), *unit)
    config["num-cores"] = cpu.threads
    return ResolvedTarget(
        description, target_text(config), "cpu", cpu, device if runs_here else None
    )


def _resolve_gpu(
    requested: TargetSpec, config: dict[str, Any], attached: Sequence[DeviceInfo]
) -> ResolvedTarget:
    """TVM fills in an arch and limits of its own, so only what the user wrote counts."""
    if isinstance(requested, dict) and "tag" not in requested:
        given = {option: config[option] for option in requested if option in config}
    else:
        given = {
            option: config[option]
            for option in ("kind", "arch", "mcpu", "host")
            if option in config
        }
    if "host" in given:
        _parse(given["host"])
    device = next((device for device in attached if runs_on(given, device)), None)
    resolve = resolve_cuda if given["kind"] == "cuda" else resolve_rocm
    resolved, gpu = resolve(given, device.gpu if device else None)
    return ResolvedTarget(target_name(requested), target_text(resolved), gpu.kind, gpu, device)


def _resolve_hexagon(
    description: str, config: dict[str, Any], attached: Sequence[DeviceInfo]
) -> ResolvedTarget:
    """With no `mcpu`, it is that of an attached board."""
    boards = {json.loads(d.target)["mcpu"]: d for d in reversed(attached) if d.kind == "hexagon"}
    processor = config.get("mcpu") or next(iter(boards), f"hexagon{hexagon.ASSUMED_VERSION}")
    if processor.removeprefix("hexagon") not in hexagon.VERSIONS:
        known = ", ".join(f"hexagon{version}" for version in hexagon.VERSIONS)
        raise InvalidError(f"unknown mcpu {brief(processor)}; choose from {known}", "target")
    target = target_text(hexagon.target_for(processor.removeprefix("hexagon")))
    return ResolvedTarget(description, target, "hexagon", Hexagon(), boards.get(processor))


def _parse(config: TargetSpec) -> Any:
    try:
        target = Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(config, str):
            raise InvalidError(
                f"unknown target: TVM has no tag {brief(config)}", "target"
            ) from None
        raise InvalidError(f"TVM refuses the target: {summary_of(error)}", "target") from None
    if target.kind.name == "llvm":
        for option in config if isinstance(config, dict) else ():
            if option.startswith(_REFUSED_OPTIONS):
                raise InvalidError(f"the option {brief(option)} is not supported", "target")
        _check_processor(target)
    return target


def _check_processor(target: Any) -> None:
    """TVM only warns of an unknown processor, and then builds for a generic one."""
    triple = _triple(target)
    try:
        known = codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))
    except RuntimeError:
        known = []
    if not known:
        raise InvalidError(f"unknown target: LLVM has no triple {brief(triple)}", "target")
    processor = str(target.attrs.get("mcpu", ""))
    if processor and not codegen.llvm_is_valid_cpu(processor, triple):
        raise InvalidError(
            f"unknown target: LLVM has no processor {brief(processor)} for {triple}", "target"
        )


def _triple(target: Any) -> str:
    return str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())


def _architecture(target: Any) -> str:
    return _triple(target).partition("-")[0]


def _features(target: Any) -> frozenset[str]:
    return frozenset(
        feature
        for feature in map(str, codegen.llvm_get_cpu_features(target))
        if not feature.startswith(_TUNING_HINTS)
        and not any(name in feature for name in _TUNING_NAMES)
    )
