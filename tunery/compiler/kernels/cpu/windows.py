"""A pool or a depthwise convolution, over an image whose channels come last."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Expr, Var
from tvm.tirx import PrimFunc, Stmt

from ...tir.nests import volume_of
from ...tir.nodes import fixed, loads_in, long, nodes_of, substituted, uses, with_loads
from ...tir.outline import DeclinedError, folded, read_nests, runs_along
from ...tir.statements import Point, loop, loops, sequence, unproved, with_buffers
from .machine import Cpu
from .outline import CpuOutline, Written
from .statements import in_tasks, in_vectors, lanes_of, load_lanes, register

# A window with more taps than this has only its rows unrolled.
MOST_UNROLLED_TAPS = 9
WIDEST_WINDOW = 15


@dataclass(frozen=True)
class Window:
    outline: CpuOutline
    step: Any  # the reduction's formula, with the padding folded in


def read_window(function: PrimFunc) -> Window:
    nests = read_nests(function)
    reductions = [nest for nest in nests if nest.reduced]
    if len(reductions) != 1 or len((nest := reductions[0]).spatial) < 3 or nest.term() is None:
        raise DeclinedError("the function is not one sum or maximum over the pixels of an image")
    outline, step = CpuOutline.around(function, nests, nest), nest.value
    (pixel, _), (channel, _) = nest.spatial[-2:]
    tap, taps = nest.reduced[-1]
    for load in loads_in(nest.term()):
        if (source := outline.producer_of(load.source)) and _is_padding(source.value):
            step = folded(step, source)
    loads = [each for each in loads_in(step) if each.indices]  # but for the padding's value
    slides = any(uses(i, pixel) and uses(i, tap) for load in loads for i in load.indices)
    is_own = all(uses(load, channel) for load in loads) and runs_along(step, channel)
    if (
        not (slides and is_own and outline.stores_along(channel))
        or (fixed(taps) or math.inf) > WIDEST_WINDOW
    ):
        raise DeclinedError("no small window slides over each channel alone, with channels last")
    if str(nest.buffer.dtype) not in ("float32", "int32", "int8", "uint8"):
        raise DeclinedError("it does not reduce in float32, int32 or bytes")
    return Window(outline, step)


def _is_padding(value: Expr) -> bool:
    calls = [call.op.name for call in nodes_of(value, tvm.ir.Call)]
    return calls == ["prim.if_then_else"] and isinstance(value, tvm.ir.Call)


class WindowWriter:
    """Neighbouring pixels are summed together, so that they share their loads.

    The rows and tiles that are clear of the padding get code of their own, from which TVM's
    simplifier removes the padding's conditions.
    """

    def __init__(self, window: Window, pixels: int, cpu: Cpu) -> None:
        self._window, self._nest = window, window.outline.main
        self._pixels, self._lanes, self._cpu = pixels, cpu.lanes(str(self._nest.buffer.dtype)), cpu
        *self._rows, self._pixel, self._channel = self._nest.spatial

    def written(self) -> Written:
        rows = in_tasks(self._rows, self._cpu.threads, self._row)
        return self._window.outline.written(rows, self._cpu)

    def _clear_of_padding(self, variable: Var, extent: Expr) -> range:
        """The run of an axis where every condition holds, with the other axes in the middle."""
        conditions = [call.args[0] for call in nodes_of(self._window.step, tvm.ir.Call)]
        middle = {a.variable: a.extent // 2 for a in self._nest.spatial}
        corners = [{a.variable: (a.extent - 1) * end for a in self._nest.reduced} for end in (0, 1)]
        analyzer = tvm.sym.Analyzer()
        clear = [
            place
            for place in range(fixed(extent) or 0)
            if all(
                analyzer.can_prove(substituted(each, middle | corner | {variable: long(place)}))
                for each in conditions
                for corner in corners
            )
        ]
        return range(clear[0], clear[-1] + 1) if clear else range(0)

    def _row(self, point: Point) -> Stmt:
        variable, height = self._rows[-1]
        y = tirx.Var("y", "int64")
        clear, named = self._clear_of_padding(variable, height), point | {variable: y}
        if len(clear) in (0, fixed(height)):
            return self._tiles(point)
        is_clear = tirx.all(y >= clear.start, y < clear.stop)
        choice = tirx.IfThenElse(is_clear, self._tiles(named), self._tiles(named))
        return sequence([tirx.Bind(y, unproved(point[variable])), choice])

    def _tiles(self, point: Point) -> Stmt | None:
        width, size = self._pixel.extent, self._pixels

        def run(start: Expr, stop: Expr | int, count: int) -> Stmt | None:
            """Tiles of `count` pixels each."""

            def tile(index: Expr) -> Stmt:
                chunk = partial(self._tile, point, start + index * count, count)
                return in_vectors(self._channel.extent, self._lanes, chunk)

            tiles = unproved(tirx.truncdiv(long(stop - start), count))
            return None if fixed(tiles) == 0 else loop(tiles, tile)

        whole = unproved(tirx.truncdiv(width, size) * size)
        clear = self._clear_of_padding(self._pixel.variable, width)
        first, end = -(-clear.start // size) * size, clear.stop // size * size
        edges = [0, first, end, whole] if first < end else [0, whole]
        runs = (run(long(a), b, size) for a, b in itertools.pairwise(edges))
        return sequence([*runs, run(whole, width, fixed(width % size) or 1)])

    def _tile(self, point: Point, left: Expr, count: int, start: Expr, lanes: int) -> Stmt:
        nest = self._nest
        totals = [register(lanes, nest.buffer.dtype, "total") for _ in range(count)]
        split = 0 if (fixed(volume_of(nest.reduced)) or math.inf) <= MOST_UNROLLED_TAPS else -1
        rolled, unrolled = nest.reduced[:split], nest.reduced[split:]

        def at(outer: Point, pixel: int, lane: Expr) -> Point:
            return outer | {
                self._pixel.variable: left + pixel,
                self._channel.variable: start + lane,
            }

        def step(outer: Point, pixel: int) -> Stmt:
            def value(lane: Expr) -> Expr:
                own = with_loads(self._window.step, nest.buffer, lambda _: totals[pixel][lane])
                return substituted(own, at(outer, pixel, lane))

            return load_lanes(totals[pixel], value)

        def taps(outer: Point) -> Stmt:
            places = itertools.product(*(map(long, range(int(a.extent))) for a in unrolled))
            points = (
                dict(zip((a.variable for a in unrolled), each, strict=True)) for each in places
            )
            return sequence(step(outer | tap, pixel) for tap in points for pixel in range(count))

        def finish(pixel: int) -> Stmt:
            outline = self._window.outline
            return lanes_of(lanes, lambda i: outline.finish(at(point, pixel, i), totals[pixel][i]))

        begin = (load_lanes(total, lambda _: nest.start) for total in totals)
        return with_buffers(totals, *begin, loops(rolled, point, taps), *map(finish, range(count)))
