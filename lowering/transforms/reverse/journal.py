"""The windows of a carry that one trip may overwrite. Saving those is enough to undo the trip."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jtile.lowering.buffers import carry_params, updates
from jtile.lowering.passes.accesses import Access, Opaque, carry_accesses
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, bounds


class Patch(NamedTuple):
    """A window of `source` that holds all that one write, in or under `eqn`, may change."""

    eqn: Eqn
    source: Var
    shape: tuple[int, ...]
    offsets: tuple[Int, ...]


def versions(eqns: Sequence[Eqn], var: Var) -> Iterator[tuple[Eqn, Var, Var]]:
    """Each of `eqns` that updates the memory of `var`, with its value before and after."""
    for eqn in eqns:
        for index, before in updates(eqn).items():
            if before is var:
                yield eqn, before, (var := eqn.outvars[index])
                break


def patches(loop: Eqn, index: int) -> list[Patch] | None:
    """The patches of a carry, in order; `None` if a copy of all of it would do as well."""
    param = carry_params(loop)[index]
    try:
        writes = [access for access in carry_accesses(loop, index) if access.kind != "read"]
    except Opaque:
        return None
    found = [
        _patch(eqn, source, write)
        for eqn, source, _ in versions(loop.params["body"].eqns, param)
        for write in writes
        if write.eqn in Region([], [], [eqn]).walk()
    ]
    is_small = 2 * sum(math.prod(patch.shape) for patch in found) <= math.prod(param.aval.shape)
    return found if is_small and len(found) == len(writes) and all(w.kind != "sum" for w in writes) else None


def _patch(eqn: Eqn, source: Var, write: Access) -> Patch:
    inner = frozenset().union(*(region.binds for region in eqn.regions))
    shape, offsets = [], []
    for offset, size, whole in zip(write.offsets, write.eqn.invars[-1].aval.shape, source.aval.shape):
        wander = al.from_linear({atom: n for atom, n in al.linear(offset)[0].items() if atom.symbols & inner})
        lo, hi = bounds(wander)
        fits = hi - lo + size < whole
        shape.append(hi - lo + size if fits else whole)
        offsets.append(al.clamp(al.add(al.sub(offset, wander), lo), 0, whole) if fits else 0)
    return Patch(eqn, source, tuple(shape), tuple(offsets))
