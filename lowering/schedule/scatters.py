"""Makes a scatter cost what it writes, and lets workers share a large one.

Into memory that exists already, such as a carry or an argument, it writes in place. A large scatter-add
becomes a loop over its rows or over chunks of its elements, which is a fold like any other.
"""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.buffers import scatter_into_p
from jtile.lowering.tiling.model import CostModel
from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.gather import scatter_p
from jtile.primitives.ops.windows import assemble_p, read_p, window
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.scalars.scalar import narrowed
from jtile.primitives.types import along, replaced

_CHUNK_ELEMENTS = 1 << 14
_DENSE = 4  # a result with no more elements than this for each update is cheap to pass over
_ROW = 16  # elements that make a row worth a trip of its own


def schedule_scatters(program: Region, model: CostModel) -> Region:
    if not model.scatters_in_place or all(eqn.primitive is not scatter_p for eqn in program.walk()):
        return program
    return _Scheduler(program, model).run(program)


class _Scheduler(Rewriter):
    def __init__(self, program: Region, model: CostModel) -> None:
        super().__init__()
        self.model, self.outermost = model, set(program.eqns)
        self.makers = {var: eqn for eqn in program.walk() for var in eqn.outvars}

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive is not scatter_p:
            return self.copy(eqn)
        (dst, indices, src), axis = (var.aval for var in eqn.invars), eqn.params["axis"]
        time = self.model.serial_time(eqn)
        is_large = eqn in self.outermost and not eqn.hints.fuse and time > self.model.wide_time
        is_listed = indices.size == indices.shape[axis] == src.shape[axis] > 0  # one index for each slice
        if is_large and is_listed and eqn.params["add"] and self.model.useful_workers(time) > 1:
            has_rows = src.size >= _ROW * indices.size and replaced(indices.valid, axis, 1) == (1,) * dst.ndim
            return [(_row_by_row if has_rows else _in_chunks)(*self.operands(eqn), axis=axis)]
        maker = self.makers.get(eqn.invars[0])
        is_stored = maker is None or bool(maker.regions) or maker.primitive in (assemble_p, scatter_p)
        if is_stored and not (is_large and dst.size <= _DENSE * src.size):
            return [scatter_into_p(*self.operands(eqn), **eqn.params)]
        return self.copy(eqn)


def _row_by_row(dst: Var, indices: Var, src: Var, *, axis: int) -> Var:
    def add_row(number: Int, total: Var) -> list[Var]:
        at = along(dst.aval.ndim, axis, number)
        index = narrowed(read_p(indices, indices=at, default=None).aval.expr)
        row = window(src, replaced(src.aval.shape, axis, 1), at)
        return [assemble_p(total, row, offsets=along(dst.aval.ndim, axis, index), add=True)]

    return build_loop(al.minimum(indices.aval.valid[axis], src.aval.valid[axis]), [dst], add_row)[0]


def _in_chunks(dst: Var, indices: Var, src: Var, *, axis: int) -> Var:
    size = max(_CHUNK_ELEMENTS * src.aval.shape[axis] // src.aval.size, 1)

    def add_chunk(number: Int, total: Var) -> list[Var]:
        at = along(dst.aval.ndim, axis, al.mul(number, size))
        parts = (window(x, replaced(x.aval.shape, axis, size), at) for x in (indices, src))
        return [scatter_into_p(total, *parts, axis=axis, add=True)]

    return build_loop(
        al.cdiv(al.minimum(indices.aval.valid[axis], src.aval.valid[axis]), size), [dst], add_chunk
    )[0]
