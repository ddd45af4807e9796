"""The product of two matrices as a sum of outer products, blocked for the caches.

K is cut into blocks, and each block of B into slabs of a few panels. A panel is one micro-kernel wide and
stays in L1 while the rows of A pass over it. Meanwhile the next slab is prefetched, in the order in which
it lies in memory, so B streams from DRAM behind the arithmetic whatever its layout.
"""

from __future__ import annotations

import functools
import math

from jtile.lowering.cpu.context import Context
from jtile.lowering.cpu.cube import staging
from jtile.lowering.cpu.cube.microkernel import (
    LINE,
    Lookahead,
    MicroKernel,
    Panel,
    choose_registers,
    row_blocks,
)
from jtile.lowering.cpu.cube.staging import round_up
from jtile.lowering.cpu.cube.units import Unit
from jtile.lowering.cpu.llvm import Builder, Int, Value, known, multiple_of
from jtile.lowering.cpu.packed import Packed
from jtile.lowering.cpu.tiles import Memory, Tile

BLOCK_WORDS = 128  # of K: enough to hide a micro-kernel's start and end, while a panel still fits L1
BLOCK_ROWS = 128  # of a row-major B, where each may be in a page of its own and compete for the same sets
SLAB_BYTES = 1024  # of each row of B: shorter runs waste DRAM's bandwidth, and longer ones crowd L2


