"""The probes that measure a CPU's roof."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tunery.backends.probe_functions import Written, written
from tunery.compiler.kernels.cpu import multipliers
from tunery.compiler.kernels.cpu.machine import Cpu
from tunery.compiler.kernels.cpu.multipliers import Multiplier
from tunery.compiler.kernels.cpu.statements import held, put, register, vector
from tunery.compiler.tir.nodes import long
from tunery.compiler.tir.statements import PARALLEL, loop, sequence, with_buffers
from tunery.measure.probes import Probe
from tunery.workloads.tensors import TensorSpec

# A product's operands change from step to step, or its multiplies would leave the loop.
STEPS = 32
TILE_VECTORS = 2
# Enough sums to hide the latency of an addition.
STREAM_SUMS = 8
# The first may fit a server's last cache. The second comes from main memory.
LARGE_BYTES = 32 << 20, 256 << 20
# A word in which each term is 1.
ONES = {"int16": 0x00010001, "int8": 0x01010101, "uint8": 0x01010101, "bfloat16": 0x3F803F80}


def probes(target: Any, cpu: Cpu) -> Iterator[Written]:
    lanes = cpu.lanes("float32")
    # Kernels widen these to float32, unless the CPU has a faster instruction for them.
    widened = "float32", "float16", "bfloat16", "int8"
    yield _multiplying(widened, multipliers.plain("float32", lanes), cpu)
    yield _multiplying(("float64",), multipliers.plain("float64", cpu.lanes("float64")), cpu)
    for dtype in ("bfloat16", "int8"):
        if unit := multipliers.for_operands(dtype, dtype, target, lanes, may_halve=True):
            yield _multiplying((dtype,), unit, cpu)
    in_caches = cpu.l1_bytes // 2, cpu.l2_bytes // 2, 4 * cpu.l2_bytes
    for nbytes in (*(cpu.threads * each for each in in_caches), *LARGE_BYTES):
        yield _reading(nbytes, cpu)
        yield _adding(nbytes, cpu)


def _multiplying(dtypes: tuple[str, ...], unit: Multiplier, cpu: Cpu) -> Written:
    """The innermost loop of a matrix product, on operands in the first cache."""
    lanes = unit.lanes
    rows = (cpu.vector_registers - TILE_VECTORS - unit.spare_registers) // TILE_VECTORS
    cells, pitch = rows * TILE_VECTORS, TILE_VECTORS * lanes
    probe = Probe(
        dtypes,
        work=2.0 * cpu.threads * STEPS * cells * lanes * unit.group,
        data=TensorSpec("data", (STEPS * (pitch + rows),), unit.word),
        out=TensorSpec("out", (cpu.threads * cells * lanes,), unit.dtype),
        fill=ONES.get(unit.term or "", 1),
        growth=STEPS * unit.group,
    )

    def body(repeats: Any, data: Any, out: Any) -> Any:
        sums = [register(lanes, unit.dtype, "sums") for _ in range(cells)]

        def step(number: Any) -> Any:
            at = number & STEPS - 1

            def cell(place: int) -> Any:
                row, column = divmod(place, TILE_VECTORS)
                left = tirx.Broadcast(data[STEPS * pitch + at * rows + row], lanes)
                right = vector(data, at * pitch + column * lanes, lanes)
                return put(sums[place], 0, unit.add_products(held(sums[place]), left, right))

            return sequence(map(cell, range(cells)))

        work = loop(long(repeats) * STEPS, step)
        return unit.available(_on_each_thread(cpu, sums, lambda _: work, out))

    return written(probe, body)


def _reading(nbytes: int, cpu: Cpu) -> Written:
    lanes = cpu.lanes("float32")
    turn = STREAM_SUMS * lanes
    turns = max(1, nbytes // 4 // cpu.threads // turn)
    data = TensorSpec("data", (cpu.threads * turns * turn,), "float32")
    out = TensorSpec("out", (cpu.threads * turn,), "float32")

    def body(repeats: Any, data: Any, out: Any) -> Any:
        sums = [register(lanes, "float32", "sums") for _ in range(STREAM_SUMS)]

        def add(start: Any) -> Any:
            return sequence(
                put(each, 0, held(each) + vector(data, start + place * lanes, lanes))
                for place, each in enumerate(sums)
            )

        def work(thread: Any) -> Any:
            return loop(repeats, lambda _: loop(turns, lambda i: add((thread * turns + i) * turn)))

        return _on_each_thread(cpu, sums, work, out)

    return written(Probe((), data.nbytes, data, out, 1, turns, nbytes), body)


def _adding(nbytes: int, cpu: Cpu) -> Written:
    """Two loads for each store, which a first cache serves faster than loads alone."""
    lanes = cpu.lanes("float32")
    turn = STREAM_SUMS * lanes
    turns = max(1, nbytes // 12 // cpu.threads // turn)
    size = cpu.threads * turns * turn
    data, out = TensorSpec("data", (2 * size,), "float32"), TensorSpec("out", (size,), "float32")

    def body(repeats: Any, data: Any, out: Any) -> Any:
        def add(start: Any, repeat: Any) -> Any:
            factor = tirx.Broadcast(repeat.astype("float32"), lanes)
            return sequence(
                put(out, at, vector(data, at, lanes) * factor + vector(data, size + at, lanes))
                for at in (start + place * lanes for place in range(STREAM_SUMS))
            )

        def task(thread: Any) -> Any:
            return loop(
                repeats, lambda r: loop(turns, lambda i: add((thread * turns + i) * turn, r))
            )

        return loop(cpu.threads, task, PARALLEL)

    return written(Probe((), data.nbytes + out.nbytes, data, out, 1, 1, nbytes), body)


def _on_each_thread(cpu: Cpu, sums: list[Any], work: Any, out: Any) -> Any:
    """Each thread clears `sums`, does `work(thread)`, and stores them in its part of `out`."""
    lanes = int(sums[0].shape[0])
    zeros = tirx.Broadcast(tirx.const(0, str(sums[0].dtype)), lanes)

    def task(thread: Any) -> Any:
        start = thread * len(sums) * lanes
        stores = (put(out, start + place * lanes, held(each)) for place, each in enumerate(sums))
        return with_buffers(sums, *(put(each, 0, zeros) for each in sums), work(thread), *stores)

    return loop(cpu.threads, task, PARALLEL)
