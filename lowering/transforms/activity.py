"""Which variables are active: those that change smoothly with the inputs being differentiated."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jtile.lowering.buffers import carry_params
from jtile.lowering.transforms.elementwise import pullback
from jtile.primitives.control.cond import cond_p
from jtile.primitives.control.gradient import gradient_p
from jtile.primitives.errors import at_line
from jtile.primitives.ir import Eqn, Var
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.types import is_float


def mark_active(eqns: Sequence[Eqn], active: set[Var]) -> None:
    """Adds to `active` the variables of `eqns` and of their regions that depend on those in it."""
    for eqn in eqns:
        if not active.isdisjoint(eqn.uses.vars):
            with at_line(eqn.line):
                active.update(itertools.compress(eqn.outvars, _active_results(eqn, active)))


def active_operands(eqn: Eqn, active: set[Var]) -> list[int]:
    """The places of the operands through which a change reaches the results."""
    return [
        place
        for place, var in enumerate(eqn.invars)
        if var in active and (eqn.primitive is not map_p or pullback(eqn.params["fn"], place))
    ]


def _active_results(eqn: Eqn, active: set[Var]) -> list[bool]:
    if not eqn.regions:
        reached = bool(active_operands(eqn, active))
        return [reached and is_float(var.aval.dtype) for var in eqn.outvars]
    if eqn.primitive is gradient_p:
        return [not active.isdisjoint(eqn.invars[eqn.params["count"] :])] * len(eqn.outvars)
    if eqn.primitive is cond_p:
        for branch in eqn.regions:
            mark_active(branch.eqns, active)
        return [not active.isdisjoint(pair) for pair in zip(*(branch.outvars for branch in eqn.regions))]
    body, flags = eqn.params["body"], [var in active for var in eqn.invars]
    while True:
        active.update(itertools.compress(carry_params(eqn), flags))
        mark_active(body.eqns, active)
        before, flags = flags, [flag or var in active for flag, var in zip(flags, body.outvars)]
        if flags == before:
            return flags
