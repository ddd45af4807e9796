"""Reductions and scans over the valid elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile.primitives.errors import ArgumentError, ShapeError
from jtile.primitives.ir import Boxed, Op
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops.boxes import follows_except, masked
from jtile.primitives.ops.creation import iota, require_countable
from jtile.primitives.ops.shapes import reshape, squeeze
from jtile.primitives.tensor import Tensor, as_axes, as_axis, as_dtype, as_tensor
from jtile.primitives.types import TensorType, default_int, is_float

Axis = int | Sequence[int] | None

_REDUCERS: dict[str, Callable[..., Any]] = {"sum": jnp.sum, "prod": jnp.prod, "max": jnp.max, "min": jnp.min}
_SCANS = {"sum": lax.cumsum, "prod": lax.cumprod}


def identity(kind: str, dtype: np.dtype) -> Any:
    """What a reduction of nothing gives."""
    if kind in ("sum", "prod"):
        return dtype.type(kind == "prod")
    if dtype == np.bool_:
        return dtype.type(kind == "min")
    lo, hi = (-np.inf, np.inf) if is_float(dtype) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return dtype.type(lo if kind == "max" else hi)


def _require(x: TensorType, kind: str, kinds: Any, axes: Sequence[int]) -> None:
    if kind not in kinds:
        raise ArgumentError(f"unknown reduction {kind!r}; there are {', '.join(kinds)}")
    if not set(axes) <= set(range(x.ndim)):
        raise ShapeError(f"the axes {axes} are out of range for the shape {x.shape}")


def _infer_reduce(x: TensorType, *, kind: str, axes: tuple[int, ...]) -> TensorType:
    _require(x, kind, _REDUCERS, axes)
    shape, valid = (tuple(1 if axis in axes else n for axis, n in enumerate(ns)) for ns in (x.shape, x.valid))
    return TensorType(shape, x.dtype, valid)  # type: ignore[arg-type]


def _reduce(x: Boxed, *, kind: str, axes: tuple[int, ...]) -> Any:
    dtype = x.data.dtype
    data = masked(x, start := identity(kind, dtype), axes)
    result = _REDUCERS[kind](data, axes, keepdims=True, initial=start).astype(dtype)
    if kind in ("max", "min") and is_float(dtype):  # XLA's vectorised reductions can drop a NaN
        return jnp.where(jnp.isnan(data).any(axes, keepdims=True), dtype.type(np.nan), result)
    return result


# Keeps the reduced axes. Narrow floats are widened first.
reduce_p = Op("reduce", _infer_reduce, _reduce, lambda x, *, kind, axes: [follows_except(x.ndim, *axes)])


def _infer_scan(x: TensorType, *, kind: str, axis: int, reverse: bool) -> TensorType:
    _require(x, kind, _SCANS, [axis])
    return x.replace(weak=False)


scan_p = Op(
    "scan",
    _infer_scan,
    lambda x, *, kind, axis, reverse: _SCANS[kind](
        masked(x, identity(kind, x.data.dtype), [axis]), axis, reverse
    ),
    lambda x, *, kind, axis, reverse: [follows_except(x.ndim, axis)],
)


def widened(x: Tensor) -> Tensor:
    """`x` in the type in which it accumulates."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def as_float(x: Any) -> Tensor:
    x = as_tensor(x)
    return x if is_float(x.dtype) else x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def _summable(x: Tensor, dtype: Any) -> tuple[Tensor, np.dtype]:
    """`x` in its accumulator's type, and the result's type."""
    if dtype is None:
        widest_integer = np.uint64 if x.dtype.kind == "u" else np.int64
        dtype = x.dtype if is_float(x.dtype) else widest_integer
    result = as_dtype(dtype)
    rounds_last = is_float(x.dtype) and is_float(result) and result.itemsize < 4
    return widened(x if rounds_last else x.astype(result)), result


def _require_room_to_count(x: Tensor, axis: Axis, dtype: Any) -> None:
    if x.dtype == np.bool_ and dtype is None:
        most = math.prod(x.shape[one] for one in as_axes(axis, x.ndim))
        require_countable(f"a count over the shape {x.shape}", most)


