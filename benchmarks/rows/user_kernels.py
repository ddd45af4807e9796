"""Kernels from other fields, written as a user would, with no hints, each beside the best `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np

import jtile as jt
from benchmarks.goals import faster
from benchmarks.harness import Call, Row, Workload, uniform, xla
from examples.chunked_scan import linear_attention
from examples.cross_entropy import cross_entropy
from examples.segment_sums import segment_sums


def integers(shape, high, dtype="int32", low=0):
    return jnp.asarray(np.random.default_rng(0).integers(low, high, shape), dtype)


@jt.kernel
def route(x, w):
    """Mixture-of-experts routing: each token's two best experts, and their weights."""
    scores, experts = jt.topk(x @ w, 2)
    return jt.softmax(scores), experts


def route_in_jax(x, w):
    scores, experts = jax.lax.top_k(x @ w, 2)
    return jax.nn.softmax(scores), experts


def quantised_layer(m, dot, x, w, scale):
    step = m.max(m.abs(x), -1, keepdims=True) / 127 + 1e-9
    return dot(m.round(x / step).astype(np.int8), w) * step * scale


@jt.kernel
def quantised_mlp(x, w1, s1, w2, s2):
    return quantised_layer(jt, jt.matmul, jt.relu(quantised_layer(jt, jt.matmul, x, w1, s1)), w2, s2)


def quantised_mlp_in_jax(x, w1, s1, w2, s2):
    def dot(a, b):
        return jnp.dot(a, b, preferred_element_type=np.int32)

    return quantised_layer(jnp, dot, jax.nn.relu(quantised_layer(jnp, dot, x, w1, s1)), w2, s2)


def linear_attention_in_jax(q, k, v):
    qc, kc, vc = (x.reshape(x.shape[0], -1, 64, x.shape[2]) for x in (q, k, v))
    sums = kc.mT @ vc
    states = jax.lax.scan(lambda state, s: (state + s, state), sums[:, 0] * 0, sums.swapaxes(0, 1))[1]
    return (jnp.tril(qc @ kc.mT) @ vc + qc @ states.swapaxes(0, 1)).reshape(q.shape)


def cross_entropy_in_jax(logits, labels):
    return jnp.mean(
        jax.nn.logsumexp(logits, 1, keepdims=True) - jnp.take_along_axis(logits, labels[:, None], 1)
    )


def segment_sums_in_jax(x, starts):
    segments = jnp.cumsum(jnp.zeros(x.shape[0], np.int32).at[starts[1:]].add(1))
    return jax.ops.segment_sum(x, segments, starts.shape[0] - 1, indices_are_sorted=True)


def heat_step(u):
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u.at[1:-1, 1:-1].set(0.6 * u[1:-1, 1:-1] + 0.1 * around)


@jt.kernel
def heat(u):
    return jt.loop(0, 10, lambda _, u: heat_step(u), u)


def heat_in_jax(u):
    return jax.lax.fori_loop(0, 10, lambda _, u: heat_step(u), u)


@jt.kernel
def neighbours(queries, points):
    return jt.topk(2 * (queries @ points.T) - jt.sum(points * points, 1), 8)[0]


def neighbours_in_jax(queries, points):
    return jax.lax.top_k(2 * (queries @ points.T) - jnp.sum(points * points, 1), 8)[0]


def rotary(m, x, cos, sin):
    """RMS norm over each head, then a rotary position embedding."""
    x = x / m.sqrt(m.mean(x * x, -1, keepdims=True) + 1e-6)
    a, b = m.split(x, 2, -1)
    return m.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


@jt.kernel
def embedding_bag(table, ids, counts):
    def bag(b, out):
        return out.at[b].set(jt.sum(table[ids[b, : jt.read(counts, b)]], 0))

    return jt.loop(0, ids.shape[0], bag, jt.zeros((ids.shape[0], table.shape[1])))


