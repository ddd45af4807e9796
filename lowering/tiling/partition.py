"""Divides a region's ops into the groups that become kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from jtile.lowering.grid import LAYOUT_OPS, SOURCE_OPS
from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.legality import tiles_together
from jtile.lowering.tiling.merge import Group, GroupGraph, merge_scopes, merge_units
from jtile.lowering.tiling.model import CostModel, Tiling
from jtile.lowering.tiling.problem import TileProblem, is_tileable, writes_out
from jtile.lowering.tiling.split import partial_p, tile_op
from jtile.primitives.ir import Eqn, Region
from jtile.primitives.ops.creation import full_p
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.ops.shapes import broadcast_p, transpose_p
from jtile.primitives.ops.windows import view_p
from jtile.primitives.types import TensorType

_MAX_FUSED_OPS, _MAX_FUSED_WRITES = 128, 6  # keep the search linear in the size of the program
_CONSTANT_DEPTH = 6
_FUSION_BONUS = 1.02  # a near tie fuses, since a cut here would also part the ops that follow


def moves_data(eqn: Eqn) -> bool:
    """Whether a free op gives something other than its operand's memory, read in order."""
    if eqn.primitive is transpose_p:
        shape = eqn.invars[0].aval.shape
        wide = [axis for axis in eqn.params["axes"] if axis is not None and shape[axis] != 1]
        return wide != sorted(wide)
    return eqn.primitive.name not in ("reshape", "full", "empty")


def _has_room(group: Group) -> bool:
    return len(group.ops) < _MAX_FUSED_OPS and sum(map(writes_out, group.ops)) < _MAX_FUSED_WRITES


def _is_side_input(group: Group, eqn: Eqn) -> bool:
    """Whether `group` makes something for `eqn` to broadcast, from data that `eqn` does not sweep.

    Fusing it may come to mean repeating it in every tile, so that waits until all ops are placed.
    """
    shape = eqn.outvars[0].aval.shape
    return eqn.primitive is map_p and all(
        var.aval.shape != shape for op in group.ops for var in (*op.invars, *op.outvars)
    )


