"""Block selection: from the compressed branch's probabilities to the blocks that a query attends."""

from __future__ import annotations

from typing import Any

import numpy as np

import jtile as jt
from jtile.nn import core
from jtile.nn.checks import require_count, require_ints, require_shape
from jtile.nn.queries import Queries, Tile
from jtile.nsa.config import DEFAULT, Config, require_config

_UNUSED = np.iinfo(np.int32).max  # sorts after every block


def _per_row(name: str, counts: Any, leading: tuple[int, ...]) -> Any:
    """A scalar as it is, or one integer for each leading index as a column."""
    if isinstance(counts, jt.Scalar):
        return counts
    require_ints(name, counts, *leading)
    return counts.astype(np.int32)[..., None]


@jt.kernel(static_argnames=("lead", "config"))
def block_scores(p: Any, length: Any, *, lead: int | None = None, config: Config = DEFAULT) -> Any:
    """Each selection block's importance, from the probabilities `p [..., heads, rows]` of `length` tokens.

    By default `score[j]` sums, over the heads, `p[4j - lead] … p[4j - lead + 4]` weighted 1, 2, 2, 2, 1.
    `lead` defaults to the true overlap of windows with blocks, `block // stride - 1`, which is 1.
    """
    require_config(config)
    require_shape("p", p, *["..."] * (len(getattr(p, "shape", ())) - 2), "heads", "rows")
    per_block, per_window = config.select_block // config.stride, config.block // config.stride
    require_count("lead", lead := per_window - 1 if lead is None else lead, least=0)
    weights = np.convolve(np.ones(per_block), np.ones(per_window)).tolist()
    leading, rows = p.shape[:-2], p.shape[-1]
    span = -(-rows // per_block) * per_block

    present = config.compressed_rows(_per_row("length", length, leading))
    total = jt.where(jt.arange(rows) < present, jt.sum(p.astype(np.float32), -2), 0)
    padded = jt.zeros((*leading, lead + span + len(weights)), np.float32)
    padded = jt.assemble(padded, total, (*[0] * len(leading), lead))
    return sum(weight * padded[..., tap : tap + span : per_block] for tap, weight in enumerate(weights))


@jt.kernel(static_argnames="config")
def top_blocks(scores: Any, count: Any, *, config: Config = DEFAULT) -> Any:
    """The best of `count` blocks, the forced ones apart, as int32 in ascending order and padded with -1."""
    require_config(config)
    require_shape("scores", scores, *["..."] * (len(getattr(scores, "shape", ())) - 1), "blocks")
    forced = config.front + config.near
    candidates = jt.maximum(_per_row("count", count, scores.shape[:-1]), forced) - forced
    scores = scores[..., config.front :]
    # What is masked ties with the worst candidate at most, and then loses by its higher index.
    _, best = jt.topk(jt.where(jt.arange(scores.shape[-1]) < candidates, scores, -np.inf), config.chosen)
    ascending = jt.sort(jt.where(best < candidates, best + config.front, _UNUSED))
    return jt.where(ascending == _UNUSED, -1, ascending).fill(-1)


def select(queries: Queries, compressed: core.Branch, attended: core.Attended, config: Config) -> jt.Tensor:
    """`top_blocks` for each token and group, as `[B, T, G, chosen]`."""
    batch, capacity = queries.q.shape[:2]
    longest = compressed.source.capacity * config.stride + config.block - 1 if queries.decoding else capacity
    width = -(-longest // config.select_block) * config.select_block // config.stride

    def one_tile(tile: Tile, chosen: jt.Tensor) -> jt.Tensor:
        q, logsumexp = tile.load(queries.q), tile.load(attended.logsumexp)

        def step(chunk: core.Chunk, total: jt.Tensor) -> jt.Tensor:
            if attended.scores is None:
                scores = chunk.masked(core.score(queries, q, chunk.k))
            else:
                kept = tile.load(attended.scores[chunk.number])
                scores = jt.view(kept, kept.shape, (0, 0), valid=(None, chunk.k.valid_shape[0]))
            p = core.probabilities(scores, logsumexp).reshape(tile.tokens, queries.heads, -1)
            return jt.assemble(total, jt.sum(p, 1, keepdims=True), (0, 0, chunk.start))

        # The heads are summed as they come, so `block_scores` sees just one.
        total = core.fold(tile, compressed, step, jt.zeros((tile.tokens, 1, width), np.float32))
        lengths = tile.positions()[:, 0] + 1
        scores = block_scores(total, lengths, config=config)
        return tile.store(chosen, top_blocks(scores, jt.cdiv(lengths, config.select_block), config=config))

    blank = jt.zeros((batch, capacity, queries.groups, config.chosen), np.int32)
    return queries.sweep(queries.tile_tokens, one_tile, blank) if config.chosen else blank


def attended_blocks(chosen: jt.Tensor, config: Config) -> core.Blocks:
    """A token's blocks in ascending order: the front ones, those `chosen` and the near ones."""

    def of(tile: Tile) -> Any:
        count = jt.cdiv(tile.position + 1, config.select_block)
        attended = jt.clip(count, 0, config.select_count)

        def block(n: jt.Scalar) -> jt.Scalar:
            best = jt.read(chosen, tile.sequence, tile.token, tile.group, n - config.front, default=-1)
            return jt.where(
                n < config.front, n, jt.where(n < attended - config.near, best, count - attended + n)
            )

        return attended, block

    return core.Blocks(config.select_block, of)
