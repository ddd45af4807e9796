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


def test_jvp_and_other_kernels_differentiate_the_function():
    assert_close(jax.jvp(lambda x: total(x, W), (X,), (X,))[1], (SLOPE * W * X).sum())
    assert_close(jax.grad(jt.kernel(total))(X, W), SLOPE * W)


def test_vmap_inside_and_outside():
    rows = X[:, None]
    assert_close(jax.vmap(jax.grad(total, 1), (0, None))(rows, W), 10 * SLOPE * X)
    mapped = jax.vmap(total, (0, None))
    assert_close(jax.grad(lambda w: mapped(rows, w).sum())(W), 10 * (SLOPE * X).sum(0))
    assert_close(jax.jacrev(lambda w: powered(X, w, 1, power=3)["value"].sum(1))(W), 10 * SLOPE * X)


def test_second_derivatives():
    curvature = np.diag((6 * (f64(X) * W + 1) * X * X).sum(0))
    assert_close(jax.hessian(total, 1)(X, W), 10 * curvature)
    assert_close(jax.jacfwd(jax.jacfwd(total, 1), 1)(X, W), curvature)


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
