"""Loop nests over run-time boxes, and the one that writes a tile to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jtile.lowering.cpu.codegen import conversions
from jtile.lowering.cpu.codegen.access import MAX_SPAN
from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.tiles import (
    Affine,
    Deferred,
    Memory,
    Point,
    Reindexing,
    Splat,
    Tile,
    leaves,
    scalar,
)
from jtile.lowering.cpu.codegen.transposes import copy_transposed
from jtile.lowering.cpu.llvm import Builder, Int, Operand, Value, known, multiple_of

Body = Callable[..., Sequence[Operand] | None]
LOCAL_VECTORS = 8  # a loop carries an array of so many vectors in registers
COSTLY = 48  # a body of this many instructions hides the cost of a mask, and is worth emitting only once


def nest(builder: Builder, box: Sequence[Int], body: Body, carries: Sequence[Operand] = ()) -> list[Value]:
    """`carries = body(index, *carries)` for every index of `box`, in row-major order."""

    def level(index: tuple[Int, ...], *current: Operand) -> Sequence[Operand] | None:
        if len(index) == len(box):
            return body(index, *current)
        return builder.loop(0, box[len(index)], lambda i, *inner: level((*index, i), *inner), current)

    return [builder.value(x) for x in level((), *carries) or ()]


def chunks(
    builder: Builder,
    extent: Int,
    size: int,
    body: Body,
    carries: Sequence[Operand] = (),
    *,
    start: Int = 0,
    masked: bool = False,
) -> list[Value]:
    """`carries = body(i, count, *carries)` for chunks of `size` from `start`, a multiple of it, to `extent`.

    `count` is `None` in whole chunks, and positive in the tail. `masked` treats every chunk as a tail.
    """
    extent = known(extent)
    if size == 1 or multiple_of(extent) % size == 0:
        return builder.loop(start, extent, lambda i, *rest: body(i, None, *rest), carries, size)
    if masked:
        return builder.loop(
            start, extent, lambda i, *rest: body(i, builder.minimum(extent - i, size), *rest), carries, size
        )
    whole = extent // size * size
    carries = builder.loop(start, whole, lambda i, *rest: body(i, None, *rest), carries, size)
    left = known(extent - whole)
    return builder.branch(builder.compare(">", left, 0), lambda: body(whole, left, *carries), lambda: carries)


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def bound(tile: Tile, axis: int) -> int:
    """The most that an extent can be."""
    return extent if isinstance(extent := tile.box[axis], int) else tile.shape[axis]


def full_lanes(builder: Builder, *tiles: Tile) -> int:
    """How many of the tiles' widest elements fill a register; 64-bit ones fill two."""
    types = (conversions.register_type(node.dtype) for tile in tiles for node in tile.nodes())
    return builder.target.lanes * 32 // min(max(8, *(type.bits for type in types)), 32)


def lanes_along(builder: Builder, axis: int, *tiles: Tile) -> int:
    return min(full_lanes(builder, *tiles), power_of_two_above(bound(tiles[0], axis)))


def collapse(tiles: Sequence[Any], *groups: Sequence[int]) -> tuple[list[Any], list[int]]:
    """Reorders the axes of tiles with the first one's box, dropping unit axes and merging where all allow.

    Axes merge only within their group, and each group keeps at least one. Also gives the groups' ranks.
    """
    first, strides = tiles[0], [leaf.strides for leaf in leaves(*tiles)]
    axes: list[tuple[int, Int, tuple[int, int] | None]] = []
    ranks = []
    for group in groups:
        merged: list[tuple[int, Int, tuple[int, int] | None]] = []
        # A unit axis that may be empty becomes an outer loop, of one trip or none.
        for axis in sorted(group, key=lambda axis: bound(first, axis) > 1):
            size, extent = bound(first, axis), first.box[axis]
            if extent == 1:
                continue
            outer = merged[-1][2] if merged and merged[-1][0] > 1 and isinstance(extent, int) else None
            if outer and all(each[outer[0]] == each[axis] * size for each in strides):
                rows, valid_rows, _ = merged.pop()
                size, extent = rows * size, known(valid_rows * extent)
            merged.append((size, extent, (axis, 1)))
        axes += merged or [(1, 1, None)]
        ranks.append(len(merged) or 1)
    how = Reindexing(*zip(*axes))
    return [tile.reindex(how) for tile in tiles], ranks


