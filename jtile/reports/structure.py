"""The control structure of a program: its loops, their ranks, and the paths and segments of each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jtile.lowering.buffers import carry_params
from jtile.lowering.grid import SCALAR_OPS, SOURCE_OPS
from jtile.lowering.passes import paths
from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.lowering.passes.parallel import mark_parallel_loops
from jtile.lowering.passes.simplify import simplify
from jtile.primitives.control.loop import counter_of, loop_p
from jtile.primitives.errors import Line
from jtile.primitives.ir import Eqn, Region, Var, build_region, fresh_symbol, new_program
from jtile.primitives.ops.windows import fill_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.scalars.scalar import index_var
from jtile.primitives.types import TensorType


@dataclasses.dataclass(frozen=True)
class Segment:
    """A loop, or a run of plain ops between loops. Tensors are given as `name: type`, each once."""

    kind: str  # "loop" or "ops"
    ops: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Path:
    """One feasible outcome of a body's conditions."""

    conditions: tuple[str, ...]
    segments: tuple[Segment, ...]


@dataclasses.dataclass(frozen=True)
class Loop:
    name: str
    line: Line | None
    depth: int
    trips: str
    parallel: bool
    reason: str
    ranks: tuple[int, ...]
    paths: dict[int, tuple[Path, ...]]  # by rank
    tile_paths: int  # 2 if whole tiles have code of their own, and otherwise 1


class Structure:
    def __init__(self, traced: Region, lowered: Region, names: Sequence[str]) -> None:
        self.program = mark_parallel_loops(simplify(traced))
        self.names = dict(zip(self.program.invars, names))
        self.tail_forks = {eqn.line for eqn in lowered.walk() if "tile_paths" in eqn.params}
        regions = self.program.all_regions()
        with new_program() as scope:
            scope.names.update({symbol.name: 0 for region in regions for symbol in region.binds})
            self.paths = self._paths(self.program)
            self.loops = tuple(self._loops(self.program, 0))

    def _loops(self, region: Region, depth: int) -> Iterator[Loop]:
        for eqn in region.eqns:
            is_loop = "body" in eqn.params
            if is_loop:
                ranks = eqn.params.get("ranks", (1,))
                yield Loop(
                    name=eqn.params.get("name") or eqn.primitive.name,
                    line=eqn.line,
                    depth=depth,
                    trips=str(eqn.params.get("trips", "unknown")),
                    parallel=bool(eqn.params.get("parallel")),
                    reason=eqn.params.get("reason", "its trip count depends on its carry"),
                    ranks=ranks,
                    paths={rank: self._paths(_group_of_trips(eqn, rank)) for rank in ranks},
                    tile_paths=1 + (eqn.line in self.tail_forks),
                )
            for inner in [eqn.params["body"]] if is_loop else eqn.regions:
                yield from self._loops(inner, depth + is_loop)

    def _paths(self, body: Region) -> tuple[Path, ...]:
        found = paths.Specialiser().paths(body.eqns, body.outvars)
        return tuple(
            Path(tuple(map(al.condition_text, path.conditions)), self._segments(path)) for path in found
        )

    def _segments(self, path: paths.Path) -> tuple[Segment, ...]:
        eqns = remove_dead_code(Region([], path.results, path.eqns)).eqns
        runs = [list(run) for _, run in itertools.groupby(eqns, lambda eqn: "body" in eqn.params and eqn)]
        segments = []
        for place, run in enumerate(runs):
            # Constants, scalars and the zeroing of a result's padding are no work of their own.
            work = [eqn for eqn in run if eqn.primitive.name not in SCALAR_OPS | SOURCE_OPS]
            if all(eqn.primitive is fill_p and eqn.outvars[0] in path.results for eqn in work):
                continue
            later = {
                *path.results,
                *(var for after in runs[place + 1 :] for eqn in after for var in eqn.uses.vars),
            }
            inputs = Region([], [], run).uses.vars
            outputs = [var for eqn in run for var in eqn.outvars if var in later]
            kind = "loop" if "body" in run[0].params else "ops"
            segments.append(
                Segment(kind, tuple(eqn.label for eqn in work), self._named(inputs), self._named(outputs))
            )
        return tuple(segments)

    def _named(self, variables: Sequence[Var]) -> tuple[str, ...]:
        tensors = (var for var in variables if isinstance(var.aval, TensorType))
        return tuple(f"{self.names.setdefault(var, f'%{len(self.names)}')}: {var.aval}" for var in tensors)


def _group_of_trips(loop: Eqn, rank: int) -> Region:
    """`rank` trips in a row, starting anywhere: only the first can begin the loop, only the last end it."""
    variants = dict(zip(loop.params.get("variant_ranks", ()), loop.params.get("variants", ())))
    body = variants.get(rank, loop.params["body"])
    if rank == 1 or rank in variants or loop.primitive is not loop_p:
        return body
    counter, rewriter = counter_of(body), Rewriter()
    start, begins, ends = (
        fresh_symbol("i", 0, counter.hi),
        fresh_symbol("begins", 0, 1),
        fresh_symbol("ends", 0, 1),
    )

    def suppose(condition: Int, value: Int) -> None:
        terms, constant = al.linear(condition)
        for atom, factor in terms.items():
            if atom.op == "ge":
                rewriter.set_symbol(atom, al.mul(factor, al.sub(value, constant)))

    def group() -> Sequence[Var]:
        carries = carry_params(loop)
        for copy in range(rank):
            suppose(al.ge(0, counter), begins if copy == 0 else 0)
            suppose(al.ge(al.add(counter, 1), loop.params["trips"]), ends if copy == rank - 1 else 0)
            carries = rewriter.inline(body, index_var(al.add(start, copy)), *carries)
        return carries

    return build_region([], group)
