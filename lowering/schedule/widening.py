"""Widens a parallel loop with too few trips for the machine, by tiling the ops inside it as well.

The tiles' loops nest directly in it, so they become more axes of the same grid.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from jtile.lowering.grid import FREE_OPS, loop_nest
from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.legality import tiles_together
from jtile.lowering.tiling.model import CostModel, Tiling, likely_trips
from jtile.lowering.tiling.problem import TileProblem
from jtile.lowering.tiling.tile_loops import TileLoops
from jtile.primitives.errors import at_line
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.windows import assemble_p
from jtile.primitives.rewriter import Rewriter

_EVEN = 2  # trips for each worker that are enough, if all are alike
_UNEVEN = 16  # and if their sizes are known only at run time


class Widening(NamedTuple):
    body: Region  # of the innermost loop of the nest
    problem: TileProblem
    tiling: Tiling

    def emit(self, rewriter: Rewriter, args: Sequence[Var]) -> list[Var]:
        rewriter.bind(self.body, args)
        rewriter.emit_all([eqn for eqn in self.body.eqns if eqn not in self.problem.eqns])
        with at_line(self.problem.eqns[0].line):
            loops = TileLoops(self.problem, self.tiling, rewriter)
            rewriter.vars.update(zip(self.problem.outputs, loops.emit(loops.buffers())))
        return [rewriter.var(var) for var in self.body.outvars]


def plan_widening(loop: Eqn, model: CostModel) -> Widening | None:
    nest, time = loop_nest(loop), model.serial_time(loop)
    body, trips = nest[-1].params["body"], max(math.prod(map(likely_trips, nest)), 1)
    flow = Dataflow(body)
    work: list[Eqn] = []
    for eqn in body.eqns:
        if eqn.primitive.name not in FREE_OPS or not flow.producers(eqn).isdisjoint(work):
            work.append(eqn)
        elif eqn.outvars and not eqn.binds:
            flow.free.add(eqn)
    is_ragged = any(
        var.aval.valid != var.aval.shape for eqn in work if not eqn.regions for var in eqn.invars[-2:]
    )
    workers = model.useful_workers(time)
    if workers == 1 or trips >= workers * (_UNEVEN if is_ragged else _EVEN) or time < model.wide_time:
        return None
    if not work or any(eqn.hints.fuse for eqn in (loop, *work)) or not tiles_together(work, flow):
        return None
    problem = TileProblem(work, flow.outputs(work), flow.memory_order)
    if any(eqn.primitive is not assemble_p for eqn in problem.roots):
        return None
    # Ragged trips are planned as if one of them filled its windows, which is about the work of all.
    share = copy.copy(model)
    share.workers, share.thread_time = workers if is_ragged else -(-_EVEN * workers // trips), 0.0
    share.plans_for_short_boxes = False
    tiling = share.tiling(problem)
    return Widening(body, problem, tiling) if tiling.tiles != problem.sizes else None
