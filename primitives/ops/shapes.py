"""Ops that rearrange axes without computing anything."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax

from jtile.primitives.errors import BoxError, ShapeError
from jtile.primitives.ir import Boxed, Op, current_scope
from jtile.primitives.ops.boxes import follows_broadcast, stretched
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor, as_axes, as_axis, as_shape, as_tensor, static_int
from jtile.primitives.types import Box, Shape, TensorType

Axes = tuple[int | None, ...]


def _gated(x: TensorType, shape: Shape, valid: Sequence[Int], dropped: Sequence[int]) -> TensorType:
    """The type with `shape`, its first axis empty if one of the `dropped` unit axes of `x` is."""
    gates = [x.valid[axis] for axis in dropped if x.valid[axis] != 1]
    if gates and not shape:
        raise BoxError(f"{x} may be empty, and a 0-d tensor cannot be; use `jt.fill` first")
    first = [al.minimum(valid[0], *(al.mul(gate, shape[0]) for gate in gates))] if shape else []
    return x.replace(shape=shape, valid=(*first, *valid[1:]))


def _infer_transpose(x: TensorType, *, axes: Axes) -> TensorType:
    kept = [axis for axis in axes if axis is not None]
    dropped = [axis for axis in range(x.ndim) if axis not in kept]
    if sorted(kept + dropped) != list(range(x.ndim)) or any(x.shape[axis] != 1 for axis in dropped):
        raise ShapeError(f"the axes {axes} of {x} repeat one, or leave out one whose size is not 1")
    shape = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    return _gated(x, shape, [1 if axis is None else x.valid[axis] for axis in axes], dropped)


def _transpose(x: Boxed, *, axes: Axes) -> Any:
    kept = [axis for axis in axes if axis is not None]
    order = kept + [axis for axis in range(x.data.ndim) if axis not in kept]
    return lax.transpose(x.data, order).reshape([1 if axis is None else x.data.shape[axis] for axis in axes])


# Result axis j is the operand's `axes[j]`, or a new unit axis for `None`. Unit axes left out are dropped.
transpose_p = Op(
    "transpose",
    _infer_transpose,
    _transpose,
    lambda x, *, axes: [[axes.index(axis) if axis in axes else None for axis in range(x.ndim)]],
)


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of old and new axes that hold the same elements. A lone unit axis pairs with none."""
    i = j = 0
    while i < len(old) or j < len(new):
        old_unit, new_unit = old[i : i + 1] == (1,), new[j : j + 1] == (1,)
        end_i, end_j = i + (old_unit or not new_unit), j + (new_unit or not old_unit)
        while (have := math.prod(old[i:end_i])) != (want := math.prod(new[j:end_j])):
            end_i, end_j = (end_i + 1, end_j) if have < want else (end_i, end_j + 1)
        yield range(i, end_i), range(j, end_j)
        i, j = end_i, end_j


def _regrouped(x: TensorType, axes: Sequence[int], sizes: Shape) -> Box | None:
    """The box of `axes` of `x` once reshaped to `sizes`, if it provably is one."""
    facts = current_scope().facts
    if not all(facts.le(x.shape[axis], x.valid[axis]) for axis in axes[1:]):
        return None
    count = al.product([x.valid[axes[0]], *(x.shape[axis] for axis in axes[1:])])
    row = math.prod(sizes[1:])
    return (al.div(count, row), *sizes[1:]) if al.mod(count, row) == 0 else None


def _infer_reshape(x: TensorType, *, shape: Shape) -> TensorType:
    if math.prod(shape) != x.size:
        raise ShapeError(f"cannot reshape {x.shape} to {shape}: the sizes differ")
    if x.is_full or not x.size:
        return x.replace(shape=shape, valid=shape)
    valid: list[Int] = []
    dropped: list[int] = []
    for old, new in reshape_groups(x.shape, shape):
        if len(old) == len(new) == 1:
            valid.append(x.valid[old[0]])
            continue
        dropped += [axis for axis in old if x.shape[axis] == 1]
        sizes = shape[new.start : new.stop]
        wide = [axis for axis in old if x.shape[axis] != 1]
        if (box := _regrouped(x, wide, sizes) if wide else sizes) is None:
            raise BoxError(
                f"the valid part of {x} may not be a box once reshaped to {shape}; use `jt.fill` first"
            )
        valid += box
    return _gated(x, shape, valid, dropped)


def _reshape_follows(x: TensorType, *, shape: Shape) -> list[list[int | None]]:
    groups = reshape_groups(x.shape, shape) if x.size else ()
    same = {old[0]: new[0] for old, new in groups if len(old) == len(new) == 1}
    return [[same.get(axis) for axis in range(x.ndim)]]


