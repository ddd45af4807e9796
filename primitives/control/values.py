"""Pytrees of tensors and scalars, as they cross the edge of a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jtile.primitives.ir import Region, Var, fresh_symbol
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, bounds, symbols_of
from jtile.primitives.scalars.integers import Kind, fits, is_wide, promoted, wrapped
from jtile.primitives.scalars.scalar import Scalar, in_scope, is_scalar, scalar_p, stored_type
from jtile.primitives.tensor import Tensor, as_tensor
from jtile.primitives.types import ScalarType, Type, default_int, integer_range, is_float

_INT64 = np.dtype(np.int64)


def to_var(leaf: Any) -> Var:
    if not is_scalar(leaf):
        return as_tensor(leaf).ir
    type_ = stored_type(leaf)
    return scalar_p(expr=type_.expr, dtype=type_.dtype, weak=type_.weak)


def from_var(var: Var) -> Tensor | Scalar:
    if not isinstance(var.aval, ScalarType):
        return Tensor(var)
    expr = var.aval.expr
    return in_scope(al.settled(expr) if isinstance(expr, Expr) else expr, Kind(var.aval.dtype, var.aval.weak))


def adopt_type(var: Var, other: Var) -> Var:
    """Gives a scalar or a Python number the type of the value that it must match, if that can hold it."""
    is_a_scalar = isinstance(var.aval, ScalarType)
    if not (is_a_scalar or var.aval.weak) or var.aval.shape != other.aval.shape:
        return var
    if is_a_scalar and isinstance(other.aval, ScalarType):
        return _promoted_scalar(var, other)
    tensor, dtype = as_tensor(from_var(var)), other.aval.dtype
    if other.aval.weak:
        return tensor.ir if tensor.dtype == dtype else (tensor + dtype.type(0).item()).ir
    if not var.aval.weak:
        return tensor.astype(dtype).ir if jnp.result_type(tensor.dtype, dtype) == dtype else tensor.ir
    lossy = (tensor.dtype.kind == "f" and not is_float(dtype)) or _overflows(var, dtype)
    return var if lossy else tensor.astype(dtype).ir


def _overflows(var: Var, dtype: np.dtype) -> bool:
    """Whether `var` is a constant that `dtype` cannot hold."""
    is_constant = isinstance(var.aval, ScalarType) and isinstance(var.aval.expr, int)
    return is_constant and dtype.kind in "biu" and not fits(var.aval.expr, dtype)


def _promoted_scalar(var: Var, other: Var) -> Var:
    own = Kind(var.aval.dtype, var.aval.weak)
    kind = promoted(own, Kind(other.aval.dtype, other.aval.weak))
    assert kind.dtype is not None
    if any(x.aval.weak and _overflows(x, kind.dtype) for x in (var, other)):  # such as -1 beside a uint8
        kind = promoted(Kind(default_int()), kind)
    if kind == own or kind.dtype is None or is_float(kind.dtype):
        return var
    return scalar_p(expr=wrapped(var.aval.expr, kind), dtype=kind.dtype, weak=kind.weak)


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
