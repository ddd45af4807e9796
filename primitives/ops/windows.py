"""Moving data through windows at run-time offsets: `view`, `assemble`, `read` and `fill`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jtile.primitives.checks import emit_check, is_checking
from jtile.primitives.errors import ArgumentError, DTypeError, ShapeError
from jtile.primitives.ir import Op, Var, current_scope, fresh_symbol
from jtile.primitives.ops.boxes import follows_except, masked
from jtile.primitives.ops.overhang import read_window
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, bounds
from jtile.primitives.scalars.integers import BOOL, Kind, fits, is_wide, promoted
from jtile.primitives.scalars.scalar import (
    Scalar,
    exact,
    in_scope,
    is_scalar,
    narrowed,
    stored_type,
    value_of,
)
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.signs.records import record_window
from jtile.primitives.tensor import Tensor, as_shape, as_tensor
from jtile.primitives.types import Box, ScalarType, Shape, TensorType, integer_range

Limits = tuple[Int | None, ...]


def window_box(within: Box, offsets: Box, sizes: Sequence[Int], shape: Shape) -> Box:
    """The part of a window of `sizes` (at most `shape`) at `offsets` that lies in the box `within`."""
    return tuple(
        al.minimum(size, al.maximum(al.sub(extent, offset), 0), al.mul(al.ge(offset, 0), static))
        for extent, offset, size, static in zip(within, offsets, sizes, shape)
    )


def _require_rank(what: str, x: TensorType, **per_axis: Sequence[Any]) -> None:
    for name, items in per_axis.items():
        if len(items) != x.ndim:
            raise ShapeError(
                f"{what}: a tensor of shape {x.shape} has rank {x.ndim}, but {name} is {tuple(items)}"
            )


def _cut_sizes(shape: Shape, limits: Limits) -> Box:
    return tuple(size if limit is None else al.clamp(limit, 0, size) for size, limit in zip(shape, limits))


def _infer_view(x: TensorType, *, shape: Shape, offsets: Box, valid: Limits) -> TensorType:
    _require_rank("view", x, shape=shape, offsets=offsets, valid=valid)
    return x.replace(shape=shape, valid=window_box(x.valid, offsets, _cut_sizes(shape, valid), shape))


def _view_follows(x: TensorType, *, shape: Shape, offsets: Box, valid: Limits) -> list[list[int | None]]:
    cut = [
        axis
        for axis in range(x.ndim)
        if (shape[axis], offsets[axis], valid[axis]) != (x.shape[axis], 0, None)
    ]
    return [follows_except(x.ndim, *cut)]


view_p = Op(
    "view",
    _infer_view,
    lambda x, *, shape, offsets, valid: read_window(x.data, shape, offsets),
    _view_follows,
)


def _infer_assemble(dst: TensorType, src: TensorType, *, offsets: Box, add: bool) -> TensorType:
    _require_rank("assemble", dst, offsets=offsets, **{"the source's shape": src.shape})
    if src.dtype != dst.dtype:
        raise DTypeError(f"assemble: cannot write {src.dtype} into {dst.dtype}")
    return dst.replace(weak=False)


# Writes, or with `add` accumulates, the box that `written_box` gives. Back ends do so with `write_window`.
assemble_p = Op("assemble", _infer_assemble)


def written_box(dst: TensorType, src: TensorType, offsets: Box) -> Box:
    return window_box(dst.valid, offsets, src.valid, src.shape)


def _infer_read(x: TensorType, *, indices: Box, default: Int | None) -> ScalarType:
    _require_rank("read", x, indices=indices)
    if x.dtype.kind not in "biu":
        raise DTypeError(f"read needs an integer or boolean tensor, but got {x.dtype}; for floats use `t[i]`")
    (lo, hi), (default_lo, default_hi) = integer_range(x.dtype), bounds(read_default(x.dtype, default))
    if default is not None and is_wide(default):  # it may overflow, and then be anything
        default_lo, default_hi = integer_range(np.dtype(np.int64))
    return ScalarType(fresh_symbol("r", min(lo, default_lo), max(hi, default_hi)), np.dtype(np.int64))


def read_default(dtype: np.dtype, default: Any) -> Any:
    if default is not None:
        return default
    return 0 if dtype == np.bool_ else -1


def inside_box(x: TensorType, indices: Box) -> Int:
    """1 if `indices` name a valid element of `x`."""
    return al.minimum(1, *window_box(x.valid, indices, [1] * x.ndim, (1,) * x.ndim))


# Back ends load a unit window whose extents are `inside_box`, and choose between it and the default.
read_p = Op("read", _infer_read)


def _infer_fill(x: TensorType, value: TensorType) -> TensorType:
    if value.shape or value.dtype != x.dtype:
        raise ShapeError(f"fill: the value for {x} must be a single {x.dtype}, but got {value}")
    return x.replace(valid=x.shape)


fill_p = Op("fill", _infer_fill, lambda x, value: masked(x, value.data), lambda x, value: [range(x.ndim), []])
# The same value in memory of its own, which `assemble` may then overwrite.
copy_p = Op("copy", lambda x: x, lambda x: x.data, lambda x: [range(x.ndim)])


def as_scalar(x: Any, what: str) -> Scalar | int:
    """An int, a scalar, or the one element of a 0-d integer tensor."""
    if is_scalar(x):
        return x if isinstance(x, Scalar) else int(x)
    if isinstance(x, Tensor | jax.Array | np.ndarray) and x.dtype.kind in "biu" and not x.shape:
        return read(x)
    raise DTypeError(f"{what} must be an int or a Scalar, but got {x!r}; `jt.read` takes one from a tensor")


def as_index(x: Any, what: str) -> Int:
    """An offset, extent or bound, as it enters the program."""
    return narrowed(exact(as_scalar(x, what)))


def as_condition(x: Any, what: str) -> Int:
    """1 if a scalar is not 0, as that enters the program."""
    return al.truth(narrowed(al.truth(value_of(as_scalar(x, what)))))


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, Sequence) else (items,)


def _slots(count: int) -> str:
    return f"({', '.join(['{}'] * count)})"


def _check_straddling(what: str, offsets: Box, sizes: Box) -> None:
    empty = al.ge(0, al.minimum(1, *sizes))
    for axis, (offset, size) in enumerate(zip(offsets, sizes)):
        message = (
            f"{what}: on axis {axis} a window of {{}} at offset {{}} straddles zero, so all of it "
            "is dropped; clamp the offset with `jt.maximum`"
        )
        emit_check(al.maximum(empty, al.ge(offset, 0), al.ge(0, al.add(offset, size))), message, size, offset)


def _check_clipping(room: Box, offsets: Box, sizes: Box) -> None:
    """A negative offset marks an unused slot, so nothing was meant to be written there."""
    idle = al.ge(0, al.minimum(1, *sizes, *(al.add(offset, 1) for offset in offsets)))
    fits = al.minimum(1, *map(al.ge, room, map(al.add, offsets, sizes)))
    slots = _slots(len(room))
    message = (
        f"assemble: valid data of shape {slots} at {slots} is clipped by the valid shape {slots}; "
        "cut it with `valid=` if that is meant"
    )
    emit_check(al.maximum(idle, fits), message, *sizes, *offsets, *room)


@naming_arguments
def check(condition: Any, message: str, *values: Any) -> None:
    """Under `check=True`, a `CheckError` unless `condition` holds. `values` fill each `{}` in `message`."""
    if not isinstance(message, str) or not message.isprintable() or message.count("{}") != len(values):
        raise ArgumentError(f"check takes one line of text with a {{}} for each value, but got {message!r}")
    if is_checking():
        shown = (value_of(as_scalar(x, "an operand of `check`")) for x in values)
        emit_check(as_condition(condition, "the condition of `check`"), message, *shown)


def window(x: Var, shape: Shape, offsets: Sequence[Int] | None = None, valid: Limits | None = None) -> Var:
    """`view_p`, for passes."""
    ndim = len(shape)
    return view_p(
        x, shape=tuple(shape), offsets=tuple(offsets or [0] * ndim), valid=tuple(valid or [None] * ndim)
    )


def view(x: Any, shape: Any, offsets: Any, valid: Any = None) -> Tensor:
    """A window of static `shape` at run-time `offsets`. It may overhang, and `valid` cuts it further."""
    x, shape = as_tensor(x), as_shape(shape)
    limits = [None] * len(shape) if valid is None else _as_tuple(valid)
    at = tuple(as_index(offset, "an offset") for offset in _as_tuple(offsets))
    cuts = tuple(None if limit is None else as_index(limit, "a valid extent") for limit in limits)
    result = Tensor(view_p(x.ir, shape=shape, offsets=at, valid=cuts))
    record_window("view", result.ir, at, shape)
    if is_checking():
        _check_straddling("view", at, _cut_sizes(shape, cuts))
    return result


def assemble(dst: Any, src: Any, offsets: Any, *, add: bool = False) -> Tensor:
    """`dst` with the valid box of `src` written (or added) at `offsets`, clipped to the box of `dst`."""
    dst, src = as_tensor(dst), as_tensor(src)
    at = tuple(as_index(offset, "an offset") for offset in _as_tuple(offsets))
    result = Tensor(assemble_p(dst.ir, src.astype(dst.dtype).ir, offsets=at, add=bool(add)))
    record_window("assemble", result.ir, at, src.shape)
    if is_checking():
        _check_straddling("assemble", at, src.type.valid)
        _check_clipping(dst.type.valid, at, src.type.valid)
    return result


def read(x: Any, *indices: Any, default: Any = None) -> Scalar:
    """One element of an integer or boolean tensor. Outside the box it is `default`, or else -1 (false)."""
    if isinstance(x, Scalar) and not indices:
        return x
    at = tuple(as_index(index, "an index") for index in indices)
    var, scope = as_tensor(x).ir, current_scope()
    given = None if default is None else stored_type(as_scalar(default, "the default"))
    fallback = None if given is None else given.expr
    # Equal reads share a symbol, so that the boxes they give are known to be equal.
    if (result := scope.recall(key := (read_p, var, at, fallback))) is None:
        result = scope.memo[key] = read_p(var, indices=at, default=fallback)
    if is_checking() and default is None:
        slots = _slots(len(at))
        message = f"read: the index {slots} lies outside the valid shape {slots}; pass `default=` if it may"
        emit_check(inside_box(var.aval, at), message, *at, *var.aval.valid)
    kind = Kind(var.aval.dtype, var.aval.weak)
    if given and not fits(given.expr, var.aval.dtype) and not (given.expr == -1 and kind != BOOL):
        kind = promoted(kind, Kind(given.dtype))
    return in_scope(result.aval.expr, kind)


def fill(x: Any, value: Any = 0) -> Tensor:
    """`x` made fully valid, with `value` outside its old box."""
    x = as_tensor(x)
    return x if x.type.is_full else Tensor(fill_p(x.ir, as_tensor(value).astype(x.dtype).ir))