def _reduced(kind: str, x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    return _dropped(Tensor(reduce_p(x.ir, kind=kind, axes=axes)) if axes else x, axes, keepdims)


def _dropped(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return x if keepdims else squeeze(x, as_axes(axis, x.ndim))


def sum(x: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    _require_room_to_count(x := as_tensor(x), axis, dtype)
    x, result = _summable(x, dtype)
    return _reduced("sum", x, axis, keepdims).astype(result)


def prod(x: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    x, result = _summable(as_tensor(x), dtype)
    return _reduced("prod", x, axis, keepdims).astype(result)


def max(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    return _reduced("max", widened(x), axis, keepdims).astype(x.dtype)


def min(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    return _reduced("min", widened(x), axis, keepdims).astype(x.dtype)


def any(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return max(ew.astype(x, bool), axis, keepdims=keepdims)


def all(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return min(ew.astype(x, bool), axis, keepdims=keepdims)


def _count(x: Tensor, axis: Axis) -> Tensor:
    """How many valid elements a reduction takes in, as a float, since it can pass 2^31."""
    extents = [x.valid_shape[one] for one in as_axes(axis, x.ndim)]
    count = ew.astype(float(math.prod(n.value for n in extents if n.value is not None)), x.dtype)
    return functools.reduce(ew.multiply, (ew.astype(n, x.dtype) for n in extents if n.value is None), count)


def mean(x: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    x = as_float(x if dtype is None else ew.astype(x, dtype))
    wide = widened(x)
    average = sum(wide, axis, keepdims=keepdims) / _count(wide, axis)
    return average.astype(x.dtype if dtype is None else dtype)


def var(x: Any, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    x = as_float(x)
    wide = widened(x)
    squares = sum(ew.square(wide - mean(wide, axis, keepdims=True)), axis, keepdims=keepdims)
    freedom = _count(wide, axis) - ddof
    return (squares / ew.where(freedom > 0, freedom, np.nan)).astype(x.dtype)


def std(x: Any, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    x = as_float(x)
    return ew.sqrt(var(widened(x), axis, ddof=ddof, keepdims=keepdims)).astype(x.dtype)


_first_hit = ew.elementwise(
    lambda x, best, index: jnp.where((x == best) | (x != x), index, jnp.iinfo(index.dtype).max), "first_hit"
)


def _position_of(best: Callable[..., Tensor], x: Any, axis: int | None, keepdims: bool) -> Tensor:
    """Where the first `best` element lies, counting row by row through the valid box."""
    x = as_tensor(x)
    axes = as_axes(axis if axis is None else as_axis(axis, x.ndim), x.ndim)
    require_countable(f"a position in the shape {x.shape}", math.prod(x.shape[one] for one in axes))
    index = ew.astype(0, default_int())
    for one in axes:
        index = iota(x.shape, one) if one == axes[0] else index * x.valid_shape[one] + iota(x.shape, one)
    first = min(_first_hit(x, best(x, axes, keepdims=True), index), axes, keepdims=keepdims)
    return ew.where(first == np.iinfo(first.dtype).max, -1, first)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _position_of(max, x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _position_of(min, x, axis, keepdims)


def _scanned(kind: str, x: Any, axis: int | None, dtype: Any, reverse: bool) -> Tensor:
    x = reshape(x, -1) if axis is None else as_tensor(x)
    if kind == "sum":
        _require_room_to_count(x, axis or 0, dtype)
    wide, result = _summable(x, x.dtype if dtype is None and x.dtype != np.bool_ else dtype)
    scanned = scan_p(wide.ir, kind=kind, axis=as_axis(axis or 0, x.ndim), reverse=bool(reverse))
    return Tensor(scanned).astype(result)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None, *, reverse: bool = False) -> Tensor:
    return _scanned("sum", x, axis, dtype, reverse)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None, *, reverse: bool = False) -> Tensor:
    return _scanned("prod", x, axis, dtype, reverse)
