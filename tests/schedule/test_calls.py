"""Stretches of ops that repeat are compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_programs import generate

import jtile as jt
from jtile.lowering.schedule import calls

LAYERS, ROWS, WIDTH = 6, 64, 96


def layer(m, x, up, down, scale=1.0):
    h = m.tanh((x - m.mean(x, -1, keepdims=True)) @ up * scale)
    return x + m.exp(-m.abs(h @ h.T)) @ (h @ down) / ROWS


def weights():
    rng = np.random.default_rng(0)
    return (rng.normal(size=s).astype(np.float32) / 8 for s in [(ROWS, WIDTH), *[(LAYERS, WIDTH, WIDTH)] * 2])


def stack(m, x, up, down):
    for n in range(LAYERS):
        x = layer(m, x, up[n], down[n])
    return x


def count_calls(kernel, *args):
    return sum(name.startswith("call") for name in kernel.explain(*args).xla_ops)


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_layers_with_stacked_weights_share_their_kernels(backend):
    args, model = list(weights()), jt.kernel(lambda *args: stack(jt, *args), backend=backend)
    one = jt.kernel(lambda x, up, down: layer(jt, x, up[0], down[0]))
    assert count_calls(model, *args) == LAYERS
    assert len(model.explain(*args).kernels) == len(one.explain(*args).kernels)
    np.testing.assert_allclose(model(*args), stack(jnp, *args), atol=1e-5)


@pytest.mark.parametrize("check", [False, True])
def test_ragged_layers_that_write_a_cache(check):
    @jt.kernel(check=check)
    def model(x, up, down, n):
        x, cache = x[:n], jt.zeros((LAYERS, ROWS, WIDTH))
        for number in range(LAYERS):
            x = layer(jt, x, up[number], down[number])
            cache = jt.assemble(cache, x[None], (number, 0, 0))
        return cache

    x, up, down = weights()
    assert count_calls(model, x, up, down, 1) >= LAYERS - 1
    for n in (1, 17, ROWS):
        expected, h = np.zeros((LAYERS, ROWS, WIDTH)), x[:n]
        for number in range(LAYERS):
            expected[number, :n] = h = layer(np, h, up[number], down[number])
        np.testing.assert_allclose(model(x, up, down, n), expected, atol=1e-5)


def test_layers_that_only_look_alike_stay_apart():
    def scaled(m, x, up, down):
        for n, scale in enumerate([0.5, 0.5, 2.0, 0.5, 2.0, 3.0]):
            x = layer(m, x, up[n], down[n], scale)
        return x

    args, model = list(weights()), jt.kernel(lambda *args: scaled(jt, *args))
    assert count_calls(model, *args) == 5
    np.testing.assert_allclose(model(*args), scaled(jnp, *args), atol=1e-5)


def test_the_gradient_of_a_stack():
    def gradient(model):
        return jax.grad(lambda *args: jnp.sum(model(*args) ** 2), (0, 1, 2))(*weights())

    for ours, theirs in zip(
        gradient(jt.kernel(lambda *args: stack(jt, *args))), gradient(lambda *args: stack(jnp, *args))
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


def test_a_profile_counts_every_call():
    profile = jt.profile(jt.kernel(lambda *args: stack(jt, *args)), *weights())
    assert {kernel.calls for kernel in profile.kernels} == {LAYERS}
    assert sum(k.flops for k in profile.kernels) == LAYERS * 4 * ROWS * WIDTH * (WIDTH + ROWS)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 400))]
)
def test_a_random_program_three_times(seed, monkeypatch):
    for name, value in {"_LEAST_OPS": 1, "_LEAST_HEAVY_OPS": 0, "_LEAST_LAUNCHES": 0}.items():
        monkeypatch.setattr(calls, name, value)
    case = generate(seed)
    inputs = [case.inputs(trial) for trial in range(3)]
    with case.costs():
        for args, results in zip(inputs, jt.kernel(lambda xs: [case.function(*x) for x in xs])(inputs)):
            case.verify(args, results)
