"""Dense attention, over plain arrays and over a paged cache."""

from __future__ import annotations

from typing import Any

import jtile as jt
from jtile.nn import core
from jtile.nn.checks import count_of, per_sequence, require_count
from jtile.nn.paged import Contiguous, Paged
from jtile.nn.queries import Queries


def _problem(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    lengths: Any,
    key_lengths: Any,
    window: int | None,
    scale: float | None,
) -> tuple[Queries, core.Branch]:
    source = Contiguous(k, v)
    queries = Queries.of(q, {"the": source}, lengths, scale)
    if window is not None:
        require_count("window", window)
    elif not causal:
        given = next(x for x in (key_lengths, lengths, source.capacity) if x is not None)
        ends = per_sequence("key_lengths", given, q.shape[0])
        return queries, core.Branch(source, lambda sequence, _: (0, count_of(ends, sequence)))
    if q.shape[1] != source.capacity or key_lengths is not None:
        raise jt.ShapeError(
            f"causal attention takes as many keys as queries and no key_lengths, but q is {q.shape} and "
            f"k is {k.shape}; for the last tokens of a sequence use `paged_attention`"
        )
    return queries, core.causal(source, window)


def _gradients(forward: core.Attended, d_out: jt.Tensor, **arguments: Any) -> dict[str, Any]:
    gradients = core.backpropagate(*_problem(**arguments), forward, d_out)
    return {"q": gradients.q, "k": gradients.k, "v": gradients.v}


@jt.kernel(static_argnames=("causal", "window", "scale"))
@jt.with_gradient(_gradients)
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    lengths: Any = None,
    key_lengths: Any = None,
    window: int | None = None,
    scale: float | None = None,
) -> Any:
    """Softmax attention of `q [B, T, H, D]` over `k [B, S, G, D]` and `v [B, S, G, Dv]`, as `[B, T, H, Dv]`.

    `lengths [B]` cuts the queries, and the keys unless there are `key_lengths`; the result is 0 past it.
    With a `window`, a query sees the last so many tokens, its own included. `scale` defaults to `D ** -0.5`.
    """
    forward = core.attend(*_problem(q, k, v, causal, lengths, key_lengths, window, scale))
    return forward.out, forward


@jt.kernel(static_argnames=("window", "scale"))
def paged_attention(
    q: Any, cache: Paged, lengths: Any, *, window: int | None = None, scale: float | None = None
) -> Any:
    """Causal attention of `q [B, s, H, D]`, the last `s` of each sequence's `lengths` tokens."""
    if window is not None:
        require_count("window", window)
    queries = Queries.of(q, {"the cache's": cache}, lengths, scale, decoding=True)
    attended = core.attend(queries, core.causal(cache, window))
    return core.spoiled(attended.out, queries, attended).astype(q.dtype)
