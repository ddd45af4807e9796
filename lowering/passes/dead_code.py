"""Removes the equations, carries and branch results that nothing needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtile.lowering.buffers import carry_params
from jtile.primitives.control.cond import cond_p
from jtile.primitives.control.loop import loop_p
from jtile.primitives.ir import Eqn, Region, Var, type_symbols
from jtile.primitives.scalars.expr import symbols_of
from jtile.primitives.types import ScalarType


def remove_dead_code(region: Region) -> Region:
    return _pruned(region, region.outvars)[0]


def _pruned(region: Region, results: Sequence[Var]) -> tuple[Region, set[Any]]:
    """`region` with just `results`, and the variables and symbols that it then needs."""
    needed: set[Any] = {*results, *type_symbols(results)}
    kept = []
    for eqn in reversed(region.eqns):
        live = [index for index, var in enumerate(eqn.outvars) if _is_needed(var, eqn.binds, needed)]
        if live:
            eqn = _narrowed(eqn, live) if eqn.regions else eqn
            needed.update(eqn.uses.vars, eqn.uses.symbols)
            kept.append(eqn)
    return Region(region.invars, results, kept[::-1]), needed


def _is_needed(var: Var, bound: frozenset, needed: set[Any]) -> bool:
    return var in needed or any(x in bound and x in needed for x in var.aval.ints)


def _narrowed(eqn: Eqn, live: list[int]) -> Eqn:
    if eqn.primitive is cond_p:
        branches = tuple(_pruned(branch, _picked(branch.outvars, live))[0] for branch in eqn.regions)
        return eqn.replaced([], _picked(eqn.outvars, live), branches=branches)
    if eqn.primitive is loop_p and not eqn.params["variants"]:
        return _narrowed_loop(eqn, live)
    return eqn.with_regions(remove_dead_code)


def _narrowed_loop(eqn: Eqn, live: list[int]) -> Eqn:
    body, params = eqn.params["body"], carry_params(eqn)
    while True:
        pruned, needed = _pruned(body, _picked(body.outvars, live))
        wanted = [
            index
            for index, var in enumerate(params)
            if index in live
            or var in needed
            or (isinstance(var.aval, ScalarType) and symbols_of(var.aval.expr) & needed)
        ]
        if wanted == live:
            break
        live = wanted
    body = Region([body.invars[0], *_picked(params, live)], pruned.outvars, pruned.eqns)
    shared = tuple(live.index(index) for index in eqn.params["shared"] if index in live)
    return eqn.replaced(_picked(eqn.invars, live), _picked(eqn.outvars, live), body=body, shared=shared)


def _picked(items: Sequence[Var], indices: Sequence[int]) -> list[Var]:
    return [items[index] for index in indices]
