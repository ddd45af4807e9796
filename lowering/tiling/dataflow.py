"""Who needs what among the equations of a region, seen through the ops that are free to repeat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jtile.lowering.tiling.merge import Group, GroupGraph
from jtile.primitives.ir import Eqn, Region, Var, type_symbols
from jtile.primitives.ops.shapes import broadcast_p, stride_p, transpose_p
from jtile.primitives.ops.windows import view_p


class Dataflow:
    """A free equation (a view, say) is no work of its own: each kernel that needs it repeats it."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.order = {eqn: place for place, eqn in enumerate(region.eqns)}
        self.free: set[Eqn] = set()
        self.makers: dict[Any, Eqn] = {
            item: eqn for eqn in region.eqns for item in (*eqn.outvars, *eqn.binds)
        }
        self.users: dict[Any, list[Eqn | None]] = defaultdict(list)  # `None` is the region's result
        for eqn in region.eqns:
            for item in (*eqn.uses.vars, *eqn.uses.symbols):
                self.users[item].append(eqn)
        for item in (*region.outvars, *type_symbols(region.outvars)):
            self.users[item].append(None)

    def sources(self, items: Iterable[Any]) -> set[Eqn]:
        """The equations that are not free and on which `items`, variables or symbols, depend directly."""
        found, pending = set(), list(items)
        while pending:
            if (eqn := self.makers.get(pending.pop())) is not None and eqn not in found:
                found.add(eqn)
                pending += [*eqn.uses.vars, *eqn.uses.symbols] if eqn in self.free else []
        return found - self.free

    def base(self, var: Var) -> Var:
        """The value that `var` is a free view of, or else itself."""
        while (eqn := self.makers.get(var)) in self.free and eqn and eqn.invars:
            var = eqn.invars[0]
        return var

    def producers(self, eqn: Eqn) -> set[Eqn]:
        return self.sources([*eqn.uses.vars, *eqn.uses.symbols])

    def consumers(self, item: Any) -> set[Eqn | None]:
        found: set[Eqn | None] = set()
        pending = list(self.users[item])
        while pending:
            if (eqn := pending.pop()) not in found:
                found.add(eqn)
                made = (*eqn.outvars, *eqn.binds) if eqn and eqn in self.free else ()
                pending += [user for item in made for user in self.users[item]]
        return found - self.free

    def memory_order(self, var: Var) -> list[int]:
        """The axes of `var`, outermost in memory first. A free transpose leaves the data where it is."""
        eqn = self.makers.get(var)
        if (
            eqn is None
            or eqn not in self.free
            or eqn.primitive not in (transpose_p, view_p, stride_p, broadcast_p)
        ):
            return list(range(var.aval.ndim))
        before, axes = self.memory_order(eqn.invars[0]), eqn.params.get("axes", range(var.aval.ndim))
        return sorted(
            range(len(axes)), key=lambda axis: -1 if axes[axis] is None else before.index(axes[axis])
        )

    def outputs(self, eqns: list[Eqn]) -> list[Var]:
        """The results of `eqns` that something else needs."""
        inside = set(eqns)
        return [var for eqn in eqns for var in eqn.outvars if not self.consumers(var) <= inside]

    def between(self, eqns: Collection[Eqn]) -> set[Eqn]:
        """The equations on a path from one of `eqns` to another."""
        places = [self.order[eqn] for eqn in eqns]
        span = self.region.eqns[min(places) : max(places) + 1]
        after, before = set(eqns), set(eqns)
        for eqn in span:
            if any(self.makers.get(item) in after for item in (*eqn.uses.vars, *eqn.uses.symbols)):
                after.add(eqn)
        for eqn in reversed(span):
            if any(user in before for item in (*eqn.outvars, *eqn.binds) for user in self.users[item]):
                before.add(eqn)
        return after & before

    def in_order(self, groups: Sequence[list[Eqn]]) -> list[list[Eqn]]:
        """All equations, producers first, with each of `groups` together unless that makes a cycle."""
        graph = GroupGraph(self.order.__getitem__)
        for eqn in self.region.eqns:
            makers = (self.makers.get(item) for item in (*eqn.uses.vars, *eqn.uses.symbols))
            graph.add(Group([eqn], frozenset()), filter(None, makers))
        for eqns in groups:
            if not graph.between(parts := {graph.group_of[eqn] for eqn in eqns}):
                graph.replace(parts, graph.joined(parts))
        return [group.ops for group in graph.in_order()]
