"""Lazy arrays. A tile is a recipe for its elements; code appears when a loop nest asks for some.

Windows, transposes and broadcasts are pushed down to the leaves, `Memory` and `Iota`, which are affine
in the index. So a nest sees every stride it will meet, and can choose its order of loops from them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jtile.lowering.cpu.codegen import access, conversions
from jtile.lowering.cpu.llvm import I32, I64, Builder, Int, Type, Value, known
from jtile.primitives.compat import cached_property

Shape = tuple[int, ...]
Box = tuple[Int, ...]
MAX_COST = 1 << 20


@dataclass(frozen=True)
class Point:
    """The elements that one vector holds: `lanes` of them along `axis`, from `index` on.

    Only the first `count` lanes are in use, and at least one is. With a `width`, the lanes fold into
    rows of that many, which follow each other along the axis before.
    """

    index: tuple[Int, ...]
    axis: int = -1
    lanes: int = 1
    count: Int | None = None
    width: int | None = None

    def offsets(self, strides: Sequence[int]) -> list[int]:
        """How far each lane lies from the first."""
        if self.lanes == 1:
            return [0]
        step, width = strides[self.axis], self.width or self.lanes
        row_step = strides[self.axis - 1] if self.width else 0
        return [lane // width * row_step + lane % width * step for lane in range(self.lanes)]


class Reindexing(NamedTuple):
    """New axis `j` moves along old axis `moves[j][0]` in steps of `moves[j][1]`, from `offsets` on."""

    shape: Shape
    box: Box
    moves: tuple[tuple[int, int] | None, ...]  # None repeats the data
    offsets: tuple[Int, ...] = ()

    def strides(self, old: Sequence[int]) -> Shape:
        return tuple(old[move[0]] * move[1] if move else 0 for move in self.moves)


@dataclass(eq=False)
class Buffer:
    """The identity of a piece of memory. Scratch also records its place in the worker's area."""

    start: int = 0
    stop: int = 0
    is_local: bool = False  # on the stack, and so in registers if every access is at a constant offset


