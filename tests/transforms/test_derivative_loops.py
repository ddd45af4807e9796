"""Derivatives through loops and conditions with run-time bounds, against JAX's on unrolled Python."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import assert_close, uniform

import jtile as jt
from jtile.lowering.buffers import updates
from jtile.lowering.cpu.machine.costs import CpuModel
from jtile.lowering.pipeline import stages
from jtile.lowering.transforms.residuals import linearise
from jtile.lowering.transforms.reverse import tape
from jtile.lowering.transforms.vjp import vjp_program


def rows(x, w, n):
    return jt.loop(0, n, lambda i, out: out.at[i].set(jt.tanh(x[i] @ w)), jt.zeros(x.shape))


def rows_in_jax(x, w, n):
    return jnp.where(jnp.arange(len(x))[:, None] < n, jnp.tanh(x @ w), 0)


def total(x, w, n):
    return jt.loop(0, n, lambda i, acc: acc + jt.sin(jt.fill(x[i]) * w), jt.ones(w.shape))


def total_in_jax(x, w, n):
    return 1 + jnp.sin(x[:n, None] * w).sum(0)


def recurrence(x, w, n):
    def step(i, carry):
        h, out = carry
        h = jt.tanh(h @ w + jt.fill(x[i]))
        return h, out.at[i].set(h)

    return jt.loop(0, n, step, (w[0], jt.zeros(x.shape)), unroll=2)[1]


def recurrence_in_jax(x, w, n):
    h, out = w[0], jnp.zeros(x.shape)
    for i in range(n):
        h = jnp.tanh(h @ w + x[i])
        out = out.at[i].set(h)
    return out


def in_place(x, w, n):
    return jt.loop(1, n, lambda i, x: x.at[i].set(jt.sin(x[i - 1] @ w) * x[i]), x)


def in_place_in_jax(x, w, n):
    for i in range(1, n):
        x = x.at[i].set(jnp.sin(x[i - 1] @ w) * x[i])
    return x


def moving_offset(x, w, n):
    def step(i, carry):
        at, out = carry
        return (at + i) % 5, jt.assemble(out, jt.view(x, (2, 4), (i, 0)) @ w, (at, 0))

    return jt.loop(0, n, step, (0, x * x))[1]


def moving_offset_in_jax(x, w, n):
    at, out = 0, x * x
    for i in range(n):
        part = x[i : i + 2] @ w
        at, out = (at + i) % 5, out.at[at : at + len(part)].set(part)
    return out


def branching(x, w, n):
    def step(i, out):
        return jt.cond(
            i % 3 == 0, lambda: out.at[i // 2].set(jt.exp(x[i]) * out[0]), lambda: out.at[1].add(w[i % 4])
        )

    return jt.cond(n > 4, lambda: jt.loop(0, n, step, x), lambda: x @ w)


def branching_in_jax(x, w, n):
    out = x
    for i in range(n):
        out = out.at[i // 2].set(jnp.exp(x[i]) * out[0]) if i % 3 == 0 else out.at[1].add(w[i % 4])
    return out if n > 4 else x @ w


def triangle(x, w, n):
    def row(i, out):
        return out.at[i].set(jt.loop(0, i, lambda j, h: jt.cos(h * jt.fill(x.T[:, j])), w[1]))

    return jt.loop(0, n, row, jt.zeros(x.shape))


def triangle_in_jax(x, w, n):
    h, out = w[1], jnp.zeros(x.shape)
    for i in range(n):
        h, out = jnp.cos(h * x[i]), out.at[i].set(h)
    return out


def wavefront(x, w, n):
    def row(i, table):
        def cell(j, table):
            return table.at[i, j].set(jt.sin(table[i - 1, j] * w[0, j] + table[i, j - 1]) * table[i, j])

        table = jt.loop(1, 4, cell, table)
        return jt.cond(i % 2, lambda: table.at[i].add(table[i] ** 2), lambda: table)

    return jt.loop(1, jt.minimum(n, 9), row, x)


def wavefront_in_jax(x, w, n):
    for i in range(1, n):
        row = [x[i, 0]]
        for j in range(1, 4):
            row.append(jnp.sin(x[i - 1, j] * w[0, j] + row[-1]) * x[i, j])
        x = x.at[i].set(jnp.stack(row) + i % 2 * jnp.stack(row) ** 2)
    return x


def whole_tiles(x, w, n):
    """Only the loop's bound shows that the reshape is of a whole tile."""
    seen = x.T[:, :n]

    def step(i, h):
        return jt.sin(h * seen[:, jt.ds(4 * i, 4)].reshape(16))

    return jt.loop(0, seen.valid_shape[1] // 4, step, w.reshape(16))


def whole_tiles_in_jax(x, w, n):
    for i in range(n // 4):
        w = jnp.sin(w * x[4 * i : 4 * i + 4].T)
    return w.reshape(16)


def until(x, w, n):
    return jt.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 2, jt.sin(c[1] @ w)), (0, x))[1]


