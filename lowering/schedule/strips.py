"""Computes a tensor that is far larger than its operands a strip at a time, so that it is never whole.

    s = matmul q[T, 64] kᵀ[64, T]              loop over strips of 256 rows:
    p = softmax s                        →         s = matmul q[strip] kᵀ
    o = matmul p v                                 o[strip] = matmul (softmax s) v

An op that sums over the strips' axis, as `pᵀ @ g` does, adds each strip's share to its result. This
pass asks nothing of the cost model, so memory is bounded on every target.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jtile.lowering.tiling.dataflow import Dataflow
from jtile.primitives.control.loop import build_loop
from jtile.primitives.errors import at_line
from jtile.primitives.hints import using_hints
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.creation import empty_like, uniform_like
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.ops.reductions import reduce_p
from jtile.primitives.ops.shapes import broadcast_p, transpose_p
from jtile.primitives.ops.windows import assemble_p, fill_p, view_p, window
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, bounds
from jtile.primitives.types import TensorType, along, replaced

_LARGE = 4 << 20  # bytes; a smaller tensor is no burden
_STRIP, _VECTOR_STRIP = 1 << 20, 32 << 10  # bytes
_GROWTH = 8  # how many times its largest operand an oversized result is
_MOST_ROWS, _FEW_ROWS, _LEAST_ROWS = 256, 32, 8


class Strips(NamedTuple):
    """Ops that run together, and the axis along which each of their results is cut."""

    eqns: list[Eqn]
    axes: dict[Var, int]  # a result that is not here is a sum over the strips
    rows: int


def oversized(eqns: Sequence[Eqn]) -> set[Var]:
    """The large results that are many times their operands' size, and what is computed from all of one."""
    found: set[Var] = set()
    for eqn in eqns:
        if eqn.primitive.follows is None or eqn.outvars[0].aval.nbytes <= _LARGE:
            continue
        size = eqn.outvars[0].aval.size
        grows = eqn.primitive.name in ("matmul", "map") and all(
            size > _GROWTH * x.aval.size for x in eqn.invars
        )
        if grows or any(x in found and _GROWTH * size > x.aval.size for x in eqn.invars):
            found.update(eqn.outvars)
    return found


def cut_into_strips(program: Region, workers: int) -> Region:
    plans = {region: found for region in program.all_regions() if (found := _plans(region, workers))}
    return _Cutter(plans).run(program) if plans else program


def _plans(region: Region, workers: int) -> list[Strips]:
    large, flow, plans = oversized(region.eqns), Dataflow(region), []
    taken: set[Eqn] = set()
    for var in (var for eqn in region.eqns for var in eqn.outvars if var in large):
        if flow.makers[var] in taken:
            continue
        eqns = _around(var, large, flow)
        is_own = taken.isdisjoint(eqns) and all(eqn.primitive.follows for eqn in eqns)
        taken.update(eqns)
        if not is_own or any(x in large or x.aval.size >= var.aval.size for x in flow.outputs(eqns)):
            continue
        options = [axes for axis in range(var.aval.ndim) if (axes := _cut_along(var, axis, eqns, flow))]
        if options:
            # Few sums over strips are best, and then many strips.
            axes = max(options, key=lambda axes: (len(axes), var.aval.shape[axes[var]], -axes[var]))
            plans.append(Strips(eqns, axes, _rows(eqns, axes, large, workers)))
    return plans


def _around(start: Var, large: set[Var], flow: Dataflow) -> list[Eqn]:
    """The ops that touch `start` or a `large` tensor next to it, with all that lie between two of them."""
    members: set[Eqn] = set()
    pending = [start]
    while pending:
        var = pending.pop()
        for eqn in {flow.makers[var], *filter(None, flow.users[var])} - members:
            members.add(eqn)
            pending += large.intersection((*eqn.invars, *eqn.outvars))
        if not pending:
            between = flow.between(members) - members
            members |= between
            pending += [var for eqn in between for var in large.intersection((*eqn.invars, *eqn.outvars))]
    return sorted(members, key=flow.order.__getitem__)


def _follows(eqn: Eqn) -> Sequence[Sequence[int | None]]:
    assert eqn.primitive.follows is not None
    # A strip can shift the limits of a view, so only its offsets and sizes stand in the way.
    unlimited = {"valid": (None,) * len(eqn.params["valid"])} if eqn.primitive is view_p else {}
    return eqn.primitive.follows(*(var.aval for var in eqn.invars), **{**eqn.params, **unlimited})


