"""Matrix products. 16-bit floats go through `wgmma`; other types are multiplied exactly, never as TF32."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtile.lowering.gpu import device
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.arithmetic import cast
from jtile.lowering.gpu.block import ONE_LANE, Block, Vector, as_index
from jtile.lowering.gpu.device import ROWS
from jtile.lowering.gpu.division import TENSOR_CORE_TYPES
from jtile.lowering.gpu.indices import Index
from jtile.lowering.gpu.lazy_ops import unbroadcast
from jtile.lowering.gpu.reductions import reduce_into
from jtile.lowering.gpu.tiles import Memory, Seen, Tile
from jtile.lowering.gpu.tma import GROUP, Matrix, as_matrix, find_windows
from jtile.primitives import compat
from jtile.primitives.ir import Boxed, Eqn, Region

_HEIGHT = _DEPTH = 64  # of one `wgmma` step
_STRIP = 8  # the rows that pass through registers at once
_STAGES = 4  # the most steps whose operands are in shared memory at once


class Source(NamedTuple):
    """Where an operand lies. It has a `ref`, of the matrix's shape, if TMA may fetch it."""

    matrix: Matrix | None = None
    start: Index = ()
    ref: Any = None


def _row_axes(eqn: Eqn) -> list[int]:
    """The axes that count as the product's rows: M, and the batch axes along which `b` stays the same."""
    a, b = (var.aval.shape for var in eqn.invars)
    return [*(axis for axis in range(len(a) - 2) if b[axis] == 1), len(a) - 2]


def operand_matrices(body: Region) -> dict[Eqn, tuple[Matrix | None, Matrix | None]]:
    """For each product in `body` that uses `wgmma`, where its operands lie in the kernel's inputs."""
    windows = find_windows(body)
    return {
        eqn: (
            as_matrix(windows, eqn.invars[0], _row_axes(eqn)),
            as_matrix(windows, eqn.invars[1], [eqn.invars[1].aval.ndim - 2]),
        )
        for eqn in body.walk()
        if eqn.primitive.name == "matmul" and eqn.invars[0].aval.dtype in TENSOR_CORE_TYPES
    }


def exact_matmul(block: Block, eqn: Eqn, a: Boxed, b: Boxed, box: Index) -> Memory:
    result = block.allocate(eqn.outvars[0].aval)
    (*batch, height, width), (left, right) = result.type.shape, (var.aval.shape for var in eqn.invars)

    def product(index: Index, seen: Seen) -> Any:
        x = a.data.at(unbroadcast(index[:-1], left), seen)
        y = b.data.at(unbroadcast((*index[:-3], *index[-2:]), right), seen)
        return lax.mul(*(cast(factor, result.type.dtype) for factor in (x, y)))

    def store(index: Index, values: Any, mask: Any) -> None:
        result.store((*index[:-2], index[-1]), values, mask)

    products = Boxed(Tile(product), (*box[:-1], ix.least(a.box[-1], b.box[-2]), box[-1]))
    shape = (*batch, height, left[-1], width)
    reduce_into(block, store, products, shape, [len(shape) - 2], kind="sum", dtype=result.type.dtype)
    return result


class _Operand:
    """One operand of one tile of a product, brought into shared memory a step of K at a time.

    `tile` has the free axis first, from `origin` on and valid below `extent`, and K second.
    """

    def __init__(
        self, block: Block, tile: Tile, source: Source, is_left: bool, size: int, origin: Any, extent: Any
    ) -> None:
        self.block, self.tile, self.source = block, tile, source
        self.size, self.origin, self.extent = size, origin, extent
        self.transposed = bool(source.matrix and source.matrix.transposed)
        self.k_last = is_left != self.transposed

    def ordered(self, free: Any, k: Any) -> tuple[Any, Any]:
        """The two in the order of the axes in shared memory; also the inverse."""
        return (free, k) if self.k_last else (k, free)

    def fetch(self, step: Any, buffer: Any, barrier: Any) -> None:
        starts = map(ix.add, self.source.start, self.ordered(self.origin, ix.mul(step, _DEPTH)))
        # Rounded as the hardware would, so that the interpreter gives wrong values if a proof was wrong.
        spans = [
            pl.ds(pl.multiple_of(ix.mul(ix.div(cast(start, np.int32), unit), unit), unit), size)
            for start, unit, size in zip(starts, GROUP, buffer.shape)
        ]
        plgpu.copy_gmem_to_smem(self.source.ref.at[*spans], buffer, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)

    def stage(self, step: Any, buffer: Any, depth: Any) -> None:
        """Goes through registers, which can take any tile and zero it beyond `depth`."""
        vector = Vector(buffer.shape[1], self.block.index_type, _STRIP)

        def strip(number: Any, _: None) -> None:
            top = ix.mul(number, _STRIP)
            free, k = self.ordered(ix.add(top, vector.rows.numbers), vector.columns.numbers)
            k = ix.add(ix.mul(step, _DEPTH), k)
            values = ix.choose(ix.below(k, depth), self.tile.at((ix.add(self.origin, free), k)), 0)
            compat.store_shared(plgpu, buffer.at[pl.ds(top, _STRIP)], cast(vector.full(values), buffer.dtype))

        # What lies beyond the free axis's extent reaches no valid result, so it may stay as it is.
        rows = ix.least(ix.add(self.extent, ix.mul(self.origin, -1)), self.size) if self.k_last else _DEPTH
        self.block.repeat(ix.cdiv(rows, _STRIP), strip)
        plgpu.commit_smem()


