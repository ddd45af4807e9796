"""Kernels that bring their own backward pass. This one's is wrong on purpose, to show when it is used."""

import jax
import numpy as np
import pytest
from support import assert_close, f64, uniform

import jtile as jt

X, W = uniform((3, 5)), uniform((5,), seed=1)


def tenfold(y, d_out, x, w, shift, power):
    d_y = 10 * power * y ** (power - 1) * d_out["value"]
    return {"x": d_y * w, "w": jt.sum(d_y * x, 0)}


@jt.kernel(static_argnames="power")
@jt.with_gradient(tenfold)
def powered(x, w, shift=0, *, power=2):
    y = x * w + shift
    return {"value": y**power, "best": jt.argmax(y)}, y


def total(x, w):
    return powered(x, w, 1, power=3)["value"].sum()


SLOPE = 3 * (f64(X) * W + 1) ** 2


def test_grad_uses_the_rule():
    for gradient in (jax.grad(total, (0, 1)), jax.jit(jax.grad(jax.checkpoint(total), (0, 1)))):
        d_x, d_w = gradient(X, W)
        assert_close(d_x, 10 * SLOPE * W)
        assert_close(d_w, 10 * (SLOPE * X).sum(0))


def test_jvp_uses_the_transpose_of_the_rule():
    assert_close(jax.jvp(lambda x: total(x, W), (X,), (X,))[1], 10 * (SLOPE * W * X).sum())


def by_rows(x, w):
    return jt.loop(0, 3, lambda i, s: s + powered(x[i][None], w, 1, power=3)["value"].sum(), 0.0)


def by_while(x, w):
    return jt.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + total(x[c[0]][None], w)), (0, 0.0))[
        1
    ]


def by_cond(x, w):
    return jt.cond(jt.read(jt.sum(x) < 99), lambda: total(x, w), lambda: jt.sum(x))


def saved(kernel):
    return jt.Program.from_json(kernel.trace(X, W).to_json())


@pytest.mark.parametrize("caller", [total, by_rows, by_while, by_cond])
@pytest.mark.parametrize(
    "form", [lambda k: k, lambda k: k.trace(X, W), saved], ids=["kernel", "program", "json"]
)
def test_the_rule_holds_wherever_the_function_is_called(caller, form):
    run = form(jt.kernel(caller))
    assert_close(jax.grad(run)(X, W), 10 * SLOPE * W)
    assert_close(jax.jvp(lambda x: run(x, W), (X,), (X,))[1], 10 * (SLOPE * W * X).sum())
    batch = jax.grad(lambda w: jax.vmap(run, (0, None))(np.stack([X, X]), w).sum())(W)
    assert_close(batch, 20 * (SLOPE * X).sum(0))


@jt.with_gradient(lambda _, d, x: {"x": d})
def straight_through(x):
    return jt.round(x), None


def test_the_rule_holds_with_no_kernel_around_it(kernel):
    assert (jax.grad(lambda x: straight_through(x).sum())(X) == 1).all()
    assert (jax.grad(kernel(lambda x: straight_through(x).sum()))(X) == 1).all()


def test_the_rule_holds_on_a_ragged_carry(kernel):
    @kernel
    def halved(x, n):
        return jt.loop(0, n, lambda _, c: straight_through(c) / 2, x[:n]).sum()

    slopes = jax.vmap(jax.grad(halved), (None, 0))(W, np.array([2, 3], np.int32))
    assert_close(slopes, [[1 / 4] * 2 + [0] * 3, [1 / 8] * 3 + [0] * 2])


def test_what_the_function_closes_over_keeps_its_derivative():
    @jt.kernel
    def scaled(x, w):
        return jt.with_gradient(lambda _, d, x: {"x": 7 * d})(lambda x: (x * w, None))(x).sum()

    d_x, d_w = jax.grad(scaled, (0, 1))(X, W)
    assert (d_x == 7).all()
    assert_close(d_w, f64(X).sum(0))


def test_a_rule_may_call_its_own_function():
    @jt.with_gradient(lambda _, d, x: {"x": 2 * flipped(d)})
    def flipped(x):
        return jt.flip(x), None

    assert_close(jax.grad(lambda x: (jt.kernel(flipped)(x) * W).sum())(W), 2 * W[::-1])


def test_a_faulty_rule_matters_only_to_derivatives():
    faulty = jt.kernel(jt.with_gradient(lambda *_, x: {})(lambda x: (x.sum(), ())))
    loaded = jt.Program.from_json(faulty.trace(X).to_json())
    assert faulty(X) == loaded(X)
    with pytest.raises(jt.UnsupportedError, match="the gradients must be a dict"):
        jax.grad(loaded)(X)


def test_vmap_inside_and_outside():
    rows = X[:, None]
    assert_close(jax.vmap(jax.grad(total, 1), (0, None))(rows, W), 10 * SLOPE * X)
    mapped = jax.vmap(total, (0, None))
    assert_close(jax.grad(lambda w: mapped(rows, w).sum())(W), 10 * (SLOPE * X).sum(0))
    assert_close(jax.jacrev(lambda w: powered(X, w, 1, power=3)["value"].sum(1))(W), 10 * SLOPE * X)


def test_second_derivatives():
    curvature = np.diag((6 * (f64(X) * W + 1) * X * X).sum(0))
    assert_close(jax.hessian(total, 1)(X, W), 10 * curvature)
    assert_close(jax.jacfwd(jax.jacfwd(total, 1), 1)(X, W), 10 * curvature)


def test_defaults_stay_python_values():
    @jt.kernel
    @jt.with_gradient(lambda _, d_out, x, mode: {"x": jt.full_like(x, len(mode)) * d_out})
    def reduced(x, mode="sum"):
        return getattr(jt, mode)(x), ()

    assert_close(reduced(X), f64(X).sum())
    assert_close(jax.grad(reduced)(X), np.full(X.shape, 3.0))


@pytest.mark.parametrize("layout", ["native", "nz"])
def test_the_gradient_of_a_packed_argument_is_packed(layout):
    @jt.kernel
    @jt.with_gradient(lambda _, d_out, x, w: {"x": d_out @ w.T, "w": 10 * x.T @ d_out})
    def product(x, w):
        return x @ w, ()

    d_w = jax.grad(lambda w: product(X, w).sum())(jt.pack(uniform((5, 7)), layout))
    assert_close(jt.unpack(d_w), 10 * f64(X).T @ np.ones((3, 7)))


@pytest.mark.parametrize(
    ("backward", "forward", "message"),
    [
        (lambda *_, x: {}, lambda x: (x.sum(), ()), r"whose 'x' has the shapes \[\(3, 5\)\], but got \[\]"),
        (lambda *_, x: {"x": x.T}, lambda x: (x.sum(), ()), r"but got \[\(5, 3\)\]"),
        (lambda *_, x: {"x": x}, lambda x: x.sum(), r"must return \(result, residuals\)"),
        (lambda *_, x: {"x": x}, lambda *xs: xs, "passes arguments by name"),
    ],
)
def test_mistakes(backward, forward, message):
    with pytest.raises(jt.Error, match=message):
        jax.grad(jt.kernel(jt.with_gradient(backward)(forward)))(X)