def sweep(builder: Builder, tiles: Sequence[Tile], body: Callable[[Point], None]) -> None:
    """Calls `body` on vectors along the last axis that cover the first tile's box."""
    box, last = tiles[0].box, len(tiles[0].shape) - 1
    lanes, width = full_lanes(builder, *tiles), box[-1]
    if isinstance(width, int) and _can_fold(builder, tiles):
        rows = lanes // width

        def folded(index: tuple[Int, ...]) -> None:
            def visit(row: Int, count: Int | None) -> None:
                body(Point((*index, row, 0), last, lanes, (count or rows) * width, width))

            chunks(builder, box[-2], rows, visit)

        nest(builder, box[:-2], folded)
        return
    lanes = lanes_along(builder, last, *tiles)
    masked = builder.target.has_avx512 and sum(tile.cost for tile in tiles) > COSTLY

    is_local = any(buffer.is_local for tile in tiles for buffer in tile.buffers)

    def row(index: tuple[Int, ...]) -> None:
        if is_local and not masked and isinstance(width, int) and width <= LOCAL_VECTORS * lanes:
            for i in range(0, width, lanes):
                body(Point((*index, i), last, lanes, width - i if width - i < lanes else None))
            return
        chunks(
            builder,
            width,
            lanes,
            lambda i, count: body(Point((*index, i), last, lanes, count)),
            masked=masked,
        )

    nest(builder, box[:-1], row)


def _can_fold(builder: Builder, tiles: Sequence[Tile]) -> bool:
    """Whether short rows lie so close together that several can share a vector."""
    lanes, width = full_lanes(builder, *tiles), tiles[0].box[-1]
    if len(tiles[0].box) < 2 or not isinstance(width, int) or not 0 < 2 * width <= lanes:
        return False
    point = Point((), -1, lanes, None, width)
    patterns = [point.offsets(leaf.strides) for leaf in leaves(*tiles) if isinstance(leaf, Memory)]
    is_plain = all(node.pointwise for tile in tiles for node in tile.nodes())
    return is_plain and all(max(pattern) - min(pattern) < 2 * lanes for pattern in patterns)


def store(context: Context, destination: Memory, value: Tile) -> None:
    """Writes `value`, of the same rank and dtype, over the destination's box."""
    if 0 in destination.box or (isinstance(value, Memory) and _coincide(destination, value)):
        return
    if _overlaps(destination, value):
        value = copy(context, value.within(destination.box))
    if isinstance(value, Deferred):
        with context.scope():
            value.write(destination)
        return
    if isinstance(value, Memory):
        destination, value = destination.as_bits(), value.as_bits()
    order = sorted(range(len(destination.shape)), key=lambda axis: -abs(destination.strides[axis]))
    (destination, value), _ = collapse([destination, value], order)
    builder = context.builder
    if _is_narrow(builder, [destination, value]):
        swapped = (*range(len(value.shape) - 2), len(value.shape) - 1, len(value.shape) - 2)
        _write(builder, destination.transpose(swapped), value.transpose(swapped))
    elif (
        isinstance(value, Memory) and destination.strides[-1] == 1 and (axis := _crosswise(value)) is not None
    ):
        _store_transposed(builder, destination, value, axis)
    else:
        with context.scope():
            _write(builder, destination, along_last_axis(context, value))


def _write(builder: Builder, destination: Memory, value: Tile) -> None:
    def put(point: Point) -> None:
        destination.put(builder, point, value.at_or_scalar(builder, point))

    sweep(builder, [destination, value], put)