class Partition:
    def __init__(self, region: Region, model: CostModel) -> None:
        self.model, self.merge_cap = model, model.merge_cap
        self.flow = Dataflow(region)
        self.graph = GroupGraph(self.flow.order.__getitem__)
        self._tilings: dict[Group, tuple[TileProblem, Tiling] | None] = {}
        self._final = False
        for eqn in region.eqns:
            self._place(eqn)
        self._join_vector_groups()
        merge_scopes(self.graph, lambda eqn: eqn.hints.fuse)
        merge_units(self.graph, self._shared_tensors(), self)
        self.groups = self.graph.in_order()
        for group in self.groups:
            self._release_trailing_layouts(group)
        self._tilings, self._final = {}, True

    def tiling(self, group: Group) -> tuple[TileProblem, Tiling] | None:
        """How the ops of `group` are best tiled together, if they can be."""
        if group not in self._tilings:
            self._tilings[group] = None
            if tiles_together(group.ops, self.flow):
                problem = TileProblem(group.ops, self.flow.outputs(group.ops), self.flow.memory_order)
                if problem.honours_splits:
                    self._tilings[group] = problem, self.model.tiling(problem, self._final)
        return self._tilings[group]

    def duration(self, group: Group) -> float:
        if tiled := self.tiling(group):
            return tiled[1].time
        if any(eqn.primitive is partial_p for eqn in group.ops):  # these exist only as tiles
            return math.inf
        return sum(map(self.model.serial_time, group.ops))

    def finish_time(
        self, durations: Mapping[Group, float], producers: Callable[[Group], set[Group]]
    ) -> float:
        return self.model.finish_time(durations, producers)

    def _place(self, eqn: Eqn) -> None:
        """Puts `eqn` in a group with those of its vector producers with which it runs no slower."""
        if self._is_constant(eqn):
            self.flow.free.add(eqn)
            return
        makers = [self.flow.makers.get(var) for var in eqn.invars]
        near = list(
            dict.fromkeys(self.graph.group_of[maker] for maker in makers if maker in self.graph.group_of)
        )
        is_layout = eqn.primitive.name in LAYOUT_OPS | SOURCE_OPS
        after_cube = eqn.primitive is transpose_p and any(group.units == {"cube"} for group in near)
        near = [group for group in near if group.units == {"vector"} and _has_room(group)]
        may_fuse = after_cube or (near and eqn.primitive in (view_p, transpose_p, broadcast_p))
        if is_layout and not may_fuse:
            self.flow.free.add(eqn)
            return
        unit = tile_op(eqn)[0].unit if is_tileable(eqn) else "other"
        own = Group([eqn], frozenset([unit]))
        if is_layout and near and not self._gains(near[0], own):
            self.flow.free.add(eqn)
            return
        self.graph.add(own, self.flow.producers(eqn))
        for group in near if unit == "vector" else ():
            pair = {group, own}
            if _is_side_input(group, eqn):
                continue
            if not self.graph.between(pair) and (self._extends(group, own) or self._gains(group, own)):
                own = Group(self.graph.joined(pair).ops, own.units)
                self.graph.replace(pair, own)

    def _is_constant(self, eqn: Eqn | None, depth: int = _CONSTANT_DEPTH) -> bool:
        """Whether `eqn` is a little arithmetic on numbers and scalars, cheaper repeated than stored."""
        if eqn is None or eqn.primitive not in (map_p, full_p) or eqn.outvars[0].aval.shape or not depth:
            return False
        return all(self._is_constant(self.flow.makers.get(var), depth - 1) for var in eqn.invars)

    def _extends(self, group: Group, own: Group) -> bool:
        """Whether `own` is just more elementwise steps on a result of `group`, which always pays."""
        ops, flow = [*group.ops, *own.ops], self.flow
        read = {flow.makers.get(var) for eqn in own.ops for var in eqn.invars}
        steps = [*(eqn for eqn in group.ops if eqn in read), *own.ops]
        shape = own.ops[0].outvars[0].aval.shape
        if not all(eqn.primitive is map_p and eqn.outvars[0].aval.shape == shape for eqn in steps):
            return False
        views = [var for eqn in ops for var in eqn.invars if flow.makers.get(var) in flow.free]
        return not any(map(writes_out, ops)) and flow.sources(views).isdisjoint(ops)

    def _join_vector_groups(self) -> None:
        """Joins all the groups around a tensor, which may pay where no two of them did on their own."""
        tried = set()
        for _, ops in sorted(self._shared_tensors(), key=lambda tensor: -tensor[0]):
            groups = {self.graph.group_of[eqn] for eqn in ops}
            if len(groups) < 2 or frozenset(groups) in tried or any(g.units != {"vector"} for g in groups):
                continue
            tried.add(frozenset(groups))
            groups |= self.graph.between(groups)
            merged = self.graph.joined(groups)
            if merged.units == {"vector"} and _has_room(merged) and self._gains(*groups):
                self.graph.replace(groups, Group(merged.ops, merged.units))

    def _gains(self, *groups: Group) -> bool:
        merged = self.graph.joined(groups)
        apart = math.fsum(map(self.duration, groups)) + self.model.launch_time * (len(groups) - 1)
        return self.tiling(merged) is not None and self.duration(merged) <= apart * _FUSION_BONUS

    def _shared_tensors(self) -> list[tuple[int, list[Eqn]]]:
        tensors = []
        for var in (*self.flow.region.invars, *(var for eqn in self.flow.region.eqns for var in eqn.outvars)):
            ops = [
                eqn
                for eqn in (self.flow.makers.get(var), *self.flow.users[var])
                if eqn and eqn in self.graph.group_of
            ]
            if isinstance(var.aval, TensorType) and all(eqn.hints.auto_merge is not False for eqn in ops):
                tensors.append((var.aval.nbytes, ops))
        return tensors

    def _release_trailing_layouts(self, group: Group) -> None:
        """Frees the views at the end of a group, since their users can read them in place."""
        for eqn in reversed(list(group.ops)):
            cheap = eqn.primitive in (view_p, broadcast_p) or (
                eqn.primitive is transpose_p and not moves_data(eqn)
            )
            if cheap and not any(user in group.ops for user in self.flow.users[eqn.outvars[0]]):
                group.ops.remove(eqn)
                self.flow.free.add(eqn)
