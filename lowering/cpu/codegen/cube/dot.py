"""Batched products of lazy tiles: chooses the form of the product, and loops over the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jtile.lowering.cpu.codegen import conversions
from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.cube import inner, staging
from jtile.lowering.cpu.codegen.cube.inner import InnerProduct
from jtile.lowering.cpu.codegen.cube.outer import OuterProduct
from jtile.lowering.cpu.codegen.cube.units import choose_unit, holds
from jtile.lowering.cpu.codegen.nests import bound, collapse, nest, store
from jtile.lowering.cpu.codegen.tiles import Map, Memory, Splat, Tile, leaves, nonempty
from jtile.lowering.cpu.llvm import Int, known
from jtile.lowering.cpu.machine.target import Target


def emit_dot(context: Context, a: Tile, b: Tile, box: Sequence[Int], accumulator: np.dtype) -> Memory:
    """`[..., M, K] @ [..., K, N]` over the result's `box` and the smaller extent of K, in fresh scratch."""
    builder = context.builder
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape, box = (*batch, a.shape[-2], b.shape[-1]), tuple(map(known, box))
    depth = builder.minimum(a.box[-1], b.box[-2])
    if 0 in (*shape, *box, a.shape[-1], depth):
        result = context.allocate(shape, accumulator, box)
        zero = builder.constant(conversions.register_type(accumulator), 0)
        store(context, result, Splat(shape, accumulator, box, zero))
        return result
    a = _tight(a.broadcast((*shape[:-1], a.shape[-1]), (*box[:-1], depth)))
    b = _tight(b.broadcast((*batch, *b.shape[-2:]), (*box[:-2], depth, box[-1])))
    if _is_better_swapped(context.target, a, b):
        swap = (*range(len(batch)), len(batch) + 1, len(batch))
        result = _multiply(context, b.transpose(swap), a.transpose(swap), accumulator).transpose(swap)
    else:
        result = _multiply(context, a, b, accumulator)
    return result.window((), shape, box)


def _is_better_swapped(target: Target, a: Tile, b: Tile) -> bool:
    """Whether to compute the transposed product, in which A streams and fills the vectors."""
    rank, (rows, depth), columns = len(a.shape), a.shape[-2:], b.shape[-1]
    if columns <= 4:
        return rows > 4 and depth >= target.lanes
    if rows % target.lanes == 0 and _both_run_along_k(a, b):
        # One operand has to be transposed. Choosing A may cost a transposition of the result as well.
        words = depth * a.dtype.itemsize // 4
        return 3 * rows * (words + columns) <= 2 * words * columns
    return (
        rows >= 4 * columns
        and depth >= 512
        and inner.suits(target, columns, a.transpose((rank - 1, rank - 2)))
    )


def _both_run_along_k(a: Tile, b: Tile) -> bool:
    last = len(a.shape) - 1
    return (
        isinstance(b, Memory) and b.strides[-2] == 1 and staging.runs_along(a.transpose((last - 1, last)), 1)
    )


def _tight(tile: Tile) -> Tile:
    """`tile` cut down to the extents that are known."""
    return tile.window((), [bound(tile, axis) for axis in range(len(tile.shape))], tile.box)


def _multiply(context: Context, a: Tile, b: Tile, accumulator: np.dtype) -> Memory:
    builder, rank = context.builder, len(a.shape)
    shape, box = (*a.shape[:-1], b.shape[-1]), (*a.box[:-1], b.box[-1])
    loops = _batch_rank(a, b)
    right = b.transpose((rank - 2, rank - 1))
    rows = math.prod(a.shape[loops:-1])
    is_inner = inner.suits(context.target, rows, right)
    unit = choose_unit(context.target, a.dtype, b.dtype, accumulator, biased=not is_inner)
    b = _before_widening(b)

    def plan(index: Sequence[Int]) -> InnerProduct | OuterProduct:
        left = _merge_rows(a.transpose(range(loops, rank), index))
        return (InnerProduct if is_inner else OuterProduct)(
            context, unit, left, b.transpose((rank - 2, rank - 1), index)
        )

    pitch = plan(()).padded_columns
    if pitch * accumulator.itemsize % 2048 == 0:  # the rows of a block would all fall into the same sets
        pitch += 64 // accumulator.itemsize
    result = context.allocate((*shape[:-1], pitch), accumulator, box)

    def matrix(index: tuple[Int, ...]) -> None:
        plan(index).emit(result.transpose((rank - 2, rank - 1), index))

    with context.scope(), builder.when(nonempty(builder, box)):
        nest(builder, box[:loops], matrix)
    return result


def _before_widening(tile: Tile) -> Tile:
    """Skips casts that change no value, so that a micro-kernel can read narrow weights where they lie."""
    while isinstance(tile, Map) and tile.is_cast:
        (narrow,) = tile.inputs
        if narrow.dtype == np.bool_ or not holds(tile.dtype, narrow.dtype):
            break
        tile = narrow.within(tile.box)
    return tile


def _batch_rank(a: Tile, b: Tile) -> int:
    """How many axes need a loop. The other batch axes, which B does not follow, count as more rows of A."""
    rank = len(a.shape) - 2
    while rank > 0:
        axis = rank - 1
        is_shared = b.shape[axis] == 1 or not any(leaf.strides[axis] for leaf in leaves(b))
        rows = a.transpose(range(axis, len(a.shape)))
        if not is_shared or len(_merge_rows(rows).shape) > 2:
            break
        rank = axis
    return rank


def _merge_rows(a: Tile) -> Tile:
    if len(a.shape) == 2:
        return a
    (merged,), _ = collapse([a], range(len(a.shape) - 1), [len(a.shape) - 1])
    return merged
