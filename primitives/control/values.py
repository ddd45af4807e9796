"""Pytrees of tensors and scalars, as they cross the edge of a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jtile.primitives.ir import Region, Var, fresh_symbol
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, bounds, symbols_of
from jtile.primitives.scalars.scalar import Scalar, exact, in_scope, is_scalar, is_wide, scalar_var
from jtile.primitives.tensor import Tensor, as_tensor
from jtile.primitives.types import ScalarType, Type, integer_range

_INT64 = np.dtype(np.int64)


def to_var(leaf: Any) -> Var:
    return scalar_var(exact(leaf)) if is_scalar(leaf) else as_tensor(leaf).ir


def from_var(var: Var) -> Tensor | Scalar:
    if not isinstance(var.aval, ScalarType):
        return Tensor(var)
    expr = var.aval.expr
    return in_scope(al.settled(expr) if isinstance(expr, Expr) else expr)


def is_weak(var: Var) -> bool:
    """Whether `var` stands for a Python number, which takes on the type of whatever it meets."""
    return isinstance(var.aval, ScalarType) or var.aval.weak


def escaping_types(regions: Sequence[Region], pred: Int = 1) -> list[Type]:
    """The result types of one region, or of the second of two if `pred` holds and else the first.

    An extent or value that depends on symbols bound inside gets a new symbol, which the equation binds.
    """
    inner = frozenset().union(*(region.binds for region in regions))
    known: dict[tuple[Int, ...], Int] = {}
    exported: dict[Any, Int] = {}

    def joined(*choices: Int) -> Int:
        if not symbols_of(choices) & inner:
            return al.select(pred, choices[-1], choices[0])
        if exported and symbols_of(choices) & inner <= exported.keys():
            return al.substitute(choices[0], exported)
        if choices not in known:
            ends = (
                integer_range(_INT64)
                if any(map(is_wide, choices))
                else [n for x in choices for n in bounds(x)]
            )
            known[choices] = al.settled(fresh_symbol("v", min(ends), max(ends)))
        return known[choices]

    if len(regions) == 1:  # boxes keep their form, in terms of the symbols that are results too
        scalars = [var.aval.expr for var in regions[0].outvars if isinstance(var.aval, ScalarType)]
        exported.update({symbol: joined(symbol) for symbol in scalars if symbol in inner})
    columns = zip(*([var.aval for var in region.outvars] for region in regions))
    return [types[0].with_ints(tuple(map(joined, *(type_.ints for type_ in types)))) for types in columns]
