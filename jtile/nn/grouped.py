"""A matmul whose rows fall into groups of run-time sizes, each with a weight of its own."""

from __future__ import annotations

from typing import Any

import jtile as jt
from jtile.nn.checks import require_ints, require_shape


@jt.kernel(static_argnames="out_dtype")
def grouped_matmul(x: Any, w: Any, sizes: Any, *, out_dtype: Any = None) -> Any:
    """The first `sizes[0]` rows of `x [M, K]` times `w[0]`, the next `sizes[1]` times `w[1]`, and so on.

    `w` is `[E, K, N]`. Rows past the last group give 0. The result has the type that `matmul` would give.
    """
    require_shape("x", x, "M", "K")
    require_shape("w", w, "E", x.shape[1], "N")
    require_ints("sizes", sizes, w.shape[0])
    height, dtype = x.shape[0], jt.matmul(x[:1], w[:1], out_dtype=out_dtype).dtype

    def place(e: jt.Scalar, carry: Any) -> Any:
        starts, start = carry
        stop = jt.minimum(start + jt.clip(jt.read(sizes, e), 0, height), height)
        return starts.at[e + 1].set(stop), stop

    starts, _ = jt.loop(0, w.shape[0], place, (jt.zeros(w.shape[0] + 1, "int32"), 0))

    def group(e: jt.Scalar, out: jt.Tensor) -> jt.Tensor:
        start = jt.read(starts, e)
        rows = jt.view(x, x.shape, (start, 0), valid=(jt.read(starts, e + 1) - start, None))
        return jt.assemble(out, jt.matmul(rows, w[e], out_dtype=dtype), (start, 0))

    return jt.loop(0, w.shape[0], group, jt.zeros((height, w.shape[2]), dtype), parallel=True)
