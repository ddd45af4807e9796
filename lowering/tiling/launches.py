"""The tiling pass: afterwards all work on tensors lies in launches, with only glue between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jtile.lowering.buffers import origins
from jtile.lowering.grid import SCALAR_OPS, is_independent
from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.lowering.tiling.merge import Group
from jtile.lowering.tiling.model import CostModel, Tiling
from jtile.lowering.tiling.partition import Partition
from jtile.lowering.tiling.prepare import grid_time, prepare, stays_outside
from jtile.lowering.tiling.problem import TileProblem
from jtile.lowering.tiling.split import chunk_by_chunk, partial_p, tile_op
from jtile.lowering.tiling.tile_loops import TileLoops
from jtile.primitives.control.call import call_p
from jtile.primitives.control.launch import build_launch
from jtile.primitives.errors import at_line
from jtile.primitives.hints import using_hints
from jtile.primitives.ir import Eqn, Region, Var, current_scope
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars.scalar import index_var, scalar_p
from jtile.primitives.types import TensorType

_SMALL_BUFFER = 1 << 16  # bytes of a constant that a kernel would rather make than be handed
_ARITHMETIC_OPS = frozenset(
    {"map", "reduce", "scan", "topk", "gather", "scatter", "scatter_into", "matmul", "conv", "partial"}
)


class Plan(NamedTuple):
    """What was decided for a launch."""

    unit: str  # "cube", "vector" or "mixed"
    tiles: tuple[int, ...]  # along each axis of the grid that the compiler made
    threads: int
    time: float  # as the model estimates it
    notes: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]  # its ops, by the group that they came from
    left_to_xla: str | None  # why it is no kernel, if it is not

    def __repr__(self) -> str:
        return self.unit + (f", tiles {self.tiles}" if self.tiles else "")


def form_launches(program: Region, model: CostModel, name: str) -> Region:
    prepared = remove_dead_code(prepare(program, model))
    return _Former(model, name).run(prepared)


def _unit(eqns: Sequence[Eqn]) -> str:
    units = {tile_op(eqn)[0].unit for eqn in eqns if eqn.primitive.name in _ARITHMETIC_OPS}
    if "cube" not in units:
        return "vector"
    return "cube" if len(units) == 1 else "mixed"


class _Former(Rewriter):
    def __init__(self, model: CostModel, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name
        self.free: dict[Var, Eqn] = {}
        self.launches = 0
        self.launch: int | None = None

    def var(self, var: Var) -> Var:
        """Repeats a free op in each kernel that needs it."""
        if var not in self.free:
            return super().var(var)
        scope, eqn = current_scope(), self.free[var]
        if (made := scope.recall((self.launch, var))) is None:
            with at_line(eqn.line), using_hints(eqn.hints):
                made = scope.memo[self.launch, var] = self.copy(eqn)[0]
        return made

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive is partial_p:  # it shares a `fuse` scope's kernel, which cannot be tiled
            return [chunk_by_chunk(self.operands(eqn), **eqn.params)]
        return self.copy(eqn)

    def inline(self, region: Region, *args: Var) -> list[Var]:
        if self.launch is not None:
            return super().inline(region, *args)
        self.bind(region, args)
        partition = Partition(region, self.model)
        self.free.update({eqn.outvars[0]: eqn for eqn in partition.flow.free})
        serial: list[Group] = []
        for group in (group for group in partition.groups if group.ops):
            if (emit := self._own_step(group, partition)) is None:
                serial.append(group)
                continue
            self._serial(serial, partition)
            serial = []
            with at_line(group.ops[0].line), using_hints(group.ops[0].hints):
                emit()
        self._serial(serial, partition)
        return [self.var(var) for var in region.outvars]

    def _own_step(self, group: Group, partition: Partition) -> Callable[[], None] | None:
        """How to emit a group that runs in parallel or holds kernels; `None` if one worker will do it."""
        work = [eqn for eqn in group.ops if eqn.primitive.name not in SCALAR_OPS]
        if len(work) == 1 and (work[0].primitive is call_p or stays_outside(work[0], self.model)):
            return lambda: self.emit_all(group.ops)
        if self.model.leaves_to_xla(group.ops) and all(eqn.primitive is not partial_p for eqn in work):
            return lambda: self._serial([group], partition)
        if len(work) == 1 and is_independent(work[0]):
            return lambda: self._parallel_loop(group, work[0])
        if (tiled := partition.tiling(group)) and tiled[1].tiles != tiled[0].sizes:
            return lambda: self._tiled(group, *tiled)
        return None

    def _launch(self, groups: Sequence[Group], buffers: Sequence[Var], body: Any, **plan: Any) -> list[Var]:
        eqns = [eqn for group in groups for eqn in Region([], [], group.ops).walk()]
        parts = tuple(tuple(eqn.label for eqn in part.ops) for group in groups for part in group.origins)
        if "tiles" not in plan:
            ignored = any(eqn.hints.vec or eqn.hints.cube for eqn in eqns)
            plan.update(
                tiles=(), notes=("tile sizes do not apply: these ops already run as one tile",) * ignored
            )
        plan["notes"] += tuple(dict.fromkeys(note for eqn in eqns for note in self.model.adjusted_hints(eqn)))
        plan["left_to_xla"] = self.model.leaves_to_xla([eqn for group in groups for eqn in group.ops])
        self.launch = self.launches = self.launches + 1
        results = build_launch(
            buffers, body, name=f"{self.name}_{self.launch}", plan=Plan(_unit(eqns), groups=parts, **plan)
        )
        self.launch = None
        return results

    def _tiled(self, group: Group, problem: TileProblem, tiling: Tiling) -> None:
        loops = TileLoops(problem, tiling, self)
        used = tuple(tile for tile, size in zip(tiling.tiles, problem.sizes) if tile < size)
        plan = {"tiles": used, "threads": tiling.threads, "time": tiling.time, "notes": tiling.notes}
        results = self._launch([group], loops.buffers(), lambda *buffers: loops.emit(buffers), **plan)
        self.vars.update(zip(problem.outputs, results))

    def _parallel_loop(self, group: Group, loop: Eqn) -> None:
        place = group.ops.index(loop)
        self.emit_all(group.ops[:place])
        threads, time = grid_time(loop, self.model)
        loops = (eqn for eqn in Region([], [], [loop]).walk() if eqn.regions and "body" in eqn.params)
        is_known = all(isinstance(eqn.params.get("trips"), int) for eqn in loops)
        if not isinstance(loop.params["trips"], int) or (
            threads > 1 and not is_known
        ):  # it may be far longer
            threads = self.model.workers

        def body(*buffers: Var) -> list[Var]:
            return self.copy(loop, buffers)

        self.define(loop, self._launch([group], self.operands(loop), body, threads=threads, time=time))
        self.emit_all(group.ops[place + 1 :])

    def _serial(self, groups: Sequence[Group], partition: Partition) -> None:
        """Emits neighbouring groups that one worker does as a single kernel."""
        eqns = [eqn for group in groups for eqn in group.ops]
        if all(eqn.primitive.name in SCALAR_OPS for eqn in eqns):
            return self.emit_all(eqns)
        flow, inside, needed = partition.flow, set(eqns), partition.flow.outputs(eqns)
        outputs = [var for var in needed if isinstance(var.aval, TensorType)]
        scalars = [var for var in needed if var not in outputs]
        bound = (symbol for eqn in eqns for symbol in sorted(eqn.binds, key=lambda symbol: symbol.order))
        symbols = [symbol for symbol in bound if not flow.consumers(symbol) <= inside]
        in_place: dict[Var, Var] = {}
        for var, origin in zip(outputs, origins(eqns, outputs)):
            made_here = flow.makers.get(origin) in inside or flow.sources([origin]) & inside
            if not made_here and not (origin in self.free and origin.aval.nbytes <= _SMALL_BUFFER):
                in_place.setdefault(origin, var)
        outputs = list(dict.fromkeys([*in_place.values(), *outputs]))
        buffers = list(map(self.var, in_place))

        def body(*params: Var) -> list[Var]:
            self._stand_in(in_place, params)
            self.emit_all(eqns)
            exported = [index_var(self.ints(symbol)) for symbol in symbols]
            return [*map(self.var, outputs), *exported]

        results = self._launch(groups, buffers, body, threads=1, time=sum(map(partition.duration, groups)))
        self._stand_in(in_place, buffers)
        self.vars.update(zip(outputs, results))
        for symbol, result in zip(symbols, results[len(outputs) :]):
            self.set_symbol(symbol, result.aval.expr)
        for var in scalars:
            self.vars[var] = scalar_p(expr=self.ints(var.aval.expr), dtype=var.aval.dtype)

    def _stand_in(self, variables: Iterable[Var], replacements: Sequence[Var]) -> None:
        for var, replacement in zip(variables, replacements):
            self.vars[var] = current_scope().memo[self.launch, var] = replacement
