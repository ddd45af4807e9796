"""How a loop's body touches one of its carries."""

from __future__ import annotations

from typing import Literal, NamedTuple

from jtile.lowering.buffers import carry_params, scatter_into_p
from jtile.primitives.control.cond import cond_p
from jtile.primitives.control.gradient import gradient_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.ops.gather import scatter_p
from jtile.primitives.ops.windows import assemble_p, read_p, view_p
from jtile.primitives.types import Box


class Access(NamedTuple):
    kind: Literal["read", "set", "add", "sum"]  # "add" is through `assemble`; "sum" may add anywhere
    offsets: Box
    extents: Box
    eqn: Eqn


class Opaque(Exception):
    """The carry is used other than through windows; the message says how."""


def carry_accesses(loop: Eqn, index: int) -> list[Access]:
    """Every access to a carry, given that each trip hands on the same memory."""
    accesses: list[Access] = []
    body = loop.params["body"]
    if index not in follow(body, carry_params(loop)[index], accesses):
        raise Opaque("is replaced on each trip, not assembled into")
    return accesses


def follow(region: Region, current: Var, accesses: list[Access]) -> list[int]:
    """Follows a value through its updates in `region`, and gives the results at which it ends up."""
    stale: set[Var] = set()
    for eqn in region.eqns:
        if stale.intersection(eqn.uses.vars):
            raise Opaque(f"is used again as it was before an update, at {eqn.line}")
        if current in eqn.uses.vars and (updated := _step(eqn, current, accesses)) is not None:
            stale.add(current)
            current = updated
    places = [index for index, var in enumerate(region.outvars) if var is current]
    if len(places) > 1 or stale.intersection(region.outvars):
        raise Opaque("is returned twice")
    return places


def _is_sum(eqn: Eqn, current: Var) -> bool:
    """Whether `eqn` adds to `current`, or subtracts from it, something that does not depend on it."""
    if eqn.primitive is not map_p or eqn.invars.count(current) != 1:
        return False
    if eqn.outvars[0].aval.shape != current.aval.shape:
        return False
    jaxpr = eqn.params["fn"].jaxpr
    param = jaxpr.invars[eqn.invars.index(current)]
    uses = [(step, place) for step in jaxpr.eqns for place, atom in enumerate(step.invars) if atom is param]
    if len(uses) != 1 or uses[0][0].outvars[0] is not jaxpr.outvars[0]:
        return False
    return (uses[0][0].primitive.name, uses[0][1]) in (("add", 0), ("add", 1), ("sub", 0))


def _is_scatter_add(eqn: Eqn, current: Var) -> bool:
    return (
        eqn.primitive in (scatter_p, scatter_into_p) and eqn.params["add"] and current not in eqn.invars[1:]
    )


def _step(eqn: Eqn, current: Var, accesses: list[Access]) -> Var | None:
    """Records what `eqn` does with `current`, and gives the updated value, if it makes one."""
    type_ = current.aval
    if eqn.primitive is view_p:
        accesses.append(Access("read", eqn.params["offsets"], eqn.outvars[0].aval.valid, eqn))
        return None
    if eqn.primitive is read_p:
        accesses.append(Access("read", eqn.params["indices"], (1,) * type_.ndim, eqn))
        return None
    if eqn.primitive is assemble_p and eqn.invars[1] is not current:
        kind: Literal["add", "set"] = "add" if eqn.params["add"] else "set"
        accesses.append(Access(kind, eqn.params["offsets"], eqn.invars[1].aval.valid, eqn))
        return eqn.outvars[0]
    if _is_sum(eqn, current) or _is_scatter_add(eqn, current):
        accesses.append(Access("sum", (0,) * type_.ndim, type_.shape, eqn))
        return eqn.outvars[0]
    if not eqn.regions or eqn.primitive is gradient_p:
        raise Opaque(f"is used whole, by the {eqn.params.get('fn', eqn.primitive.name)} at {eqn.line}")
    return _step_into(eqn, current, accesses)


def _step_into(eqn: Eqn, current: Var, accesses: list[Access]) -> Var | None:
    captured = any(current in region.uses.vars for region in eqn.regions)
    if not captured and eqn.invars.count(current) == 1:
        index = eqn.invars.index(current)
        if "test" in eqn.params:
            follow(eqn.params["test"], eqn.params["test"].invars[index], accesses)
        accesses += carry_accesses(eqn, index)
        return eqn.outvars[index]
    before = len(accesses)
    ends = {tuple(follow(region, current, accesses)) for region in eqn.regions}
    if current not in eqn.invars:
        if ends == {()} and all(access.kind == "read" for access in accesses[before:]):
            return None
        if eqn.primitive is cond_p and len(ends) == 1 and ends != {()}:
            return eqn.outvars[ends.pop()[0]]
    raise Opaque(f"is copied by the {eqn.primitive.name} at {eqn.line}")
