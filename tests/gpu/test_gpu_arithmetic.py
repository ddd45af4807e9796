"""Elementwise functions against XLA's on the host, at the values where device code is apt to differ."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu.checks import COMPILES_OFFLINE, assembler_report, lowered_for_cuda, three_checks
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


@pytest.mark.skipif(not COMPILES_OFFLINE, reason="reads the PTX of the CUDA compiler")
def test_no_product_can_be_fused_into_a_sum():
    """The max pass and the exp pass each compute the product, and must round it alike."""
    run = jt.kernel(lambda x: jt.softmax(x * 0.1), backend="gpu")
    ptx = assembler_report(lowered_for_cuda(run, np.zeros((7, 1111), np.float32)), "PTX")
    tenth = "0f3DCCCCCD"
    holders = {tenth, *re.findall(rf"mov\.[bf]32\s+(%\w+), (?:{tenth}|1036831949);", ptx)}
    uses = [line.split()[0] for line in ptx.splitlines() if holders & set(re.split(r"[\s,;]+", line)[3:])]
    assert set(uses) - {"mov.b32", "mov.f32"} == {"mul.rn.f32"}


def test_a_long_sum_is_accurate():
    terms = np.full((4096, 32), 0.7, np.float32)
    with three_checks():
        total = jt.kernel(lambda x: jt.loop(0, 1, lambda _, s: s + jt.sum(x, 0), x[0]), backend="gpu")(terms)
    np.testing.assert_allclose(total, 4097 * np.float64(terms[0]), 1e-6)
