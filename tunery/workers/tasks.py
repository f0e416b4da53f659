"""A workload and a target, as the task under which its trials are stored."""

import json

from tunery.cuda import toolkit as cuda
from tunery.db.trials import TaskKey, Trials
from tunery.errors import TuneryError
from tunery.rocm import toolkit as rocm
from tunery.workers.messages import ResolvedTarget, TaskSpec
from tunery.workloads.catalog import Workload
from tunery.workloads.function import Function
from tunery.workloads.operator import Operator


def stored_task(
    trials: Trials, workload: Workload, function: Function, target: ResolvedTarget
) -> tuple[TaskKey, TaskSpec]:
    """With no device to ask, it is the task of one from which a record was imported, if any."""
    assert target.machine is not None
    if isinstance(workload, Operator):
        title, operator = workload.title(), workload.model_dump(mode="json")
    else:
        title, operator = function.title, None
    workload_id, function = trials.intern_workload(function, title, operator)
    device = target.device
    model = device.model if device else trials.device_with_record(workload_id, target.target)
    setup_id = trials.intern_setup(target.kind, target.target, model, target.threads)
    return TaskKey(workload_id, setup_id), TaskSpec(function, target.target, target.machine)


def check_buildable(function: Function, target: ResolvedTarget) -> None:
    if target.machine is None:
        raise TuneryError(f"there are no schedule rules for {target.kind}", "target")
    if target.kind == "rocm":
        rocm.check_compiler()
    if target.kind == "cuda":
        cuda.check_compiler(json.loads(target.target)["arch"])
    elif any(argument.dtype == "int4" for argument in function.arguments):
        raise TuneryError("TVM can compute on int4 tensors only for CUDA", "workload")
