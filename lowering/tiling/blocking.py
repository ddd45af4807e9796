"""Tiles the large ops inside a kernel's loops, so that their intermediate values stay in the cache."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from jtile.lowering.buffers import overwritten, updates
from jtile.lowering.grid import FREE_OPS
from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.lowering.tiling.model import CostModel
from jtile.lowering.tiling.partition import Partition
from jtile.lowering.tiling.problem import is_tileable, writes_out
from jtile.lowering.tiling.tile_loops import TileLoops
from jtile.primitives.control.launch import launch_p
from jtile.primitives.errors import at_line
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.rewriter import Rewriter


def block_for_cache(program: Region, model: CostModel) -> Region:
    bodies = [eqn.params["body"] for eqn in program.walk() if eqn.primitive is launch_p]
    inner = (eqn for body in bodies for eqn in body.walk() if eqn.params.get("reason") != "tiles")
    regions = {region for eqn in inner for region in eqn.regions if _overflows(region, model)}
    if not regions:
        return program
    alone = copy.copy(model)
    alone.workers, alone.thread_time, alone.plans_for_short_boxes = 1, 0.0, False
    return remove_dead_code(_Blocker(regions, alone).run(program))


def _is_large(eqn: Eqn, model: CostModel) -> bool:
    computes = is_tileable(eqn) and not writes_out(eqn) and eqn.primitive.name not in FREE_OPS
    return computes and eqn.outvars[0].aval.nbytes > model.cache_bytes


def _overflows(region: Region, model: CostModel) -> bool:
    """Whether `region` has a large intermediate, and reads no buffer, so that its ops may be reordered."""
    buffers = overwritten(region).union(eqn.outvars[n] for eqn in region.eqns for n in updates(eqn))
    reads = any(len(buffers.intersection(eqn.uses.vars)) > len(updates(eqn)) for eqn in region.eqns)
    return not reads and any(_is_large(eqn, model) for eqn in region.eqns)


class _Blocker(Rewriter):
    def __init__(self, regions: set[Region], model: CostModel) -> None:
        super().__init__()
        self.regions, self.model = regions, model

    def inline(self, region: Region, *args: Var) -> list[Var]:
        if region not in self.regions:
            return super().inline(region, *args)
        self.bind(region, args)
        partition = Partition(region, self.model)
        waiting = [eqn for eqn in region.eqns if eqn in partition.flow.free]
        done: set[Eqn] = set()

        def emit_ready_views() -> None:
            ready = [eqn for eqn in waiting if partition.flow.producers(eqn) <= done]
            waiting[:] = [eqn for eqn in waiting if eqn not in ready]
            self.emit_all(ready)

        for group in partition.groups:
            emit_ready_views()
            tiled = partition.tiling(group) if self._keeps_a_large_value(group.ops, partition) else None
            if tiled:
                with at_line(group.ops[0].line):
                    loops = TileLoops(*tiled, self)
                    self.vars.update(zip(tiled[0].outputs, loops.emit(loops.buffers())))
            else:
                for eqn in group.ops:  # one may read a view of an earlier one's result
                    emit_ready_views()
                    self.emit_all([eqn])
                    done.add(eqn)
            done.update(group.ops)
        emit_ready_views()
        return [self.var(var) for var in region.outvars]

    def _keeps_a_large_value(self, eqns: Sequence[Eqn], partition: Partition) -> bool:
        outputs = partition.flow.outputs(list(eqns))
        return any(_is_large(eqn, self.model) and eqn.outvars[0] not in outputs for eqn in eqns)
