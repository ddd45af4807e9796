"""The blocks of its arrays that a kernel sees at one point of the grid."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from jtile.lowering.cpu.codegen.emitter import Emitter
from jtile.lowering.cpu.codegen.nests import store
from jtile.lowering.cpu.codegen.ops.pointwise import as_index, constant
from jtile.lowering.cpu.codegen.ops.shapes import clamp_start
from jtile.lowering.cpu.codegen.tiles import Memory, Tile
from jtile.lowering.cpu.llvm import Int, Value
from jtile.primitives.errors import UnsupportedError
from jtile.primitives.types import is_float


class BlockAxis(NamedTuple):
    """One axis of a block spec: index `i` selects `size` elements from `i * scale - before` on."""

    size: int
    scale: int
    before: int
    padded: int  # the array's length with its padding, in whole blocks
    is_squeezed: bool


def block_axes(mapping: Any) -> list[BlockAxis]:
    axes = []
    for dim, length in zip(mapping.block_shape, mapping.array_aval.shape):
        if not isinstance(dim, pl.Blocked | pl.Element | pl.Squeezed):
            raise UnsupportedError(f"the CPU back end cannot compile the block dimension {dim}")
        size = 1 if isinstance(dim, pl.Squeezed) else dim.block_size
        before, after = dim.padding if isinstance(dim, pl.Element) else (0, 0)
        padded = max(-(-(before + length + after) // max(size, 1)), 1) * size
        scale = size if isinstance(dim, pl.Blocked) else 1
        axes.append(BlockAxis(size, scale, before, padded, isinstance(dim, pl.Squeezed)))
    return axes


class Block:
    """A window of an array, which may overhang it."""

    def __init__(self, emitter: Emitter, array: Memory, mapping: Any, indices: Sequence[Tile]) -> None:
        self.emitter, self.array, self.axes = emitter, array, block_axes(mapping)
        self.shape = [axis.size for axis in self.axes]
        self.starts = [
            clamp_start(emitter.builder, as_index(emitter, index) * axis.scale, axis.size, axis.padded)
            - axis.before
            for index, axis in zip(indices, self.axes)
        ]

    @property
    def is_whole(self) -> Value:
        builder = self.emitter.builder
        tests = [
            builder.compare(">=", start, 0) & builder.compare("<=", start, length - axis.size)
            for start, axis, length in zip(self.starts, self.axes, self.array.shape)
            if axis.padded != length
        ]
        return functools.reduce(Value.__and__, tests, builder.value(True))

    def in_place(self) -> Memory:
        return self._squeezed(self.array.window(self.starts, self.shape))

    def staged(self) -> tuple[Memory, Callable[[], None]]:
        """A copy in scratch, padded as Pallas's interpreter pads, and a function that writes it back."""
        emitter, builder, dtype = self.emitter, self.emitter.builder, self.array.dtype
        firsts = [builder.maximum(start, 0) for start in self.starts]
        box: list[Int] = [
            builder.maximum(builder.minimum(start + size, length) - first, 0)
            for start, size, length, first in zip(self.starts, self.shape, self.array.shape, firsts)
        ]
        copy = emitter.allocate(self.shape, dtype)
        inside = copy.window([first - start for first, start in zip(firsts, self.starts)], self.shape, box)
        original = self.array.window(firsts, self.shape, box)
        store(emitter, copy, constant(emitter, padding_of(dtype), dtype).broadcast(self.shape))
        store(emitter, inside, original)
        return self._squeezed(copy), lambda: store(emitter, original, inside)

    def _squeezed(self, memory: Memory) -> Memory:
        return memory.transpose([i for i, axis in enumerate(self.axes) if not axis.is_squeezed])


def padding_of(dtype: np.dtype) -> float:
    """What a block holds where it overhangs its array."""
    if is_float(dtype):
        return np.nan
    return 0 if dtype == np.bool_ else np.iinfo(dtype).min
