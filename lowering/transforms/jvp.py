"""Forward-mode derivatives. A tangent has the type and the box of its variable."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jtile.lowering.buffers import carry_params
from jtile.lowering.transforms.activity import active_operands, mark_active
from jtile.lowering.transforms.boxes import cast, cut, filled
from jtile.lowering.transforms.elementwise import extremes, pushforward
from jtile.lowering.transforms.programs import build_program, cached, types_of
from jtile.lowering.transforms.residuals import Linearisation, reusing
from jtile.lowering.transforms.reverse.rules import RULES
from jtile.lowering.transforms.reverse.sweep import Sweep
from jtile.primitives.control.cond import build_cond, cond_p
from jtile.primitives.control.gradient import gradient_p, rule_of
from jtile.primitives.control.loop import build_loop, loop_p
from jtile.primitives.control.while_loop import region_over, while_p
from jtile.primitives.ir import Eqn, Region, Var, current_scope
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops import reductions
from jtile.primitives.ops.gather import take_along_axis
from jtile.primitives.ops.shapes import broadcast_to
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars.scalar import index_var
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import is_float, replaced


@cached
def jvp_program(linear: Linearisation) -> Region:
    """From the tangents of the parameters in `wrt`, those of the results that move."""
    program, known = linear.program, linear.known_types
    inputs = list(itertools.compress(program.invars, linear.wrt))
    forward = _Forward(set(inputs))
    mark_active(program.eqns, forward.active)

    def body(*params: Var) -> list[Var]:
        forward.tangents.update(zip(inputs, params[len(known) :]))
        forward.inline(program, *params[: len(program.invars)])
        return [forward.tangent(var) for var in itertools.compress(program.outvars, linear.moving)]

    return reusing(build_program([*known, *types_of(inputs)], body), linear, forward.vars)


class _Forward(Rewriter):
    def __init__(self, active: set[Var]) -> None:
        super().__init__()
        self.active = active
        self.tangents: dict[Var, Var] = {}

    def tangent(self, var: Var) -> Var:
        return self.tangents[var] if var in self.active else filled(self.var(var).aval).ir

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        moving = [var in self.active for var in eqn.outvars]
        if not any(moving):
            return self.copy(eqn)
        if eqn.regions:
            both = _CONTROL_RULES[eqn.primitive](self, eqn, moving)
            results, tangents = both[: len(moving)], both[len(moving) :]
        else:
            results = self.copy(eqn)
            changes = {place: self.tangents[eqn.invars[place]] for place in active_operands(eqn, self.active)}
            tangent = TANGENT_RULES[eqn.primitive.name](
                eqn.primitive, changes, self.operands(eqn), results, self.params(eqn)
            )
            tangents = [cut(broadcast_to(tangent, results[0].aval.shape), results[0].aval.valid).ir]
        self.tangents.update(zip(itertools.compress(eqn.outvars, moving), tangents, strict=True))
        return results

    def with_tangents(self, variables: Sequence[Var], moving: Sequence[bool]) -> list[Var]:
        return [*map(self.var, variables), *map(self.tangent, itertools.compress(variables, moving))]

    def region(self, region: Region, moving: Sequence[bool], *args: Var) -> list[Var]:
        self.inline(region, *args)
        return self.with_tangents(region.outvars, moving)

    def trip(
        self, loop: Eqn, moving: Sequence[bool], counter: Sequence[Var], carries: Sequence[Var]
    ) -> list[Var]:
        self.tangents.update(zip(itertools.compress(carry_params(loop), moving), carries[len(moving) :]))
        return self.region(loop.params["body"], moving, *counter, *carries[: len(moving)])


def _cond(forward: _Forward, eqn: Eqn, moving: list[bool]) -> list[Var]:
    on_false, on_true = (functools.partial(forward.region, branch, moving) for branch in eqn.regions)
    return build_cond(forward.ints(eqn.params["pred"]), on_true, on_false)


def _loop(forward: _Forward, eqn: Eqn, moving: list[bool]) -> list[Var]:
    return build_loop(
        forward.ints(eqn.params["trips"]),
        forward.with_tangents(eqn.invars, moving),
        lambda counter, *carries: forward.trip(eqn, moving, [index_var(counter)], carries),
        **{name: eqn.params[name] for name in ("ranks", "parallel", "reason", "name")},
    )


def _while(forward: _Forward, eqn: Eqn, moving: list[bool]) -> list[Var]:
    init = forward.with_tangents(eqn.invars, moving)
    test = region_over(init, lambda *carries: forward.inline(eqn.params["test"], *carries[: len(moving)]))
    return while_p(
        *init, test=test, body=region_over(init, lambda *args: forward.trip(eqn, moving, [], args))
    )


def _gradient(forward: _Forward, eqn: Eqn, moving: list[bool]) -> list[Var]:
    """A user's rule is linear in the cotangents, so pulling tangents back through it transposes it."""
    results = forward.copy(eqn)
    backward, _ = rule_of(current_scope().eqns[-1])
    zeros = [filled(var.aval).ir for var in results]
    sweep = Sweep(RULES, set(zeros))
    sweep.through(backward, zeros, [forward.tangents.get(var) for var in rule_of(eqn)[1]])
    return [*results, *(cast(sweep.total(var), var.aval.dtype).ir for var in zeros)]


_CONTROL_RULES = {cond_p: _cond, loop_p: _loop, while_p: _while, gradient_p: _gradient}

# A rule takes the op, the tangents of its active operands by place, its operands, results and params.
Changes = dict[int, Var]


def _linear(op: Any, changes: Changes, operands: list[Var], _: list[Var], params: dict) -> Tensor:
    """An op that is linear in all its floats together."""
    if params.get("add") and list(changes) == [0]:
        return Tensor(changes[0])
    tangents = [
        changes.get(place) or (filled(var.aval).ir if is_float(var.aval.dtype) else var)
        for place, var in enumerate(operands)
    ]
    return Tensor(op(*tangents, **params))


def _bilinear(op: Any, changes: Changes, operands: list[Var], _: list[Var], params: dict) -> Tensor:
    terms = [op(*replaced(operands, place, x), **params) for place, x in changes.items()]
    return functools.reduce(ew.add, map(Tensor, terms))


def _map(_: Any, changes: Changes, operands: list[Var], results: list[Var], params: dict) -> Tensor:
    derivative = pushforward(params["fn"], tuple(changes))
    if derivative is None:
        return filled(results[0].aval)
    return derivative(list(map(Tensor, changes.values())), operands, results[0])


def _reduce(op: Any, changes: Changes, operands: list[Var], results: list[Var], params: dict) -> Tensor:
    if params["kind"] == "sum":
        return _linear(op, changes, operands, results, params)
    hit, share = extremes(Tensor(operands[0]), Tensor(results[0]), params["axes"])
    return reductions.sum(ew.where(hit, Tensor(changes[0]), 0), params["axes"], keepdims=True) * share


def _topk(_: Any, changes: Changes, __: list[Var], results: list[Var], ___: dict) -> Tensor:
    return take_along_axis(Tensor(changes[0]), Tensor(results[1]))


_LINEAR_OPS = (
    *("view", "assemble", "fill", "copy", "transpose", "reshape", "broadcast", "stride", "unpack"),
    *("gather", "scatter", "scan"),
)
TANGENT_RULES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_LINEAR_OPS, _linear),
    "matmul": _bilinear,
    "conv": _bilinear,
    "map": _map,
    "reduce": _reduce,
    "topk": _topk,
}