def _operand_axes(eqn: Eqn, axes: dict[Var, int]) -> list[int | None]:
    """The axis along which each operand is cut; `None` if a strip needs all of it."""
    if (cut := axes.get(eqn.outvars[0])) is not None:
        return [list(follows).index(cut) if cut in follows else None for follows in _follows(eqn)]
    if eqn.primitive is matmul_p:
        return [eqn.invars[0].aval.ndim - 1, eqn.invars[0].aval.ndim - 2]
    return [axes.get(var) for var in eqn.invars]


def _cut_along(start: Var, axis: int, eqns: list[Eqn], flow: Dataflow) -> dict[Var, int] | None:
    """The axis of each result that moves with `axis` of `start`; `None` if some op needs that whole."""
    axes, members = {start: axis}, set(eqns)
    made = {var for eqn in eqns for var in eqn.outvars}
    sums: set[Eqn] = set()
    known = 0
    while known < (known := len(axes) + len(sums)):
        for eqn in eqns:
            for var, follows in zip(eqn.invars, _follows(eqn)):
                if var in axes and (moved := follows[axes[var]]) is not None:
                    axes.update({result: moved for result in eqn.outvars if result not in axes})
                elif var in axes:
                    sums.add(eqn)
            if eqn in sums or eqn.outvars[0] in axes:
                cuts = zip(eqn.invars, _operand_axes(eqn, axes))
                axes.update({var: cut for var, cut in cuts if var in made - axes.keys() and cut is not None})

    def is_sound(eqn: Eqn) -> bool:
        cuts = list(zip(eqn.invars, _operand_axes(eqn, axes)))
        if not all(cut is not None and axes.get(var) == cut for var, cut in cuts if var in made):
            return False
        if eqn not in sums:
            return eqn.outvars[0] in axes and (
                eqn.primitive is broadcast_p or any(c is not None for _, c in cuts)
            )
        adds = eqn.primitive is matmul_p or (eqn.primitive is reduce_p and eqn.params["kind"] == "sum")
        return adds and eqn.outvars[0] not in axes and members.isdisjoint(flow.users[eqn.outvars[0]])

    return axes if start.aval.shape[axis] > 1 and all(map(is_sound, eqns)) else None


