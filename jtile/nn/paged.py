"""Where keys and values lie: in plain arrays, or in the pages of a cache."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

import jtile as jt
from jtile.nn.checks import count_of, per_sequence, require_count, require_floats, require_ints, require_shape
from jtile.nn.room import require_room
from jtile.primitives.signatures import naming_arguments

Pair = tuple[jt.Tensor, jt.Tensor]


def _rows(x: jt.Tensor, outer: Any, row: Any, group: Any, size: int, count: Any) -> jt.Tensor:
    """`x[outer, row : row + count, group]`, as `[size, width]`."""
    window = jt.view(x, (1, size, 1, x.shape[3]), (outer, row, group, 0), valid=(None, count, None, None))
    return window.squeeze((0, 2))


class Contiguous(NamedTuple):
    """`k [B, T, G, D]` and `v [B, T, G, Dv]`."""

    k: jt.Tensor
    v: jt.Tensor

    @property
    def capacity(self) -> int:
        return self.k.shape[1]

    @property
    def v_width(self) -> int:
        return self.v.shape[3]

    def validate(self, name: str, batch: int | str = "B") -> None:
        require_floats(f"{name} keys", self.k, batch, "T", "G", "D")
        require_floats(f"{name} values", self.v, *self.k.shape[:3], "Dv")

    def chunk_size(self, wanted: int) -> int:
        return wanted

    def rows(self, sequence: Any, group: Any, start: Any, size: int, count: Any) -> Pair:
        return tuple(_rows(x, sequence, start, group, size, count) for x in self)  # type: ignore[return-value]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Paged:
    """A cache in pages. Row r of sequence b is `k[table[b, r // page], r % page]`.

    `k` is `[pages, page, G, D]`, `v` is `[pages, page, G, Dv]` and `table` is `[B, slots]`, with -1 in
    unused slots. In a latent cache `v` is an int, and the values are the first so many lanes of `k`.
    """

    k: Any
    v: Any
    table: Any

    @property
    def is_latent(self) -> bool:
        return isinstance(self.v, numbers.Integral)

    @property
    def page(self) -> int:
        return self.k.shape[1]

    @property
    def capacity(self) -> int:
        """How many rows a sequence can have."""
        return self.table.shape[1] * self.page

    @property
    def v_width(self) -> int:
        return self.v if self.is_latent else self.v.shape[3]

    @property
    def pools(self) -> tuple[Any, ...]:
        return (self.k,) if self.is_latent else (self.k, self.v)

    def tree_flatten_with_keys(self) -> tuple[list[Any], int | None]:
        names = ("k", "table") if self.is_latent else ("k", "v", "table")
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return children, int(self.v) if self.is_latent else None

    @classmethod
    def tree_unflatten(cls, lanes: int | None, children: Any) -> Paged:
        return cls(*children) if lanes is None else cls(children[0], lanes, children[1])

    def validate(self, name: str, batch: int | str = "B") -> None:
        require_floats(f"{name} keys", self.k, "pages", "page", "G", "D")
        require_count(f"{name} page size", self.page)
        require_ints(f"{name} table", self.table, batch, "slots")
        if not self.is_latent:
            require_floats(f"{name} values", self.v, *self.k.shape[:3], "Dv")
        elif not 0 < self.v <= self.k.shape[3]:
            raise jt.ShapeError(f"{name} values are {self.v} lanes of keys that have {self.k.shape[3]}")

    @naming_arguments
    def append(self, k: Any, v: Any, lengths: Any, counts: Any = None) -> Paged:
        """The cache with `k [B, s, G, D]` and `v [B, s, G, Dv]` written after each sequence's `lengths` rows.

        `counts` says how many of its `s` rows each sequence takes. A latent cache takes `None` for `v`.
        The write is in place: `self.k` and `self.v` are donated, so go on with the result. If a row has
        no place in the cache, this raises first. Under `jax.jit` it cannot, so attention then gives NaN.
        """
        if (v is None) != self.is_latent:
            raise jt.ArgumentError("append takes `None` for v if, and only if, the cache is latent")
        self.validate("the cache's")
        arguments = self.pools, self.table, (k,) if v is None else (k, v), lengths, counts
        if not any(
            isinstance(x, jax.core.Tracer | jt.Tensor | jt.Scalar) for x in jax.tree.leaves(arguments)
        ):
            require_shape("the new keys", k, len(self.table), "s", *self.k.shape[2:])
            require_room(np.asarray(self.table), self.k.shape[:2], k.shape[1], lengths, counts)
        pools = _append(*arguments)
        return Paged(pools[0], self.v if self.is_latent else pools[1], self.table)

    def chunk_size(self, wanted: int) -> int:
        """A size near `wanted` whose chunks, if it can be helped, lie within one page each."""
        sizes = (size for size in range(wanted, wanted // 2 - 1, -1) if self.page % size == 0)
        return next(sizes, wanted)

    def rows(self, sequence: Any, group: Any, start: Any, size: int, count: Any) -> Pair:
        """The keys and values of `count` rows from `start` on, which must not cross a multiple of `size`."""
        if self.page % size:
            found = self.gather(sequence, group, start, size, count)
        else:
            page = _page_of(self.table, self.k, sequence, start, count)
            found = [_rows(pool, page, start % self.page, group, size, count) for pool in self.pools]
        return found[0], found[0][:, : self.v] if self.is_latent else found[1]

    def gather(self, sequence: Any, group: Any, start: Any, size: int, count: Any) -> list[jt.Tensor]:
        """A copy, from each pool, of any `count` rows from `start` on, less those of missing pages."""
        piece = min(size, self.page)

        def copy(row: Any, rows: Any, carry: Any) -> Any:
            copies, copied = carry
            page = _page_of(self.table, self.k, sequence, row, rows)
            parts = [_rows(pool, page, row % self.page, group, piece, rows) for pool in self.pools]
            copies = [jt.assemble(x, part, (copied, 0)) for x, part in zip(copies, parts)]
            return copies, copied + parts[0].valid_shape[0]

        blank = [jt.zeros((size, pool.shape[3]), pool.dtype) for pool in self.pools]
        copies, copied = _by_pages(self.page, start, start + count, copy, (blank, 0))
        return [jt.view(x, x.shape, (0, 0), valid=(copied, None)) for x in copies]


def _page_of(table: jt.Tensor, pool: jt.Tensor, sequence: Any, row: Any, count: Any) -> jt.Scalar:
    """The page that holds `count` rows from `row` on."""
    pages, slot = pool.shape[0], row // pool.shape[1]
    page = jt.read(table, sequence, slot, default=-1)
    message = (
        "sequence {} uses slot {} of its table, but that holds the page number {} and there are {} pages"
    )
    jt.check(
        (count <= 0) | ((page >= 0) & (page < pool.valid_shape[0])), message, sequence, slot, page, pages
    )
    return page


def check_rows(sequence: Any, rows: Any, capacity: int) -> None:
    jt.check(rows <= capacity, "sequence {} has {} rows, but there is room for {}", sequence, rows, capacity)


def _by_pages(page: int, start: Any, stop: Any, body: Any, init: Any) -> Any:
    """Loops `body(row, count, carry)` over the parts of `range(start, stop)` that lie in one page."""

    def trip(slot: jt.Scalar, carry: Any) -> Any:
        row = jt.maximum(jt.maximum(slot * page, start), 0)
        return body(row, jt.minimum((slot + 1) * page, stop) - row, carry)

    return jt.loop(start // page, jt.cdiv(stop, page), trip, init)


@jt.kernel(donate_argnames="pools")
def _append(pools: Any, table: Any, new: Any, lengths: Any, counts: Any) -> Any:
    (batch, slots), page = table.shape, pools[0].shape[1]
    require_floats("the new keys", new[0], batch, "s", *pools[0].shape[2:])
    require_floats("the new values", new[-1], *new[0].shape[:2], *pools[-1].shape[2:])
    tokens = new[0].shape[1]
    lengths = per_sequence("lengths", lengths, batch)
    counts = per_sequence("counts", tokens if counts is None else counts, batch)

    def sequence(b: jt.Scalar, pools: Any) -> Any:
        start = count_of(lengths, b)
        stop = start + jt.clip(jt.read(counts, b), 0, tokens)
        check_rows(b, stop, slots * page)

        def write(row: Any, count: Any, pools: Any) -> Any:
            source = (b, jt.maximum(row - start, 0), 0, 0)
            target = (_page_of(table, pools[0], b, row, count), row % page, 0, 0)
            parts = (
                jt.view(x, (1, min(page, tokens), *x.shape[2:]), source, valid=(None, count, None, None))
                for x in new
            )
            return tuple(jt.assemble(pool, part, target) for pool, part in zip(pools, parts))

        return _by_pages(page, start, jt.minimum(stop, slots * page), write, pools)

    return jt.loop(0, batch, sequence, pools)
