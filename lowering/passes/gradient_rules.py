"""Drops users' gradient rules from a program that is about to run. Only derivatives have a use for them."""

from __future__ import annotations

from collections.abc import Sequence

from jtile.primitives.control.gradient import gradient_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.rewriter import Rewriter


def drop_gradient_rules(program: Region) -> Region:
    return _Dropper().run(program) if any(eqn.primitive is gradient_p for eqn in program.walk()) else program


class _Dropper(Rewriter):
    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        return self.operands(eqn)[: eqn.params["count"]] if eqn.primitive is gradient_p else self.copy(eqn)
