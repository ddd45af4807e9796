"""The Flax layer."""

import attention_reference as reference
import jax
import numpy as np
import pytest
from support import assert_close, f64, uniform

import jtile as jt
from jtile import nsa

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
from jtile.nsa.layer import NativeSparseAttention  # noqa: E402

CONFIG = nsa.Config(8, 4, 16, 4, 1, 1, 20)
X, LENGTHS = uniform((2, 100, 12), scale=3), np.array([100, 77], np.int32)


def make_layer(**options):
    return NativeSparseAttention(12, 4, 2, 8, 6, config=CONFIG, rngs=nnx.Rngs(0), **options)


def whole_sequences(layer):
    return nnx.jit(lambda layer: layer(reference.cut(X, LENGTHS), LENGTHS))(layer)


def test_it_is_the_formula():
    layer = make_layer(rope_base=None)
    q, k, v = (
        np.tensordot(f64(X), f64(part.kernel[...]), 1) for part in (layer.query, layer.key, layer.value)
    )
    gates = 1 / (1 + np.exp(-f64(X) @ f64(layer.gate[...]))).reshape(2, 100, 4, 3)
    compressed = [
        reference.compress(x[:, :, 0], part.weights(np.float32), LENGTHS, CONFIG)
        for x, part in ((k, layer.compress_keys), (v, layer.compress_values))
    ]
    heads = np.zeros((2, 100, 4, 6))
    for b, length in enumerate(LENGTHS):
        branches = [[x[b] for x in compressed], *((k[b, :, n], v[b, :, n]) for n in (1, 2))]
        for t in range(length):
            heads[b, t] = reference.nsa_token(q[b, t], branches, gates[b, t], t + 1, CONFIG)
    assert_close(whole_sequences(layer), np.tensordot(heads, f64(layer.out.kernel[...])))


def test_decoding_after_ragged_prompts_equals_the_whole():
    layer, prompts = make_layer(), np.array([70, 33], np.int32)
    whole = np.asarray(whole_sequences(layer))
    layer.init_cache(2, 100, page=16)
    step = nnx.jit(lambda layer, *arguments: layer(*arguments, decode=True))
    out = step(layer, reference.cut(X[:, :70], prompts), prompts)
    assert_close(out, np.nan_to_num(reference.cut(whole[:, :70], prompts)))
    for n in range(30):
        assert_close(step(layer, X[[0, 1], prompts + n, None])[:, 0], whole[[0, 1], prompts + n])
    beyond = step(layer, X[:, :1])
    assert np.isnan(beyond[0]).all() and np.isfinite(beyond[1]).all()


@pytest.mark.slow
def test_every_parameter_has_a_gradient():
    gradients = nnx.jit(nnx.grad(lambda layer: (whole_sequences(layer) ** 2).sum()))(make_layer())
    assert len(leaves := jax.tree.leaves(gradients)) == 11
    assert all(np.isfinite(x).all() and x.all() for x in leaves)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NativeSparseAttention(12, 4, 3, 8, rngs=nnx.Rngs(0)), "4 heads do not divide among 3"),
        (lambda: make_layer()(X, decode=True), "call `init_cache"),
        (lambda: make_layer()(X[..., :5]), r"x must have the shape \[B, T, 12\]"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(jt.Error, match=message):
        call()
