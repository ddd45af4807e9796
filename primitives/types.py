"""The abstract values of the IR: tensors with a symbolic valid box, and scalars."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jtile.primitives.scalars.expr import Int

Shape = tuple[int, ...]
Box = tuple[Int, ...]


def short_name(dtype: np.dtype) -> str:
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")


def is_float(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, np.floating)


def along(ndim: int, axis: int, value: Any, others: Any = 0) -> tuple[Any, ...]:
    """`value` at `axis`, and `others` at the other axes."""
    return tuple(value if one == axis else others for one in range(ndim))


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    """A shape, a box or the like, with `item` at `axis`."""
    return (*items[:axis], item, *items[axis + 1 :])


def default_int() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.int64)


@dataclasses.dataclass(frozen=True)
class TensorType(jax.core.AbstractValue):
    """A static shape, of which only the box `valid`, at the origin, holds data."""

    shape: Shape
    dtype: np.dtype
    valid: Box
    weak: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_full(self) -> bool:
        return self.valid == self.shape

    @property
    def ints(self) -> Box:
        return self.valid

    def with_ints(self, ints: Box) -> TensorType:
        return self.replace(valid=ints)

    def replace(self, **changes: Any) -> TensorType:
        return dataclasses.replace(self, **changes)

    def str_short(self, *_: Any, **__: Any) -> str:
        box = "" if self.is_full else f"<{', '.join(map(str, self.valid))}>"
        return f"{short_name(self.dtype)}[{','.join(map(str, self.shape))}]{box}"

    __repr__ = __str__ = str_short


@dataclasses.dataclass(frozen=True)
class ScalarType(jax.core.AbstractValue):
    """An integer known to equal `expr`. `dtype` is how it is stored when it leaves a region."""

    expr: Int
    dtype: np.dtype
    weak: bool = False

    shape = ()

    @property
    def ints(self) -> Box:
        return (self.expr,)

    def with_ints(self, ints: Box) -> ScalarType:
        return ScalarType(ints[0], self.dtype, self.weak)

    def str_short(self, *_: Any, **__: Any) -> str:
        return f"scalar<{self.expr}>"

    __repr__ = __str__ = str_short


Type = TensorType | ScalarType


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    """The values that a scalar loaded from `dtype` can take. Scalars are signed 64-bit at run time."""
    if dtype == np.bool_:
        return 0, 1
    info = jax.dtypes.iinfo(np.int64 if dtype == np.uint64 else dtype)
    return int(info.min), int(info.max)
