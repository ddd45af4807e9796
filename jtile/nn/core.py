"""The one attention core: a tile of queries meets the keys that it sees, a chunk at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jtile as jt
from jtile.nn.checks import accumulator
from jtile.nn.paged import Contiguous, Paged, check_rows
from jtile.nn.queries import Queries, Tile

CHUNK = 128  # keys
TASKS = 256  # decoding splits the keys into parts until there are about this many tasks,
PART = 512  # but no further than this many keys of capacity


class Blocks(NamedTuple):
    """Blocks of `size` keys. `of(tile)` gives how many its one token sees, and a function for the n-th."""

    size: int
    of: Callable[[Tile], tuple[jt.Scalar, Callable[[jt.Scalar], jt.Scalar]]]


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """Keys, and which of them a query sees: those in `range(*span(sequence, position))` and in `blocks`.

    `span` takes a scalar or a tensor of positions. Its ends never fall as the position grows.
    """

    source: Contiguous | Paged
    span: Callable[[jt.Scalar, Any], tuple[Any, Any]]
    blocks: Blocks | None = None
    reach: int | None = None  # the most keys that a query sees, if that is less than there can be

    def tile_tokens(self, queries: Queries) -> int:
        return 1 if self.blocks else queries.tile_tokens

    @property
    def chunk_size(self) -> int:
        return self.blocks.size if self.blocks else self.source.chunk_size(CHUNK)


def causal(source: Contiguous | Paged, window: int | None = None) -> Branch:
    """A query sees the keys up to its own, or the last `window` of those."""

    def span(_: jt.Scalar, position: Any) -> tuple[Any, Any]:
        return 0 if window is None else jt.maximum(position + 1 - window, 0), position + 1

    return Branch(source, span, reach=window)


class Chunk(NamedTuple):
    number: jt.Scalar  # among all the source's chunks
    start: jt.Scalar  # the row of its first key
    k: jt.Tensor
    v: jt.Tensor
    is_plain: Any  # whether all rows of the tile see all of it
    visible: jt.Tensor | None  # which row sees which key; None if it is always plain
    is_lost: jt.Scalar  # whether some of its keys lie in a page that is missing

    def masked(self, scores: jt.Tensor) -> jt.Tensor:
        return scores if self.visible is None else jt.where(self.visible, scores, -np.inf)


def fold(tile: Tile, branch: Branch, step: Callable[[Chunk, Any], Any], init: Any) -> Any:
    """Loops `step(chunk, carry)` over the tile's part of the keys that it sees."""
    size, source = branch.chunk_size, branch.source
    first, shared_end = branch.span(tile.sequence, tile.position)
    shared_first, end = branch.span(tile.sequence, tile.last_position)
    check_rows(tile.sequence, jt.where(tile.count > 0, end, 0), source.capacity)
    end = jt.clip(end, 0, source.capacity)
    if branch.blocks:
        count, block = branch.blocks.of(tile)
    else:
        count, block = jt.cdiv(end, size) - first // size, lambda n: first // size + n

    def trip(n: jt.Scalar, carry: Any) -> Any:
        number = block(n)
        start, stop = jt.maximum(number * size, first), jt.minimum((number + 1) * size, end)
        k, v = source.rows(tile.sequence, tile.group, start, size, stop - start)
        is_lost = k.valid_shape[0] < stop - start
        if tile.tokens == 1:
            return step(Chunk(number, start, k, v, True, None, is_lost), carry)
        lower, upper = branch.span(tile.sequence, tile.positions(tile.queries.heads))
        keys = jt.arange(size)[None] + start
        is_plain = (start >= shared_first) & (stop <= shared_end)
        return step(Chunk(number, start, k, v, is_plain, (keys >= lower) & (keys < upper), is_lost), carry)

    count = jt.where(tile.count > 0, count, 0)
    share = jt.cdiv(count, tile.parts)
    return jt.loop(tile.part * share, jt.minimum((tile.part + 1) * share, count), trip, init, name="keys")


def score(queries: Queries, q: jt.Tensor, k: jt.Tensor) -> jt.Tensor:
    return jt.matmul(q, k, transpose_b=True) * queries.scale


def probabilities(scores: jt.Tensor, logsumexp: jt.Tensor) -> jt.Tensor:
    """The softmax, given its normaliser; 0 in a row that sees nothing."""
    return jt.exp(scores - jt.where(logsumexp == -np.inf, 0, logsumexp))


class Attended(NamedTuple):
    out: jt.Tensor  # [B, T, H, Dv]
    logsumexp: jt.Tensor  # [B, T, H, 1]
    scores: jt.Tensor | None = None  # [chunks, B, T, H, keys]: those that `fold` met
    lost: jt.Tensor | None = None  # [B, 1, 1, 1]: whether a cache lacks keys that a sequence needs