def _rows(eqns: list[Eqn], axes: dict[Var, int], large: set[Var], workers: int) -> int:
    """A strip may take a part of what its operands do, since each strip reads those that are not cut."""
    widest = max((var for var in axes if var in large), key=lambda var: var.aval.nbytes)
    length = widest.aval.shape[axes[widest]]
    if all(
        eqn.primitive is not matmul_p for eqn in eqns
    ):  # nothing gains from more rows than the cache holds
        return max(_VECTOR_STRIP * length // widest.aval.nbytes, 1)
    operands = (var.aval for eqn in eqns for var in eqn.invars if _GROWTH * var.aval.size < widest.aval.size)
    budget = max(_STRIP, *(type_.nbytes // 4 for type_ in operands))
    rows = min(_MOST_ROWS, budget * length // widest.aval.nbytes, max(length // (4 * workers), _FEW_ROWS))
    return 1 << max(rows, min(_LEAST_ROWS, length // _LEAST_ROWS), 1).bit_length() - 1


def _final_write(plan: Strips, flow: Dataflow) -> list[Eqn]:
    """The `assemble` that is the result's only use, after a transpose if need be, for each strip to do.

    The loop over strips can then join the grid of a parallel loop around it.
    """
    outputs, steps = flow.outputs(plan.eqns), list[Eqn]()
    if len(outputs) != 1 or (var := outputs[0]) not in plan.axes:
        return []
    while len(users := flow.users[var]) == 1 and (eqn := users[0]) and eqn.invars[-1:] == [var]:
        steps.append(eqn)
        if eqn.primitive is assemble_p:
            is_placed = all(
                bounds(offset)[0] >= 0 for offset in eqn.params["offsets"]
            )  # or it writes nothing
            is_apart = flow.between([*plan.eqns, *steps]) == {*plan.eqns, *steps}
            is_old = eqn.invars[0] is not var and eqn.invars[0] in flow.region.invars
            return steps if is_placed and is_apart and is_old else []
        if eqn.primitive is not transpose_p or len(steps) > 1:
            break
        var = eqn.outvars[0]
    return []


class _Cutter(Rewriter):
    def __init__(self, plans: dict[Region, list[Strips]]) -> None:
        super().__init__()
        self.plans = plans

    def inline(self, region: Region, *args: Var) -> list[Var]:
        if region not in self.plans:
            return super().inline(region, *args)
        self.bind(region, args)
        flow, plans = Dataflow(region), {plan.eqns[0]: plan for plan in self.plans[region]}
        for eqns in flow.in_order([[*plan.eqns, *_final_write(plan, flow)] for plan in plans.values()]):
            if (plan := plans.get(eqns[0])) and len(eqns) > 1:
                with at_line(eqns[0].line):
                    self._loop(plan, flow.outputs(plan.eqns), eqns[len(plan.eqns) :])
            else:
                self.emit_all(eqns)
        return [self.var(var) for var in region.outvars]

    def _loop(self, plan: Strips, outputs: list[Var], write: Sequence[Eqn]) -> None:
        types = {
            var: var.aval.with_ints(self.ints(var.aval.valid)) for eqn in plan.eqns for var in eqn.outvars
        }

        def within(var: Var, parts: dict[Var, Var], first: Int) -> Var:
            """The last strip may overhang the result, and a larger array would not clip it."""
            left = al.sub(types[var].valid[axis := plan.axes[var]], first)
            return window(parts[var], parts[var].aval.shape, valid=along(var.aval.ndim, axis, left, None))

        def strip(number: Int, *buffers: Var) -> list[Var]:
            first = al.mul(number, plan.rows)
            parts: dict[Var, Var] = {}
            for eqn in plan.eqns:
                with at_line(eqn.line), using_hints(eqn.hints):
                    parts.update(zip(eqn.outvars, self._strip_of(eqn, plan, first, parts, types)))
            if write:
                return self._write(
                    write, buffers[0], within(outputs[0], parts, first), plan.axes[outputs[0]], first
                )
            return [
                assemble_p(
                    buffer,
                    parts[var],
                    offsets=along(var.aval.ndim, plan.axes.get(var, -1), first),
                    add=var not in plan.axes,
                )
                for var, buffer in zip(outputs, buffers)
            ]

        length = al.maximum(*(types[var].valid[axis] for var, axis in plan.axes.items()))
        if write:
            results, init = write[-1].outvars, [self.var(write[-1].invars[0])]
        else:
            results = outputs
            init = [
                empty_like(types[var]) if var in plan.axes else uniform_like(types[var], 0) for var in outputs
            ]
        self.vars.update(zip(results, build_loop(al.cdiv(length, plan.rows), init, strip, name="strips")))

    def _write(self, steps: Sequence[Eqn], buffer: Var, part: Var, axis: int, first: Int) -> list[Var]:
        for eqn in steps[:-1]:
            [part], axis = self.copy(eqn, [part]), eqn.params["axes"].index(axis)
        offsets = self.ints(steps[-1].params["offsets"])
        return self.copy(
            steps[-1], [buffer, part], offsets=replaced(offsets, axis, al.add(offsets[axis], first))
        )

    def _strip_of(
        self, eqn: Eqn, plan: Strips, first: Int, parts: dict[Var, Var], types: dict[Var, TensorType]
    ) -> list[Var]:
        def operand(var: Var, axis: int | None) -> Var:
            if var in parts or axis is None:
                return parts.get(var) or self.var(var)
            shape = replaced(var.aval.shape, axis, plan.rows)
            return window(self.var(var), shape, along(len(shape), axis, first))

        params, axis = self.params(eqn), plan.axes.get(eqn.outvars[0])
        if axis is not None and "shape" in params:
            params["shape"] = replaced(params["shape"], axis, plan.rows)
        if axis is not None and eqn.primitive is view_p and (limit := params["valid"][axis]) is not None:
            params["valid"] = replaced(params["valid"], axis, al.sub(limit, first))
        results = eqn.primitive.emit(*map(operand, eqn.invars, _operand_axes(eqn, plan.axes)), **params)
        if axis is None or eqn.primitive not in (broadcast_p, fill_p):
            return results
        # These make the whole strip valid, even where the last one overhangs.
        [result], left = results, al.sub(types[eqn.outvars[0]].valid[axis], first)
        return [window(result, result.aval.shape, valid=along(result.aval.ndim, axis, left, None))]
