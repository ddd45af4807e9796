"""Makes a scatter cost what it writes, and shares a large one among the workers.

- Into memory that exists already, such as a carry or an argument, it writes in place.
- Many additions to a small result become a loop over chunks of them, which is a fold.
- Otherwise each worker owns a range of the result, and skips the indices outside it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jtile.lowering.buffers import scatter_into_p
from jtile.lowering.tiling.model import CostModel
from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.creation import constant, empty_like, full_p
from jtile.primitives.ops.gather import scatter_p
from jtile.primitives.ops.windows import assemble_p, window
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import along, replaced

_CHUNK_ELEMENTS = 1 << 14
_DENSE = 4  # a result with no more elements than this for each update is cheap to pass over
_ROW = 16  # elements that an index must stand for, if every worker is to look at it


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
        dst, indices, src = (var.aval for var in eqn.invars)
        maker, axis = self.makers.get(eqn.invars[0]), eqn.params["axis"]
        time = self.model.serial_time(eqn)
        is_large = eqn in self.outermost and not eqn.hints.fuse and time > self.model.wide_time
        is_stored = maker is None or bool(maker.regions) or maker.primitive in (assemble_p, scatter_p)
        if is_large and dst.size <= _DENSE * src.size and (workers := self.model.useful_workers(time)) > 1:
            has_rows = src.size >= _ROW * indices.size and dst.shape[axis] >= workers
            is_small = dst.nbytes <= self.model.cache_bytes // 2 or not has_rows
            if eqn.params["add"] and is_small and indices.shape[axis] == src.shape[axis] >= indices.size:
                return [_in_chunks(*self.operands(eqn), axis)]
            if has_rows and dst.shape[axis] < 2**31:
                return [self._by_ranges(eqn, workers)]
            return self.copy(eqn)
        return [scatter_into_p(*self.operands(eqn), **eqn.params)] if is_stored else self.copy(eqn)

    def _by_ranges(self, eqn: Eqn, workers: int) -> Var:
        (dst, indices, src), axis = self.operands(eqn), eqn.params["axis"]
        size = -(-dst.aval.shape[axis] // workers)
        shape, maker = replaced(dst.aval.shape, axis, size), self.makers.get(eqn.invars[0])
        is_constant = maker is not None and maker.primitive is full_p

        def own_range(number: Int, result: Var) -> list[Var]:
            first = al.mul(number, size)
            at = along(dst.aval.ndim, axis, first)
            # An index that wraps round here lands far outside the range, as it should.
            wide = Tensor(indices).astype(np.int32) if indices.aval.dtype.itemsize < 4 else Tensor(indices)
            moved = wide - Tensor(constant(first, wide.dtype))
            part = scatter_p(window(dst if is_constant else result, shape, at), moved.ir, src, **eqn.params)
            return [assemble_p(result, part, offsets=at, add=False)]

        start = empty_like(dst.aval) if is_constant else dst
        return build_loop(al.cdiv(dst.aval.valid[axis], size), [start], own_range)[0]


def _in_chunks(dst: Var, indices: Var, src: Var, axis: int) -> Var:
    size = max(_CHUNK_ELEMENTS * src.aval.shape[axis] // src.aval.size, 1)

    def add_chunk(number: Int, total: Var) -> list[Var]:
        at = along(dst.aval.ndim, axis, al.mul(number, size))
        parts = (window(x, replaced(x.aval.shape, axis, size), at) for x in (indices, src))
        return [scatter_into_p(total, *parts, axis=axis, add=True)]

    return build_loop(
        al.cdiv(al.minimum(indices.aval.valid[axis], src.aval.valid[axis]), size), [dst], add_chunk
    )[0]
