"""JAX's integer types, applied to expressions: promotion, wrapping, and each operator's value.

Expressions are exact, and JAX's integers wrap. Sums and products agree with JAX in their low bits
whether or not each step wraps, so those of `int32` and `int64` stay exact for as long as possible,
which keeps offsets linear. They are wrapped when something needs their value, such as a comparison.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, bounds, magnitude, peak
from jtile.primitives.scalars.facts import NOTHING
from jtile.primitives.types import default_int, integer_range

WIDE = 2**57  # beyond this a few more additions could overflow the 64 bits in which expressions are evaluated
_RING = ("add", "sub", "mul", "neg", "pos", "invert")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
LOGIC = ("and", "or", "not")
# What JAX's operators do to bools.
_ON_BOOLS = {
    "add": "or",
    "mul": "and",
    "bit_and": "and",
    "bit_or": "or",
    "bit_xor": "ne",
    "invert": "not",
    "abs": "pos",
}


class Kind(NamedTuple):
    """A scalar's type. With no `dtype` it is like Python's int: it never wraps, and adopts any type."""

    dtype: np.dtype | None
    weak: bool = False


UNBOUNDED, BOOL = Kind(None, True), Kind(np.dtype(bool))


class Integer(NamedTuple):
    """An expression with a type. If it is `pending`, its value is `expr` once that has been wrapped."""

    expr: Int
    kind: Kind = UNBOUNDED
    pending: bool = False

    @property
    def value(self) -> Int:
        return wrapped(self.expr, self.kind) if self.pending else self.expr

    def as_kind(self, kind: Kind) -> Int:
        """The value after a cast."""
        keeps = self.kind != UNBOUNDED and kind != UNBOUNDED and self.kind.dtype == kind.dtype
        return self.value if keeps else wrapped(self.value, kind)


def is_wide(x: Int) -> bool:
    return max(magnitude(x), peak(x)) > WIDE


def fits(x: Int, dtype: np.dtype) -> bool:
    (lo, hi), (least, most) = bounds(x), integer_range(dtype)
    return (0 if dtype.kind == "u" else least) <= lo and hi <= most


def wrapped(x: Int, kind: Kind) -> Int:
    if kind.dtype is None or kind == BOOL:
        return x
    return al.wrap(x, *integer_range(kind.dtype), NOTHING.le)


def promoted(*kinds: Kind) -> Kind:
    """The type in which JAX combines these."""
    return _promoted(kinds, default_int())


@functools.cache
def _promoted(kinds: tuple[Kind, ...], _default: np.dtype) -> Kind:
    if all(kind.dtype is None for kind in kinds):
        return UNBOUNDED
    with jax.numpy_dtype_promotion("standard"):
        samples = (0 if kind.weak else kind.dtype for kind in kinds)
        return Kind(*jax.dtypes.result_type(*samples, return_weak_type_flag=True))


def common_kind(operands: Sequence[Integer]) -> Kind:
    """`promoted`, except that a count too large for every type stays exact."""
    if any(x.kind == UNBOUNDED and not fits(x.expr, default_int()) for x in operands):
        return UNBOUNDED
    return promoted(*(x.kind for x in operands))


def spelled_for(op: str, operands: Sequence[Integer]) -> str:
    """The operator that `op` comes to on these operands: on bools, arithmetic is logic."""
    return _ON_BOOLS.get(op, op) if all(x.kind == BOOL for x in operands) else op


def operate(op: str, operands: Sequence[Integer], kind: Kind) -> Integer | None:
    """`op` on operands promoted to `kind`; `None` if no expression gives JAX's result."""
    if op in LOGIC:
        return Integer(al.SIMPLIFY[op](*(x.value for x in operands)), BOOL)
    if kind.dtype is not None and (kind.dtype == np.uint64 or kind.dtype.kind == "f"):
        return None
    if op == "select":
        return Integer(al.select(operands[0].value, *(x.as_kind(kind) for x in operands[1:])), kind)
    if kind == BOOL and op not in (*COMPARISONS, "pos", "min", "max"):
        return None
    if op in _RING:
        terms = [x.expr if kind != UNBOUNDED and x.kind.dtype == kind.dtype else x.value for x in operands]
        return _overflowing(al.sub(-1, *terms) if op == "invert" else al.SIMPLIFY[op](*terms), kind)
    values = [x.as_kind(kind) for x in operands]
    if op in ("eq", "ne") and kind.dtype is not None and kind.dtype.kind == "u":
        values = [wrapped(x, kind) for x in values]  # `read` gives -1 outside a table of any type
    if op in COMPARISONS:
        return Integer(al.SIMPLIFY[op](*values), BOOL)
    if op in ("min", "max", *al.BITWISE):
        return Integer(al.SIMPLIFY[op](*values), kind)
    if op == "abs":
        (x,) = values
        return _overflowing(al.maximum(x, al.neg(x), 0), kind) if _is_plain(x, kind) else None
    result = _quotient(op, values, kind)
    return None if result is None else _overflowing(result, kind)


def _overflowing(x: Int, kind: Kind) -> Integer:
    if kind.dtype is not None and kind.dtype.kind == "i" and kind.dtype.itemsize >= 4:
        return Integer(x, kind, pending=True)
    return Integer(wrapped(x, kind), kind)


def _is_plain(x: Int, kind: Kind) -> bool:
    """Whether `x` can be negated and added to with no overflow that would matter."""
    return kind == UNBOUNDED or not is_wide(x)


def _quotient(op: str, values: Sequence[Int], kind: Kind) -> Int | None:
    a, b = values
    is_one_term = isinstance(a, Expr) and a.op not in ("add", "mul")
    by_constant = isinstance(b, int) and 0 < b < WIDE
    if not ((_is_plain(a, kind) and _is_plain(b, kind)) or (is_one_term and by_constant)):
        return None
    if op == "mod":
        return al.mod(a, b)
    if op == "div":
        quotient = al.div(a, b)
    else:
        quotient = al.cdiv(a, b) if _is_plain(a, kind) else al.add(al.div(a, b), al.truth(al.mod(a, b)))
    if kind.dtype is None:
        return quotient
    by_zero = -1 if kind.dtype.kind == "u" else al.sub(-1, al.truth(a))
    return al.select(b, quotient, by_zero)
