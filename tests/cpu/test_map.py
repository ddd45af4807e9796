"""`jt.map` compiles JAX's elementwise functions, most of which are several primitives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

import jtile as jt


def functions(module, names):
    return {name: getattr(module, name) for name in names.split()}


OF_ONE = {
    **functions(jnp, "angle deg2rad i0 isneginf isposinf log10 nan_to_num rint signbit sinc spacing trunc"),
    **functions(
        jax.nn,
        "celu gelu hard_swish hard_tanh log_sigmoid mish relu6 selu soft_sign softplus sparse_plus",
    ),
    **functions(special, "entr erfinv expit gammaln i1 log_ndtr logit ndtr"),
    "frexp": lambda x: jnp.frexp(x)[0] + jnp.frexp(x)[1],
    "modf": lambda x: jnp.modf(x)[0],
    "round to 2 places": lambda x: jnp.round(x, 2),
    "normal density": stats.norm.pdf,
    "derivative": jax.grad(jax.nn.gelu),
    "barrier": lambda x: jax.lax.optimization_barrier(x) + 1,
}
OF_TWO = {
    **functions(
        jnp,
        "copysign float_power floor_divide fmax heaviside hypot isclose logaddexp logaddexp2 remainder",
    ),
    **functions(special, "betaln kl_div rel_entr xlog1py xlogy"),
    "ldexp": lambda x, y: jnp.ldexp(x, y.astype("int32")),
    "integer exponent": lambda x, y: jnp.power(x, y.astype("int32")),
    "integer power": lambda x, y: jnp.power(x.astype("int32"), jnp.abs(y).astype("int32")),
    "bit count": lambda x, y: jnp.bitwise_count((x * y).astype("int32")),
}


@pytest.mark.parametrize("name", [*OF_ONE, *OF_TWO])
def test_map_agrees_with_jax(name):
    values = np.float32([-6.5, -2.25, -0.6, 0.1, 0.4, 0.9, 1.7, 3.2, 5.5])
    fn, args = (OF_ONE[name], [values]) if name in OF_ONE else (OF_TWO[name], np.meshgrid(values, values))
    actual = jt.kernel(lambda *xs: jt.map(fn, *xs), backend="cpu")(*args)
    expected = jax.jit(jnp.vectorize(fn))(*args)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6)