def until_in_jax(x, w, n):
    for _ in range(0, n, 2):
        x = jnp.sin(x @ w)
    return x


CASES = {
    fn.__name__: (fn, globals()[f"{fn.__name__}_in_jax"])
    for fn in (
        rows,
        total,
        recurrence,
        in_place,
        moving_offset,
        branching,
        triangle,
        wavefront,
        whole_tiles,
        until,
    )
}
X, W = uniform((9, 4), seed=1), uniform((4, 4), seed=2)


def derivatives(fn, n):
    def loss(x, w):
        return jnp.sum(jnp.sin(fn(x, w, n) + 1))

    x, w = jnp.asarray(X), jnp.asarray(W)
    return *jax.grad(loss, (0, 1))(x, w), jax.jvp(lambda x, w: fn(x, w, n), (x, w), (x[::-1], w.T))[1]


@functools.cache
def expected_derivatives(reference, n):
    return jax.jit(lambda: derivatives(reference, n))()


def assert_same_derivatives(kernel, reference, counts):
    compiled = jax.jit(lambda n: derivatives(kernel, n))
    for n in counts:
        for actual, expected in zip(compiled(n), expected_derivatives(reference, n)):
            assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "xla", pytest.param("interpret", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_first_derivatives(name, backend):
    fn, reference = CASES[name]
    assert_same_derivatives(jt.kernel(fn, backend=backend), reference, (0, 9))


@pytest.mark.parametrize("name", ["recurrence", "in_place"])
def test_checkpoints_serve_a_loop_that_outgrows_its_tape(name, monkeypatch):
    monkeypatch.setattr(tape, "LEAST_SPAN", 1)
    monkeypatch.setattr(tape, "TAPE_BYTES", 1)
    fn, reference = CASES[name]
    assert_same_derivatives(jt.kernel(fn), reference, (5, 9))


def test_a_long_loop_in_bounded_memory():
    @jt.kernel
    def turn(state, angle, n):
        return jt.loop(0, n, lambda _, s: s + jt.sin(s + angle) * 1e-4, state)

    def in_jax(state, angle, n):
        return jax.lax.fori_loop(0, n, lambda _, s: s + jnp.sin(s + angle) * 1e-4, state)

    state, angle = uniform(16), uniform(16, seed=1)
    gradient = jax.jit(jax.grad(lambda angle, n: turn(state, angle, n).sum()))
    for n in (1024, 1025, 11_000):
        assert_close(gradient(angle, n), jax.grad(lambda a, n=n: in_jax(state, a, n).sum())(angle), 1e-3)
    assert gradient.lower(angle, 0).compile().memory_analysis().temp_size_in_bytes < 2 * tape.TAPE_BYTES


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "rows")) for name in CASES]
)
def test_second_derivatives(name):
    kernel = jt.kernel(CASES[name][0])
    with jax.enable_x64():
        check_grads(lambda x, w: kernel(x, w, 6), (X.astype(np.float64), W.astype(np.float64)), order=2)


def guarded_rows(x, w, n):
    def step(i, out):
        return jt.cond(i < n, lambda: out.at[i].set(jt.tanh(x[i] @ w)), lambda: out)

    return jt.loop(0, x.shape[0], step, jt.zeros(x.shape))


@pytest.mark.parametrize("fn", [rows, guarded_rows, moving_offset, in_place, wavefront])
def test_a_backward_trip_works_on_windows_only(fn):
    program = jt.kernel(fn).trace(uniform((5000, 4)), W, 0).jaxpr
    backward = vjp_program(linearise(program, (True, True, False)), (True,), (True, True, False))
    *_, (_, lowered) = stages(backward, CpuModel(), "backward")
    loops = [eqn for eqn in lowered.walk() if eqn.primitive.name == "loop"]
    trips = [
        loop for loop in loops if not any(eqn.primitive.name == "loop" for eqn in loop.params["body"].walk())
    ]
    steps = [eqn for loop in trips if loop.params["reason"] != "tiles" for eqn in loop.params["body"].walk()]
    whole = [eqn for eqn in steps if len(updates(eqn)) < sum(5000 in var.aval.shape for var in eqn.outvars)]
    assert steps and whole == []
