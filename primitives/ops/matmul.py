"""Matrix multiplication."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile.primitives.compat import dot_operand
from jtile.primitives.errors import ArgumentError, DTypeError, ShapeError
from jtile.primitives.ir import Boxed, Op
from jtile.primitives.ops.boxes import broadcast_boxes, follows_broadcast, least, masked
from jtile.primitives.ops.elementwise import common_dtype
from jtile.primitives.ops.shapes import expand_dims, squeeze, swapaxes, with_rank
from jtile.primitives.tensor import Tensor, as_tensor
from jtile.primitives.types import TensorType, is_float

# The other spellings are `lax.Precision`'s. Only a GPU makes use of a lowered precision.
_PRECISIONS: dict[Any, str] = {
    **dict.fromkeys((None, "highest", "float32", lax.Precision.HIGHEST), "highest"),
    **dict.fromkeys(("high", "tensorfloat32", lax.Precision.HIGH), "high"),
    **dict.fromkeys(("default", "fastest", "bfloat16", lax.Precision.DEFAULT), "default"),
}


def accumulator(dtype: np.dtype) -> np.dtype:
    if dtype == np.bool_:
        raise DTypeError("cannot multiply matrices of bool; cast them with `astype`")
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32 if is_float(dtype) else np.int32)


def _infer_matmul(a: TensorType, b: TensorType, *, precision: str) -> TensorType:
    if a.ndim != b.ndim or a.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"matmul: the shapes {a.shape} and {b.shape} do not contract")
    if a.dtype != b.dtype:
        raise DTypeError(f"matmul: the types {a.dtype} and {b.dtype} differ")
    what = f"matmul of {a.shape} and {b.shape}, batch axes"
    batch, valid = broadcast_boxes(what, [a.shape[:-2], b.shape[:-2]], [a.valid[:-2], b.valid[:-2]])
    return TensorType(
        (*batch, a.shape[-2], b.shape[-1]), accumulator(a.dtype), (*valid, a.valid[-2], b.valid[-1])
    )


def _matmul(a: Boxed, b: Boxed, *, precision: str) -> Any:
    depth, ndim = least(a.box[-1], b.box[-2]), a.data.ndim
    left = masked(Boxed(a.data, (depth,) * ndim), 0, [ndim - 1])
    right = masked(Boxed(b.data, (depth,) * ndim), 0, [ndim - 2])
    if is_float(left.dtype) and left.dtype.itemsize == 1:
        left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    left, right = dot_operand(left), dot_operand(right)
    return jnp.matmul(
        left, right, precision=lax.Precision(precision), preferred_element_type=accumulator(left.dtype)
    )


def _matmul_follows(a: TensorType, b: TensorType, *, precision: str) -> list[list[int | None]]:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [
        [*follows_broadcast(a.shape[:-2], batch), a.ndim - 2, None],
        [*follows_broadcast(b.shape[:-2], batch), None, a.ndim - 1],
    ]


# `[..., M, K]` by `[..., K, N]`, of one rank and type, into the accumulator's type.
matmul_p = Op("matmul", _infer_matmul, _matmul, _matmul_follows, unit="cube")


def _as_matrix(x: Tensor, unit_axis: int, transpose: bool) -> Tensor:
    if x.ndim == 1:
        return expand_dims(x, unit_axis)
    return swapaxes(x, -1, -2) if transpose else x


def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: Any = None,
    precision: Any = None,
) -> Tensor:
    """`a @ b` over the smaller valid K, in float32 (int32 for integers) unless `out_dtype` says otherwise."""
    a, b = as_tensor(a), as_tensor(b)
    if precision not in tuple(_PRECISIONS):
        raise ArgumentError(f"matmul: precision is 'highest', 'high' or 'default', but got {precision!r}")
    if a.ndim <= transpose_a or b.ndim <= transpose_b:
        raise ShapeError(f"matmul: the shapes {a.shape} and {b.shape} have too few axes")
    left, right = _as_matrix(a, 0, transpose_a), _as_matrix(b, 1, transpose_b)
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(
            f"matmul: the shapes {a.shape} and {b.shape} do not contract: K is {left.shape[-1]} in the first "
            f"and {right.shape[-2]} in the second"
        )
    dtype, ndim = common_dtype(a, b), max(left.ndim, right.ndim)
    operands = (with_rank(x, ndim).astype(dtype).ir for x in (left, right))
    result = Tensor(matmul_p(*operands, precision=_PRECISIONS[precision]))
    result = squeeze(result, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])
    return result if out_dtype is None else result.astype(out_dtype)
