"""Kernels among JAX's other transformations, and the edges of differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, f64, uniform

import jtile as jt
from jtile import nsa

X, W = uniform((5, 4), seed=1), uniform((4, 4), seed=2)


@jt.kernel
def layer(x, w, n):
    return jt.loop(0, n, lambda i, out: out.at[i].set(jt.tanh(x[i] @ w)), x)


def layer_in_jax(x, w, n):
    return jnp.where(jnp.arange(len(x))[:, None] < n, jnp.tanh(x @ w), x)


def own_rule(f):
    wrapped = jax.custom_vjp(lambda x, w: f(x, w, 3))
    wrapped.defvjp(lambda x, w: (f(x, w, 3), (x, w)), lambda saved, g: (f(g, saved[1].T, 2), saved[1]))
    return wrapped


# Each makes a function of x and w from the layer.
USES = {
    "scan": lambda f: lambda x, w: lax.scan(lambda h, n: (f(h, w, n), None), x, jnp.array([5, 0, 2]))[0],
    "cond": lambda f: lambda x, w: lax.cond(x[0, 0] < 2, lambda: f(x, w, 4), lambda: x),
    "checkpoint": lambda f: jax.checkpoint(lambda x, w: f(f(x, w, 4), w, 2)),
    "custom_vjp": own_rule,
    "vmap of vmap": lambda f: (
        lambda x, w: jax.vmap(jax.vmap(f, (None, None, 0)), (None, 2, None))(
            x, jnp.stack([w, w.T], 2), jnp.arange(3)
        )
    ),
    "jacobians": lambda f: lambda x, w: jax.jacrev(f, 1)(x, w, 3) + jax.jacfwd(f, 1)(x, w, 2),
}


def value_and_gradients(fn):
    return jax.value_and_grad(lambda x, w: jnp.sum(jnp.sin(fn(x, w))), (0, 1))


def assert_all_close(actual, expected, tolerance=1e-4):
    jax.tree.map(lambda a, b: assert_close(a, b, tolerance), actual, expected)


@pytest.mark.parametrize("name", USES)
def test_gradients_through(name):
    assert_all_close(*(jax.jit(value_and_gradients(USES[name](f)))(X, W) for f in (layer, layer_in_jax)))


def test_tangents_through_a_jax_while_loop():
    def tangent(f):
        def run(w):
            return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, f(c[1], w, c[0])), (0, X))[1]

        return jax.jvp(run, (W,), (W.T,))

    assert_all_close(tangent(layer), tangent(layer_in_jax))


def test_without_jit_and_without_data():
    ours, theirs = (value_and_gradients(lambda x, w, f=f: f(x, w, 3)) for f in (layer, layer_in_jax))
    expected = jax.jit(theirs)(X, W)
    with jax.disable_jit():
        assert_all_close(ours(X, W), expected)
    assert jax.eval_shape(ours, X, W) == jax.eval_shape(theirs, X, W)


def test_linearize_and_transpose():
    push, push_in_jax = (jax.linearize(lambda w, f=f: f(X, w, 3), W)[1] for f in (layer, layer_in_jax))
    stack = np.stack([W, W.T])
    assert_all_close(
        *(jax.linear_transpose(jax.vmap(f), stack)(np.stack([X, -X])) for f in (push, push_in_jax))
    )
    shift = jt.kernel(lambda x, n: jt.view(x, (2, 4), (n, 0)))
    assert_close(jax.linear_transpose(lambda x: shift(x, 4), X)(X[:2])[0], np.pad(X[:1], ((4, 0), (0, 0))))


def test_integer_results_and_python_numbers():
    @jt.kernel
    def best(x, scale, n):
        return jt.max(x[:n]) * scale, jt.argmax(x[:n]), n + 1

    def loss(x, scale):
        value, *others = best(x, scale, 3)
        return value, others

    (dx, dscale), (index, count) = jax.grad(loss, (0, 1), has_aux=True)(np.float32([1, 5, 2, 9]), 2.0)
    assert (dx.tolist(), dscale, index, count) == ([0, 2, 0, 0], 5, 1, 4)
    batch = jax.vmap(best, (None, None, 0))(np.float32([1, 5, 2, 9]), 2.0, np.int32([1, 4]))
    assert [x.tolist() for x in batch] == [[2, 18], [0, 3], [2, 5]]


def test_donated_arguments():
    @jt.kernel(donate_argnames="cache")
    def append(cache, row, n):
        return cache.at[n].set(row * cache[0])

    gradients = jax.grad(lambda cache, row: append(cache * 1, row, 2).sum(), (0, 1))(X, W[0])
    assert_all_close(
        gradients, jax.grad(lambda c, r: c.at[2].set(r * c[0]).sum(), (0, 1))(jnp.array(X), W[0])
    )
    caches = jax.vmap(append)(jnp.stack([X, X]), W[:2], np.int32([1, 4]))
    assert_close(caches, [jnp.array(X).at[n].set(row * X[0]) for n, row in zip((1, 4), W)])


def test_closed_over_tracers():
    def loss(w):
        return jt.kernel(lambda x: x @ (w * 2))(X).sum()

    assert_close(jax.grad(loss)(W), 2 * X.T @ np.ones_like(X))


@pytest.mark.parametrize(("layout", "dtype"), [("native", jnp.bfloat16), ("nz", np.float16)])
def test_the_gradient_of_a_packed_weight_is_packed(layout, dtype):
    x, w1, w2 = (uniform(shape, dtype, 0.3) for shape in ((3, 2, 19), (19, 76), (76, 6)))

    def in_jax(x, w1, w2):
        return jnp.sum((jax.nn.sigmoid(x @ w1) @ w2) ** 2)

    expected = jax.grad(in_jax, (0, 1, 2))(*(f64(one).astype(np.float32) for one in (x, w1, w2)))
    loss = jax.jit(jax.grad(lambda *args: jnp.sum(nsa.gate_score(*args) ** 2), (0, 1, 2)))
    dx, dw1, dw2 = loss(x, jt.pack(w1, layout), w2)
    assert (dw1.layout, dw1.shape, dw1.dtype, dx.dtype) == (layout, w1.shape, dtype, dtype)
    assert_all_close((dx, jt.unpack(dw1), dw2), expected, 2e-2)


def test_narrow_cotangents_accumulate_in_float32():
    repeat = jt.kernel(lambda x, n: jt.loop(0, n, lambda _, total: total + x[0], jt.zeros(4)))
    gradient = jax.grad(lambda x: repeat(x, 4096).sum())(jnp.ones((2, 4), jnp.bfloat16))
    assert f64(gradient).tolist() == [[4096] * 4, [0] * 4]


@pytest.mark.parametrize(
    "fn",
    [
        jt.softmax,
        lambda x: jt.logsumexp(x, -1),
        lambda x: jt.where(x > 0, jt.sqrt(x) * jt.log(x), 0).sum(-1) ** 2,
        lambda x: jt.softmax_update(jt.softmax_init((2, 2)), x, W[:3, :2]).logsumexp(),
    ],
)
def test_masked_rows_have_zero_derivatives(fn):
    x, kernel = np.float32([[-np.inf] * 3, [1, -np.inf, 2]]), jt.kernel(fn)

    def gradient(x):
        result, pull_back = jax.vjp(kernel, x)
        return pull_back(uniform(result.shape) + 2)[0]

    for derivative in jax.jit(lambda x: (gradient(x), jax.grad(lambda x: gradient(x)[1, 0])(x)))(x):
        assert np.isfinite(derivative).all() and (np.asarray(derivative) != 0).tolist() == (x > 0).tolist()


def test_a_second_derivative_where_the_first_is_zero():
    assert jax.grad(jax.grad(jt.kernel(lambda x: jt.sin(x) ** 2)))(0.0) == pytest.approx(2)


def test_custom_rules_inside_map():
    clipped = jax.custom_vjp(lambda x: x * 3)
    clipped.defvjp(lambda x: (x * 3, None), lambda _, g: (jnp.clip(g, -1, 1),))
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda xs, ts: (jnp.round(xs[0]), 2 * ts[0]))
    kernel = jt.kernel(lambda x: 5 * jt.map(clipped, x) + jt.map(rounded, x) + jt.stop_gradient(x))
    assert jax.grad(kernel)(0.3) == 3
    with pytest.raises(jt.UnsupportedError, match=r"no forward derivative(.|\n)*jt.map\(clipped"):
        jax.jvp(kernel, (0.3,), (1.0,))


def test_a_function_with_no_derivative_is_named_at_its_line():
    opaque = jax.extend.core.Primitive("opaque")
    opaque.def_abstract_eval(lambda x: x)
    kernel = jt.kernel(lambda x: jt.map(opaque.bind, x))
    with pytest.raises(jt.UnsupportedError, match=r"bind cannot be differentiated(.|\n)*jt.map\(opaque"):
        jax.grad(kernel)(0.3)


def test_checks_still_fire_under_grad_and_vmap():
    @jt.kernel(check=True)
    def pick(x, table, n):
        return jt.sum(x[jt.read(table, n)])

    table = np.int32([1, 0])
    assert jax.grad(pick)(X, table, 1)[0].tolist() == [1] * 4
    for run in (
        lambda: jax.jit(jax.grad(pick))(X, table, 2),
        lambda: jax.vmap(pick, (None, None, 0))(X, table, table + 1),
    ):
        with pytest.raises(Exception, match="read"):
            jax.block_until_ready(run())


def test_a_large_product_with_no_rows():
    kernel = jt.kernel(lambda x, w: x @ w)
    assert not jax.grad(lambda w: kernel(X[:0], w).sum())(uniform((4, 1 << 17))).any()
