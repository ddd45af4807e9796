"""The learned compression: an MLP turns each window of keys, or of values, into one row."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import jtile as jt
from jtile.nn.checks import accumulator, count_of, per_sequence, require_count, require_floats
from jtile.nn.paged import Paged
from jtile.nsa.config import DEFAULT, Config, require_config

WINDOWS = 64  # in a tile


class Compressor(NamedTuple):
    """A window `x [block, D]` becomes `gelu((x + position).ravel() @ w1) @ w2`."""

    position: Any  # [block, D]
    w1: Any  # [block * D, hidden]
    w2: Any  # [hidden, width]


def _require_compressor(weights: Any, width: int, config: Config) -> None:
    if not isinstance(weights, Compressor):
        raise jt.DTypeError(f"the weights must be an `nsa.Compressor`, but got {weights!r:.60}")
    require_floats("the compressor's position", weights.position, config.block, width)
    require_floats("the compressor's w1", weights.w1, config.block * width, "hidden")
    require_floats("the compressor's w2", weights.w2, weights.w1.shape[1], "width")


@jt.kernel(static_argnames="config")
def compress(x: Any, weights: Compressor, *, lengths: Any = None, config: Config = DEFAULT) -> Any:
    """A row for each whole window of `x [B, T, G, D]`, as `[B, C, G, width]`; 0 past `lengths`."""
    require_config(config)
    require_floats("x", x, "B", "T", "G", "D")
    batch, tokens, groups, width = x.shape
    _require_compressor(weights, width, config)
    lengths = per_sequence("lengths", tokens if lengths is None else lengths, batch)
    rows, stride = config.compressed_rows(tokens), config.stride
    size = max(1, min(WINDOWS, rows))
    tiles = -(-rows // size)

    def one_tile(task: jt.Scalar, out: jt.Tensor) -> jt.Tensor:
        b, g, first = task // tiles // groups, task // tiles % groups, task % tiles * size
        count = jt.clip(config.compressed_rows(jt.clip(jt.read(lengths, b), 0, tokens)) - first, 0, size)

        # Windows overlap, but their n-th strides do not: those are the rows of a matrix.
        def add_stride(n: jt.Scalar, hidden: jt.Tensor) -> jt.Tensor:
            strides = x[b, jt.ds((first + n) * stride, size * stride), g].fill(0).reshape(size, stride, width)
            encoded = (strides + weights.position[jt.ds(n * stride, stride)]).astype(x.dtype)
            matrix = jt.view(encoded.reshape(size, -1), (size, stride * width), (0, 0), valid=(count, None))
            return hidden + matrix @ weights.w1[jt.ds(n * stride * width, stride * width)]

        hidden = jt.zeros((size, weights.w1.shape[1]), accumulator(x, weights.w1))
        hidden = jt.loop(0, config.block // stride, add_stride, hidden)
        return out.at[b, jt.ds(first, size), g].set(jt.gelu(hidden).astype(x.dtype) @ weights.w2)

    blank = jt.zeros((batch, rows, groups, weights.w2.shape[1]), x.dtype)
    return jt.loop(0, batch * groups * tiles, one_tile, blank) if rows else blank


@jt.kernel(static_argnames=("new", "config"))
def compress_new(
    cache: Paged, k_weights: Compressor, v_weights: Any, lengths: Any, new: int, *, config: Config = DEFAULT
) -> Any:
    """Compresses the windows that the last `new` of each sequence's `lengths` tokens in `cache` complete.

    It gives the arguments for the compressed cache's `append`. A latent cache takes `None` for `v_weights`.
    """
    require_config(config)
    require_count("new", new)
    if not isinstance(cache, Paged):
        raise jt.DTypeError(f"the cache must be an `nn.Paged`, but got {cache!r:.60}")
    cache.validate("the cache's")
    batch, groups = cache.table.shape[0], cache.k.shape[2]
    lengths = per_sequence("lengths", lengths, batch)
    before = config.compressed_rows(lengths - new)
    counts = config.compressed_rows(lengths) - before
    size = (new - 1) // config.stride * config.stride + config.block

    def copy(task: jt.Scalar, recent: Any) -> Any:
        b, g = task // groups, task % groups
        start = jt.read(before, b) * config.stride
        tokens = jt.where(jt.read(counts, b) > 0, jt.clip(count_of(lengths, b) - start, 0, size), 0)
        found = cache.gather(b, g, start, size, tokens)
        # With a page missing, no row may pass for a sound one.
        spoil = jt.where(found[0].valid_shape[0] < tokens, np.nan, 0.0)
        return [x.at[b, :, g].set(rows.fill(0) + spoil) for x, rows in zip(recent, found)]

    blank = [jt.zeros((batch, size, *pool.shape[2:]), pool.dtype) for pool in cache.pools]
    recent, tokens = jt.loop(0, batch * groups, copy, blank), lengths - before * config.stride
    k = compress(recent[0], k_weights, lengths=tokens, config=config)
    v = None if cache.is_latent else compress(recent[1], v_weights, lengths=tokens, config=config)
    return k, v, before, counts
