"""Rewrites the ops outside kernels into forms that share out well, before they are grouped."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jtile.lowering.buffers import carry_params
from jtile.lowering.grid import LAYOUT_OPS, SOURCE_OPS, is_independent, sole_loop
from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.model import CostModel, likely_trips
from jtile.lowering.tiling.partition import moves_data
from jtile.lowering.tiling.problem import is_tileable
from jtile.lowering.tiling.split import combined, emit_split, splittable_axes
from jtile.primitives.control.loop import build_loop, loop_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops.creation import empty_p, uniform_like
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.ops.reductions import widened
from jtile.primitives.ops.shapes import reshape_p, transpose_p
from jtile.primitives.ops.windows import assemble_p, copy_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.scalars.scalar import index_var
from jtile.primitives.tensor import Tensor

_LAZY_RESHAPE = 1024  # a kernel reshapes this many scattered elements faster than it is launched
_WORTH_KERNELS = 4  # times the least work that is worth threads


def stays_outside(eqn: Eqn, model: CostModel) -> bool:
    """Whether a loop or condition is better run by XLA, around kernels, than inside one."""
    if eqn.hints.fuse or not any(_has_wide_work(region, model) for region in eqn.regions):
        return False
    if not is_independent(eqn):
        return True
    nest = [eqn]
    while inner := sole_loop(nest[-1].params["body"], list(carry_params(nest[-1]))):
        nest.append(inner)
    trips = [loop.params["trips"] for loop in nest]
    if not all(isinstance(count, int) for count in trips) or math.prod(trips) >= model.workers:
        return False
    # The grid is too small for the machine, and a loop beside other work is shared out only from outside.
    widest = max((_shares(inner, model) for inner in nest[-1].params["body"].eqns), default=1)
    return len(nest) == 1 or widest >= 2 * math.prod(trips)


def _shares(eqn: Eqn, model: CostModel) -> int:
    """How many workers a loop is known to keep busy, before and after it gets private accumulators."""
    if _worth_privatising(eqn, model):
        return min(model.workers, likely_trips(eqn))
    is_wide = is_independent(eqn) and model.serial_time(eqn) > _WORTH_KERNELS * model.thread_time
    return min(model.workers, trips) if is_wide and isinstance(trips := eqn.params["trips"], int) else 1


def _worth_privatising(loop: Eqn, model: CostModel) -> bool:
    if loop.primitive is not loop_p or not loop.params["shared"] or loop.hints.fuse:
        return False
    private = sum(loop.invars[index].aval.nbytes for index in loop.params["shared"])
    enough = max(_WORTH_KERNELS * model.thread_time, model.private_time(private))
    return likely_trips(loop) > 1 and model.serial_time(loop) > enough


def _has_wide_work(region: Region, model: CostModel) -> bool:
    """Whether one pass through `region`, or a region in it, holds enough work to share among workers."""
    shareable = (eqn for eqn in region.eqns if is_tileable(eqn) or eqn.params.get("parallel"))
    times = [model.serial_time(eqn) for eqn in shareable if eqn.primitive.name not in LAYOUT_OPS]
    wide = sum(time for time in times if time > model.thread_time / 8) > _WORTH_KERNELS * model.thread_time
    return wide or any(_has_wide_work(inner, model) for eqn in region.eqns for inner in eqn.regions)


def _fused(region: Region) -> set[Eqn]:
    """The equations of `region` in a `fuse` scope, or between two of one scope."""
    scopes = {eqn.hints.fuse for eqn in region.eqns} - {None}
    members = ([eqn for eqn in region.eqns if eqn.hints.fuse == scope] for scope in scopes)
    return set().union(*map(Dataflow(region).between, members)) if scopes else set()


def prepare(program: Region, model: CostModel) -> Region:
    return _Preparer(program, model).run(program)


class _Preparer(Rewriter):
    def __init__(self, program: Region, model: CostModel) -> None:
        super().__init__()
        self.model = model
        self.outside = {program}  # the regions that XLA will run
        self.region = program
        self.scattered: set[Var] = set()  # values that lie in no memory of their own
        self.fused = set().union(*map(_fused, program.all_regions()))

    def inline(self, region: Region, *args: Var) -> list[Var]:
        around, self.region = self.region, region
        results = super().inline(region, *args)
        self.region = around
        return list(map(self._in_memory, results)) if region in self.outside else results

    def _in_memory(self, var: Var) -> Var:
        return copy_p(var) if var in self.scattered else var

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if self.region not in self.outside:
            return self.copy(eqn)
        operands = self.operands(eqn)
        if eqn.regions:
            operands = list(map(self._in_memory, operands))
            if _worth_privatising(eqn, self.model):
                return self._privatised(eqn, operands)
            self.outside.update(eqn.regions if stays_outside(eqn, self.model) else ())
        elif eqn.primitive is assemble_p or (
            eqn.primitive is reshape_p and operands[0].aval.size > _LAZY_RESHAPE
        ):
            operands[0] = self._in_memory(operands[0])
        elif chunk := self._chunk(eqn):
            return [emit_split(eqn, operands, chunk)]
        results = self.copy(eqn, operands)
        if eqn.primitive.name in LAYOUT_OPS | SOURCE_OPS and (
            moves_data(eqn) or self.scattered.intersection(operands)
        ):
            self.scattered.update(results)
        return results

    def _chunk(self, eqn: Eqn) -> int | None:
        if (
            eqn in self.fused
            or not (axes := splittable_axes(eqn))
            or not all(var.aval.size for var in eqn.invars)
        ):
            return None
        if self.model.leaves_to_xla([eqn]):
            return None
        depth = eqn.invars[0].aval.shape[axes[0]]
        parts = eqn.hints.split_k if eqn.primitive is matmul_p else None
        chunk = -(-depth // parts) if parts else self.model.split_chunk(eqn)
        return chunk if chunk and chunk < depth else None

    def _privatised(self, loop: Eqn, init: Sequence[Var]) -> list[Var]:
        """Deals the trips round a fixed number of accumulators, so that the sum's order never varies."""
        lanes, trips = _shares(loop, self.model), self.ints(loop.params["trips"])
        shared = {index: init[index].aval for index in loop.params["shared"]}

        def lane(number: Int, *carries: Var) -> list[Var]:
            def trip(turn: Int, *inner: Var) -> list[Var]:
                counter = index_var(al.add(al.mul(turn, lanes), number))
                return self.inline(loop.params["body"], counter, *inner)

            start = [
                uniform_like(shared[index], 0) if index in shared else carry
                for index, carry in enumerate(carries)
            ]
            turns = al.cdiv(al.sub(trips, number), lanes)
            results = build_loop(turns, start, trip, parallel=False, ranks=loop.params["ranks"])
            for index, type_ in shared.items():
                stacked = transpose_p(results[index], axes=(None, *range(type_.ndim)))
                results[index] = assemble_p(
                    carries[index], stacked, offsets=(number, *[0] * type_.ndim), add=False
                )
            return results

        stacks = {
            n: empty_p(shape=(lanes, *t.shape), dtype=t.dtype, valid=(lanes, *t.valid))
            for n, t in shared.items()
        }
        start = [stacks.get(index, var) for index, var in enumerate(init)]
        results = build_loop(
            lanes, start, lane, parallel=True, reason=loop.params["reason"], name=loop.params["name"]
        )
        for index in shared:
            results[index] = ew.add(
                Tensor(init[index]), ew.astype(_summed(results[index]), shared[index].dtype)
            ).ir
        return results


def _summed(stack: Var) -> Tensor:
    return Tensor(combined(widened(Tensor(stack)).ir, "max" if stack.aval.dtype == np.bool_ else "sum"))
