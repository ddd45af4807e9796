"""Indices that are data. One outside the valid box reads a default and writes nothing."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile.primitives.errors import DTypeError, ShapeError
from jtile.primitives.ir import Boxed, Op, Var
from jtile.primitives.ops.boxes import box_mask, broadcast_boxes, follows_broadcast, follows_except, least
from jtile.primitives.ops.creation import iota
from jtile.primitives.ops.shapes import broadcast_to, expand_dims, rearrange, reshape, squeeze
from jtile.primitives.signs.records import record_index
from jtile.primitives.tensor import Tensor, as_axis, as_tensor, static_int
from jtile.primitives.types import TensorType, is_float, replaced


def _require_indices(what: str, x: TensorType, indices: TensorType, axis: int) -> None:
    if indices.dtype.kind not in "iu":
        raise DTypeError(f"{what}: indices must be integers, but they are {indices.dtype}")
    if indices.ndim != x.ndim or not 0 <= axis < x.ndim:
        raise ShapeError(
            f"{what}: indices of shape {indices.shape} do not fit axis {axis} of the shape {x.shape}"
        )


def _infer_gather(x: TensorType, indices: TensorType, default: TensorType, *, axis: int) -> TensorType:
    _require_indices("take", x, indices, axis)
    if default.shape or default.dtype != x.dtype:
        raise ShapeError(f"take: the fill value must be a single {x.dtype}, but got {default}")
    shapes, boxes = [replaced(x.shape, axis, 1), indices.shape], [replaced(x.valid, axis, 1), indices.valid]
    shape, valid = broadcast_boxes(f"take along axis {axis} of {x.shape}", shapes, boxes)
    return TensorType(shape, x.dtype, valid)


def _gather(x: Boxed, indices: Boxed, default: Boxed, *, axis: int) -> Any:
    at = indices.data.astype(np.int64)
    inside = (at >= 0) & (at < x.box[axis])
    data = x.data if x.data.shape[axis] else jnp.zeros(replaced(x.data.shape, axis, 1), x.data.dtype)
    return jnp.where(inside, jnp.take_along_axis(data, jnp.where(inside, at, 0), axis), default.data)


def _gather_follows(x: TensorType, indices: TensorType, default: TensorType, *, axis: int) -> list[Any]:
    shape = np.broadcast_shapes(replaced(x.shape, axis, 1), indices.shape)
    return [
        replaced(follows_broadcast(x.shape, shape), axis, None),
        follows_broadcast(indices.shape, shape),
        [],
    ]


# `take_along_axis`: on the other axes the operands broadcast.
gather_p = Op("gather", _infer_gather, _gather, _gather_follows)


def _infer_scatter(
    dst: TensorType, indices: TensorType, src: TensorType, *, axis: int, add: bool
) -> TensorType:
    _require_indices("scatter", dst, indices, axis)
    fits = src.ndim == dst.ndim and replaced(src.shape, axis, 0) == replaced(dst.shape, axis, 0)
    if not fits or any(size not in (1, to) for size, to in zip(indices.shape, src.shape)):
        raise ShapeError(
            f"scatter: updates {src.shape} at indices {indices.shape} do not fit axis {axis} of {dst.shape}"
        )
    if src.dtype != dst.dtype:
        raise DTypeError(f"scatter: cannot write {src.dtype} into {dst.dtype}")
    return dst.replace(weak=False)


def _scatter(dst: Boxed, indices: Boxed, src: Boxed, *, axis: int, add: bool) -> Any:
    shape, size = src.data.shape, dst.data.shape[axis]
    if not src.data.size or not size:
        return dst.data
    box = [least(a, b * (to // n)) for a, b, n, to in zip(src.box, indices.box, indices.data.shape, shape)]
    at = jnp.broadcast_to(indices.data.astype(np.int64), shape)
    wanted = (at >= 0) & (at < dst.box[axis])
    at = jnp.where(wanted if (mask := box_mask(shape, box)) is None else wanted & mask, at, size)
    where = tuple(
        at if one == axis else lax.broadcasted_iota(np.int64, shape, one) for one in range(len(shape))
    )
    if add:
        return jnp.asarray(dst.data).at[where].add(src.data, mode="drop")
    # XLA leaves the order of duplicates open, so find each element's last writer first.
    position = lax.broadcasted_iota(np.int64, shape, axis)
    writer = jnp.full(dst.data.shape, -1, np.int64).at[where].max(position, mode="drop")
    return jnp.where(writer < 0, dst.data, jnp.take_along_axis(src.data, jnp.maximum(writer, 0), axis))


def _scatter_follows(
    dst: TensorType, indices: TensorType, src: TensorType, *, axis: int, add: bool
) -> list[Any]:
    others = follows_except(dst.ndim, axis)
    return [others, replaced(follows_broadcast(indices.shape, src.shape), axis, None), others]


# Writes `src[..., j, ...]` to `dst[..., indices[..., j, ...], ...]` in order of `j`, wherever both are valid.
scatter_p = Op("scatter", _infer_scatter, _scatter, _scatter_follows)


NEGATIVE_INDICES = (
    "an index array may hold negative numbers, from a constant or from arithmetic, but these do not count "
    "from the end. Guard it with `jt.where`; or write `jt.maximum(i, 0)` to clamp them, `i % n` to wrap them "
    "round, or `jt.take` with a `fill_value`, or `jt.scatter`, to skip them"
)


def take_along_axis(x: Any, indices: Any, axis: int = -1, *, fill_value: Any = None) -> Tensor:
    x, indices = as_tensor(x), as_tensor(indices)
    default = as_tensor(0 if fill_value is None else fill_value).astype(x.dtype)
    result = gather_p(x.ir, indices.ir, default.ir, axis=as_axis(axis, x.ndim))
    if fill_value is None:
        record_index(indices.ir, result, NEGATIVE_INDICES)
    return Tensor(result)


def take(x: Any, indices: Any, axis: int | None = None, *, fill_value: Any = None) -> Tensor:
    x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
    indices, axis = as_tensor(indices), as_axis(axis, x.ndim)
    if not indices.ndim:
        return squeeze(take(x, expand_dims(indices, 0), axis, fill_value=fill_value), axis)
    after = x.ndim - axis - 1
    spread = rearrange(x, [*range(axis + 1), *[None] * (indices.ndim - 1), *range(axis + 1, x.ndim)])
    placed = rearrange(indices, [*[None] * axis, *range(indices.ndim), *[None] * after])
    return take_along_axis(spread, placed, axis, fill_value=fill_value)


def emit_scatter(dst: Var, indices: Var, src: Var, *, axis: int, add: bool) -> Var:
    """`scatter_p`, with narrow floats added up in float32."""
    dtype = scatter_p.infer(dst.aval, indices.aval, src.aval, axis=axis, add=add).dtype
    if not (add and is_float(dtype) and dtype.itemsize < 4):
        return scatter_p(dst, indices, src, axis=axis, add=add)
    wide_dst, wide_src = (Tensor(var).astype(np.float32).ir for var in (dst, src))
    return Tensor(scatter_p(wide_dst, indices, wide_src, axis=axis, add=True)).astype(dtype).ir


def _scattered(dst: Any, indices: Any, updates: Any, axis: int, add: bool) -> Tensor:
    dst, indices = as_tensor(dst), as_tensor(indices)
    axis = as_axis(axis, dst.ndim)
    if indices.ndim == 1:
        indices = rearrange(indices, [0 if one == axis else None for one in range(dst.ndim)])
    _require_indices("scatter", dst.type, indices.type, axis)
    src = broadcast_to(as_tensor(updates).astype(dst.dtype), replaced(dst.shape, axis, indices.shape[axis]))
    return Tensor(emit_scatter(dst.ir, indices.ir, src.ir, axis=axis, add=add))


def scatter(dst: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """`dst` with `updates` written at `indices` along `axis`. Of duplicate indices the last wins.

    1-d indices pick whole slices, as in `take`; indices of the rank of `dst` pick elements, as in
    `take_along_axis`.
    """
    return _scattered(dst, indices, updates, axis, add=False)


def scatter_add(dst: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """As `scatter`, but adds, duplicates included."""
    return _scattered(dst, indices, updates, axis, add=True)


def one_hot(x: Any, num_classes: int, *, dtype: Any = float, axis: int = -1) -> Tensor:
    classes = expand_dims(x, axis)
    shape = (static_int(num_classes, "num_classes"),) * classes.ndim
    return (classes == iota(shape, as_axis(axis, classes.ndim))).astype(dtype)
