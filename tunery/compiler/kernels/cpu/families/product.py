"""Products and convolutions, in any dtype."""

import math

import tvm

from ....tir.attributes import COLD_BYTES
from ....tir.nests import volume_of
from ....tir.outline import DeclinedError, stride_of
from ...knobs import Knobs
from ..outline import Written
from ..panels import ProductWriter
from ..product import IN_WORDS, read_product
from ..tiles import FEW_ROWS
from .tiled import FAR_BYTES, TiledFamily

# A product with fewer multiplies than this is over before a second thread has woken.
PARALLEL_PRODUCTS = 1 << 17
GUESSES = 3
# Words that lie this far apart share a set of the first cache, which keeps about this many rows.
WAY_WORDS, ROWS_IN_A_SET = 1024, 8


class PanelProduct(TiledFamily):
    name = "panel_product"

    def read(self) -> None:
        self.product = product = read_product(self.function)
        self.unit = product.multiplier(self.target, self.cpu)
        self._size = self.size(volume_of(product.rows)), self.size(product.column.extent)
        self._batch = self.size(volume_of(product.batch))
        self._steps = math.ceil(self.size(volume_of(product.depth)) / self.unit.group)
        self.used = self.threads_for(product.outline.main.volume, PARALLEL_PRODUCTS)
        self._threads = self.used.threads
        self._sets = self._sets_of_rows()
        self.choices = self.grid_choices(*self._size)
        is_plain = (
            isinstance(product.right, tvm.ir.TensorLoad) and product.dtypes[1] not in IN_WORDS
        )
        if is_plain and not product.has_constant_columns and self._size[0] <= FEW_ROWS:
            raise DeclinedError(f"it has no more than {FEW_ROWS} rows, which do not repay packing")

    def _sets_of_rows(self) -> int:
        """How many sets of the first cache the rows of a tile fall into, at one step of the sum."""
        left, rows = self.product.left, self.product.rows
        if not rows or not isinstance(left, tvm.ir.TensorLoad):
            return WAY_WORDS
        stride = stride_of(left.source, left.indices, rows[-1].variable) or 1
        return WAY_WORDS // math.gcd(WAY_WORDS, max(1, stride // self.unit.group))

    def why_left_to_traces(self) -> str | None:
        is_cold = COLD_BYTES in self.function.attrs and self.product.has_constant_columns
        is_narrow = self.product.dtypes[0] in IN_WORDS
        if is_cold or is_narrow:
            return None
        return "it has no 8-bit or bfloat16 operands, and no weights to prefetch"

    def matrix(self, knobs: Knobs) -> tuple[int, int]:
        return self._size

    def estimate(self, knobs: Knobs) -> float:
        grid, cpu = self.grid(knobs), self.cpu
        if not grid.fits(self.unit, cpu.vector_registers):
            return math.inf
        # All in one step of the sum. Rows are read again for each strip, from wherever they fit.
        outputs = grid.block_height * grid.columns / self._steps
        in_use = 4 * self._steps * (grid.block_height + 2 * grid.width + outputs)
        rereads = grid.strips if in_use > 0.75 * cpu.l2_bytes else 1
        weights = grid.blocks if 4 * self._steps * grid.columns > cpu.l2_bytes / 2 else 1
        if 4 * self._steps * grid.width > 0.75 * cpu.l2_bytes:  # even one strip does not stay
            weights = grid.tiles
        sharers = max(1, self._threads // grid.blocks)
        words = max(rereads, sharers) * grid.height + weights * grid.columns
        waits = self._batch * 4 * words / FAR_BYTES / self._threads / 4
        stores = self._batch * grid.tiles * grid.strips * 16 / self._steps / self._threads
        ideal = self._batch * grid.height * grid.columns / grid.lanes / 2 / self._threads
        evictions = max(0, math.ceil(grid.rows / self._sets) - ROWS_IN_A_SET) / 16
        cycles = grid.cycles(self._batch, self._threads, self.unit.name == "pmaddwd")
        return (cycles * (1 + evictions) + waits + stores) / ideal

    def guesses(self) -> list[Knobs]:
        return self.best_of({})[:GUESSES]

    def write(self, knobs: Knobs) -> Written:
        grid = self.grid(knobs)
        return ProductWriter(self.product, self.unit, grid, self.used).written()
