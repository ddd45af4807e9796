"""Building and trimming whole programs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.primitives.ir import Region, Var, new_program, type_symbols
from jtile.primitives.rewriter import renewed
from jtile.primitives.types import ScalarType, Type

Flags = tuple[bool, ...]

# Programs compare by identity, so handing JAX the same one again is what spares a compilation.
cached = functools.lru_cache(maxsize=256)


def build_program(types: Sequence[Type], body: Callable[..., Sequence[Var]]) -> Region:
    with new_program() as scope:
        params = [Var(renewed(type_)) for type_ in types]
        results = body(*params)
    return Region(params, results, scope.eqns)


def types_of(variables: Sequence[Var], chosen: Sequence[bool] | None = None) -> list[Type]:
    return [var.aval for var in (variables if chosen is None else itertools.compress(variables, chosen))]


def needed_params(region: Region, results: Sequence[Var]) -> Flags:
    """Which of the parameters of `region` it takes to compute `results`."""
    needs = remove_dead_code(Region([], results, region.eqns)).uses
    return tuple(
        var in needs.vars or (isinstance(var.aval, ScalarType) and bool(type_symbols([var]) & needs.symbols))
        for var in region.invars
    )


@cached
def trimmed(program: Region, wanted: Flags) -> tuple[Region, Flags]:
    """`program` with only the `wanted` results and the parameters that they need, and which those are."""
    results = list(itertools.compress(program.outvars, wanted))
    needed = needed_params(program, results)
    if all(wanted) and all(needed):
        return program, needed
    params = list(itertools.compress(program.invars, needed))
    return remove_dead_code(Region(params, results, program.eqns)), needed
