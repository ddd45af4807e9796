"""The ops that pass along an axis, and leave their result in memory. Rules are as in `lazy_ops`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jtile.lowering.gpu import device
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.arithmetic import carrier, cast, narrowed
from jtile.lowering.gpu.block import ONE_LANE, Block, Vector, as_index
from jtile.lowering.gpu.device import LANES
from jtile.lowering.gpu.indices import Index
from jtile.lowering.gpu.lazy_ops import unbroadcast
from jtile.lowering.gpu.tiles import Memory, Seen, Tile
from jtile.primitives.ir import Boxed, Eqn
from jtile.primitives.ops.reductions import identity
from jtile.primitives.ops.sorting import ranks
from jtile.primitives.types import Shape, is_float, replaced

_SHORT_SUM = 128  # additions that one lane can make in a row with little error
_COMBINE = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}
_REDUCE = {"sum": lax.reduce_sum, "prod": lax.reduce_prod, "max": lax.reduce_max, "min": lax.reduce_min}


def _across_rows(vector: Vector, kind: str, x: Any) -> Any:
    """Each row of `x` reduced, in all of its lanes."""
    result = vector.full(lax.broadcast_in_dim(_REDUCE[kind](x, (1,)), vector.shape, (0,)))
    if kind in ("max", "min") and is_float(x.dtype):  # a reduction may drop a NaN, but a sum cannot
        nans = _across_rows(vector, "sum", ix.choose(lax.ne(x, x), x, 0))
        return ix.choose(lax.eq(nans, nans), result, nans)
    return result


def _compensated_add(total: Any, excess: Any, term: Any) -> tuple[Any, Any]:
    """Kahan's sum: `excess` is what rounding has added so far, and the next term makes up for it."""
    term = lax.sub(term, excess)
    after = lax.add(total, term)
    excess = lax.sub(lax.sub(after, total), term)
    return after, ix.choose(lax.lt(lax.abs(excess), np.float32(np.inf)), excess, 0)


def reduce_into(
    block: Block,
    store: Callable[[Index, Any, Any], None],
    x: Boxed,
    shape: Shape,
    axes: Sequence[int],
    kind: str,
    dtype: np.dtype,
) -> None:
    """Reduces `x` over `axes`, and hands the results to `store(index, values, mask)`."""
    reduced = {axis: shape[axis] for axis in axes}
    kept = {axis: size for axis, size in enumerate(shape) if axis not in axes}
    last = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    # Neighbouring lanes read neighbouring elements, unless that would leave most of them idle.
    by_warp = last in reduced or math.prod(kept.values()) < LANES
    vector = (
        Vector(math.prod(reduced.values()), block.index_type) if by_warp else block.vector_for(kept.values())
    )
    outer, inner = (vector.rows, vector.columns) if by_warp else (vector.all(), ONE_LANE)
    start = identity(kind, dtype).astype(carrier(dtype))

    def results(place: dict[int, Any], wanted: Any, _: None) -> None:
        def take(along: dict[int, Any], inside: Any, total: Any) -> Any:
            return _COMBINE[kind](total, ix.choose(inside, x.data.at(as_index(place | along)), start))

        def take_with_care(along: dict[int, Any], inside: Any, carry: Any) -> Any:
            total, lost = carry
            return _compensated_add(total, lost, ix.choose(inside, x.data.at(as_index(place | along)), start))

        if kind == "sum" and is_float(dtype) and math.prod(reduced.values()) > _SHORT_SUM * inner.stop:
            total, _ = block.walk(inner, reduced, x.box, take_with_care, (vector.full(start),) * 2)
        else:
            total = block.walk(inner, reduced, x.box, take, vector.full(start))
        if by_warp:
            total, wanted = _across_rows(vector, kind, total), ix.both(wanted, ix.below(inner.numbers, 1))
        store(as_index(place | dict.fromkeys(axes, 0)), narrowed(total, dtype), wanted)

    block.walk(outer, kept, x.box, results)
    device.barrier()


def _reduce(block: Block, eqn: Eqn, x: Boxed, *, kind: str, axes: tuple[int, ...]) -> Memory:
    result, type_ = block.allocate(eqn.outvars[0].aval), eqn.invars[0].aval
    reduce_into(block, result.store, x, type_.shape, axes, kind=kind, dtype=type_.dtype)
    return result


