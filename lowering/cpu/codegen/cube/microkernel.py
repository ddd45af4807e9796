"""The innermost loop of a matrix product: a block of the result stays in registers while K goes by."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jtile.lowering.cpu.codegen import conversions
from jtile.lowering.cpu.codegen.cube.units import Unit
from jtile.lowering.cpu.codegen.packed import load_vectors
from jtile.lowering.cpu.llvm import I1, I8, I64, PTR, VOID, Bool, Builder, Int, Value
from jtile.lowering.cpu.machine.target import Target

LINE = 64


class Panel(NamedTuple):
    """How a few columns of B lie in memory. A step takes `depth` rows and moves `stride` elements on."""

    dtype: np.dtype
    depth: int
    stride: int
    vectors: tuple[tuple[int, ...], ...]  # the offsets of the operands of one step, a vector of words each

    @staticmethod
    def of(
        unit: Unit, lanes: int, width: int, dtype: np.dtype, depth: int, place: Callable[[int, int], int]
    ) -> Panel:
        """The first `width` columns of a matrix that has element `(k, n)` at `place(k, n)`."""
        vectors = tuple(
            tuple(place(k + i, n + lane) for lane in range(lanes) for i in range(unit.group))
            for k in range(0, depth, unit.group)
            for n in range(0, width, lanes)
        )
        return Panel(dtype, depth, place(depth, 0), vectors)

    @staticmethod
    def staged(unit: Unit, lanes: int, width: int, pitch: int) -> Panel:
        """Words, ready for use, in rows that are `pitch` words apart."""
        group = unit.group
        return Panel.of(
            unit, lanes, width, unit.operand, group, lambda k, n: (k // group * pitch + n) * group + k % group
        )


class Lookahead(NamedTuple):
    """Memory that is needed next: runs of `run` bytes, `stride` apart. Each step prefetches `pace` bytes.

    A prefetch that misses the TLB stalls the core, so the misses of runs in different pages must overlap.
    Either several runs take turns line by line (`together`), or `visit` looks up all their pages at once.
    """

    run: int
    stride: int
    pace: int
    together: int = 1
    visited_runs: int = 0

    def visit(self, builder: Builder, start: Value) -> None:
        def both_ends(run: Int) -> None:
            for byte in (0, self.run - 1):
                builder.prefetch(builder.offset(start, I8, run * self.stride + byte), locality=2)

        builder.loop(0, self.visited_runs, both_ends)

    def prefetch(self, builder: Builder, start: Value, position: Value) -> None:
        count = -(-self.pace // LINE)
        for i in range(count):
            here = position + i * self.pace // count
            offset = builder.binary("udiv", here, self.run * self.together) * (
                self.stride * self.together - self.run
            )
            if self.together > 1:
                turn = builder.binary("urem", builder.binary("udiv", here, LINE), self.together)
                offset += turn * self.stride
                here = builder.binary("udiv", here, LINE * self.together) * LINE
            builder.prefetch(builder.offset(start, I8, here + offset), locality=2)


@dataclass(frozen=True)
class MicroKernel:
    """`C[:rows] (+)= A[:rows] @ B`, for a B of `vectors` registers' width.

    A holds the unit's words, and `a_strides` count operands: between rows, and between words. With several
    `taps`, the products at each pair of offsets into A and B are summed. A kernel that `keeps` B also writes
    its words out as a staged panel, which costs next to nothing beside the multiplications.
    """

    unit: Unit
    rows: int
    vectors: int
    a_strides: tuple[int, int]
    panel: Panel
    c_stride: int
    keeps: bool = False
    lookahead: Lookahead | None = None
    taps: tuple[tuple[int, int], ...] = ((0, 0),)

    def call(
        self,
        builder: Builder,
        a: Value,
        b: Value,
        c: Value,
        steps: Int,
        accumulate: Bool = False,
        kept: Value | None = None,
        ahead: Value | None = None,
        position: Int = 0,
    ) -> None:
        """`position` says how many bytes from `ahead` on earlier calls have prefetched."""
        args = [
            a,
            b,
            c,
            builder.value(steps),
            builder.value(accumulate),
            kept or b,
            ahead or b,
            builder.value(position),
        ]
        name = builder.module.internal(self, VOID, [PTR, PTR, PTR, I64, I1, PTR, PTR, I64], self._emit)
        builder.call(name, VOID, *args)

    def _emit(
        self,
        builder: Builder,
        a: Value,
        b: Value,
        c: Value,
        steps: Value,
        accumulate: Value,
        kept: Value,
        ahead: Value,
        position: Value,
    ) -> None:
        unit, panel = self.unit, self.panel
        vector, element = unit.word.of(unit.lanes(builder.target)), conversions.memory_type(panel.dtype)
        words_per_step = panel.depth // unit.group

        def tap(index: Int, *totals: Value) -> Sequence[Value]:
            a_offset, b_offset = self._tap_offsets(builder, index)

            def step(i: Int, *totals: Value) -> Sequence[Value]:
                if self.lookahead:
                    self.lookahead.prefetch(builder, ahead, position + i * self.lookahead.pace)
                words = self._read(builder, builder.offset(b, element, b_offset + i * panel.stride))
                for j, word in enumerate(words if self.keeps else ()):
                    builder.store(word, builder.offset(kept, vector, (i * len(words) + j) * vector.lanes))
                for j in range(words_per_step):
                    column = builder.offset(
                        a, unit.element, a_offset + (i * words_per_step + j) * self.a_strides[1]
                    )
                    totals = self._update(
                        builder, column, words[j * self.vectors : (j + 1) * self.vectors], totals
                    )
                return totals

            return builder.loop(0, steps, step, totals)

        zeros = [builder.constant(vector, 0)] * ((self.rows + unit.biased) * self.vectors)
        totals = builder.loop(0, len(self.taps), tap, zeros)
        if unit.biased:
            totals = [
                x - totals[i % self.vectors - self.vectors] for i, x in enumerate(totals[: -self.vectors])
            ]
        places = [
            builder.offset(c, vector, row * self.c_stride + j * vector.lanes)
            for row in range(self.rows)
            for j in range(self.vectors)
        ]

        def write(add: bool) -> None:
            for total, place in zip(totals, places):
                builder.store(total + builder.load(vector, place) if add else total, place)

        builder.branch(accumulate, lambda: write(True), lambda: write(False))

    def _tap_offsets(self, builder: Builder, index: Int) -> Sequence[Int]:
        if isinstance(index, int):
            return self.taps[index]
        table = Value(PTR, builder.module.data(np.array(self.taps, "<i8").tobytes()), builder)
        return [builder.load(I64, builder.offset(table, I64, 2 * index + side)) for side in range(2)]

    def _read(self, builder: Builder, pointer: Value) -> list[Value]:
        unit, dtype = self.unit, self.panel.dtype
        stored = load_vectors(builder, conversions.memory_type(dtype), pointer, self.panel.vectors)
        return [unit.words(x, dtype) for x in stored]

    def _update(
        self, builder: Builder, column: Value, words: Sequence[Value], totals: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Adds the outer product of a column of A and a row of B. One more row, of zeros, measures a bias."""
        unit, updated = self.unit, list(totals)
        for row in range(self.rows + unit.biased):
            place = builder.offset(column, unit.element, row * self.a_strides[0])
            word = builder.load(unit.word, place) if row < self.rows else builder.constant(unit.word, 0)
            for j, other in enumerate(words, row * self.vectors):
                updated[j] = unit.multiply_add(builder, builder.splat(word, other.lanes), other, totals[j])
        return tuple(updated)


