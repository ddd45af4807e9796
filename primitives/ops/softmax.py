"""Softmax, whole and online. A row of nothing, or of nothing but -inf, has weight 0 and never NaN."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops import reductions
from jtile.primitives.ops.creation import full, zeros
from jtile.primitives.ops.matmul import matmul
from jtile.primitives.ops.reductions import Axis, as_float, widened
from jtile.primitives.ops.shapes import squeeze
from jtile.primitives.ops.windows import view
from jtile.primitives.tensor import Tensor, as_axes, as_shape, as_tensor

_shift = ew.elementwise(lambda peak: jnp.where(peak == -np.inf, 0, peak), "shift")
_inverse = ew.elementwise(lambda total: 1 / jnp.where(total == 0, np.inf, total), "inverse")
_unless_empty = ew.elementwise(lambda peak, x: jnp.where(peak == -np.inf, 0, x), "unless_empty")
# The logarithm of a total, whose derivative is 0 where there is nothing to total.
_log = ew.elementwise(lambda total: jnp.log(jnp.where(total == 0, 0, total)), "log")


def _peak(x: Tensor, axis: Axis) -> Tensor:
    return reductions.max(ew.stop_gradient(x), axis, keepdims=True)


def decay(score: Any, peak: Any) -> Tensor:
    """The weight of `score`, or of all that was summed under it, beside a `peak` that is no lower."""
    return ew.exp(ew.subtract(score, _shift(peak)))


def softmax(x: Any, axis: Axis = -1) -> Tensor:
    x = as_float(x)
    wide = widened(x)
    weights = ew.exp(wide - _shift(_peak(wide, axis)))
    return (weights * _inverse(reductions.sum(weights, axis, keepdims=True))).astype(x.dtype)


def logsumexp(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    x = as_float(x)
    wide = widened(x)
    peak = _peak(wide, axis)
    shift = ew.where(ew.isfinite(peak), peak, 0)
    result = (_log(reductions.sum(ew.exp(wide - shift), axis, keepdims=True)) + shift).astype(x.dtype)
    return result if keepdims else squeeze(result, as_axes(axis, x.ndim))


def log_softmax(x: Any, axis: Axis = -1) -> Tensor:
    x = as_float(x)
    wide = widened(x)
    shifted = wide - _shift(_peak(wide, axis))
    return (shifted - _shift(logsumexp(shifted, axis, keepdims=True))).astype(x.dtype)


class SoftmaxState(NamedTuple):
    """A softmax-weighted sum over the keys seen so far."""

    peak: Any  # [..., rows, 1]: the greatest score
    total: Any  # [..., rows, 1]: the sum of exp(score - peak)
    weighted: Any  # [..., rows, width]: the values, summed with those weights

    def result(self) -> Tensor:
        return self.weighted * _inverse(self.total)

    def logsumexp(self) -> Tensor:
        return _log(self.total) + _shift(self.peak)


def softmax_init(shape: Any, dtype: Any = np.float32) -> SoftmaxState:
    """The state before any keys, for a result of `shape` `[..., rows, width]`."""
    column = (*as_shape(shape)[:-1], 1)
    return SoftmaxState(full(column, -np.inf, dtype), zeros(column, dtype), zeros(shape, dtype))


def softmax_update(state: SoftmaxState, scores: Any, values: Any) -> SoftmaxState:
    """Takes in a chunk of keys: `scores [..., rows, keys]` and their `values [..., keys, width]`."""
    scores, values = ew.astype(scores, state.total.dtype), as_tensor(values)
    if values.ndim > 1 and scores.type.valid[-1:] != values.type.valid[-2:-1]:
        limits = [*[None] * (scores.ndim - 1), values.valid_shape[-2]]
        scores = view(scores, scores.shape, [0] * scores.ndim, limits)
    chunk_peak = _peak(scores, -1)
    peak = ew.maximum(state.peak, chunk_peak)
    weights, kept = decay(scores, peak), decay(state.peak, peak)
    narrow = weights.astype(values.dtype) if values.dtype.name in ("bfloat16", "float16") else weights
    chunk = matmul(narrow, values.astype(narrow.dtype))
    return SoftmaxState(
        peak,
        state.total * kept + reductions.sum(weights, -1, keepdims=True),
        state.weighted * kept + _unless_empty(chunk_peak, chunk),
    )


def softmax_merge(a: SoftmaxState, b: SoftmaxState) -> SoftmaxState:
    """Joins the states of two separate runs of keys."""
    peak = ew.maximum(a.peak, b.peak)
    decay_a, decay_b = decay(a.peak, peak), decay(b.peak, peak)
    return SoftmaxState(
        peak, decay_a * a.total + decay_b * b.total, decay_a * a.weighted + decay_b * b.weighted
    )
