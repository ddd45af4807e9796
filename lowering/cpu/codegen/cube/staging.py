"""Copies of lazy matrices in the form that a unit multiplies. K is padded to whole words with zeros."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from jtile.lowering.cpu.codegen import conversions
from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.cube.units import Unit
from jtile.lowering.cpu.codegen.nests import chunks, power_of_two_above
from jtile.lowering.cpu.codegen.packed import Packed, concatenate
from jtile.lowering.cpu.codegen.tiles import Memory, Point, Tile
from jtile.lowering.cpu.codegen.transposes import copy_transposed, transpose_block
from jtile.lowering.cpu.llvm import I64, PTR, VOID, Builder, Int, Value, multiple_of

Size = TypeVar("Size", int, Value, Int)


def round_up(n: Size, multiple: int) -> Size:
    return (n + (multiple - 1)) // multiple * multiple


def even_share(total: int, most: int, multiple: int) -> int:
    """The size of equal parts of `total`, as few as `most` allows, rounded up to `multiple`."""
    return round_up(math.ceil(total / math.ceil(total / most)), multiple)


def piece(builder: Builder, extent: Int, start: Int, size: int) -> Int:
    """How much of `extent` lies in the `size` places from `start`, a multiple of it, on."""
    if isinstance(extent, int) and extent > 0 and extent % size == 0:
        return size
    return builder.minimum(extent - start, size)


def divides(builder: Builder, divisor: int, extent: Int) -> Value:
    if multiple_of(extent) % divisor == 0:
        return builder.value(True)
    return builder.compare("==", extent % divisor, 0)


def sources(tile: Tile) -> list[Memory | Packed]:
    """The memory that a lazy matrix reads point by point."""
    found: list[Memory | Packed] = []

    def note(leaf: Tile) -> Tile:
        if isinstance(leaf, Packed) or (isinstance(leaf, Memory) and not _is_broadcast(leaf)):
            found.append(leaf)
        return leaf

    tile.map_leaves(note)
    return found


def _is_broadcast(memory: Memory) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(memory.shape, memory.strides))


def runs_along(tile: Tile, axis: int) -> bool:
    """Whether a matrix's elements are closer together along `axis` than across it."""
    for source in sources(tile):
        if isinstance(source, Packed):
            return source.column.strides[axis] != 0
        along, across = abs(source.strides[axis]), abs(source.strides[1 - axis])
        return tile.shape[axis] > 1 and (along < across or tile.shape[1 - axis] == 1)
    return axis == 1


def is_in_words(tile: Tile, unit: Unit) -> bool:
    """Whether the rows of `[X, K]` already are sequences of whole words."""
    if not isinstance(tile, Memory) or tile.dtype != unit.operand:
        return False
    return tile.strides[1] == 1 and multiple_of(tile.box[1]) % unit.group == 0


def read(builder: Builder, unit: Unit, tile: Tile, point: Point) -> Value:
    """The operands at `point`, with zeros in its unused lanes."""
    operands = unit.operands(tile.at(builder, point), tile.dtype)
    if point.count is None:
        return operands
    return builder.select(builder.first_lanes(point.count, point.lanes), operands, 0)


