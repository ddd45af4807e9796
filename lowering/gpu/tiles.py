"""Tensors inside a kernel. A tile is a function from an index to an element, and memory is one such."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from jtile.lowering.gpu import device
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.arithmetic import add, carrier, cast, widened
from jtile.lowering.gpu.indices import Index
from jtile.lowering.gpu.scratch import Slot
from jtile.primitives.types import TensorType

# What has been computed at one place of a kernel, so that a shared operand is computed once.
Seen = dict[Any, tuple[Index, Any]]
Store = Literal["set", "add", "add atomically"]


class Tile:
    """Any index may be asked for. Outside the tensor's box the element is garbage, but no access is wild."""

    def __init__(
        self, element: Callable[[Index, Seen], Any], operands: Sequence[Tile] = (), cost: int = 0
    ) -> None:
        self.element = element
        # The memory that it depends on, apart from the kernel's inputs.
        self.reads: frozenset[Memory] = frozenset().union(*(operand.reads for operand in operands))
        self.cost: int = cost + sum(operand.cost for operand in operands)  # in steps for one element

    def at(self, index: Sequence[Any], seen: Seen | None = None) -> Any:
        seen = {} if seen is None else seen
        key = (self, *(part if isinstance(part, int) else (id(part),) for part in index))
        if key not in seen:
            seen[key] = (tuple(index), self.element(tuple(index), seen))
        return seen[key][1]


def constant(value: Any) -> Tile:
    return Tile(lambda *_: value)


def undefined(dtype: np.dtype) -> Tile:
    return constant(carrier(dtype).type(0))


class Memory(Tile):
    """A tensor stored row by row in a flat Ref, from `base` on. In a `slot`, it is stored as carriers."""

    def __init__(
        self, ref: Any, type_: TensorType, base: Any = 0, slot: Slot | None = None, is_written: bool = True
    ) -> None:
        super().__init__(lambda index, _: self.load(index), cost=1)
        self.ref, self.type, self.base, self.slot = ref, type_, base, slot
        self.reads = frozenset([self] if is_written else [])

    def shifted(self, count: Any) -> Memory:
        """The memory that lies `count` such tensors further on."""
        base = ix.add(self.base, ix.mul(count, self.type.size))
        return Memory(self.ref, self.type, base, self.slot)

    def load(self, index: Index) -> Any:
        if not self.type.size:
            return undefined(self.type.dtype).at(index)
        return self._read(self._address(ix.ravel(index, self.type.shape)))

    def _address(self, place: Any) -> Any:
        """Where in the Ref the element at `place` lies, or else the nearest one."""
        return ix.traced(ix.add(self.base, ix.least(ix.greatest(place, 0), self.type.size - 1)))

    def _read(self, places: Any) -> Any:
        stored = device.gather(self.ref, places)
        return device.bitcast(stored, carrier(self.type.dtype)) if self.slot else widened(stored)

    def store(self, index: Index, values: Any, mask: Any, how: Store = "set") -> None:
        """Writes where `mask` is set. It is a vector, unless `index` has one."""
        place = ix.ravel(index, self.type.shape)
        if (mask := ix.both(mask, ix.within(place, self.type.size))) is False:
            return
        places, mask, values = ix.spread(self._address(place), mask, values)
        if how == "add":
            values = add(self._read(places), values, self.type.dtype)
        stored = (device.bitcast if self.slot else cast)(values, self.ref.dtype)
        device.scatter(self.ref, ix.choose(mask, places, -1), stored, how == "add atomically")
