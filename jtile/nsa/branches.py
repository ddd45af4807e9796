"""Native Sparse Attention: three attentions over different keys, each times its gate."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jtile as jt
from jtile.nn import core
from jtile.nn.checks import accumulator, require_floats
from jtile.nn.paged import Contiguous, Paged
from jtile.nn.queries import Queries
from jtile.nsa.config import DEFAULT, Config, require_config
from jtile.nsa.selection import attended_blocks, select

BRANCHES = ("compressed", "selected", "window")


@dataclasses.dataclass(frozen=True, eq=False)
class _Problem:
    queries: Queries
    sources: tuple[Any, ...]
    gates: jt.Tensor
    config: Config

    def compressed(self) -> core.Branch:
        rows = self.config.compressed_rows
        return core.Branch(self.sources[0], lambda _, position: (0, rows(position + 1)))

    def selected(self, chosen: jt.Tensor) -> core.Branch:
        blocks = attended_blocks(chosen, self.config)
        reach = self.config.select_count * blocks.size
        return dataclasses.replace(core.causal(self.sources[1]), blocks=blocks, reach=reach)

    def window(self) -> core.Branch:
        return core.causal(self.sources[2], self.config.window)

    def gate(self, index: int) -> jt.Tensor:
        return self.gates[..., index : index + 1]


class _Forward(NamedTuple):
    branches: tuple[core.Attended, ...]
    chosen: jt.Tensor


def _problem(
    q: Any, sources: Any, gates: Any, lengths: Any, config: Config, scale: Any, decoding: bool
) -> _Problem:
    require_config(config)
    named = {f"the {name}": source for name, source in zip(BRANCHES, sources)}
    queries = Queries.of(q, named, lengths, scale, decoding=decoding)
    require_floats("gates", gates, *q.shape[:3], 3)
    return _Problem(queries, tuple(sources), gates, config)


def _prefill_problem(q: Any, gates: Any, lengths: Any, config: Config, scale: Any, **pairs: Any) -> _Problem:
    for name, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise jt.DTypeError(
                f"{name} must be a pair (k, v), but got {pair!r:.60}; for caches use `decode`"
            )
    sources = [Contiguous(*pairs[name]) for name in BRANCHES]
    problem = _problem(q, sources, gates, lengths, config, scale, decoding=False)
    tokens = q.shape[1]
    for name, source, rows in zip(BRANCHES, sources, (config.compressed_rows(tokens), tokens, tokens)):
        if source.capacity < rows:
            raise jt.ShapeError(f"{tokens} tokens need {rows} rows of {name} keys, but got {source.k.shape}")
    return problem


def _forward(problem: _Problem) -> tuple[jt.Tensor, _Forward]:
    queries = problem.queries
    q, tokens = queries.q, queries.q.shape[1]
    # For a few new tokens it is cheaper to keep the scores than to read the keys twice.
    keep_scores = queries.decoding and tokens <= queries.tile_tokens
    compressed = core.attend(queries, problem.compressed(), keep_scores=keep_scores)
    chosen = select(queries, problem.compressed(), compressed, problem.config)
    selected = core.attend(queries, problem.selected(chosen))
    branches = compressed, selected, core.attend(queries, problem.window())

    gates = [queries.present(problem.gate(n).astype(accumulator(q))) for n in range(3)]
    out: Any = sum(gate * branch.out for gate, branch in zip(gates, branches))
    return jt.astype(core.spoiled(out, queries, *branches), q.dtype), _Forward(branches, chosen)


def _gradients(forward: _Forward, d_out: jt.Tensor, **arguments: Any) -> dict[str, Any]:
    problem = _prefill_problem(**arguments)
    branches = problem.compressed(), problem.selected(forward.chosen), problem.window()
    parts = [
        core.backpropagate(problem.queries, branch, attended, d_out, problem.gate(n))
        for n, (branch, attended) in enumerate(zip(branches, forward.branches))
    ]
    return {
        "q": sum(part.q.astype(accumulator(part.q)) for part in parts),
        "gates": jt.concatenate([part.gate for part in parts], -1),
        **{name: (part.k, part.v) for name, part in zip(BRANCHES, parts)},
    }


@jt.kernel(static_argnames=("config", "scale"))
@jt.with_gradient(_gradients)
def attention(
    q: Any,
    compressed: Any,
    selected: Any,
    window: Any,
    gates: Any,
    *,
    lengths: Any = None,
    config: Config = DEFAULT,
    scale: float | None = None,
) -> Any:
    """NSA for whole sequences: `q [B, T, H, D]` and `gates [B, T, H, 3]` give `[B, T, H, Dv]`.

    Each branch is a pair `(k, v)` of `[B, rows, G, D]` and `[B, rows, G, Dv]`, with a row for each token
    or, when compressed, for each window. The result is 0 past `lengths`. No gradient flows through the
    choice of blocks.
    """
    pairs = {"compressed": compressed, "selected": selected, "window": window}
    return _forward(_prefill_problem(q, gates, lengths, config, scale, **pairs))


@jt.kernel(static_argnames=("config", "scale"))
def decode(
    q: Any,
    compressed: Paged,
    selected: Paged,
    window: Paged,
    gates: Any,
    lengths: Any,
    *,
    config: Config = DEFAULT,
    scale: float | None = None,
) -> Any:
    """NSA for `q [B, s, H, D]`, the last `s` of each sequence's `lengths` tokens, which the caches hold."""
    caches = compressed, selected, window
    return _forward(_problem(q, caches, gates, lengths, config, scale, decoding=True))[0]
