"""Arithmetic on indices and masks, each a Python value, a scalar that all threads share, or a vector."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

Index = tuple[Any, ...]


def like(x: Any, other: Any) -> Any:
    """`x` in the type of `other`, if it is a Python number."""
    if isinstance(x, int) and other.dtype.kind in "iu":
        return np.uint64(x % 2**64).astype(other.dtype)
    return other.dtype.type(x) if isinstance(x, int | float) else x


def traced(x: Any) -> Any:
    return lax.convert_element_type(x, np.int64 if x >= 2**31 else np.int32) if isinstance(x, int) else x


def spread(*values: Any) -> list[Any]:
    """`values` in one shape."""
    shape = max(map(np.shape, values), key=len)
    return [x if np.shape(x) == shape else lax.broadcast(x, shape) for x in values]


def choose(mask: Any, a: Any, b: Any) -> Any:
    if isinstance(mask, bool):
        return a if mask else b
    return lax.select(*spread(mask, a, like(b, a)))


def add(*terms: Any) -> Any:
    constant = sum(term for term in terms if isinstance(term, int))
    if not (traced := sorted((term for term in terms if not isinstance(term, int)), key=np.ndim)):
        return constant
    return functools.reduce(lax.add, [like(constant, traced[0]), *traced] if constant else traced)


def mul(x: Any, factor: int) -> Any:
    if isinstance(x, int) or not factor:
        return x * factor if factor else 0
    return x if factor == 1 else lax.mul(x, like(factor, x))


def div(x: Any, by: int) -> Any:
    """Right where `x` is not negative."""
    if isinstance(x, int):
        return x // by
    return x if by == 1 else lax.div(x, like(by, x))


def rem(x: Any, by: int) -> Any:
    if by == 1:
        return 0
    return x % by if isinstance(x, int) else lax.rem(x, like(by, x))


def cdiv(x: Any, by: int) -> Any:
    return div(add(x, by - 1), by)


def below(a: Any, b: Any) -> Any:
    return a < b if isinstance(a, int) and isinstance(b, int) else lax.lt(like(a, b), like(b, a))


def least(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else lax.min(like(a, b), like(b, a))


def greatest(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else lax.max(like(a, b), like(b, a))


def both(*masks: Any) -> Any:
    if any(mask is False for mask in masks):
        return False
    traced = [mask for mask in masks if mask is not True]
    return functools.reduce(lax.bitwise_and, traced) if traced else True


def negated(mask: Any) -> Any:
    return not mask if isinstance(mask, bool) else lax.ne(mask, np.True_)


def within(x: Any, stop: Any) -> Any:
    return both(below(-1, x), below(x, stop))


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def ravel(index: Sequence[Any], shape: Sequence[int]) -> Any:
    return add(*map(mul, index, strides(shape)))


def unravel(place: Any, shape: Sequence[int]) -> Index:
    """The first axis that is longer than 1 takes any excess."""
    first = next((axis for axis, size in enumerate(shape) if size > 1), None)

    def coordinate(axis: int, stride: int) -> Any:
        steps = div(place, stride)
        return steps if axis == first else rem(steps, shape[axis])

    return tuple(
        0 if shape[axis] == 1 else coordinate(axis, stride) for axis, stride in enumerate(strides(shape))
    )


def repeat(count: Any, body: Callable[[Any, Any], Any], carry: Any, dtype: Any) -> Any:
    """`lax.fori_loop` from 0, with a counter of `dtype`."""
    if isinstance(count, int) and count <= 1:
        return body(0, carry) if count == 1 else carry
    start, stop = (lax.convert_element_type(x, dtype) for x in (0, count))
    return lax.fori_loop(start, stop, lambda n, carry: body(lax.convert_element_type(n, dtype), carry), carry)
