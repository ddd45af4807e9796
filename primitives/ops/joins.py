"""Joining, splitting, padding and masking, all spelled with windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtile.primitives.errors import ArgumentError, ShapeError
from jtile.primitives.ir import Var
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops.creation import empty_p, full, iota
from jtile.primitives.ops.shapes import expand_dims
from jtile.primitives.ops.windows import assemble_p, window
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor, as_axis, as_tensor, static_int
from jtile.primitives.types import along


def concatenate(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Joins the valid parts along `axis`. On the other axes the box is the smallest of theirs."""
    if not (parts := [as_tensor(x) for x in tensors]):
        raise ShapeError("concatenate needs at least one tensor")
    ndim, dtype = parts[0].ndim, ew.common_dtype(*parts)
    axis = as_axis(axis, ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ShapeError(f"concatenate: the shapes {[x.shape for x in parts]} differ outside axis {axis}")
    sizes, extents = zip(*(x.shape for x in parts)), zip(*(x.type.valid for x in parts))
    shape = tuple(sum(ns) if one == axis else ns[0] for one, ns in enumerate(sizes))
    valid = tuple((al.add if one == axis else al.minimum)(*ns) for one, ns in enumerate(extents))
    joined: Var = empty_p(shape=shape, dtype=dtype, valid=valid)
    offset: Int = 0
    for part in parts:
        joined = assemble_p(joined, part.astype(dtype).ir, offsets=along(ndim, axis, offset), add=False)
        offset = al.add(offset, part.type.valid[axis])
    return Tensor(joined)


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    parts = [as_tensor(x) for x in tensors]
    if len({x.shape for x in parts}) != 1:
        raise ShapeError(f"stack needs tensors of one shape, but got {[x.shape for x in parts]}")
    return concatenate([expand_dims(x, axis) for x in parts], axis)


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Views of `x`, cut at static positions."""
    x = as_tensor(x)
    size = x.shape[axis := as_axis(axis, x.ndim)]
    if isinstance(indices_or_sections, Sequence):
        cuts = [static_int(cut, "a split position") for cut in indices_or_sections]
    elif (count := static_int(indices_or_sections, "the number of sections")) < 1 or size % count:
        raise ShapeError(f"split: axis {axis} of the shape {x.shape} does not divide into {count} sections")
    else:
        cuts = [size // count * section for section in range(1, count)]
    return [
        x[along(x.ndim, axis, slice(*ends), slice(None))] for ends in itertools.pairwise([0, *cuts, size])
    ]


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Pads the valid box with a constant."""
    x = as_tensor(x)
    try:
        widths = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2))
    except ValueError:
        raise ShapeError(f"pad: the widths {pad_width} do not fit the shape {x.shape}") from None
    if mode != "constant" or widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ArgumentError(
            f"pad takes the mode 'constant' and non-negative ints, but got {mode!r} and {pad_width}"
        )
    extra = widths.sum(1).tolist()
    shape = tuple(size + more for size, more in zip(x.shape, extra))
    canvas = full(shape, constant_values, x.dtype).ir
    if not x.type.is_full:
        canvas = window(canvas, shape, valid=tuple(map(al.add, x.type.valid, extra)))
    return Tensor(assemble_p(canvas, x.ir, offsets=tuple(widths[:, 0].tolist()), add=False))


def _diagonals(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"tril and triu need at least two axes, but the shape is {x.shape}")
    return iota(x.shape, x.ndim - 1) - iota(x.shape, x.ndim - 2)


def tril(x: Any, k: Any = 0) -> Tensor:
    x = as_tensor(x)
    return ew.where(_diagonals(x) <= k, x, x.dtype.type(0))


def triu(x: Any, k: Any = 0) -> Tensor:
    x = as_tensor(x)
    return ew.where(_diagonals(x) >= k, x, x.dtype.type(0))
