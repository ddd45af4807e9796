"""How each dtype is held in memory and in registers, and the conversions between dtypes.

In registers a float narrower than float32 is a float32 that holds one of its values, and a bool is an i1.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from jtile.lowering.cpu.codegen.vector_math.floats import (
    absolute,
    bits,
    copysign,
    equal,
    from_bits,
    greater,
    is_nan,
    less,
    maximum,
    minimum,
    where,
)
from jtile.lowering.cpu.llvm import BF16, F16, F32, F64, I1, I8, I16, I32, Builder, Type, Value
from jtile.primitives.errors import UnsupportedError

_NARROW_FLOATS = {"float8_e4m3fn": I8, "float8_e5m2": I8, "bfloat16": I16, "float16": F16}
_MEMORY_TYPES = {
    "bool": I8,
    **{f"{sign}int{width}": Type(f"i{width}") for sign in ("", "u") for width in (8, 16, 32, 64)},
    **_NARROW_FLOATS,
    "float32": F32,
    "float64": F64,
}
_E4M3_TO_HALF = 2.0**-8  # what reading float8_e4m3fn's exponent with float16's bias multiplies by


def memory_type(dtype: np.dtype) -> Type:
    if dtype.name not in _MEMORY_TYPES:
        raise UnsupportedError(f"the CPU back end has no dtype {dtype}; it has {', '.join(_MEMORY_TYPES)}")
    return _MEMORY_TYPES[dtype.name]


def register_type(dtype: np.dtype) -> Type:
    if dtype == np.bool_:
        return I1
    return F32 if dtype.name in _NARROW_FLOATS else memory_type(dtype)


def constant(b: Builder, number: Any, dtype: np.dtype, lanes: int = 1) -> Value:
    """`number`, rounded to `dtype`, as registers hold it."""
    return b.constant(register_type(dtype).of(lanes), np.asarray(number).astype(dtype).item())


def from_memory(x: Value, dtype: np.dtype) -> Value:
    b = x.builder
    match dtype.name:
        case "bool":
            return b.compare("!=", x, 0)
        case "float16":
            return b.cast("fpext", x, F32)
        case "bfloat16":
            return from_bits(b.cast("zext", x, I32) << 16)
        case "float8_e5m2":
            return b.cast("fpext", b.bitcast(b.cast("zext", x, I16) << 8, F16), F32)
        case "float8_e4m3fn":
            half = (b.cast("sext", x, I16) << 7) & 0xBFFF
            half = where(equal(half & 0x3F80, 0x3F80), 0x7E00, half)
            return b.cast("fpext", b.bitcast(half, F16), F32) * (1 / _E4M3_TO_HALF)
    return x


def to_memory(x: Value, dtype: np.dtype) -> Value:
    """The inverse of `from_memory`. It does not round: `x` must hold values of `dtype`."""
    b = x.builder
    match dtype.name:
        case "bool":
            return b.cast("zext", x, I8)
        case "float16":
            return b.cast("fptrunc", x, F16)
        case "bfloat16":
            return b.cast("trunc", b.binary("lshr", bits(x), 16), I16)
        case "float8_e5m2":
            return b.cast("trunc", bits(b.cast("fptrunc", x, F16)) >> 8, I8)
        case "float8_e4m3fn":
            half = bits(b.cast("fptrunc", x * _E4M3_TO_HALF, F16))
            return b.cast("trunc", ((half >> 8) & 0x80) | where(is_nan(x), 0x7F, (half >> 7) & 0x7F), I8)
    return x


def round_to(x: Value, dtype: np.dtype) -> Value:
    """Rounds a float32 to the nearest value of a narrower float, ties to even. Other dtypes pass through."""
    b = x.builder
    match dtype.name:
        case "float16":
            return b.cast("fpext", b.cast("fptrunc", x, F16), F32)
        case "bfloat16" if b.target.has_bf16_dot and x.lanes % 16 == 0:
            return from_memory(bits(b.cast("fptrunc", x, BF16)), dtype)
        case "bfloat16":
            return where(is_nan(x), np.nan, round_mantissa(x, 7))
        case "float8_e5m2" | "float8_e4m3fn":
            info = ml_dtypes.finfo(dtype)
            size = minimum(absolute(x), 2 * float(info.max))
            # Adding a number whose last place is the float8's does the rounding, for subnormals too.
            octave = maximum(from_bits(bits(size) & 0x7F800000), float(info.tiny))
            rounder = octave * 2.0 ** (23 - info.nmant)
            size = (size + rounder) - rounder
            return copysign(where(greater(size, float(info.max)), float(dtype.type(np.inf)), size), x)
    return x


def round_mantissa(x: Value, kept_bits: int) -> Value:
    """Rounds to fewer bits of mantissa, ties to even. A NaN gives garbage."""
    dropped = (23 if x.type.bits == 32 else 52) - kept_bits
    if dropped <= 0:
        return x
    return from_bits((bits(x) + ((bits(x) >> dropped) & 1) + (2 ** (dropped - 1) - 1)) & -(2**dropped))


def convert(x: Value, source: np.dtype, dtype: np.dtype) -> Value:
    """`lax.convert_element_type`."""
    b, type, signed = x.builder, register_type(dtype), source.kind == "i"
    if source == dtype:
        return x
    if dtype == np.bool_:
        return b.compare("!=", x, 0)
    if not type.is_float:
        return _saturate(x, dtype) if x.type.is_float else b.resize(x, type, signed)
    if not x.type.is_float:
        return round_to(b.cast("sitofp" if signed else "uitofp", x, type), dtype)
    if x.type.bits == 64 and dtype.name in _NARROW_FLOATS:
        return round_to(_round_to_odd(x), dtype)
    return round_to(b.cast("fpext" if type.bits > x.type.bits else "fptrunc", x, type), dtype)


def _round_to_odd(x: Value) -> Value:
    """float64 to float32 with the last bit set if anything was lost, so that rounding again is correct."""
    b = x.builder
    narrow = b.cast("fptrunc", x, F32)
    back = b.cast("fpext", narrow, F64)
    truncated = bits(narrow) + b.cast("sext", greater(absolute(back), absolute(x)), I32)
    return from_bits(truncated | b.cast("zext", b.compare("one", back, x), I32))


def _saturate(x: Value, dtype: np.dtype) -> Value:
    """Float to integer. LLVM's own saturating conversion goes lane by lane on x86."""
    b, info, type = x.builder, np.iinfo(dtype), memory_type(dtype)
    x = maximum(where(is_nan(x), 0, x), float(info.min))
    if info.bits < 32:
        return b.cast("trunc", b.cast("fptosi", minimum(x, float(info.max)), I32), type)
    fits = less(x, float(info.max + 1))  # `where` discards the poison of a lane that does not fit
    return where(fits, b.cast("fptosi" if dtype.kind == "i" else "fptoui", x, type), int(info.max))
