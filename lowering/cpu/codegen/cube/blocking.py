"""How a sum of outer products is cut up for the caches.

K is cut into blocks, and each block of B into slabs of a few panels. A panel is one micro-kernel wide and
stays in L1 while the rows of A pass over it. Meanwhile the next slab is prefetched, in the order in which
it lies in memory, so B streams from DRAM behind the arithmetic whatever its layout.
"""

from __future__ import annotations

import math

from jtile.lowering.cpu.codegen.cube import staging
from jtile.lowering.cpu.codegen.cube.microkernel import LINE, Lookahead, Panel, choose_registers
from jtile.lowering.cpu.codegen.cube.staging import even_share, round_up
from jtile.lowering.cpu.codegen.cube.units import Unit
from jtile.lowering.cpu.codegen.nests import power_of_two_above
from jtile.lowering.cpu.codegen.packed import Packed
from jtile.lowering.cpu.codegen.tiles import Memory, Tile
from jtile.lowering.cpu.machine.target import Target

PAGE = 4096
BLOCK_WORDS = 128  # of K: enough to hide a micro-kernel's start and end, while a panel still fits L1
MOST_LINES = 8  # that one step of a micro-kernel prefetches for the next trip
FEW_ROWS = 4  # with no more rows of A, the memory sets the pace even where B is packed


class Blocking:
    """The sizes for `a @ b`: `depth` of K in a block, `slab` columns of it, `width` in a panel."""

    def __init__(self, target: Target, unit: Unit, a: Tile, b: Tile) -> None:
        rows = a.shape[0]
        self.unit, self.lanes, self.b = unit, unit.lanes(target), b
        self.source = next(iter(staging.sources(b)), None)
        self.is_transposed = staging.runs_along(b, 0)
        depth, columns = b.shape
        # Other widths would straddle packed panels, or the cache lines of an operand that streams.
        usual = target.registers // 8
        is_fixed = isinstance(b, Packed) or columns > 4 * usual * self.lanes
        widths = [min(usual, power_of_two_above(-(-columns // self.lanes)))] if is_fixed else range(1, 7)
        self.block = choose_registers(target, unit, rows, columns, widths)
        self.width = self.block.vectors * self.lanes
        self.staged = Panel.staged(unit, self.lanes, self.width, self.width)
        self.passes = -(-rows // self.block.rows)
        self.direct = self._direct_panel()
        self.is_one_stream = (
            isinstance(b, Packed) and self.direct is not None and rows <= FEW_ROWS and self.width >= b.panel
        )
        most_depth, most_columns = self._limits()
        self.depth = even_share(depth, most_depth, min(most_depth, self.lanes * unit.group))
        self.slab = even_share(columns, max(most_columns, self.width), self.width)
        self.padded_columns = round_up(columns, self.width)
        self.is_one_slab = self.depth >= depth and self.slab >= columns
        # A window that the next trip of a loop replaces has been prefetched by the last, and is to be again.
        sources = [self.source, *(staging.sources(a) if self.is_one_slab else ())]
        self.moving = next((x for x in sources if isinstance(x, Memory) and x.ahead is not None), None)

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

    def _limits(self) -> tuple[int, int]:
        """The most rows and columns of B in a slab."""
        source, depth = self.source, BLOCK_WORDS * self.unit.group
        if source is None or self.is_transposed:
            return depth, self.width
        if isinstance(source, Packed):
            return (32 * depth if self.is_one_stream else depth), source.panel
        size, columns = source.dtype.itemsize, self.b.shape[1]
        if self.passes == 1 and columns * size >= PAGE:
            return 8, columns  # with so little arithmetic only whole pages, a few at a time, keep DRAM busy
        # Each row may be a page of its own, and all may fall into the same sets of L2. Short runs of
        # them waste bandwidth, which matters the more the fewer passes there are.
        is_hungry = self.passes <= 3 and columns * size > PAGE // 4
        return min(depth, 64 if is_hungry else 128), PAGE // 2 // size

    def lookahead(self, panel: Panel) -> Lookahead | None:
        """What the micro-kernels that read `panel` must prefetch to cover a slab between them."""
        if self.moving:
            return self._next_window(self.moving, panel)
        source = self.source
        if source is None or self.is_one_stream or self.is_one_slab:
            return None  # the hardware prefetches a single long stream best by itself
        size = source.dtype.itemsize
        across, along = (self.slab, self.depth) if self.is_transposed else (self.depth, self.slab)
        steps = self.slab // self.width * self.passes * self.depth // panel.depth
        if isinstance(source, Packed):
            pace = math.ceil(across * along * size / steps)
            return Lookahead(round_up(across * source.panel * size, LINE), source.panel_stride * size, pace)
        run, stride = round_up(along * size, LINE), source.strides[self.is_transposed] * size
        run += LINE if stride % LINE else 0
        pace = math.ceil(across * run / steps)
        if not run < PAGE <= stride:
            return Lookahead(run, stride, pace)
        if pace >= LINE:  # prefetches come in quick succession anyway
            return Lookahead(run, stride, pace, together=8)
        return Lookahead(run, stride, pace, visited_runs=across)

    def _next_window(self, window: Memory, panel: Panel) -> Lookahead:
        """What they must prefetch to cover the next trip's `window` in the course of the whole product."""
        size, across = window.dtype.itemsize, int(staging.runs_along(window, 0))
        run, stride = window.shape[1 - across] * size, window.strides[across] * size
        calls = -(-self.b.shape[0] // self.depth) * self.padded_columns // self.width * self.passes
        pace = math.ceil(window.shape[across] * run * panel.depth / (calls * self.depth))
        return Lookahead(run, stride, min(pace, MOST_LINES * LINE))

    def is_ready(self, panel: Panel) -> bool:
        """Whether a staged copy would be no better than `panel`: words close together, seldom converted."""
        is_words = all(vector == tuple(range(vector[0], vector[0] + len(vector))) for vector in panel.vectors)
        is_close = panel.stride * panel.dtype.itemsize <= 8 * LINE
        return is_words and is_close and (panel.dtype == self.unit.operand or self.passes <= 3)
