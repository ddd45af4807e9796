"""What the forward pass saves, so that a derivative need not repeat it.

Residuals are the results of costly ops outside any loop. Everything else is cheaper to compute again,
or, like attention's scores, too large to keep.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.lowering.schedule.strips import oversized
from jtile.lowering.transforms.activity import mark_active
from jtile.lowering.transforms.boxes import cut
from jtile.lowering.transforms.normal_form import normal_form
from jtile.lowering.transforms.programs import Flags, build_program, cached, types_of
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.windows import fill
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import TensorType

_COSTLY = frozenset({"matmul", "conv", "reduce", "scan", "topk", "loop", "while_loop", "cond"})


@dataclasses.dataclass(frozen=True, repr=False)
class Linearisation:
    """A program, about to be differentiated with respect to the parameters that `wrt` marks.

    Its derivatives take the parameters, then the results of `forward`, and then (co)tangents.
    """

    program: Region
    wrt: Flags
    moving: Flags  # the results that have a tangent
    forward: Region  # gives the results, and then the other residuals
    saved: tuple[Var | None, ...]  # for each result of `forward`, the residual of `program` that it holds

    @property
    def known_types(self) -> list:
        return types_of([*self.program.invars, *self.forward.outvars])

    def __repr__(self) -> str:
        return f"linearisation of {sum(self.wrt)} operand(s)"


@cached
def linearise(program: Region, wrt: Flags) -> Linearisation:
    program = normal_form(program)
    active = set(itertools.compress(program.invars, wrt))
    mark_active(program.eqns, active)
    costly = [var for eqn in program.eqns if eqn.primitive.name in _COSTLY for var in eqn.outvars]
    unsaved = {*program.outvars, *oversized(program.eqns)}
    extra = [var for var in costly if isinstance(var.aval, TensorType) and var not in unsaved]

    def forward(*params: Var) -> list[Var]:
        rewriter = Rewriter()
        return [*rewriter.inline(program, *params), *(fill(Tensor(rewriter.var(var))).ir for var in extra)]

    saved = [var if isinstance(var.aval, TensorType) and var in costly else None for var in program.outvars]
    return Linearisation(
        program,
        wrt,
        tuple(var in active for var in program.outvars),
        build_program(types_of(program.invars), forward),
        (*saved, *extra),
    )


def reusing(derivative: Region, linear: Linearisation, copies: dict[Var, Var]) -> Region:
    """`derivative`, reading its residuals instead of computing their `copies`."""
    params = derivative.invars[len(linear.program.invars) :]
    saved = {copies[var]: param for var, param in zip(linear.saved, params) if var in copies}
    return remove_dead_code(_Reuser(saved).run(derivative))


class _Reuser(Rewriter):
    def __init__(self, saved: dict[Var, Var]) -> None:
        super().__init__()
        self.saved = saved

    def define(self, eqn: Eqn, results: Sequence[Var | None]) -> None:
        super().define(eqn, results)
        for var in filter(self.saved.__contains__, eqn.outvars):
            self.vars[var] = cut(Tensor(self.var(self.saved[var])), self.var(var).aval.valid).ir
