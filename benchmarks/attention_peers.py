"""Attention and NSA in `jax.numpy` and PyTorch, as fast as they could be written there."""

import jax
import jax.numpy as jnp

from jtile import nsa

CONFIG = nsa.Config()
QUERY_BLOCK = 256  # causal attention skips the keys after a block of queries
TOKENS_AT_ONCE = 32  # NSA gathers the selected blocks of this many tokens at a time


def attend(q, k, v, visible):
    """`q [..., rows, D]` over `k [..., keys, D]`: the result, and the probabilities."""
    scores = jnp.einsum("...rd,...kd->...rk", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    scores = jnp.where(visible, scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-1e30)))
    inverse = 1 / jnp.maximum(weights.sum(-1, keepdims=True), 1e-9)
    out = jnp.einsum("...rk,...kd->...rd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return out * inverse, weights * inverse


def causal(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))

    def block(start):
        stop = min(start + QUERY_BLOCK, q.shape[2])
        visible = jnp.arange(stop) <= jnp.arange(start, stop)[:, None]
        return attend(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], visible)[0].astype(q.dtype)

    return jnp.concatenate([block(start) for start in range(0, q.shape[2], QUERY_BLOCK)], 2).swapaxes(1, 2)


def causal_in_torch(torch, q, k, v):
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    return lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def paged(q, cache, lengths, span=1024):
    """One token a sequence. Each takes its own pages, `span` keys at a time, and stops at its length."""
    groups, pages = cache.k.shape[2], span // cache.page

    def sequence(arguments):
        q, table, length = arguments
        q, table = q.reshape(groups, -1, q.shape[-1]), jnp.pad(table, (0, -len(table) % pages))

        def step(n, carry):
            peak, total, out = carry
            slots = jax.lax.dynamic_slice_in_dim(table, n * pages, pages)
            k, v = (x[slots].reshape(span, groups, -1).swapaxes(0, 1) for x in cache.pools)
            scores = (
                jnp.einsum("grd,gkd->grk", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
            )
            scores = jnp.where(n * span + jnp.arange(span) < length, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            part = jnp.einsum("grk,gkd->grd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
            return new_peak, total * decay + weights.sum(-1, keepdims=True), out * decay + part

        column = jnp.zeros((*q.shape[:2], 1))
        init = column - jnp.inf, column, jnp.zeros((*q.shape[:2], cache.v_width))
        _, total, out = jax.lax.fori_loop(0, -(-length // span), step, init)
        return (out / total).reshape(1, -1, cache.v_width).astype(q.dtype)

    return jax.lax.map(sequence, (q, cache.table, lengths))


def paged_in_torch(torch, q, k, v, table, lengths):
    page, groups = k.shape[1:3]

    def sequence(b, length):
        slots = table[b, : -(-length // page)]
        keys, values = (x.index_select(0, slots).flatten(0, 1)[None, :length].transpose(1, 2) for x in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            q[b].view(1, groups, -1, q.shape[-1]), keys, values
        )

    return lambda: torch.cat([sequence(b, length) for b, length in enumerate(lengths.tolist())])


def selected_blocks(p, lengths):
    """From `p [tokens, heads, rows]`, each token's 16 blocks. Those it lacks lie past its length."""
    blocks = max(p.shape[-1] // 4 + 1, CONFIG.select_count)
    total = jnp.pad(p.sum(1), ((0, 0), (1, 4 * blocks + 3 - p.shape[-1])))
    scores = sum(weight * total[:, n : n + 4 * blocks : 4] for n, weight in enumerate((1, 2, 2, 2, 1)))
    block, count = jnp.arange(blocks), -(-lengths[:, None] // CONFIG.select_block)
    forced = (block < CONFIG.front) | (block >= count - CONFIG.near)
    return jax.lax.top_k(
        jnp.where(block < count, jnp.where(forced, jnp.inf, scores), -1), CONFIG.select_count
    )[1]


def _selected(q, k, v, blocks, lengths):
    """`k` and `v` are the `blocks [tokens, 16]` of each token, gathered."""
    keys = (blocks[..., None] * CONFIG.select_block + jnp.arange(CONFIG.select_block)).reshape(len(q), 1, -1)
    k, v = (x.reshape(len(q), keys.shape[-1], -1) for x in (k, v))
    return attend(q, k, v, keys < lengths[:, None, None])[0]


def _gated(gates, *branches):
    return sum(gates[..., n, None] * out.reshape(*gates.shape[:-1], -1) for n, out in enumerate(branches))


def nsa_prefill(q, compressed, selected, window, gates):
    """One sequence with one group."""
    compressed = [x[0, :, 0] for x in compressed]
    selected = [x.reshape(-1, CONFIG.select_block, x.shape[-1]) for x in selected]
    window = [jnp.pad(x[0, :, 0], ((CONFIG.window, 0), (0, 0))) for x in window]
    tokens, heads = q.shape[1:3]

    @jax.checkpoint  # keeping the gathered blocks for the backward pass is slower
    def some_tokens(arguments):
        start, q, gates = arguments
        lengths = start + jnp.arange(TOKENS_AT_ONCE) + 1
        rows, ends = q.reshape(-1, q.shape[-1]), jnp.repeat(lengths, heads)[:, None]
        far, p = attend(rows, *compressed, jnp.arange(len(compressed[0])) < CONFIG.compressed_rows(ends))
        blocks = selected_blocks(p.reshape(TOKENS_AT_ONCE, heads, -1), lengths)
        chosen = _selected(q, *(x[blocks] for x in selected), blocks, lengths)
        span = CONFIG.window + TOKENS_AT_ONCE
        keys = start - CONFIG.window + jnp.arange(span)
        visible = (keys >= jnp.maximum(ends - CONFIG.window, 0)) & (keys < ends)
        near, _ = attend(rows, *(jax.lax.dynamic_slice_in_dim(x, start, span) for x in window), visible)
        return _gated(gates, far, chosen, near).astype(q.dtype)

    pieces = (x.reshape(-1, TOKENS_AT_ONCE, *x.shape[2:]) for x in (q, gates))
    out = jax.lax.map(some_tokens, (jnp.arange(0, tokens, TOKENS_AT_ONCE), *pieces))
    return out.reshape(1, tokens, heads, -1)


def nsa_decode(q, compressed, selected, window, gates, lengths):
    """One token a sequence, with one group and pages of one selection block."""
    q, ends, page = q[:, 0], lengths[:, None, None], CONFIG.select_block

    def gathered(cache, slots):
        pages = jnp.take_along_axis(cache.table, slots, 1, mode="clip")
        return (x[pages].reshape(len(q), -1, x.shape[-1]) for x in cache.pools)

    everything = gathered(compressed, jnp.arange(compressed.table.shape[1])[None])
    far, p = attend(q, *everything, jnp.arange(compressed.capacity) < CONFIG.compressed_rows(ends))
    blocks = selected_blocks(p, lengths)
    chosen = _selected(q, *gathered(selected, blocks), blocks, lengths)
    first, pages = jnp.maximum(lengths - CONFIG.window, 0)[:, None] // page, CONFIG.window // page + 1
    keys = first[..., None] * page + jnp.arange(pages * page)
    near, _ = attend(
        q, *gathered(window, first + jnp.arange(pages)), (keys >= ends - CONFIG.window) & (keys < ends)
    )
    return _gated(gates, far, chosen, near).astype(q.dtype)
