"""Where a target can add atomically, trips that add to the same place need no private accumulators."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from jtile.lowering.passes.accesses import carry_accesses
from jtile.lowering.passes.peaks import running_peaks
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.rewriter import Rewriter


def share_atomically(program: Region, types: Collection[np.dtype]) -> Region:
    """Marks such loops as independent. A grid must then add atomically to any result of `types`."""

    def only_adds(loop: Eqn, index: int) -> bool:
        kinds = {access.kind for access in carry_accesses(loop, index)}
        return kinds == {"add"} and loop.invars[index].aval.dtype in types

    sharing = (eqn for eqn in program.walk() if eqn.params.get("shared") and not running_peaks(eqn))
    loops = {loop for loop in sharing if all(only_adds(loop, index) for index in loop.params["shared"])}
    return _Sharer(loops).run(program) if loops else program


class _Sharer(Rewriter):
    def __init__(self, loops: set[Eqn]) -> None:
        super().__init__()
        self.loops = loops

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn not in self.loops:
            return self.copy(eqn)
        return self.copy(eqn, shared=(), reason="its trips add atomically")
