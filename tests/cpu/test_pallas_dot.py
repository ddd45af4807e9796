"""`lax.dot_general` in ordinary Pallas kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtile.lowering.cpu.call import pallas_call

CASES = [
    ("mk,kn->mn", {"m": 13, "k": 301, "n": 70}, jnp.float32, jnp.float32),
    ("mk,nk->mn", {"m": 16, "k": 192, "n": 64}, jnp.bfloat16, jnp.bfloat16),
    ("km,kn->mn", {"m": 33, "k": 17, "n": 130}, jnp.float16, jnp.float16),
    ("mk,kn->mn", {"m": 7, "k": 40, "n": 64}, jnp.float32, jnp.bfloat16),
    ("mk,kn->mn", {"m": 9, "k": 131, "n": 80}, jnp.int8, jnp.int8),
    ("mk,kn->mn", {"m": 9, "k": 20, "n": 17}, jnp.uint8, jnp.int8),
    ("mk,k->m", {"m": 37, "k": 100}, jnp.float32, jnp.float32),
    ("k,k->", {"k": 50}, jnp.bfloat16, jnp.bfloat16),
    ("m,n->mn", {"m": 5, "n": 20}, jnp.float32, jnp.float32),
    ("mbk,kbn->bmn", {"b": 3, "m": 5, "k": 9, "n": 20}, jnp.float32, jnp.float32),
    ("pjqk,kjrn->pqrn", {"p": 2, "q": 3, "j": 4, "k": 5, "r": 2, "n": 9}, jnp.int32, jnp.int32),
]


@pytest.mark.parametrize(("formula", "sizes", "a_dtype", "b_dtype"), CASES)
def test_einsum(formula, sizes, a_dtype, b_dtype):
    rng, is_float = np.random.default_rng(0), jnp.issubdtype(a_dtype, jnp.floating)
    a, b = (
        rng.uniform(-128, 128, [sizes[letter] for letter in letters]).astype(np.int32).astype(dtype)
        for letters, dtype in zip(formula.split("->")[0].split(","), (a_dtype, b_dtype))
    )
    expected, dtype = (
        np.einsum(formula, a.astype(float), b.astype(float)),
        np.float32 if is_float else np.int32,
    )

    def kernel(a_ref, b_ref, out_ref):
        out_ref[...] = jnp.einsum(formula, a_ref[...], b_ref[...], preferred_element_type=dtype)

    result = pallas_call(kernel, jax.ShapeDtypeStruct(expected.shape, dtype))(a, b)
    np.testing.assert_array_equal(result, expected)  # whole numbers this small add up exactly