class Registers(NamedTuple):
    """The block of the result that a micro-kernel holds."""

    rows: int
    vectors: int


def choose_registers(
    target: Target, unit: Unit, rows: int, columns: int, widths: Sequence[int] = range(1, 7)
) -> Registers:
    """The block that covers `rows` by `columns` with the least padding and the fewest loads."""
    needed = -(-columns // unit.lanes(target))

    def block(vectors: int) -> Registers:
        most = min((target.registers - vectors - 2) // vectors - unit.biased, 12)
        return Registers(-(-rows // -(-rows // most)), vectors)

    def cost(block: Registers) -> float:
        # Fewer than eight accumulators cannot hide the latency of a multiply-add.
        step = max(block.rows * block.vectors, 8) + (block.rows + block.vectors) / 4
        return -(-needed // block.vectors) * step / block.rows

    return min((block(vectors) for vectors in widths if 4 * vectors <= target.registers), key=cost)


def row_blocks(
    builder: Builder, start: Int, extent: Int, rows: int, body: Callable[[Int, int], None], usual: int = 0
) -> None:
    """Calls `body(first, height)` on blocks of at most `rows` from `start`, a multiple of it, to `extent`.

    Each height is a micro-kernel to compile, so a run-time remainder is made up of few of them: one for
    the `usual` extent, and two small ones.
    """
    smaller = [extent % rows] if isinstance(extent, int) else sorted({usual % rows, 2, 1}, reverse=True)
    for height in [rows, *(height for height in smaller if 0 < height < rows)]:
        stop = extent - (extent % rows if height == rows else (extent - start) % height)
        builder.loop(start, stop, lambda first: body(first, height), step=height)  # noqa: B023
        start = stop
