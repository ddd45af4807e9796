"""Drops the constant that a loop starts from when its windows tile the whole of it.

Each trip then fills its own window, so the memory is written once, by the thread that uses it.
"""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.buffers import carry_params
from jtile.lowering.grid import is_independent
from jtile.primitives.control.loop import counter_of, loop_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops.creation import empty_like, full_p
from jtile.primitives.ops.windows import assemble_p, fill_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.tensor import Tensor


def skip_covered_init(program: Region) -> Region:
    constants = {eqn.outvars[0]: eqn for eqn in program.walk() if eqn.primitive is full_p}
    rewriter = _Coverer()
    for loop in filter(is_independent, program.walk()):
        for index, var in enumerate(loop.invars):
            if var in constants and (write := _covering_write(loop, index, [])):
                rewriter.covered.setdefault(loop, set()).add(index)
                rewriter.writes[write] = constants[var]
    return rewriter.run(program) if rewriter.writes else program


def _covering_write(loop: Eqn, index: int, outer: list[Eqn]) -> Eqn | None:
    """The one `assemble` by which a nest of loops writes every element of a carry exactly once."""
    body, nest, carry = loop.params["body"], [*outer, loop], carry_params(loop)[index]
    users = [eqn for eqn in body.eqns if carry in eqn.uses.vars]
    if len(users) != 1 or users[0].invars.count(carry) != 1 or not isinstance(loop.params["trips"], int):
        return None
    user, result = users[0], body.outvars[index]
    if result not in user.outvars or any(result in eqn.uses.vars for eqn in body.eqns):
        return None
    if user.primitive is loop_p:
        inner = user.outvars.index(result)
        direct = user.invars[inner] is carry and carry not in user.params["body"].uses.vars
        return _covering_write(user, inner, nest) if direct else None
    writes = user.primitive is assemble_p and user.invars[0] is carry
    return user if writes and _tiles_everything(user, nest) else None


def _tiles_everything(write: Eqn, nest: list[Eqn]) -> bool:
    trips = {
        counter_of(loop.params["body"]): loop.params["trips"] for loop in nest if loop.params["trips"] != 1
    }
    dst, src = write.invars
    for offset, covered, size in zip(write.params["offsets"], src.aval.shape, dst.aval.shape):
        terms, constant = al.linear(offset)
        for counter, stride in sorted(terms.items(), key=lambda term: term[1]):
            if stride != covered or counter not in trips:
                return False
            covered *= trips.pop(counter)
        if constant or covered < size:
            return False
    return not trips


class _Coverer(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.covered: dict[Eqn, set[int]] = {}
        self.writes: dict[Eqn, Eqn] = {}  # each with the constant that it stands in for

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        operands = self.operands(eqn)
        for index in sorted(self.covered.get(eqn, ())):
            operands[index] = empty_like(operands[index].aval)
        if eqn not in self.writes:
            return self.copy(eqn, operands)
        [value], (dst, src) = self.copy(self.writes[eqn], shape=()), operands
        if eqn.params["add"] and self.writes[eqn].params["value"] != 0:
            src = ew.add(Tensor(value), Tensor(src)).ir
        return self.copy(eqn, [dst, src if src.aval.is_full else fill_p(src, value)], add=False)
