"""The product of a few rows with a matrix whose memory runs along K, as inner products.

The matrix is read once, where it lies, so nothing has to be transposed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jtile.lowering.cpu.context import Context
from jtile.lowering.cpu.cube import staging
from jtile.lowering.cpu.cube.units import Unit
from jtile.lowering.cpu.llvm import Builder, Int, Value
from jtile.lowering.cpu.nests import chunks
from jtile.lowering.cpu.tiles import Memory, Point, Tile

MAX_ROWS = 4


class InnerProduct:
    """Plans `[M, K] @ [K, N]`. The result needs room for `padded_columns` in each row."""

    def __init__(self, context: Context, unit: Unit, a: Tile, b: Tile) -> None:
        self.context, self.builder, self.unit, self.a, self.b = context, context.builder, unit, a, b
        self.width = min(context.target.registers // 8, unit.lanes(context.target))
        self.padded_columns = -(-b.shape[1] // self.width) * self.width

    def emit(self, c: Memory) -> None:
        builder, unit, (rows, depth), extent = self.builder, self.unit, self.a.box, self.b.box[1]
        vector = unit.word.of(unit.lanes(builder.target))
        staged = staging.stage_rows(self.context, unit, self.a)
        # Rows and columns beyond the box repeat the last one within it.
        starts = [
            staged.address(builder, (builder.minimum(row, rows - 1), 0)) for row in range(self.a.shape[0])
        ]
        sources = staging.sources(self.b)[:1]

        def block(first: Int) -> None:
            columns = [builder.minimum(first + j, extent - 1) for j in range(self.width)]

            def step(k: Int, count: Int | None, *totals: Value) -> Sequence[Value]:
                for source, j in itertools.product(sources, range(self.width)):
                    builder.prefetch(source.address(builder, (k, first + j + 2 * self.width)), locality=2)
                points = (Point((k, column), 0, vector.lanes * unit.group, count) for column in columns)
                right = [builder.bitcast(staging.read(builder, unit, self.b, at), vector) for at in points]
                left = [builder.load(vector, builder.offset(start, unit.element, k)) for start in starts]
                pairs = zip(itertools.product(left, right), totals)
                return [unit.multiply_add(builder, x, y, total) for (x, y), total in pairs]

            zeros = [builder.constant(vector, 0)] * (len(starts) * self.width)
            totals = chunks(builder, depth, vector.lanes * unit.group, step, zeros)
            for row in range(len(starts)):
                sums = _sum_each(builder, totals[row * self.width : (row + 1) * self.width])
                builder.store(sums, c.address(builder, (row, first)))

        builder.loop(0, extent, block, step=self.width)


def _sum_each(builder: Builder, vectors: Sequence[Value]) -> Value:
    """One lane per vector, with the sum of its lanes. Each round halves a vector's share of the lanes."""
    count, share = len(vectors), vectors[0].lanes
    while share > 1:
        pairs = zip(vectors[::2], vectors[1::2]) if len(vectors) > 1 else [(vectors[0], None)]
        lanes = range(min(count * share, 2 * vectors[0].lanes))
        halves = [[lane for lane in lanes if (lane % share < share // 2) == low] for low in (True, False)]
        vectors = [builder.shuffle(x, y, halves[0]) + builder.shuffle(x, y, halves[1]) for x, y in pairs]
        share //= 2
    return vectors[0]
