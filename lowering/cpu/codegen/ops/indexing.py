"""Reads and writes at indices that come from data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from jtile.lowering.cpu.codegen import access, arithmetic, conversions
from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.nests import nest, sweep
from jtile.lowering.cpu.codegen.ops.pointwise import stretch
from jtile.lowering.cpu.codegen.tiles import Box, Memory, Point, Reindexing, Shape, Tile, leaves, scalar
from jtile.lowering.cpu.llvm import I64, Builder, Int, Value


@dataclass(frozen=True, eq=False)
class Lookup(Tile):
    """`memory` moved by `indices[n] * strides[n]`, or `fill` where an index is outside `range(limits[n])`."""

    memory: Memory
    indices: tuple[Tile, ...]
    strides: tuple[int, ...]
    limits: tuple[Int, ...]
    fill: Value

    @property
    def operands(self) -> tuple[Tile, ...]:
        return (self.memory, *self.indices)

    @property
    def cost(self) -> int:  # type: ignore[override]
        return 8 + sum(index.cost for index in self.indices)

    def gathers_along(self, axis: int) -> bool:
        return any(leaf.strides[axis] for leaf in leaves(*self.indices))

    def reindexed(self, how: Reindexing, operands: Sequence[Tile]) -> Self:
        memory, *indices = operands
        assert isinstance(memory, Memory)
        return replace(self, shape=how.shape, box=how.box, memory=memory, indices=tuple(indices))

    def evaluate(self, builder: Builder, point: Point, get: Callable[[Tile], Value]) -> Value:
        shift, inside = self._locate(builder, get)
        if shift.lanes == 1:
            lanes = point.lanes if any(point.offsets(self.memory.strides)) else 1
            moved = self._moved(shift)
            return builder.branch(
                inside,
                lambda: [builder.splat(moved.at_or_scalar(builder, point), lanes)],
                lambda: [builder.splat(self.fill, lanes)],
            )[0]
        pointers, mask = self._spread(builder, point, shift, inside)
        stored = access.gather(builder, self.memory.element, pointers, mask)
        return builder.select(inside, conversions.from_memory(stored, self.dtype), self.fill)

    def put(self, builder: Builder, point: Point, value: Value) -> None:
        """Writes the lanes whose indices are in range. Of two at one place, the later wins."""
        shift, inside = self._locate(builder, lambda tile: tile.at_or_scalar(builder, point))
        if shift.lanes == 1 and (point.lanes == 1 or self.memory.strides[point.axis]):
            with builder.when(inside):
                self._moved(shift).put(builder, point, value)
        else:
            stored = builder.splat(conversions.to_memory(value, self.dtype), point.lanes)
            builder.store(stored, *self._spread(builder, point, shift, inside))

    def _moved(self, shift: Value) -> Memory:
        return replace(self.memory, start=self.memory.start + shift)

    def _locate(self, builder: Builder, get: Callable[[Tile], Value]) -> tuple[Value, Value]:
        shift, inside = builder.value(0), builder.value(True)
        for tile, stride, limit in zip(self.indices, self.strides, self.limits):
            index = builder.resize(get(tile), I64, signed=tile.dtype.kind == "i")
            shift, inside = index * stride + shift, inside & builder.compare("ult", index, limit)
        return builder.splat(shift, inside.lanes), inside

    def _spread(self, builder: Builder, point: Point, shift: Value, inside: Value) -> tuple[Value, Value]:
        shifts = shift + builder.constant(I64.of(point.lanes), point.offsets(self.memory.strides))
        pointers = builder.offset(self.memory.address(builder, point.index), self.memory.element, shifts)
        return pointers, inside & builder.first_lanes(
            point.lanes if point.count is None else point.count, point.lanes
        )


def lookup(
    context: Context,
    source: Memory,
    how: Reindexing,
    indices: dict[int, Tile],
    fill: Tile | None = None,
    limits: Sequence[Int] | None = None,
) -> Lookup:
    """`source` under `how`, moved further along the axes that `indices` maps to broadcastable tiles."""
    builder = context.builder
    zero = builder.constant(conversions.register_type(source.dtype), 0)
    return Lookup(
        how.shape,
        source.dtype,
        how.box,
        source.reindex(how),
        tuple(stretch(context, index, how.shape, how.box) for index in indices.values()),
        tuple(source.strides[axis] for axis in indices),
        tuple(limits or (source.box[axis] for axis in indices)),
        zero if fill is None else scalar(builder, fill),
    )


def along_axis(
    context: Context,
    source: Memory,
    indices: Tile,
    axis: int,
    shape: Shape,
    box: Box,
    fill: Tile | None = None,
) -> Lookup:
    """As `take_along_axis`, giving `shape` and `box`."""
    moves = tuple(
        None if other == axis or size == 1 else (other, 1) for other, size in enumerate(source.shape)
    )
    return lookup(context, source, Reindexing(shape, box, moves), {axis: indices}, fill)


def scatter(context: Context, places: Lookup, updates: Tile, combine: str | None) -> None:
    """Writes `updates` to `places` in row-major order, or merges them in by the `lax` op `combine`."""
    builder, dtype = context.builder, places.dtype
    if not places.shape:
        places, updates = places.transpose([None]), updates.transpose([None])

    def update(point: Point) -> None:
        value = updates.at(builder, point)
        if combine:
            value = arithmetic.apply(
                builder, combine, [places.at(builder, point), value], [dtype, dtype], dtype
            )
        places.put(builder, point, value)

    if combine and not places.memory.strides[-1]:  # two lanes could meet at one place
        nest(builder, places.box, lambda index: update(Point(index)))
    else:
        sweep(builder, [places, updates], update)
