"""The ops that need no memory: each gives a tile that computes its elements from those of its operands.

A rule takes the block, the equation, the operands as `Boxed` tiles, and the evaluated params.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jtile.lowering.gpu import arithmetic
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.arithmetic import carrier, cast, narrowed
from jtile.lowering.gpu.block import Block
from jtile.lowering.gpu.indices import Index
from jtile.lowering.gpu.tiles import Seen, Tile, constant, undefined
from jtile.primitives.ir import Boxed, Eqn
from jtile.primitives.ops.packing import blocking
from jtile.primitives.ops.shapes import reshape_groups
from jtile.primitives.types import Shape, replaced


def _moved(x: Boxed, source: Callable[[Index], Sequence[Any]]) -> Tile:
    return Tile(lambda index, seen: x.data.at(source(index), seen), [x.data])


def unbroadcast(index: Index, shape: Shape) -> Index:
    """The index of an operand of `shape` that a result's `index` reads."""
    return tuple(0 if size == 1 else part for part, size in zip(index, shape))


def _view(block: Block, _: Eqn, x: Boxed, *, offsets: Index, **__: Any) -> Tile:
    starts = block.index(offsets)
    return _moved(x, lambda index: list(map(ix.add, index, starts)))


def _transpose(_: Block, __: Eqn, x: Boxed, *, axes: tuple[int | None, ...]) -> Tile:
    return _moved(x, lambda index: [index[axes.index(n)] if n in axes else 0 for n in range(len(x.box))])


def _reshape(_: Block, eqn: Eqn, x: Boxed, *, shape: Shape) -> Tile:
    before = eqn.invars[0].aval.shape

    def source(index: Index) -> list[Any]:
        parts: list[Any] = []
        for old, new in reshape_groups(before, shape):
            place = ix.ravel(index[new.start : new.stop], shape[new.start : new.stop])
            parts += ix.unravel(place, before[old.start : old.stop])
        return parts

    return _moved(x, source)


def _broadcast(_: Block, eqn: Eqn, x: Boxed, **__: Any) -> Tile:
    return _moved(x, lambda index: unbroadcast(index, eqn.invars[0].aval.shape))


def _stride(_: Block, __: Eqn, x: Boxed, *, steps: tuple[int, ...]) -> Tile:
    starts = [0 if step > 0 else ix.add(extent, -1) for step, extent in zip(steps, x.box)]
    return _moved(x, lambda index: list(map(ix.add, starts, map(ix.mul, index, steps))))


def _unpack(_: Block, eqn: Eqn, x: Boxed, *, layout: str, matrix: tuple[int, int]) -> Tile:
    panel, group, _rows, stored = blocking(layout, eqn.invars[0].aval.dtype, matrix)

    def source(index: Index) -> list[Any]:
        *batch, row, column = index
        in_panel = ix.ravel(
            (ix.div(row, group), ix.rem(column, panel), ix.rem(row, group)), (0, panel, group)
        )
        return [*batch, ix.div(column, panel), *ix.unravel(in_panel, stored[1:])]

    return _moved(x, source)


def _number(value: Any, dtype: np.dtype) -> Any:
    """A Python number, or integers of any width, converted to `dtype`."""
    if isinstance(value, int | float):
        return np.array(value).astype(dtype).astype(carrier(dtype))[()]
    if dtype == np.bool_:
        return arithmetic.widened(lax.ne(value, ix.like(0, value)))
    return narrowed(cast(value, carrier(dtype)), dtype)


def _full(*_: Any, dtype: np.dtype, value: Any, **__: Any) -> Tile:
    return constant(_number(value if hasattr(value, "aval") else np.array(value).item(), dtype))


def _iota(*_: Any, dtype: np.dtype, axis: int, **__: Any) -> Tile:
    return Tile(lambda index, _: _number(index[axis], dtype))


def _map(_: Block, eqn: Eqn, *operands: Boxed, fn: Any) -> Tile:
    def element(index: Index, seen: Seen) -> Any:
        parts = (x.data.at(unbroadcast(index, var.aval.shape), seen) for x, var in zip(operands, eqn.invars))
        return arithmetic.apply(fn, *parts)

    return Tile(element, [x.data for x in operands], len(fn.jaxpr.eqns))


def _fill(_: Block, eqn: Eqn, x: Boxed, value: Boxed) -> Tile:
    type_ = eqn.invars[0].aval
    ragged = [axis for axis, size in enumerate(type_.shape) if type_.valid[axis] != size]

    def element(index: Index, seen: Seen) -> Any:
        inside = ix.both(*(ix.below(index[axis], x.box[axis]) for axis in ragged))
        return ix.choose(inside, x.data.at(index, seen), value.data.at((), seen))

    return Tile(element, [x.data, value.data], 1)


def _gather(block: Block, eqn: Eqn, x: Boxed, places: Boxed, default: Boxed, *, axis: int) -> Tile:
    def element(index: Index, seen: Seen) -> Any:
        place = block.index(places.data.at(unbroadcast(index, eqn.invars[1].aval.shape), seen))
        found = x.data.at(replaced(unbroadcast(index, eqn.invars[0].aval.shape), axis, place), seen)
        return ix.choose(ix.within(place, x.box[axis]), found, default.data.at((), seen))

    return Tile(element, [x.data, places.data, default.data], 2)


RULES: dict[str, Callable[..., Tile]] = {
    "broadcast": _broadcast,
    "copy": lambda _, __, x: x.data,
    "empty": lambda *_, dtype, **__: undefined(dtype),
    "fill": _fill,
    "full": _full,
    "gather": _gather,
    "iota": _iota,
    "map": _map,
    "reshape": _reshape,
    "stride": _stride,
    "transpose": _transpose,
    "unpack": _unpack,
    "view": _view,
}
