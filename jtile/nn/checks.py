"""Checks on the arguments of the library's kernels."""

from __future__ import annotations

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

import jtile as jt

_MOST_TOKENS = 1 << 30


def require_shape(name: str, x: Any, *axes: int | str) -> None:
    """`x` is an array whose axes have the given sizes. A name in place of a size allows any."""
    pattern = f"[{', '.join(map(str, axes))}]"
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise jt.DTypeError(f"{name} must be an array of shape {pattern}, but got {x!r:.60}")
    fits = (isinstance(want, str) or want == size for want, size in zip(axes, x.shape))
    if len(x.shape) != len(axes) or not all(fits):
        raise jt.ShapeError(f"{name} must have the shape {pattern}, but has {list(x.shape)}")


def require_floats(name: str, x: Any, *axes: int | str) -> None:
    require_shape(name, x, *axes)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
        raise jt.DTypeError(f"{name} must hold floats of 16 bits or more, but holds {x.dtype}; cast it")


def require_ints(name: str, x: Any, *axes: int | str) -> None:
    require_shape(name, x, *axes)
    if x.dtype.kind not in "iu":
        raise jt.DTypeError(f"{name} must hold integers, but holds {x.dtype}")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise jt.ArgumentError(f"{name} must be a Python int of at least {least}, but got {value!r}")


def per_sequence(name: str, counts: Any, batch: int) -> jt.Tensor:
    """One `int32` for each sequence, given either that or one for all."""
    counts = jt.full((batch,), counts) if isinstance(counts, jt.Scalar | int) else counts
    require_ints(name, counts, batch)
    if counts.dtype.itemsize >= 4 and counts.dtype != np.int32:
        counts = jt.clip(counts, 0 if counts.dtype.kind == "u" else -_MOST_TOKENS, _MOST_TOKENS)
    return counts.astype(np.int32)


def count_of(counts: jt.Tensor, sequence: Any) -> jt.Scalar:
    """One of the results of `per_sequence`, clipped so that sums of it cannot overflow."""
    return jt.clip(jt.read(counts, sequence), -_MOST_TOKENS, _MOST_TOKENS)


def accumulator(*tensors: Any) -> np.dtype:
    """The type in which to sum over `tensors`."""
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in tensors) else np.float32)
