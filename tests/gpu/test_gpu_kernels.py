"""Attention, derivatives and kernels of a user's, through the three checks."""

import attention_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention import test_nn
from attention.test_gate_score import sigmoid
from attention.test_nsa import SMALL, Case
from gpu.checks import compile_for_hopper, xla_work
from language.test_views import ragged_softmax
from support import assert_close, f64, uniform

import jtile as jt
from jtile import nn, nsa

BF16 = jnp.bfloat16


def test_paged_decode(backend):
    lengths = np.array([150, 0, 64], np.int32)
    q, k, v = (uniform((3, *shape, 64), BF16, 2, n) for n, shape in enumerate([(1, 4), (150, 2), (150, 2)]))
    out = nn.paged_attention.with_options(backend=backend)(q, reference.paged(k, v, lengths, 64), lengths)
    assert_close(out, test_nn.expected(q, k, v, test_nn.last_tokens(lengths, 1)), 1e-2)


def array(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def cache(batch, rows):
    pool = array(batch * rows // 64, 64, 4, 128)
    return nn.Paged(pool, pool, array(batch, rows // 64, dtype=np.int32))


def test_paged_decode_at_full_size_leaves_xla_no_work():
    arguments = array(16, 1, 32, 128), cache(16, 8192), array(16, dtype=np.int32)
    assert xla_work(compile_for_hopper(nn.paged_attention.with_options(backend="gpu"), *arguments)) == []


@pytest.mark.slow
def test_nsa_decode(backend):
    case = Case([100, 7], SMALL, 4, 1, (64, 64), "bfloat16")
    case.check_decode(case.caches(16), 1, nsa.decode.with_options(backend=backend), 1e-2)


@pytest.mark.slow
def test_nsa_forward_and_backward(backend):
    case = Case([90], SMALL, 2, 1, (24, 16), "bfloat16")
    out, pull = jax.vjp(lambda *xs: case.prefill(*xs, backend=backend), case.q, *case.branches, case.gates)
    case.check_prefill(out, 1e-2)
    d_out = case.random(case.lengths, 2, 16, 99)
    wanted = reference.nsa_gradients(case.q, case.branches, case.gates, d_out, case.lengths, SMALL)
    for actual, expected in zip(jax.tree.leaves(pull(d_out)), jax.tree.leaves(wanted), strict=True):
        assert_close(actual, expected, 1e-2)


@pytest.mark.slow
def test_nsa_at_64k_leaves_xla_no_work():
    tokens, attention = 65536, nsa.attention.with_options(backend="gpu")
    branches = [(array(1, rows, 4, 128),) * 2 for rows in (4095, tokens, tokens)]
    q, gates = array(1, tokens, 64, 128), array(1, tokens, 64, 3)
    training = compile_for_hopper(
        lambda d_out, *xs: jax.vjp(attention, *xs)[1](d_out), q, q, *branches, gates
    )
    caches = [cache(8, rows) for rows in (4096, tokens, tokens)]
    step = array(8, 1, 64, 128), *caches, array(8, 1, 64, 3), array(8, dtype=np.int32)
    decoding = compile_for_hopper(nsa.decode.with_options(backend="gpu"), *step)
    assert xla_work(training) == xla_work(decoding) == []


def test_the_gradient_of_a_ragged_softmax(kernel):
    x, d_out, lengths = uniform((3, 70)), uniform((3, 70), seed=1), np.array([70, 0, 33], np.int32)
    weights = np.exp(f64(x)) * (np.arange(70) < lengths[:, None])
    p = weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)
    [gradient] = jax.vjp(lambda x: kernel(ragged_softmax)(x, lengths), x)[1](d_out)
    assert_close(gradient, p * (d_out - (p * d_out).sum(1, keepdims=True)))


def test_the_gradients_of_the_gate_score(backend):
    x, w1, w2 = (uniform(shape, BF16, 0.3, n) for n, shape in enumerate([(8, 1, 32), (32, 128), (128, 12)]))
    d_out = uniform((8, 1, 4, 3), seed=3)
    gradients = jax.vjp(nsa.gate_score.with_options(backend=backend), x, w1, w2)[1](d_out)
    rows, d_scores = f64(x[:, 0]), f64(d_out).swapaxes(2, 3).reshape(8, 12)
    hidden = sigmoid(rows @ f64(w1))
    d_logits = d_scores @ f64(w2).T * hidden * (1 - hidden)
    wanted = (d_logits @ f64(w1).T)[:, None], rows.T @ d_logits, hidden.T @ d_scores
    for actual, expected in zip(gradients, wanted, strict=True):
        assert_close(actual, expected, 2e-2)


@pytest.mark.slow
def test_the_gradients_of_a_batched_matmul_and_of_topk(kernel):
    a, b = uniform((2, 3, 64), BF16), uniform((2, 64, 70), BF16, seed=1)
    best = kernel(lambda a, b: jt.sum(jt.topk(jt.view(a @ b, (2, 3, 60), (0, 0, 1)), 3)[0]))
    scores = (f64(a) @ f64(b))[..., 1:61]
    chosen = np.pad(scores >= np.sort(scores)[..., -3:-2], [(0, 0), (0, 0), (1, 9)])
    d_a, d_b = jax.grad(best, (0, 1))(a, b)
    assert_close(d_a, chosen @ f64(b).swapaxes(1, 2), 1e-2)
    assert_close(d_b, f64(a).swapaxes(1, 2) @ chosen, 1e-2)


def normed_mlp(m, x, up, down):
    x = x / m.sqrt(m.mean(x * x, 1, keepdims=True))
    hidden = x.astype(up.dtype) @ up
    return (hidden / (1 + m.exp(-hidden))).astype(down.dtype) @ down


def dequantised(m, x, weights, scales):
    return x @ (weights.astype(x.dtype) * scales)


def cross_entropy(m, logits, labels):
    picked = m.where(m.arange(logits.shape[1]) == labels[:, None], logits, 0)
    return m.log(m.sum(m.exp(logits), 1)) - m.sum(picked, 1)


def stencil(m, x):
    return x[1:-1, 1:-1] * 4 - x[:-2, 1:-1] - x[2:, 1:-1] - x[1:-1, :-2] - x[1:-1, 2:]


def nearest(m, points, queries):
    return m.argmin(m.sum((queries[:, None] - points[None]) ** 2, 2), 1)


def moving_peak(m, x):
    return m.max(m.cumsum(x, 1) / (m.arange(x.shape[1]) + 1), 0)


USER_KERNELS = {
    normed_mlp: [uniform((5, 64)), uniform((64, 96), BF16, 0.2), uniform((96, 10), BF16)],
    dequantised: [uniform((3, 100), BF16), uniform((100, 40), np.int8, 100), uniform((40,), BF16)],
    cross_entropy: [uniform((6, 300), scale=4), np.arange(6, dtype=np.int32) * 50],
    stencil: [uniform((13, 37))],
    nearest: [uniform((50, 3)), uniform((7, 3), seed=1)],
    moving_peak: [uniform((5, 45))],
}


@pytest.mark.parametrize("formula", USER_KERNELS, ids=lambda formula: formula.__name__)
def test_a_user_s_kernel(kernel, formula):
    arrays, compiled = USER_KERNELS[formula], kernel(lambda *xs: formula(jt, *xs))
    assert {report.backend for report in compiled.explain(*arrays).kernels} == {"gpu"}
    tolerance = 1e-2 if any(x.dtype == BF16 for x in arrays) else 1e-5
    assert_close(compiled(*arrays), formula(np, *map(f64, arrays)), tolerance)
