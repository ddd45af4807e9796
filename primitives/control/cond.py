"""`cond`: a choice between two regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jtile.primitives.control.values import adopt_type, escaping_types, from_var, to_var
from jtile.primitives.errors import DTypeError, ShapeError
from jtile.primitives.ir import Op, Region, Scope, Var, build_region, current_scope, entered
from jtile.primitives.ops.windows import as_condition
from jtile.primitives.rewriter import REGION_RULES, Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.signs.records import record_sources
from jtile.primitives.types import ScalarType, Type

Branch = Callable[[], Sequence[Var]]


def require_alike(what: str, first: Sequence[Var], second: Sequence[Var]) -> None:
    """Checks that two lists of variables differ in nothing but their boxes and values."""
    if len(first) != len(second):
        raise ShapeError(f"{what} differ in length: {len(first)} and {len(second)}")
    for a, b in zip((var.aval for var in first), (var.aval for var in second)):
        if a.shape != b.shape:
            raise ShapeError(f"{what} differ in shape: {a.shape} and {b.shape}")
        if type(a) is not type(b) or (not isinstance(a, ScalarType) and a.dtype != b.dtype):
            kinds = ["a Scalar" if isinstance(x, ScalarType) else x.dtype.name for x in (a, b)]
            raise DTypeError(f"{what} differ in type: {kinds[0]} and {kinds[1]}; cast with `astype`")


def require_one_type(what: str, first: Sequence[Var], second: Sequence[Var]) -> None:
    """`require_alike`, for users: the passes may store one scalar in types that differ."""
    require_alike(what, first, second)
    for a, b in zip(first, second):
        if a.aval.dtype != b.aval.dtype:
            raise DTypeError(f"{what} differ in type: {a.aval.dtype} and {b.aval.dtype}; cast with `astype`")


def _infer_cond(*, pred: Int, branches: tuple[Region, Region]) -> list[Type]:
    require_alike("the results of the true and false branches", branches[1].outvars, branches[0].outvars)
    return escaping_types(branches, pred)


# Runs `branches[pred]`; `pred` is 0 or 1.
cond_p = Op("cond", _infer_cond, multiple_results=True)


def build_cond(pred: Int, on_true: Branch, on_false: Branch) -> list[Var]:
    """`cond_p`, for passes. A constant condition leaves just its branch."""
    pred = al.truth(pred)
    if isinstance(pred, int):
        return list(on_true() if pred else on_false())
    facts = current_scope().facts
    taken = build_region([], on_true, facts.assuming(pred))
    skipped = build_region([], on_false, facts.assuming(pred, False))
    # A value that both branches just hand on stays itself. As a result it would be a copy, and a parallel
    # loop would write all of that back over what other trips have done.
    handed_on = [a is b for a, b in zip(skipped.outvars, taken.outvars, strict=True)]
    branches = tuple(
        Region([], [var for var, same in zip(branch.outvars, handed_on) if not same], branch.eqns)
        for branch in (skipped, taken)
    )
    results = iter(cond_p(pred=pred, branches=branches))
    return [var if same else next(results) for var, same in zip(taken.outvars, handed_on)]


def _rewrite_cond(
    rewriter: Rewriter, _: Sequence[Var], *, pred: Int, branches: tuple[Region, Region]
) -> list[Var]:
    return build_cond(pred, lambda: rewriter.inline(branches[1]), lambda: rewriter.inline(branches[0]))


REGION_RULES[cond_p] = _rewrite_cond


def cond(pred: Any, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any) -> Any:
    """`on_true(*operands)` if `pred` is not 0, else `on_false(*operands)`. Only that branch runs."""
    test = as_condition(pred, "a condition")
    if isinstance(test, int):
        return (on_true if test else on_false)(*operands)
    parent = current_scope()
    scopes = [Scope(parent, parent.facts.assuming(test, holds)) for holds in (True, False)]
    results: list[list[Var]] = []
    trees: list[Any] = []
    for scope, branch in zip(scopes, (on_true, on_false)):
        with entered(scope):
            leaves, tree = jax.tree.flatten(branch(*operands))
            results.append([to_var(leaf) for leaf in leaves])
            trees.append(tree)
    if trees[0] != trees[1]:
        raise ShapeError(f"cond: the true branch gives {trees[0]}, but the false branch gives {trees[1]}")
    regions = []
    for scope, own, other in zip(scopes, results, results[::-1]):
        with entered(scope):
            scope.results = list(map(adopt_type, own, other))
            regions.append(Region([], scope.results, scope.eqns))
    require_one_type("the results of the true and false branches", *(one.outvars for one in regions))
    joined = cond_p(pred=test, branches=(regions[1], regions[0]))
    for scope in scopes:
        record_sources(joined, scope.results, scope)
    return jax.tree.unflatten(trees[0], map(from_var, joined))
