"""`lax.dot_general`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jtile.lowering.cpu.codegen.cube.dot import emit_dot
from jtile.lowering.cpu.codegen.emitter import Emitter, Rule
from jtile.lowering.cpu.codegen.ops import pointwise, shapes
from jtile.lowering.cpu.codegen.program import Step
from jtile.lowering.cpu.codegen.tiles import Tile
from jtile.primitives.types import is_float


def _matrices(emitter: Emitter, x: Tile, batch: Sequence[int], contracted: Sequence[int]) -> Tile:
    """`x` as `[*batch, free, contracted]`."""
    free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *contracted)]
    groups = *([axis] for axis in batch), free, contracted
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    return shapes.reshape(emitter, x.transpose([*batch, *free, *contracted]), shape, shape)


def _dot_general(emitter: Emitter, step: Step, *operands: Tile) -> Tile:
    contracted, batch = step.params["dimension_numbers"]
    a, b = (_matrices(emitter, *parts) for parts in zip(operands, batch, contracted))
    rank = len(a.shape)
    b = b.transpose((*range(rank - 2), rank - 1, rank - 2))
    dtypes = a.dtype, b.dtype, step.dtype
    kind = "f" if any(map(is_float, dtypes)) else "i"
    accumulator = np.dtype(f"{kind}{max(4, *(dtype.itemsize for dtype in dtypes))}")
    product = emit_dot(emitter, a, b, (*a.shape[:-1], b.shape[-1]), accumulator)
    return pointwise.convert(emitter, shapes.reshape(emitter, product, step.shape, step.shape), step.dtype)


RULES: dict[str, Rule] = {"dot_general": _dot_general}
