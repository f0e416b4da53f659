import math

import tvm

from tunery.backends.hexagon.machine import Hexagon
from tunery.backends.hexagon.rules.pooling import find_pool
from tunery.backends.hexagon.rules.slices import ORDERS, Geometry, Slicing, rewrite
from tunery.compiler.kernels.knobs import up_to
from tunery.search.analysis import Schedule
from tunery.search.candidates import Knobs
from tunery.search.rule import KnobRule, Task

# Vector operations of one tile. Past this, a build takes seconds and the code leaves the cache.
LONGEST_TILE = 1500
SHUFFLE_OPERATIONS = 2.5
TILE_OVERHEAD = 12


class SlicedPool(KnobRule[Hexagon]):
    """Pooling in Hexagon's blocked layouts, one 128-byte slice of the output at a time.

    The knobs are the order of the slices, how many rows and columns share their loads, whether
    lanes are shuffled before or after rows are combined, and whether the window is unrolled.
    """

    name = "sliced_pool"
    replaces = True
    TOLERATED_LOSS = 1.5

    def __init__(self, task: Task[Hexagon]) -> None:
        super().__init__(task)
        self._geometry = Geometry(find_pool(task.module["main"]))
        _, height, width, _ = self._geometry.pool.output_image
        self._slices = math.ceil(width / self._geometry.spans[1])
        self.choices = {
            "order": range(len(ORDERS)),
            "rows": up_to(height, 1, 2, 3, 4, 6, 8, 16),
            "columns": up_to(self._slices, 1, 2, 3, 4, 6, 8),
            "shuffle_first": (False, True),
            "unroll_window": (False, True),
        }

    def guesses(self) -> list[Knobs]:
        wishes = ((4, 4, False), (8, 2, True), (8, 2, False), (2, 2, False))
        found = []
        for rows, columns, shuffle_first in wishes:
            wish = {"order": 0, "rows": rows, "columns": columns, "shuffle_first": False}
            start = self.adapt(wish | {"unroll_window": True}) or {}
            if math.isfinite(self.estimate(other := start | {"shuffle_first": shuffle_first})):
                found += [self.climb(other, fixed=["shuffle_first"]), other]
        return sorted({str(knobs): knobs for knobs in found}.values(), key=self.estimate)

    def traits(self, knobs: Knobs) -> list[float]:
        return [*super().traits(knobs), *self._counts(Slicing(**knobs))]

    def _counts(self, slicing: Slicing) -> tuple[float, float, float, float]:
        """For each slice: loads, shuffles and combinations; and the vectors that a tile holds."""
        geometry, pool = self._geometry, self._geometry.pool
        rows = min(slicing.rows, pool.output_image[1])
        slices, (height, width) = min(slicing.columns, self._slices), pool.kernel
        planes = range(geometry.arithmetic.planes)
        gathers = [
            (place, plane, gather)
            for place in range(slices)
            for plane in planes
            for gather in geometry.gathers(place, plane, *geometry.spans[1:])
        ]
        columns = len({column for *_, (sources, _) in gathers for column in sources})
        moves = {
            (place, plane, lanes): max(1, len(sources) - 1)
            for place, plane, (sources, lanes) in gathers
            if lanes != tuple(range(len(lanes)))
        }
        under = {
            r * pool.stride[0] + t * pool.dilation[0] for r in range(rows) for t in range(height)
        }
        loaded = len(under) if slicing.unroll_window else rows * height
        shuffled = loaded if slicing.shuffle_first else rows
        lines = slices * len(planes) if slicing.shuffle_first else columns
        down = lines * min(rows * (height - 1), loaded * math.log2(2 * height))
        across = shuffled * slices * len(planes) * (width - 1)
        counts = loaded * columns, shuffled * sum(moves.values()), down + across
        loads, shuffles, combinations = (count / (rows * slices) for count in counts)
        held = lines * (min(height, 2 * rows) if rows > 1 and loaded < rows * height else 1)
        return loads, shuffles, combinations, held

    def estimate(self, knobs: Knobs) -> float:
        slicing, pool = Slicing(**knobs), self._geometry.pool
        loads, shuffles, combinations, held = self._counts(slicing)
        per_load = 5 if pool.dtype == "float16" else self._geometry.arithmetic.planes
        operations = loads * per_load + shuffles * SHUFFLE_OPERATIONS + combinations
        slices = slicing.rows * slicing.columns
        if slicing.unroll_window:
            if operations * slices > LONGEST_TILE:
                return math.inf
        elif slicing.shuffle_first or slicing.rows > 1 or slicing.columns > 2:
            return math.inf
        else:
            operations += 4 * pool.kernel[0] / slices
        spilled = max(0, held / self.task.machine.vector_registers - 0.75)
        return (operations + TILE_OVERHEAD / slices) * (1 + 0.3 * spilled) / math.prod(pool.kernel)

    def apply(self, knobs: Knobs) -> Schedule:
        function = rewrite(self.task.module["main"], self._geometry, Slicing(**knobs))
        return tvm.s_tir.Schedule(tvm.IRModule({"main": function}))