def embedding_bag_in_jax(table, ids, counts):
    return jnp.sum(jnp.where((jnp.arange(ids.shape[1]) < counts[:, None])[..., None], table[ids], 0), 1)


def gravity(m, positions, masses):
    """The acceleration of each body towards all the others."""
    gaps = positions[None, :, :] - positions[:, None, :]
    squared = m.sum(gaps * gaps, -1, keepdims=True) + 0.01
    return m.sum(gaps * (masses[:, None] / (squared * m.sqrt(squared))), 1)


def on_both(fn):
    def in_jtile(*args):
        return fn(jt, *args)

    in_jtile.__name__ = fn.__name__
    return jt.kernel(in_jtile), lambda *args: fn(jnp, *args)


def bytes_(*shape):
    return integers(shape, 128, "int8", -127)


def starts_of(rows, count):
    return jnp.sort(integers(count + 1, rows)).at[0].set(0).at[-1].set(rows)


# Each with its peer, and its arguments as a function of a scale: 1 is small and 16 large.
KERNELS = {
    "expert routing": (
        route,
        route_in_jax,
        lambda n: (uniform((256 * n, 512)), uniform((512, 64), size=0.1)),
    ),
    "quantised mlp": (
        quantised_mlp,
        quantised_mlp_in_jax,
        lambda n: (
            uniform((8 * n, 512)),
            bytes_(512, 2048),
            uniform((2048,)),
            bytes_(2048, 512),
            uniform((512,)),
        ),
    ),
    "chunked scan": (
        linear_attention,
        linear_attention_in_jax,
        lambda n: [uniform((8, 128 * n, 64), seed=seed) for seed in range(3)],
    ),
    "cross-entropy": (
        cross_entropy,
        cross_entropy_in_jax,
        lambda n: (uniform((16 * n, 1000 * n)), integers(16 * n, 1000)),
    ),
    "segment sums": (
        segment_sums,
        segment_sums_in_jax,
        lambda n: (uniform((3000 * n, 96)), starts_of(3000 * n, 100 * n)),
    ),
    "stencil": (heat, heat_in_jax, lambda n: (uniform((64 * n, 70 * n)),)),
    "nearest neighbours": (
        neighbours,
        neighbours_in_jax,
        lambda n: (uniform((16 * n, 64)), uniform((1000 * n, 64))),
    ),
    "rotary norm": (
        *on_both(rotary),
        lambda n: (uniform((64 * n, 16, 128)), uniform((64 * n, 1, 64)), uniform((64 * n, 1, 64), seed=1)),
    ),
    "embedding bag": (
        embedding_bag,
        embedding_bag_in_jax,
        lambda n: (uniform((2000 * n, 64)), integers((128 * n, 40), 2000 * n), integers(128 * n, 41)),
    ),
    "n-body": (*on_both(gravity), lambda n: (uniform((128 * n, 3)), uniform((128 * n,)))),
}


def differentiated(fn):
    return jax.grad(lambda *args: jnp.sum(jax.tree.leaves(fn(*args))[0] ** 2))


def workload(kernels, name, scale, way):
    kernel, peer, arguments = kernels[name]
    first, *rest = arguments(scale)
    if way == "direct":
        return Workload(Call(kernel, first, *rest), {"xla": xla(peer, first, *rest)}, 1e-3)
    transform = {
        "jit": lambda fn: fn,
        "vmap": lambda fn: jax.vmap(fn, (0, *[None] * len(rest))),
        "grad": differentiated,
    }[way]
    first = jnp.stack([first, -first, first / 2]) if way == "vmap" else first
    return Workload(xla(transform(kernel), first, *rest), {"xla": xla(transform(peer), first, *rest)}, 1e-3)


def rows_of(kernels, group):
    return [
        Row(f"{group}/{name}, {size}, {way}", workload, (kernels, name, scale, way), [faster(1)])
        for name in kernels
        for size, scale in (("small", 1), ("large", 16))
        for way in ("direct", "jit", "vmap", "grad")
    ]


ROWS = rows_of(KERNELS, "user")
