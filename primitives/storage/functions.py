"""The functions of `map`, as data: a library op by its name, and any other as steps of listed `lax` ops."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jtile.primitives import compat
from jtile.primitives.errors import FormatError, UnsupportedError
from jtile.primitives.ops.scalar_fn import LIBRARY, ScalarFn, library_fn, trace_scalar_fn
from jtile.primitives.storage import fields
from jtile.primitives.storage.fields import expect

_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt
    ceil clamp clz convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    igamma igammac integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter
    polygamma population_count pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh zeta"""
# The allow-list: by a primitive's name, the function that applies it in every version of JAX.
_STEPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add_any": lax.add,
    "log2": jnp.log2,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
}
_STEP_PARAMS: dict[str, fields.Reader] = {
    "new_dtype": fields.dtype,
    "y": fields.integer(-(2**31), 2**31),
    "rounding_method": lax.RoundingMethod,
    "exponent_bits": fields.integer(1, 64),
    "mantissa_bits": fields.integer(0, 64),
}
_OWN_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call", "call_hi_primitive", "stop_gradient"}


def _plain(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, bool):
        return value
    return int(value) if isinstance(value, numbers.Integral) else fields.dump_number(float(value))


def _has_own_derivative(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in _OWN_DERIVATIVES
        or any(map(_has_own_derivative, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def dump_function(fn: ScalarFn) -> dict[str, Any]:
    avals: list[Any] = [var.aval for var in fn.jaxpr.invars]
    head = {"name": fn.name, "operands": [[aval.dtype.name, bool(aval.weak_type)] for aval in avals]}
    if fn.options is not None:
        return {**head, "options": list(map(_plain, fn.options))}
    places = {var: place for place, var in enumerate(fn.jaxpr.invars)}

    def operand(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return places[atom]
        aval: Any = atom.aval
        return [aval.dtype.name, fields.dump_number(np.asarray(atom.val, aval.dtype).item())]

    steps = []
    for eqn in fn.jaxpr.eqns:
        if eqn.primitive.name not in _STEPS:
            raise FormatError(f"the function {fn.name} uses `{eqn.primitive.name}`, which has no JSON form")
        params = {name: _plain(value) for name, value in eqn.params.items() if name in _STEP_PARAMS}
        steps.append([eqn.primitive.name, list(map(operand, eqn.invars)), params])
        places[eqn.outvars[0]] = len(places)
    whole, _ = compat.open_jaxpr(compat.make_jaxpr(fn.call, *avals))
    result = operand(fn.jaxpr.outvars[0])
    return {**head, "steps": steps, "result": result, "own_derivative": _has_own_derivative(whole)}


def load_function(data: Any) -> ScalarFn:
    name = fields.text(fields.record(data)["name"])
    signature = tuple((fields.dtype(dtype), fields.flag(weak)) for dtype, weak in data["operands"])
    expect(signature, "a function with operands", data)
    if "options" in data:
        expect(name in LIBRARY, "the name of an elementwise op", name)
        options = [fields.dtype(x) if isinstance(x, str) else fields.number(x) for x in data["options"]]
        return library_fn(LIBRARY[name], name, signature, *options)
    fn: Any = functools.partial(_run_steps, data)
    if fields.flag(data["own_derivative"]):
        fn = jax.custom_jvp(fn)
        fn.defjvp(functools.partial(_lost_derivative, name))
    return trace_scalar_fn(fn, name, tuple((dtype, False) for dtype, _ in signature))[0]


def _run_steps(data: dict[str, Any], *operands: Any) -> Any:
    values = list(operands)

    def operand(item: Any) -> Any:
        if type(item) is list:
            return np.array(fields.number(item[1]), fields.dtype(item[0]))[()]
        return values[fields.integer(0, len(values) - 1)(item)]

    for name, args, params in data["steps"]:
        expect(name in _STEPS, "an elementwise `lax` primitive", name)
        options = {key: _STEP_PARAMS[key](value) for key, value in fields.record(params).items()}
        values.append(_STEPS[name](*map(operand, args), **options))
    return operand(data["result"])


def _lost_derivative(name: str, *_: Any) -> Any:
    raise UnsupportedError(
        f"the function {name} had a derivative rule of its own, which JSON cannot hold; "
        "differentiate the original kernel, or write the function with `jt` ops"
    )
