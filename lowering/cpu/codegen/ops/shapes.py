"""Operations that move elements without computing on them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.nests import copy, store
from jtile.lowering.cpu.codegen.tiles import Box, Deferred, Memory, Reindexing, Shape, Tile, leaves
from jtile.lowering.cpu.llvm import Builder, Int, known
from jtile.primitives.errors import ShapeError
from jtile.primitives.types import replaced


def reshape(context: Context, x: Tile, shape: Shape, box: Box) -> Tile:
    """`x` with new strides if its leaves allow, and otherwise a copy."""
    if (how := regrouping(x, shape, box)) is None:
        return reshape(context, copy(context, x), shape, box)
    return x.reindex(how)


def regrouping(x: Tile, shape: Shape, box: Box) -> Reindexing | None:
    """The reshape of `x` as a change of strides, if it is one."""
    if not x.size:
        return Reindexing(shape, box, (None,) * len(shape))
    strides = [leaf.strides for leaf in leaves(x)]
    runs: list[tuple[int, int]] = []  # the size and innermost axis of each contiguous run of axes
    for axis, size in enumerate(x.shape):
        if size > 1:
            joins = runs and all(each[runs[-1][1]] == each[axis] * size for each in strides)
            runs.append((size * runs.pop()[0] if joins else size, axis))
    moves: list[tuple[int, int] | None] = []
    step = 1
    for size in reversed(shape):
        moves.append((runs[-1][1], step) if size > 1 else None)
        if size > 1:
            step *= size
            if runs[-1][0] % step:
                return None
            if runs[-1][0] == step:
                runs, step = runs[:-1], 1
    return Reindexing(shape, box, tuple(reversed(moves)))


def flip(x: Tile, axes: Sequence[int]) -> Tile:
    """Reverses the box along `axes`."""
    return strided(x, [-1 if axis in axes else 1 for axis in range(len(x.shape))], x.shape, x.box)


def strided(x: Tile, steps: Sequence[int], shape: Shape, box: Box) -> Tile:
    """Every `step`-th element of each axis. A negative step starts from the end of the box."""
    return x.window([extent - 1 if step < 0 else 0 for extent, step in zip(x.box, steps)], shape, box, steps)


def store_window(
    context: Context, destination: Memory, x: Tile, offsets: Sequence[Int], steps: Sequence[int] | None = None
) -> None:
    """Writes the box of `x` from `offsets` on, as far as the destination's box reaches."""
    builder, steps = context.builder, steps or [1] * len(offsets)
    room = (
        builder.maximum(extent - at + step - 1, 0) // step
        for extent, at, step in zip(destination.box, offsets, steps)
    )
    box = list(map(builder.minimum, x.box, room))
    store(context, destination.window(offsets, x.shape, box, steps), x)


def fill(context: Context, x: Tile, value: Tile) -> Tile:
    """`x` in its box and the 0-d `value` everywhere else."""
    if x.box == x.shape:
        return x
    builder = context.builder

    def write(destination: Memory) -> None:
        inner = list(map(builder.minimum, x.box, destination.box))
        store(context, destination.within(inner), x)
        for axis, extent in enumerate(inner):
            offsets = [extent if other == axis else 0 for other in range(len(inner))]
            slab = (*inner[:axis], known(destination.box[axis] - extent), *destination.box[axis + 1 :])
            store(context, destination.window(offsets, destination.shape, slab), value.broadcast(x.shape))

    return Deferred(x.shape, x.dtype, x.shape, write, (x, value))


def concatenate(context: Context, parts: Sequence[Tile], axis: int) -> Tile:
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    shape = replaced(parts[0].shape, axis, starts[-1])

    def write(destination: Memory) -> None:
        for part, start in zip(parts, starts):
            store_window(context, destination, part, [start * (other == axis) for other in range(len(shape))])

    return Deferred(shape, parts[0].dtype, shape, write, tuple(parts))


def overwrite(
    context: Context, x: Tile, update: Tile, offsets: Sequence[Int], steps: Sequence[int] | None = None
) -> Tile:
    """`x` with `update` written over it."""

    def write(destination: Memory) -> None:
        store(context, destination, x)
        store_window(context, destination, update, offsets, steps)

    return Deferred(x.shape, x.dtype, x.box, write, (x, update))


def clamp_start(builder: Builder, start: Int, size: int, length: int, wrap: bool = True) -> Int:
    """Where a window of `size` really begins in an axis of `length`. With `wrap`, -1 is the last element."""
    if size > length:
        raise ShapeError(f"a window of {size} does not fit in an axis of {length}")
    if size == length:
        return 0
    if wrap:
        start = known(builder.select(builder.compare("<", start, 0), start + length, start))
    return builder.maximum(builder.minimum(start, length - size), 0)
