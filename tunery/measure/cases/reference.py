"""A workload's reference: NumPy for a catalog operator, or else the function on the CPU.

Runs in a disposable process, since a user's function may crash on its inputs.
"""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunery.compiler.tir.attributes import CONSTANTS
from tunery.measure.cases import ordinary
from tunery.measure.cases.facts import READINGS, Arrays, Facts, Reference
from tunery.measure.cases.inputs import InputStyle
from tunery.measure.checking import poison
from tunery.measure.messages import DeviceInfo
from tunery.search.analysis import Schedule, Stage, loops_by_axis, stages_of
from tunery.search.loops import spread
from tunery.tvm_compat.compiler import build_library, with_int8_for_int4
from tunery.tvm_compat.runtime import use_threads
from tunery.workloads import inspection
from tunery.workloads.function import Function
from tunery.workloads.guards import guarded
from tunery.workloads.hazards import hazards_of, reading
from tunery.workloads.operator import Operator

# A stage that takes more steps than this is too slow to run as it was written.
SLOW_STAGE = 4e6


def write_cases(
    function: Function,
    operator: Operator | None,
    device: DeviceInfo,
    style: InputStyle,
    path: Path,
    seconds: float,
) -> bool:
    """Returns False if inputs of this style give the reference no finite result."""
    facts = facts_of(function)
    if operator:
        facts = replace(
            facts,
            overwrites_outputs=operator.written() is None,
            rounded_inputs=operator.rounded_inputs(),
        )
        reference = Reference(functools.partial(_run_numpy, operator), is_exact=True)
    else:
        use_threads(device.threads)
        library = build_unscheduled(function, json.loads(device.target), device.threads)
        reference = Reference.of_library(library, facts)
    return ordinary.write_cases(facts, reference, style, path, seconds)


def facts_of(function: Function) -> Facts:
    schedule = tvm.s_tir.Schedule(tvm.ir.load_json(function.module))
    main, stages = schedule.mod["main"], stages_of(schedule)
    outputs, limits = inspection.written_arguments(main), inspection.index_limits(main)
    filled = all(any(stage.fills(main.params[index]) for stage in stages) for index in outputs)
    return Facts(
        arguments=function.arguments,
        seed=int(function.structural_hash),
        outputs=tuple(sorted(outputs)),
        index_limits=tuple(map(limits.get, range(len(function.arguments)))),
        accumulation=inspection.roughest_accumulation(main),
        overwrites_outputs=filled and not inspection.reads_before_writing(main, outputs),
        flops=function.flops,
        hazards=hazards_of(main),
        weights=tuple(map(int, main.attrs.get(CONSTANTS, []))),
    )


def build_unscheduled(function: Function, target: dict[str, Any], threads: int) -> Any:
    """The function as submitted, with bounds checked, and slow stages in another loop order.

    Where devices may disagree on a result, the library also has the function's two readings.
    """
    schedule = tvm.s_tir.Schedule(tvm.ir.load_json(with_int8_for_int4(function.module)))
    hazards = hazards_of(schedule.mod["main"])
    for stage in stages_of(schedule):
        if stage.volume() > SLOW_STAGE and stage.spatial and stage.reduced:
            _hasten(schedule, stage, threads)
    module = guarded(schedule.mod)
    if hazards.open_at_nan or hazards.open_casts:
        for name, keeps_nan in READINGS.items():
            module[name] = tvm.s_tir.renew_defs(reading(module["main"], keeps_nan))
    # LLVM's level 3 takes twice as long to build, and runs no faster.
    return build_library(module, tvm.target.Target(target | {"opt-level": 2}))


def _run_numpy(operator: Operator, initial: Arrays, high: bool = True) -> Arrays:
    last = len(operator.inputs())
    output = operator.exact_reference(*(initial[index] for index in range(last)))
    if (written := operator.written()) is not None:
        output = np.where(written, output, initial.get(last, poison(operator.output_dtype, high)))
    return {last: output}


def _hasten(schedule: Schedule, stage: Stage, threads: int) -> None:
    """Work on several outputs at a time. Each still gets its terms in the order written."""
    loops = loops_by_axis(schedule, stage)
    sweeps = [loop for axis, loop in loops.items() if axis in stage.reduced]
    outer, inner = [loops[axis] for axis in stage.spatial], []
    if all(access.strides.get(stage.spatial[-1], 0) in (0, 1, 2) for access in stage.inputs):
        inner.append(outer.pop())
    if outer:
        outer[-1], few = schedule.split(outer[-1], [None, 8])
        inner.insert(0, few)
    schedule.reorder(*outer, *sweeps, *inner)
    spread(schedule, outer, threads)