def attend(queries: Queries, branch: Branch, *, keep_scores: bool = False) -> Attended:
    """Softmax attention. Over no keys it is 0."""
    q, source, tokens = queries.q, branch.source, branch.tile_tokens(queries)
    size, parts, wide = branch.chunk_size, _parts(queries, branch), accumulator(q, source.k)

    def one_tile(tile: Tile, results: Attended) -> Attended:
        rows = tile.load(q)

        def step(chunk: Chunk, carry: Any) -> Any:
            state, kept, lost = carry

            def update(scores: jt.Tensor, v: jt.Tensor) -> Any:
                stored = tile.store(kept, scores, chunk.number) if keep_scores else None
                return jt.softmax_update(state, scores, v), stored

            def on_edge() -> Any:
                # A weight of 0 would let a hidden NaN or inf through, so its key carries it instead.
                k = jt.where(jt.all(jt.isfinite(chunk.v), -1, keepdims=True), chunk.k, np.nan)
                v = jt.where(jt.isfinite(chunk.v), chunk.v, 0)
                return update(chunk.masked(score(queries, rows, k)), v)

            updated = jt.cond(chunk.is_plain, lambda: update(score(queries, rows, chunk.k), chunk.v), on_edge)
            return *updated, lost | chunk.is_lost if queries.decoding else None

        init = jt.softmax_init((rows.shape[0], source.v_width), wide)
        _, end = branch.span(tile.sequence, tile.last_position)
        outgrown = (tile.count > 0) & (end > source.capacity) if queries.decoding else None
        state, kept, lost = fold(tile, branch, step, (init, results.scores, outgrown))
        if results.lost is not None:
            lost = tile.store(results.lost, jt.full((tile.tokens, 1), lost), tile.part)
        out = tile.store(results.out, state.result(), tile.part)
        return Attended(out, tile.store(results.logsumexp, state.logsumexp(), tile.part), kept, lost)

    blank = Attended(
        jt.zeros((parts, *q.shape[:3], source.v_width), q.dtype if parts == 1 else wide),
        jt.zeros((parts, *q.shape[:3], 1), wide),
        jt.zeros((-(-source.capacity // size), *q.shape[:3], size), wide) if keep_scores else None,
        jt.zeros((parts, *q.shape[:2], queries.groups, 1), bool) if queries.decoding else None,
    )
    out, logsumexp, scores, lost = queries.sweep(tokens, one_tile, blank, parts)
    lost = jt.any(lost, (0, 2, 3), keepdims=True)[0] if queries.decoding else None
    if parts == 1:
        return Attended(out[0], logsumexp[0], scores, lost)
    return Attended(jt.sum(jt.softmax(logsumexp, 0) * out, 0), jt.logsumexp(logsumexp, 0), scores, lost)


def spoiled(out: jt.Tensor, queries: Queries, *branches: Attended) -> jt.Tensor:
    """`out`, with NaN for the sequences whose caches lack keys that they need."""
    if not queries.decoding:
        return out
    lost = functools.reduce(jt.logical_or, (branch.lost for branch in branches))
    return queries.present(out * jt.where(lost, np.nan, 1.0))


def _parts(queries: Queries, branch: Branch) -> int:
    if not queries.decoding:
        return 1
    batch, tokens = queries.q.shape[:2]
    tiles = batch * queries.groups * -(-tokens // branch.tile_tokens(queries))
    keys = min(branch.source.capacity, branch.reach or branch.source.capacity)
    return max(1, min(TASKS // max(tiles, 1), keys // PART))


class Gradients(NamedTuple):
    q: jt.Tensor
    k: jt.Tensor
    v: jt.Tensor
    gate: jt.Tensor


def backpropagate(
    queries: Queries, branch: Branch, forward: Attended, d_out: jt.Tensor, gate: jt.Tensor | None = None
) -> Gradients:
    """The gradients of `gate * forward.out`, for `gate [B, T, H, 1]`. The scores are computed again."""
    q, k, v = queries.q, branch.source.k, branch.source.v
    wide = forward.logsumexp.dtype

    def one_tile(tile: Tile, totals: Gradients) -> Gradients:
        rows, d_rows, logsumexp = tile.load(q), tile.load(d_out), tile.load(forward.logsumexp)
        d_gate = jt.sum(d_rows.astype(wide) * tile.load(forward.out), -1, keepdims=True)
        weight = 1.0 if gate is None else tile.load(gate).astype(wide)

        def step(chunk: Chunk, carry: Any) -> Any:
            def add(total: jt.Tensor, weights: jt.Tensor, x: jt.Tensor) -> jt.Tensor:
                part = jt.matmul(weights.astype(x.dtype), x, transpose_a=True)[None, :, None]
                return jt.assemble(total, part, (tile.sequence, chunk.start, tile.group, 0), add=True)

            d_q, d_k, d_v = carry
            p = probabilities(chunk.masked(score(queries, rows, chunk.k)), logsumexp) * weight
            d_scores = p * (jt.matmul(d_rows, chunk.v, transpose_b=True) - d_gate) * queries.scale
            d_scores = d_scores.astype(q.dtype)
            return d_q + d_scores @ chunk.k, add(d_k, d_scores, rows), add(d_v, p, d_rows)

        d_q, d_k, d_v = fold(tile, branch, step, (jt.zeros(rows.shape, wide), totals.k, totals.v))
        return Gradients(tile.store(totals.q, d_q), d_k, d_v, tile.store(totals.gate, d_gate))

    blank = Gradients(
        jt.zeros_like(q), jt.zeros_like(k, wide), jt.zeros_like(v, wide), jt.zeros_like(forward.logsumexp)
    )
    totals = queries.sweep(branch.tile_tokens(queries), one_tile, blank)
    return totals._replace(k=totals.k.astype(k.dtype), v=totals.v.astype(v.dtype))
