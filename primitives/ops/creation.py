"""Tensors made from nothing: constants and ranges."""

from __future__ import annotations

import math
import numbers
from typing import Any

import jax
import numpy as np
from jax import lax

from jtile.primitives.errors import ArgumentError, DTypeError
from jtile.primitives.ir import Op, Var
from jtile.primitives.ops.windows import window
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr
from jtile.primitives.scalars.integers import fits
from jtile.primitives.scalars.scalar import Scalar, exact, in_scope, is_scalar, stored_type
from jtile.primitives.tensor import Tensor, as_dtype, as_shape, as_tensor, static_int
from jtile.primitives.types import Shape, TensorType, default_int, integer_range, is_float


def _full(*, shape: Shape, dtype: np.dtype, value: Any, weak: bool) -> Any:
    return lax.full(shape, value if isinstance(value, jax.Array) else np.array(value).astype(dtype), dtype)


# `value` is a Python number or an expression.
full_p = Op("full", lambda *, shape, dtype, value, weak: TensorType(shape, dtype, shape, weak), _full)
iota_p = Op(
    "iota",
    lambda *, shape, dtype, axis: TensorType(shape, dtype, shape),
    lambda *, shape, dtype, axis: lax.broadcasted_iota(dtype, shape, axis),
)
# Memory that the program goes on to overwrite, over the whole of `valid`, before it reads any.
empty_p = Op(
    "empty",
    lambda *, shape, dtype, valid: TensorType(shape, dtype, valid),
    lambda *, shape, dtype, valid: lax.full(shape, 0, dtype),
)


def constant(value: Any, dtype: np.dtype, shape: Shape = (), weak: bool = False) -> Var:
    if not isinstance(value, Expr):
        try:
            with np.errstate(over="ignore"):
                value = np.array(int(value) if isinstance(value, np.integer) else value, dtype).item()
        except (OverflowError, ValueError):
            raise DTypeError(f"the constant {value} does not fit in {dtype}") from None
    return full_p(shape=shape, dtype=dtype, value=value, weak=weak)


def empty_like(type_: TensorType) -> Var:
    return empty_p(shape=type_.shape, dtype=type_.dtype, valid=type_.valid)


def uniform_like(type_: TensorType, value: Any) -> Var:
    """`value` throughout the box of `type_`."""
    whole = constant(value, type_.dtype, type_.shape)
    return whole if type_.is_full else window(whole, type_.shape, valid=type_.valid)


@as_tensor.register(numbers.Real)
@as_tensor.register(np.generic)
def _number_as_tensor(x: Any) -> Tensor:
    weak = not isinstance(x, np.generic | bool)
    return Tensor(constant(x, as_dtype(type(x)), weak=weak))


@as_tensor.register
def _scalar_as_tensor(x: Scalar) -> Tensor:
    type_ = stored_type(x)
    value = type_.expr % 2**64 if isinstance(type_.expr, int) and type_.dtype == np.uint64 else type_.expr
    return Tensor(constant(value, type_.dtype, weak=type_.weak))


def asarray(x: Any, dtype: Any = None) -> Tensor:
    """An array, a number or a nested list of numbers, as a tensor that run-time values can index."""
    if isinstance(x, list | tuple):
        try:
            x = np.array(x, as_dtype(np.array(x).dtype if dtype is None else dtype))
        except (TypeError, ValueError, OverflowError) as error:
            raise DTypeError(
                f"asarray takes equally long lists of numbers that fit their type, but got {x!r:.60}; "
                "`jt.stack` joins tensors"
            ) from error
    return as_tensor(x) if dtype is None else as_tensor(x).astype(dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A fully valid tensor of `fill_value`."""
    if isinstance(fill_value, numbers.Real):
        kind = as_dtype(type(fill_value) if dtype is None else dtype)
        return Tensor(constant(fill_value, kind, as_shape(shape)))
    value = as_tensor(fill_value)
    return value.astype(value.dtype if dtype is None else dtype).broadcast_to(shape)


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 0.0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 1.0, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A fully valid tensor with the static shape of `x`."""
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


def require_countable(what: str, most: int) -> None:
    if not fits(most, default_int()):
        raise DTypeError(
            f"{what} may reach {most}, which does not fit in {default_int()}; turn on JAX's 64-bit mode"
        )


def iota(shape: Shape, axis: int) -> Tensor:
    """The index along `axis`, with size 1 on the other axes of `shape`."""
    require_countable(f"the positions along axis {axis} of the shape {shape}", shape[axis] - 1)
    sizes = tuple(size if one == axis else 1 for one, size in enumerate(shape))
    return Tensor(iota_p(shape=sizes, dtype=default_int(), axis=axis))


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """As in NumPy. `start` and `stop` may be run-time scalars a constant distance apart."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop = (int(x) if isinstance(x, np.integer) else x for x in (start, stop))
    distance = (
        in_scope(al.sub(exact(stop), exact(start))) if is_scalar(start) and is_scalar(stop) else stop - start
    )
    span, step = (
        float(x) if isinstance(x, float | np.floating) else static_int(x, f"arange's {what}")
        for x, what in ((distance, "length"), (step, "step"))
    )
    if step == 0 or not math.isfinite(span / step):
        raise ArgumentError(f"arange cannot cover a distance of {span} in steps of {step}")
    count = max(0, math.ceil(span / step))
    if count and isinstance(start, int) and isinstance(span + step, int):
        (lo, hi), last = integer_range(default_int()), start + (count - 1) * step
        if not lo <= last <= hi and dtype is None:
            raise DTypeError(f"arange reaches {last}, which does not fit in {default_int()}; pass a `dtype`")
        if not lo <= last <= hi and is_float(as_dtype(dtype)):  # integer steps would wrap before the cast
            start, step = float(start), float(step)
    steps = iota((count,), 0)
    steps = steps.astype(float) if isinstance(span + step, float) else steps
    scaled = steps if isinstance(step, int) and step == 1 else steps * step
    values = scaled if isinstance(start, int) and start == 0 else scaled + start
    return values if dtype is None else values.astype(dtype)
