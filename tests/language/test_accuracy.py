"""Long sums stay accurate, and a value that is computed twice has the same bits both times."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import f64, uniform

import jtile as jt

pytestmark = pytest.mark.plans

TERM = np.float32(0.7)  # equal terms round the same way each time, which is the worst case
LONG = 2**26


def error(result, expected):
    return np.abs(f64(result) / expected - 1).max()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((LONG,), (0,)),
        ((LONG // 2, 2), (0,)),
        ((LONG // 64, 64), (0,)),
        ((LONG // 4, 4), (0, 1)),
        ((4096, 4, 4096), (0, 2)),
    ],
)
def test_long_sums(shape, axes):
    x, count = jnp.full(shape, TERM), np.prod([shape[axis] for axis in axes])
    on_one_core = jt.kernel(
        lambda x, n: jt.loop(0, n, lambda i, s: s + jt.fill(jt.sum(x[i:], axes)), 0 * jt.sum(x[:1], axes))
    )
    assert error(jt.sum(x, axes), count * f64(TERM)) < 1e-5
    assert error(jt.mean(x, axes), f64(TERM)) < 1e-5
    assert error(on_one_core(x, 1), count * f64(TERM)) < 1e-5


@pytest.mark.parametrize("shape", [(LONG,), (LONG // 16, 3), (LONG // 256, 40)])
@pytest.mark.parametrize("reverse", [False, True])
def test_long_scans(shape, reverse):
    sums = np.asarray(jt.cumsum(jnp.full(shape, TERM), 0, reverse=reverse)).reshape(shape[0], -1)
    assert error(sums[:: -1 if reverse else 1, -1][::997], np.arange(1, shape[0] + 1, 997) * f64(TERM)) < 1e-5


@pytest.mark.parametrize(("rows", "columns", "transposed"), [(1, 1, False), (4, 8, False), (2, 2, True)])
def test_a_product_with_a_k_of_millions(kernel, rows, columns, transposed):
    depth = 2**22
    a, b = jnp.full((rows, depth), TERM), jnp.full((columns, depth) if transposed else (depth, columns), 0.9)
    product = kernel(lambda a, b, n: jt.matmul(a[:, :n], b, transpose_b=transposed))
    for n in depth, depth - 12345:
        assert error(product(a, b, n), n * f64(TERM) * f64(np.float32(0.9))) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_scatters_add_in_float32(kernel, dtype):
    zeros, places, ones = jnp.zeros(2, dtype), np.zeros(4096, np.int32), jnp.ones(4096, dtype)
    for add in (jt.scatter_add, lambda x, at, updates: x.at[at].add(updates)):
        assert kernel(add)(zeros, places, ones).tolist() == [4096, 0]


@pytest.mark.parametrize("width", [8, 1000])
def test_a_recomputed_value_has_the_same_bits(kernel, width):
    weights = kernel(lambda x: jt.softmax(x * 0.1))(np.full((3, width), -1e30, np.float32))
    np.testing.assert_allclose(weights, 1 / width, 1e-6)
    for f in (lambda x: x * 0.1 + 3, lambda x: jt.exp(x / 700) - 1, lambda x: jt.log1p(x * x) + x / 3):
        hits = kernel(lambda x, f=f: jt.any(f(x) == jt.max(f(x), -1, keepdims=True), -1))
        assert hits(uniform((100, width), scale=1000)).all()
