"""The reference arithmetic of windows: `lax` slices and updates that may overhang their array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jtile.primitives.ir import Boxed
from jtile.primitives.ops.boxes import box_mask
from jtile.primitives.types import Shape


def _nearest_block(
    dims: Shape, shape: Shape, offsets: Sequence[Any]
) -> tuple[list[Any], list[int], list[Any]]:
    """The start and size of the block inside `dims` nearest to a window, and the window's shift in it."""
    sizes = [min(dim, size) for dim, size in zip(dims, shape)]

    def clamp(x: Any, hi: int) -> Any:
        return max(0, min(x, hi)) if isinstance(x, int) else lax.clamp(np.int64(0), x, np.int64(hi))

    starts = [
        0 if dim == size else clamp(offset, dim - size) for offset, dim, size in zip(offsets, dims, sizes)
    ]
    # A unit window is either aligned with its block or empty.
    shifts = [clamp(at - start, size) if size > 1 else 0 for at, start, size in zip(offsets, starts, sizes)]
    return starts, sizes, shifts


def _is_zero(x: Any) -> bool:
    return isinstance(x, int) and x == 0


def _slice(data: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    return lax.dynamic_slice(data, [lax.convert_element_type(at, np.int64) for at in starts], sizes)


def read_window(data: Any, shape: Shape, offsets: Sequence[Any]) -> Any:
    """A window that may overhang, at a cost that does not depend on the size of `data`."""
    starts, sizes, shifts = _nearest_block(data.shape, shape, offsets)
    block = _slice(data, starts, sizes)
    room = [
        (0, want - have if _is_zero(shift) else want, 0) for want, have, shift in zip(shape, sizes, shifts)
    ]
    return _slice(lax.pad(block, np.zeros((), data.dtype), room), shifts, shape)


def write_window(data: Any, patch: Boxed, offsets: Sequence[Any], add: bool) -> Any:
    """`data` with the box of `patch` written, or added, at `offsets`. The box must fit."""
    starts, sizes, shifts = _nearest_block(data.shape, patch.data.shape, offsets)

    def shifted(x: Any) -> Any:
        room = [0 if _is_zero(shift) else size for size, shift in zip(sizes, shifts)]
        padded = lax.pad(x, np.zeros((), x.dtype), [(before, 0, 0) for before in room])
        return _slice(padded, [before - shift for before, shift in zip(room, shifts)], sizes)

    old = _slice(data, starts, sizes)
    new = old + shifted(patch.data) if add else shifted(patch.data)
    if (mask := box_mask(patch.data.shape, patch.box)) is not None:
        new = lax.select(shifted(mask), new, old)
    return lax.dynamic_update_slice(data, new, [lax.convert_element_type(at, np.int64) for at in starts])
