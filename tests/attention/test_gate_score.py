import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, uniform

import jtile as jt

pytestmark = pytest.mark.plans

HEADS = 128
SMALL = [
    (32, 1, jnp.float16, None),
    (16, 1, jnp.float16, None),
    (32, 2, jnp.float16, None),
    (32, 2, jnp.bfloat16, None),
]
PACKED = [(32, 2, jnp.bfloat16, "nz"), (48, 1, jnp.float16, "nz"), (5, 3, jnp.bfloat16, "native")]
FULL_SIZE = [
    (16, 1, jnp.float16, None),
    (16, 1, jnp.bfloat16, None),
    (32, 1, jnp.float16, None),
    (32, 2, jnp.float16, None),
    (24, 1, jnp.float16, None),
    (48, 2, jnp.float16, None),
    (32, 2, jnp.bfloat16, "nz"),
    (48, 1, jnp.float16, "nz"),
]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def product(x, w):
    rows = f64(x).reshape(-1, x.shape[-1])
    blocks = [rows @ f64(w[:, start : start + 2048]) for start in range(0, w.shape[1], 2048)]
    return np.concatenate(blocks, 1).reshape(*x.shape[:-1], -1)


def check_gate_score(backend, h, b, s, dtype, layout):
    shapes = [(b, s, h), (h, 4 * h), (4 * h, 3 * HEADS)]
    x, w1, w2 = (uniform(shape, dtype, 0.1, seed) for seed, shape in enumerate(shapes))
    scores = product(sigmoid(product(x, w1)).astype(dtype), w2)
    expected = np.stack([scores[..., gate * HEADS : (gate + 1) * HEADS] for gate in range(3)], -1)
    weights = [jt.pack(w, layout) if layout else w for w in (w1, w2)]
    result = jt.nsa.gate_score.with_options(backend=backend)(x, *weights)
    assert result.dtype == np.float32
    assert_close(result, expected, 1e-3)


@pytest.mark.parametrize("case", SMALL + PACKED, ids=str)
def test_gate_score(backend, case):
    check_gate_score(backend, 128, *case)


def test_gate_score_at_an_odd_size(backend):
    check_gate_score(backend, 333, 7, 1, jnp.bfloat16, None)


@pytest.mark.slow
@pytest.mark.parametrize("case", FULL_SIZE, ids=str)
def test_gate_score_at_full_size(backend, case):
    check_gate_score(backend, 7168, *case)


def test_gate_score_simple(backend):
    x, w = uniform((4, 2, 128), np.float16, 0.1), uniform((128, 3 * HEADS), np.float16, 0.1, 1)
    result = jt.nsa.gate_score_simple.with_options(backend=backend)(x, w)
    assert_close(result, sigmoid(product(x, w)).reshape(4, 2, HEADS, 3))


def test_mismatched_weights_are_named():
    x = np.zeros((2, 1, 8), np.float16)
    with pytest.raises(jt.ShapeError, match=r"\(2, 1, 8\) and \(9, 32\)"):
        jt.nsa.gate_score(x, np.zeros((9, 32), np.float16), np.zeros((32, 6), np.float16))
    with pytest.raises(jt.ShapeError, match=r"\(32, 7\)"):
        jt.nsa.gate_score(x, np.zeros((8, 32), np.float16), np.zeros((32, 7), np.float16))
