"""Groups of ops, and the rules by which they merge into kernels."""

from __future__ import annotations

import dataclasses
import graphlib
import heapq
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol


@dataclasses.dataclass(eq=False)
class Group:
    """Ops that will share a kernel. `parts` remembers the groups that they came from."""

    ops: list[Any]
    units: frozenset[str]  # "cube", "vector"; or "other" for what merges only when told to
    parts: tuple[Group, ...] = ()

    @property
    def origins(self) -> tuple[Group, ...]:
        return self.parts or (self,)


class Machine(Protocol):
    """A target's view of how long things take."""

    merge_cap: float

    def duration(self, group: Group) -> float: ...

    def finish_time(
        self, durations: Mapping[Group, float], producers: Callable[[Group], set[Group]]
    ) -> float: ...


class GroupGraph:
    """Groups and the dependences between them, which stay acyclic. `position` orders the ops."""

    def __init__(self, position: Callable[[Any], int]) -> None:
        self.position = position
        self.group_of: dict[Any, Group] = {}
        self.before: dict[Group, set[Group]] = {}
        self.after: dict[Group, set[Group]] = {}

    def add(self, group: Group, producers: Iterable[Any]) -> Group:
        """Adds a group that depends on the ops `producers`."""
        self._link(group, {self.group_of[op] for op in producers}, set())
        return group

    def _link(self, group: Group, before: set[Group], after: set[Group]) -> None:
        self.group_of.update(dict.fromkeys(group.ops, group))
        self.before[group], self.after[group] = before, after
        for other in before:
            self.after[other].add(group)
        for other in after:
            self.before[other].add(group)

    def between(self, groups: set[Group]) -> set[Group]:
        """The other groups on a path from one of `groups` to another; merging without them makes a cycle."""
        later = _reachable(groups, self.after) - groups
        return later and later & _reachable(groups, self.before)

    def joined(self, groups: Iterable[Group]) -> Group:
        ordered = sorted(groups, key=lambda group: self.position(group.ops[0]))
        ops = sorted((op for group in ordered for op in group.ops), key=self.position)
        parts = tuple(part for group in ordered for part in group.origins)
        return Group(ops, frozenset().union(*(group.units for group in ordered)), parts)

    def replace(self, groups: set[Group], merged: Group) -> None:
        before, after = (set().union(*map(edges.pop, groups)) - groups for edges in (self.before, self.after))
        for other in before:
            self.after[other] -= groups
        for other in after:
            self.before[other] -= groups
        self._link(merged, before, after)

    def in_order(self) -> list[Group]:
        """Producers first, and otherwise as in the program."""
        sorter = graphlib.TopologicalSorter(self.before)
        sorter.prepare()
        ready: list[tuple[int, Group]] = []
        ordered = []
        while sorter.is_active():
            for group in sorter.get_ready():
                heapq.heappush(ready, (self.position(group.ops[0]), group))
            ordered.append(heapq.heappop(ready)[1])
            sorter.done(ordered[-1])
        return ordered


def _reachable(start: set[Group], edges: Mapping[Group, set[Group]]) -> set[Group]:
    found: set[Group] = set()
    pending = list(start)
    while pending:
        for group in edges[pending.pop()] - found:
            found.add(group)
            pending.append(group)
    return found


def merge_scopes(graph: GroupGraph, scope_of: Callable[[Any], Hashable | None]) -> None:
    """Merges the groups of each `fuse` scope, with any that lie between them."""
    scopes: dict[Hashable, list[Any]] = {}
    for op in graph.group_of:
        if (scope := scope_of(op)) is not None:
            scopes.setdefault(scope, []).append(op)
    for ops in scopes.values():
        groups = {graph.group_of[op] for op in ops}
        groups |= graph.between(groups)
        graph.replace(groups, graph.joined(groups))


def merge_units(graph: GroupGraph, tensors: Sequence[tuple[int, Sequence[Any]]], machine: Machine) -> None:
    """Merges cube with vector groups where that ends no later. `tensors` gives each one's bytes and ops."""
    durations = {group: machine.duration(group) for group in graph.before}
    for _, ops in sorted(tensors, key=lambda tensor: -tensor[0]):
        groups = {graph.group_of[op] for op in ops}
        units = frozenset().union(*(group.units for group in groups))
        if len(groups) < 2 or units != {"cube", "vector"} or graph.between(groups):
            continue
        merged = graph.joined(groups)
        proposed = {group: time for group, time in durations.items() if group not in groups}
        proposed[merged] = machine.duration(merged)
        then = machine.finish_time(proposed, _producers_after_merge(graph, groups, merged))
        if proposed[merged] <= machine.merge_cap and then <= machine.finish_time(
            durations, graph.before.__getitem__
        ):
            graph.replace(groups, merged)
            durations = proposed


def _producers_after_merge(
    graph: GroupGraph, groups: set[Group], merged: Group
) -> Callable[[Group], set[Group]]:
    def producers(group: Group) -> set[Group]:
        old = set().union(*(graph.before[one] for one in (groups if group is merged else [group])))
        return {merged if one in groups else one for one in old} - {group}

    return producers
