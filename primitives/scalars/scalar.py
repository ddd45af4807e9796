"""`Scalar`, the public face of an integer expression, and its way into the IR."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jtile.primitives.checks import check_overflow_p, emit_check, is_checking
from jtile.primitives.errors import ArgumentError, DTypeError, TraceError
from jtile.primitives.ir import Op, Scope, current_scope, fresh_symbol, is_tracing, require_visible
from jtile.primitives.operators import Operators
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars import json_list
from jtile.primitives.scalars.expr import PYTHON_OPS, Expr, Int, Symbol, bounds, fold, magnitude, symbols_of
from jtile.primitives.scalars.integers import (
    BOOL,
    COMPARISONS,
    LOGIC,
    UNBOUNDED,
    WIDE,
    Integer,
    Kind,
    common_kind,
    fits,
    is_wide,
    operate,
    spelled_for,
    wrapped,
)
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.types import ScalarType, default_int

# Indices are computed in 64 bits and the simplifier assumes that they never wrap. Terms that could
# come close are bound to a symbol of their own, clamped far beyond the size of any array.
_CLAMP = 2**46


class Scalar(Operators):
    """An immutable 0-d integer or bool whose value may be known only at run time."""

    __slots__ = ("_spelling", "integer", "scope")
    shape, ndim, size = (), 0, 1

    def __init__(self, integer: Integer, scope: Scope | None = None, spelling: Int | None = None) -> None:
        self.integer = integer  # simplified
        self._spelling = integer.expr if spelling is None else spelling  # as the user wrote it
        self.scope = scope if isinstance(integer.expr, Expr) else None

    @property
    def expr(self) -> Int:
        return self.integer.expr

    @property
    def dtype(self) -> np.dtype:
        return default_int() if (dtype := self.integer.kind.dtype) is None else dtype

    @property
    def weak_type(self) -> bool:
        return self.integer.kind.weak

    @property
    def value(self) -> int | None:
        """The int, or `None` when it is not known yet."""
        return None if isinstance(self.expr, Expr) else self.expr

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The least and greatest value that it can take; either may be infinite."""
        return bounds(self.expr)

    @property
    def is_literal(self) -> bool:
        """Whether it is a number as it was given, with no arithmetic behind it."""
        return isinstance(self._spelling, int)

    def simplify(self) -> Scalar:
        return Scalar(self.integer, self.scope)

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
        is_test = isinstance(spelling, Expr) and spelling.op in (*COMPARISONS, *LOGIC)
        return Scalar(
            Integer(fold(spelling, al.SIMPLIFY, {}), BOOL if is_test else UNBOUNDED), None, spelling
        )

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

    if TYPE_CHECKING:  # `ops.methods` supplies these

        def __neg__(self) -> Scalar: ...

        def __invert__(self) -> Scalar: ...


@naming_arguments
def symbol(name: str, value: int | None = None) -> Scalar:
    """A free symbol, with a known value if one is given."""
    if not isinstance(name, str) or not (value is None or isinstance(value, numbers.Integral)):
        raise DTypeError(f"symbol takes a str and optionally an int, but got {name!r} and {value!r}")
    node = Symbol(name) if value is None else Symbol(name, int(value), int(value))
    return Scalar(Integer(al.settled(node)), None, node)


def is_scalar(x: Any) -> bool:
    return isinstance(x, Scalar | numbers.Integral | np.bool_)


def integer_of(x: Any) -> Integer:
    """A scalar, a Python int or bool, or one of NumPy's, with its type."""
    if isinstance(x, Scalar):
        return x.integer
    if isinstance(x, bool | np.bool_):
        return Integer(int(x), BOOL)
    if isinstance(x, np.integer):
        kind = Kind(dtype := jax.dtypes.canonicalize_dtype(x.dtype))
        if dtype == x.dtype or fits(int(x), dtype):
            return Integer(wrapped(int(x), kind), kind)
    return Integer(int(x))


def _kind_for(operands: Sequence[Any]) -> Kind:
    """As in JAX, a Python int wraps to the type beside it. An extent widens that type instead."""
    kind = common_kind(list(map(integer_of, operands)))
    extents = (x.expr for x in operands if isinstance(x, Scalar) and x.integer.kind == UNBOUNDED)
    if kind.dtype is not None and kind.dtype.kind in "iu" and not all(fits(x, kind.dtype) for x in extents):
        return Kind(default_int())
    return kind


