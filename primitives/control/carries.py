"""The carry rules: a carry's type and box are settled before the first trip."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jtile.primitives.control.cond import require_one_type
from jtile.primitives.control.values import adopt_type, from_var, to_var
from jtile.primitives.errors import BoxError, ShapeError
from jtile.primitives.ir import Eqn, Region, Var, current_scope, fresh_scalar
from jtile.primitives.ops.windows import read_p, view_p, window
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, symbols_of
from jtile.primitives.signs.records import record_carries
from jtile.primitives.tensor import BOXES_READ
from jtile.primitives.types import ScalarType, Type

_ROUNDS = 32

# Builds a loop's bodies for the given initial carries. With a rewriter it copies earlier bodies
# instead of calling the user's Python again.
BuildBodies = Callable[[Sequence[Var], tuple[Rewriter, Sequence[Region]] | None], list[Region]]


def carry_types(init: Sequence[Type]) -> list[Type]:
    return [
        fresh_scalar("c", type_.dtype, type_.weak) if isinstance(type_, ScalarType) else type_
        for type_ in init
    ]


def call_body(
    body: Callable[[Any], Any], tree: Any, init: Sequence[Var], carries: Sequence[Var]
) -> list[Var]:
    """Runs a user's body on the pytree of `carries`, and flattens what it returns."""
    leaves, returned = jax.tree.flatten(body(jax.tree.unflatten(tree, map(from_var, carries))))
    if returned != tree:
        raise ShapeError(f"a loop's body must return its carry, {tree}, but it returns {returned}")
    results = [adopt_type(to_var(leaf), carry) for leaf, carry in zip(leaves, carries)]
    record_carries(init, carries, results)
    return results


def settle(init: Sequence[Var], build: BuildBodies) -> tuple[Sequence[Var], list[Region]]:
    """Initial carries and bodies such that every body keeps each carry's type and covers its box."""
    bodies = build(init, None)
    for _ in range(_ROUNDS):
        promoted = [
            functools.reduce(_promoted, column) for column in zip(init, *(body.outvars for body in bodies))
        ]
        if promoted != list(init):
            init, bodies = promoted, build(promoted, None)
            continue
        for body in bodies:
            require_one_type("a loop's initial carry and its body's result", init, body.outvars)
        rewriter = _Hoister()
        cut = [_cut(var, index, bodies) for index, var in enumerate(init)]
        if cut == list(init):
            if not (lost := _first_lost(init, bodies)):
                return init, bodies
            if not rewriter.hoist_reads(bodies):
                raise _changing_box(*lost)
        init, bodies = cut, _copies(cut, bodies, rewriter, build) or build(cut, None)
    raise BoxError(
        "the valid box of a loop's carry shrinks on every trip; use `jt.fill` on the body's result"
    )


def _copies(
    init: Sequence[Var], bodies: Sequence[Region], rewriter: _Hoister, build: BuildBodies
) -> list[Region] | None:
    """`bodies` for carries with smaller boxes, unless the Python might trace something else for those."""
    if any("body" in eqn.params for body in bodies for eqn in body.walk()):  # inner carries settle anew
        return None
    try:
        copies = build(init, (rewriter, bodies))
    except BoxError:
        return None
    return None if rewriter.changed_a_box_that_python_read() else copies


def _promoted(var: Var, result: Var) -> Var:
    """An initial carry that is a scalar or a Python number, in the type that the body gives it."""
    before, after = ((type(x.aval), x.aval.dtype, x.aval.weak) for x in (var, result))
    return var if before == after else adopt_type(var, result)


def _covers(extent: Int, carry: Int) -> bool:
    return current_scope().facts.le(carry, extent)


def _cut(var: Var, index: int, bodies: Sequence[Region]) -> Var:
    """`var` cut by those limits on the bodies' results that are the same on every trip."""
    if isinstance(var.aval, ScalarType):
        return var
    limits: list[list[Int]] = [[] for _ in var.aval.shape]
    for body in bodies:
        for found, have, extent in zip(limits, var.aval.valid, body.outvars[index].aval.valid):
            parts = extent.args if isinstance(extent, Expr) and extent.op == "min" else [extent]
            found += [part for part in parts if not symbols_of(part) & body.binds and not _covers(part, have)]
    if not any(limits):
        return var
    return window(var, var.aval.shape, valid=tuple(al.minimum(*found) if found else None for found in limits))


def _first_lost(init: Sequence[Var], bodies: Sequence[Region]) -> tuple[Region, Var, Int] | None:
    for body in bodies:
        for var, result in zip(init, body.outvars):
            if not isinstance(var.aval, ScalarType):
                for have, extent in zip(var.aval.valid, result.aval.valid):
                    if not _covers(extent, have):
                        return body, result, extent
    return None


def _changing_box(body: Region, result: Var, extent: Int) -> BoxError:
    changing = symbols_of(extent) & body.binds
    needed, culprit = {result}, None
    for eqn in reversed(body.eqns):
        if needed.intersection(eqn.outvars) and any(
            changing & symbols_of(var.aval.ints) for var in eqn.outvars
        ):
            needed.update(eqn.uses.vars)
            culprit = eqn if eqn.primitive is view_p or culprit is None else culprit
    source = f"the {culprit.primitive.name} at {culprit.line}" if culprit else "the body's result"
    return BoxError(
        f"a loop's carry becomes {result.aval}, whose valid extent {extent} may change from trip to trip, "
        f"so data could be lost; use `jt.fill` on {source}"
    )


class _Hoister(Rewriter):
    """Copies bodies, without the reads that `hoist_reads` has moved in front of the loop."""

    def __init__(self) -> None:
        super().__init__()
        self.hoisted: set[Eqn] = set()

    def hoist_reads(self, bodies: Sequence[Region]) -> bool:
        for body in bodies:
            outside, inside = set(body.uses.vars), set(body.binds)
            for eqn in body.eqns:
                if eqn.primitive is read_p and eqn.invars[0] in outside and not eqn.uses.symbols & inside:
                    self.emit_all([eqn])
                    self.hoisted.add(eqn)
                    inside -= eqn.binds
                    current_scope().memo[read_p, eqn.invars[0], *eqn.params.values()] = self.var(
                        eqn.outvars[0]
                    )
        return bool(self.hoisted)

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        return [self.var(eqn.outvars[0])] if eqn in self.hoisted else self.copy(eqn)

    def changed_a_box_that_python_read(self) -> bool:
        read = current_scope().chain[0].memo.get(BOXES_READ, set())
        copied = read & self.vars.keys()
        read.update(self.vars[var] for var in copied)
        return any(self.ints(var.aval.valid) != self.vars[var].aval.valid for var in copied)