def _scan(block: Block, eqn: Eqn, x: Boxed, *, kind: str, axis: int, reverse: bool) -> Memory:
    """Each pass takes in the partial result that lies twice as far back as in the pass before."""
    type_ = eqn.outvars[0].aval
    halves = block.write(block.allocate(type_, 2), x.data, x.box)
    passes = (type_.shape[axis] - 1).bit_length()

    def double(number: Any, distance: Any) -> Any:
        before, after = (halves.shifted(ix.rem(ix.add(number, ahead), 2)) for ahead in (0, 1))

        def element(index: Index, _: Seen) -> Any:
            back = ix.add(index[axis], distance if reverse else ix.mul(distance, -1))
            own = before.at(index)
            joined = _COMBINE[kind](own, before.at(replaced(index, axis, back)))
            return ix.choose(ix.within(back, x.box[axis]), narrowed(joined, type_.dtype), own)

        block.write(after, Tile(element, [before]), x.box)
        return ix.mul(distance, 2)

    block.repeat(passes, double, block.index_type.type(1))
    return halves.shifted(passes % 2)


def _topk(block: Block, eqn: Eqn, x: Boxed, *, k: int, largest: bool) -> list[Memory]:
    """A warp for each row. Each round finds the least pair of key and position after the last one found."""
    type_, last = eqn.invars[0].aval, len(x.box) - 1
    values, positions = (block.allocate(var.aval) for var in eqn.outvars)
    if not type_.size:
        return [values, positions]
    vector = Vector(type_.shape[last], block.index_type)
    least, most = np.int32(-(2**31)), np.int32(2**31 - 1)

    def key_at(index: Index) -> Any:
        key = ranks(vector.full(x.data.at(index)))
        flips = (least if key.dtype.kind == "u" else 0) ^ (-1 if largest else 0)
        return lax.bitwise_xor(cast(key, np.int32), np.int32(flips))

    def precedes(a: tuple[Any, Any], b: tuple[Any, Any]) -> Any:
        return lax.bitwise_or(lax.lt(a[0], b[0]), ix.both(lax.eq(a[0], b[0]), lax.lt(a[1], b[1])))

    def rows(row: dict[int, Any], wanted: Any, _: None) -> None:
        def next_best(rank: Any, previous: tuple[Any, Any]) -> tuple[Any, Any]:
            def compare(along: dict[int, Any], inside: Any, best: tuple[Any, Any]) -> tuple[Any, Any]:
                pair = key_at(as_index(row | along)), vector.full(cast(along[last], np.int32))
                wins = ix.both(inside, precedes(previous, pair), precedes(pair, best))
                return ix.choose(wins, pair[0], best[0]), ix.choose(wins, pair[1], best[1])

            none = (vector.full(most), vector.full(most))
            keys, places = block.walk(vector.columns, {last: type_.shape[last]}, x.box, compare, none)
            key = _across_rows(vector, "min", keys)
            place = _across_rows(vector, "min", ix.choose(lax.eq(keys, key), places, most))
            index, first_lane = (
                as_index(row | {last: rank}),
                ix.both(wanted, ix.below(vector.columns.numbers, 1)),
            )
            values.store(index, x.data.at(replaced(index, last, block.index(place))), first_lane)
            positions.store(index, place, first_lane)
            return key, place

        rounds = ix.least(k, x.box[last])
        block.repeat(rounds, next_best, (vector.full(least), vector.full(np.int32(-1))))

    block.walk(vector.rows, dict(enumerate(type_.shape[:last])), x.box, rows)
    device.barrier()
    return [values, positions]


def _scatter(
    block: Block, eqn: Eqn, dst: Boxed, places: Boxed, src: Boxed, *, axis: int, add: bool
) -> Memory:
    """One pass for each position along `axis`, since two may name the same place."""
    result = block.stored(dst.data, eqn.outvars[0].aval, dst.box)
    narrow, wide = (var.aval.shape for var in eqn.invars[1:])
    if 0 in wide:
        return result
    box = [ix.least(a, ix.mul(b, to // size)) for a, b, size, to in zip(src.box, places.box, narrow, wide)]

    def one_position(position: Any, _: None) -> None:
        def visit(index: Index, inside: Any) -> None:
            source = replaced(index, axis, position)
            place = block.index(places.data.at(unbroadcast(source, narrow)))
            wanted = ix.both(inside, ix.within(place, dst.box[axis]))
            result.store(replaced(index, axis, place), src.data.at(source), wanted, "add" if add else "set")

        block.sweep(replaced(wide, axis, 1), replaced(tuple(box), axis, 1), visit)

    block.repeat(box[axis], one_position)
    return result


RULES: dict[str, Callable[..., Any]] = {"reduce": _reduce, "scan": _scan, "scatter": _scatter, "topk": _topk}
