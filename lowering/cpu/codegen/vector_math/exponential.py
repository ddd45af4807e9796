"""Exponentials, logarithms, powers and hyperbolic functions."""

from __future__ import annotations

import math

from jtile.lowering.cpu.codegen.vector_math.coefficients import LN2, POLYNOMIALS
from jtile.lowering.cpu.codegen.vector_math.floats import (
    Format,
    absolute,
    bits,
    clamp,
    copysign,
    equal,
    fitted,
    fma,
    from_bits,
    greater,
    has_sign,
    horner,
    in_float64,
    is_finite,
    is_whole,
    less,
    like,
    minimum,
    out_of_line,
    sqrt,
    where,
)
from jtile.lowering.cpu.llvm import Operand, Value

_LN2 = math.log(2)


def _split(x: Value, log_of_2: float, halvings: int = 0) -> tuple[Value, Value, Value]:
    """For a power `base**x`, gives x clamped, n = round(x / log_of_2), and 2**(n - 1 - halvings).

    One less than n keeps the last result finite whenever the power is. It is 0 where the power underflows.
    """
    form = Format(x)
    x = clamp(x, (1.3 + halvings - form.bias) * log_of_2, (form.bias + 1.3 + halvings) * log_of_2)
    offset = form.rounder + form.bias - 1 - halvings
    exponent_field = fma(x, 1 / log_of_2, offset)
    return x, exponent_field - offset, from_bits(bits(exponent_field) << form.mantissa_bits)


def _minus_ln2_times(x: Value, n: Value) -> Value:
    high, low = LN2[x.type.bits]
    return fma(n, -low, fma(n, -high, x))


def _twice_exp(r: Value) -> Value:
    """2 * e**r for |r| <= ln(2) / 2."""
    return horner(r, [2, *(2 * c for c in POLYNOMIALS["exp", r.type.bits][1])])


def exp(x: Value) -> Value:
    if x.type.bits == 64:
        return exp_of_sum(x)
    # In float32, ln 2 is close enough to its nearest float to spare softmax the second term.
    x, n, scale = _split(x, _LN2)
    return _twice_exp(fma(n, -_LN2, x)) * scale


def exp_of_sum(x: Value, small: Value | None = None, halvings: int = 0) -> Value:
    """e**(x + small) / 2**halvings, where `small` is the rounding error of `x`."""
    x, n, scale = _split(x, _LN2, halvings)
    r = _minus_ln2_times(x, n)
    return _twice_exp(r if small is None else r + small) * scale


def exp2(x: Value) -> Value:
    x, n, scale = _split(x, 1)
    return _twice_exp((x - n) * _LN2) * scale


def _scaled_expm1(r: Value, scale: Value) -> Value:
    """2 * scale * e**r - 1."""
    half = fma(scale, fma(r * r, fitted("expm1", r), r), scale - 0.5)
    return half + half


def _expm1(x: Value) -> Value:
    x, n, scale = _split(x, _LN2)
    return _scaled_expm1(_minus_ln2_times(x, n), scale)


def _unless_tiny(x: Value, result: Value, slope: float = 1) -> Value:
    """Near zero a function through the origin is its tangent, which also keeps the sign of a zero."""
    return where(less(absolute(x), Format(x).epsilon / 4), x * slope, result)


def expm1(x: Value) -> Value:
    return _unless_tiny(x, _expm1(x))


def exp2m1(x: Value) -> Value:
    clamped, n, scale = _split(x, 1)
    return _unless_tiny(x, _scaled_expm1((clamped - n) * _LN2, scale), _LN2)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    t = _expm1(minimum(absolute(x), 20) * 2)
    return copysign(t / (t + 2), x)


def sinh(x: Value) -> Value:
    size, half = absolute(x), exp_of_sum(absolute(x), halvings=1)
    series = fma(size * (x * x), fitted("sinh", x * x), size)
    return copysign(where(less(size, 1), series, half - 0.25 / half), x)


def cosh(x: Value) -> Value:
    half = exp_of_sum(absolute(x), halvings=1)
    return half + 0.25 / half


# Logarithms


def _decompose(x: Value) -> tuple[Value, Value]:
    """n and f with x = 2**n * (1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2)."""
    form = Format(x)
    n = (bits(x) - bits(like(x, math.sqrt(0.5)))) >> form.mantissa_bits
    f = from_bits(bits(x) - (n << form.mantissa_bits)) - 1
    return from_bits(bits(like(x, form.rounder)) + n) - form.rounder, f


