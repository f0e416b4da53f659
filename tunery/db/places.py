"""Where a stored kernel stands under its device's roof."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tunery.backends.registry import backend_named
from tunery.core.roofs import TF32, Place, Roof
from tunery.db.models import SetupRow, WorkloadRow


class Kernel(NamedTuple):
    rule: str
    knobs: Mapping[str, Any]
    tolerance: float | None = None


def place_of(
    workload: WorkloadRow, setup: SetupRow, kernel: Kernel, seconds: float, cold_bytes: int = 0
) -> Place | None:
    """None if the workload's bytes have not been counted."""
    if not workload.touched_bytes:
        return None
    # Where a device has tensor cores, only a kernel with a wider tolerance may round to TF32.
    dtypes = _operand_dtypes(workload) | ({TF32} if (kernel.tolerance or 1) > 1 else set())
    share = backend_named(setup.kind).share_of_operations(kernel.rule, kernel.knobs)
    work = share * workload.flops, workload.touched_bytes, dtypes, seconds, cold_bytes
    return Roof.model_validate(setup.roof or {}).place_of(*work)


def _operand_dtypes(workload: WorkloadRow) -> set[str]:
    """Those in which it may do its arithmetic. Bytes that it only converts are not among them."""
    if workload.operator:
        return {workload.operator["dtype"]}
    dtypes = [argument["dtype"] for argument in workload.arguments]
    is_integral = workload.sums_integers or not any("float" in each for each in dtypes)
    return {each for each in dtypes[:-1] or dtypes if is_integral or "float" in each}
