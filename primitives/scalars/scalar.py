"""`Scalar`, the public face of an integer expression, and its way into the IR."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jtile.primitives.checks import check_overflow_p, emit_check, is_checking
from jtile.primitives.errors import ArgumentError, DTypeError, TraceError
from jtile.primitives.ir import Op, Scope, current_scope, fresh_symbol, is_tracing, require_visible
from jtile.primitives.operators import Operators
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars import json_list
from jtile.primitives.scalars.expr import PYTHON_OPS, Expr, Int, Symbol, bounds, fold, magnitude, symbols_of
from jtile.primitives.types import ScalarType, default_int, integer_range

# Indices are computed in 64 bits and the simplifier assumes that they never wrap. Terms that could
# come close are bound to a symbol of their own, clamped far beyond the size of any array.
_WIDE = 2**57
_CLAMP = 2**46


class Scalar(Operators):
    """An immutable integer expression whose value may be known only at run time."""

    __slots__ = ("_spelling", "expr", "scope")

    def __init__(self, expr: Int, scope: Scope | None = None, spelling: Int | None = None) -> None:
        self.expr = expr  # simplified
        self._spelling = expr if spelling is None else spelling  # as the user wrote it
        self.scope = scope if isinstance(expr, Expr) else None

    @property
    def value(self) -> int | None:
        """The int, or `None` when it is not known yet."""
        return None if isinstance(self.expr, Expr) else self.expr

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The least and greatest value that it can take; either may be infinite."""
        return bounds(self.expr)

    def simplify(self) -> Scalar:
        return Scalar(self.expr, self.scope)

    def evaluate(self, values: Mapping[str, Any] | None = None) -> int:
        """The value, given the symbols' by name. A call's callee is given as a function."""
        given = values or {}

        def look_up(symbol: Symbol) -> Any:
            if symbol.name in given:
                return int(value) if isinstance(value := given[symbol.name], numbers.Integral) else value
            if symbol.lo == symbol.hi:
                return symbol.lo
            raise ArgumentError(f"evaluating {self} needs a value for {symbol.name!r}")

        ops = {**PYTHON_OPS, "symbol": look_up, "call": lambda callee, *args: int(callee(*args))}
        return fold(self._spelling, ops, {})

    def to_json(self) -> list[int | str]:
        return json_list.dump(self._spelling)

    @staticmethod
    def from_json(items: list[int | str]) -> Scalar:
        spelling = json_list.load(items)
        return Scalar(fold(spelling, al.SIMPLIFY, {}), None, spelling)

    def _known(self, use: str) -> int:
        if isinstance(self.expr, Expr):
            raise TraceError(
                f"Python needs {use}, but {self} is known only at run time; use `jt.cond` or `jt.where` in "
                "place of `if`, `jt.loop` in place of `range`, or make the argument static"
            )
        return self.expr

    def __bool__(self) -> bool:
        return bool(self._known("a truth value"))

    def __index__(self) -> int:
        return self._known("an int")

    __int__ = __index__

    def __hash__(self) -> int:
        return hash(self.expr)

    def __repr__(self) -> str:
        return repr(self._spelling)

    def __pos__(self) -> Scalar:
        return apply("pos", self)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __abs__(self) -> Scalar:
        return apply("max", self, -self)


def symbol(name: str, value: int | None = None) -> Scalar:
    """A free symbol, with a known value if one is given."""
    if not isinstance(name, str) or not (value is None or isinstance(value, numbers.Integral)):
        raise DTypeError(f"symbol takes a str and optionally an int, but got {name!r} and {value!r}")
    node = Symbol(name) if value is None else Symbol(name, int(value), int(value))
    return Scalar(al.settled(node), None, node)


def is_scalar(x: Any) -> bool:
    return isinstance(x, Scalar | numbers.Integral | np.bool_)


def apply(op: str, *operands: Any) -> Scalar:
    scalars = [x if isinstance(x, Scalar) else Scalar(int(x)) for x in operands]
    scopes = sorted((x.scope for x in scalars if x.scope), key=lambda scope: len(scope.chain))
    if any(scope not in scopes[-1].chain for scope in scopes):
        require_visible(Scope(), "a scalar")
    simplified = al.SIMPLIFY[op](*(x.expr for x in scalars))
    if is_checking() and all(s.role != "free" for x in scalars for s in symbols_of(x.expr)):
        _check_arithmetic(op, simplified, *map(exact, scalars))
    return Scalar(simplified, scopes[-1] if scopes else None, Expr(op, *(x._spelling for x in scalars)))


def _check_arithmetic(op: str, result: Int, *operands: Int) -> None:
    op, operands = ("sub", (0, *operands)) if op == "neg" else (op, operands)
    (least, most), (lo, hi) = integer_range(default_int()), bounds(result)
    if op in ("div", "mod"):
        emit_check(al.truth(operands[1]), "scalar division of {} by zero", operands[0])
    elif op in ("add", "sub", "mul") and (lo < least or hi > most):
        check_overflow_p(operator=op, operands=operands, dtype=default_int())


def in_scope(expr: Int) -> Scalar:
    """Wraps an expression over the symbols of the region being built."""
    return Scalar(expr, current_scope() if is_tracing() else None)


def exact(x: Scalar | int) -> Int:
    """The expression of a scalar that is about to enter the program."""
    if not isinstance(x, Scalar):
        return int(x)
    require_visible(x.scope, f"the scalar {x}" if x.scope and x.scope not in current_scope().chain else "")
    if free := sorted(s.name for s in symbols_of(x.expr) if s.role == "free"):
        raise TraceError(
            f"the free symbol {free[0]!r} has no value inside a kernel; pass an int as an argument"
        )
    return x.expr


def is_wide(x: Int) -> bool:
    return max(magnitude(x), x.peak if isinstance(x, Expr) else 0) > _WIDE


def narrowed(x: Int) -> Int:
    """`x` in a form whose evaluation cannot overflow, fit to serve as an offset, extent or condition."""
    if not isinstance(x, Expr):
        return x if abs(x) <= _WIDE else max(-_CLAMP, min(x, _CLAMP))
    if not is_wide(x):
        return x
    terms, constant = al.linear(x)
    kept = {atom: factor for atom, factor in terms.items() if not is_wide(al.mul(factor, atom))}
    narrow = al.from_linear(kept, constant)
    narrow = 0 if is_wide(narrow) else narrow
    wide = al.sub(x, narrow)
    scope = current_scope()
    if (bound := scope.recall((clamp_p, wide))) is None:
        bound = scope.memo[clamp_p, wide] = clamp_p(expr=wide).aval.expr
    return al.add(bound, narrow)


def _infer_clamp(*, expr: Int, limit: Int | None = None) -> ScalarType:
    lo, hi = (int(max(-_CLAMP, min(end, _CLAMP))) for end in bounds(expr))
    return ScalarType(fresh_symbol("wide", lo, hi, limit=limit), np.dtype(np.int64))


# Evaluates `expr` with wrapping arithmetic and clamps it to the bounds of the result's symbol.
# A pass that knows the value to stay below a `limit` may say so.
clamp_p = Op("clamp", _infer_clamp)
# Makes a variable of an expression, to be a carry or a result.
scalar_p = Op("scalar", lambda *, expr, dtype: ScalarType(expr, dtype))


def scalar_var(expr: Int) -> Any:
    return scalar_p(expr=expr, dtype=default_int())


def index_var(expr: Int) -> Any:
    """An expression as a 64-bit variable, such as the counter that a loop's body takes."""
    return scalar_p(expr=expr, dtype=np.dtype(np.int64))