@dataclass(frozen=True, eq=False)
class Tile:
    """An array of static `shape`, of which only the run-time `box` at the origin may be evaluated."""

    shape: Shape
    dtype: np.dtype
    box: Box

    pointwise: ClassVar[bool] = False  # whether it only evaluates its operands, and at the same point

    @property
    def operands(self) -> tuple[Tile, ...]:
        return ()

    def evaluate(self, builder: Builder, point: Point, get: Callable[[Tile], Value]) -> Value:
        """The elements at `point`, or a scalar if they are all the same. `get` evaluates an operand."""
        raise NotImplementedError

    def reindexed(self, how: Reindexing, operands: Sequence[Tile]) -> Self:
        """This node under `how`, given its operands under `how`."""
        return replace(self, shape=how.shape, box=how.box)

    def gathers_along(self, axis: int) -> bool:
        """Whether this node reads at indices that are data and that vary along `axis`."""
        return False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def cost(self) -> int:
        """Roughly the instructions per vector, loads apart."""
        return min(sum(operand.cost for operand in self.operands), MAX_COST)

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)

    @cached_property
    def buffers(self) -> frozenset[Buffer]:
        """The memory that evaluating this tile reads."""
        return frozenset().union(*(operand.buffers for operand in self.operands))

    def nodes(self) -> Iterator[Tile]:
        """This tile and everything beneath it, once each."""
        seen, stack = {self}, [self]
        while stack:
            yield (node := stack.pop())
            fresh = [operand for operand in dict.fromkeys(node.operands) if operand not in seen]
            seen.update(fresh)
            stack.extend(fresh)

    def at(self, builder: Builder, point: Point) -> Value:
        """The elements at `point`, in their register type."""
        return builder.splat(self.at_or_scalar(builder, point), point.lanes)

    def at_or_scalar(self, builder: Builder, point: Point) -> Value:
        @functools.cache
        def get(tile: Tile) -> Value:
            return tile.evaluate(builder, point, get)

        return get(self)

    def reindex(self, how: Reindexing) -> Self:
        @functools.cache
        def visit(tile: Tile) -> Any:
            return tile.reindexed(how, [visit(operand) for operand in tile.operands])

        return visit(self)

    def map_leaves(self, function: Callable[[Tile], Tile]) -> Tile:
        """Replaces the nodes that are reached through `Map`s alone."""

        @functools.cache
        def visit(tile: Tile) -> Tile:
            return (
                replace(tile, inputs=tuple(map(visit, tile.inputs)))
                if isinstance(tile, Map)
                else function(tile)
            )

        return visit(self)

    def within(self, box: Sequence[Int]) -> Self:
        box = tuple(map(known, box))
        return self if box == self.box else replace(self, box=box)

    def window(
        self,
        offsets: Sequence[Int],
        shape: Sequence[int],
        box: Sequence[Int] | None = None,
        steps: Sequence[int] | None = None,
    ) -> Self:
        """Every `steps`-th element from `offsets` on. The box defaults to the whole new shape."""
        moves = tuple(enumerate(steps or [1] * len(shape)))
        return self.reindex(Reindexing(tuple(shape), tuple(map(known, box or shape)), moves, tuple(offsets)))

    def transpose(self, axes: Sequence[int | None], offsets: Sequence[Int] = ()) -> Self:
        """The given axes in that order. `None` adds a unit axis; one left out is fixed at its offset."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        box = tuple(1 if axis is None else self.box[axis] for axis in axes)
        moves = tuple(None if axis is None else (axis, 1) for axis in axes)
        return self.reindex(Reindexing(shape, box, moves, tuple(offsets)))

    def broadcast(self, shape: Sequence[int], box: Sequence[Int] | None = None) -> Self:
        """Repeats unit axes, or a 0-d tile, to `shape`."""
        shape, box = tuple(shape), tuple(map(known, box or shape))
        if shape == self.shape:
            return self.within(box)
        sizes = self.shape or (1,) * len(shape)
        moves = tuple(None if size == 1 else (axis, 1) for axis, size in enumerate(sizes))
        return self.reindex(Reindexing(shape, box, moves))


@dataclass(frozen=True, eq=False)
class Splat(Tile):
    """One scalar everywhere."""

    value: Value

    pointwise = True

    def evaluate(self, builder: Builder, point: Point, get: Callable[[Tile], Value]) -> Value:
        return self.value


@dataclass(frozen=True, eq=False)
class Affine(Tile):
    """A leaf whose position is `start + index · strides`."""

    start: Int
    strides: Shape

    pointwise = True

    def position(self, index: Sequence[Int]) -> Int:
        return sum((i * stride for i, stride in zip(index, self.strides) if stride), self.start)

    def reindexed(self, how: Reindexing, operands: Sequence[Tile]) -> Self:
        start, strides = known(self.position(how.offsets)), how.strides(self.strides)
        return replace(self, shape=how.shape, box=how.box, start=start, strides=strides)


@dataclass(frozen=True, eq=False)
class Iota(Affine):
    """Its own positions, as int32 or int64."""

    def evaluate(self, builder: Builder, point: Point, get: Callable[[Tile], Value]) -> Value:
        type = I64 if self.dtype.itemsize == 8 else I32
        first = builder.resize(builder.value(self.position(point.index)), type)
        offsets = point.offsets(self.strides)
        return first + builder.constant(type.of(point.lanes), offsets) if any(offsets) else first


@dataclass(frozen=True, eq=False)
class Memory(Affine):
    """Elements of `buffer`, at positions counted from the pointer `base`."""

    base: Value
    buffer: Buffer
    ahead: Int | None = None  # how far on lie the elements that a loop's next trip reads in place of these

    @cached_property
    def buffers(self) -> frozenset[Buffer]:
        return frozenset([self.buffer])

    @property
    def element(self) -> Type:
        return conversions.memory_type(self.dtype)

    def address(self, builder: Builder, index: Sequence[Int] = ()) -> Value:
        return builder.offset(self.base, self.element, self.position(index))

    def next_address(self, builder: Builder, index: Sequence[Int] = ()) -> Value:
        """Only for prefetching: it may point anywhere."""
        return builder.offset(
            self.address(builder, index), self.element, 0 if self.ahead is None else self.ahead
        )

    def evaluate(self, builder: Builder, point: Point, get: Callable[[Tile], Value]) -> Value:
        pointer, offsets = self.address(builder, point.index), point.offsets(self.strides)
        if self.ahead is not None and offsets[1:2] == [1]:
            builder.prefetch(self.next_address(builder, point.index), locality=2)
        stored = access.load(builder, self.element, pointer, offsets, point.count)
        return conversions.from_memory(stored, self.dtype)

    def put(self, builder: Builder, point: Point, value: Value) -> None:
        """Writes the lanes of `value` that `point` uses."""
        stored = builder.splat(conversions.to_memory(value, self.dtype), point.lanes)
        access.store(
            builder, stored, self.address(builder, point.index), point.offsets(self.strides), point.count
        )

    def put_rounded(self, builder: Builder, point: Point, value: Value) -> None:
        """`put`, for a value that was accumulated at the precision of a register."""
        self.put(builder, point, conversions.round_to(value, self.dtype))

    def as_bits(self) -> Memory:
        """The same memory as unsigned integers, which move without conversion."""
        return replace(self, dtype=np.dtype(f"uint{self.element.bits}"))


@dataclass(frozen=True, eq=False)
class Map(Tile):
    """`function(builder, *values)` of operands that have this tile's shape. `work` is its own cost."""

    function: Callable[..., Value]
    inputs: tuple[Tile, ...]
    work: int = 1
    is_cast: bool = False  # whether `function` only converts its one operand to `dtype`

    pointwise = True

    @property
    def operands(self) -> tuple[Tile, ...]:
        return self.inputs

    @cached_property
    def cost(self) -> int:
        return min(self.work + sum(operand.cost for operand in self.inputs), MAX_COST)

    def evaluate(self, builder: Builder, point: Point, get: Callable[[Tile], Value]) -> Value:
        values = [get(operand) for operand in self.inputs]
        lanes = max(value.lanes for value in values)
        return self.function(builder, *(builder.splat(value, lanes) for value in values))

    def reindexed(self, how: Reindexing, operands: Sequence[Tile]) -> Self:
        return replace(self, shape=how.shape, box=how.box, inputs=tuple(operands))


