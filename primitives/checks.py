"""The run-time checks of `check=True`, as they are traced. They have no results, so the passes drop them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from jtile.primitives.ir import Op, Region, current_scope, is_tracing
from jtile.primitives.scalars.expr import Int

_CHECKING = "checking"  # in the outermost scope's memo

# A fault unless `holds` is non-zero. Each `{}` in `message` stands for the next of `values`.
check_p = Op("check", lambda *, holds, message, values: [], multiple_results=True)
# A fault unless the exact result of `operator`, which is "add", "sub" or "mul", fits in `dtype`.
check_overflow_p = Op("check_overflow", lambda *, operator, operands, dtype: [], multiple_results=True)


def is_checking() -> bool:
    return is_tracing() and current_scope().chain[0].memo.get(_CHECKING, False)


@contextlib.contextmanager
def checking(enabled: bool) -> Iterator[None]:
    memo, before = current_scope().chain[0].memo, is_checking()
    memo[_CHECKING] = enabled
    try:
        yield
    finally:
        memo[_CHECKING] = before


def emit_check(holds: Int, message: str, *values: Int) -> None:
    if holds != 1:
        check_p(holds=holds, message=message, values=values)


def has_checks(program: Region) -> bool:
    return any(eqn.primitive in (check_p, check_overflow_p) for eqn in program.walk())
