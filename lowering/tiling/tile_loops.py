"""Emits a group of large ops as a nest of parallel loops over small ones."""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.tiling.model import Tiling
from jtile.lowering.tiling.problem import Cuts, TileProblem, cut, writes_to
from jtile.lowering.tiling.split import partial_p, tile_op
from jtile.primitives.control.loop import build_loop
from jtile.primitives.errors import at_line
from jtile.primitives.hints import using_hints
from jtile.primitives.ir import Eqn, Var
from jtile.primitives.ops import conv
from jtile.primitives.ops.creation import empty_like
from jtile.primitives.ops.shapes import transpose_p
from jtile.primitives.ops.windows import assemble_p, window, written_box
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.types import Box


class TileLoops:
    """`rewriter` supplies what stands for the variables and symbols outside the group."""

    def __init__(self, problem: TileProblem, tiling: Tiling, rewriter: Rewriter) -> None:
        self.problem, self.tiles, self.rewriter = problem, tiling.tiles, rewriter
        self.runs = tiling.runs or (1,) * len(self.tiles)
        self.outputs = [(writes_to(var, problem.producers), var) for var in problem.outputs]

    def buffers(self) -> list[Var]:
        """The memory that the outputs go to."""
        return [
            self.rewriter.var(writes[0].invars[0])
            if writes[0].primitive is assemble_p
            else empty_like(var.aval.with_ints(self.rewriter.ints(var.aval.valid)))
            for writes, var in self.outputs
        ]

    def emit(self, buffers: Sequence[Var], tasks: tuple[Int, ...] = ()) -> Sequence[Var]:
        """The parallel loops over tasks, of which `tasks` are the counters of those around."""
        if (axis := len(tasks)) == len(self.tiles):
            return self._run(buffers, tasks, ())
        if self.tiles[axis] * self.runs[axis] >= self.problem.sizes[axis]:
            return self.emit(buffers, (*tasks, 0))
        return build_loop(
            al.cdiv(self._count(axis), self.runs[axis]),
            buffers,
            lambda task, *carries: self.emit(carries, (*tasks, task)),
            parallel=True,
            reason="tiles",
        )

    def _run(self, buffers: Sequence[Var], tasks: Sequence[Int], counters: tuple[Int, ...]) -> Sequence[Var]:
        """The loops over the tiles of one task."""
        if (axis := len(counters)) == len(self.tiles):
            return self._tile(buffers, counters)
        first = al.mul(tasks[axis], self.runs[axis])
        if self.runs[axis] == 1 or self.tiles[axis] >= self.problem.sizes[axis]:
            return self._run(buffers, tasks, (*counters, first))
        return build_loop(
            al.minimum(self.runs[axis], al.sub(self._count(axis), first)),
            buffers,
            lambda step, *carries: self._run(carries, tasks, (*counters, al.add(first, step))),
            parallel=False,
            reason="tiles",
        )

    def _count(self, axis: int) -> Int:
        """How many tiles along a grid axis hold something."""
        extents = (self._box(eqn)[self.problem.cuts[eqn].index(axis)] for eqn in self.problem.roots)
        return al.cdiv(al.maximum(*extents), self.tiles[axis])

    def _box(self, eqn: Eqn) -> Box:
        """The part of the work shape of `eqn` that reaches its result."""
        box = eqn.outvars[0].aval.valid
        if eqn.primitive is assemble_p:
            box = written_box(eqn.invars[0].aval, eqn.invars[1].aval, eqn.params["offsets"])
        elif eqn.primitive is partial_p:
            box = (al.mul(box[0], eqn.params["chunk"]), *box[1:])
        return self.rewriter.ints(box)

    def _offsets(self, cuts: Cuts, counters: Sequence[Int]) -> Box:
        return tuple(0 if axis is None else al.mul(counters[axis], self.tiles[axis]) for axis in cuts)

    def _tile(self, buffers: Sequence[Var], counters: Sequence[Int]) -> list[Var]:
        made: dict[Var, Var] = {}

        def operand(var: Var, cuts: Cuts) -> Var:
            if var in made:
                return made[var]
            return window(
                self.rewriter.var(var), cut(var.aval.shape, cuts, self.tiles), self._offsets(cuts, counters)
            )

        for eqn in self.problem.eqns:
            with at_line(eqn.line), using_hints(eqn.hints):
                operands = [operand(*use) for use in self.problem.operand_cuts(eqn)]
                made.update(
                    zip(
                        eqn.outvars,
                        operands if eqn.primitive is assemble_p else self._apply(eqn, operands, counters),
                    )
                )
        stored = []
        for (writes, var), buffer in zip(self.outputs, buffers):
            for eqn in writes:
                buffer = self._store(
                    eqn, buffer, made[var if var in eqn.outvars else eqn.outvars[0]], counters
                )
            stored.append(buffer)
        return stored

    def _apply(self, eqn: Eqn, operands: Sequence[Var], counters: Sequence[Int]) -> list[Var]:
        op, params = tile_op(eqn)
        params = {name: self.rewriter.ints(value) for name, value in params.items()}
        if "shape" in params:
            params["shape"] = cut(params["shape"], self.problem.cuts[eqn], self.tiles)
        if op is conv.conv_p and (axis := self.problem.cuts[eqn][conv.ROWS]) is not None:
            x, w = operands
            return [
                conv.conv_band(x, w, al.mul(counters[axis], self.tiles[axis]), self.tiles[axis], **params)
            ]
        return op.emit(*operands, **params)

    def _store(self, eqn: Eqn, buffer: Var, tile: Var, counters: Sequence[Int]) -> Var:
        cuts = self.problem.cuts[eqn]
        offsets = self._offsets(cuts, counters)
        if eqn.primitive is partial_p:
            stacked = transpose_p(tile, axes=(None, *range(tile.aval.ndim)))
            return assemble_p(buffer, stacked, offsets=(counters[cuts[0] or 0], *offsets[1:]), add=False)
        if eqn.primitive is not assemble_p:
            return assemble_p(buffer, tile, offsets=offsets, add=False)
        # A tile may overhang the source, and here the destination would not clip it.
        inside = window(tile, tile.aval.shape, valid=tuple(map(al.sub, self._box(eqn), offsets)))
        moved = tuple(map(al.add, self.rewriter.ints(eqn.params["offsets"]), offsets))
        return assemble_p(buffer, inside, offsets=moved, add=eqn.params["add"])
