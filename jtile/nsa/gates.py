"""The gates that weigh NSA's branches: 0 is compressed, 1 selected and 2 window."""

from __future__ import annotations

from typing import Any

import numpy as np

import jtile as jt


def _heads(x: jt.Tensor, w: jt.Tensor) -> int:
    if x.ndim != 3 or w.ndim != 2 or w.shape[1] % 3:
        raise jt.ShapeError(
            f"the gates need x [b, s, h] and a last weight [..., 3n], but got {x.shape} and {w.shape}"
        )
    return w.shape[1] // 3


@jt.kernel(static_argnames="out_dtype")
def gate_score(x: Any, w1: Any, w2: Any, *, out_dtype: Any = np.float32) -> Any:
    """`sigmoid(x @ w1) @ w2` as `[b, s, n, 3]`, from `x [b, s, h]`, `w1 [h, 4h]` and `w2 [4h, 3n]`."""
    heads = _heads(x, w2)
    hidden = jt.sigmoid(x @ w1).astype(x.dtype)
    scores = jt.matmul(hidden, w2, out_dtype=out_dtype)
    return scores.reshape(*x.shape[:2], 3, heads).swapaxes(2, 3)


@jt.kernel(static_argnames="out_dtype")
def gate_score_simple(x: Any, w: Any, *, out_dtype: Any = np.float32) -> Any:
    """`sigmoid(x @ w)` as `[b, s, n, 3]`, from `x [b, s, h]` and `w [h, 3n]`."""
    heads = _heads(x, w)
    return jt.sigmoid(x @ w).astype(out_dtype).reshape(*x.shape[:2], heads, 3)
