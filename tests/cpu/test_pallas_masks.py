"""Pallas as it is written for Triton: masked loads and stores, index arrays and forward derivatives."""

import functools
import importlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guard_pages import guarded
from jax._src.pallas import primitives
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from support import assert_close, uniform

import jtile as jt

X = uniform((5, 10))


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@pytest.mark.parametrize("stride", [1, 3])
def test_a_masked_window_may_lie_anywhere(stride):
    def body(at_ref, x_ref, _, out_ref):
        window, lanes = (at_ref[0], pl.Slice(at_ref[1], 16, stride)), jnp.arange(16)
        mask = (at_ref[1] + stride * lanes < 10) & (at_ref[1] + stride * lanes >= 0) & (lanes != 1)
        loaded = primitives.load(x_ref, window, mask=mask, other=7.0)
        primitives.store(out_ref, window, loaded + loaded.sum(), mask=lanes != 2)

    with guarded():
        call = jt.pallas_call(body, like(X), input_output_aliases={2: 0})
        for row, start in (
            (0, 0),
            (4, 6),
            (2, -3),
            (1, 10),
            (5, 0),
            (-1, 2),
            (3, -(2**30)),
            (2**31 - 1, 2**30),
        ):
            places, expected = start + stride * np.arange(16), np.zeros_like(X)
            inside = (places >= 0) & (places < 10) & (0 <= row < 5)
            loaded = np.where(inside & (np.arange(16) != 1), X[row % 5, places % 10], 7)
            written = inside & (np.arange(16) != 2)
            expected[row % 5, places[written]] = (loaded + loaded.sum())[written]
            assert_close(call(np.int32([row, start]), X, np.zeros_like(X)), expected)


def test_index_arrays_broadcast():
    def body(x_ref, _, out_ref):
        rows, columns = jnp.arange(8)[:, None], jnp.arange(16)[None, :]
        mask = (rows < 5) & (columns < 10)
        loaded = primitives.load(x_ref, (rows, columns), mask=mask, other=0.0)
        corner = x_ref[jnp.arange(2)[:, None], jnp.arange(3)].sum()
        old = primitives.swap(out_ref, (4 - rows, columns), loaded + corner, mask=mask & (columns > 0))
        out_ref[0, 0] = old[0, 1]

    expected = X[::-1] + X[:2, :3].sum()
    expected[:, 0] = 1
    assert_close(jt.pallas_call(body, like(X), input_output_aliases={1: 0})(X, np.ones_like(X)), expected)


def sines(x_ref, n_ref, out_ref):
    out_ref[...] = jnp.sin(x_ref[...]) * n_ref[0]


def test_forward_derivatives():
    row = pl.BlockSpec((1, 10), lambda i: (i, 0))
    call = jt.pallas_call(sines, like(X), grid=(5,), in_specs=[row, pl.BlockSpec()], out_specs=row)

    three = np.array([3], np.int32 if jax.__version_info__ >= (0, 12) else np.float32)

    def slope(x):
        return jax.jvp(lambda x: call(x, three), (x,), (np.ones_like(X),))[1]

    assert_close(slope(X), 3 * np.cos(X))
    assert_close(jax.vmap(slope)(X[None])[0], 3 * np.cos(X))
    assert_close(jax.jvp(slope, (X,), (X,))[1], -3 * np.sin(X) * X)
    with pytest.raises(jt.UnsupportedError, match="custom_vjp"):
        jax.grad(lambda x: call(x, three).sum())(X)


def test_semaphores_and_keys_are_refused():
    def copy(x_ref, out_ref, *_):
        out_ref[...] = jnp.zeros(out_ref.shape)

    with pytest.raises(jt.UnsupportedError, match="semaphores"):
        jt.pallas_call(copy, like(X), scratch_shapes=[pltpu.SemaphoreType.REGULAR])(X)
    with pytest.raises(jt.UnsupportedError, match="keys"):
        jt.pallas_call(copy, like(X))(jax.random.split(jax.random.key(0), 2))


Q, K, V = (uniform((1, 32, 2, 16), seed=seed) for seed in range(3))
ROWS, W = uniform((2, 8, 100)), uniform((100,), seed=1)
PAGES, TABLE = uniform((2, 8, 16, 16)), np.int32([[3, 1, 4, 0], [2, 6, 5, 7]])
EXAMPLES = {
    "softmax": ("softmax", lambda _: jax.nn.softmax, (ROWS,), {}),
    "layer_norm": ("layer_norm", lambda m: m.layer_norm_reference, (ROWS, W, W), {}),
    "rms_norm": ("rms_norm", lambda m: m.rms_norm_reference, (ROWS, W, W), {}),
    "attention": ("mha", lambda m: m.mha_reference, (Q, K, V), {"segment_ids": None, "causal": True}),
    "decode_attention": (
        "gqa",
        lambda m: m.gqa_reference,
        (Q[:, 0], uniform((1, 256, 2, 16)), uniform((1, 256, 2, 16), seed=1)),
        {},
    ),
    "paged_attention": (
        "paged_attention",
        lambda m: (
            lambda q, k, v, table, n, **_: m.paged_attention_reference(
                q, *(x[:, table].transpose(1, 2, 3, 0, 4).reshape(2, 64, 2, 16) for x in (k, v)), n
            )
        ),
        (uniform((2, 4, 16)), PAGES, PAGES[::-1], TABLE, np.int32([64, 37])),
        {"pages_per_compute_block": 2, "k_splits": 2},
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_kernels_that_jax_has_for_triton(name):
    pytest.importorskip("jax.experimental.pallas.ops.gpu.softmax", reason="this JAX has no Triton kernels")
    module = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")
    function, reference, args, options = EXAMPLES[name]
    ours, theirs = (functools.partial(f, **options) for f in (getattr(module, function), reference(module)))
    with mock.patch.object(
        module, "pl", types.SimpleNamespace(**{**vars(pl), "pallas_call": jt.pallas_call})
    ):
        assert_close(ours(*args), theirs(*args), 1e-4)
        if name in ("layer_norm", "rms_norm", "attention"):
            slopes = (
                jax.grad(lambda *xs, f=f: (f(*xs) ** 2).sum(), (0, 1, 2))(*args) for f in (ours, theirs)
            )
            for got, wanted in zip(*slopes):
                assert_close(got, wanted, 1e-3)
