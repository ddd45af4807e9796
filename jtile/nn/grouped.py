"""A matmul whose rows fall into groups of run-time sizes, each with a weight of its own."""

from __future__ import annotations

from typing import Any

import jtile as jt
from jtile.nn.checks import require_ints, require_shape

ROWS, COLUMNS = 256, 256  # of a tile of the result


@jt.kernel(static_argnames="out_dtype")
def grouped_matmul(x: Any, w: Any, sizes: Any, *, out_dtype: Any = None) -> Any:
    """The first `sizes[0]` rows of `x [M, K]` times `w[0]`, the next `sizes[1]` times `w[1]`, and so on.

    `w` is `[E, K, N]`. Rows past the last group give 0. The result has the type that `matmul` would give.
    """
    require_shape("x", x, "M", "K")
    require_shape("w", w, "E", x.shape[1], "N")
    require_ints("sizes", sizes, w.shape[0])
    (height, depth), (groups, _, width) = x.shape, w.shape
    rows, columns = max(min(ROWS, height), 1), max(min(COLUMNS, width), 1)
    dtype = jt.matmul(x[:1], w[:1], out_dtype=out_dtype).dtype

    def column_of_tiles(left: jt.Scalar, out: jt.Tensor) -> jt.Tensor:
        def tile(top: jt.Scalar, out: jt.Tensor) -> jt.Tensor:
            def group(e: jt.Scalar, carry: Any) -> Any:
                block, start = carry
                stop = start + jt.clip(jt.read(sizes, e), 0, height)
                first = jt.maximum(start, top)
                count = jt.minimum(stop, top + rows) - first

                def multiply() -> jt.Tensor:
                    members = jt.view(x, (rows, depth), (first, 0), valid=(count, None))
                    return jt.assemble(block, members @ w[e, :, jt.ds(left, columns)], (first - top, 0))

                return jt.cond(count > 0, multiply, lambda: block), stop

            block, _ = jt.loop(0, groups, group, (jt.zeros((rows, columns), dtype), 0))
            inside = jt.view(block, block.shape, (0, 0), valid=(height - top, width - left))
            return jt.assemble(out, inside, (top, left))

        return jt.loop(0, height, tile, out, step=rows)

    return jt.loop(0, width, column_of_tiles, jt.zeros((height, width), dtype), step=columns)
