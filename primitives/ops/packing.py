"""Packed weight layouts.

Both layouts cut a matrix into panels of columns, and store each panel row by row, with a few
neighbouring rows interleaved where dot-product instructions want them so. Saved data depends on
these definitions, so they never change; a new layout gets a new name.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jtile.primitives.errors import ArgumentError, DTypeError, ShapeError
from jtile.primitives.ir import Boxed, Op
from jtile.primitives.operators import Operators
from jtile.primitives.ops.shapes import moveaxis, reshape, swapaxes
from jtile.primitives.ops.windows import fill, view
from jtile.primitives.tensor import Tensor, as_tensor
from jtile.primitives.types import Shape, TensorType


class Blocking(NamedTuple):
    """`(r, c)` lies in panel `c // panel`, at `(r // group * panel + c % panel) * group + r % group`."""

    panel: int
    group: int
    rows: int  # after padding
    stored: Shape  # the last four axes of the packed data


def blocking(layout: str, dtype: np.dtype, matrix: tuple[int, int]) -> Blocking:
    rows, columns = matrix
    if layout == "native":
        group = {"bfloat16": 2, "int8": 4}.get(dtype.name, 1)
        groups = -(-rows // group)
        return Blocking(64, group, groups * group, (-(-columns // 64), groups, 64, group))
    if layout != "nz":
        raise ArgumentError(f"the packed layouts are 'native' and 'nz', but got {layout!r}")
    if dtype.itemsize == 8 or dtype == np.bool_:
        raise DTypeError(f"the NZ layout is for 8-, 16- and 32-bit numbers, but got {dtype}")
    panel = 8 if dtype == np.float32 else 32 if dtype.itemsize == 1 else 16
    blocks = -(-rows // 16)
    return Blocking(panel, 1, blocks * 16, (-(-columns // panel), blocks, 16, panel))


def _infer_unpack(data: TensorType, *, layout: str, matrix: tuple[int, int]) -> TensorType:
    stored = blocking(layout, data.dtype, matrix).stored
    if data.shape[-4:] != stored or data.valid[-4:] != stored:
        raise ShapeError(
            f"a {matrix} matrix packed as {layout!r} ends in the shape {stored}, but the data is {data}"
        )
    return TensorType((*data.shape[:-4], *matrix), data.dtype, (*data.valid[:-4], *matrix))


def _unpack(data: Boxed, *, layout: str, matrix: tuple[int, int]) -> Any:
    panel, group, rows, (panels, *_) = blocking(layout, data.data.dtype, matrix)
    batch = data.data.shape[:-4]
    blocks = data.data.reshape(*batch, panels, rows // group, panel, group)
    plain = jax.numpy.moveaxis(blocks, (-4, -2), (-2, -1)).reshape(*batch, rows, panels * panel)
    return plain[..., : matrix[0], : matrix[1]]


unpack_p = Op("unpack", _infer_unpack, _unpack)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Packed(Operators):
    """An array in a packed layout, accepted wherever the array is. `matrix` is its last two sizes."""

    data: Any
    layout: str = dataclasses.field(metadata={"static": True})
    matrix: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-4], *self.matrix)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise DTypeError(f"NumPy cannot read an array packed as {self.layout!r}; use `jt.unpack`")


def pack(x: Any, layout: str = "native") -> Packed:
    """`x` in the layout `"native"`, which is the fastest for weights, or `"nz"`."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"pack needs at least two axes, but the shape is {x.shape}")
    batch, matrix = x.shape[:-2], (x.shape[-2], x.shape[-1])
    panel, group, rows, stored = blocking(layout, x.dtype, matrix)
    padded = (*batch, rows, stored[0] * panel)
    whole = fill(x if padded == x.shape else view(x, padded, [0] * x.ndim))
    blocks = moveaxis(reshape(whole, (*batch, rows // group, group, stored[0], panel)), -2, -4)
    return Packed(reshape(swapaxes(blocks, -1, -2), (*batch, *stored)), layout, matrix)


def unpack(packed: Packed | Tensor) -> Tensor:
    """The plain array. Inside a kernel this moves no data."""
    if isinstance(packed, Tensor):  # a kernel's packed arguments arrive as tensors
        return packed
    if not isinstance(packed, Packed):
        raise DTypeError(f"unpack takes a `jt.Packed`, but got {type(packed).__name__}")
    return Tensor(unpack_p(as_tensor(packed.data).ir, layout=packed.layout, matrix=tuple(packed.matrix)))


as_tensor.register(Packed, unpack)
