"""Constructors that simplify as they build.

A simplified expression is a linear form over atoms, and an atom is a symbol or one of `mul`, `div`,
`mod`, `min`, `max`, `select`, `wrap`, a bitwise operator, `x >= 0` and `x == 0`.
Logic is arithmetic on 0 and 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jtile.primitives.scalars.expr import PYTHON_OPS, Expr, Int, Symbol, bounds, fold

Terms = dict[Expr, int]
BITWISE = ("bit_and", "bit_or", "bit_xor")
_INTEGER_RANGES = {(-(2**n), 2**n - 1) for n in (7, 15, 31, 63)} | {(0, 2**n - 1) for n in (8, 16, 32)}
_cached = functools.lru_cache(maxsize=1 << 16)


def linear(x: Int) -> tuple[Terms, int]:
    """`x` as coefficients by atom, and a constant."""
    terms: Terms = {}
    constant = 0
    for part in x.args if isinstance(x, Expr) and x.op == "add" else (x,):
        if not isinstance(part, Expr):
            constant += part
        elif part.op == "mul" and not isinstance(part.args[0], Expr):
            terms[part.args[1]] = part.args[0]  # type: ignore[index]
        else:
            terms[part] = 1
    return terms, constant


def from_linear(terms: Mapping[Expr, int], constant: int = 0) -> Int:
    ordered = sorted((atom for atom in terms if terms[atom]), key=lambda atom: atom.order)
    parts: list[Int] = [atom if terms[atom] == 1 else Expr("mul", terms[atom], atom) for atom in ordered]
    if constant or not parts:
        parts.append(constant)
    return parts[0] if len(parts) == 1 else Expr("add", *parts)


def settled(x: Expr) -> Int:
    """The constant that the bounds of `x` force, if they do."""
    return x.lo if x.lo == x.hi else x


def divisor(x: Int) -> int:
    """The greatest number known to divide `x`; 0 for 0."""
    terms, constant = linear(x)
    return math.gcd(constant, *(factor * _atom_divisor(atom) for atom, factor in terms.items()))


@_cached
def _atom_divisor(atom: Expr) -> int:
    if atom.op == "mul":
        return math.prod(map(divisor, atom.args))
    if atom.op == "wrap":
        return math.gcd(divisor(atom.args[0]), atom.hi - atom.lo + 1)
    if atom.op in ("min", "max", "mod", "select"):
        return math.gcd(*map(divisor, atom.args[atom.op == "select" :]))
    return 1


@_cached
def add(*xs: Int) -> Int:
    total: Terms = {}
    constant = 0
    for x in xs:
        terms, offset = linear(x)
        constant += offset
        for atom, factor in terms.items():
            total[atom] = total.get(atom, 0) + factor
    for atom, factor in total.items():
        # c*(x // c) + x % c is x
        if factor and atom.op == "mod" and isinstance(size := atom.args[1], int):
            quotient = Expr("div", *atom.args)
            if total.get(quotient) == factor * size:
                rest = from_linear({**total, atom: 0, quotient: 0}, constant)
                return add(rest, mul(factor, atom.args[0]))
    return from_linear(total, constant)


def neg(x: Int) -> Int:
    return mul(-1, x)


def sub(a: Int, b: Int) -> Int:
    return add(a, neg(b))


@_cached
def mul(a: Int, b: Int) -> Int:
    if not isinstance(b, Expr):
        a, b = b, a
    if not isinstance(a, Expr):
        terms, constant = linear(b)
        return from_linear({atom: a * factor for atom, factor in terms.items()}, a * constant)
    (scale_a, a), (scale_b, b) = _factored(a), _factored(b)
    return mul(scale_a * scale_b, settled(Expr("mul", *sorted((a, b), key=lambda x: x.order))))


def product(xs: Iterable[Int]) -> Int:
    one: Int = 1
    return functools.reduce(mul, xs, one)


def _factored(x: Any) -> tuple[int, Any]:
    """`x` as a constant times a form with coprime coefficients, the first of them positive."""
    terms, constant = linear(x)
    scale = math.gcd(constant, *terms.values()) * (1 if next(iter(terms.values())) > 0 else -1)
    return scale, from_linear({atom: factor // scale for atom, factor in terms.items()}, constant // scale)


def _split_multiples(x: Int, size: int) -> tuple[Int, Int]:
    """`whole` and `rest` such that `x == size*whole + rest`."""
    terms, constant = linear(x)
    whole = {atom: factor // size for atom, factor in terms.items() if factor % size == 0}
    rest = {atom: factor for atom, factor in terms.items() if atom not in whole}
    return from_linear(whole, constant // size), from_linear(rest, constant % size)


@_cached
def div(a: Int, b: Int) -> Int:
    if isinstance(b, Expr):
        return 0 if a == 0 else settled(Expr("div", a, b))
    if b <= 0:
        return div(neg(a), -b) if b else 0
    whole, rest = _split_multiples(a, b)
    terms, constant = linear(rest)
    if not terms:
        return whole
    if (common := math.gcd(b, *terms.values())) > 1:
        reduced = from_linear({atom: factor // common for atom, factor in terms.items()}, constant // common)
        return add(whole, div(reduced, b // common))
    if isinstance(rest, Expr) and rest.op == "div" and isinstance(inner := rest.args[1], int):
        return add(whole, div(rest.args[0], inner * b))
    return add(whole, settled(Expr("div", rest, b)))


@_cached
def mod(a: Int, b: Int) -> Int:
    if isinstance(b, Expr):
        return 0 if a in (0, b) else settled(Expr("mod", a, b))
    if b <= 0:
        return neg(mod(neg(a), -b)) if b else 0
    _, rest = _split_multiples(a, b)
    if divisor(rest) % b == 0:
        return 0
    if isinstance(quotient := div(rest, b), int):
        return sub(rest, b * quotient)
    return settled(Expr("mod", rest, b))


def cdiv(a: Int, b: Int) -> Int:
    return div(add(a, b - 1), b) if isinstance(b, int) and b > 0 else neg(div(neg(a), b))


@_cached
def _plainly_le(a: Int, b: Int) -> bool:
    """Whether bounds and the nesting of min and max show `a <= b`. `Facts` can prove more."""
    if bounds(a)[1] <= bounds(b)[0] or bounds(sub(b, a))[0] >= 0:
        return True
    if bounds(a)[0] > bounds(b)[1]:
        return False
    if isinstance(b, Expr) and b.op == "min":
        return all(_plainly_le(a, arg) for arg in b.args)
    if isinstance(a, Expr) and a.op == "max":
        return all(_plainly_le(arg, b) for arg in a.args)
    if isinstance(b, Expr) and b.op == "max" and any(_plainly_le(a, arg) for arg in b.args):
        return True
    return isinstance(a, Expr) and a.op == "min" and any(_plainly_le(arg, b) for arg in a.args)


def extreme(op: str, xs: Iterable[Int], le: Callable[[Int, Int], bool] = _plainly_le) -> Int:
    """The `"min"` or `"max"` of `xs`, without those that `le` shows can never decide it."""
    flat = {arg for x in xs for arg in (x.args if isinstance(x, Expr) and x.op == op else (x,))}
    beats = le if op == "min" else lambda a, b: le(b, a)
    kept: list[Int] = []
    for x in sorted(flat, key=lambda x: x.order if isinstance(x, Expr) else (-1, "", x)):
        if not any(beats(other, x) for other in kept):
            kept = [other for other in kept if not beats(x, other)] + [x]
    return kept[0] if len(kept) == 1 else settled(Expr(op, *kept))


@_cached
def minimum(*xs: Int) -> Int:
    return extreme("min", xs)


@_cached
def maximum(*xs: Int) -> Int:
    return extreme("max", xs)


def clamp(x: Int, lo: Int, hi: Int) -> Int:
    return minimum(maximum(x, lo), hi)


@_cached
def ge(a: Int, b: Int) -> Int:
    gap = sub(a, b)
    lo, hi = bounds(gap)
    if _plainly_le(b, a) or hi < 0:
        return int(hi >= 0)
    if (lo, hi) == (-1, 0):
        return add(gap, 1)
    terms, constant = linear(gap)
    if next(iter(terms.values())) < 0:  # one atom serves a condition and its negation
        return sub(1, ge(-1, gap))
    common = math.gcd(*terms.values())
    return Expr(
        "ge", from_linear({atom: factor // common for atom, factor in terms.items()}, constant // common), 0
    )


def gt(a: Int, b: Int) -> Int:
    return ge(a, add(b, 1))


@_cached
def eq(a: Int, b: Int) -> Int:
    gap = sub(a, b)
    lo, hi = bounds(gap)
    if lo >= 0 or hi <= 0:
        return ge(0, gap) if lo >= 0 else ge(gap, 0)
    terms, constant = linear(gap)
    return 0 if constant % math.gcd(*terms.values()) else Expr("eq", _factored(gap)[1], 0)


def truth(x: Int) -> Int:
    """1 where `x` is not 0."""
    return sub(1, eq(x, 0))


@_cached
def select(pred: Int, a: Int, b: Int) -> Int:
    pred = truth(pred)
    if a == b or not isinstance(pred, Expr):
        return b if pred == 0 else a
    if isinstance(gap := sub(a, b), int):
        return add(b, mul(gap, pred))
    return Expr("select", pred, a, b)


def bitwise(op: str, a: Int, b: Int) -> Int:
    """`"bit_and"`, `"bit_or"` or `"bit_xor"`, in terms that the prover knows where there are such."""
    a, b = (b, a) if isinstance(a, int) else (a, b)
    if isinstance(a, int):
        return PYTHON_OPS[op](a, b)
    if all(0 <= lo <= hi <= 1 for lo, hi in map(bounds, (a, b))):
        return SIMPLIFY[{"bit_and": "min", "bit_or": "max", "bit_xor": "ne"}[op]](a, b)
    if op == "bit_and" and isinstance(b, int) and 0 <= b < 2**57 and not b & (b + 1):
        return mod(a, b + 1)
    return settled(Expr(op, a, b))


def wrap(x: Int, lo: Any, hi: Any, le: Callable[[Int, Int], bool] = _plainly_le) -> Int:
    """`x` as an integer type that holds `lo` to `hi` stores it; just `x` if `le` shows that it fits."""
    if (lo, hi) not in _INTEGER_RANGES:
        raise ValueError(f"no integer type holds just {lo} to {hi}")
    if not isinstance(x, Expr):
        return PYTHON_OPS["wrap"](x, lo, hi)
    return x if x.peak <= 2**63 and le(lo, x) and le(x, hi) else Expr("wrap", x, lo, hi)


def _truncating_div(a: Int, b: Int) -> Int:
    quotient = div(maximum(a, neg(a)), maximum(b, neg(b)))
    return select(eq(ge(a, 0), ge(b, 0)), quotient, neg(quotient))


SIMPLIFY: dict[str, Callable[..., Int]] = {
    "symbol": settled,
    "pos": lambda a: a,
    "neg": neg,
    "not": lambda a: eq(a, 0),
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "mod": mod,
    "tdiv": _truncating_div,
    "tmod": lambda a, b: select(b, sub(a, mul(b, _truncating_div(a, b))), 0),
    "eq": eq,
    "ne": lambda a, b: sub(1, eq(a, b)),
    "lt": lambda a, b: gt(b, a),
    "le": lambda a, b: ge(b, a),
    "gt": gt,
    "ge": ge,
    "min": minimum,
    "max": maximum,
    "min_of": minimum,
    "max_of": maximum,
    "and": lambda a, b: minimum(truth(a), truth(b)),
    "or": lambda a, b: maximum(truth(a), truth(b)),
    "select": select,
    "wrap": wrap,
    **{op: functools.partial(bitwise, op) for op in BITWISE},
    "call": functools.partial(Expr, "call"),
}
assert SIMPLIFY.keys() >= PYTHON_OPS.keys()


def condition_text(x: Int) -> str:
    """A 0-or-1 expression as a person would write it: `n < 6`, not `1 - (n - 6 >= 0)`."""
    for atom, signs in ((x, {"ge": ">=", "eq": "=="}), (sub(1, x), {"ge": "<", "eq": "!="})):
        if isinstance(atom, Expr) and atom.op in signs:
            terms, constant = linear(atom.args[0])
            left = from_linear({term: factor for term, factor in terms.items() if factor > 0})
            return f"{left} {signs[atom.op]} {sub(left, from_linear(terms, constant))}"
    return str(x)


def substitute(x: Int, values: Mapping[Symbol, Int]) -> Int:
    """`x` with some symbols replaced, simplified."""
    return fold(x, SIMPLIFY, dict(values))
