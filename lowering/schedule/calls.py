"""Compiles a stretch of ops that repeats, such as a model's layer, only once.

Tracing inlines every kernel and Python function, so that all transformations see plain ops. This pass finds
the repeats again. Each becomes a closed program, and those that prove identical call one copy of it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jtile.lowering.grid import FREE_OPS
from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.model import CostModel
from jtile.primitives.control.call import Callee, call_p
from jtile.primitives.errors import Error
from jtile.primitives.fingerprint import fingerprint
from jtile.primitives.ir import Eqn, Region, Var, fresh_symbol, new_program, type_symbols
from jtile.primitives.ops.windows import window
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, Symbol
from jtile.primitives.scalars.scalar import scalar_p
from jtile.primitives.types import ScalarType, TensorType

_REPEATS = 3
_LEAST_OPS, _LEAST_HEAVY_OPS = 8, 2  # a shorter stretch gains more by fusing with its neighbours
_LEAST_LAUNCHES = 20  # as a time: less work is better off sharing a kernel with its neighbours
_PERIODS_TRIED = 256
_INT64 = np.dtype(np.int64)

Place = tuple[Eqn, str, int]  # a constant offset: its equation, its param and its axis


def share_repeats(program: Region, model: CostModel, compile_: Callable[[Region, int], Callee]) -> Region:
    work = [eqn for eqn in program.eqns if eqn.primitive.name not in FREE_OPS]
    if sum(map(_is_heavy, work)) < _REPEATS * _LEAST_HEAVY_OPS or any(eqn.hints.fuse for eqn in program.eqns):
        return program
    flow = Dataflow(program)
    flow.free = set(program.eqns).difference(work)
    callees: dict[str, Callee] = {}
    calls: dict[Eqn, tuple[_Stretch, Callee]] = {}
    for run in _repeats(work):
        if sum(map(model.serial_time, run[0])) < _LEAST_LAUNCHES * model.launch_time:
            continue
        closed = _closed([_Stretch(eqns, flow) for eqns in run])
        keys = [fingerprint(body) for _, body in closed]
        counts = Counter(keys)
        for (stretch, body), key in zip(closed, keys):
            if counts[key] > 1:
                callees[key] = callees.get(key) or compile_(body, len(callees))
                calls[stretch.work[-1]] = stretch, callees[key]
    return _with_calls(program, calls) if calls else program


def _is_heavy(eqn: Eqn) -> bool:
    return eqn.primitive.unit == "cube" or "body" in eqn.params


def _repeats(work: Sequence[Eqn]) -> Iterator[list[Sequence[Eqn]]]:
    """Each run of stretches that look alike."""
    kinds: dict[tuple, int] = {}
    looks = [kinds.setdefault((e.label, *(v.aval.shape for v in e.outvars)), len(kinds)) for e in work]
    heavy = [0, *itertools.accumulate(map(_is_heavy, work))]
    start = 0
    while start < len(work):
        ends = range(start + _LEAST_OPS, start + (len(work) - start) // _REPEATS + 1)
        likely = (end for end in ends if looks[end] == looks[start] == looks[2 * end - start])
        for end in itertools.islice(likely, _PERIODS_TRIED):
            starts = range(start, len(work), size := end - start)
            alike = list(itertools.takewhile(lambda at: looks[at : at + size] == looks[start:end], starts))  # noqa: B023
            if len(alike) >= _REPEATS and heavy[end] - heavy[start] >= _LEAST_HEAVY_OPS:
                yield [work[at : at + size] for at in alike]
                start = alike[-1] + size - 1
                break
        start += 1


class _Stretch:
    """Some consecutive ops, with their own copies of the views, constants and scalars that they use."""

    def __init__(self, work: Sequence[Eqn], flow: Dataflow) -> None:
        self.work, self.flow = work, flow
        self.eqns: list[Eqn] = []
        self.inputs: list[Var] = []
        self.symbols: list[Symbol] = []
        self._seen: set[object] = set()
        for eqn in work:
            self._add(eqn)
        self.results = [var for eqn in work for var in eqn.outvars]
        inside = set(work)
        self.needed = {n for n, var in enumerate(self.results) if not flow.consumers(var) <= inside}
        self.offsets: list[Place] = [
            (eqn, name, axis)
            for eqn in Region([], [], self.eqns).walk()
            for name in ("offsets", "indices")
            for axis, offset in enumerate(eqn.params.get(name, ()))
            if isinstance(offset, int)
        ]
        self.outputs: list[Var] = []
        self.varying: list[Place] = []

    def _add(self, eqn: Eqn) -> None:
        pending = [eqn]
        while pending:
            eqn = pending[-1]
            needs: list[Any] = [
                *eqn.uses.vars,
                *sorted(eqn.uses.symbols, key=lambda x: (len(x.name), x.name)),
            ]
            if (item := next((item for item in needs if item not in self._seen), None)) is None:
                self._seen.update(eqn.outvars, eqn.binds)
                self.eqns.append(pending.pop())
            elif (maker := self.flow.makers.get(item)) is not None and maker in self.flow.free:
                pending.append(maker)
            else:
                self._seen.add(item)
                self.symbols.append(item) if isinstance(item, Symbol) else self.inputs.append(item)

    def can_stand_alone(self) -> bool:
        """Whether only tensors of no great size leave it, with boxes that are known before it runs."""
        ends = self.flow.region.invars + self.flow.region.outvars
        largest = max(var.aval.nbytes for var in ends if isinstance(var.aval, TensorType))
        inside = set(self.work)
        return (
            all(isinstance(var.aval, TensorType) and var.aval.nbytes <= largest for var in self.outputs)
            and all(self.flow.consumers(symbol) <= inside for eqn in self.work for symbol in eqn.binds)
            and self.flow.sources(type_symbols(self.outputs)).isdisjoint(inside)
            and type_symbols(self.inputs) <= self._seen
        )

    @property
    def tensors(self) -> list[Var]:
        return [var for var in self.inputs if isinstance(var.aval, TensorType)]

    def program(self, ranges: Sequence[tuple[int, int]]) -> Region:
        """It takes the `symbols`, the `varying` offsets, which lie within `ranges`, and the `tensors`."""
        with new_program() as scope:
            limits = [*((symbol.lo, symbol.hi) for symbol in self.symbols), *ranges]
            scalars = [fresh_symbol("s", *limit) for limit in limits]
            arrays = [Var(var.aval.replace(valid=var.aval.shape)) for var in self.tensors]
            copier = _Copier(dict(zip(self.varying, scalars[len(self.symbols) :])))
            for symbol, scalar in zip(self.symbols, scalars):
                copier.set_symbol(symbol, scalar)
            copier.arrays = dict(zip(self.tensors, arrays))
            copier.outer = set(self.inputs)
            copier.emit_closed(self.eqns)
            results = list(map(copier.var, self.outputs))
        return Region([*(Var(ScalarType(x, _INT64)) for x in scalars), *arrays], results, scope.eqns)

    def arguments(self) -> list[Int]:
        return [*self.symbols, *map(_offset, self.varying)]


def _offset(place: Place) -> int:
    eqn, name, axis = place
    return eqn.params[name][axis]


class _Copier(Rewriter):
    def __init__(self, offsets: dict[Place, Symbol]) -> None:
        super().__init__()
        self.offsets, self.moved = offsets, {eqn for eqn, _, _ in offsets}
        self.arrays: dict[Var, Var] = {}
        self.outer: set[Var] = set()

    def emit_closed(self, eqns: Sequence[Eqn]) -> None:
        """Inputs get their boxes only when they are used, since a box may need what `eqns` read."""
        for eqn in eqns:
            for var in (var for var in eqn.uses.vars if var in self.outer and var not in self.vars):
                type_ = var.aval.with_ints(self.ints(var.aval.ints))
                if var not in self.arrays:
                    self.vars[var] = scalar_p(expr=type_.expr, dtype=type_.dtype, weak=type_.weak)
                elif type_.valid == type_.shape:
                    self.vars[var] = self.arrays[var]
                else:
                    self.vars[var] = window(self.arrays[var], type_.shape, valid=type_.valid)
            self.emit_all([eqn])

    def params(self, eqn: Eqn) -> dict:
        params = super().params(eqn)
        for name in params.keys() & {"offsets", "indices"} if eqn in self.moved else ():
            params[name] = tuple(
                al.settled(self.offsets[place]) if (place := (eqn, name, axis)) in self.offsets else offset
                for axis, offset in enumerate(params[name])
            )
        return params


def _closed(stretches: Sequence[_Stretch]) -> list[tuple[_Stretch, Region]]:
    """Constant offsets that differ, such as the index into a stack of weights, become arguments."""
    usual = Counter(len(stretch.offsets) for stretch in stretches).most_common(1)[0][0]
    stretches = [stretch for stretch in stretches if len(stretch.offsets) == usual]
    columns = zip(*(map(_offset, stretch.offsets) for stretch in stretches))
    ranges = {n: (min(column), max(column)) for n, column in enumerate(columns) if len(set(column)) > 1}
    if any(abs(end) >= 2**31 for ends in ranges.values() for end in ends):
        return []
    needed = sorted(set().union(*(stretch.needed for stretch in stretches)))
    for stretch in stretches:
        stretch.outputs = [stretch.results[n] for n in needed]
        stretch.varying = [stretch.offsets[n] for n in ranges]
    closed = []
    for stretch in filter(_Stretch.can_stand_alone, stretches):
        with contextlib.suppress(Error):  # an op may need a box to be static that no longer is
            closed.append((stretch, stretch.program(list(ranges.values()))))
    return closed


def _with_calls(program: Region, calls: dict[Eqn, tuple[_Stretch, Callee]]) -> Region:
    """Each call stands where its stretch ended. Views of its results wait until then."""
    replaced = {eqn for stretch, _ in calls.values() for eqn in stretch.work}
    eqns: list[Eqn] = []
    waiting: list[Eqn] = []
    unmade: set[object] = set()
    for eqn in program.eqns:
        if eqn in replaced or not unmade.isdisjoint([*eqn.uses.vars, *eqn.uses.symbols]):
            unmade.update(eqn.outvars, eqn.binds)
            waiting += [eqn] * (eqn not in replaced)
        else:
            eqns.append(eqn)
        if eqn in calls:
            stretch, callee = calls[eqn]
            scalars = [Var(ScalarType(x, _INT64)) for x in stretch.arguments()]
            eqns += [Eqn(scalar_p, [], [var], {"expr": var.aval.expr, "dtype": _INT64}) for var in scalars]
            params = {"callee": callee, "boxes": tuple(var.aval.valid for var in stretch.outputs)}
            eqns.append(Eqn(call_p, [*scalars, *stretch.tensors], stretch.outputs, params))
            eqns[-1].line = stretch.work[0].line
            eqns, waiting, unmade = eqns + waiting, [], set()
    return remove_dead_code(Region(program.invars, program.outvars, eqns))
