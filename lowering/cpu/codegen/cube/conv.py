"""Convolution as an implicit matrix product: weights times pixels, summed over the window's taps.

A band of the image is staged once, with its padding, and split into one *phase* for each remainder of the
stride. Its rows follow each other without gaps, so every tap reads the same run of pixels, only shifted.
The few results that straddle two rows are computed too, and lie outside the result's box.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.cube.microkernel import MicroKernel, Panel, choose_registers, row_blocks
from jtile.lowering.cpu.codegen.cube.staging import round_up, stage_columns
from jtile.lowering.cpu.codegen.cube.units import choose_unit, plain_unit
from jtile.lowering.cpu.codegen.nests import copy, nest, store
from jtile.lowering.cpu.codegen.ops import pointwise
from jtile.lowering.cpu.codegen.tiles import Box, Memory, Shape, Tile, nonempty
from jtile.lowering.cpu.llvm import Builder, Int, known


class Slide(NamedTuple):
    """How the window moves along one axis. `before` is the padding, and is negative to skip some input."""

    taps: int
    stride: int
    dilation: int
    before: Int

    @property
    def phases(self) -> int:
        return min(self.stride, (self.taps - 1) * self.dilation + 1)

    @property
    def halo(self) -> int:
        """How far the last tap lies from the first, within a phase."""
        return (self.taps - 1) * self.dilation // self.stride

    def covered(
        self, builder: Builder, phase: Int, start: Int, count: int, extent: Int
    ) -> tuple[Int, Int, Int]:
        """Of `count` places of a phase from `start` on, the range within the input, and where that begins."""
        origin = start * self.stride + phase - self.before
        low, high = (
            builder.minimum(builder.maximum(edge - origin + self.stride - 1, 0) // self.stride, count)
            for edge in (0, extent)
        )
        return known(low), known(high), known(origin + low * self.stride)


def emit_conv(
    context: Context,
    x: Tile,
    w: Tile,
    shape: Shape,
    box: Box,
    accumulator: np.dtype,
    slides: Sequence[Slide],
    groups: int,
) -> Memory:
    """NCHW by OIHW, in fresh scratch. Whatever lies outside either operand's box counts as 0."""
    if 0 in (*shape, *w.shape):
        return _zeros(context, shape, accumulator).within(box)
    plan = _Convolution(context, x, w, shape, box, accumulator, slides, groups)
    result = context.allocate((*shape[:2], plan.result_plane), accumulator)
    result = replace(result, shape=shape, box=box, strides=(*result.strides[:2], plan.pitch, 1))
    with context.scope(), context.builder.when(nonempty(context.builder, box)):
        plan.emit(result)
    return result


