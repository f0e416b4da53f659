"""This machine's CPU: what it is, and its measurer."""

import json
import socket
import tempfile
import threading
from pathlib import Path

from tvm.target import Target, codegen

from tunery.search.hardware import Cpu
from tunery.workers.measurers import service
from tunery.workers.measurers.cpu import CpuDevice, model_name, processor_facts
from tunery.workers.messages import DeviceInfo

# A hypervisor may hide these from a processor that has them, or LLVM may not know the processor.
_VECTOR_FEATURES = ("avx", "avx2", "fma", "f16c", "avx512f")


def start(key: str, threads: int) -> int:
    """Serve on loopback in the background, and return the port."""
    listener = socket.create_server(("127.0.0.1", 0))
    arguments = CpuDevice(describe_host(threads)), listener, key, Path(tempfile.mkdtemp())
    threading.Thread(target=service.serve, args=arguments, daemon=True).start()
    return int(listener.getsockname()[1])


def describe_host(threads: int) -> DeviceInfo:
    facts = processor_facts()
    processor = str(codegen.llvm_get_system_cpu())
    target: dict[str, object] = {
        "kind": "llvm",
        "mtriple": str(codegen.llvm_get_system_triple()),
        "mcpu": processor,
    }
    if "flags" in facts:
        implied = set(map(str, codegen.llvm_get_cpu_features(Target(target))))
        if changes := feature_corrections(implied, set(facts["flags"].split())):
            target["mattr"] = changes
    caches = _cache_sizes()
    return DeviceInfo(
        kind="cpu",
        model=model_name(processor),
        threads=threads,
        target=json.dumps(target),
        l1_bytes=caches.get(1, Cpu.l1_bytes),
        l2_bytes=caches.get(2, Cpu.l2_bytes),
    )


def feature_corrections(implied: set[str], present: set[str]) -> list[str]:
    return [
        f"+{feature}" if feature in present else f"-{feature}"
        for feature in _VECTOR_FEATURES
        if (feature in present) != (feature in implied)
    ]


def _cache_sizes() -> dict[int, int]:
    return {
        int((size.parent / "level").read_text()): int(size.read_text().strip("K\n")) << 10
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if (size.parent / "type").read_text().strip() != "Instruction"
    }
