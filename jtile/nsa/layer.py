"""Native Sparse Attention as a Flax NNX layer. It needs the `flax` extra, so `import jtile` leaves it out."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jtile as jt
from jtile import nn, nsa
from jtile.nn.checks import require_count, require_floats, require_ints
from jtile.nsa.config import DEFAULT, require_config


class Compression(nnx.Module):
    """The parameters of an `nsa.Compressor`."""

    def __init__(self, width: int, hidden: int, config: nsa.Config, rngs: nnx.Rngs) -> None:
        matrix = nnx.initializers.lecun_normal()
        self.position = nnx.Param(nnx.initializers.normal(0.02)(rngs.params(), (config.block, width)))
        self.w1 = nnx.Param(matrix(rngs.params(), (config.block * width, hidden)))
        self.w2 = nnx.Param(matrix(rngs.params(), (hidden, width)))

    def weights(self, dtype: Any) -> nsa.Compressor:
        return nsa.Compressor(*(x[...].astype(dtype) for x in (self.position, self.w1, self.w2)))


class PagedCache(nnx.Module):
    """An `nn.Paged` as state. Each sequence starts with pages of its own, in order."""

    def __init__(
        self, batch: int, rows: int, page: int, groups: int, widths: tuple[int, int], dtype: Any
    ) -> None:
        slots = -(-rows // page)
        self.k, self.v = (nnx.Cache(jnp.zeros((batch * slots, page, groups, n), dtype)) for n in widths)
        self.table = nnx.Cache(jnp.arange(batch * slots, dtype=jnp.int32).reshape(batch, slots))

    def append(self, k: Any, v: Any, lengths: Any, counts: Any) -> nn.Paged:
        cache = nn.Paged(self.k[...], self.v[...], self.table[...])
        # A sequence that outgrows its pages gives NaN, and must not stop the others.
        cache = cache.append(k, v, lengths, jnp.clip(cache.capacity - lengths, 0, counts))
        self.k.set_value(cache.k)
        self.v.set_value(cache.v)
        return cache


class DecodingCache(nnx.Module):
    def __init__(self, batch: int, capacity: int, config: nsa.Config, *layout: Any) -> None:
        self.capacity = capacity
        self.lengths = nnx.Cache(jnp.zeros(batch, jnp.int32))
        self.compressed = PagedCache(batch, config.compressed_rows(capacity), *layout)
        self.tokens = nnx.List([PagedCache(batch, capacity, *layout) for _ in range(3)])


class NativeSparseAttention(nnx.Module):
    """Causal self-attention from `[B, T, features]` to the same, with `heads` that share `groups` of keys.

    Each branch projects its own keys and values. Queries and keys get rotary positions unless `rope_base`
    is `None`. Parameters are float32, and the layer computes in `dtype`.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        groups: int,
        head_dim: int,
        value_dim: int | None = None,
        *,
        config: nsa.Config = DEFAULT,
        compress_dim: int | None = None,
        rope_base: float | None = 10_000.0,
        dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        value_dim = head_dim if value_dim is None else value_dim
        compress_dim = 2 * head_dim if compress_dim is None else compress_dim
        sizes = {"features": features, "heads": heads, "groups": groups, "head_dim": head_dim}
        for name, size in {**sizes, "value_dim": value_dim, "compress_dim": compress_dim}.items():
            require_count(name, size)
        require_config(config)
        if heads % groups:
            raise jt.ShapeError(f"{heads} heads do not divide among {groups} groups of keys")
        self.features, self.groups, self.widths = features, groups, (head_dim, value_dim)
        self.config, self.rope_base, self.dtype = config, rope_base, dtype

        options: dict[str, Any] = {"use_bias": False, "dtype": dtype, "rngs": rngs}
        self.query = nnx.LinearGeneral(features, (heads, head_dim), **options)
        self.key = nnx.LinearGeneral(features, (3, groups, head_dim), **options)
        self.value = nnx.LinearGeneral(features, (3, groups, value_dim), **options)
        self.gate = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (features, 3 * heads)))
        self.compress_keys = Compression(head_dim, compress_dim, config, rngs)
        self.compress_values = Compression(value_dim, compress_dim, config, rngs)
        self.out = nnx.LinearGeneral((heads, value_dim), features, axis=(-2, -1), **options)
        self.cache: DecodingCache | None = nnx.data(None)

    def init_cache(self, batch: int, capacity: int, page: int = 64) -> None:
        """Starts empty caches for decoding. A sequence that outgrows `capacity` tokens gives NaN."""
        for name, size in {"batch": batch, "capacity": capacity, "page": page}.items():
            require_count(name, size)
        self.cache = DecodingCache(batch, capacity, self.config, page, self.groups, self.widths, self.dtype)

    def __call__(self, x: Any, lengths: Any = None, *, decode: bool = False) -> jax.Array:
        """Takes the first `lengths` tokens of each sequence. With `decode`, they follow the cached ones."""
        if decode and self.cache is None:
            raise jt.ArgumentError("decoding needs a cache; call `init_cache(batch, capacity)` first")
        cache = self.cache if decode else None
        require_floats("x", x, len(cache.lengths) if cache else "B", "T", self.features)
        batch, tokens = x.shape[:2]
        if lengths is not None:
            require_ints("lengths", lengths, batch)
        lengths = jnp.full(batch, tokens) if lengths is None else jnp.clip(lengths, 0, tokens).astype(int)
        present = jnp.arange(tokens)[:, None] < lengths[:, None, None]
        x = jnp.where(present, x, 0).astype(self.dtype)

        positions = jnp.arange(tokens) + (cache.lengths[...][:, None] if cache else 0)
        q, k, v = self._rotate(self.query(x), positions), self.key(x), self.value(x)
        branches = [(self._rotate(k[:, :, n], positions), v[:, :, n]) for n in range(3)]
        gates = nsa.gate_score_simple(x, self.gate[...].astype(self.dtype))
        weights = self.compress_keys.weights(self.dtype), self.compress_values.weights(self.dtype)
        if cache:
            return jnp.where(present, self.out(self._decode(cache, q, branches, gates, weights, lengths)), 0)
        options = {"lengths": lengths, "config": self.config}
        compressed = tuple(nsa.compress(*pair, **options) for pair in zip(branches[0], weights))
        return self.out(nsa.attention(q, compressed, *branches[1:], gates, **options))

    def _decode(
        self, cache: DecodingCache, q: Any, branches: Any, gates: Any, weights: Any, counts: Any
    ) -> Any:
        before, tokens = cache.lengths[...], q.shape[1]
        after = before + counts.astype(before.dtype)
        raw, selected, window = (
            part.append(k, v, before, counts) for part, (k, v) in zip(cache.tokens, branches)
        )
        compressed = cache.compressed.append(
            *nsa.compress_new(raw, *weights, after, tokens, config=self.config)
        )
        cache.lengths.set_value(after)
        # `decode` takes the last tokens, so the padding moves to the front and then back.
        roll = jax.vmap(functools.partial(jnp.roll, axis=0)) if tokens > 1 else lambda x, _: x
        caches = compressed, selected, window
        out = roll(
            nsa.decode(roll(q, -counts), *caches, roll(gates, -counts), after, config=self.config), counts
        )
        return jnp.where((after > cache.capacity)[:, None, None, None], jnp.nan, out)

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        if self.rope_base is None:
            return x
        half = x.shape[-1] // 2
        angles = positions[..., None, None] * self.rope_base ** (-jnp.arange(half) / half)
        cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half : 2 * half]
        rotated = first * cos - second * sin, second * cos + first * sin, x[..., 2 * half :]
        return jnp.concatenate(rotated, -1).astype(x.dtype)
