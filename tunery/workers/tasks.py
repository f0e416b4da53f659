"""A workload and a target, as the task under which its trials are stored."""

import json
from collections.abc import Iterable

from tunery.backends.base import ResolvedTarget, TaskSpec
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.faults import MachineError
from tunery.db.best_trials import TaskKey
from tunery.db.trials import Trials
from tunery.workloads.catalog import Workload
from tunery.workloads.function import Function
from tunery.workloads.operator import Operator

LONGEST_STORED_TARGET = 2000  # PostgreSQL cannot index much more


class NoMeasurerError(Exception):
    """The message says what the job waits for."""

    def __init__(self, wanted: str, kind: str) -> None:
        super().__init__(wanted)
        self.kind = kind


def require_measurer(target: ResolvedTarget) -> None:
    if target.device is None:
        lacks = f" (to emulate one: {target.emulator_lacks})" if target.emulator_lacks else ""
        raise NoMeasurerError(f"a measurer for {target.description}{lacks}", target.kind)


def stored_task(
    trials: Trials, workload: Workload, function: Function, target: ResolvedTarget
) -> tuple[TaskKey, TaskSpec]:
    assert target.machine is not None
    operator = workload.model_dump(mode="json") if isinstance(workload, Operator) else None
    workload_id, function = trials.intern_workload(function, workload.title(), operator)
    task = TaskKey(workload_id, stored_setup(trials, target, [workload_id]))
    return task, TaskSpec(function, target.target, target.machine)


def stored_setup(trials: Trials, target: ResolvedTarget, workload_ids: Iterable[int]) -> int:
    """With no device to ask, it is that of one on which these workloads have a record, if any."""
    check_target(target)
    recorded = (trials.device_with_record(each, target.target) for each in workload_ids)
    model = target.device.model if target.device else next(filter(None, recorded), None)
    return trials.intern_setup(target.kind, target.target, model, target.threads)


def check_buildable(function: Function, target: ResolvedTarget) -> None:
    has_int4 = any(argument.dtype == "int4" for argument in function.arguments)
    if has_int4 and not target.backend.takes_int4:
        raise InvalidError("TVM can compute on int4 tensors only for CUDA", "workload")


def check_target(target: ResolvedTarget) -> None:
    if target.machine is None:
        raise InvalidError(f"there are no schedule rules for {target.kind}", "target")
    if len(target.target) > LONGEST_STORED_TARGET:
        raise InvalidError(f"TVM spells it in over {LONGEST_STORED_TARGET:,} characters", "target")


def check_tools(target: ResolvedTarget) -> None:
    check_target(target)
    try:
        target.backend.check_tools(json.loads(target.target))
    except TuneryError as error:
        raise MachineError(error.cause, error.field) from None
