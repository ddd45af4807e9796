"""The reverse rules of conditions and loops, and users' own rules."""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.buffers import carry_params
from jtile.lowering.passes.accesses import Opaque, carry_accesses
from jtile.lowering.passes.parallel import Dependent, is_shared
from jtile.lowering.transforms.activity import mark_active
from jtile.lowering.transforms.boxes import cast, filled, padded
from jtile.lowering.transforms.elementwise import pullback
from jtile.lowering.transforms.reverse.sweep import Sweep, wider
from jtile.lowering.transforms.reverse.tape import run_backward
from jtile.primitives.control.cond import cond_p
from jtile.primitives.control.gradient import rule_of
from jtile.primitives.control.loop import build_loop, loop_body
from jtile.primitives.control.while_loop import region_over, while_p
from jtile.primitives.ir import Eqn, Region, Scope, Var, current_scope, entered
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.scalar import index_var, narrowed
from jtile.primitives.tensor import Tensor


def _sinks(sweep: Sweep, regions: Sequence[Region]) -> list[Var]:
    """The active variables that `regions` use from around them."""
    return list(dict.fromkeys(var for region in regions for var in region.uses.vars if var in sweep.active))


def cond(sweep: Sweep, eqn: Eqn, *cotangents: Tensor | None) -> None:
    pred, parent, sinks = eqn.params["pred"], current_scope(), _sinks(sweep, eqn.regions)
    before = {var: sweep.cotangents[var] for var in sinks if var in sweep.cotangents}
    scopes = [Scope(parent, parent.facts.assuming(pred, holds)) for holds in (False, True)]
    sweeps = [sweep.nested(dict(before)) for _ in scopes]
    for scope, inner, branch in zip(scopes, sweeps, eqn.regions):
        with entered(scope):
            inner.through(branch, [], [None if x is None else x.ir for x in cotangents])
    on_false, on_true = (inner.cotangents for inner in sweeps)
    changed = [var for var in sinks if on_false.get(var) is not on_true.get(var)]
    sweep.cotangents.update({var: on_true[var] for var in sinks if var in on_true and var not in changed})
    dtypes = [wider(*(inner.cotangents.get(var, var).aval.dtype for inner in sweeps)) for var in changed]
    branches = []
    for scope, inner in zip(scopes, sweeps):
        with entered(scope):
            results = [inner.total(var, dtype).ir for var, dtype in zip(changed, dtypes)]
        branches.append(Region([], results, scope.eqns))
    sweep.cotangents.update(zip(changed, cond_p(pred=pred, branches=tuple(branches))))


def loop(sweep: Sweep, eqn: Eqn, *cotangents: Tensor | None) -> None:
    """A loop that carries the cotangents of the carries, and adds to those of what its body captures."""
    body, trips, count = eqn.params["body"], eqn.params["trips"], len(eqn.invars)
    moving = [
        index
        for index, param in enumerate(carry_params(eqn))
        if param in sweep.active and (cotangents[index] is not None or _is_read(eqn, index))
    ]
    kinds = {index: _kind(eqn, index) for index in moving}
    sinks = _sinks(sweep, [body])
    start = [_carried(cotangents[index], eqn.outvars[index]) for index in moving]
    start += [sweep.accumulator(var).ir for var in sinks]

    def trip(counter: Var, *args: Var) -> list[Var]:
        carries, state = args[:count], args[count:]
        inner = sweep.nested(dict(zip(sinks, state[len(moving) :])))
        inner.captured = sweep.captured.union(sinks)
        for index in moving:
            sweep.active.add(carries[index])
            init = eqn.invars[index]
            if kinds[index] == "separate" and (init not in sweep.active or init in sweep.blank):
                sweep.blank.add(carries[index])
        given = dict(zip(moving, state))
        results = inner.through(body, [counter, *carries], [given.get(index) for index in range(count)])
        pulled = [inner.total(carries[index], given[index].aval.dtype).ir for index in moving]
        return [*results, *pulled, *(inner.cotangents[var] for var in sinks)]

    # Takes the counter, the carries and the cotangents, and gives the next carries and earlier cotangents.
    both = loop_body(trips, [*eqn.invars, *start], trip)
    if "ordered" in kinds.values():
        final = run_backward(eqn, both, start)
    else:  # the trips commute, so they can run forward again with no tape
        options = {name: eqn.params[name] for name in ("ranks", "name")}
        final = build_loop(
            trips,
            [*eqn.invars, *start],
            lambda n, *args: Rewriter().inline(both, index_var(n), *args),
            **options,
        )[count:]
    idle = [param is result for param, result in zip(both.invars[1 + count :], both.outvars[count:])]
    for var, total, untouched in zip(sinks, final[len(moving) :], idle[len(moving) :]):
        if not untouched:
            sweep.cotangents[var] = total
    for index, total in zip(moving, final):
        sweep.add(eqn.invars[index], Tensor(total))


def _is_read(loop: Eqn, index: int) -> bool:
    try:
        return any(access.kind == "read" for access in carry_accesses(loop, index))
    except Opaque:
        return True


def _kind(loop: Eqn, index: int) -> str:
    """How the trips of a loop treat a carry."""
    try:
        if not is_shared(loop, index):
            return "separate"
    except (Opaque, Dependent):
        return "ordered"
    sums = [access.eqn.params["fn"] for access in carry_accesses(loop, index) if "fn" in access.eqn.params]
    derivatives = [pullback(fn, place) for fn in sums for place in range(2)]  # it may have a rule of its own
    return "added to" if all(one and one.fn.keeps_value for one in derivatives) else "ordered"


def _carried(cotangent: Tensor | None, carry: Var) -> Var:
    if cotangent is None:
        return filled(carry.aval).ir
    return padded(cotangent, carry.aval.valid).ir


def while_loop(sweep: Sweep, eqn: Eqn, *cotangents: Tensor | None) -> None:
    """Counts the trips, and is then a counted loop."""
    body, init = eqn.params["body"], [index_var(0), *eqn.invars]

    def counting(count: Var, *carries: Var) -> list[Var]:
        return [index_var(al.add(count.aval.expr, 1)), *Rewriter().inline(body, *carries)]

    test = region_over(init, lambda _, *carries: Rewriter().inline(eqn.params["test"], *carries))
    trips = narrowed(while_p(*init, test=test, body=region_over(init, counting))[0].aval.expr)
    build_loop(trips, eqn.invars, lambda _, *carries: Rewriter().inline(body, *carries))
    counted = current_scope().eqns[-1]
    mark_active([counted], sweep.active)
    loop(sweep, counted, *cotangents)


def gradient(sweep: Sweep, eqn: Eqn, *cotangents: Tensor | None) -> None:
    backward, inputs = rule_of(eqn)
    given = [cast(Tensor(_carried(x, var)), var.aval.dtype).ir for x, var in zip(cotangents, eqn.outvars)]
    for var, term in zip(inputs, Rewriter().inline(backward, *given)):
        sweep.add(var, Tensor(term))