@dataclass(frozen=True, eq=False)
class Deferred(Tile):
    """The result of an op that writes memory, before it is known which. It is never evaluated.

    `write(destination)` fills the destination's box, which lies within this tile's, and reads `inputs`.
    """

    write: Callable[[Memory], None]
    inputs: tuple[Tile, ...]

    @property
    def operands(self) -> tuple[Tile, ...]:
        return self.inputs


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense(shape: Sequence[int], dtype: Any, base: Value, buffer: Buffer) -> Memory:
    """A whole row-major array at `base`."""
    return Memory(tuple(shape), np.dtype(dtype), tuple(shape), 0, row_major(shape), base, buffer)


def iota(shape: Sequence[int], axis: int, dtype: Any = np.int32) -> Iota:
    strides = tuple(int(other == axis) for other in range(len(shape)))
    return Iota(tuple(shape), np.dtype(dtype), tuple(shape), 0, strides)


def leaves(*tiles: Tile) -> list[Affine]:
    return [node for tile in tiles for node in tile.nodes() if isinstance(node, Affine)]


def nonempty(builder: Builder, box: Sequence[Int]) -> Value:
    tests = (builder.compare(">", extent, 0) for extent in box)
    return functools.reduce(Value.__and__, tests, builder.value(True))


def scalar(builder: Builder, tile: Tile, index: Sequence[Int] | None = None) -> Value:
    """The element at `index`, by default the first; zero if the box is empty."""
    if isinstance(tile, Splat):
        return tile.value
    point = Point(tuple(index or [0] * len(tile.shape)))
    zero = builder.constant(conversions.register_type(tile.dtype), 0)
    return builder.branch(nonempty(builder, tile.box), lambda: [tile.at(builder, point)], lambda: [zero])[0]
