"""The reverse rules of the matrix product and the convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jtile.lowering.transforms.boxes import cast, cut, part, placed
from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Var
from jtile.primitives.ops.conv import conv_p
from jtile.primitives.ops.creation import zeros
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.ops.shapes import expand_dims, flip, rearrange, reshape, stride_p, swapaxes
from jtile.primitives.ops.windows import fill
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import replaced


def _alike(cotangent: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the operand's type, so that the backward product runs as fast as the forward one."""
    dtype = other.dtype if other.dtype.itemsize > 1 else np.dtype(jnp.bfloat16)
    return cast(cotangent, dtype), cast(other, dtype)


def matmul(cotangent: Tensor, place: int, _: Tensor, a: Tensor, b: Tensor, *, precision: str) -> Tensor:
    own = (a, b)[place]
    cotangent, other = _alike(cotangent, (b, a)[place])
    summed = [axis for axis in range(own.ndim - 2) if own.shape[axis] != cotangent.shape[axis]]
    if summed:
        depth = own.ndim - 1 - place
        box = [al.minimum(*extents) for extents in zip(cotangent.type.valid, other.type.valid)]
        cotangent, other = (_folded(x, box, summed, depth) for x in (cotangent, other))
    other = swapaxes(other, -1, -2)
    left, right = (other, cotangent) if place else (cotangent, other)
    return Tensor(matmul_p(left.ir, right.ir, precision=precision))


def _folded(x: Tensor, box: Sequence[Int], axes: list[int], into: int) -> Tensor:
    """`x` with batch `axes` joined to the contracted axis, so that the product sums over them too."""
    joined = [*axes, into]
    x = cut(x, [box[axis] if axis in joined else size for axis, size in enumerate(x.shape)])
    kept = [1 if axis in axes else n for axis, n in enumerate(x.type.valid)]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    shape[into] = math.prod(x.shape[axis] for axis in joined)
    order = [
        one for axis in range(x.ndim) if axis not in axes for one in (joined if axis == into else [axis])
    ]
    return cut(reshape(rearrange(fill(x), order), shape), replaced(kept, into, shape[into]))


def dilated(x: Tensor, steps: Sequence[int]) -> Tensor:
    """`x` with `step - 1` zeros after each element."""
    for axis, step in enumerate(steps):
        if step > 1:
            column = expand_dims(x, axis + 1)
            rows = fill(part(column, replaced(column.shape, axis + 1, step)))
            x = reshape(rows, replaced(x.shape, axis, x.shape[axis] * step))
    return x


def conv(cotangent: Tensor, place: int, _: Tensor, x: Tensor, w: Tensor, **params: Any) -> Tensor:
    cotangent, other = _alike(cotangent, (w, x)[place])
    if place == 0:
        return _conv_input(
            cotangent, fill(cut(other, (cotangent.type.valid[1], *w.shape[1:]))), x.shape, **params
        )
    return _conv_weights(
        fill(cotangent), cut(other, (cotangent.type.valid[0], *x.shape[1:])), w.shape, **params
    )


def _on_canvas(x: Tensor, size: Sequence[int], shifts: Sequence[Int]) -> Tensor:
    """Images of `size`, which hold those of `x` moved by `shifts` of either sign, and zeros."""
    shown = part(x, x.shape, (0, 0, *(al.maximum(al.neg(shift), 0) for shift in shifts)))
    return placed(zeros((*x.shape[:2], *size), x.dtype), shown, (0, 0, *(al.maximum(n, 0) for n in shifts)))


def _conv_input(
    cotangent: Tensor,
    w: Tensor,
    shape: Any,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    **_: Any,
) -> Tensor:
    """A convolution with the weights mirrored, and their input and output channels swapped."""
    outputs, inputs, *taps = w.shape
    turned = swapaxes(reshape(flip(w, (2, 3)), (groups, outputs // groups, inputs, *taps)), 1, 2)
    weights = reshape(turned, (groups * inputs, outputs // groups, *taps))
    margins = [(count - 1) * step for count, step in zip(taps, dilation)]
    image = _on_canvas(
        dilated(cotangent, (1, 1, *stride)),
        [size + margin for size, margin in zip(shape[2:], margins)],
        [al.sub(margin, before) for margin, (before, _) in zip(margins, padding)],
    )
    params = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": dilation, "groups": groups}
    return Tensor(conv_p(image.ir, weights.ir, size=shape[2:], **params))


def _conv_weights(
    cotangent: Tensor,
    x: Tensor,
    shape: Any,
    *,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    """One matrix product for each tap, over all images and positions."""
    outputs, inputs, rows, columns = shape
    spans = [(count - 1) * step + 1 for count, step in zip(size, stride)]
    reach = [span + (taps - 1) * step for span, taps, step in zip(spans, (rows, columns), dilation)]
    canvas = _on_canvas(x, reach, [before for before, _ in padding])
    depth = x.shape[0] * math.prod(size)
    left = reshape(swapaxes(cotangent, 0, 1), (groups, outputs // groups, depth))

    def tap(index: Int, total: Var) -> list[Var]:
        at = al.div(index, columns), al.mod(index, columns)
        seen = fill(part(canvas, (*x.shape[:2], *spans), (0, 0, *map(al.mul, at, dilation))))
        sampled = Tensor(stride_p(seen.ir, steps=(1, 1, *stride))) if stride != (1, 1) else seen
        right = swapaxes(reshape(swapaxes(sampled, 0, 1), (groups, inputs, depth)), 1, 2)
        product = Tensor(matmul_p(left.ir, right.ir, precision="highest"))
        return [placed(Tensor(total), reshape(product, (1, outputs, inputs)), (index, 0, 0)).ir]

    dtype = np.float32 if x.dtype.itemsize < 4 else x.dtype
    [by_tap] = build_loop(rows * columns, [zeros((rows * columns, outputs, inputs), dtype).ir], tap)
    return reshape(rearrange(Tensor(by_tap), (1, 2, 0)), shape)
