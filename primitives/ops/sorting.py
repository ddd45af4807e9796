"""Top-k and sorting. Ties go to the lower index, and a NaN of either sign ranks above +inf."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile.primitives.errors import ShapeError
from jtile.primitives.ir import Boxed, Op
from jtile.primitives.ops.boxes import follows_except, masked
from jtile.primitives.ops.shapes import moveaxis, reshape
from jtile.primitives.scalars import algebra as al
from jtile.primitives.tensor import Tensor, as_axis, as_tensor, static_int
from jtile.primitives.types import TensorType, default_int, is_float


def _infer_topk(x: TensorType, *, k: int, largest: bool) -> list[TensorType]:
    if not x.ndim or k < 0 or x.shape[-1] >= 2**31:
        raise ShapeError(f"cannot take the top {k} of the shape {x.shape}")
    values = TensorType((*x.shape[:-1], k), x.dtype, (*x.valid[:-1], al.minimum(k, x.valid[-1])))
    return [values, values.replace(dtype=np.dtype(np.int32))]


def ranks(data: Any) -> Any:
    """Integers that order as `data` does."""
    if not is_float(data.dtype):
        return data.astype(np.int8) if data.dtype == np.bool_ else data
    wide = data if data.dtype == np.float64 else data.astype(np.float32)
    bits = lax.bitcast_convert_type(wide, f"int{8 * wide.dtype.itemsize}")
    top = jnp.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(wide), top, jnp.where(bits < 0, -(bits & top), bits))


def _topk(x: Boxed, *, k: int, largest: bool) -> list[Any]:
    last = x.data.ndim - 1
    keys = ~ranks(x.data) if largest else ranks(x.data)
    # Padding ties with the worst key at most, and then loses by its higher index.
    keys = masked(Boxed(keys, x.box), jnp.iinfo(keys.dtype).max, [last])
    _, *ordered = lax.sort([keys, x.data, lax.broadcasted_iota(np.int32, keys.shape, last)], last, True)
    room = [(0, 0, 0)] * last + [(0, k - keys.shape[-1], 0)]
    return [lax.pad(one, np.zeros((), one.dtype), room) for one in ordered]


# The best `k` along the last axis, best first, and their indices. `k` may exceed the axis.
topk_p = Op(
    "topk",
    _infer_topk,
    _topk,
    lambda x, *, k, largest: [follows_except(x.ndim, x.ndim - 1)],
    multiple_results=True,
)


def topk(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` best valid elements along `axis`, best first, and their int32 indices in `x`."""
    axis = static_int(axis, "an axis")
    results = topk_p(moveaxis(x, axis, -1).ir, k=static_int(k, "topk's k"), largest=bool(largest))
    values, indices = (moveaxis(Tensor(var), -1, axis) for var in results)
    return values, indices


def _sorted(x: Any, axis: int | None, descending: bool) -> tuple[Tensor, Tensor]:
    x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
    return topk(x, x.shape[as_axis(axis, x.ndim)], axis, descending)


def sort(x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """Sorts the valid elements, always stably."""
    return _sorted(x, axis, descending)[0]


def argsort(x: Any, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    return _sorted(x, axis, descending)[1].astype(default_int())
