"""The product of a few rows with a matrix whose memory runs along K, as inner products.

The matrix is read once, where it lies, so nothing has to be transposed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.cube import staging
from jtile.lowering.cpu.codegen.cube.staging import even_share, piece, round_up
from jtile.lowering.cpu.codegen.cube.units import Unit
from jtile.lowering.cpu.codegen.nests import chunks
from jtile.lowering.cpu.codegen.tiles import Memory, Point, Tile
from jtile.lowering.cpu.llvm import Builder, Int, Value
from jtile.lowering.cpu.machine.target import Target

BLOCK_WORDS = 1024  # of K, so that a few columns of B stay in L1 while the rows of A pass over them


def suits(target: Target, rows: int, b: Tile) -> bool:
    """Whether adding up the lanes of every result costs less than transposing `b` would."""
    depth = b.shape[0]
    if not staging.runs_along(b, 0) or depth < target.lanes:
        return False
    return rows <= 4 or (rows <= min(depth // 24, 48) and b.cost <= 2)


class InnerProduct:
    """Plans `[M, K] @ [K, N]`. The result needs room for `padded_columns` in each row.

    Rows and columns beyond the box repeat the last one within it, so all blocks are alike.
    """

    def __init__(self, context: Context, unit: Unit, a: Tile, b: Tile) -> None:
        self.context, self.builder, self.unit, self.a, self.b = context, context.builder, unit, a, b
        target, (rows, depth) = context.target, a.shape
        self.vector = unit.word.of(unit.lanes(target))
        self.width = min(target.registers // 8, self.vector.lanes)
        self.height = rows if rows <= 6 else min((6, 5, 4), key=lambda height: -rows % height)
        self.passes = -(-rows // self.height)
        words = min(target.l2_bytes // 16 // rows, BLOCK_WORDS if self.passes > 1 else depth)
        self.depth = even_share(depth, words * unit.group, self.vector.lanes * unit.group)
        self.padded_columns = round_up(b.shape[1], self.width)

    def emit(self, c: Memory) -> None:
        builder, rows, (depth, columns) = self.builder, self.a.box[0], self.b.box

        def k_block(k: Int) -> None:
            extent = piece(builder, depth, k, self.depth)
            a = self.a.window((0, k), (self.a.shape[0], self.depth), (rows, extent))
            b = self.b.window((k, 0), (self.depth, self.b.shape[1]), (extent, columns))
            staged = staging.stage_rows(self.context, self.unit, a)

            def block(row: Int, column: Int) -> None:
                indices = [builder.minimum(row + i, rows - 1) for i in range(self.height)]
                places = [c.address(builder, (index, column)) for index in indices]
                sums = self._sums(
                    [staged.address(builder, (index, 0)) for index in indices], b, column, row // self.height
                )

                def added() -> list[Value]:
                    return [x + builder.load(x.type, place) for x, place in zip(sums, places)]

                for x, place in zip(builder.branch(builder.compare(">", k, 0), added, lambda: sums), places):
                    builder.store(x, place)

            def panel(column: Int) -> None:
                builder.loop(
                    0, rows if self.passes > 1 else 1, lambda row: block(row, column), step=self.height
                )

            builder.loop(0, columns, panel, step=self.width)

        # An empty K still takes one trip, which writes the zeros.
        builder.loop(
            0, builder.maximum(depth, 1) if self.depth < self.a.shape[1] else 1, k_block, step=self.depth
        )

    def _sums(self, rows: Sequence[Value], b: Tile, first: Int, turn: Int) -> list[Value]:
        """For each pointer to a row, its products with the columns from `first` on.

        The passes over these columns take turns at prefetching later ones.
        """
        builder, unit, vector = self.builder, self.unit, self.vector
        columns = [builder.minimum(first + j, b.box[1] - 1) for j in range(self.width)]
        share, lead = -(-self.width // self.passes), self.width * (2 if self.passes == 1 else 1)
        later = [first + lead + (turn * share + j) % self.width for j in range(share)]

        def step(k: Int, count: Int | None, *totals: Value) -> Sequence[Value]:
            for source, column in itertools.product(staging.sources(b)[:1], later):
                builder.prefetch(source.address(builder, (k, column)), locality=2)
            points = (Point((k, column), 0, vector.lanes * unit.group, count) for column in columns)
            right = [builder.bitcast(staging.read(builder, unit, b, at), vector) for at in points]
            left = (builder.load(vector, builder.offset(row, unit.element, k)) for row in rows)
            pairs = ((x, y) for x in left for y in right)
            return [unit.multiply_add(builder, x, y, total) for (x, y), total in zip(pairs, totals)]

        zeros = [builder.constant(vector, 0)] * (len(rows) * self.width)
        totals = chunks(builder, b.box[0], vector.lanes * unit.group, step, zeros)
        return [_sum_each(builder, totals[i : i + self.width]) for i in range(0, len(totals), self.width)]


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
