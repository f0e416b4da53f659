"""Signed bytes as weights for pmaddubsw, whose sums of two products saturate at 16 bits.

No input can saturate it while two neighbouring weights add up to at most 128 in size, and nearly
all of a trained model's do. A vector that has a larger pair is stored halved, and is listed. After
its ordinary steps, a tile takes the listed ones again with the other halves.
"""

from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Stmt

from ...tir.nodes import long
from ...tir.statements import (
    Point,
    loop,
    new_buffer,
    point_at,
    sequence,
    trusted,
    when,
    with_buffers,
)
from .operands import Panels, Tile
from .statements import held, load_lanes, prefetch, put, register
from .tiles import RegisterTile

LARGEST_PAIR = 128
LOW_BITS = 0x01010101
# So many lanes' low bits share a word of a list: each byte's place has one bit for each lane.
LANES_PER_WORD = 8


class HalvedPanels(Panels):
    """The lists follow the last panel. An entry has a step and its low bits, and -1 ends a list."""

    def _entry_size(self) -> int:
        return 1 + -(-self._unit.lanes // LANES_PER_WORD)

    def _list_at(self, number: Expr, column: Expr | int) -> Expr:
        """Where the list begins for a vector of columns, which is counted from a panel's first."""
        size = 1 + self.length * self._entry_size()
        return self._count * self.size + (number * self._grid.panel_vectors + column) * size

    def _words_in_all(self) -> Expr:
        return self._list_at(self._count, 0)

    def fill(self, point: Point, panel: Expr) -> Stmt:
        halve = partial(self._halve, self._number_of(point, panel))
        return sequence([super().fill(point, panel), loop(self._grid.panel_vectors, halve)])

    def _halve(self, number: Expr, column: Expr) -> Stmt:
        words, lanes, head = self.buffer, self._unit.lanes, self._list_at(number, column)
        largest, listed = (new_buffer([1], "int32", name) for name in ("largest", "listed"))
        zero, end = tirx.const(0, "int32"), tirx.const(-1, "int32")

        def step(index: Expr) -> Stmt:
            first = number * self.size + index * self._width + column * lanes
            naming, count = trusted(listed[long(0)], self.length - 1)
            entry = head + count * self._entry_size()

            def measure(lane: Expr) -> Stmt:
                a, b, c, d = (words[first + lane] << shift >> 24 for shift in (0, 8, 16, 24))
                pair = tirx.max(tirx.abs(a + b), tirx.abs(c + d))
                return put(largest, 0, tirx.max(largest[long(0)], pair))

            def halve(lane: Expr) -> Stmt:
                word, bits = words[first + lane], entry + 1 + lane // LANES_PER_WORD
                low = (word & LOW_BITS) << (lane % LANES_PER_WORD).astype("int32")
                half = word >> 1 & 0x7F7F7F7F | word & ~0x7F7F7F7F
                return sequence(
                    [put(words, bits, words[bits] | low), put(words, first + lane, half)]
                )

            listing = [naming, put(words, entry, index.astype("int32")), loop(lanes, halve)]
            listing.append(put(words, entry + self._entry_size(), end))
            listing.append(put(listed, 0, listed[long(0)] + 1))
            is_large = largest[long(0)] > LARGEST_PAIR
            return sequence(
                [put(largest, 0, zero), loop(lanes, measure), when(is_large, sequence(listing))]
            )

        cleared = self._zeros(head, 1 + self.length * self._entry_size())
        return with_buffers(
            [largest, listed],
            cleared,
            put(listed, 0, zero),
            put(words, head, end),
            loop(self.length, step),
        )

    def _with_corrections(self, tile: Tile, registers: RegisterTile, steps: Stmt) -> Stmt:
        words, lanes = self.buffer, self._unit.lanes
        number = self._first_of(tile.rows[0], tile.strip)
        heads = [self._list_at(number, column) for column in range(tile.vectors)]

        def corrections(column: int) -> Stmt:
            """The loop has no count, or LLVM would unroll it, and spill the sums."""
            done, low = new_buffer([1], "int32", "done"), register(lanes, "int32", "low")
            counting, count = trusted(done[long(0)], self.length)
            entry = heads[column] + count * self._entry_size()
            naming, step = trusted(words[entry], self.length - 1)

            def bits(lane: Expr) -> Expr:
                word = words[entry + 1]
                for more in range(1, self._entry_size() - 1):
                    word = tirx.Select(lane < more * LANES_PER_WORD, word, words[entry + 1 + more])
                return word >> (lane % LANES_PER_WORD).astype("int32") & LOW_BITS

            def rest(_: int) -> Expr:
                halves = self._words(tile, step, column), held(low)
                first, second = (tirx.reinterpret(f"int8x{4 * lanes}", x) for x in halves)
                return tirx.reinterpret(f"int32x{lanes}", first + second)

            left = partial(self._left, tile, point_at(self._steps, step))
            body = [counting, when(words[entry] < 0, tirx.Evaluate(tirx.break_loop())), naming]
            body += [load_lanes(low, bits), registers.step(left, rest, [column])]
            body.append(put(done, 0, done[long(0)] + 1))
            repeated = tirx.While(done[long(0)] >= 0, sequence(body))
            return with_buffers([done, low], put(done, 0, tirx.const(0, "int32")), repeated)

        early = [prefetch(words[head]) for head in heads]
        return sequence([*early, steps, *map(corrections, range(tile.vectors))])
