"""Kernels written from the manual alone and chosen before any was timed. Nothing is tuned for them."""

import jax
import jax.numpy as jnp
import numpy as np

import jtile as jt
from benchmarks.goals import Mean, faster
from benchmarks.harness import uniform
from benchmarks.rows.user_kernels import integers, on_both, rows_of, starts_of

LONGEST_ROW = 512


@jt.kernel
def sparse_product(x, values, columns, starts, _rows):
    """A matrix in compressed sparse rows, times a vector."""

    def row(r, out):
        start = jt.read(starts, r)
        count = jt.read(starts, r + 1) - start
        weights, at = (jt.view(t, (LONGEST_ROW,), (start,), valid=(count,)) for t in (values, columns))
        return out.at[r].set(jt.sum(weights * x[at]))

    return jt.loop(0, starts.shape[0] - 1, row, jt.zeros(starts.shape[0] - 1))


def sparse_product_in_jax(x, values, columns, starts, rows):
    """It is given each entry's row, which a fixed matrix would work out only once."""
    return jax.ops.segment_sum(values * x[columns], rows, starts.shape[0] - 1, indices_are_sorted=True)


def sparse_arguments(n):
    size, entries = 2000 * n, 64000 * n
    starts = starts_of(entries, size)
    rows = jnp.asarray(np.repeat(np.arange(size), np.diff(starts)))
    return uniform((size,)), uniform((entries,), seed=1), integers(entries, size), starts, rows


@jt.kernel
def selective_scan(x, dt, a, b, c):
    """A state-space layer: x and dt [batch, time, width], a [state, width], b and c [batch, time, state]."""

    def sequence(s, out):
        def step(t, carry):
            state, out = carry
            state = jt.exp(dt[s, t] * a) * state + b[s, t][:, None] * (dt[s, t] * x[s, t])
            return state, out.at[s, t].set(jt.sum(c[s, t][:, None] * state, 0))

        return jt.loop(0, x.shape[1], step, (jt.zeros(a.shape), out))[1]

    return jt.loop(0, x.shape[0], sequence, jt.zeros(x.shape))


def selective_scan_in_jax(x, dt, a, b, c):
    def step(state, inputs):
        x, dt, b, c = inputs
        state = jnp.exp(dt[:, None] * a) * state + b[..., None] * (dt * x)[:, None]
        return state, jnp.sum(c[..., None] * state, 1)

    by_time = [t.swapaxes(0, 1) for t in (x, dt, b, c)]
    return jax.lax.scan(step, jnp.zeros((x.shape[0], *a.shape)), by_time)[1].swapaxes(0, 1)


def scan_arguments(n):
    x, dt = (uniform((4, 64 * n, 256), seed=seed) for seed in range(2))
    b, c = (uniform((4, 64 * n, 16), seed=seed) for seed in range(2))
    return x, abs(dt) / 10, -abs(uniform((16, 256))), b, c


@jt.kernel
def chain_normaliser(emissions, transitions, lengths):
    """The forward algorithm of a conditional random field, over sentences of different lengths."""

    def sentence(s, out):
        def word(t, scores):
            return jt.logsumexp(scores[:, None] + transitions, 0) + jt.fill(emissions[s, t])

        scores = jt.loop(1, jt.read(lengths, s), word, emissions[s, 0])
        return out.at[s].set(jt.logsumexp(scores))

    return jt.loop(0, emissions.shape[0], sentence, jt.zeros(emissions.shape[0]))


def chain_normaliser_in_jax(emissions, transitions, lengths):
    def word(scores, inputs):
        t, emitted = inputs
        following = jax.nn.logsumexp(scores[..., None] + transitions, 1) + emitted
        return jnp.where(t < lengths[:, None], following, scores), None

    by_time = jnp.arange(1, emissions.shape[1]), emissions.swapaxes(0, 1)[1:]
    return jax.nn.logsumexp(jax.lax.scan(word, emissions[:, 0], by_time)[0], 1)


@jt.kernel
def late_interaction(query, documents, lengths):
    """Retrieval scores: each query token takes its best match among a document's tokens."""

    def document(d, out):
        tokens = documents[d, : jt.read(lengths, d)]
        return out.at[d].set(jt.sum(jt.max(query @ tokens.T, 1)))

    return jt.loop(0, documents.shape[0], document, jt.zeros(documents.shape[0]))


def late_interaction_in_jax(query, documents, lengths):
    present = jnp.arange(documents.shape[1]) < lengths[:, None]
    return jnp.sum(jnp.max(jnp.where(present[..., None], documents @ query.T, -np.inf), 1), 1)


def adamw(m, weights, gradient, mean, variance):
    """An optimiser's step, after clipping the gradient by its norm."""
    gradient = gradient / m.maximum(m.sqrt(m.sum(gradient * gradient)), 1.0)
    mean = 0.9 * mean + 0.1 * gradient
    variance = 0.999 * variance + 0.001 * gradient * gradient
    return weights - 1e-3 * (mean / (m.sqrt(variance) + 1e-8) + 0.01 * weights), mean, variance


def adamw_arguments(n):
    *others, variance = (uniform((256 * n, 768), seed=seed) for seed in range(4))
    return *others, abs(variance)


KERNELS = {
    "sparse product": (sparse_product, sparse_product_in_jax, sparse_arguments),
    "selective scan": (selective_scan, selective_scan_in_jax, scan_arguments),
    "random field": (
        chain_normaliser,
        chain_normaliser_in_jax,
        lambda n: (uniform((8 * n, 64, 24)), uniform((24, 24)), integers(8 * n, 65, low=1)),
    ),
    "late interaction": (
        late_interaction,
        late_interaction_in_jax,
        lambda n: (uniform((32, 128)), uniform((32 * n, 180, 128), seed=1), integers(32 * n, 181, low=1)),
    ),
    "adamw": (*on_both(adamw), adamw_arguments),
}

ROWS = rows_of(KERNELS, "unseen")
MEANS = [
    Mean("unseen/direct, geometric mean", [r.name for r in ROWS if r.name.endswith("direct")], faster(2))
]
