"""Tensors inside a kernel. A tile is a function from an index to an element, and memory is one such."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jtile.lowering.gpu import device
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.arithmetic import carrier, cast, widened
from jtile.lowering.gpu.indices import Index
from jtile.lowering.gpu.scratch import Slot
from jtile.primitives.types import TensorType

# What has been computed at one place of a kernel, so that a shared operand is computed once.
Seen = dict[Any, tuple[Index, Any]]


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
        place, last = ix.ravel(index, self.type.shape), self.type.size - 1
        if last < 0:
            return undefined(self.type.dtype).at(index)
        if isinstance(place, int):
            place = min(max(place, 0), last)
        else:
            place = lax.min(lax.max(place, ix.like(0, place)), ix.like(last, place))
        stored = device.gather(self.ref, ix.traced(ix.add(self.base, place)))
        return device.bitcast(stored, carrier(self.type.dtype)) if self.slot else widened(stored)

    def store(self, index: Index, values: Any, mask: Any, add: bool = False) -> None:
        """Writes where `mask` is set, or adds atomically. It is a vector, unless `index` has one."""
        place = ix.ravel(index, self.type.shape)
        mask = ix.both(mask, ix.within(place, self.type.size))
        if mask is False:
            return
        places, values = ix.spread(ix.choose(mask, ix.traced(ix.add(self.base, place)), -1), values)
        device.scatter(self.ref, places, (device.bitcast if self.slot else cast)(values, self.ref.dtype), add)
