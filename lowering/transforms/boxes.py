"""Moving a tensor from one valid box to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtile.primitives.ir import current_scope
from jtile.primitives.ops.creation import constant
from jtile.primitives.ops.windows import assemble_p, fill, window
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import TensorType


def within(inner: Sequence[Int], outer: Sequence[Int]) -> bool:
    """Whether one box provably lies in another."""
    return all(map(current_scope().facts.le, inner, outer))


def cut(x: Tensor, box: Sequence[Int]) -> Tensor:
    """`x` without what lies outside `box`."""
    limits = tuple(None if within([have], [most]) else most for have, most in zip(x.type.valid, box))
    return x if all(limit is None for limit in limits) else Tensor(window(x.ir, x.shape, valid=limits))


def padded(x: Tensor, box: Sequence[Int]) -> Tensor:
    """`x` with the box `box`, and zeros wherever that reaches beyond its own."""
    return cut(x if within(box, x.type.valid) else fill(x), box)


def filled(type_: TensorType, value: Any = 0, dtype: Any = None) -> Tensor:
    """A constant with the shape and the box of `type_`."""
    return cut(Tensor(constant(value, dtype or type_.dtype, type_.shape)), type_.valid)


def part(x: Tensor, shape: Sequence[int], offsets: Sequence[Int] | None = None, box: Any = None) -> Tensor:
    """`view`, at offsets that are expressions."""
    return Tensor(window(x.ir, tuple(shape), offsets, box))


def placed(dst: Tensor, src: Tensor, offsets: Sequence[Int], add: bool = False) -> Tensor:
    """`assemble`, at offsets that are expressions."""
    return Tensor(assemble_p(dst.ir, cast(src, dst.dtype).ir, offsets=tuple(offsets), add=add))


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)
