"""Makes every `assemble` inside a kernel safe to do in place, by copying where the old value is still needed.

Between kernels XLA does the same, from the aliasing that each launch declares.
"""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.buffers import carry_params, updates
from jtile.primitives.control.cond import cond_p
from jtile.primitives.control.launch import launch_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.windows import copy_p
from jtile.primitives.types import replaced


def protect_buffers(program: Region) -> Region:
    def visit(eqn: Eqn) -> Eqn:
        if eqn.primitive is launch_p:
            return eqn.with_regions(lambda body: _protected(body, set(body.invars)))
        return eqn.with_regions(protect_buffers)

    return Region(program.invars, program.outvars, list(map(visit, program.eqns)))


def _protected(region: Region, owned: set[Var]) -> Region:
    """`owned` are the variables whose memory the region may overwrite once it is done with them."""
    last_use = {var: eqn for eqn in region.eqns for var in eqn.uses.vars} | dict.fromkeys(region.outvars)
    eqns: list[Eqn] = []
    for eqn in region.eqns:
        spare = {var for var in eqn.uses.vars if var in owned and last_use[var] is eqn}
        eqn = _with_protected_regions(eqn, spare)
        if eqn.primitive is not cond_p:
            eqn = _with_own_buffers(eqn, spare, eqns)
        owned.update(eqn.outvars[index] for index in updates(eqn))
        eqns.append(eqn)
    return Region(region.invars, region.outvars, eqns)


def _with_protected_regions(eqn: Eqn, spare: set[Var]) -> Eqn:
    if eqn.primitive is cond_p:
        return eqn.with_regions(lambda branch: _protected(branch, set(spare)))
    body = eqn.params.get("body")
    return eqn.with_regions(
        lambda region: _protected(region, set(carry_params(eqn) if region is body else ()))
    )


def _with_own_buffers(eqn: Eqn, spare: set[Var], eqns: list[Eqn]) -> Eqn:
    """Adds to `eqns` a copy of each operand that `eqn` updates but may not overwrite."""
    operands: Sequence[Var] = eqn.invars
    for index, var in updates(eqn).items():
        also_read = any(var in region.uses.vars for region in eqn.regions)
        if var not in spare or also_read:
            eqns.append(Eqn(copy_p, [var], [Var(var.aval)], {}))
            eqns[-1].line = eqn.line
            operands = replaced(operands, index, eqns[-1].outvars[0])
        spare.discard(var)
    return eqn if operands is eqn.invars else eqn.replaced(operands, eqn.outvars)
