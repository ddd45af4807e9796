"""Scatters and padding, whose cost must follow what is written and what is valid."""

import jax
import jax.numpy as jnp

import jtile as jt
from benchmarks.goals import faster, temporaries_under, within
from benchmarks.harness import Call, Row, Workload, uniform, xla
from benchmarks.rows.user_kernels import integers, starts_of


def scatters_in_a_loop():
    def in_jtile(table, at, rows):
        return jt.loop(0, at.shape[0], lambda i, table: jt.scatter(table, at[i], rows[i]), table)

    def in_jax(table, at, rows):
        return jax.lax.fori_loop(0, len(at), lambda i, table: table.at[at[i]].set(rows[i]), table)

    args = uniform((16384, 64)), (jnp.arange(4000) * 7919 % 16384).reshape(1000, 4), uniform((1000, 4, 64))
    return Workload(Call(jt.kernel(in_jtile), *args), {"xla": xla(in_jax, *args)})


def scatter_into_a_donated_table():
    at, rows = jnp.array([5, 70_000, 9, 200_000]), uniform((4, 64))

    def call(update):
        state = {"table": jnp.zeros((1 << 18, 64))}

        def step():
            state["table"] = update(state["table"], at, rows)
            return state

        return Call(step)

    ours = jt.kernel(lambda table, at, rows: jt.scatter(table, at, rows), donate_argnames="table")
    theirs = jax.jit(lambda table, at, rows: table.at[at].set(rows), donate_argnums=0)
    return Workload(call(ours), {"xla": call(theirs)})


def histogram():
    def add(counts, values):
        return jt.scatter_add(counts, values, 1)

    @jt.kernel
    def looped(values):
        blank = jt.zeros(1 << 20, "int32")
        return jt.loop(0, values.shape[0], lambda i, c: add(c, values[jt.ds(i, 1024)]), blank, step=1024)

    values = integers(1 << 22, 1 << 20)
    peers = {
        "no loop": Call(jt.kernel(lambda values: add(jt.zeros(1 << 20, "int32"), values)), values),
        "xla": xla(lambda values: jnp.zeros(1 << 20, "int32").at[values].add(1), values),
    }
    return Workload(Call(looped, values), peers)


def embedding_gradient():
    table, ids, weights = uniform((32768, 256)), integers((16, 1024), 32768), uniform((16, 1024, 256))

    def gradient(lookup):
        return xla(
            lambda table, ids, weights: jax.vjp(lambda t: lookup(t, ids), table)[1](weights),
            table,
            ids,
            weights,
        )

    return Workload(gradient(jt.kernel(lambda t, ids: t[ids])), {"xla": gradient(lambda t, ids: t[ids])})


def transformer_layer(x, w):
    def normed(x):
        return x * jt.rsqrt(jt.mean(x * x, -1, keepdims=True) + 1e-6)

    q, k, v = (jt.transpose((normed(x) @ w[name]).reshape(x.shape[0], -1, 64), (1, 0, 2)) for name in "qkv")
    heads = jt.softmax(jt.matmul(q, k, transpose_b=True) / 8) @ v
    x = x + jt.transpose(heads, (1, 0, 2)).reshape(x.shape) @ w["o"]
    return x + jt.gelu(normed(x) @ w["up"]) @ w["down"]


def layer_weights(width, seed=0):
    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    return {
        name: uniform(shape, size=0.05, seed=6 * seed + n) for n, (name, shape) in enumerate(shapes.items())
    }


def padded_model():
    @jt.kernel
    def model(x, layers, n):
        x = x[:n]
        for w in layers:
            x = transformer_layer(x, w)
        return jt.mean(x, 0)

    x, layers = uniform((768, 384)), [layer_weights(384, seed) for seed in range(4)]
    exact = jt.kernel(lambda x, layers: model(x, layers, 17))
    return Workload(Call(model, x, layers, jnp.int32(17)), {"17 of 17": Call(exact, x[:17], layers)})


def attention_within_segments():
    @jt.kernel
    def attend(x, starts):
        def segment(s, out):
            start = jt.read(starts, s)
            rows = x[start : jt.read(starts, s + 1)]
            return jt.assemble(out, jt.softmax(rows @ rows.T) @ rows, (start, 0))

        return jt.loop(0, starts.shape[0] - 1, segment, jt.zeros(x.shape), parallel=True)

    return Workload(Call(attend, uniform((100_000, 16)), starts_of(100_000, 1000)), {}, tolerance=None)


ROWS = [
    Row("cost/1,000 scatters of 4 rows into 4 MB", scatters_in_a_loop, (), [faster(1)]),
    Row("cost/a scatter into a donated 64 MB", scatter_into_a_donated_table, (), [faster(1)]),
    Row("cost/a histogram, 1,024 values a trip", histogram, (), [within(1.5, "no loop")]),
    Row("cost/an embedding's gradient", embedding_gradient, (), [faster(1)]),
    Row("cost/a model on 17 tokens of 768", padded_model, (), [within(1.2, "17 of 17")]),
    Row("cost/attention within segments", attention_within_segments, (), [temporaries_under(64)]),
]
