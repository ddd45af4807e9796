"""Gradients against the forward pass and XLA's, and `vmap` against the same batch written as a loop."""

import jax
import jax.numpy as jnp
import numpy as np

import jtile as jt
from benchmarks.goals import faster, within
from benchmarks.harness import Call, Row, Workload, uniform, xla
from benchmarks.rows.gate import gate_score_in_jax, weights
from benchmarks.rows.ragged import ragged_softmax, softmax_in_jax
from jtile import nsa


def value_and_gradient(function):
    """The result, and the cotangents of all float arguments."""

    def both(cotangent, *args):
        result, pull_back = jax.vjp(function, *args)
        return result, [x for x in pull_back(cotangent) if x.dtype != jax.dtypes.float0]

    return both


def gradient(kernel, in_jax, args, tolerance):
    result = jax.eval_shape(kernel, *args)
    cotangent = uniform(result.shape, result.dtype, seed=1)
    peers = {"xla": xla(value_and_gradient(in_jax), cotangent, *args), "forward": Call(kernel, *args)}
    return Workload(xla(value_and_gradient(kernel), cotangent, *args), peers, tolerance)


def lengths(shape, width):
    return jnp.asarray(np.random.default_rng(0).integers(1, width + 1, shape), jnp.int32)


def gate_gradient(rows, width, dtype):
    args = uniform((rows, 1, width), dtype, 0.1), *weights(width, dtype)
    return gradient(nsa.gate_score, gate_score_in_jax, args, 1e-2)


def softmax_gradient(rows, width):
    return gradient(
        ragged_softmax, softmax_in_jax, (uniform((rows, width), size=4), lengths(rows, width)), 1e-5
    )


def matmul_in_jax(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def matmul_gradient(m, k, n, dtype):
    args = uniform((m, k), dtype), uniform((k, n), dtype, seed=2)
    return gradient(jt.kernel(jt.matmul), matmul_in_jax, args, 1e-5 if dtype == "float32" else 1e-2)


@jt.kernel
def recurrence(x, w, count):
    def step(t, carry):
        state = jt.tanh(carry[0] @ w + jt.fill(x[t]))
        return state, carry[1].at[t].set(state)

    return jt.loop(0, count, step, (jt.zeros(x.shape[1:]), jt.zeros(x.shape)))[1]


def recurrence_in_jax(x, w, _):
    return jax.lax.scan(lambda state, row: (jnp.tanh(state @ w + row),) * 2, jnp.zeros(x.shape[1:]), x)[1]


def recurrence_gradient(steps, batch, width):
    args = uniform((steps, batch, width)), uniform((width, width), size=width**-0.5), jnp.int32(steps)
    return gradient(recurrence, recurrence_in_jax, args, 1e-4)


@jt.kernel
def softmax_of_a_batch(x, lengths):
    batch, rows, width = x.shape

    def element(b, out):
        def row(i, out):
            v = jt.view(x, (1, 1, width), (b, i, 0), valid=(1, 1, jt.read(lengths, b, i)))
            e = jt.exp(v - jt.max(v, -1, keepdims=True))
            return jt.assemble(out, e / jt.sum(e, -1, keepdims=True), (b, i, 0))

        return jt.loop(0, rows, row, out)

    return jt.loop(0, batch, element, jt.zeros(x.shape, x.dtype))


def mapped_softmax(batch, rows, width):
    args = uniform((batch, rows, width), size=4), lengths((batch, rows), width)
    return Workload(xla(jax.vmap(ragged_softmax), *args), {"the loop": Call(softmax_of_a_batch, *args)})


def mapped_matvec(batch, rows, width):
    w, x = uniform((rows, width)), uniform((batch, width))
    peers = {
        "the matmul": Call(jt.kernel(lambda w, x: x @ w.T), w, x),
        "xla": xla(jax.vmap(jnp.matmul, (None, 0)), w, x),
    }
    return Workload(xla(jax.vmap(jt.kernel(jt.matmul), (None, 0)), w, x), peers)


GRADIENT = [within(4, "forward"), faster(1, "xla")]
ROWS = [
    Row("grad/gate 32x1 h=7168 bfloat16", gate_gradient, (32, 7168, "bfloat16"), GRADIENT),
    Row("grad/gate 19x1 h=1501 float32", gate_gradient, (19, 1501, "float32"), GRADIENT),
    Row("grad/softmax ragged 1024x2048", softmax_gradient, (1024, 2048), GRADIENT),
    Row("grad/softmax ragged 256x2048", softmax_gradient, (256, 2048), GRADIENT),
    Row("grad/softmax ragged 1009x1999", softmax_gradient, (1009, 1999), GRADIENT),
    Row("grad/matmul 1024x1024x1024 float32", matmul_gradient, (1024, 1024, 1024, "float32"), GRADIENT),
    Row("grad/matmul 509x1021x769 bfloat16", matmul_gradient, (509, 1021, 769, "bfloat16"), GRADIENT),
    Row("grad/recurrence 2000x8x64", recurrence_gradient, (2000, 8, 64), [faster(1, "xla")]),
    Row("vmap/softmax ragged 16x64x2048", mapped_softmax, (16, 64, 2048), [within(1.1, "the loop")]),
    Row("vmap/softmax ragged 251x3x127", mapped_softmax, (251, 3, 127), [within(1.1, "the loop")]),
    Row("vmap/matvec 32 by 4096x2048", mapped_matvec, (32, 4096, 2048), [within(1.1, "the matmul")]),
]
