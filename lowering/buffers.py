"""Which values are updated in place."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from jtile.primitives.control.cond import cond_p
from jtile.primitives.control.loop import loop_p
from jtile.primitives.control.while_loop import while_p
from jtile.primitives.ir import Eqn, Op, Region, Var
from jtile.primitives.ops.gather import scatter_p
from jtile.primitives.ops.windows import assemble_p

# `scatter_p`, in the memory of its first operand. Only the scheduling passes make it.
scatter_into_p = Op("scatter_into", scatter_p.infer, scatter_p.compute)

_overwritten: weakref.WeakKeyDictionary[Region, frozenset[Var]] = weakref.WeakKeyDictionary()


def carry_params(eqn: Eqn, body: Region | None = None) -> Sequence[Var]:
    """The parameters of a loop's body that stand for its carries."""
    return (body or eqn.params["body"]).invars[eqn.primitive is loop_p :]


def overwritten(region: Region) -> frozenset[Var]:
    """The variables whose memory the equations of `region` assemble into."""
    if region not in _overwritten:
        _overwritten[region] = frozenset().union(*map(overwrites, region.eqns))
    return _overwritten[region]


def overwrites(eqn: Eqn) -> frozenset[Var]:
    if eqn.primitive is cond_p:
        return frozenset(
            var for branch in eqn.regions for var in branch.uses.vars if var in overwritten(branch)
        )
    return frozenset(updates(eqn).values())


def updates(eqn: Eqn) -> dict[int, Var]:
    """For each result of `eqn` that is an earlier value assembled into, that value."""
    if eqn.primitive in (assemble_p, scatter_into_p):
        return {0: eqn.invars[0]}
    if eqn.primitive in (loop_p, while_p):
        written = overwritten(eqn.params["body"])
        return {index: eqn.invars[index] for index, param in enumerate(carry_params(eqn)) if param in written}
    found: dict[int, Var] = {}
    if eqn.primitive is cond_p and (written := overwrites(eqn)):
        for index, (a, b) in enumerate(
            zip(*(origins(branch.eqns, branch.outvars) for branch in eqn.regions))
        ):
            if a is b and a in written and a not in found.values():
                found[index] = a
    return found


def origins(eqns: Sequence[Eqn], results: Sequence[Var]) -> list[Var]:
    """Follows each of `results` back through the updates among `eqns`."""
    current = list(results)
    for eqn in reversed(eqns):
        if not set(eqn.outvars).isdisjoint(current):
            earlier = {eqn.outvars[index]: var for index, var in updates(eqn).items()}
            current = [earlier.get(var, var) for var in current]
    return current
