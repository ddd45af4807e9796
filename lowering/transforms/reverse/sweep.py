"""The backward sweep over a region.

A region is emitted again, and its new equations are then visited last to first. A cotangent may have
a smaller box than its variable, and is 0 beyond it, so padding costs nothing and never meets a NaN.
It may also have a wider type.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jtile.lowering.buffers import updates
from jtile.lowering.transforms.activity import mark_active
from jtile.lowering.transforms.boxes import cast, cut, filled, padded, part, placed, within
from jtile.primitives.errors import at_line
from jtile.primitives.hints import Hints, using_hints
from jtile.primitives.ir import Eqn, Region, Var, current_scope
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor


@dataclasses.dataclass
class Sweep:
    """`rules[name](sweep, eqn, *cotangents)` hands the cotangents of an op's results on to its operands."""

    rules: dict[str, Callable[..., None]]
    active: set[Var]
    cotangents: dict[Var, Var] = dataclasses.field(default_factory=dict)
    buffers: set[Var] = dataclasses.field(default_factory=set)  # updated in place, as are their cotangents
    captured: set[Var] = dataclasses.field(default_factory=set)  # their cotangents are carries of a loop
    blank: set[Var] = dataclasses.field(default_factory=set)  # inactive wherever this trip touches them

    def nested(self, cotangents: dict[Var, Var]) -> Sweep:
        return dataclasses.replace(self, cotangents=cotangents)

    def through(
        self, region: Region, args: Sequence[Var], cotangents: Sequence[Var | None], rewriter: Any = None
    ) -> list[Var]:
        """Emits `region` on `args`, and pulls the cotangents of its results back. Gives those results."""
        scope = current_scope()
        start = len(scope.eqns)
        results = (rewriter or Rewriter()).inline(region, *args)
        eqns = scope.eqns[start:]
        mark_active(eqns, self.active)
        for eqn in eqns:
            self.buffers.update(*((var, eqn.outvars[index]) for index, var in updates(eqn).items()))
        for var, cotangent in zip(results, cotangents, strict=True):
            if cotangent is not None:
                self.add(var, Tensor(cotangent))
        for eqn in reversed(eqns):
            self._pull(eqn)
        return results

    def _pull(self, eqn: Eqn) -> None:
        found = [self.cotangents.pop(var, None) for var in eqn.outvars]
        if any(found):
            # Tile sizes were chosen for the forward ops, whose axes play other parts here.
            with at_line(eqn.line), using_hints(Hints()):
                self.rules[eqn.primitive.name](self, eqn, *(var and Tensor(var) for var in found))

    def add(self, var: Var, term: Tensor) -> None:
        """Adds a term of its own shape to the cotangent of `var`."""
        if var not in self.active:
            return
        term = cut(cast(term, wider(var.aval.dtype, term.dtype)), var.aval.valid)
        if var not in self.cotangents:
            self.cotangents[var] = term.ir
            return
        total = Tensor(self.cotangents[var])
        if var not in self.captured:
            hull = list(map(al.maximum, total.type.valid, term.type.valid))
            total, term = (padded(cast(x, wider(total.dtype, term.dtype)), hull) for x in (total, term))
        elif not within(total.type.valid, term.type.valid):
            return self.add_at(var, term, [0] * term.ndim)
        self.cotangents[var] = (total + cast(term, total.dtype)).ir

    def add_at(self, var: Var, term: Tensor, offsets: Sequence[Int]) -> None:
        """Adds a term to a window of the cotangent of `var`, in place."""
        first = var not in self.cotangents
        at_origin = all(offset == 0 for offset in offsets)
        if at_origin and var not in self.captured and (first or term.shape == var.aval.shape):
            return self.add(var, term if term.shape == var.aval.shape else part(term, var.aval.shape))
        if var in self.active and var not in self.blank:
            self.cotangents[var] = placed(self.total(var), term, offsets, add=not first).ir

    def total(self, var: Var, dtype: Any = None) -> Tensor:
        """The cotangent of `var` so far, with the whole box of `var`."""
        if var not in self.cotangents:
            return filled(var.aval, 0, dtype)
        total = Tensor(self.cotangents[var])
        return padded(cast(total, dtype or total.dtype), var.aval.valid)

    def accumulator(self, var: Var) -> Tensor:
        """The cotangent of `var` so far, ready for a loop to add to it, in float32 at least."""
        stays = var in self.cotangents and (var in self.buffers or var in self.captured)
        return self.total(var, None if stays else wider(var.aval.dtype, np.dtype(np.float32)))


def wider(*dtypes: np.dtype) -> np.dtype:
    """The first of the widest."""
    return max(dtypes, key=lambda dtype: dtype.itemsize)