def apply(op: str, *operands: Any) -> Scalar | None:
    """An operator on scalars, as in JAX; `None` where only tensors can give JAX's result."""
    integers = list(map(integer_of, operands))
    scopes = sorted((x.scope for x in operands if getattr(x, "scope", None)), key=lambda one: len(one.chain))
    if any(scope not in scopes[-1].chain for scope in scopes):
        require_visible(Scope(), "a scalar")
    op, kind = spelled_for(op, integers), _kind_for(operands[op == "select" :])
    if (result := operate(op, integers, kind)) is None:
        return None
    if is_checking() and all(s.role != "free" for x in integers for s in symbols_of(x.expr)):
        _check_arithmetic(op, result, operands)
    written = [x._spelling if isinstance(x, Scalar) else int(x) for x in operands]
    spelling = Expr(op, *written) if op in PYTHON_OPS else _SPELLINGS.get(op, lambda *_: None)(*written)
    return Scalar(result, scopes[-1] if scopes else None, spelling)


# The operators that a scalar's JSON lacks, in terms of those that it has.
_SPELLINGS: dict[str, Callable[..., Int | None]] = {
    "abs": lambda a: Expr("max", a, Expr("neg", a)),
    "invert": lambda a: Expr("sub", -1, a),
    "cdiv": lambda a, b: Expr("neg", Expr("div", Expr("neg", a), b)),
}


def _check_arithmetic(op: str, result: Integer, operands: Sequence[Any]) -> None:
    """Narrow and unsigned types are not watched, since hashes wrap on purpose."""
    op, operands = ("sub", (0, *operands)) if op == "neg" else (op, operands)
    dtype = result.kind.dtype
    if op in ("div", "mod", "cdiv"):
        a, b = map(value_of, operands)
        emit_check(al.truth(b), "scalar division of {} by zero", a)
    elif (
        op in ("add", "sub", "mul") and result.pending and dtype is not None and not fits(result.expr, dtype)
    ):
        check_overflow_p(operator=op, operands=tuple(map(value_of, operands)), dtype=dtype)


def in_scope(expr: Int, kind: Kind = UNBOUNDED) -> Scalar:
    """Wraps an expression over the symbols of the region being built."""
    return Scalar(Integer(expr, kind), current_scope() if is_tracing() else None)


def _entering(x: Any) -> Integer:
    """A scalar that is about to enter the program."""
    if isinstance(x, Scalar):
        require_visible(
            x.scope, f"the scalar {x}" if x.scope and x.scope not in current_scope().chain else ""
        )
        if free := sorted(s.name for s in symbols_of(x.expr) if s.role == "free"):
            raise TraceError(
                f"the free symbol {free[0]!r} has no value inside a kernel; pass an int as an argument"
            )
    return integer_of(x)


def exact(x: Any) -> Int:
    """A scalar as an offset, a length or a loop's bound. Its sums and products are not wrapped."""
    expr, kind, _ = _entering(x)
    # Expressions hold the bits of a uint64, so its upper half looks negative.
    return al.select(al.ge(expr, 0), expr, _CLAMP) if kind.dtype == np.uint64 else expr


def value_of(x: Any) -> Int:
    """A scalar as JAX would compare it."""
    return _entering(x).value


def stored_type(x: Any) -> ScalarType:
    """A scalar as data: a result, a carry or a tensor's element."""
    expr, kind, _ = _entering(x)
    if kind.dtype is None:
        if not fits(expr, default_int()):
            raise DTypeError(
                f"{x} {'may' if isinstance(expr, Expr) else 'does'} not fit in {default_int()}; "
                "cast it to a float with `astype`, or turn on JAX's 64-bit mode"
            )
        return ScalarType(expr, default_int(), weak=True)
    return ScalarType(wrapped(expr, kind), kind.dtype, kind.weak)


def narrowed(x: Int) -> Int:
    """`x` in a form whose evaluation cannot overflow, fit to serve as an offset, extent or condition."""
    if not isinstance(x, Expr):
        return x if abs(x) <= WIDE else max(-_CLAMP, min(x, _CLAMP))
    if not is_wide(x):
        return x
    terms, constant = al.linear(x)

    def stays(atom: Expr, factor: int) -> bool:
        """Whether a term is too small to bring a clamped value back into an array. No loop runs so long."""
        is_counter = isinstance(atom, Symbol) and atom.role == "counter"
        return not is_wide(term := al.mul(factor, atom)) and (is_counter or magnitude(term) < _CLAMP // 4)

    kept = {atom: factor for atom, factor in terms.items() if stays(atom, factor)}
    narrow = al.from_linear(kept, constant if abs(constant) < _CLAMP // 4 else 0)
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
scalar_p = Op("scalar", lambda *, expr, dtype, weak=False: ScalarType(expr, dtype, weak))


def index_var(expr: Int) -> Any:
    """An expression as a 64-bit variable, such as the counter that a loop's body takes."""
    return scalar_p(expr=expr, dtype=np.dtype(np.int64))
