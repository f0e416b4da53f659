"""Working out what a target means here. It needs TVM, so a worker calls it in a child process."""

import json
from collections.abc import Sequence
from dataclasses import replace

from tunery.backends.base import ResolvedTarget
from tunery.backends.registry import HOST, backend_for
from tunery.backends.targets import target_name
from tunery.backends.tvm_targets import tvm_target
from tunery.core.targets import HOST_CPU, TargetSpec
from tunery.measure.messages import DeviceInfo


def resolve_target(
    requested: TargetSpec, host: DeviceInfo, attached: Sequence[DeviceInfo]
) -> ResolvedTarget:
    """`host` is this machine's CPU, and `attached` has the devices of all other measurers."""
    config = json.loads(
        str(tvm_target(json.loads(host.target) if requested == HOST_CPU else requested))
    )
    backend = backend_for(config)
    devices = [device for device in attached if device.kind == backend.kind]
    resolved = backend.resolve(requested, config, host, devices)
    return replace(resolved, description=target_name(requested))


def resolve_without_devices(requested: TargetSpec) -> ResolvedTarget:
    """Enough to tell whether any worker could take the target."""
    return resolve_target(requested, HOST.local_device(1).describe(), [])