def stage_rows(context: Context, unit: Unit, tile: Tile) -> Memory:
    """`[X, K]` row by row, each padded with zeros to a whole vector."""
    builder, (rows, depth) = context.builder, tile.shape
    full = unit.lanes(context.target) * unit.group
    lanes = min(full, power_of_two_above(max(depth, unit.group)))
    # An odd number of vectors in a row spreads the rows over the cache's sets.
    staged = context.allocate((rows, (-(-depth // lanes) | 1) * lanes), unit.operand, tile.box)

    def copy(row: Int, k: Int, count: Int | None) -> None:
        builder.store(
            read(builder, unit, tile, Point((row, k), 1, lanes, count)), staged.address(builder, (row, k))
        )

    builder.loop(0, tile.box[0], lambda row: chunks(builder, tile.box[1], lanes, lambda *at: copy(row, *at)))
    return staged


def stage_columns(context: Context, unit: Unit, tile: Tile, words: Memory) -> None:
    """Writes `[K, X]` to `words`, of `[K / group, X]` and whole vectors, reading the way its memory runs."""
    builder, lanes, (depth, width) = context.builder, unit.lanes(context.target), tile.box
    steps = round_up(depth, unit.group) // unit.group
    if width != words.shape[1]:
        # What is multiplied beyond the box is never used, but stale denormals there would be slow.
        zero, start = builder.constant(unit.word.of(lanes), 0), width // lanes * lanes

        def clear(step: Int) -> None:
            builder.loop(
                start,
                words.shape[1],
                lambda x: builder.store(zero, words.address(builder, (step, x))),
                step=lanes,
            )

        builder.loop(0, steps, clear)
    if runs_along(tile, 0) and tile.shape[0] >= lanes:
        with context.scope():
            _transpose_words(context, unit, tile.transpose((1, 0)), words, steps)
        return

    def copy(step: Int, x: Int, count: Int | None) -> None:
        rows = [
            _row(builder, unit, tile, step * unit.group, i, Point((x,), 1, lanes, count))
            for i in range(unit.group)
        ]
        builder.store(interleave(builder, rows), words.address(builder, (step, x)))

    builder.loop(0, steps, lambda step: chunks(builder, width, lanes, lambda *at: copy(step, *at)))


def interleave(builder: Builder, rows: list[Value]) -> Value:
    """Words of one operand from each of `rows`."""
    lanes = rows[0].lanes
    order = [row * lanes + lane for lane in range(lanes) for row in range(len(rows))]
    return builder.shuffle(concatenate(builder, rows), None, order)


def _row(builder: Builder, unit: Unit, tile: Tile, first: Int, i: int, columns: Point) -> Value:
    """Part of row `first + i`, or zeros if that lies beyond the box. `first` lies within it."""
    depth = tile.box[0]
    if i == 0 or multiple_of(depth) % unit.group == 0:
        return read(builder, unit, tile, replace(columns, index=(first + i, *columns.index)))
    last = replace(columns, index=(builder.minimum(first + i, depth - 1), *columns.index))
    return builder.select(builder.compare("<", first + i, depth), read(builder, unit, tile, last), 0)


def _transpose_words(context: Context, unit: Unit, tile: Tile, words: Memory, steps: Int) -> None:
    """`tile` is `[X, K]`. Whole blocks of plain memory take a short cut."""
    builder, lanes = context.builder, unit.lanes(context.target)

    def any_shape() -> None:
        in_place = isinstance(tile, Memory) and is_in_words(tile, unit) and tile.strides[0] % unit.group == 0
        rows = tile if isinstance(tile, Memory) and in_place else stage_rows(context, unit, tile)
        pointers, strides = (
            (words.address(builder), rows.address(builder)),
            (words.strides[0], rows.strides[0] // unit.group),
        )
        copy_transposed(builder, unit.word, *pointers, *strides, steps, tile.box[0])

    if not isinstance(tile, Memory) or tile.strides[1] != 1:
        any_shape()
        return
    key = unit, tile.dtype, tile.strides[0], words.strides[0]

    def whole_blocks() -> None:
        name = builder.module.internal(
            key, VOID, [PTR, PTR, I64, I64], functools.partial(_transpose_blocks, *key)
        )
        builder.call(
            name,
            VOID,
            tile.address(builder),
            words.address(builder),
            *map(builder.value, (tile.box[0], steps)),
        )

    is_whole = divides(builder, lanes, tile.box[0]) & divides(builder, lanes * unit.group, tile.box[1])
    builder.branch(is_whole, whole_blocks, any_shape)


def _transpose_blocks(
    unit: Unit,
    dtype: np.dtype,
    stride: int,
    pitch: int,
    builder: Builder,
    source: Value,
    words: Value,
    rows: Value,
    steps: Value,
) -> None:
    lanes = unit.lanes(builder.target)
    stored = conversions.memory_type(dtype).of(lanes * unit.group)

    def block(row: Int, step: Int) -> None:
        corner = builder.offset(source, stored, row * stride + step * unit.group)
        lines = [builder.load(stored, builder.offset(corner, stored, i * stride)) for i in range(lanes)]
        corner = builder.offset(words, unit.word, step * pitch + row)
        for i, line in enumerate(transpose_block(builder, [unit.words(line, dtype) for line in lines])):
            builder.store(line, builder.offset(corner, unit.word, i * pitch))

    builder.loop(
        0, rows, lambda row: builder.loop(0, steps, functools.partial(block, row), step=lanes), step=lanes
    )
