"""Reads and writes of refs. As in Pallas's interpreter, a window that does not fit is moved until it does."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from jtile.lowering.cpu.codegen.emitter import Emitter, Rule
from jtile.lowering.cpu.codegen.nests import materialise, store
from jtile.lowering.cpu.codegen.ops.indexing import Lookup, lookup, scatter
from jtile.lowering.cpu.codegen.ops.pointwise import apply, as_index, constant
from jtile.lowering.cpu.codegen.ops.shapes import clamp_start, regrouping
from jtile.lowering.cpu.codegen.program import Step
from jtile.lowering.cpu.codegen.tiles import Memory, Reindexing, Tile
from jtile.lowering.cpu.llvm import Int
from jtile.primitives.errors import UnsupportedError


def _is_slice(index: Any) -> bool:
    return isinstance(index, pl.Slice)


def _index(emitter: Emitter, ref: Memory, indexer: Any, clip: bool) -> Memory | Lookup:
    """Applies NumPy-style indices. Out-of-range entries of index arrays are clipped, or else left out."""
    builder = emitter.builder
    offsets: list[Int] = []
    axes: list[tuple[int, tuple[int, int] | None]] = []
    arrays: dict[int, Tile] = {}
    for axis, (index, length) in enumerate(zip(indexer.indices, ref.shape)):
        if _is_slice(index):
            if isinstance(index.size, Tile):
                raise UnsupportedError("the CPU back end needs the size of a `pl.ds` to be a constant")
            span = max((index.size - 1) * index.stride + 1, 0)
            offsets.append(clamp_start(builder, as_index(emitter, index.start), span, length))
            axes.append((index.size, (axis, index.stride)))
        elif isinstance(index, Tile) and index.shape:
            offsets.append(0)
            arrays[axis] = _wrapped(emitter, index, length, clip)
        else:
            offsets.append(clamp_start(builder, as_index(emitter, index), 1, length))
    # NumPy puts the axes of index arrays where the arrays are if they are adjacent, and otherwise first.
    picked = [axis for axis, index in enumerate(indexer.indices) if not _is_slice(index)]
    place = picked[0] if picked and all(b - a == 1 for a, b in itertools.pairwise(picked)) else 0
    after = len(axes) - place
    axes[place:place] = [(size, None) for size in indexer.int_indexer_shape]
    shape = tuple(size for size, _ in axes)
    how = Reindexing(shape, shape, tuple(move for _, move in axes), tuple(offsets))
    if not arrays:
        return ref.reindex(how)
    for axis, array in arrays.items():
        before = len(shape) - after - len(array.shape)
        arrays[axis] = array.transpose([*[None] * before, *range(len(array.shape)), *[None] * after])
    return lookup(emitter, ref, how, arrays)


def _wrapped(emitter: Emitter, index: Tile, length: int, clip: bool) -> Tile:
    index = apply(emitter, "convert_element_type", index, dtype=np.int64)
    zero, size, last = (constant(emitter, number, np.int64) for number in (0, length, length - 1))
    is_negative = apply(emitter, "lt", index, zero, dtype=bool)
    index = apply(emitter, "select_n", is_negative, index, apply(emitter, "add", index, size))
    return materialise(emitter, apply(emitter, "clamp", zero, index, last) if clip else index)


def _place(emitter: Emitter, step: Step, ref: Any, leaves: Sequence[Tile], clip: bool) -> Memory | Lookup:
    return transformed(emitter, ref, jax.tree.unflatten(step.params["tree"], leaves), clip)


def transformed(emitter: Emitter, ref: Any, transforms: Sequence[Any], clip: bool) -> Memory | Lookup:
    """The part of `ref` that Pallas's `transforms` select."""
    for transform in transforms:
        kind = type(transform).__name__
        if kind == "NDIndexer" and isinstance(ref, Memory):
            ref = _index(emitter, ref, transform, clip)
        elif kind == "TransposeTransform":
            ref = ref.transpose(transform.permutation)
        elif kind == "ReshapeTransform" and (how := regrouping(ref, transform.shape, transform.shape)):
            ref = ref.reindex(how)
        else:
            raise UnsupportedError(f"the CPU back end cannot apply a {kind} to this ref; read it first")
    return ref


def _get(emitter: Emitter, step: Step, ref: Memory, *leaves: Tile) -> Tile:
    return _place(emitter, step, ref, leaves, clip=True)


def _swap(emitter: Emitter, step: Step, ref: Memory, value: Tile, *leaves: Tile) -> Tile:
    old = materialise(emitter, _get(emitter, step, ref, *leaves)) if step.outputs[0].users else value
    place = _place(emitter, step, ref, leaves, clip=False)
    if isinstance(place, Memory):
        store(emitter, place.within(value.box), value)
    else:
        scatter(emitter, place, materialise(emitter, value), None)
    return old


def _add_update(emitter: Emitter, step: Step, ref: Memory, value: Tile, *leaves: Tile) -> None:
    place = _place(emitter, step, ref, leaves, clip=False)
    if isinstance(place, Memory):
        store(emitter, place.within(value.box), apply(emitter, "add", place, value))
    else:
        scatter(emitter, place, value, "add")


RULES: dict[str, Rule] = {"get": _get, "swap": _swap, "addupdate": _add_update}
