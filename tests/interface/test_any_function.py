"""`jt.explain`, `jt.profile` and `jt.tune`, on JAX functions that call kernels."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtile as jt


@jt.kernel
def dense(x, w, n):
    return jt.tanh(x[:n] @ w)


def loss(w, x, n):
    return jnp.sum(jax.lax.scan(lambda x, _: (dense(x, w, n), None), x, length=3)[0] ** 2)


ARGS = np.eye(128, dtype=np.float32), np.ones((256, 128), np.float32), 100


def test_a_gradient_is_explained():
    plans = jt.explain(jax.jit(jax.grad(loss)), *ARGS)
    assert len(plans.calls) == 2
    assert sum(group.count("matmul") for kernel in plans.kernels for group in kernel.groups) >= 3
    assert all(kernel.name in repr(plans) for kernel in plans.kernels)
    assert len(json.loads(json.dumps(plans.to_dict()))["calls"]) == 2


def test_a_kernel_is_explained_as_by_its_method():
    w, x, n = ARGS
    assert repr(jt.explain(dense, x, w, n=n)) == repr(dense.explain(x, w, n))


def test_a_profile_follows_loops_and_run_time_lengths():
    assert sum(kernel.flops for kernel in jt.profile(loss, *ARGS).kernels) == 3 * 2 * 100 * 128 * 128
    backward = jt.profile(jax.grad(loss), *ARGS).kernels
    assert sum(kernel.flops for kernel in backward) >= 3 * 3 * 2 * 100 * 128 * 128
    assert {kernel.calls for kernel in backward} == {3}


def test_a_gradient_is_tuned_once(tmp_path, capsys):
    gradient = jax.grad(loss)
    tuned = jt.tune(gradient, *ARGS, cache_dir=tmp_path, candidates=1)
    np.testing.assert_allclose(tuned(*ARGS), gradient(*ARGS), rtol=1e-4)
    assert "tuning" in capsys.readouterr().err
    for entry in tmp_path.rglob("*.json"):
        hints = {"cube [(256, 128), (128, 128)]": {"cube": [32, 128, 128]}}
        entry.write_text(json.dumps(json.loads(entry.read_text()) | {"hints": hints}))
    again = jt.tune(gradient, *ARGS, cache_dir=tmp_path)
    assert not capsys.readouterr().err
    assert (32,) in [kernel.tiles for kernel in jt.explain(again, *ARGS).kernels]


def test_a_function_with_no_kernel_is_refused():
    with pytest.raises(jt.ArgumentError, match="calls no jtile kernel"):
        jt.explain(jnp.sin, 1.0)


def test_a_fault_in_a_kernels_body_is_still_named():
    with pytest.raises(jt.ShapeError):
        jt.profile(lambda x: jt.view(x, (1, 2, 3), (0,)), jnp.ones(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x, n: dense(x, w, n).mean(),  # of all rows, those past `n` too
        lambda w, x, n: dense(x.copy(), jnp.asarray(w).at[0].mul(2), n)[-1],
        jax.jit(lambda w, x, n: dense(x, w, 5)[:n], static_argnums=2),
    ],
)
def test_a_tuned_function_gives_what_the_function_gives(function, tmp_path):
    tuned = jt.tune(function, *ARGS, cache_dir=tmp_path, candidates=0, progress=False)
    for n in (100, 7):
        np.testing.assert_allclose(tuned(*ARGS[:2], n), function(*ARGS[:2], n), rtol=1e-5)
    assert jt.profile(function, *ARGS).kernels and jt.explain(function, *ARGS).kernels


def test_flags_and_names_stay_static():
    def function(q, causal, mode):
        return getattr(jt.nn.attention(q, q, q, causal=causal), mode)()

    assert len(jt.explain(jax.grad(function), jnp.ones((1, 8, 1, 8)), True, "sum").calls) == 2


@pytest.mark.parametrize("function", [loss, jt.kernel(lambda w, x, n: x @ w)])
def test_timing_needs_real_arrays(function, tmp_path):
    shapes = jax.eval_shape(lambda: ARGS)
    for measure in (jt.profile, lambda *args: jt.tune(*args, cache_dir=tmp_path)):
        with pytest.raises(jt.UnsupportedError, match="real calls"):
            measure(function, *shapes)
