"""What a GPU's target means: its architecture's limits, or those of the GPU that will run it."""

from dataclasses import replace
from typing import Any

from tunery.cuda import toolkit
from tunery.errors import InvalidError, brief
from tunery.rocm import toolkit as rocm
from tunery.search.hardware import Gpu
from tunery.workers.messages import DeviceInfo

# For a bare `cuda` with no GPU to ask: kernels for this fit every GPU from sm_80 on.
ASSUMED: dict[str, Any] = {
    "arch": "sm_80",
    "max_shared_memory_per_block": toolkit.SHARED_KIB[86] << 10,
}
ASSUMED_GFX = "gfx90a"
_KEPT_OPTIONS = ("host", "max_shared_memory_per_block", "max_threads_per_block")


def architecture_of(target: dict[str, Any]) -> str:
    return str(target.get("arch") or target.get("mcpu"))


def runs_on(given: dict[str, Any], device: DeviceInfo) -> bool:
    """A cubin may run on a later GPU too, but its times would not be those of the target."""
    if device.gpu is None or device.gpu.kind != given["kind"]:
        return False
    if device.gpu.gfx:
        return bool(given.get("mcpu", device.gpu.gfx) == device.gpu.gfx)
    return "arch" not in given or toolkit.capability_of(given["arch"]) == device.gpu.capability


def resolve_cuda(given: dict[str, Any], device: Gpu | None) -> tuple[dict[str, Any], Gpu]:
    """TVM's target, and the machine for the rules. Limits that were given may only be lower."""
    if "arch" not in given:
        given = ({"arch": f"sm_{device.capability}"} if device else ASSUMED) | given
    capability = toolkit.capability_of(given["arch"])
    if capability is None:
        raise InvalidError(f"unknown arch {brief(given['arch'])}; write it as sm_90", "target")
    device = device or Gpu(
        shared_bytes=toolkit.SHARED_KIB.get(capability, toolkit.LEAST_SHARED_KIB) << 10,
        processors=toolkit.PROCESSORS.get(capability, Gpu.processors),
        capability=capability,
    )
    return _limited({"kind": "cuda", "arch": given["arch"]}, given, device)


def resolve_rocm(given: dict[str, Any], device: Gpu | None) -> tuple[dict[str, Any], Gpu]:
    gfx = given.get("mcpu", device.gfx if device else ASSUMED_GFX)
    if gfx not in rocm.PROCESSORS:
        known = ", ".join(rocm.PROCESSORS)
        cause = f"{brief(gfx)} is not one with 64-wide wavefronts, which TVM assumes: {known}"
        raise InvalidError(cause, "target")
    device = device or Gpu(
        rocm.SHARED_BYTES, rocm.PROCESSORS[gfx], rocm.WAVEFRONT, rocm.MAX_THREADS, 8 << 20, gfx=gfx
    )
    return _limited({"kind": "rocm", "mcpu": gfx}, given, device)


def _limited(
    named: dict[str, Any], given: dict[str, Any], device: Gpu
) -> tuple[dict[str, Any], Gpu]:
    config = {option: given[option] for option in _KEPT_OPTIONS if option in given}
    config |= named | {"thread_warp_size": device.warp_size}
    for option, most in (
        ("max_shared_memory_per_block", device.shared_bytes),
        ("max_threads_per_block", device.max_threads),
    ):
        config[option] = min(config.get(option, most), most)
        if config[option] < 1:
            raise InvalidError(f"{option} must be positive", "target")
    shared, threads = config["max_shared_memory_per_block"], config["max_threads_per_block"]
    return config, replace(device, shared_bytes=shared, max_threads=threads)
