"""Elementwise functions against XLA's on the host, at the values where device code is apt to differ."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import f64

import jtile as jt

FLOATS = [0, -0.0, 0.5, -0.75, 1, 2.5, -3.5, 200, -300, 2**31, -(2**31), 5e9, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 7, -8, 15, 16, 31, 32, 127, -128, 2**31 - 1, -(2**31)]
CASTS = [
    lambda a, _, to=to: a.astype(to)
    for to in ("bool", "int8", "uint16", "int32", "uint32", "float16", "float32")
]
UNARY = [
    *(jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jnp.isfinite, jnp.signbit, jnp.exp2, jnp.expm1),
    *(jnp.log2, jnp.log1p, jnp.cbrt, lax.erf, lax.erfc, jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos),
    *(
        jnp.arctan,
        jnp.sinh,
        jnp.cosh,
        jnp.arcsinh,
        jnp.arccosh,
        jnp.arctanh,
        lax.logistic,
        lax.rsqrt,
        jnp.tanh,
    ),
]
ON_FLOATS = [*CASTS, *(lambda a, _, f=f: f(a) for f in UNARY), jnp.power, jnp.arctan2, jnp.maximum]
ON_INTEGERS = [
    *CASTS,
    *(lax.div, lax.rem, lax.mul, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic),
    *(lambda a, b: ~a < b, lambda a, b: jnp.abs(a) ** 3 + jnp.sign(b)),
]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "dtype",
    ["float32", "int8", *(pytest.param(x, marks=slow) for x in ("bfloat16", "int32", "uint32", "uint16"))],
)
def test_edge_values(kernel, dtype):
    values, functions = (FLOATS, ON_FLOATS) if "float" in dtype else (INTEGERS, ON_INTEGERS)
    a, b = np.array(list(itertools.product(values, values))).T.astype(jnp.dtype(dtype))
    results = kernel(lambda a, b: [jt.map(function, a, b) for function in functions])(a, b)
    for number, (function, result) in enumerate(zip(functions, results)):
        with jax.default_device(jax.devices("cpu")[0]):
            expected = function(jnp.asarray(a), jnp.asarray(b))
        tolerance = {"bfloat16": 2e-2, "float32": 1e-5}.get(expected.dtype.name, 0)
        np.testing.assert_allclose(f64(result), f64(expected), tolerance, 1e-30, err_msg=f"function {number}")
