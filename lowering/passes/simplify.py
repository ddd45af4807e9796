"""Local rewrites, common subexpressions and dead code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jtile.lowering.buffers import carry_params, overwritten
from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.primitives.control.launch import launch_p
from jtile.primitives.control.loop import loop_p
from jtile.primitives.ir import Eqn, Op, Region, Var, current_scope
from jtile.primitives.ops.creation import empty_p, full_p
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.ops.shapes import broadcast_p, reshape_p, transpose_p
from jtile.primitives.ops.windows import assemble_p, copy_p, fill_p, view_p, written_box
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import bounds


def simplify(program: Region, keep_derivatives: bool = False) -> Region:
    return remove_dead_code(_Simplifier(program, keep_derivatives).run(program))


class _Simplifier(Rewriter):
    def __init__(self, program: Region, keep_derivatives: bool) -> None:
        super().__init__()
        self.keep_derivatives = keep_derivatives
        self.made_by: dict[Var, Eqn] = {}
        self.launch: Eqn | None = None  # nothing is shared across a kernel's edge
        self.overwritten = frozenset().union(*map(overwritten, program.all_regions()))
        self.idle: dict[Region, dict[int, Var]] = {}
        self.stable_views: set[Var] = set()  # views of memory that nothing assembles into

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive is launch_p:
            operands, outside = self.operands(eqn), self.made_by
            self.launch, self.made_by = eqn, {}
            results = self.copy(eqn, operands)
            self.launch, self.made_by = None, outside
            return results
        if eqn.primitive is loop_p:
            return self._loop(eqn)
        if eqn.regions or eqn.primitive is copy_p:
            return self.copy(eqn)
        results = self.emit(eqn.primitive, self.operands(eqn), self.params(eqn))
        if eqn.primitive is view_p and results[0] is not self.var(eqn.invars[0]):
            source = self.var(eqn.invars[0])
            if eqn.invars[0] not in self.overwritten or source in self.stable_views:
                self.stable_views.add(results[0])
        return results

    def emit(self, op: Op, operands: Sequence[Var], params: dict[str, Any]) -> list[Var]:
        if (rule := _RULES.get(op)) and (result := rule(self, *operands, **params)) is not None:
            return [result]
        scope = current_scope()
        # `repr` tells 0.0 from -0.0, and 1 from True.
        key = (self.launch, op, *operands, *(repr(x) if isinstance(x, float) else x for x in params.values()))
        if (results := scope.recall(key)) is None:
            results = scope.memo[key] = op.emit(*operands, **params)
            self.made_by.update(dict.fromkeys(results, scope.eqns[-1]))
        return results

    def source(self, var: Var, op: Op) -> Eqn | None:
        eqn = self.made_by.get(var)
        return eqn if eqn and eqn.primitive is op else None

    def _loop(self, eqn: Eqn) -> Sequence[Var]:
        trips, body, init = self.ints(eqn.params["trips"]), eqn.params["body"], self.operands(eqn)
        if bounds(trips)[1] <= 0:
            return init
        idle = {index: var for index, var in enumerate(init) if _hands_on(eqn, index)}
        self.idle[body] = idle
        return [idle.get(index, result) for index, result in enumerate(self.copy(eqn))]

    def inline(self, region: Region, *args: Var) -> list[Var]:
        # A carry that a loop hands on unchanged is its initial value.
        idle = self.idle.get(region, {})
        return super().inline(region, *(idle.get(index - 1, arg) for index, arg in enumerate(args)))


def _hands_on(loop: Eqn, index: int) -> bool:
    """Whether `loop` leaves a carry as it is, if perhaps by way of inner loops."""
    body = loop.params["body"]
    var = body.outvars[index]
    for eqn in reversed(body.eqns):
        if eqn.primitive is loop_p and var in eqn.outvars and _hands_on(eqn, place := eqn.outvars.index(var)):
            var = eqn.invars[place]
    return var is carry_params(loop)[index] and not loop.params["variants"]


def _view(simplifier: _Simplifier, x: Var, **params: Any) -> Var | None:
    type_ = view_p.infer(x.aval, **params)
    if type_ == x.aval and all(offset == 0 for offset in params["offsets"]):
        return x
    if x in simplifier.stable_views and (inner := simplifier.source(x, view_p)):
        offsets = tuple(map(al.add, inner.params["offsets"], params["offsets"]))
        [merged] = simplifier.emit(view_p, inner.invars, {**params, "offsets": offsets, "valid": type_.valid})
        return merged
    if (inner := simplifier.source(x, full_p)) and (x.aval.shape != type_.shape or any(params["offsets"])):
        [tile] = simplifier.emit(full_p, [], {**inner.params, "shape": type_.shape})
        return simplifier.emit(
            view_p, [tile], {**params, "offsets": (0,) * type_.ndim, "valid": type_.valid}
        )[0]
    return None


def _transpose(simplifier: _Simplifier, x: Var, *, axes: tuple[int | None, ...]) -> Var | None:
    if axes == tuple(range(x.aval.ndim)):
        return x
    if simplifier.source(x, full_p):
        return _reshaped(simplifier, x, shape=transpose_p.infer(x.aval, axes=axes).shape)
    if inner := simplifier.source(x, transpose_p):
        composed = tuple(None if axis is None else inner.params["axes"][axis] for axis in axes)
        source = inner.invars[0]
        if transpose_p.infer(source.aval, axes=composed) == transpose_p.infer(x.aval, axes=axes):
            return simplifier.emit(transpose_p, [source], {"axes": composed})[0]
    return _of_empty(simplifier, x, transpose_p, axes=axes)


def _reshaped(simplifier: _Simplifier, x: Var, *, shape: tuple[int, ...]) -> Var | None:
    if shape == x.aval.shape:
        return x
    if inner := simplifier.source(x, full_p):
        return simplifier.emit(full_p, [], {**inner.params, "shape": shape})[0]
    return None


def _broadcast(simplifier: _Simplifier, x: Var, *, shape: tuple[int, ...]) -> Var | None:
    return _of_empty(simplifier, x, broadcast_p, shape=shape) or _reshaped(simplifier, x, shape=shape)


def _of_empty(simplifier: _Simplifier, x: Var, op: Op, **params: Any) -> Var | None:
    if simplifier.source(x, empty_p):
        type_ = op.infer(x.aval, **params)
        return simplifier.emit(
            empty_p, [], {"shape": type_.shape, "dtype": type_.dtype, "valid": type_.valid}
        )[0]
    return None


def _map(simplifier: _Simplifier, *operands: Var, fn: Any) -> Var | None:
    return operands[0] if (fn.is_identity if simplifier.keep_derivatives else fn.keeps_value) else None


def _assemble(_: _Simplifier, dst: Var, src: Var, *, offsets: Any, add: bool) -> Var | None:
    return dst if 0 in written_box(dst.aval, src.aval, offsets) else None


_RULES: dict[Op, Callable[..., Var | None]] = {
    view_p: _view,
    transpose_p: _transpose,
    reshape_p: _reshaped,
    broadcast_p: _broadcast,
    map_p: _map,
    fill_p: lambda _, x, value: x if x.aval.is_full else None,
    assemble_p: _assemble,
}
