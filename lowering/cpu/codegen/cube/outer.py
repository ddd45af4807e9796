"""The product of two matrices as a sum of outer products: the loops around the micro-kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable

from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.cube import staging
from jtile.lowering.cpu.codegen.cube.blocking import PAGE, Blocking
from jtile.lowering.cpu.codegen.cube.microkernel import LINE, MicroKernel, Panel, row_blocks
from jtile.lowering.cpu.codegen.cube.staging import divides, piece, round_up
from jtile.lowering.cpu.codegen.cube.units import Unit
from jtile.lowering.cpu.codegen.packed import Packed
from jtile.lowering.cpu.codegen.tiles import Memory, Tile
from jtile.lowering.cpu.llvm import Int, Value, known, multiple_of

MOST_PAGES = 32


class OuterProduct:
    """Plans `[M, K] @ [K, N]`. The result needs room for `padded_columns` in each row."""

    def __init__(self, context: Context, unit: Unit, a: Tile, b: Tile) -> None:
        self.context, self.builder, self.unit, self.a, self.b = context, context.builder, unit, a, b
        self.plan = Blocking(context.target, unit, a, b)
        self.padded_columns = self.plan.padded_columns

    def emit(self, c: Memory) -> None:
        builder, plan, columns = self.builder, self.plan, self.b.box[1]

        def k_block(k: Int, extent: Int) -> None:
            a = self._stage_a(self.a.window((0, k), (self.a.shape[0], plan.depth), (self.a.box[0], extent)))

            def slab(first: Int) -> None:
                ahead = self._next_slab(k, first)
                if ahead and (lookahead := plan.lookahead(plan.staged)):
                    lookahead.visit(builder, ahead)

                def panel(n: Int) -> None:
                    box = extent, piece(builder, columns, n, plan.width)
                    b = self.b.window((k, n), (plan.depth, plan.width), box)
                    covered = k // plan.depth * plan.padded_columns + n if plan.moving else n - first
                    calls_before = covered // plan.width * plan.passes
                    self._panel(a, b, c.window((0, n), (c.shape[0], plan.width)), k, ahead, calls_before)

                builder.loop(first, builder.minimum(first + plan.slab, columns), panel, step=plan.width)

            builder.loop(0, columns if plan.slab < self.b.shape[1] else 1, slab, step=plan.slab)

        self._prefetch_first_slab()
        self._touch_next_pages()
        self._for_each_block(k_block)

    def _prefetch_first_slab(self) -> None:
        """A window at a run-time offset is seldom in the caches, and prefetches overlap its misses best."""
        builder, plan, source = self.builder, self.plan, self.plan.source
        if not isinstance(source, Memory) or isinstance(source.start, int) or source is plan.moving:
            return
        extents = list(map(builder.minimum, self.b.box, (plan.depth, plan.slab)))
        rows = source.window((), (plan.depth, plan.slab), extents).transpose(
            (1, 0) if plan.is_transposed else (0, 1)
        )

        def prefetch(row: Int) -> None:
            line = LINE // source.dtype.itemsize
            builder.loop(
                0, rows.box[1], lambda at: builder.prefetch(rows.address(builder, (row, at)), 2), step=line
            )

        builder.loop(0, rows.box[0], prefetch)

    def _touch_next_pages(self) -> None:
        """Asks for a line in each page of the next trip's window, so that their misses in the TLB overlap."""
        if window := self.plan.moving:
            builder, size = self.builder, window.dtype.itemsize
            span = sum((n - 1) * stride for n, stride in zip(window.shape, window.strides))
            start = window.next_address(builder)
            for offset in range(0, min(span, MOST_PAGES * PAGE // size), PAGE // size):
                builder.prefetch(builder.offset(start, window.element, offset), 2)

    def _for_each_block(self, k_block: Callable[[Int, Int], None]) -> None:
        """Calls `k_block(start, extent)` along K; at least once, since an empty K gives zeros."""
        builder, plan, depth = self.builder, self.plan, self.b.box[0]
        # A part of a word cannot be read in place, so it makes a block of its own.
        step = plan.direct.depth if plan.direct else 1
        if multiple_of(depth) % step == 0:
            stop = depth if plan.depth < self.b.shape[0] else 1
            builder.loop(
                0,
                builder.maximum(stop, 1),
                lambda k: k_block(k, piece(builder, depth, k, plan.depth)),
                step=plan.depth,
            )
            return
        whole = depth // step * step

        def block_or_rest(k: Int) -> None:
            extent = builder.select(
                builder.compare("<", k, whole), piece(builder, whole, k, plan.depth), depth - whole
            )
            k_block(builder.minimum(k, whole), known(extent))

        builder.loop(
            0, builder.maximum(round_up(whole, plan.depth) + depth - whole, 1), block_or_rest, step=plan.depth
        )

    def _next_slab(self, k: Int, first: Int) -> Value | None:
        """The start of the slab that follows; after the last one, that one again."""
        builder, plan, (depth, columns) = self.builder, self.plan, self.b.box
        if plan.moving:
            return plan.moving.next_address(builder)
        if plan.source is None:
            return None
        has_right = builder.compare("<", first + plan.slab, columns)
        has_below = builder.compare("<", k + plan.depth, depth)
        next_k = builder.select(has_below & ~has_right, k + plan.depth, k)
        next_n = builder.select(has_right, first + plan.slab, builder.select(has_below, 0, first))
        return plan.source.address(builder, (next_k, next_n))

    def _stage_a(self, a: Tile) -> Memory:
        """A block of A with one index for each word of K, and strides that count operands."""
        unit, context, lanes = self.unit, self.context, self.plan.lanes
        if isinstance(a, Memory) and staging.is_in_words(a, unit) and not self._is_worth_copying(a):
            rows = a
        elif staging.runs_along(a, 0) and a.shape[0] >= lanes // 2:
            words = context.allocate(
                (a.shape[1] // unit.group, round_up(a.shape[0], lanes)), unit.accumulator
            )
            staging.stage_columns(context, unit, a.transpose((1, 0)), words)
            strides = unit.group, words.strides[0] * unit.group
            return Memory(a.shape, unit.operand, a.box, 0, strides, words.base, words.buffer)
        else:
            rows = staging.stage_rows(context, unit, a)
        return rows.window((), a.shape, a.box, (1, unit.group))

    def _is_worth_copying(self, a: Memory) -> bool:
        """Rows that are whole pages apart compete for a few sets of the caches."""
        is_reused = self.plan.passes > 2 and self.padded_columns > 2 * self.plan.width
        return is_reused and a.strides[0] * a.dtype.itemsize % 1024 == 0

    def _panel(self, a: Memory, b: Tile, c: Memory, k: Int, ahead: Value | None, calls_before: Int) -> None:
        """Passes all rows of A over a panel: in place, staged beforehand, or staged by the first pass."""
        builder, unit, plan = self.builder, self.unit, self.plan
        direct, staged, (rows, vectors) = plan.direct, plan.staged, plan.block
        words = self.context.allocate((plan.depth // unit.group, plan.width), unit.accumulator)

        def multiply(panel: Panel, pointer: Value, first: Int, height: int, keeps: bool = False) -> None:
            lookahead, a_strides = plan.lookahead(panel), (a.strides[0], a.strides[1])
            per_call = lookahead.pace * plan.depth // panel.depth if lookahead else 0
            MicroKernel(unit, height, vectors, a_strides, panel, c.strides[0], keeps, lookahead).call(
                builder,
                a.address(builder, (first, 0)),
                pointer,
                c.address(builder, (first, 0)),
                steps=round_up(b.box[0], panel.depth) // panel.depth,
                accumulate=builder.compare(">", k, 0),
                kept=words.base,
                ahead=ahead,
                position=(calls_before + first // rows) * per_call,
            )

        def sweep(panel: Panel, pointer: Value, start: Int = 0) -> None:
            row_blocks(
                builder, start, a.box[0], rows, functools.partial(multiply, panel, pointer), a.shape[0]
            )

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
        is_whole = builder.compare("==", b.box[1], plan.width) & divides(builder, direct.depth, b.box[0])
        if plan.passes == 1 or plan.is_ready(direct):
            builder.branch(is_whole, lambda: sweep(direct, b.address(builder)), stage_and_sweep)
            return

        def stage_while_multiplying() -> list[Int]:
            multiply(direct, b.address(builder), 0, rows, keeps=True)
            return [rows]

        (done,) = builder.branch(
            is_whole & builder.compare(">=", a.box[0], rows), stage_while_multiplying, stage
        )
        sweep(staged, words.base, known(done))
