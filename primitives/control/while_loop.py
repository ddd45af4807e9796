"""`while_loop`: a loop that tests its carry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jtile.primitives.control.carries import call_body, carry_types, settle
from jtile.primitives.control.cond import require_alike
from jtile.primitives.control.values import from_var, to_var
from jtile.primitives.ir import Op, Region, Var, build_region
from jtile.primitives.ops.windows import as_condition
from jtile.primitives.rewriter import REGION_RULES, Rewriter
from jtile.primitives.scalars.scalar import index_var
from jtile.primitives.signs.records import record_guard, record_loop_results
from jtile.primitives.types import Type


def _infer_while(*init: Type, test: Region, body: Region) -> list[Type]:
    require_alike("a loop's carries and its body's results", body.invars, body.outvars)
    return carry_types(init)


# Runs `body(*carries)` for as long as `test(*carries)` gives the scalar 1.
while_p = Op("while_loop", _infer_while, multiple_results=True)


def region_over(init: Sequence[Var], body: Callable[..., Sequence[Var]]) -> Region:
    """Traces `body`, a function of carries like `init`."""
    return build_region(carry_types([var.aval for var in init]), body)


def _copied(rewriter: Rewriter, init: Sequence[Var], region: Region) -> Region:
    return region_over(init, lambda *args: rewriter.inline(region, *args))


REGION_RULES[while_p] = lambda rewriter, init, *, test, body: while_p(
    *init, test=_copied(rewriter, init, test), body=_copied(rewriter, init, body)
)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """`while cond(carry): carry = body(carry)`."""
    leaves, tree = jax.tree.flatten(init)
    tests: dict[tuple[Var, ...], Region] = {}

    def test_for(carries: Sequence[Var]) -> Region:
        def test(*args: Var) -> list[Var]:
            pred = cond(jax.tree.unflatten(tree, map(from_var, args)))
            return [index_var(as_condition(pred, "a loop's condition"))]

        if tuple(carries) not in tests:
            tests[tuple(carries)] = region_over(carries, test)
        return tests[tuple(carries)]

    def build(carries: Sequence[Var], earlier: tuple[Rewriter, Sequence[Region]] | None) -> list[Region]:
        if earlier:
            return [_copied(earlier[0], carries, earlier[1][0])]
        test = test_for(carries)

        def trip(*args: Var) -> list[Var]:
            record_guard(test, args)
            return call_body(body, tree, carries, args)

        return [region_over(carries, trip)]

    carries, [region] = settle([to_var(leaf) for leaf in leaves], build)
    results = while_p(*carries, test=test_for(carries), body=region)
    record_loop_results(carries, results)
    return jax.tree.unflatten(tree, map(from_var, results))
