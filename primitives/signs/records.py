"""What tracing notes down about indices, to be judged once the whole program is known."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jtile.primitives.errors import Line, user_line
from jtile.primitives.ir import Region, Scope, Var, current_scope
from jtile.primitives.scalars.expr import Int, Symbol, bounds
from jtile.primitives.types import ScalarType


class Use(NamedTuple):
    """An index, a scalar or a tensor, that places `result`."""

    value: Int | Var
    result: Var
    message: str  # for the error, if it may be negative
    scope: Scope
    line: Line | None
    window: int = 0  # the size of a `view` or an `assemble`, which may lie wholly below zero


class Source(NamedTuple):
    """One of the values that a carry, or the result of a loop or a condition, can take."""

    symbol: Symbol
    value: Int
    scope: Scope


class Guard(NamedTuple):
    """A `while_loop`'s test, which holds for the `carries` of its body."""

    test: Region
    carries: Sequence[Var]


@dataclasses.dataclass
class Records:
    uses: list[Use] = dataclasses.field(default_factory=list)
    sources: list[Source] = dataclasses.field(default_factory=list)
    guards: dict[Scope, Guard] = dataclasses.field(default_factory=dict)
    carries: dict[Var, Var] = dataclasses.field(default_factory=dict)  # by their initial values


def records() -> Records:
    return current_scope().chain[0].memo.setdefault(Records, Records())


def record_index(index: Int | Var, result: Var, message: str, window: int = 0) -> None:
    if isinstance(index, Var) or bounds(index)[0] < 0:
        records().uses.append(Use(index, result, message, current_scope(), user_line(), window))


def record_window(what: str, result: Var, offsets: Sequence[Int], shape: Sequence[int]) -> None:
    for offset, size in zip(offsets, shape):
        if size > 1 and bounds(offset)[0] < 0 <= bounds(offset)[1]:
            message = (
                f"{what}: the offset {offset} may be negative, which would empty the whole window of {size}; "
                "clamp it with `jt.maximum(offset, 0)` and pass the length that is left as `valid=`"
            )
            record_index(offset, result, message, size)


def record_sources(targets: Sequence[Var], values: Sequence[Var], scope: Scope) -> None:
    for target, value in zip(targets, values):
        both_scalars = isinstance(target.aval, ScalarType) and isinstance(value.aval, ScalarType)
        if both_scalars and isinstance(target.aval.expr, Symbol):
            records().sources.append(Source(target.aval.expr, value.aval.expr, scope))


def record_carries(init: Sequence[Var], carries: Sequence[Var], results: Sequence[Var]) -> None:
    """Called inside a loop's body."""
    scope = current_scope()
    record_sources(carries, init, scope.chain[-2])
    record_sources(carries, results, scope)
    records().carries.update(zip(init, carries))


def record_loop_results(init: Sequence[Var], results: Sequence[Var]) -> None:
    record_sources(results, [records().carries.get(var, var) for var in init], current_scope())


def record_guard(test: Region, carries: Sequence[Var]) -> None:
    records().guards[current_scope()] = Guard(test, carries)
