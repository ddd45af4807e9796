"""Unrolling: a loop becomes one loop per rank, each taking as many whole groups of trips as are left."""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.grid import grid_axes
from jtile.primitives.control.launch import launch_p
from jtile.primitives.control.loop import PLAIN_RANKS, build_loop, loop_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.creation import full_p
from jtile.primitives.ops.windows import read_p, window
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, bounds
from jtile.primitives.scalars.integers import is_wide
from jtile.primitives.scalars.scalar import index_var, scalar_p
from jtile.primitives.types import ScalarType, integer_range


def expand_variants(program: Region) -> Region:
    """Expands the loops that have bodies of their own for some ranks, so later passes see one body a loop."""
    loops = {eqn for eqn in program.walk() if eqn.primitive is loop_p and eqn.params["variants"]}
    return _Unroller(loops).run(program) if loops else program


def unroll(program: Region) -> Region:
    """Expands the loops inside kernels, except for those that are the grid."""
    loops: set[Eqn] = set()
    for launch in (eqn for eqn in program.walk() if eqn.primitive is launch_p):
        loops.update(eqn for eqn in launch.params["body"].walk() if len(eqn.params.get("ranks", ())) > 1)
        loops.difference_update(axis.loop for axis in grid_axes(launch))
    return _Unroller(loops).run(program) if loops else program


class _Unroller(Rewriter):
    def __init__(self, loops: set[Eqn]) -> None:
        super().__init__()
        self.loops = loops

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn not in self.loops:
            return self.copy(eqn)
        carries = self.operands(eqn)
        done: Int = 0
        left = al.maximum(self.ints(eqn.params["trips"]), 0)
        for rank in eqn.params["ranks"]:
            if bounds(groups := al.div(left, rank))[1] > 0:
                carries = self._groups(eqn, carries, rank, done, groups)
                done, left = al.add(done, al.mul(groups, rank)), al.mod(left, rank)
        return carries

    def _groups(self, eqn: Eqn, init: Sequence[Var], rank: int, start: Int, count: Int) -> list[Var]:
        variant = dict(zip(eqn.params["variant_ranks"], eqn.params["variants"])).get(rank)

        def group(index: Int, *carries: Var) -> Sequence[Var]:
            results: Sequence[Var] = carries
            for copy, body in enumerate([variant] if variant else [eqn.params["body"]] * rank):
                counter = index_var(al.add(start, al.mul(index, rank), copy))
                results = list(map(as_carried, self.inline(body, counter, *results), carries))
            return results

        kept = {name: eqn.params[name] for name in ("parallel", "shared", "reason", "name")}
        return build_loop(count, init, group, **PLAIN_RANKS, **kept)


def as_carried(result: Var, carry: Var) -> Var:
    """A body's result as the next trip sees it: cut to the carry's box, or wrapped to its dtype."""
    if isinstance(result.aval, ScalarType):
        lo, hi = bounds(result.aval.expr)
        least, most = integer_range(carry.aval.dtype)
        if least <= lo and hi <= most and not is_wide(result.aval.expr):
            return result
        stored = full_p(shape=(), dtype=carry.aval.dtype, value=result.aval.expr, weak=False)
        return scalar_p(expr=read_p(stored, indices=(), default=None).aval.expr, dtype=carry.aval.dtype)
    if result.aval.valid == carry.aval.valid:
        return result
    return window(result, carry.aval.shape, valid=carry.aval.valid)
