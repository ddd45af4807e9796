"""Instructions that older x86 CPUs lack, in terms of others. LLVM would call a math library for them."""

from __future__ import annotations

from jtile.lowering.cpu.llvm.values import F16, F32, F64, I16, I32, Value


def fma(x: Value, y: Value, z: Value) -> Value:
    """`x * y + z` with an exact product. Only the last bit may differ from the instruction's."""
    b = x.builder
    if x.type.bits == 32:
        x, y, z = (b.cast("fpext", v, F64) for v in (x, y, z))
        return b.cast("fptrunc", x * y + z, F32)
    size = b.intrinsic("fabs", x * y)  # scaled, so that the parts of it neither overflow nor underflow
    tiny = b.compare("<", size + b.intrinsic("fabs", z), 2.0**-800) & b.compare(
        "<", b.intrinsic("fabs", y), 2.0**700
    )
    scale = b.select(tiny, b.constant(x.type, 2.0**200), 1)
    scale = b.select(b.compare(">", size, 2.0**900), b.constant(x.type, 2.0**-200), scale)
    return _fused(x, y * scale, z * scale) / scale


def _fused(x: Value, y: Value, z: Value) -> Value:
    """Dekker's product and Knuth's sum, each of which also gives what rounding lost."""
    b = x.builder
    (x_high, x_low), (y_high, y_low), product = _halves(x), _halves(y), x * y
    lost = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total = product + z
    taken = total - product
    result = total + ((product - (total - taken)) + (z - taken) + lost)
    return b.select(b.compare("uno", result, result) | b.compare("==", result, total), total, result)


def _halves(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split, into parts whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def widen_half(x: Value) -> Value:
    b = x.builder
    word = b.cast("zext", b.bitcast(x, I16), I32)
    size = word & 0x7FFF
    subnormal = b.bitcast(b.cast("sitofp", size, F32) * 2.0**-24, I32)
    normal = (size << 13) + b.select(
        b.compare("<", size, 0x7C00), b.constant(size.type, 112 << 23), 224 << 23
    )
    return b.bitcast(b.select(b.compare("<", size, 0x400), subnormal, normal) | (word & 0x8000) << 16, F32)


def narrow_to_half(x: Value) -> Value:
    """Rounds to nearest, ties to even."""
    b = x.builder
    word = b.bitcast(x, I32)
    size = word & 0x7FFFFFFF
    subnormal = b.bitcast(b.bitcast(size, F32) + 0.5, I32) - 0x3F000000  # the sum's last place is a half's
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    beyond = b.select(b.compare(">", size, 0x7F800000), b.constant(size.type, 0x7E00), 0x7C00)
    finite = b.select(b.compare("<", size, 113 << 23), subnormal, normal)
    half = b.select(b.compare("<", size, 143 << 23), finite, beyond) | ((word >> 16) & 0x8000)
    return b.bitcast(b.cast("trunc", half, I16), F16)