class _Convolution:
    def __init__(
        self,
        context: Context,
        x: Tile,
        w: Tile,
        shape: Shape,
        box: Box,
        accumulator: np.dtype,
        slides: Sequence[Slide],
        groups: int,
    ) -> None:
        self.context, self.builder, self.x, self.w, self.groups = context, context.builder, x, w, groups
        self.down, self.across = slides
        self.unit = unit = choose_unit(context.target, x.dtype, w.dtype, accumulator)
        if groups > 1 and w.shape[1] % unit.group:  # a word may not straddle two groups
            self.unit = unit = plain_unit(accumulator)
        self.lanes = unit.lanes(context.target)
        self.words = -(-w.shape[1] // unit.group)  # of input channels, in each group
        self.pitch = shape[3] + self.across.halo
        row_bytes = (
            self.down.phases * self.across.phases * groups * self.words * self.pitch * accumulator.itemsize
        )
        most_rows = max(context.target.l2_bytes // 2 // row_bytes - self.down.halo, 2 * self.down.halo, 1)
        self.band = math.ceil(shape[2] / math.ceil(shape[2] / most_rows))
        # Pixels are unaligned and come from L2, so narrow blocks are best if there are channels to fill them.
        outputs = shape[1] // groups
        widths = range(1, 4 if outputs >= 8 else 7)
        self.block = choose_registers(context.target, unit, outputs, self.band * self.pitch, widths)
        self.width = self.block.vectors * self.lanes
        self.result_plane = self._plane(shape[2])

    def _plane(self, rows: int) -> int:
        """Room for `rows` and for a last panel that overhangs them, in an odd number of vectors."""
        return (-(-(rows * self.pitch + self.across.halo + self.width) // self.lanes) | 1) * self.lanes

    def emit(self, result: Memory) -> None:
        builder, (images, _, height, _) = self.builder, result.box
        weights = self._stage_weights()
        plane = self._plane(
            self.band + self.down.halo + 1
        )  # staging a row writes zeros some way into the next
        planes = self.down.phases, self.across.phases, self.groups * self.words, plane
        staged = _zeros(self.context, planes, self.unit.accumulator)

        def band(image: Int, first: Int) -> None:
            self._stage_band(staged, image, first)
            pixels = builder.minimum(height - first, self.band) * self.pitch - self.across.halo
            part = result.transpose((1, 2, 3), (image, 0, first))
            builder.loop(0, self.groups, lambda group: self._multiply(weights, staged, part, group, pixels))

        builder.loop(
            0, images, lambda image: builder.loop(0, height, lambda first: band(image, first), step=self.band)
        )

    def _stage_weights(self) -> Memory:
        """The weights as `[O, rows, columns, I]`, with whole words along I."""
        context, unit, w = self.context, self.unit, self.w.transpose((0, 2, 3, 1))
        if isinstance(w, Memory) and w.box[1:] == w.shape[1:] and w.dtype == unit.accumulator:
            return w
        shape = (*w.shape[:3], self.words * unit.group)
        staged = (context.allocate if w.box[1:] == shape[1:] else partial(_zeros, context))(
            shape, unit.operand
        )
        store(context, staged.window((), w.shape, w.box), pointwise.convert(context, w, unit.operand))
        return staged

    def _stage_band(self, staged: Memory, image: Int, first: Int) -> None:
        """Every band has the same padding at its sides, so only rows above and below the image need zeros."""
        context, builder, (_, channels, height, width) = self.context, self.builder, self.x.box
        count = self.band + self.down.halo
        columns = min(self.pitch, -(-self.x.shape[3] // self.across.stride))
        zero = pointwise.constant(context, 0, staged.dtype)

        def phase(index: tuple[Int, ...]) -> None:
            top, bottom, y = self.down.covered(builder, index[0], first, count, height)
            left, right, x = self.across.covered(builder, index[1], 0, self.pitch, width)
            planes = staged.transpose((2, 3), index)

            def row(i: Int) -> None:
                pixels = self.x.transpose((1, 3), (image, 0, y + (i - top) * self.down.stride, x))
                pixels = pixels.window(
                    (), (self.x.shape[1], columns), (channels, right - left), (1, self.across.stride)
                )
                words = planes.window(
                    (0, i * self.pitch + left), (planes.shape[0], round_up(columns, self.lanes))
                )
                stage_columns(context, self.unit, pixels, words)

            builder.loop(top, bottom, row)
            for start, stop in ((0, top), (bottom, count)):
                blank = planes.window(
                    (0, start * self.pitch), planes.shape, (planes.shape[0], (stop - start) * self.pitch)
                )
                store(context, blank, zero.broadcast(blank.shape, blank.box))

        nest(builder, staged.shape[:2], phase)

    def _multiply(self, weights: Memory, staged: Memory, result: Memory, group: Int, pixels: Int) -> None:
        builder, unit, outputs = self.builder, self.unit, result.shape[0] // self.groups
        taps = []
        for i, j in itertools.product(range(self.down.taps), range(self.across.taps)):
            (y, y_phase), (x, x_phase) = (
                divmod(tap * slide.dilation, slide.stride)
                for tap, slide in ((i, self.down), (j, self.across))
            )
            shift = y_phase * staged.strides[0] + x_phase * staged.strides[1] + y * self.pitch + x
            taps.append((i * weights.strides[1] + j * weights.strides[2], shift * unit.group))
        a_strides = weights.strides[0], weights.strides[3] * unit.group
        panel = Panel.staged(unit, self.lanes, self.width, staged.strides[2])
        first_output, valid = group * outputs, result.box[0]
        valid = (
            outputs
            if valid == result.shape[0]
            else builder.maximum(builder.minimum(valid - first_output, outputs), 0)
        )

        def block(pixel: Int, row: Int, height: int) -> None:
            kernel = MicroKernel(
                unit, height, self.block.vectors, a_strides, panel, result.strides[0], taps=tuple(taps)
            )
            a = weights.address(builder, (first_output + row,))
            b = staged.address(builder, (0, 0, group * self.words, pixel))
            kernel.call(builder, a, b, result.address(builder, (first_output + row, 0, pixel)), self.words)

        builder.loop(
            0,
            pixels,
            lambda pixel: row_blocks(builder, 0, valid, self.block.rows, partial(block, pixel)),
            step=self.width,
        )


def _zeros(context: Context, shape: Sequence[int], dtype: np.dtype) -> Memory:
    return copy(context, pointwise.constant(context, 0, dtype).broadcast(shape))
