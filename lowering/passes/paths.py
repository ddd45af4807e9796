"""Path specialisation: a body becomes one straight-line run of ops per feasible outcome of its conditions.

Whole tiles and tail tiles are paths too, so that whole tiles have static extents.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jtile.lowering.grid import FREE_OPS, grid_axes
from jtile.primitives.control.cond import build_cond, cond_p
from jtile.primitives.control.launch import launch_p
from jtile.primitives.control.loop import counter_of, loop_p
from jtile.primitives.ir import Eqn, Region, Var, current_scope
from jtile.primitives.ops.windows import assemble_p, view_p, written_box
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, symbols_of
from jtile.primitives.scalars.facts import NOTHING
from jtile.primitives.types import TensorType

MAX_PATHS = 8
_MAX_REPEATED = 192  # how much code the forks of one body may repeat, in elementwise ops
_CUBE_WEIGHT, _REGION_WEIGHT = 100, 6
_SMALL_TILE = 2048  # elements; on larger tiles run-time extents cost nothing measurable


class _Join(NamedTuple):
    """The end of an inlined branch of `cond`."""

    cond: Eqn
    branch: Region


class Path(NamedTuple):
    conditions: tuple[Int, ...]
    eqns: list[Eqn]  # as emitted
    results: list[Var]


@dataclasses.dataclass
class _Body:
    results: Sequence[Var]
    counter: Int | None
    forks: int
    repeated: int = 0
    tail_fork: bool = False
    paths: list[Path] = dataclasses.field(default_factory=list)


def specialise_paths(program: Region) -> Region:
    return Specialiser().run(program)


def _weight(steps: Sequence[Eqn | _Join]) -> int:
    def weigh(eqn: Eqn) -> int:
        if eqn.primitive is cond_p and isinstance(pred := NOTHING.reduce(eqn.params["pred"]), int):
            return _weight(eqn.params["branches"][pred].eqns)
        if eqn.regions:
            return _REGION_WEIGHT + sum(_weight(region.eqns) for region in eqn.regions)
        return _CUBE_WEIGHT if eqn.primitive.unit == "cube" else eqn.primitive.name not in FREE_OPS

    return sum(weigh(step) for step in steps if isinstance(step, Eqn))


class Specialiser(Rewriter):
    """Forks the bodies of kernels and of their loops. Between kernels it only prunes decided conditions."""

    def __init__(self) -> None:
        super().__init__()
        self.forking: dict[Region, Int | None] = {}  # each with the counter of its loop
        self.bodies: dict[Region, _Body] = {}

    def inline(self, region: Region, *args: Var) -> list[Var]:
        self.bind(region, args)
        counter = self.forking.get(region)
        forks = MAX_PATHS - 1 if region in self.forking else 0
        body = self.bodies[region] = _Body(region.outvars, self.ints(counter), forks)
        return self._continue(list(region.eqns), body, (), [])

    def paths(self, eqns: Sequence[Eqn], results: Sequence[Var]) -> list[Path]:
        """Emits `eqns` as the body of a kernel would be, and gives the user's paths through them."""
        body = _Body(results, None, MAX_PATHS - 1)
        self._continue(list(eqns), body, (), [])
        return body.paths

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive is launch_p:
            self._allow_forks(eqn)
        results = self.copy(eqn)
        if eqn.primitive is loop_p and self.bodies[eqn.params["body"]].tail_fork:
            current_scope().eqns[-1].params["tile_paths"] = 2
        if (facts := current_scope().facts).known and eqn.primitive is view_p:
            results[0].aval = results[0].aval.with_ints(tuple(map(facts.reduce, results[0].aval.valid)))
        return results

    def _allow_forks(self, launch: Eqn) -> None:
        grid = [axis.loop for axis in grid_axes(launch)]
        if not grid:
            self.forking[launch.params["body"]] = None
        for eqn in launch.params["body"].walk():
            if "body" in eqn.params and eqn not in grid[:-1]:
                body = eqn.params["body"]
                self.forking[body] = counter_of(body) if eqn.primitive is loop_p else None

    def _continue(
        self, steps: list[Eqn | _Join], body: _Body, conditions: tuple[Int, ...], before: list[Eqn]
    ) -> list[Var]:
        """Emits `steps`, the rest of a path on which `conditions` hold and `before` have been emitted."""
        scope, start = current_scope(), len(current_scope().eqns)
        steps = steps[::-1]
        while steps:
            step = steps.pop()
            if isinstance(step, _Join):
                self.define(step.cond, [self.var(var) for var in step.branch.outvars])
                continue
            is_cond = step.primitive is cond_p
            pred = (
                scope.facts.reduce(self.ints(step.params["pred"])) if is_cond else self._is_whole(step, body)
            )
            if is_cond and isinstance(pred, int):
                steps += _taken(step, pred)[::-1]
            elif isinstance(pred, int) or not self._may_fork(body, steps if is_cond else [step, *steps]):
                self.emit_all([step])
            else:
                body.tail_fork |= not is_cond
                true, false = (
                    functools.partial(
                        self._continue,
                        [*(_taken(step, holds) if is_cond else [step]), *steps[::-1]],
                        body,
                        (*conditions, pred if holds else al.sub(1, pred)),
                        before + scope.eqns[start:],
                    )
                    for holds in (1, 0)
                )
                return build_cond(pred, true, false)
        results = [self.var(var) for var in body.results]
        body.paths.append(Path(conditions, before + scope.eqns[start:], results))
        return results

    def _may_fork(self, body: _Body, rest: Sequence[Eqn | _Join]) -> bool:
        if not body.forks or (repeated := body.repeated + _weight(rest)) > _MAX_REPEATED:
            return False
        body.forks, body.repeated = body.forks - 1, repeated
        return True

    def _is_whole(self, eqn: Eqn, body: _Body) -> Int:
        """Whether a small window that moves with the loop is whole; 1 if it is not worth asking."""
        if body.tail_fork or eqn.primitive not in (view_p, assemble_p) or body.counter is None:
            return 1
        tile: TensorType = (eqn.outvars[0] if eqn.primitive is view_p else eqn.invars[1]).aval
        box = (
            tile.valid
            if eqn.primitive is view_p
            else written_box(eqn.invars[0].aval, tile, eqn.params["offsets"])
        )
        moving = [
            al.ge(n, size) for n, size in zip(self.ints(box), tile.shape) if body.counter in symbols_of(n)
        ]
        return current_scope().facts.reduce(al.minimum(1, *moving)) if tile.size <= _SMALL_TILE else 1


def _taken(cond: Eqn, holds: int) -> list[Eqn | _Join]:
    branch = cond.params["branches"][holds]
    return [*branch.eqns, _Join(cond, branch)]
