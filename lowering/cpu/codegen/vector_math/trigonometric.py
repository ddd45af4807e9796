"""Circular functions and their inverses."""

from __future__ import annotations

import math

from jtile.lowering.cpu.codegen.vector_math.coefficients import HALF_PI, TWO_OVER_PI, TWO_OVER_PI_BITS
from jtile.lowering.cpu.codegen.vector_math.floats import (
    Format,
    absolute,
    bits,
    copysign,
    equal,
    fitted,
    flip_sign,
    fma,
    greater,
    has_sign,
    is_finite,
    nearest,
    out_of_line,
    sqrt,
    where,
)
from jtile.lowering.cpu.llvm import F64, I8, I64, PTR, Type, Value

Angle = tuple[Value, Value]  # whole quarter turns (only the low two bits count), and the rest in radians

_THREE_TERM_LIMIT = {32: 2.0**20, 64: 2.0**45}  # up to here three floats hold enough of π/2


def _radians(size: Value) -> Angle:
    b, rounder = size.builder, Format(size).rounder
    rounded = fma(size, 2 / math.pi, rounder)
    quarters, rest = bits(rounded), size
    for term in HALF_PI[size.type.bits]:
        rest = fma(rounded - rounder, -term, rest)
    huge = greater(size, _THREE_TERM_LIMIT[size.type.bits]) & is_finite(size)

    def redo_lane(lane: Value, all_quarters: Value, all_rests: Value) -> list[Value]:
        def redo() -> list[Value]:
            whole, part = _huge_radians(b.cast("fpext", b.extract(size, lane), F64))
            return [
                b.insert(all_quarters, b.resize(whole, quarters.type), lane),
                b.insert(all_rests, b.cast("fptrunc", part, size.type), lane),
            ]

        return b.branch(b.extract(huge, lane), redo, lambda: [all_quarters, all_rests])

    usual = [quarters, rest]
    quarters, rest = b.branch(b.any(huge), lambda: b.loop(0, size.lanes, redo_lane, usual), lambda: usual)
    return quarters, rest


def _huge_radians(size: Value) -> Angle:
    """Multiplies a float64 by the 192 bits of 2/π that decide the product modulo 4, in fixed point."""
    b, wide = size.builder, Type("i192")
    mantissa, exponent = (bits(size) & (2**52 - 1)) | 2**52, (bits(size) >> 52) - 1075
    first_bit = TWO_OVER_PI_BITS - 190 - exponent
    table = Value(PTR, b.module.data(TWO_OVER_PI.to_bytes(TWO_OVER_PI_BITS // 8 + 32, "little")), b)
    window = b.load(Type("i256"), b.offset(table, I8, first_bit >> 3))
    window = b.resize(window >> b.resize(first_bit & 7, window.type), wide)
    product = window * b.resize(mantissa, wide)
    fraction = product << 2  # signed, so that it is measured from the nearest quarter turn
    high, middle, low = (b.resize(fraction >> shift, I64) for shift in (144, 96, 48))
    high, middle, low = (b.cast("sitofp", x, F64) for x in (high, middle & (2**48 - 1), low & (2**48 - 1)))
    rest = fma(low, 2.0**-144, fma(middle, 2.0**-96, high * 2.0**-48)) * (math.pi / 2)
    return b.resize((product + 2**189) >> 190, I64), rest


def _half_turns(size: Value) -> Angle:
    reduced = fma(nearest(size * 0.5), -2, size)
    quarters = nearest(reduced * 2)
    return bits(quarters + Format(size).rounder), fma(quarters, -0.5, reduced) * math.pi


def _sine(quarters: Value, rest: Value) -> Value:
    square = rest * rest
    sine, cosine = fma(rest * square, fitted("sin", square), rest), fma(square, fitted("cos", square), 1)
    return flip_sign(where(equal(quarters & 1, 0), sine, cosine), quarters << (rest.type.bits - 2))


def _cosine(quarters: Value, rest: Value) -> Value:
    return _sine(quarters + 1, rest)


@out_of_line
def sin(x: Value) -> Value:
    return flip_sign(_sine(*_radians(absolute(x))), bits(x))


@out_of_line
def cos(x: Value) -> Value:
    return _cosine(*_radians(absolute(x)))


@out_of_line
def tan(x: Value) -> Value:
    angle = _radians(absolute(x))
    return flip_sign(_sine(*angle) / _cosine(*angle), bits(x))


def sinpi(x: Value) -> Value:
    # Adding zero makes a zero positive, which is the sign IEEE 754 asks for here.
    return flip_sign(_sine(*_half_turns(absolute(x))) + 0.0, bits(x))


def cospi(x: Value) -> Value:
    return _cosine(*_half_turns(absolute(x))) + 0.0


def tanpi(x: Value) -> Value:
    return sinpi(x) / cospi(x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = absolute(y), absolute(x)
    steep = greater(rise, run)
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(equal(rise, run), where(equal(rise, 0), rise, 1), slope)  # also 0/0 and inf/inf
    angle = fma(slope * (slope * slope), fitted("atan", slope * slope), slope)
    angle = where(steep, math.pi / 2 - angle, angle)
    return copysign(where(has_sign(x), math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, x.builder.constant(x.type, 1))


def asin(x: Value) -> Value:
    return atan2(x, sqrt(fma(-x, x, 1)))


def acos(x: Value) -> Value:
    return atan2(sqrt(fma(-x, x, 1)), x)