class OuterProduct:
    """Plans `[M, K] @ [K, N]`. The result needs room for `padded_columns` in each row."""

    def __init__(self, context: Context, unit: Unit, a: Tile, b: Tile) -> None:
        self.context, self.builder, self.unit, self.a, self.b = context, context.builder, unit, a, b
        (rows, depth), columns = a.shape, b.shape[1]
        self.lanes = unit.lanes(context.target)
        widths = (1, 2, 4) if isinstance(b, Packed) else range(1, 7)
        self.block = choose_registers(self.builder, unit, rows, columns, widths)
        self.width = self.block.vectors * self.lanes
        self.passes = -(-rows // self.block.rows)
        self.source = next(iter(staging.sources(b)), None)
        self.direct = self._direct_panel()
        panels = -(-columns // self.width)
        most_depth, most_panels = self._slab_limits()
        self.depth = _even_share(depth, most_depth, min(most_depth, self.lanes * unit.group))
        self.slab = _even_share(panels, most_panels, 1) * self.width
        self.padded_columns = panels * self.width

    def _direct_panel(self) -> Panel | None:
        """How a micro-kernel can read B where it lies."""
        b, unit = self.b, self.unit
        if b.shape[1] < self.width:
            return None
        if isinstance(b, Memory) and b.strides[1] == 1:
            return Panel.of(
                unit, self.lanes, self.width, b.dtype, unit.group, lambda k, n: k * b.strides[0] + n
            )
        if isinstance(b, Packed) and (b.row.strides, b.column.strides) == ((1, 0), (0, 1)):
            depth = max(unit.group, b.group)
            if b.is_aligned((), depth, self.width):
                return Panel.of(unit, self.lanes, self.width, b.dtype, depth, b.place)
        return None

    def _slab_limits(self) -> tuple[int, int]:
        depth = BLOCK_WORDS * self.unit.group
        if not isinstance(self.source, Memory) or staging.runs_along(self.b, 0):
            return depth, 1
        row_bytes = self.b.shape[1] * self.source.dtype.itemsize
        if self.passes == 1 and self.direct and row_bytes >= 4096:
            # With so little arithmetic only whole pages, read a few at a time, keep DRAM busy.
            return 8, self.b.shape[1]
        return min(depth, BLOCK_ROWS), max(SLAB_BYTES // (self.width * self.source.dtype.itemsize), 1)

    def _lookahead(self, panel: Panel) -> Lookahead | None:
        source = self.source
        if source is None or (self.depth >= self.b.shape[0] and self.slab >= self.b.shape[1]):
            return None
        size, is_transposed = source.dtype.itemsize, staging.runs_along(self.b, 0)
        across, along = (self.slab, self.depth) if is_transposed else (self.depth, self.slab)
        if isinstance(source, Packed):
            run, stride = across * source.panel * size, source.panel_stride * size
            total = across * along * size
        else:
            run, stride = along * size, source.strides[is_transposed] * size
            run += LINE if stride % LINE and stride > run else 0
            total = across * run
        steps = self.slab // self.width * self.passes * self.depth // panel.depth
        return Lookahead(run, stride, -(-total // max(steps, 1)))

    def emit(self, c: Memory) -> None:
        builder, (_, depth), columns = self.builder, self.a.box, self.b.box[1]

        def k_block(k: Int) -> None:
            extent = _piece(builder, depth, k, self.depth)
            a = self.a.window((0, k), (self.a.shape[0], self.depth), (self.a.box[0], extent))
            words = self._stage_a(a)

            def slab(first: Int) -> None:
                ahead = self._next_slab(k, first)
                stop = builder.minimum(first + self.slab, columns) if self.slab < self.b.shape[1] else columns

                def panel(n: Int) -> None:
                    b = self.b.window(
                        (k, n), (self.depth, self.width), (extent, _piece(builder, columns, n, self.width))
                    )
                    calls_before = (n - first) // self.width * self.passes
                    self._panel(words, b, c.window((0, n), (c.shape[0], self.width)), k, ahead, calls_before)

                builder.loop(first, stop, panel, step=self.width)

            builder.loop(0, columns if self.slab < self.b.shape[1] else 1, slab, step=self.slab)

        # An empty K still takes one trip, which writes the zeros.
        builder.loop(
            0, builder.maximum(depth, 1) if self.depth < self.a.shape[1] else 1, k_block, step=self.depth
        )

    def _next_slab(self, k: Int, first: Int) -> Value | None:
        """The start of the slab that follows; after the last one, that one again."""
        builder, (depth, columns) = self.builder, self.b.box
        if self.source is None:
            return None
        wraps = builder.compare(">=", first + self.slab, columns)
        next_k = builder.select(wraps & builder.compare("<", k + self.depth, depth), k + self.depth, k)
        next_n = builder.select(
            wraps, builder.select(builder.compare("==", next_k, k), first, 0), first + self.slab
        )
        return self.source.address(builder, (next_k, next_n))

    def _stage_a(self, a: Tile) -> Memory:
        """A block of A as `[M, K / group]` words, with strides that count operands."""
        unit, context = self.unit, self.context
        if isinstance(a, Memory) and staging.is_in_words(a, unit) and not self._is_worth_copying(a):
            rows = a
        elif staging.runs_along(a, 0) and a.shape[0] >= self.lanes // 2:
            words = context.allocate(
                (self.depth // unit.group, round_up(a.shape[0], self.lanes)), unit.accumulator
            )
            staging.stage_columns(context, unit, a.transpose((1, 0)), words)
            strides = unit.group, words.strides[0] * unit.group
            return Memory(a.shape, unit.operand, a.box, 0, strides, words.base, words.buffer)
        else:
            rows = staging.stage_rows(context, unit, a)
        return rows.window((), a.shape, a.box, (1, unit.group))

    def _is_worth_copying(self, a: Memory) -> bool:
        """Rows that are whole pages apart compete for a few sets of the caches."""
        return (
            a.strides[0] * a.dtype.itemsize % 1024 == 0
            and self.passes > 2
            and self.padded_columns > 2 * self.width
        )

    def _panel(self, a: Memory, b: Tile, c: Memory, k: Int, ahead: Value | None, calls_before: Int) -> None:
        builder, unit, direct, rows = self.builder, self.unit, self.direct, self.block.rows
        staged = Panel.staged(unit, self.lanes, self.width, self.width)
        words = self.context.allocate((self.depth // unit.group, self.width), unit.accumulator)

        def multiply(panel: Panel, pointer: Value, first: Int, height: int, keeps: bool = False) -> None:
            lookahead = self._lookahead(panel)
            a_strides = a.strides[0], a.strides[1]
            kernel = MicroKernel(
                unit, height, self.block.vectors, a_strides, panel, c.strides[0], keeps, lookahead
            )
            position = (calls_before + first // rows) * (
                lookahead.pace * self.depth // panel.depth if lookahead else 0
            )
            kernel.call(
                builder,
                a.address(builder, (first, 0)),
                pointer,
                c.address(builder, (first, 0)),
                round_up(b.box[0], panel.depth) // panel.depth,
                builder.compare(">", k, 0),
                words.base,
                ahead,
                position,
            )

        def sweep(panel: Panel, pointer: Value, start: Int = 0) -> None:
            row_blocks(builder, start, a.box[0], rows, functools.partial(multiply, panel, pointer))

        def stage() -> list[Int]:
            staging.stage_columns(self.context, unit, b, words)
            return [0]

        def stage_and_sweep() -> None:
            stage()
            sweep(staged, words.base)

        if direct is None:
            stage_and_sweep()
            return
        assert isinstance(b, Memory | Packed)
        is_whole = builder.compare("==", b.box[1], self.width) & _divides(builder, direct.depth, b.box[0])
        if self.passes == 1 or self._is_ready(direct):
            builder.branch(is_whole, lambda: sweep(direct, b.address(builder)), stage_and_sweep)
            return

        def stage_while_multiplying() -> list[Int]:
            multiply(direct, b.address(builder), 0, rows, keeps=True)
            return [rows]

        (done,) = builder.branch(
            is_whole & builder.compare(">=", a.box[0], rows), stage_while_multiplying, stage
        )
        sweep(staged, words.base, known(done))

    def _is_ready(self, panel: Panel) -> bool:
        """Whether a staged copy would be no better: whole words, close together."""
        is_words = all(
            list(vector) == list(range(vector[0], vector[0] + len(vector))) for vector in panel.vectors
        )
        is_close = panel.stride * panel.dtype.itemsize <= 8 * LINE
        return panel.dtype == self.unit.operand and is_words and is_close


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size of equal parts of `total`, as few as `most` allows, rounded up to `multiple`."""
    return math.ceil(total / math.ceil(total / most) / multiple) * multiple


def _piece(builder: Builder, extent: Int, start: Int, size: int) -> Int:
    """How much of `extent` lies in the `size` places from `start`, a multiple of it, on."""
    if isinstance(extent, int) and extent > 0 and extent % size == 0:
        return size
    return builder.minimum(extent - start, size)


def _divides(builder: Builder, divisor: int, extent: Int) -> Value:
    return (
        builder.value(True)
        if multiple_of(extent) % divisor == 0
        else builder.compare("==", extent % divisor, 0)
    )
