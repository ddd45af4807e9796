"""Special functions of several arguments, which sum a series or a continued fraction until it settles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jtile.lowering.cpu.codegen.vector_math.exponential import exp, log, log1p, power
from jtile.lowering.cpu.codegen.vector_math.floats import (
    absolute,
    equal,
    fma,
    greater,
    in_float64,
    is_finite,
    is_whole,
    less,
    like,
    maximum,
    out_of_line,
    where,
)
from jtile.lowering.cpu.codegen.vector_math.special import digamma, lgamma
from jtile.lowering.cpu.llvm import Operand, Value

_MAX_TERMS = 100_000  # a lane that needs more gives NaN
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B₂, B₄, …


def _iterate(active: Value, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
    """`active, *state = step(n, *state)` for n = 1, 2, …, in each lane while it is active."""
    b = active.builder

    def advance(n: Value, active: Value, *state: Value) -> list[Value]:
        more, *following = step(b.splat(n, active.lanes), *state)
        return [n + 1, active & more, *(where(active, new, old) for new, old in zip(following, state))]

    _, active, *results = b.while_loop(
        lambda n, active, *_: b.any(active) & less(n, _MAX_TERMS),
        advance,
        [b.constant(state[0].type.of(1), 1), active, *state],
    )
    return [where(active, math.nan, x) for x in results]


def _continued_fraction(
    active: Value, first: Value, terms: Callable[[Value], tuple[Value, Operand]]
) -> Value:
    """first + a₁ / (b₁ + a₂ / (b₂ + …)), where `terms(n)` is (aₙ, bₙ), by Lentz's method."""

    def nonzero(x: Value) -> Value:
        return where(equal(x, 0), 1e-150, x)

    def step(n: Value, total: Value, upper: Value, lower: Value) -> list[Value]:
        top, bottom = terms(n)
        upper, lower = nonzero(top / upper + bottom), 1 / nonzero(fma(top, lower, bottom))
        return [greater(absolute(upper * lower - 1), 2.0**-51), total * upper * lower, upper, lower]

    return _iterate(active, step, first, first, like(first, 0))[0]


def _incomplete_gammas(a: Value, x: Value) -> tuple[Value, Value]:
    """The lower and upper regularised functions, whose sum is 1."""

    def add_term(n: Value, total: Value, term: Value) -> list[Value]:
        term = term * x / (a + n)
        return [greater(term, total * 2.0**-56), total + term, term]

    defined = x.builder.compare(">=", a, 0) & x.builder.compare(">=", x, 0) & greater(a + x, 0)
    usual, is_low = defined & greater(a, 0) & is_finite(a + x), less(x, a + 1) & greater(a, 0)
    scale = exp(fma(a, log(x), -x) - lgamma(a))
    series = _iterate(usual & is_low, add_term, 1 / a, 1 / a)[0]
    fraction = _continued_fraction(usual & ~is_low, x + 1 - a, lambda n: (n * (a - n), x + 1 - a + 2 * n))
    smaller = where(usual, scale * where(is_low, series, 1 / fraction), 0)
    smaller = where(defined & (is_finite(a) | is_finite(x)), smaller, math.nan)
    return where(is_low, smaller, 1 - smaller), where(is_low, 1 - smaller, smaller)


@out_of_line
@in_float64
def igamma(a: Value, x: Value) -> Value:
    return _incomplete_gammas(a, x)[0]


@out_of_line
@in_float64
def igammac(a: Value, x: Value) -> Value:
    return _incomplete_gammas(a, x)[1]


@out_of_line
@in_float64
def betainc(a: Value, b: Value, x: Value) -> Value:
    scale = exp(a * log(x) + b * log1p(-x) + lgamma(a + b) - lgamma(a) - lgamma(b))
    # The fraction settles quickly below the mean. Above it, I(a, b, x) = 1 - I(b, a, 1 - x).
    mirrored = greater(x * (a + b + 2), a + 1)
    a, b, x = where(mirrored, b, a), where(mirrored, a, b), where(mirrored, 1 - x, x)

    def terms(n: Value) -> tuple[Value, Operand]:
        m = x.builder.intrinsic("floor", n * 0.5)
        return where(is_whole(n * 0.5), m * (b - m), -(a + m) * (a + b + m)) * x / ((a + n - 1) * (a + n)), 1

    defined = greater(a, 0) & greater(b, 0) & is_finite(scale)
    result = where(defined, scale / (a * _continued_fraction(defined, like(x, 1), terms)), math.nan)
    return where(mirrored, 1 - result, result)


@out_of_line
@in_float64
def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's sum of (q + n)**-s: a dozen positive terms, and the rest by Euler and Maclaurin."""
    stop = maximum(q, 0) + 12

    def add_term(_: Value, total: Value, base: Value) -> list[Value]:
        return [less(base + 1, stop), total + power(base, -s), base + 1]

    defined = greater(s, 1) & (greater(q, 0) | is_whole(s))
    total, base = _iterate(defined & less(q, stop), add_term, like(s, 0), q)
    tail, factor = base / (s - 1) + 0.5, s / base
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = fma(factor, bernoulli / math.factorial(2 * k), tail)
        factor = factor * ((s + (2 * k - 1)) / base) * ((s + 2 * k) / base)
    size = power(base, 1 - s)
    total = total + where(equal(size, 0), 0, size * (tail / base))
    return where(equal(s, 1), math.inf, where(defined, total, math.nan))


@out_of_line
@in_float64
def polygamma(order: Value, x: Value) -> Value:
    size = exp(lgamma(order + 1)) * zeta(order + 1, x)
    result = where(equal(order, 0), digamma(x), where(is_whole(order * 0.5), -size, size))
    return where(is_whole(order) & ~less(order, 0), result, math.nan)