def _product(block: Block, operands: list[_Operand], depth: Any, dtype: np.dtype, stages: int) -> Any:
    """One tile of a product, in registers. TMA fetches the whole steps of K ahead of their use."""
    whole_steps, is_ragged = ix.div(depth, _DEPTH), not isinstance(depth, int) or depth % _DEPTH
    counts = [1 if operand.source.ref is None else stages for operand in operands]
    fetched = [place for place, operand in enumerate(operands) if operand.source.ref is not None]

    def multiply(accumulator: Any, buffers: list[Any], barriers: Mapping[int, Any]) -> Any:
        def fetch(step: Any, _: None = None) -> None:
            @pl.when(ix.below(step, whole_steps))
            def start() -> None:
                for place in fetched:
                    slot = ix.rem(step, stages)
                    operands[place].fetch(step, buffers[place].at[slot], barriers[place].at[slot])

        def ready(place: int, step: Any) -> Any:
            operand, slot = operands[place], ix.rem(step, counts[place])
            buffer = buffers[place].at[slot]
            is_fetched = place in fetched and (not is_ragged or ix.below(step, whole_steps))
            pl.when(is_fetched)(lambda: plgpu.barrier_wait(barriers[place].at[slot]))
            pl.when(ix.negated(is_fetched))(lambda: operand.stage(step, buffer, depth))
            return buffer.transpose((1, 0)) if operand.transposed else buffer

        def advance(step: Any, _: None) -> None:
            plgpu.wgmma(accumulator, ready(0, step), ready(1, step))
            plgpu.wgmma_wait(0)
            device.barrier()
            if fetched:
                fetch(ix.add(step, stages))

        if fetched:
            plgpu.commit_smem()  # threads may have used this memory for something else
            block.repeat(stages, fetch)
        block.repeat(ix.cdiv(depth, _DEPTH), advance)
        return accumulator[...]

    def with_buffers(buffers: list[Any], barriers: Mapping[int, Any]) -> Any:
        accumulator = plgpu.ACC((_HEIGHT, operands[1].size), np.float32)
        return pl.run_scoped(lambda acc: multiply(acc, buffers, barriers), accumulator)

    return pl.run_scoped(
        with_buffers,
        [plgpu.SMEM((count, *x.ordered(x.size, _DEPTH)), dtype) for count, x in zip(counts, operands)],
        {place: plgpu.Barrier(num_barriers=stages) for place in fetched},
    )


def tensor_core_matmul(
    block: Block, eqn: Eqn, a: Boxed, b: Boxed, box: Index, sources: list[Source]
) -> Memory:
    result = block.allocate(eqn.outvars[0].aval)
    shape, (left, right), row_axes = result.type.shape, (var.aval for var in eqn.invars), _row_axes(eqn)
    row_sizes, last = [shape[axis] for axis in row_axes], len(shape) - 1
    depth, width = ix.least(a.box[-1], b.box[-2]), 64 if shape[-1] <= 64 else 128
    stages = max(min(eqn.hints.buffers or _STAGES, _STAGES, ix.cdiv(left.shape[-1], _DEPTH)), 1)
    # The rows up to the last valid one, or none if an axis is empty.
    height = ix.add(ix.ravel([ix.add(box[axis], -1) for axis in row_axes], row_sizes), 1)
    for axis in row_axes:
        height = ix.least(height, ix.mul(ix.least(box[axis], 1), math.prod(row_sizes)))

    def one_tile(tile: dict[int, Any], _: Any, __: None) -> None:
        top, first = ix.mul(tile[last - 1], _HEIGHT), ix.mul(tile[last], width)

        def place(row: Any, column: Any) -> Index:
            return as_index(tile | dict(zip(row_axes, ix.unravel(row, row_sizes))) | {last: column})

        def located(source: Source) -> Source:
            if source.ref is None or source.matrix is None:
                return source
            moves = [
                [ix.mul(tile.get(axis, 0), by) for by in step]
                for axis, step in enumerate(source.matrix.steps)
            ]
            return source._replace(start=tuple(ix.add(*parts) for parts in zip(source.start, *moves)))

        rows = Tile(lambda at, seen: a.data.at(unbroadcast(place(*at), left.shape), seen))
        columns = Tile(
            lambda at, seen: b.data.at(unbroadcast((*place(0, 0)[:-2], *at[::-1]), right.shape), seen)
        )
        operands = [
            _Operand(block, rows, located(sources[0]), True, _HEIGHT, top, height),
            _Operand(block, columns, located(sources[1]), False, width, first, box[last]),
        ]
        product = _product(block, operands, depth, left.dtype, stages)

        def unload(buffer: Any) -> None:
            compat.store_shared(plgpu, buffer, product)
            vector = Vector(width, block.index_type, _STRIP)

            def strip(number: Any, _: None) -> None:
                values = plgpu.load(
                    buffer.at[pl.ds(ix.mul(number, _STRIP), _STRIP)], layout=ROWS, optimized=False
                )
                row = ix.add(top, ix.mul(number, _STRIP), vector.rows.numbers)
                column = ix.add(first, vector.columns.numbers)
                result.store(
                    place(row, column), values, ix.both(ix.below(row, height), ix.below(column, box[last]))
                )

            block.repeat(ix.cdiv(ix.least(ix.add(height, ix.mul(top, -1)), _HEIGHT), _STRIP), strip)
            device.barrier()

        pl.run_scoped(unload, plgpu.SMEM(product.shape, np.float32))

    counts = (*box[:-2], ix.cdiv(height, _HEIGHT), ix.cdiv(box[last], width))
    tiles = {axis: 1 for axis in range(len(shape)) if axis not in row_axes[:-1]}
    block.walk(ONE_LANE, tiles, counts, one_tile)
    return result
