"""One block of a kernel: 128 threads that pass over a tile together, a vector at a time.

A vector is the same size whatever the tile's, so no tile is too large for the registers. Each pass ends
in a barrier, and none reads an element that another thread writes in the same pass.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtile.lowering.gpu import device
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.device import LANES, ROWS, WARPS
from jtile.lowering.gpu.indices import Index
from jtile.lowering.gpu.scratch import Scratch, Slot
from jtile.lowering.gpu.tiles import Memory, Tile
from jtile.primitives.types import Shape, TensorType

MAX_WIDTH = 4 * LANES


def power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class Lanes(NamedTuple):
    """A vector of the numbers below `stop`, a power of 2."""

    numbers: Any
    stop: int


ONE_LANE = Lanes(0, 1)


class Vector:
    """The coordinates of a vector's elements."""

    def __init__(self, width: int, dtype: np.dtype, height: int = WARPS) -> None:
        self.shape = (height, min(max(power_of_2(width), LANES), MAX_WIDTH))
        iotas = (plgpu.broadcasted_iota(np.int32, self.shape, axis, layout=ROWS) for axis in (0, 1))
        # Else LLVM hoists every pass's addresses out of the loops around it, until the registers run out.
        pinned = (lax.convert_element_type(lax.optimization_barrier(iota), dtype) for iota in iotas)
        self.rows, self.columns = map(Lanes, pinned, self.shape)

    def all(self) -> Lanes:
        return Lanes(ix.ravel((self.rows.numbers, self.columns.numbers), self.shape), math.prod(self.shape))

    def full(self, value: Any) -> Any:
        return device.in_rows(value if np.ndim(value) else lax.broadcast(value, self.shape))


class Block:
    def __init__(self, index_type: np.dtype, shared: Any, workspace: Any, workspace_base: Any) -> None:
        self.index_type, self.scratch = index_type, Scratch()
        self.places = {True: (shared, 0), False: (workspace, workspace_base)}
        self.live: Callable[[], Iterable[Tile]] = tuple  # the tiles that later ops may read
        self.pinned: list[Slot] = []

    def index(self, value: Any) -> Any:
        """Scalars, at any depth of tuples, as indices. One that does not fit belongs to an empty box."""
        if type(value) is tuple:
            return tuple(map(self.index, value))
        if isinstance(value, int):
            return int(ix.like(value, self.index_type.type()))
        return lax.convert_element_type(value, self.index_type)

    def allocate(self, type_: TensorType, copies: int = 1) -> Memory:
        """Memory that lasts to the end of the current op, and then while a live tile reads it."""
        held = {memory.slot for tile in self.live() for memory in tile.reads if memory.slot}
        slot = self.scratch.claim(type_.size * copies, held.union(self.pinned))
        self.pinned.append(slot)
        ref, base = self.places[slot.shared]
        return Memory(ref, type_, ix.add(base, slot.start), slot)

    @contextlib.contextmanager
    def op(self) -> Iterator[None]:
        before = len(self.pinned)
        yield
        del self.pinned[before:]

    def repeat(self, count: Any, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
        return ix.repeat(count, body, carry, self.index_type)

    def vector_for(self, sizes: Iterable[int]) -> Vector:
        """A vector with a lane for each element of a tile, if there can be one."""
        return Vector(math.prod(map(power_of_2, sizes)) // WARPS, self.index_type)

    def walk(
        self,
        lanes: Lanes,
        sizes: Mapping[int, int],
        box: Sequence[Any],
        visit: Callable[[dict[int, Any], Any, Any], Any],
        carry: Any = None,
    ) -> Any:
        """Covers `box` on the axes in `sizes`, the last varying fastest along `lanes`.

        `visit(coordinates, inside, carry)` gives the next carry, and `inside` marks the lanes within the box.
        """
        steps: dict[int, tuple[int, Any]] = {}  # for each axis, its step and where each lane stands in it
        used = 1
        for axis in sorted(sizes, reverse=True):
            step = min(power_of_2(sizes[axis]), lanes.stop // used)
            steps[axis] = (step, _bits(lanes.numbers, used, step))
            used *= step

        def nest(axes: list[int], coordinates: dict[int, Any], inside: Any, carry: Any) -> Any:
            if not axes:
                return visit(coordinates, inside, carry)
            axis, (step, offsets) = axes[0], steps[axes[0]]

            def trip(number: Any, carry: Any) -> Any:
                here = ix.add(ix.mul(number, step), offsets)
                whole = step == 1 or (isinstance(box[axis], int) and box[axis] % step == 0)
                fits = ix.both(inside, whole or ix.below(here, box[axis]))
                return nest(axes[1:], {**coordinates, axis: here}, fits, carry)

            return self.repeat(ix.cdiv(box[axis], step), trip, carry)

        return nest(sorted(sizes), {}, used == lanes.stop or ix.below(lanes.numbers, used), carry)

    def sweep(self, shape: Shape, box: Sequence[Any], visit: Callable[[Index, Any], None]) -> None:
        """One pass over `box`. `visit(index, inside)` gets a vector for `inside`."""
        if 0 in shape:
            return
        vector = self.vector_for(shape)

        def step(coordinates: dict[int, Any], inside: Any, _: None) -> None:
            visit(as_index(coordinates), inside)

        self.walk(vector.all(), dict(enumerate(shape)), box, step)
        device.barrier()

    def write(self, target: Memory, tile: Tile, box: Sequence[Any]) -> Memory:
        """Copies `box` of `tile`, which must not read `target`."""
        assert target not in tile.reads
        self.sweep(target.type.shape, box, lambda index, inside: target.store(index, tile.at(index), inside))
        return target

    def stored(self, tile: Tile, type_: TensorType, box: Sequence[Any]) -> Memory:
        return self.write(self.allocate(type_), tile, box)


def as_index(coordinates: Mapping[int, Any]) -> Index:
    return tuple(coordinates[axis] for axis in range(len(coordinates)))


def _bits(numbers: Any, unit: int, count: int) -> Any:
    """`numbers // unit % count`, for powers of 2."""
    if count == 1:
        return 0
    shifted = (
        lax.shift_right_logical(numbers, ix.like(unit.bit_length() - 1, numbers)) if unit > 1 else numbers
    )
    return lax.bitwise_and(shifted, ix.like(count - 1, numbers))
