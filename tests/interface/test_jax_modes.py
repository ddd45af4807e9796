"""Kernels under JAX's debugging modes, and ops that are called outside any kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.experimental import pallas as pl
from support import assert_close, uniform

import jtile as jt
from jtile import nn

MODES = {
    "enable_checks": lambda: jax.enable_checks(True),
    "checking_leaks": jax.checking_leaks,
    "ensure_compile_time_eval": jax.ensure_compile_time_eval,
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_key_reuse": lambda: jax.debug_key_reuse(True),
    "disable_jit": jax.disable_jit,
}
X = uniform((6, 4))


def rows(x, n):
    def row(i, out):
        return out.at[i].set(jt.map(jax.nn.gelu, jt.softmax(x[i, :n]) @ x[:4]))

    return jt.loop(0, n, row, jt.zeros_like(x))


def double(x_ref, out_ref):
    out_ref[pl.program_id(0)] = 2 * x_ref[pl.program_id(0)]


def everything(backend):
    run, q = jt.kernel(rows, backend=backend), X.reshape(1, 6, 1, 4)
    return [
        run(X, 3),
        jax.jit(lambda x: jt.kernel(lambda n: rows(jt.asarray(x), n), backend=backend)(3))(X),
        jax.grad(lambda x: run(x, 3).sum())(X),
        jax.jvp(lambda x: run(x, 3), (X,), (X,))[1],
        jax.vmap(run, (None, 0))(X, np.int32([1, 3])),
        run.with_options(check=True)(X, 3),
        jt.Program.from_json(run.trace(X, 0).to_json())(X, 3),
        jax.grad(lambda q: nn.attention.with_options(backend=backend)(q, q, q).sum())(q),
        jt.pallas_call(double, jax.ShapeDtypeStruct(X.shape, X.dtype), grid=6)(X),
    ]


@pytest.fixture(scope="module")
def expected():
    return everything("xla")


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_changes_nothing(mode, expected):
    with MODES[mode]():
        results = everything("cpu")
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def test_checkify_passes_through_a_kernel():
    error, result = checkify.checkify(jt.kernel(rows), checkify.all_checks)(X, 3)
    assert error.get() is None
    assert_close(result, jt.kernel(rows)(X, 3))


SCALE = 1.0


def by_global(x):
    return x * SCALE


def test_an_op_outside_a_kernel_sees_what_has_changed(monkeypatch):
    class Model:
        scale = 1.0

        def apply(self, x):
            return x * self.scale

    model, one = Model(), np.float32([1])
    for scale in 1.0, 3.0, jnp.float32(5), jnp.float32(7):
        model.scale = scale
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert jt.map(model.apply, one) == jt.map(by_global, one) == scale
        assert (
            jt.loop(0, 1, lambda _, x: by_global(x), one) == jt.cond(True, by_global, by_global, one) == scale
        )


def test_an_unchanged_function_compiles_once():
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compilations.append(event))
    jt.map(jax.nn.hard_swish, X)
    del compilations[:]
    jt.map(jax.nn.hard_swish, X)
    assert not any("backend_compile" in event for event in compilations)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jt.kernel(rows, bakend="cpu"),
        lambda: jt.kernel(rows)(X, 3, bakend="cpu"),
        lambda: jt.kernel(rows).trace(X, 3)(X, 3, bakend="cpu"),
        lambda: jt.kernel(rows).trace(X, 3).with_options(bakend="cpu"),
        lambda: jt.kernel(lambda x: x.sum(bakend="cpu"))(X),
        lambda: jt.kernel(lambda x: x.at[0].set(1, bakend="cpu"))(X),
        lambda: jt.exp(X, bakend="cpu"),
        lambda: jt.tiles(bakend="cpu"),
        lambda: jt.export(jt.kernel(rows), X, 3, bakend="cpu"),
        lambda: jt.pallas_call(double, X, bakend="cpu"),
        lambda: jt.Program.from_json("", bakend="cpu"),
        lambda: nn.attention(X, X, X, bakend="cpu"),
    ],
)
def test_an_unknown_keyword_is_named(call):
    with pytest.raises(jt.ArgumentError, match="bakend"):
        call()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_program_loads_from_bytes(encoding):
    text = jt.kernel(rows).trace(X, 3).to_json()
    assert jt.Program.from_json(text.encode(encoding)).to_json() == text


def test_map_takes_a_jitted_function_that_closes_over_an_array(kernel):
    scale = jnp.array(2.0)
    assert kernel(lambda x: jt.map(jax.jit(lambda z: z * scale), x))(jnp.ones(3)).tolist() == [2, 2, 2]
