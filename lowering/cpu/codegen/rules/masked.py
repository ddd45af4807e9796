"""Pallas's masked loads and stores. Their windows stay where they are, and may overhang the ref."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from jtile.lowering.cpu.codegen.blocks import padding_of
from jtile.lowering.cpu.codegen.emitter import Emitter, Rule
from jtile.lowering.cpu.codegen.nests import materialise, store
from jtile.lowering.cpu.codegen.ops.indexing import Lookup, scatter
from jtile.lowering.cpu.codegen.ops.pointwise import apply, as_index, broadcast_to, constant, convert
from jtile.lowering.cpu.codegen.program import Step
from jtile.lowering.cpu.codegen.rules.refs import transformed
from jtile.lowering.cpu.codegen.tiles import Memory, Tile
from jtile.lowering.cpu.llvm import Int
from jtile.primitives.errors import UnsupportedError


class _Window:
    """What slices and integers select. `inside` is the part within the ref, and `skipped` lies before it."""

    def __init__(self, emitter: Emitter, ref: Memory, indices: Sequence[Any]) -> None:
        builder = emitter.builder
        self.kept = [axis for axis, index in enumerate(indices) if isinstance(index, pl.Slice)]
        self.skipped: list[Int] = []
        firsts, sizes, steps, box = [], [], [], []
        for index, length in zip(indices, ref.shape):
            part: Any = index  # Pallas's types know nothing of tiles
            start, size, step = (
                (part.start, part.size, part.stride) if isinstance(index, pl.Slice) else (part, 1, 1)
            )
            if isinstance(size, Tile):
                raise UnsupportedError("the CPU back end needs the size of a `pl.ds` to be a constant")
            start = builder.minimum(builder.maximum(as_index(emitter, start), -size * step), length)
            low, high = (
                builder.minimum(builder.maximum(edge - start + step - 1, 0) // step, size)
                for edge in (0, length)
            )
            self.skipped.append(low)
            firsts.append(start + low * step)
            box.append(high - low)
            sizes.append(size)
            steps.append(step)
        self.inside = ref.window(firsts, sizes, box, steps)

    def part_of(self, x: Any) -> Any:
        """The part of a value of the window's shape that lies within the ref."""
        axes = [self.kept.index(axis) if axis in self.kept else None for axis in range(len(self.skipped))]
        offsets = [at if axis in self.kept else 0 for axis, at in enumerate(self.skipped)]
        return x.transpose(axes).window(offsets, self.inside.shape, self.inside.box)


def _locate(emitter: Emitter, ref: Any, transforms: Sequence[Any], clip: bool) -> _Window | Lookup:
    last = transforms[-1].indices if transforms and hasattr(transforms[-1], "indices") else None
    if last is not None and any(isinstance(index, Tile) and index.shape for index in last):
        return transformed(emitter, ref, transforms, clip)  # type: ignore[return-value]
    ref = transformed(emitter, ref, transforms if last is None else transforms[:-1], clip)
    if not isinstance(ref, Memory):
        raise UnsupportedError("the CPU back end cannot index a ref again after index arrays; read it first")
    return _Window(emitter, ref, [pl.ds(0, size) for size in ref.shape] if last is None else last)


def _read(emitter: Emitter, step: Step, place: _Window | Lookup) -> Tile:
    if isinstance(place, Lookup):
        return place
    result = emitter.allocate(step.shape, step.dtype)
    builder, inside = emitter.builder, place.inside
    missing = sum(size - extent for size, extent in zip(inside.shape, inside.box))
    blank = constant(emitter, padding_of(step.dtype), step.dtype).broadcast(step.shape)
    builder.branch(builder.compare(">", missing, 0), lambda: store(emitter, result, blank), lambda: None)
    store(emitter, place.part_of(result), inside)
    return result


def _choose(emitter: Emitter, mask: Tile, chosen: Tile, other: Tile) -> Tile:
    mask, other = (
        broadcast_to(emitter, x, chosen.shape) for x in (mask, convert(emitter, other, chosen.dtype))
    )
    return apply(emitter, "select_n", mask, other, chosen)


def _load(emitter: Emitter, step: Step, *operands: Tile) -> Tile:
    ref, transforms, mask, other = jax.tree.unflatten(step.params["args_tree"], operands)
    loaded = _read(emitter, step, _locate(emitter, ref, transforms, clip=True))
    return loaded if mask is None or other is None else _choose(emitter, mask, loaded, other)


def _swap(emitter: Emitter, step: Step, *operands: Tile) -> Tile:
    ref, transforms, value, mask = jax.tree.unflatten(step.params["args_tree"], operands)
    old = value
    if step.outputs[0].users:
        old = _read(emitter, step, _locate(emitter, ref, transforms, clip=True))
        old = materialise(emitter, old if mask is None else _choose(emitter, mask, old, value))
    place = _locate(emitter, ref, transforms, clip=False)
    mask = None if mask is None else broadcast_to(emitter, mask, value.shape)
    if isinstance(place, _Window):
        new = place.part_of(value)
        if mask is not None:
            new = apply(emitter, "select_n", place.part_of(mask), place.inside, new)
        store(emitter, place.inside, new)
        return old
    if mask is not None:  # one more index, which is out of its range of 1 where the mask is off
        off = convert(emitter, apply(emitter, "not", mask), np.int32)
        place = dataclasses.replace(
            place, indices=(*place.indices, off), strides=(*place.strides, 0), limits=(*place.limits, 1)
        )
    scatter(emitter, place, value, None)
    return old


RULES: dict[str, Rule] = {"masked_load": _load, "masked_swap": _swap}
