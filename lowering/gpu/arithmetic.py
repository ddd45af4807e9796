"""Elementwise functions on a GPU.

Registers hold only float32, int32 and uint32, the carriers; a narrower type is rounded or wrapped after
each step. Mosaic GPU leaves the cases that LLVM calls undefined to chance, where its interpreter gives
JAX's answer, so the rules here spell those cases out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jtile.lowering.gpu import device
from jtile.lowering.gpu.indices import choose, like, spread
from jtile.primitives.ops.scalar_fn import ScalarFn
from jtile.primitives.types import is_float

# The `lax` primitives that CUDA's math library computes, with their names in MLIR.
_LIBRARY = {
    "pow": "powf",
    **{
        name: name
        for name in (
            *("floor", "ceil", "exp2", "expm1", "log2", "log1p", "cbrt", "erf", "erfc", "sin", "cos", "tan"),
            *("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
        )
    },
}


def carrier(dtype: np.dtype) -> np.dtype:
    if is_float(dtype):
        return np.dtype(np.float32)
    return np.dtype(np.uint32 if dtype.kind == "u" else np.int32)


def cast(x: Any, dtype: Any) -> Any:
    return lax.convert_element_type(x, dtype)


def widened(x: Any) -> Any:
    return cast(x, carrier(x.dtype))


def _wrapped(x: Any, kind: str, bits: int) -> Any:
    """The low `bits` of `x`, extended as a signed or an unsigned number."""
    if bits == 32:
        return x
    spare = like(32 - bits, x)
    return (lax.shift_right_logical if kind == "u" else lax.shift_right_arithmetic)(
        lax.shift_left(x, spare), spare
    )


def narrowed(x: Any, dtype: np.dtype) -> Any:
    """The value that `dtype` would hold of `x`."""
    if dtype.itemsize == 4 or dtype == np.bool_:
        return x
    return widened(cast(x, dtype)) if is_float(dtype) else _wrapped(x, dtype.kind, 8 * dtype.itemsize)


def _arithmetic(name: str, a: Any, b: Any) -> Any:
    return device.rounded(name, *spread(a, b)) if is_float(a.dtype) else getattr(lax, name)(a, b)


_add, _sub, _mul = (functools.partial(_arithmetic, name) for name in ("add", "sub", "mul"))


def _is_set(x: Any) -> Any:
    return lax.ne(x, like(0, x))


def _convert(eqn: Any, x: Any) -> Any:
    dtype = np.dtype(eqn.params["new_dtype"])
    if dtype == np.bool_:
        return _is_set(x)
    if is_float(dtype) or not is_float(x.dtype):
        return cast(x, carrier(dtype))
    lo, hi = np.iinfo(dtype).min, np.iinfo(dtype).max
    under_limit = np.nextafter(np.float32(hi + 1), np.float32(0))
    safe = lax.min(lax.max(choose(lax.eq(x, x), x, 0), np.float32(lo)), under_limit)
    return choose(lax.ne(lax.gt(x, under_limit), np.True_), cast(safe, carrier(dtype)), hi)


def _bitcast(eqn: Any, x: Any) -> Any:
    return device.bitcast(cast(x, eqn.invars[0].aval.dtype), eqn.outvars[0].aval.dtype)


def _divide(eqn: Any, a: Any, b: Any) -> Any:
    if is_float(a.dtype):
        return lax.div(a, b)
    plain = _is_set(b) if b.dtype.kind == "u" else lax.bitwise_and(_is_set(b), lax.ne(b, like(-1, b)))
    if eqn.primitive.name == "rem":
        return choose(_is_set(b), lax.rem(a, choose(plain, b, 1)), a)
    quotient = choose(plain, lax.div(a, choose(plain, b, 1)), lax.sub(like(0, a), a))
    return choose(_is_set(b), quotient, -1)


def _shift(eqn: Any, x: Any, count: Any) -> Any:
    name, bits = eqn.primitive.name, 8 * eqn.outvars[0].aval.dtype.itemsize
    fits = lax.lt(cast(count, np.uint32), np.uint32(bits))
    x = x if name == "shift_left" else _wrapped(x, "u" if name.endswith("logical") else "i", bits)
    shifted = eqn.primitive.bind(x, choose(fits, count, 31))
    return shifted if name.endswith("arithmetic") else choose(fits, shifted, 0)


def _integer_pow(eqn: Any, x: Any) -> Any:
    power = spread(like(1, x), x)[0]
    for digit in f"{abs(eqn.params['y']):b}":
        power = _mul(_mul(power, power), x) if digit == "1" else _mul(power, power)
    return power if eqn.params["y"] >= 0 else lax.div(like(1, x), power)


def _select(_: Any, which: Any, *cases: Any) -> Any:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = choose(lax.ge(which, like(number, which)), case, result)
    return result


def _sign(_: Any, x: Any) -> Any:
    return choose(lax.gt(x, like(0, x)), like(1, x), choose(lax.lt(x, like(0, x)), like(-1, x), x))


def _plain(eqn: Any, *operands: Any) -> Any:
    return getattr(lax, _SPELLINGS.get(eqn.primitive.name, eqn.primitive.name))(*operands)


_SPELLINGS = {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "sub", "mul"), lambda eqn, a, b: _arithmetic(eqn.primitive.name, a, b)),
    **dict.fromkeys(("max", "min", "neg", "abs", "and", "or", "xor"), _plain),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "exp", "log", "tanh", "sqrt", "rsqrt"), _plain),
    **dict.fromkeys(("shift_left", "shift_right_logical", "shift_right_arithmetic"), _shift),
    "add_any": lambda _, a, b: _add(a, b),
    "bitcast_convert_type": _bitcast,
    "clamp": lambda _, lo, x, hi: lax.min(lax.max(x, lo), hi),
    "convert_element_type": _convert,
    "div": _divide,
    "integer_pow": _integer_pow,
    "is_finite": lambda _, x: lax.lt(lax.abs(x), like(np.inf, x)),
    "logistic": lambda _, x: lax.div(like(1, x), _add(like(1, x), lax.exp(lax.neg(x)))),
    "not": lambda eqn, x: lax.bitwise_xor(x, like(1 if eqn.invars[0].aval.dtype == np.bool_ else -1, x)),
    "one_minus_square": lambda _, x: _mul(_add(like(1, x), x), _sub(like(1, x), x)),
    "rem": _divide,
    "select_n": _select,
    "sign": _sign,
    "square": lambda _, x: _mul(x, x),
}
# The primitives whose result needs no rounding or wrapping.
_EXACT = frozenset({"max", "min", "select_n", "clamp", "and", "or", "xor", "sign", "bitcast_convert_type"})


def can_compute(eqn: Any) -> bool:
    name = eqn.primitive.name
    if is_float(eqn.outvars[0].aval.dtype):  # Mosaic GPU cannot compile a remainder of floats
        return name in {*_RULES, *_LIBRARY, "round"} - {"rem"}
    return name in _RULES


def _step(eqn: Any, args: list[Any]) -> Any:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    operands = spread(*map(widened, args))
    if name == "round":
        even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return device.library("roundeven" if even else "round", *operands)
    if name in _LIBRARY:
        result = device.library(_LIBRARY[name], *(cast(x, np.float32) for x in operands))
    else:
        result = widened(_RULES[name](eqn, *operands))
    return result if name in _EXACT else narrowed(result, dtype)


def apply(fn: ScalarFn, *operands: Any) -> Any:
    return widened(fn.evaluate(operands, _step))


def add(a: Any, b: Any, dtype: np.dtype) -> Any:
    return lax.bitwise_or(a, b) if dtype == np.bool_ else narrowed(lax.add(a, b), dtype)
