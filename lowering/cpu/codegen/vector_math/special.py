"""The error function, the gamma function and their kin."""

from __future__ import annotations

import math

from jtile.lowering.cpu.codegen.vector_math.exponential import exp, exp_of_sum, log
from jtile.lowering.cpu.codegen.vector_math.floats import (
    absolute,
    copysign,
    equal,
    fitted,
    fma,
    greater,
    in_float64,
    is_whole,
    less,
    like,
    minimum,
    out_of_line,
    sqrt,
    where,
)
from jtile.lowering.cpu.codegen.vector_math.trigonometric import sinpi, tanpi
from jtile.lowering.cpu.llvm import Value

_ERF_IS_ONE = {32: 4, 64: 6}
_ERFC_IS_ZERO = {32: 9.5, 64: 27}
_STIRLING_FROM = 8


def erf(x: Value) -> Value:
    size = minimum(absolute(x), _ERF_IS_ONE[x.type.bits])
    near, far = fma(size, fitted("erf", size * size), size), 1 - exp(fitted("log_erfc", size))
    return copysign(where(less(size, 1), near, far), x)


def erfc(x: Value) -> Value:
    size = minimum(absolute(x), _ERFC_IS_ZERO[x.type.bits])
    inverse, square = 1 / (size + 3), size * size
    tail = exp_of_sum(-square, fma(-size, size, square)) * (fitted("erfc", (size - 3) * inverse) * inverse)
    return where(less(x, 0), 2 - tail, tail)


@out_of_line
def erf_inv(x: Value) -> Value:
    w = -log(fma(-x, x, 1))
    ratio = where(less(w, 5), fitted("erf_inv", w), fitted("erf_inv_tail", sqrt(w)))
    return x * where(equal(w, math.inf), w, ratio)


def _shift_up(x: Value) -> tuple[Value, Value, Value]:
    """Below the range of Stirling's series: x + 8, p = x(x + 1)…(x + 7) and dp/dx. Elsewhere x, 1, 0."""
    product, derivative = x, like(x, 1)
    for step in range(1, _STIRLING_FROM):
        product, derivative = product * (x + step), fma(derivative, x + step, product)
    small = less(x, _STIRLING_FROM)
    return where(small, x + _STIRLING_FROM, x), where(small, product, 1), where(small, derivative, 0)


@out_of_line
@in_float64
def lgamma(x: Value) -> Value:
    z, product, _ = _shift_up(absolute(x))
    series = fma(1 / z, fitted("lgamma", 1 / (z * z)), (math.log(2 * math.pi) - 1) / 2)
    stirling = fma(z - 0.5, log(z) - 1, series)
    # Γ(x) = -π / (x sin(πx) Γ(-x)) reflects a negative x. Next to zero that overflows, and |Γ| is even.
    negative = less(x, -(2.0**-60))
    result = stirling - log(where(negative, absolute(product / x / sinpi(x)) * math.pi, product))
    result = where(negative, -result, where(equal(x, 1) | equal(x, 2), 0, result))
    return where(equal(x, math.inf) | (negative & is_whole(x)), math.inf, result)


@out_of_line
@in_float64
def digamma(x: Value) -> Value:
    negative = less(x, 0)
    z, product, derivative = _shift_up(where(negative, 1 - x, x))
    result = log(z) - 0.5 / z - fitted("digamma", 1 / (z * z)) / (z * z) - derivative / product
    result = where(negative, result - math.pi / tanpi(x), result)
    return where(negative & is_whole(x), math.nan, result)


@out_of_line
def bessel_i0e(x: Value) -> Value:
    size = absolute(x)
    return where(greater(size, 8), fitted("i0e_tail", 1 / size) / sqrt(size), fitted("i0e", size))


@out_of_line
def bessel_i1e(x: Value) -> Value:
    size = absolute(x)
    return copysign(
        where(greater(size, 8), fitted("i1e_tail", 1 / size) / sqrt(size), size * fitted("i1e", size)), x
    )
