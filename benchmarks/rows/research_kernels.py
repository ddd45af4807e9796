"""Kernels as a researcher writes them: loops over tiles, no hints, and gradients left to the compiler."""

import jax
import jax.numpy as jnp

import jtile as jt
from benchmarks.goals import Mean, faster
from benchmarks.harness import Call, Row, Workload, uniform, xla
from benchmarks.rows.user_kernels import integers, starts_of

TILE = 256
SELECTED, VALUE_WIDTH = 2048, 512


@jt.kernel
def k_means(points, centres):
    """One step of Lloyd's algorithm: the new centres."""
    norms = jt.sum(centres * centres, 1)

    def block(start, totals):
        rows = points[jt.ds(start, TILE)]
        nearest = jt.argmin(norms - 2 * (rows @ centres.T), 1)
        return jt.scatter_add(totals[0], nearest, rows), jt.scatter_add(totals[1], nearest, 1.0)

    blank = jt.zeros(centres.shape), jt.zeros(centres.shape[0])
    sums, counts = jt.loop(0, points.shape[0], block, blank, step=TILE)
    return sums / jt.maximum(counts, 1)[:, None]


def k_means_in_jax(points, centres):
    nearest = jnp.argmin(jnp.sum(centres * centres, 1) - 2 * points @ centres.T, 1)
    counts = jnp.zeros(len(centres)).at[nearest].add(1.0)
    return jnp.zeros(centres.shape).at[nearest].add(points) / jnp.maximum(counts, 1)[:, None]


@jt.kernel
def sparse_tokens(q, latent, index_q, index_k):
    """An indexer picks each query's keys, and all heads attend to those rows of a shared latent."""

    def token(t, out):
        _, chosen = jt.topk(jt.sum(jt.relu(index_q[t] @ index_k.T), 0), SELECTED)
        rows = latent[chosen]
        return out.at[t].set(jt.softmax(q[t] @ rows.T * q.shape[2] ** -0.5) @ rows[:, :VALUE_WIDTH])

    return jt.loop(0, q.shape[0], token, jt.zeros((*q.shape[:2], VALUE_WIDTH)))


def sparse_tokens_in_jax(q, latent, index_q, index_k):
    rows = latent[jax.lax.top_k(jax.nn.relu(index_q @ index_k.T).sum(1), SELECTED)[1]]
    weights = jax.nn.softmax(jnp.einsum("thd,tkd->thk", q, rows) * q.shape[2] ** -0.5)
    return weights @ rows[..., :VALUE_WIDTH]


@jt.kernel
def linear_cross_entropy(x, w, labels):
    """The mean loss of a last layer, with the logits of only one tile of rows at a time."""

    def block(start, total):
        logits = x[jt.ds(start, TILE)] @ w
        right = jt.take_along_axis(logits, labels[jt.ds(start, TILE)][:, None], 1)
        return total + jt.sum(jt.logsumexp(logits, 1, keepdims=True) - right)

    return jt.loop(0, x.shape[0], block, jt.zeros(()), step=TILE) / x.shape[0]


def linear_cross_entropy_in_jax(x, w, labels):
    logits = x @ w
    return jnp.mean(jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0])


@jt.kernel
def experts(x, up, down, gates, tokens, starts):
    """Expert `e` takes the rows `tokens[starts[e]:starts[e + 1]]`, and adds its gated results to them."""

    def expert(e, out):
        end = jt.read(starts, e + 1)

        def tile(start, out):
            rows, gate = (jt.view(t, (TILE,), (start,), valid=(end - start,)) for t in (tokens, gates))
            return jt.scatter_add(out, rows, jt.relu(x[rows] @ up[e]) @ down[e] * gate[:, None])

        return jt.loop(jt.read(starts, e), end, tile, out, step=TILE)

    return jt.loop(0, up.shape[0], expert, jt.zeros(x.shape))


def experts_in_jax(bounds):
    """It is given the groups' sizes as constants, since XLA's `ragged_dot` multiplies by every expert."""

    def function(x, up, down, gates, tokens, _):
        parts = [jax.nn.relu(x[tokens[a:b]] @ up[e]) @ down[e] for e, (a, b) in enumerate(bounds)]
        return jnp.zeros(x.shape).at[tokens].add(jnp.concatenate(parts) * gates[:, None])

    return function


def k_means_case():
    centres = uniform((256, 64), seed=1)  # each point is clearly nearest to one
    return (
        k_means,
        k_means_in_jax,
        (centres[integers(1 << 17, 256)] + uniform((1 << 17, 64), size=0.3), centres),
        1,
    )


def sparse_tokens_case():
    indexer = (
        jnp.round(uniform(shape, size=60, seed=2)) for shape in ((16, 8, 64), (16384, 64))
    )  # exact scores
    return (
        sparse_tokens,
        sparse_tokens_in_jax,
        (uniform((16, 32, 576)), uniform((16384, 576), seed=1), *indexer),
        2,
    )


def cross_entropy_case():
    args = uniform((1024, 512)), uniform((512, 32768), size=0.1), integers(1024, 32768)
    return linear_cross_entropy, linear_cross_entropy_in_jax, args, 2


def experts_case():
    starts = starts_of(8192, 16)
    weights = uniform((16, 512, 1024), size=0.05), uniform((16, 1024, 512), size=0.05, seed=1)
    args = uniform((4096, 512)), *weights, uniform((8192,)), integers(8192, 4096), starts
    return experts, experts_in_jax(list(zip(starts.tolist(), starts[1:].tolist()))), args, 4


def workload(case, with_gradient):
    kernel, peer, args, differentiable = case()

    def gradient(function):
        return jax.grad(lambda *args: jnp.sum(function(*args) ** 2), tuple(range(differentiable)))

    if with_gradient:
        return Workload(xla(gradient(kernel), *args), {"xla": xla(gradient(peer), *args)}, tolerance=2e-3)
    return Workload(Call(kernel, *args), {"xla": xla(peer, *args)}, tolerance=1e-4)


CASES = {
    "k-means": k_means_case,
    "sparse tokens": sparse_tokens_case,
    "linear cross-entropy": cross_entropy_case,
    "experts": experts_case,
}
WAYS = {"forward": (1.7, 4), "gradient": (1.25, 3)}  # the goals at worst, and on average

ROWS = [
    Row(f"research/{name}, {way}", workload, (case, way == "gradient"), [faster(worst)])
    for name, case in CASES.items()
    for way, (worst, _) in WAYS.items()
]
MEANS = [
    Mean(
        f"research/{way}, geometric mean", [row.name for row in ROWS if row.name.endswith(way)], faster(mean)
    )
    for way, (_, mean) in WAYS.items()
]