reshape_p = Op("reshape", _infer_reshape, lambda x, *, shape: lax.reshape(x.data, shape), _reshape_follows)


def _infer_broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    if x.ndim != len(shape) or any(size not in (1, to) for size, to in zip(x.shape, shape)):
        raise ShapeError(f"cannot broadcast the shape {x.shape} to {shape}")
    return x.replace(shape=shape, valid=tuple(map(stretched, x.valid, x.shape, shape)))


broadcast_p = Op(
    "broadcast",
    _infer_broadcast,
    lambda x, *, shape: lax.broadcast_in_dim(x.data, shape, range(len(shape))),
    lambda x, *, shape: [follows_broadcast(x.shape, shape)],
)


def _infer_stride(x: TensorType, *, steps: tuple[int, ...]) -> TensorType:
    if len(steps) != x.ndim or 0 in steps:
        raise ShapeError(f"{x} needs a non-zero step for each axis, but got {steps}")
    shape = tuple(-(-size // abs(step)) for size, step in zip(x.shape, steps))
    return x.replace(shape=shape, valid=tuple(al.cdiv(n, abs(step)) for n, step in zip(x.valid, steps)))


def _stride(x: Boxed, *, steps: tuple[int, ...]) -> Any:
    data = x.data
    for axis in (axis for axis, step in enumerate(steps) if step < 0):
        size = data.shape[axis]
        twice = lax.concatenate([lax.rev(data, [axis])] * 2, axis)
        data = lax.dynamic_slice_in_dim(twice, size - x.box[axis], size, axis)
    return lax.slice(data, [0] * data.ndim, data.shape, [abs(step) for step in steps])


# Every `step`-th element of each axis. A negative step starts from the end of the box.
stride_p = Op(
    "stride",
    _infer_stride,
    _stride,
    lambda x, *, steps: [[axis if step == 1 else None for axis, step in enumerate(steps)]],
)


def rearrange(x: Tensor, axes: Sequence[int | None]) -> Tensor:
    """`transpose_p`, except that a result with no axes left to be empty reads as 0."""
    if tuple(axes) == tuple(range(x.ndim)):
        return x
    return Tensor(transpose_p((x if axes else x.fill(0)).ir, axes=tuple(axes)))


def with_rank(x: Tensor, ndim: int) -> Tensor:
    """`x` with leading unit axes added, as broadcasting does."""
    return rearrange(x, [*[None] * (ndim - x.ndim), *range(x.ndim)])


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    x = as_tensor(x)
    order = as_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"transpose: the axes {axes} are not a permutation for the shape {x.shape}")
    return rearrange(x, order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    x = as_tensor(x)
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return rearrange(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    x = as_tensor(x)
    sources, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(places):
        raise ShapeError(f"moveaxis: the axes {source} and their places {destination} differ in number")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return rearrange(x, order)


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    x = as_tensor(x)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = as_axes(axis, ndim), iter(range(x.ndim))
    return rearrange(x, [None if one in new else next(old) for one in range(ndim)])


def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Tensor:
    x = as_tensor(x)
    dropped = [one for one in as_axes(axis, x.ndim) if axis is not None or x.shape[one] == 1]
    if any(x.shape[one] != 1 for one in dropped):
        raise ShapeError(f"squeeze: axis {axis} of the shape {x.shape} does not have size 1")
    return rearrange(x, [one for one in range(x.ndim) if one not in dropped])


def reshape(x: Any, shape: Any) -> Tensor:
    x = as_tensor(x)
    sizes = [static_int(size, "a shape") for size in (shape if isinstance(shape, Sequence) else [shape])]
    if sizes.count(-1) == 1:
        known = -math.prod(sizes)
        if known <= 0 or x.size % known:
            raise ShapeError(f"cannot reshape {x.shape} to {tuple(sizes)}: the sizes differ")
        sizes[sizes.index(-1)] = x.size // known
    if (new := as_shape(sizes)) == x.shape:
        return x
    return Tensor(reshape_p((x if new else x.fill(0)).ir, shape=new))


def broadcast_to(x: Any, shape: Any) -> Tensor:
    x, shape = as_tensor(x), as_shape(shape)
    if x.ndim > len(shape):
        raise ShapeError(f"cannot broadcast the shape {x.shape} to {shape}")
    x = with_rank(x, len(shape))
    return x if x.shape == shape else Tensor(broadcast_p(x.ir, shape=shape))


def flip(x: Any, axis: int | Sequence[int] | None = None) -> Tensor:
    """Reverses the valid elements along `axis`."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    return Tensor(stride_p(x.ir, steps=tuple(-1 if one in axes else 1 for one in range(x.ndim))))
