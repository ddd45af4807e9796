"""The small float operations that the other functions are written in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jtile.lowering.cpu.codegen.vector_math.coefficients import POLYNOMIALS
from jtile.lowering.cpu.llvm import F32, F64, Builder, Operand, Type, Value

Function = Callable[..., Value]


class Format:
    """The constants of a value's float type."""

    def __init__(self, x: Value) -> None:
        info = np.finfo(f"float{x.type.bits}")
        self.mantissa_bits = info.nmant
        self.bias = info.maxexp - 1
        self.epsilon, self.tiny, self.max = float(info.eps), float(info.tiny), float(info.max)
        # Adding this rounds a smaller number to an integer, which the sum's low bits then hold.
        self.rounder = 1.5 * 2.0**info.nmant


def intrinsic(name: str) -> Function:
    """LLVM's lane-wise intrinsic of that name."""
    return lambda x, *others: x.builder.intrinsic(name, x, *others)


fma, absolute, sqrt, copysign, nearest = map(intrinsic, ("fma", "fabs", "sqrt", "copysign", "roundeven"))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return condition.builder.select(condition, if_true, if_false)


def like(x: Value, number: float) -> Value:
    return x.builder.constant(x.type, number)


def less(x: Value, y: Operand) -> Value:
    return x.builder.compare("<", x, y)


def greater(x: Value, y: Operand) -> Value:
    return x.builder.compare(">", x, y)


def equal(x: Value, y: Operand) -> Value:
    return x.builder.compare("==", x, y)


def is_nan(x: Value) -> Value:
    return x.builder.compare("uno", x, x)


def is_finite(x: Value) -> Value:
    return less(absolute(x), np.inf)


def is_whole(x: Value) -> Value:
    return equal(nearest(x), x)


def has_sign(x: Value) -> Value:
    return less(bits(x), 0)


def bits(x: Value) -> Value:
    return x.builder.bitcast(x, Type(f"i{x.type.bits}"))


def from_bits(word: Value) -> Value:
    return word.builder.bitcast(word, F32 if word.type.bits == 32 else F64)


def flip_sign(x: Value, sign: Value) -> Value:
    """`x`, negated where the top bit of the integer `sign` is set."""
    return from_bits(bits(x) ^ (sign & -(1 << (x.type.bits - 1))))


def _extremum(name: str, beats: Callable[[Value, Value], Value]) -> Function:
    def choose(x: Value, other: Operand) -> Value:
        b = x.builder
        x, y = b.unify(x, other)
        if not b.target.is_x86:
            return b.intrinsic(name, x, y)
        # x86's instruction gives its second operand if either is NaN, so only a NaN first needs help.
        if y.constant is not None:
            x, y = y, x
        best = where(beats(x, y), x, y)
        return best if x.constant is not None and not np.isnan(x.constant) else where(is_nan(x), x, best)

    return choose


maximum, minimum = _extremum("maximum", greater), _extremum("minimum", less)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The polynomial with these coefficients, the constant one first."""
    total = x.builder.value(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def fitted(name: str, x: Value) -> Value:
    """One of the polynomials in coefficients.py."""
    center, coefficients = POLYNOMIALS[name, x.type.bits]
    return horner(x - center if center else x, coefficients)


def in_float64(function: Function) -> Function:
    """For a formula that loses too many bits in float32."""

    @functools.wraps(function)
    def widened(*args: Value) -> Value:
        b = args[0].builder
        return b.cast("fptrunc", function(*(b.cast("fpext", x, F64) for x in args)), args[0].type)

    return widened


def out_of_line(function: Function) -> Function:
    """A long function is compiled once for a module, however often unrolling repeats its use."""

    def body(_: Builder, *args: Value) -> Value:
        return function(*args)

    @functools.wraps(function)
    def call(*args: Value) -> Value:
        b, type = args[0].builder, args[0].type
        name = b.module.internal((function, type), type, [x.type for x in args], body)
        return b.call(name, type, *args, pure=True)

    return call


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, which is exact: long division, almost a mantissa of the quotient at a time."""
    b, form, size = x.builder, Format(x), absolute(y)
    defined = is_finite(x) & b.compare(">=", size, form.tiny)

    def unfinished(rest: Value) -> Value:
        return defined & b.compare(">=", rest, size)

    def divide(rest: Value) -> list[Value]:
        gap = ((bits(rest) - bits(size)) >> form.mantissa_bits) - (form.mantissa_bits - 2)
        divisor = from_bits(bits(size) + (b.intrinsic("smax", gap, 0) << form.mantissa_bits))
        quotient = b.intrinsic("trunc", rest / divisor)  # one too many if the division rounded up
        quotient = where(has_sign(fma(-quotient, divisor, rest)), quotient - 1, quotient)
        return [where(unfinished(rest), fma(-quotient, divisor, rest), rest)]

    [rest] = b.while_loop(lambda rest: b.any(unfinished(rest)), divide, [absolute(x)])
    return where(defined, copysign(rest, x), np.nan)
