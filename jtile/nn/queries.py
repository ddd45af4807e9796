"""Queries, and the tiles in which attention takes them."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jtile as jt
from jtile.nn.checks import count_of, per_sequence, require_floats
from jtile.nn.paged import Contiguous, Paged

ROWS = 64  # in a tile: some tokens, times the heads that share their keys


@dataclasses.dataclass(frozen=True, eq=False)
class Queries:
    """`q [B, T, H, D]`: the first `lengths` tokens of each sequence or, when `decoding`, the last T."""

    q: jt.Tensor
    lengths: jt.Tensor
    groups: int
    scale: float
    decoding: bool

    @staticmethod
    def of(q: Any, sources: dict[str, Any], lengths: Any, scale: Any, *, decoding: bool = False) -> Queries:
        """Checks that `q` can attend to each of the named `sources`, which are caches when `decoding`."""
        require_floats("q", q, "B", "T", "H", "D")
        batch, tokens, heads, width = q.shape
        for name, source in sources.items():
            if not isinstance(source, Paged if decoding else Contiguous):
                raise jt.DTypeError(f"{name} keys and values must be an `nn.Paged`, but got {source!r:.60}")
            source.validate(name, batch)
            require_floats(f"{name} keys", source.k, *source.k.shape[:3], width)
        layouts = {name: (source.k.shape[2], source.v_width) for name, source in sources.items()}
        (groups, _), *others = set(layouts.values())
        if others:
            raise jt.ShapeError(f"the branches must agree in (groups, value width), but have {layouts}")
        if not 0 < groups <= heads or heads % groups:
            raise jt.ShapeError(f"the {heads} heads of q do not divide among {groups} groups of keys")
        if not (scale is None or isinstance(scale, numbers.Real)):
            raise jt.ArgumentError(f"scale must be a Python number, but got {scale!r}")
        lengths = per_sequence("lengths", tokens if lengths is None and not decoding else lengths, batch)
        return Queries(q, lengths, groups, max(width, 1) ** -0.5 if scale is None else float(scale), decoding)

    @property
    def heads(self) -> int:
        """In one group."""
        return self.q.shape[2] // self.groups

    @property
    def tile_tokens(self) -> int:
        return max(1, min(ROWS // self.heads, self.q.shape[1]))

    def present(self, x: jt.Tensor) -> jt.Tensor:
        """`x [B, T, H, width]`, with 0 for the tokens that do not exist."""
        token, tokens = jt.arange(x.shape[1])[:, None, None], x.shape[1]
        lengths = self.lengths[:, None, None, None]
        return jt.where(tokens - token <= lengths if self.decoding else token < lengths, x, 0)

    def sweep(self, tokens: int, body: Callable[[Tile, Any], Any], init: Any, parts: int = 1) -> Any:
        """Loops `body(tile, carry)` over tiles of so many `tokens`, once for each of the keys' `parts`."""
        batch, capacity = self.q.shape[:2]

        def sequence(b: jt.Scalar, carry: Any) -> Any:
            length = count_of(self.lengths, b)
            origin, present = (length - capacity, capacity) if self.decoding else (0, length)

            # The groups' keys lie side by side in memory, so they take each part one after the other.
            def part(n: Any, carry: Any) -> Any:
                def group(g: jt.Scalar, carry: Any) -> Any:
                    def tile(t: jt.Scalar, carry: Any) -> Any:
                        count = jt.clip(jt.minimum(present, self.q.valid_shape[1]) - t, 0, tokens)
                        return body(Tile(self, b, g, t, tokens, count, origin + t, n, parts), carry)

                    return jt.loop(0, capacity, tile, carry, step=tokens, name="tokens")

                return jt.loop(0, self.groups, group, carry, name="groups")

            return (
                jt.loop(0, parts, part, carry, parallel=True, name="parts") if parts > 1 else part(0, carry)
            )

        return jt.loop(0, batch, sequence, init, name="sequences")


@dataclasses.dataclass(frozen=True, eq=False)
class Tile:
    """Some tokens of one sequence, with the heads of one group. Its rows go by token, and then by head."""

    queries: Queries
    sequence: jt.Scalar
    group: jt.Scalar
    token: jt.Scalar  # where it starts in `q`
    tokens: int
    count: jt.Scalar  # how many of its tokens exist
    position: jt.Scalar  # where it starts in the sequence
    part: jt.Scalar  # which share of the keys it takes,
    parts: int  # of how many

    @property
    def last_position(self) -> jt.Scalar:
        return self.position + jt.maximum(self.count - 1, 0)

    def positions(self, repeats: int = 1) -> jt.Tensor:
        """A column with each token's position, `repeats` times."""
        return jt.arange(self.tokens * repeats)[:, None] // repeats + self.position

    def load(self, x: jt.Tensor) -> jt.Tensor:
        """Its rows of `x [B, T, H, width]`, with zeros for the tokens that do not exist."""
        heads, width = x.shape[2] // self.queries.groups, x.shape[3]
        offsets = (self.sequence, self.token, self.group * heads, 0)
        window = jt.view(x, (1, self.tokens, heads, width), offsets, valid=(None, self.count, None, None))
        return window.fill(0).reshape(self.tokens * heads, width)

    def store(self, x: jt.Tensor, rows: jt.Tensor, *outer: Any) -> jt.Tensor:
        """`x [*outer, B, T, H, width]` with the rows of the tokens that exist written."""
        heads, units = rows.shape[0] // self.tokens, (1,) * (len(outer) + 1)
        block = rows.reshape(*units, self.tokens, heads, rows.shape[1])
        block = jt.view(block, block.shape, (0,) * block.ndim, valid=(*units, self.count, None, None))
        return jt.assemble(x, block, (*outer, self.sequence, self.token, self.group * heads, 0))
