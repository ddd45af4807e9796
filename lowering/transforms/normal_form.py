"""Brings a program into the form that the derivative rules expect."""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.passes.ranks import expand_variants
from jtile.lowering.passes.simplify import simplify
from jtile.lowering.transforms.boxes import cut, filled, part, placed
from jtile.lowering.transforms.programs import cached
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.reductions import reduce_p, scan_p
from jtile.primitives.ops.shapes import transpose_p
from jtile.primitives.ops.windows import fill, view_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import along, is_float, replaced


@cached
def normal_form(program: Region) -> Region:
    """Loops have one body, views read from memory directly, and products are spelled in multiplications."""
    program = simplify(expand_variants(program), keep_derivatives=True)
    return simplify(_Normaliser(program).run(program), keep_derivatives=True)


class _Normaliser(Rewriter):
    def __init__(self, program: Region) -> None:
        super().__init__()
        self.transposes = {eqn.outvars[0]: eqn for eqn in program.walk() if eqn.primitive is transpose_p}

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive is view_p and (inner := self.transposes.get(eqn.invars[0])):
            return self._view_first(eqn, inner) or self.copy(eqn)
        if eqn.params.get("kind") == "prod" and is_float(eqn.invars[0].aval.dtype):
            x = Tensor(self.var(eqn.invars[0]))
            if eqn.primitive is reduce_p:
                return [_product(x, eqn.params["axes"]).ir]
            if eqn.primitive is scan_p:
                return [_running_product(x, eqn.params["axis"], eqn.params["reverse"]).ir]
        return self.copy(eqn)

    def _view_first(self, view: Eqn, transpose: Eqn) -> list[Var] | None:
        """A window of a transpose as the transpose of a window, whose cotangent can be added in place."""
        axes, source, tile = transpose.params["axes"], self.var(transpose.invars[0]), view.outvars[0].aval
        stretches = any(axis is None and size != 1 for axis, size in zip(axes, tile.shape))
        if stretches or tile.size >= source.aval.size:
            return None
        places = [axes.index(axis) if axis in axes else None for axis in range(source.aval.ndim)]
        shape = [1 if place is None else tile.shape[place] for place in places]
        offsets = [0 if place is None else self.ints(view.params["offsets"][place]) for place in places]
        turned = transpose_p(part(Tensor(source), shape, offsets).ir, axes=axes)
        return [cut(Tensor(turned), self.ints(tile.valid)).ir]


# Dividing a product by one factor would fail at a zero, so both take a logarithmic number of steps.


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    box = [1 if axis in axes else extent for axis, extent in enumerate(x.type.valid)]
    for axis in axes:
        while (size := x.shape[axis]) != 1:
            half = replaced(x.shape, axis, max(-(-size // 2), 1))
            x = fill(part(x, half), 1) * fill(part(x, half, along(x.ndim, axis, half[axis])), 1)
    return cut(fill(x, 1), box)


def _running_product(x: Tensor, axis: int, reverse: bool) -> Tensor:
    for level in range(max(x.shape[axis] - 1, 0).bit_length()):
        step, ones = along(x.ndim, axis, 1 << level), filled(x.type, 1)
        x = x * (
            placed(ones, part(x, x.shape, step), [0] * x.ndim)
            if reverse
            else placed(ones, cut(x, list(map(al.sub, x.type.valid, step))), step)
        )
    return x