def _with_log_edges(x: Value, result: Value) -> Value:
    result = where(less(x, Format(x).tiny), -math.inf, where(less(x, math.inf), result, x))
    return where(less(x, 0), math.nan, result)


def _log(x: Value, small: Operand = 0) -> Value:
    n, f = _decompose(x)
    high, low = LN2[x.type.bits]
    return _with_log_edges(x, fma(n, high, f + fma(f * f, fitted("log", f), fma(n, low, small))))


def log(x: Value) -> Value:
    return _log(x)


def log2(x: Value) -> Value:
    n, f = _decompose(x)
    return _with_log_edges(x, fma(fma(f * f, fitted("log", f), f), 1 / _LN2, n))


def log1p(x: Value) -> Value:
    rounded = 1 + x
    return _unless_tiny(x, _log(rounded, (x - (rounded - 1)) / rounded))


def _log_of_twice_if(huge: Value, x: Value, minus_one: Value) -> Value:
    """log(2x) where `huge`, and elsewhere log1p of `minus_one`, in whose formula x*x would overflow."""
    return log1p(where(huge, x, minus_one)) + where(huge, like(x, _LN2), 0)


def asinh(x: Value) -> Value:
    size = absolute(x)
    return copysign(
        _log_of_twice_if(greater(size, 2.0**60), size, size + x * x / (1 + sqrt(fma(x, x, 1)))), x
    )


def acosh(x: Value) -> Value:
    t = x - 1
    return where(less(x, 1), math.nan, _log_of_twice_if(greater(x, 2.0**60), x, t + sqrt(t * (t + 2))))


def atanh(x: Value) -> Value:
    size = absolute(x)
    return where(greater(size, 1), math.nan, copysign(0.5 * log1p(2 * size / (1 - size)), x))


# Powers


def cbrt(x: Value) -> Value:
    size = absolute(x)
    root = exp2(log2(size) * (1 / 3))
    root = fma(size / (root * root) - root, 1 / 3, root)  # a Newton step
    return where(less(size, Format(x).tiny) | ~is_finite(x), x, copysign(root, x))


def _exact_product(x: Value, y: Operand) -> tuple[Value, Value]:
    """A product and its rounding error."""
    return x * y, fma(x, y, -(x * y))


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, smaller - (total - larger)


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a float64 as the sum of two, from log(1 + f) = 2s + 2s³/3 + …, s = f / (2 + f)."""
    n, f = _decompose(x)
    denominator, denominator_error = _exact_sum(like(x, 2), f)
    s = f / denominator
    s_error = fma(-s, denominator_error, fma(-s, denominator, f)) / denominator
    square, square_error = _exact_product(s, s)
    cube, cube_error = _exact_product(square, s)
    third = cube * (1 / 3)
    third_error = (fma(third, -3, cube) + fma(square_error, s, cube_error)) * (1 / 3)
    series, series_error = _exact_sum(s, third)
    rest = series_error + third_error + s_error / (1 - square) + cube * square * fitted("atanh", square)
    octaves, octaves_error = _exact_product(n, LN2[64][0])
    total, total_error = _exact_sum(octaves, 2 * series)
    return _exact_sum(total, fma(rest, 2, total_error + fma(n, LN2[64][1], octaves_error)))


def _positive_power(x: Value, y: Value) -> Value:
    if x.type.bits == 32:
        return in_float64(lambda x, y: exp(y * log(x)))(x, y)
    high, low = _long_log(x)
    product, error = _exact_product(y, _with_log_edges(x, high))
    return exp_of_sum(product, where(less(absolute(product), 1000), fma(y, low, error), 0))


@out_of_line
def power(x: Value, y: Value) -> Value:
    whole = is_whole(y)
    odd = whole & ~is_whole(y * 0.5)
    result = where(equal(absolute(x), 1) & ~is_finite(y) & whole, 1, _positive_power(absolute(x), y))
    result = where(odd & has_sign(x), -result, result)
    result = where(less(x, 0) & is_finite(x) & ~whole, math.nan, result)
    return where(equal(y, 0) | equal(x, 1), 1, result)
