"""Attention and NSA as their formulas say, one query at a time, in NumPy's float64."""

import itertools

import numpy as np
from support import f64

from jtile import nn


def attend(q, k, v, scale):
    """`q [heads, D]` over `k [keys, D]` and `v [keys, Dv]`: the result and the probabilities."""
    scores = q @ k.T * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    p = weights / weights.sum(-1, keepdims=True)
    return p @ v, p


def rows_of(length, config):
    return (length - config.block) // config.stride + 1 if length >= config.block else 0


def block_scores(p, length, lead, config):
    per_block, per_window = config.select_block // config.stride, config.block // config.stride
    total, scores = f64(p)[:, : rows_of(length, config)].sum(0), np.zeros(-(-p.shape[1] // per_block))
    for j in range(len(scores)):
        columns = [per_block * j - lead + m + n for m in range(per_block) for n in range(per_window)]
        scores[j] = sum(total[column] for column in columns if 0 <= column < len(total))
    return scores


def top_blocks(scores, count, config):
    wanted = config.select_count - config.front - config.near
    candidates = range(config.front, min(count - config.near, len(scores)))
    best = sorted(sorted(candidates, key=lambda j: -scores[j])[:wanted])
    return best + [-1] * (wanted - len(best))


def selected_keys(p, length, config):
    """What the selected branch sees. A block scores by the tokens that it shares with each window."""
    size, count = config.select_block, -(-length // config.select_block)
    windows, blocks = np.arange(p.shape[1])[:, None] * config.stride, np.arange(count) * size
    shared = np.minimum(windows + config.block, blocks + size) - np.maximum(windows, blocks)
    best = top_blocks(p.sum(0) @ np.maximum(shared, 0), count, config)
    block = np.arange(length) // size
    return np.flatnonzero((block < config.front) | (block >= count - config.near) | np.isin(block, best))


def nsa_keys(q, compressed_keys, length, config, scale):
    """For one token and group, the rows that each branch sees."""
    rows = np.arange(rows_of(length, config))
    _, p = attend(q, compressed_keys[rows], compressed_keys[rows], scale)
    return rows, selected_keys(p, length, config), np.arange(max(length - config.window, 0), length)


def nsa_token(q, branches, gates, length, config, scale=None):
    """`q [H, D]`, the last of `length` tokens, with one sequence's `(k, v)` for each branch."""
    q, gates, scale = f64(q), f64(gates), scale or q.shape[-1] ** -0.5
    groups, out = branches[0][0].shape[1], np.zeros((len(q), branches[0][1].shape[-1]))
    for g, heads in enumerate(np.split(np.arange(len(q)), groups) if length > 0 else []):
        seen = nsa_keys(q[heads], f64(branches[0][0][:, g]), length, config, scale)
        for n, ((k, v), rows) in enumerate(zip(branches, seen)):
            out[heads] += gates[heads, n, None] * attend(q[heads], f64(k[rows, g]), f64(v[rows, g]), scale)[0]
    return out


def dense_token(q, k, v, rows, scale=None):
    """`q [H, D]` over some `rows` of one sequence's `k` and `v`."""
    scale = scale or q.shape[-1] ** -0.5
    parts = enumerate(np.split(f64(q), k.shape[1]))
    return np.concatenate([attend(x, f64(k[rows, g]), f64(v[rows, g]), scale)[0] for g, x in parts])


def cut(x, lengths):
    """A copy of `x [B, T, ...]` with NaN past each length."""
    x = x.copy()
    for row, length in zip(x, lengths):
        row[max(length, 0) :] = np.nan
    return x


def paged(k, v, lengths, page, seed=0):
    """The first `lengths` rows in shuffled pages, with NaN everywhere else. `v` may be an int."""
    batch, slots = len(k), -(-k.shape[1] // page)
    table = np.random.default_rng(seed).permutation(batch * slots + 2)[2:].reshape(batch, slots)
    table = np.where(np.arange(slots) * page < np.array(lengths)[:, None], table, -1).astype(np.int32)

    def pool(x):
        pages = np.full((batch * slots + 2, page, *x.shape[2:]), np.nan, x.dtype)
        for b, length in enumerate(lengths):
            rows = np.arange(length)
            pages[table[b, rows // page], rows % page] = x[b, rows]
        return pages

    return nn.Paged(pool(k), v if isinstance(v, int) else pool(v), table)


def nsa_gradients(q, branches, gates, d_out, lengths, config):
    """Those of `sum(d_out * attention(...))`, in the order of its arguments."""
    q, gates, d_out, scale = f64(q), f64(gates), f64(d_out), q.shape[-1] ** -0.5
    branches = [(f64(k), f64(v)) for k, v in branches]
    d_q, d_gates = np.zeros(q.shape), np.zeros(gates.shape)
    d_branches = [(np.zeros(k.shape), np.zeros(v.shape)) for k, v in branches]
    groups = np.split(np.arange(q.shape[2]), branches[0][0].shape[2])
    for b, length in enumerate(lengths):
        for t, (g, heads) in itertools.product(range(length), enumerate(groups)):
            x, upstream = q[b, t, heads], d_out[b, t, heads]
            seen = nsa_keys(x, branches[0][0][b, :, g], t + 1, config, scale)
            for n, ((k, v), (d_k, d_v), rows) in enumerate(zip(branches, d_branches, seen)):
                out, p = attend(x, k[b, rows, g], v[b, rows, g], scale)
                gated = gates[b, t, heads, n, None] * upstream
                d_p = gated @ v[b, rows, g].T
                d_scores = p * (d_p - (p * d_p).sum(-1, keepdims=True)) * scale
                d_gates[b, t, heads, n] = (upstream * out).sum(-1)
                d_q[b, t, heads] += d_scores @ k[b, rows, g]
                d_k[b, rows, g] += d_scores.T @ x
                d_v[b, rows, g] += p.T @ gated
    return d_q, *d_branches, d_gates


def compress(x, weights, lengths, config):
    x, (position, w1, w2) = f64(x), map(f64, weights)
    out = np.zeros((len(x), rows_of(x.shape[1], config), x.shape[2], w2.shape[1]))
    for b, length in enumerate(lengths):
        for c, g in np.ndindex(rows_of(length, config), x.shape[2]):
            h = (x[b, c * config.stride :, g][: config.block] + position).ravel() @ w1
            out[b, c, g] = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) @ w2
    return out