def _is_narrow(builder: Builder, tiles: Sequence[Tile]) -> bool:
    """Whether rows too short to fill a vector, and unfit to share one, are better taken column by column."""
    first, lanes = tiles[0], builder.target.lanes
    if len(first.shape) < 2 or not bound(first, -1) <= MAX_SPAN <= lanes <= bound(first, -2):
        return False
    are_close = all(0 <= leaf.strides[-2] <= MAX_SPAN for leaf in leaves(*tiles) if isinstance(leaf, Memory))
    gathers = any(node.gathers_along(-2) for tile in tiles for node in tile.nodes())
    return builder.target.has_avx512 and are_close and not gathers and not _can_fold(builder, tiles)


def copy(context: Context, value: Tile) -> Memory:
    """`value` in fresh row-major scratch."""
    memory = context.allocate(value.shape, value.dtype, value.box)
    store(context, memory, value)
    return memory


def in_memory(context: Context, value: Tile) -> Memory:
    return value if isinstance(value, Memory) else copy(context, value)


def materialise(context: Context, value: Tile) -> Tile:
    """Evaluates `value` now, into a register if it has one element and otherwise into scratch."""
    if isinstance(value, Splat):
        return value
    if value.size != 1:
        return _copy_as_it_lies(context, value)
    value = copy(context, value) if isinstance(value, Deferred) else value
    return Splat(value.shape, value.dtype, value.box, scalar(context.builder, value))


def _copy_as_it_lies(context: Context, value: Tile) -> Memory:
    """A copy that runs along the same axis as all that it reads, since its users may want no other."""
    axes = range(len(value.shape))
    wide = [axis for axis in axes if value.shape[axis] > 1]
    read = leaves(value) if all(node.pointwise for node in value.nodes()) else []
    along = {_crosswise(x) for x in read if isinstance(x, Memory) and all(x.strides[axis] for axis in wide)}
    if len(along) != 1 or (last := along.pop()) is None or bound(value, last) % context.target.lanes:
        return copy(context, value)
    order = [*(axis for axis in axes if axis != last), last]
    return copy(context, value.transpose(order)).transpose([order.index(axis) for axis in axes])


def along_last_axis(context: Context, value: Tile) -> Tile:
    """`value` with transposed copies in place of the leaves that the last axis would have to gather."""

    def straighten(leaf: Tile) -> Tile:
        if not isinstance(leaf, Memory) or _crosswise(leaf) is None:
            return leaf
        shape = [size if stride else 1 for size, stride in zip(value.shape, leaf.strides)]
        box = [e if stride else context.builder.minimum(e, 1) for e, stride in zip(value.box, leaf.strides)]
        return copy(context, leaf.window((), shape, box)).broadcast(value.shape, value.box)

    return value.map_leaves(straighten)


def _crosswise(memory: Affine) -> int | None:
    """The axis along which `memory` is contiguous, if its last axis is far from it."""
    if abs(memory.strides[-1]) <= MAX_SPAN or bound(memory, -1) < 2:
        return None
    axes = (axis for axis, stride in enumerate(memory.strides) if stride == 1 and bound(memory, axis) > 1)
    return next(axes, None)


def _store_transposed(builder: Builder, destination: Memory, source: Memory, axis: int) -> None:
    def matrix(index: tuple[Int, ...]) -> None:
        pointers = destination.address(builder, index), source.address(builder, index)
        strides = destination.strides[axis], source.strides[-1]
        copy_transposed(
            builder, source.element, *pointers, *strides, destination.box[axis], destination.box[-1]
        )

    nest(
        builder, [1 if other == axis else extent for other, extent in enumerate(destination.box[:-1])], matrix
    )


def _overlaps(destination: Memory, value: Tile) -> bool:
    """Whether `value` reads the destination's buffer anywhere but at the element being written."""
    if destination.buffer not in value.buffers:
        return False
    return any(
        not (_coincide(destination, node) if isinstance(node, Memory) else node.pointwise)
        for node in value.nodes()
        if destination.buffer in node.buffers
    )


def _coincide(x: Memory, y: Memory) -> bool:
    return (x.base, x.start, x.strides, x.element.bits) == (y.base, y.start, y.strides, y.element.bits)
