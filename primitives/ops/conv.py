"""Two-dimensional convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jtile.primitives.errors import ArgumentError, DTypeError, ShapeError
from jtile.primitives.ir import Boxed, Op, Var
from jtile.primitives.ops.boxes import masked
from jtile.primitives.ops.elementwise import common_dtype
from jtile.primitives.ops.matmul import accumulator
from jtile.primitives.ops.overhang import read_window
from jtile.primitives.ops.shapes import expand_dims, transpose
from jtile.primitives.ops.windows import window
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor, as_tensor, static_int
from jtile.primitives.types import TensorType

Pair = tuple[int, int]
Padding = tuple[tuple[Int, Int], ...]

# For each layout, the transposes that bring the input to NCHW, the weights to OIHW and the result back.
_LAYOUTS = {"NCHW": ((0, 1, 2, 3),) * 3, "NHWC": ((0, 3, 1, 2), (3, 2, 0, 1), (0, 2, 3, 1))}


def _reach(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


def _positions(length: Int, pads: tuple[Int, Int], reach: int, stride: int) -> Int:
    return al.maximum(al.add(al.div(al.add(length, *pads, -reach), stride), 1), 0)


def _infer_conv(
    x: TensorType, w: TensorType, *, size: Pair, stride: Pair, padding: Padding, dilation: Pair, groups: int
) -> TensorType:
    if x.ndim != 4 or w.ndim != 4 or groups < 1 or w.shape[0] % groups or w.shape[1] * groups != x.shape[1]:
        raise ShapeError(
            f"conv2d: in {groups} group(s), weights of shape {w.shape} (as OIHW) do not fit an input of "
            f"shape {x.shape} (as NCHW); I times groups must equal C, and groups must divide O"
        )
    if x.dtype != w.dtype:
        raise DTypeError(f"conv2d: the types {x.dtype} and {w.dtype} differ")
    extents = map(_positions, x.valid[2:], padding, map(_reach, w.shape[2:], dilation), stride)
    valid = (x.valid[0], w.valid[0], *map(al.minimum, extents, size))
    return TensorType((x.shape[0], w.shape[0], *size), accumulator(x.dtype), valid)


def _conv(x: Boxed, w: Boxed, *, size: Pair, stride: Pair, padding: Any, dilation: Pair, groups: int) -> Any:
    dtype = accumulator(x.data.dtype)
    image, weights = masked(x, 0, [1, 2, 3]).astype(dtype), masked(w, 0, [1, 2, 3]).astype(dtype)
    spans = [
        (n - 1) * step + _reach(*tap) for n, step, tap in zip(size, stride, zip(w.data.shape[2:], dilation))
    ]
    room = [max(before, 0) if isinstance(before, int) else span for (before, _), span in zip(padding, spans)]
    image = lax.pad(
        image, np.zeros((), dtype), [(0, 0, 0), (0, 0, 0), *((n, span, 0) for n, span in zip(room, spans))]
    )
    # A window beyond either end is clamped to one that also holds only zeros.
    offsets = [0, 0, *(n - before for n, (before, _) in zip(room, padding))]
    image = read_window(image, (*image.shape[:2], *spans), offsets)
    return lax.conv_general_dilated(
        image,
        weights,
        stride,
        "VALID",
        None,
        dilation,
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
    )


def _conv_follows(x: TensorType, w: TensorType, *, groups: int, **_: Any) -> list[list[int | None]]:
    return [[0, None, None, None], [1 if groups == 1 else None, None, None, None]]


# NCHW by OIHW, into `size` rows and columns. Whatever lies outside either operand's box counts as 0.
conv_p = Op("conv", _infer_conv, _conv, _conv_follows, unit="cube")
ROWS = 2  # no operand follows this axis of the result, but `conv_band` can cut it


def conv_band(x: Var, w: Var, first: Int, count: int, *, size: Pair, padding: Padding, **params: Any) -> Var:
    """`count` rows of a convolution from `first` on. Less padding at the top moves the window down."""
    (top, bottom), sides = padding
    moved = (al.sub(top, al.mul(first, params["stride"][0])), bottom), sides
    band = conv_p(x, w, size=(count, size[1]), padding=moved, **params)
    images, channels, _, columns = band.aval.shape
    return window(band, band.aval.shape, valid=(images, channels, al.sub(size[0], first), columns))


def _pair(what: str, value: Any, least: int) -> Pair:
    items = [
        static_int(n, f"conv2d's {what}") for n in (value if isinstance(value, Sequence) else [value] * 2)
    ]
    if len(items) != 2 or min(items) < least:
        raise ArgumentError(f"conv2d: {what} is one or two ints of at least {least}, but got {value!r}")
    return items[0], items[1]


def _padding(padding: Any, lengths: Sequence[Int], reaches: Sequence[int], stride: Pair) -> Padding:
    if not isinstance(padding, str):
        sides = padding if isinstance(padding, Sequence) and len(padding) == 2 else [padding] * 2
        return tuple(_pair("padding", side, 0) for side in sides)
    if padding.lower() not in ("valid", "same"):
        raise ArgumentError(f"conv2d: padding may be 'valid' or 'same', but got {padding!r}")
    if padding.lower() == "valid":
        return (0, 0), (0, 0)
    totals = [
        al.maximum(al.sub(reach - 1, al.mod(al.sub(n, 1), step)), 0)
        for n, reach, step in zip(lengths, reaches, stride)
    ]
    return tuple((al.div(total, 2), al.sub(total, al.div(total, 2))) for total in totals)


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "NCHW",
    out_dtype: Any = None,
) -> Tensor:
    """Cross-correlation of the valid box of `x` with `w`, which is OIHW, or HWIO for the layout NHWC."""
    x, w = as_tensor(x), as_tensor(w)
    if layout not in _LAYOUTS:
        raise ArgumentError(f"conv2d: the layout is 'NCHW' or 'NHWC', but got {layout!r}")
    if x.ndim != 4 or w.ndim != 4:
        raise ShapeError(
            f"conv2d: the input and weights have rank 4, but their shapes are {x.shape} and {w.shape}"
        )
    dtype, (to_nchw, to_oihw, back) = common_dtype(x, w), _LAYOUTS[layout]
    x, w = transpose(x, to_nchw).astype(dtype), transpose(w, to_oihw).astype(dtype)
    stride, dilation = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    reaches = list(map(_reach, w.shape[2:], dilation))
    size = tuple(
        map(_positions, x.shape[2:], _padding(padding, x.shape[2:], reaches, stride), reaches, stride)
    )
    if 0 in size or 0 in w.shape[2:]:
        raise ShapeError(
            f"conv2d: a window reaching {reaches} does not fit {x.shape[2:]} with padding {padding!r}"
        )
    pads = _padding(padding, x.type.valid[2:], reaches, stride)
    params = {"stride": stride, "padding": pads, "dilation": dilation, "groups": static_int(groups, "groups")}
    result = transpose(Tensor(conv_p(x.ir, w.ir, size=size, **params)), back)
    if bias is not None:
        if (bias := as_tensor(bias)).shape != w.shape[:1]:
            raise ShapeError(
                f"conv2d: the bias has shape {bias.shape}, but there are {w.shape[0]} output channels"
            )
        result = result + (expand_dims(bias, (1, 2)) if layout == "NCHW" else bias).astype(result.dtype)
    return result if out_dtype is None else result.astype(out_dtype)
