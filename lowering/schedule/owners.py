"""Shares a loop that adds to a large carry, with no copy of it: each worker owns some of its rows.

Every worker walks all the trips, but does only the additions that start in its own stripes, and the work
that leads to them. For attention's backward pass this is the key-major order. The loop's other carries get
a loop of their own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jtile.lowering.passes.accesses import Access, carry_accesses
from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.model import CostModel, likely_trips
from jtile.primitives.control.cond import build_cond
from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, symbols_of


class Rows(NamedTuple):
    """Where one addition lands, along the axis of its carry that is cut into stripes."""

    first: Int
    height: int
    among: int
    nbytes: int  # of one row


class Guard(NamedTuple):
    """A region's additions, which all start at row `first`, among the equations that only they need."""

    first: Int
    writes: list[Eqn]
    eqns: list[Eqn]


class Ownership(NamedTuple):
    adding: Eqn  # the loop, with only the carries that it adds to
    rest: list[Eqn]  # the loop with only its other carries, if it has any
    guards: dict[Region, Guard]
    stripe: int  # rows
    rounds: int  # 2 if an addition may spill into the next stripe, so that neighbours must take turns
    owners: int
    time: float


def plan_ownership(loop: Eqn, model: CostModel) -> Ownership | None:
    shared = [loop.outvars[index] for index in loop.params["shared"]]
    [adding], rest = _only(loop, shared), _only(loop, [var for var in loop.outvars if var not in shared])
    if len(adding.invars) != len(shared) or any(eqn.params["shared"] for eqn in rest):
        return None
    if not all(found := [_rows(adding, index) for index in range(len(shared))]):
        return None
    writes = {eqn: rows for one in found for eqn, rows in one.items()}
    regions = [region for region in adding.params["body"].all_regions() if writes.keys() & region.eqns]
    guards = {region: guard for region in regions if (guard := _guard(region, writes))}
    window = max(rows.height for rows in writes.values())
    stripe = window * -(-model.stripe_bytes // (window * min(rows.nbytes for rows in writes.values())))
    rounds = 1 if all(al.divisor(rows.first) % window == 0 for rows in writes.values()) else 2
    owners = min(model.workers, min(rows.among for rows in writes.values()) // (stripe * rounds))
    if len(guards) < len(regions) or owners < 2:
        return None
    walk = model.serial_time(adding, skipped={eqn for guard in guards.values() for eqn in guard.eqns})
    work = model.serial_time(adding) - walk
    time, owners = min((rounds * (walk + model.wake_time(n)) + work / n, n) for n in range(2, owners + 1))
    for eqn in rest:
        time += model.share(trips := max(likely_trips(eqn), 1), model.serial_time(eqn) / trips)[1]
    return Ownership(adding, rest, guards, stripe, rounds, owners, time)


def _only(loop: Eqn, results: Sequence[Var]) -> list[Eqn]:
    return remove_dead_code(Region([], results, [loop])).eqns


def _rows(loop: Eqn, index: int) -> dict[Eqn, Rows]:
    """The additions to a carry, along the axis on which they roam the most; none unless all are windows."""
    accesses, type_ = carry_accesses(loop, index), loop.invars[index].aval
    if not type_.size or any(one.kind != "add" or not one.eqn.invars[1].aval.size for one in accesses):
        return {}

    def rows(one: Access, axis: int) -> Rows:
        nbytes = math.prod(type_.shape[axis + 1 :]) * type_.dtype.itemsize
        return Rows(one.offsets[axis], one.eqn.invars[1].aval.shape[axis], type_.shape[axis], nbytes)

    options = (
        {one.eqn: rows(one, axis) for one in accesses}
        for axis in range(type_.ndim)
        if not any(symbols_of(one.offsets[axis]) <= loop.uses.symbols for one in accesses)
    )
    return max(options, key=lambda option: min(x.among // x.height for x in option.values()), default={})


def _guard(region: Region, rows: Mapping[Eqn, Rows]) -> Guard | None:
    flow, writes = Dataflow(region), [eqn for eqn in region.eqns if eqn in rows]
    first, *others = {rows[eqn].first for eqn in writes}
    inside = set(writes)
    for eqn in reversed(region.eqns[: flow.order[writes[-1]]]):
        users = {user for item in (*eqn.outvars, *eqn.binds) for user in flow.users[item]}
        if eqn in rows:  # it moves down to the last of them, past nothing that needs it
            if any(
                user and user not in inside and flow.order[user] < flow.order[writes[-1]] for user in users
            ):
                return None
        elif users <= inside and not eqn.binds & symbols_of(first) and not _adds(eqn, rows):
            inside.add(eqn)
    return None if others else Guard(first, writes, sorted(inside, key=flow.order.__getitem__))


def _adds(eqn: Eqn, rows: Mapping[Eqn, Rows]) -> bool:
    return any(inner in rows for region in eqn.regions for inner in region.walk())


def emit_owned(rewriter: Rewriter, loop: Eqn, init: Sequence[Var], plan: Ownership) -> list[Var]:
    values = dict(zip(loop.outvars, init))
    for eqn in plan.rest:
        values.update(zip(eqn.outvars, rewriter.copy(eqn, [values[var] for var in eqn.outvars])))
    totals = [values[var] for var in plan.adding.outvars]
    for turn in range(plan.rounds):

        def own(owner: Int, *carries: Var, turn: int = turn) -> list[Var]:
            guarded = _Guarded(plan, al.add(al.mul(owner, plan.rounds), turn)).going_on_from(rewriter)
            return guarded.copy(plan.adding, carries, parallel=False, shared=())

        totals = build_loop(plan.owners, totals, own, parallel=True, reason="tiles")
    values.update(zip(plan.adding.outvars, totals))
    return list(values.values())


class _Guarded(Rewriter):
    def __init__(self, plan: Ownership, stripe: Int) -> None:
        super().__init__()
        self.plan, self.stripe = plan, stripe

    def inline(self, region: Region, *args: Var) -> list[Var]:
        if (guard := self.plan.guards.get(region)) is None:
            return super().inline(region, *args)
        self.bind(region, args)
        end = region.eqns.index(guard.writes[-1]) + 1
        self.emit_all([eqn for eqn in region.eqns[:end] if eqn not in guard.eqns])
        before: dict[Var, Var] = {}  # for each updated carry, its value before the first of the additions
        for eqn in guard.writes:
            before[eqn.outvars[0]] = before.pop(eqn.invars[0], self.var(eqn.invars[0]))

        def add() -> list[Var]:
            self.emit_all(guard.eqns)
            return list(map(self.var, before))

        stripe = al.div(al.maximum(self.ints(guard.first), 0), self.plan.stripe)
        is_mine = al.eq(al.mod(stripe, self.plan.owners * self.plan.rounds), self.stripe)
        self.vars.update(zip(before, build_cond(is_mine, add, lambda: list(before.values()))))
        self.emit_all(region.eqns[end:])
        return [self.var(var) for var in region.outvars]
