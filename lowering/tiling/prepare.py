"""Rewrites the ops outside kernels into forms that share out well, before they are grouped."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jtile.lowering.buffers import scatter_into_p
from jtile.lowering.grid import FREE_OPS, LAYOUT_OPS, SOURCE_OPS, is_independent, loop_nest
from jtile.lowering.schedule.folds import best_fold
from jtile.lowering.schedule.widening import Widening, plan_widening
from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.model import CostModel, likely_trips
from jtile.lowering.tiling.partition import moves_data
from jtile.lowering.tiling.problem import TileProblem, is_tileable, work_shape
from jtile.lowering.tiling.split import emit_split, splittable_axes
from jtile.primitives.control.cond import cond_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.creation import full_p
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.ops.shapes import reshape_p
from jtile.primitives.ops.windows import assemble_p, copy_p
from jtile.primitives.rewriter import Rewriter

_LAZY_RESHAPE = 1024  # a kernel reshapes this many scattered elements faster than it is launched
_LARGE_FILL = 8  # times the cache
_TASK_ELEMENTS = 1024  # of a result, in the least tile that is likely


def stays_outside(eqn: Eqn, model: CostModel) -> bool:
    """Whether a loop or condition is better run by XLA, around kernels, than inside one."""
    if eqn.hints.fuse or not any(_has_wide_work(region, model) for region in eqn.regions):
        return False
    if not is_independent(eqn):
        return True
    trips = [loop.params["trips"] for loop in loop_nest(eqn)]
    if not all(isinstance(count, int) for count in trips) or math.prod(trips) >= model.workers:
        return False
    # The grid is too small for the machine, and the work inside a trip is shared out only from outside.
    return math.prod(trips) == 1 or _time_outside(eqn, model) < grid_time(eqn, model)[1]


def grid_time(loop: Eqn, model: CostModel) -> tuple[int, float]:
    """How many workers an independent loop is worth, as one kernel, and their time."""
    tasks = max(math.prod(map(likely_trips, loop_nest(loop))), 1)
    return model.share(tasks, model.serial_time(loop) / tasks)


def _time_outside(eqn: Eqn, model: CostModel) -> float:
    """The time of a loop or condition whose regions are run one by one, each on all workers."""
    times = [sum(_shared_time(inner, model) for inner in region.eqns) for region in eqn.regions]
    return max(times) if eqn.primitive is cond_p else likely_trips(eqn) * sum(times)


def _shared_time(eqn: Eqn, model: CostModel) -> float:
    if eqn.regions:
        inside = grid_time(eqn, model)[1] if is_independent(eqn) else best_fold(eqn, model).time
        return min(inside, _time_outside(eqn, model)) + model.launch_time
    if eqn.primitive.name in FREE_OPS:
        return 0.0
    tasks = 1
    if is_tileable(eqn):
        grid = TileProblem([eqn], eqn.outvars, lambda var: range(var.aval.ndim)).sizes
        tasks = max(min(math.prod(grid), math.prod(work_shape(eqn)) // _TASK_ELEMENTS), 1)
    return model.share(tasks, model.serial_time(eqn) / tasks)[1] + model.launch_time


def _has_wide_work(region: Region, model: CostModel) -> bool:
    """Whether one pass through `region`, or a region in it, holds enough work to share among workers."""
    shareable = (eqn for eqn in region.eqns if is_tileable(eqn) or eqn.params.get("parallel"))
    times = [model.serial_time(eqn) for eqn in shareable if eqn.primitive.name not in LAYOUT_OPS]
    wide = sum(time for time in times if time > model.thread_time / 8) > model.wide_time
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
        self.widened: dict[Region, Widening] = {}
        self.scattered: set[Var] = set()  # values that lie in no memory of their own
        self.fused = set().union(*map(_fused, program.all_regions()))

    def inline(self, region: Region, *args: Var) -> list[Var]:
        around, self.region = self.region, region
        widening = self.widened.get(region)
        results = widening.emit(self, args) if widening else super().inline(region, *args)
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
            if emit := best_fold(eqn, self.model).emit:
                return emit(self, eqn, operands)
            if is_independent(eqn) and (widening := plan_widening(eqn, self.model)):
                self.widened[widening.body] = widening
            elif stays_outside(eqn, self.model):
                self.outside.update(eqn.regions)
        elif eqn.primitive in (assemble_p, scatter_into_p) or (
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
        elif eqn.primitive is full_p and results[0].aval.nbytes > _LARGE_FILL * self.model.cache_bytes:
            self.scattered.update(results)  # so that all workers fill it, not XLA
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
