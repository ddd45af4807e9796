"""Divides a region's ops into the groups that become kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from jtile.lowering.grid import LAYOUT_OPS, SOURCE_OPS
from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.merge import Group, GroupGraph, merge_scopes, merge_units
from jtile.lowering.tiling.model import CostModel, Tiling
from jtile.lowering.tiling.problem import TileProblem, is_tileable, writes_out
from jtile.lowering.tiling.split import partial_p, tile_op
from jtile.primitives.ir import Eqn, Region
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.ops.shapes import broadcast_p, transpose_p
from jtile.primitives.ops.windows import assemble_p, view_p
from jtile.primitives.types import TensorType

_MAX_FUSED_OPS = 128  # keeps the search linear in the size of the program
_FUSION_BONUS = 1.02  # a near tie fuses, since a cut here would also part the ops that follow


def moves_data(eqn: Eqn) -> bool:
    """Whether a free op gives something other than its operand's memory, read in order."""
    if eqn.primitive is transpose_p:
        shape = eqn.invars[0].aval.shape
        wide = [axis for axis in eqn.params["axes"] if axis is not None and shape[axis] != 1]
        return wide != sorted(wide)
    return eqn.primitive.name not in ("reshape", "full", "empty")


class Partition:
    def __init__(self, region: Region, model: CostModel) -> None:
        self.model, self.merge_cap = model, model.merge_cap
        self.flow = Dataflow(region)
        self.graph = GroupGraph(self.flow.order.__getitem__)
        self._tilings: dict[Group, tuple[TileProblem, Tiling] | None] = {}
        self._hinted = False  # tile hints choose sizes, not what fuses
        for eqn in region.eqns:
            self._place(eqn)
        merge_scopes(self.graph, lambda eqn: eqn.hints.fuse)
        merge_units(self.graph, self._shared_tensors(), self)
        self.groups = self.graph.in_order()
        for group in self.groups:
            self._release_trailing_layouts(group)
        self._tilings, self._hinted = {}, True

    def tiling(self, group: Group) -> tuple[TileProblem, Tiling] | None:
        """How the ops of `group` are best tiled together, if they can be."""
        if group not in self._tilings:
            problem = (
                TileProblem(group.ops, self.flow.outputs(group.ops), self.flow.memory_order)
                if self._tiles_together(group)
                else None
            )
            self._tilings[group] = (problem, self.model.tiling(problem, self._hinted)) if problem else None
        return self._tilings[group]

    def duration(self, group: Group) -> float:
        if tiled := self.tiling(group):
            return tiled[1].time
        return (
            math.inf
            if any(eqn.primitive is partial_p for eqn in group.ops)
            else sum(map(self.model.serial_time, group.ops))
        )

    def finish_time(
        self, durations: Mapping[Group, float], producers: Callable[[Group], set[Group]]
    ) -> float:
        return self.model.finish_time(durations, producers)

    def _tiles_together(self, group: Group) -> bool:
        inside = set(group.ops)
        for eqn in group.ops:
            if not is_tileable(eqn):
                return False
            for place, var in enumerate(eqn.invars):
                maker = self.flow.makers.get(var)
                if maker is None or maker not in inside:
                    unfinished = bool(self.flow.sources([var]) & inside)
                else:
                    unfinished = writes_out(maker) or (eqn.primitive is assemble_p and place == 0)
                if unfinished:
                    return False
        return (
            all(eqn.primitive is not partial_p for eqn in group.ops) or len(self.flow.outputs(group.ops)) == 1
        )

    def _place(self, eqn: Eqn) -> None:
        """Puts `eqn` in a group with those of its vector producers with which it runs no slower."""
        makers = [self.flow.makers.get(var) for var in eqn.invars]
        near = list(
            dict.fromkeys(self.graph.group_of[maker] for maker in makers if maker in self.graph.group_of)
        )
        is_layout = eqn.primitive.name in LAYOUT_OPS | SOURCE_OPS
        after_cube = eqn.primitive is transpose_p and any(group.units == {"cube"} for group in near)
        near = [group for group in near if group.units == {"vector"} and len(group.ops) < _MAX_FUSED_OPS]
        if (
            is_layout
            and not after_cube
            and not (near and eqn.primitive in (view_p, transpose_p, broadcast_p))
        ):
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
            if not self.graph.between(pair) and (self._extends(group, own) or self._gains(group, own)):
                own = Group(self.graph.joined(pair).ops, own.units)
                self.graph.replace(pair, own)

    def _extends(self, group: Group, own: Group) -> bool:
        """Whether `own` is just one more elementwise step on a result of `group`, which always pays."""
        eqn, last = own.ops[0], group.ops[-1]
        if len(own.ops) > 1 or eqn.primitive is not map_p or last.primitive is not map_p:
            return False
        others = [var for var in eqn.invars if var is not last.outvars[0]]
        same_shape = len(others) < len(eqn.invars) and eqn.outvars[0].aval.shape == last.outvars[0].aval.shape
        return same_shape and self.flow.sources(others).isdisjoint(group.ops)

    def _gains(self, group: Group, own: Group) -> bool:
        merged = self.graph.joined([group, own])
        apart = self.duration(group) + self.duration(own) + self.model.launch_time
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
