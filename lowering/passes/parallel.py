"""Dependence analysis: decides for each loop whether its trips may run at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtile.lowering.passes.accesses import Access, Opaque, carry_accesses
from jtile.lowering.passes.peaks import peak_carries
from jtile.primitives.control.loop import counter_of, loop_p
from jtile.primitives.errors import ArgumentError
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, bounds
from jtile.primitives.types import ScalarType


def mark_parallel_loops(program: Region) -> Region:
    return _Marker().run(program) if any(eqn.primitive is loop_p for eqn in program.walk()) else program


class _Marker(Rewriter):
    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        return self.copy(eqn, **verdict(eqn)) if eqn.primitive is loop_p else self.copy(eqn)


def verdict(loop: Eqn) -> dict[str, Any]:
    """The params `parallel`, `shared` and `reason` for a loop."""
    asserted = loop.params["parallel"]
    if asserted is False:
        return {"parallel": False, "shared": (), "reason": loop.params["reason"]}
    shared, peaks = [], peak_carries(loop)
    for index in range(len(loop.invars)):
        try:
            shared += [index] * (index in peaks or is_shared(loop, index))
        except Opaque as why:
            if asserted:
                raise ArgumentError(
                    "with parallel=True, carries change only through `assemble`, `scatter_add` and "
                    f"`.at[...].add`, but carry {index} {why}"
                ) from None
            return _sequential(f"carry {index} {why}")
        except Dependent as why:
            return _sequential(str(why))
    reason = "parallel=True" if asserted else "its trips touch separate windows"
    how = ", or only add" * bool(shared) + " or raise a peak" * bool(peaks)
    return {"parallel": True, "shared": tuple(shared), "reason": reason + how}


class Dependent(Exception):
    """A trip may see what another wrote; the message says where."""


def is_shared(loop: Eqn, index: int) -> bool:
    """Whether trips may add at the same place of a carry. Raises unless they do no worse than that."""
    if isinstance(loop.invars[index].aval, ScalarType):
        raise Opaque("is a scalar that changes from trip to trip")
    accesses = carry_accesses(loop, index)
    kinds = {access.kind for access in accesses}
    if kinds <= {"read"} or (
        "sum" not in kinds and _tells_apart(counter_of(loop.params["body"]), accesses, loop)
    ):
        return False
    if kinds <= {"add", "sum"}:
        return True
    if loop.params["parallel"] and kinds <= {"read", "set"}:
        return False
    write = next(access for access in accesses if access.kind != "read")
    raise Dependent(f"different trips may touch the same part of carry {index}, written at {write.eqn.line}")


def _sequential(reason: str) -> dict[str, Any]:
    return {"parallel": False, "shared": (), "reason": reason}


def _tells_apart(key: Int, accesses: Sequence[Access], loop: Eqn) -> bool:
    """Whether trips that differ in `key` touch separate windows."""
    if bounds(key)[0] == bounds(key)[1]:
        return True
    if any(_separates(key, axis, accesses, loop) for axis in range(len(accesses[0].offsets))):
        return True
    # A flattened nest: trips differ in `key // n` or in `key % n`.
    atoms = {atom for offset in accesses[0].offsets for atom in al.linear(offset)[0]}
    return any(
        _tells_apart(atom, accesses, loop) and _tells_apart(al.div(key, atom.args[1]), accesses, loop)
        for atom in atoms
        if atom.op == "mod" and atom.args[0] == key and isinstance(atom.args[1], int)
    )


def _separates(key: Int, axis: int, accesses: Sequence[Access], loop: Eqn) -> bool:
    """Whether along `axis` all windows lie in one span that moves by at least its width as `key` steps."""
    shapes, starts, ends = set(), [], []
    for access in accesses:
        terms, constant = al.linear(access.offsets[axis])
        stride = terms.pop(key, 0) if isinstance(key, Expr) else 0
        varying = {atom: factor for atom, factor in terms.items() if not atom.symbols <= loop.uses.symbols}
        shapes.add((stride, al.from_linear({atom: terms[atom] for atom in terms if atom not in varying})))
        wander = al.from_linear(varying, constant)
        starts.append(bounds(wander)[0])
        ends.append(bounds(wander)[1] + bounds(access.extents[axis])[1])
    return len(shapes) == 1 and 0 < abs(stride) >= max(ends) - min(starts)
