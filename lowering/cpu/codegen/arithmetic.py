"""Elementwise `lax` primitives as vector code, with XLA's semantics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from jax import lax
from jax.extend import core

from jtile.lowering.cpu.codegen.conversions import (
    constant,
    convert,
    from_memory,
    memory_type,
    register_type,
    round_mantissa,
    round_to,
    to_memory,
)
from jtile.lowering.cpu.codegen.vector_math import exponential, floats, iterative, special, trigonometric
from jtile.lowering.cpu.codegen.vector_math.floats import (
    Function,
    equal,
    greater,
    intrinsic,
    less,
    like,
    where,
)
from jtile.lowering.cpu.llvm import F32, F64, I32, Builder, Type, Value
from jtile.primitives.errors import UnsupportedError


def _binary(op: str) -> Function:
    return lambda x, y: x.builder.binary(op, x, y)


def _comparisons(*predicates: str) -> dict[str, Function]:
    def compare(predicate: str) -> Function:
        return lambda x, y: x.builder.compare(predicate, x, y)

    return dict(zip(("eq", "ne", "lt", "le", "gt", "ge"), map(compare, predicates), strict=True))


def _in_half_turns(function: Function) -> Function:
    return lambda *args: function(*args) / math.pi


def _shift(op: str) -> Function:
    """A count beyond the width shifts every bit out."""
    return lambda x, n: where(x.builder.compare("ult", n, x.type.bits), x.builder.binary(op, x, n), 0)


def _divide(x: Value, y: Value, signed: bool) -> Value:
    """Truncates and never traps: x / 0 is -1, and the least integer over -1 is itself."""
    b = x.builder
    overflows = equal(x, -(1 << (x.type.bits - 1))) & equal(y, -1) & (signed and y.constant in (None, -1))
    divisor = where(equal(y, 0) | overflows, 1, y)
    if x.lanes == 1 or x.type.bits == 64 or divisor.constant is not None:
        quotient = b.binary("sdiv" if signed else "udiv", x, divisor)
    else:  # no CPU here divides vectors of integers, but a wide enough float does so exactly
        wide = F64 if x.type.bits == 32 else F32
        top, bottom = (b.cast("sitofp" if signed else "uitofp", v, wide) for v in (x, divisor))
        quotient = b.resize(b.cast("fptosi" if signed else "fptoui", top / bottom, I32), x.type)
    return where(equal(y, 0), -1, quotient)


def _multiply_high(x: Value, y: Value, signed: bool) -> Value:
    b, wide = x.builder, Type(f"i{2 * x.type.bits}")
    return b.resize((b.resize(x, wide, signed) * b.resize(y, wide, signed)) >> x.type.bits, x.type)


def _flagged_intrinsic(name: str) -> Function:
    """The flag says that every input has a defined result."""
    return lambda x: x.builder.call(
        f"llvm.{name}.{x.type.suffix}", x.type, x, x.builder.value(False), pure=True
    )


_COMMON: dict[str, Function] = {
    "add": Value.__add__,
    "add_any": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "neg": Value.__neg__,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
}
_FLOAT: dict[str, Function] = {
    **_COMMON,
    **_comparisons("==", "!=", "<", "<=", ">", ">="),
    "div": Value.__truediv__,
    "rem": floats.out_of_line(floats.remainder),
    "fma": floats.fma,
    "fmuladd": floats.fma,
    "polynomial": lambda x, *coefficients: floats.horner(x, coefficients),
    "max": floats.maximum,
    "min": floats.minimum,
    "clamp": lambda low, x, high: floats.clamp(x, low, high),
    "abs": floats.absolute,
    "sign": lambda x: where(x.builder.compare("one", x, 0), floats.copysign(like(x, 1), x), x),
    "floor": intrinsic("floor"),
    "ceil": intrinsic("ceil"),
    "is_finite": floats.is_finite,
    "reciprocal": lambda x: 1 / x,
    "sqrt": floats.sqrt,
    "rsqrt": lambda x: 1 / floats.sqrt(x),
    "cbrt": exponential.cbrt,
    "pow": exponential.power,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "exp2m1": exponential.exp2m1,
    "logistic": exponential.logistic,
    "log": exponential.log,
    "log2": exponential.log2,
    "log1p": exponential.log1p,
    "log2p1": lambda x: exponential.log1p(x) / math.log(2),
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "asinh": exponential.asinh,
    "acosh": exponential.acosh,
    "atanh": exponential.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "sinpi": trigonometric.sinpi,
    "cospi": trigonometric.cospi,
    "tanpi": trigonometric.tanpi,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "asinpi": _in_half_turns(trigonometric.asin),
    "acospi": _in_half_turns(trigonometric.acos),
    "atanpi": _in_half_turns(trigonometric.atan),
    "atan2pi": _in_half_turns(trigonometric.atan2),
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": special.erf_inv,
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "bessel_i0e": special.bessel_i0e,
    "bessel_i1e": special.bessel_i1e,
    "igamma": iterative.igamma,
    "igammac": iterative.igammac,
    "regularized_incomplete_beta": iterative.betainc,
    "zeta": iterative.zeta,
    "polygamma": iterative.polygamma,
}
# These give one of a narrow float's own values, so their results need no rounding.
_EXACT = {"neg", "abs", "sign", "max", "min", "clamp", "floor", "ceil", "rem"}


def _integer_rules(signed: bool) -> dict[str, Function]:
    compare = _comparisons("==", "!=", *(("<", "<=", ">", ">=") if signed else ("ult", "ule", "ugt", "uge")))

    def larger(x: Value, y: Value) -> Value:
        return where(compare["gt"](x, y), x, y)

    def smaller(x: Value, y: Value) -> Value:
        return where(compare["lt"](x, y), x, y)

    return {
        **_COMMON,
        **compare,
        "div": functools.partial(_divide, signed=signed),
        "rem": lambda x, y: x - _divide(x, y, signed) * y,
        "mulhi": functools.partial(_multiply_high, signed=signed),
        "max": larger,
        "min": smaller,
        "clamp": lambda low, x, high: smaller(larger(x, low), high),
        "abs": lambda x: larger(x, -x) if signed else x,
        "sign": lambda x: smaller(larger(x, like(x, -1 if signed else 0)), like(x, 1)),
        "and": _binary("and"),
        "or": _binary("or"),
        "xor": _binary("xor"),
        "not": Value.__invert__,
        "shift_left": _shift("shl"),
        "shift_right_logical": _shift("lshr"),
        "shift_right_arithmetic": lambda x, n: x >> x.builder.intrinsic("umin", n, x.type.bits - 1),
        "population_count": intrinsic("ctpop"),
        "clz": _flagged_intrinsic("ctlz"),
    }


_SIGNED, _UNSIGNED = _integer_rules(signed=True), _integer_rules(signed=False)
_BOOL = {**_UNSIGNED, "add": _binary("or"), "add_any": _binary("or")}


# Rules that need the dtypes or the parameters: rule(args, in_dtypes, out_dtype, params).


def _identity(args: Sequence[Value], *_: Any) -> Value:
    return args[0]


def _select(args: Sequence[Value], *_: Any) -> Value:
    which, result, *others = args
    for case, value in enumerate(others, 1):
        result = where(which if which.type.bits == 1 else greater(which, case - 1), value, result)
    return result


def _convert(args: Sequence[Value], dtypes: Sequence[np.dtype], dtype: np.dtype, _: Any) -> Value:
    return convert(args[0], dtypes[0], dtype)


def _bitcast(args: Sequence[Value], dtypes: Sequence[np.dtype], dtype: np.dtype, _: Any) -> Value:
    if dtypes[0].itemsize != dtype.itemsize:
        raise UnsupportedError(f"the CPU back end cannot bitcast {dtypes[0]} to {dtype}: their sizes differ")
    return from_memory(args[0].builder.bitcast(to_memory(args[0], dtypes[0]), memory_type(dtype)), dtype)


def _integer_power(args: Sequence[Value], _: Any, dtype: np.dtype, params: Mapping[str, Any]) -> Value:
    [x], exponent = args, int(params["y"])
    result = x if exponent else like(x, 1)
    for bit in f"{abs(exponent):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return round_to(1 / result if exponent < 0 else result, dtype)


def _round(args: Sequence[Value], _: Any, dtype: np.dtype, params: Mapping[str, Any]) -> Value:
    away = params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
    return intrinsic("round" if away else "roundeven")(args[0])


def _next_after(args: Sequence[Value], _: Any, dtype: np.dtype, params: Any) -> Value:
    x, toward = args
    word, goal = (floats.bits(to_memory(v, dtype)) for v in args)
    sign = -(1 << (word.type.bits - 1))
    # As integers, magnitudes compare rightly even where the CPU takes subnormals for zero.
    size, goal_size = word & ~sign, goal & ~sign
    shrinks = less(word ^ goal, 0) | greater(size, goal_size)
    stepped = where(equal(size, 0), (goal & sign) | 1, word + where(shrinks, like(word, -1), 1))
    stepped = where(equal(word, goal) | equal(size | goal_size, 0), goal, stepped)
    result = from_memory(x.builder.bitcast(stepped, memory_type(dtype)), dtype)
    return where(x.builder.compare("uno", x, toward), math.nan, result)


def _reduce_precision(args: Sequence[Value], _: Any, dtype: np.dtype, params: Mapping[str, Any]) -> Value:
    [x], exponent_bits = args, params["exponent_bits"]
    result = round_mantissa(x, params["mantissa_bits"])
    if exponent_bits < ml_dtypes.finfo(dtype).nexp:
        bias, size = 2 ** (exponent_bits - 1) - 1, floats.absolute(result)
        size = where(less(size, 2.0 ** (1 - bias)), 0, where(less(size, 2.0 ** (bias + 1)), size, math.inf))
        result = floats.copysign(size, x)
    return round_to(where(floats.is_nan(x), x, result), dtype)


_GENERAL: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("copy", "name", "pvary", "stage", "stop_gradient"), _identity),
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "integer_pow": _integer_power,
    "round": _round,
    "nextafter": _next_after,
    "reduce_precision": _reduce_precision,
}

ELEMENTWISE = frozenset({*_GENERAL, *_FLOAT, *_SIGNED})


def apply(
    b: Builder,
    name: str,
    args: Sequence[Value],
    in_dtypes: Sequence[np.dtype],
    out_dtype: np.dtype,
    params: Mapping[str, Any] | None = None,
) -> Value:
    """The `lax` primitive `name` on values in register form. Scalars beside vectors are splatted."""
    lanes = max(x.lanes for x in args)
    args = [b.splat(x, lanes) for x in args]
    if name in _GENERAL:
        return _GENERAL[name](args, in_dtypes, out_dtype, params)
    dtype = in_dtypes[0] if out_dtype == np.bool_ else out_dtype  # `pow` and `mul` may mix dtypes
    rules = (
        _FLOAT if register_type(dtype).is_float else {"i": _SIGNED, "u": _UNSIGNED, "b": _BOOL}[dtype.kind]
    )
    if name not in rules:
        raise UnsupportedError(
            f"the CPU back end cannot compile the primitive `{name}` on {dtype}; "
            'compute it outside the kernel, or use backend="xla"'
        )
    result = rules[name](*(convert(x, source, dtype) for x, source in zip(args, in_dtypes)))
    return result if name in _EXACT else round_to(result, out_dtype)


def evaluate(b: Builder, jaxpr: Any, args: Sequence[Value]) -> list[Value]:
    """Applies a flat jaxpr on scalars, with no constants, to every lane of `args`."""
    values = dict(zip(jaxpr.invars, args, strict=True))

    def value(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return constant(b, atom.val, dtype) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        dtypes = [atom.aval.dtype for atom in (*eqn.invars, eqn.outvars[0])]
        operands = [value(atom) for atom in eqn.invars]
        values[eqn.outvars[0]] = apply(b, eqn.primitive.name, operands, dtypes[:-1], dtypes[-1], eqn.params)
    lanes = max((x.lanes for x in args), default=1)
    return [b.splat(value(atom), lanes) for atom in jaxpr.outvars]
