"""Box arithmetic that several op families share: on types, and as masks on arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jtile.primitives.errors import ShapeError
from jtile.primitives.ir import Boxed
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.types import Box, Shape


def stretched(extent: Int, size: int, to: int) -> Int:
    """The extent of an axis broadcast to the size `to`: a unit axis is full, or else empty."""
    return extent if size == to else al.mul(extent, to)


def broadcast_boxes(what: str, shapes: Sequence[Shape], boxes: Sequence[Box]) -> tuple[Shape, Box]:
    """The common shape of operands that have one rank or are 0-d, and the intersection of their boxes."""
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        shape = None
    if shape is None or any(len(one) not in (0, len(shape)) for one in shapes):
        raise ShapeError(f"{what}: the shapes {' and '.join(map(str, shapes))} do not broadcast together")
    valid = tuple(
        al.minimum(*(stretched(box[axis], one[axis], size) for one, box in zip(shapes, boxes) if one))
        for axis, size in enumerate(shape)
    )
    return shape, valid


def follows_broadcast(shape: Shape, result: Shape) -> list[int | None]:
    return [axis if size == result[axis] else None for axis, size in enumerate(shape)]


def follows_except(ndim: int, *whole: int) -> list[int | None]:
    return [None if axis in whole else axis for axis in range(ndim)]


def least(*extents: Any) -> Any:
    """The minimum of run-time extents, as a Python int if they all are."""
    if all(isinstance(extent, int) for extent in extents):
        return min(extents)
    return functools.reduce(lax.min, (lax.convert_element_type(extent, np.int64) for extent in extents))


def box_mask(shape: Shape, box: Sequence[Any], axes: Sequence[int] | None = None) -> Any:
    """Which elements lie within `box` along `axes`; `None` if all of them do."""
    tests = [
        lax.broadcasted_iota(np.int64, shape, axis) < box[axis]
        for axis in (range(len(shape)) if axes is None else axes)
        if not (isinstance(box[axis], int) and box[axis] >= shape[axis])
    ]
    return functools.reduce(lax.bitwise_and, tests) if tests else None


def masked(x: Boxed, padding: Any, axes: Sequence[int] | None = None) -> Any:
    """The data of `x`, with `padding` beyond its box along `axes`."""
    mask = box_mask(x.data.shape, x.box, axes)
    return x.data if mask is None else lax.select(mask, x.data, lax.full_like(x.data, padding))
