"""`loop`: a counted loop with run-time bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jtile.primitives.control.carries import call_body, carry_types, settle
from jtile.primitives.control.cond import require_alike
from jtile.primitives.control.values import from_var, to_var
from jtile.primitives.errors import ArgumentError, DTypeError, UnsupportedError
from jtile.primitives.ir import Op, Region, Var, build_region, current_scope, fresh_symbol
from jtile.primitives.ops.windows import as_scalar
from jtile.primitives.rewriter import REGION_RULES, Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, bounds
from jtile.primitives.scalars.integers import BOOL, UNBOUNDED, WIDE, Integer, Kind, common_kind, fits, is_wide
from jtile.primitives.scalars.scalar import Scalar, exact, in_scope, integer_of, narrowed
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.signs.records import record_loop_results
from jtile.primitives.tensor import static_int
from jtile.primitives.types import ScalarType, Type, default_int

MAX_RANK = 256


def _infer_loop(*init: Type, body: Region, variants: tuple[Region, ...], **_: Any) -> list[Type]:
    for region in (body, *variants):
        require_alike("a loop's carries and its body's results", region.invars[1:], region.outvars)
    return carry_types(init)


# Runs `body(counter, *carries)` for each counter in `range(trips)`. The carries keep the operands' types.
#   ranks          how many trips to run at once, in descending order and ending in 1
#   variants       bodies that do several trips at once, as many as the same place in `variant_ranks` says
#   parallel       None until decided; True if asserted or proved; False if forbidden or not proved
#   shared         in a parallel loop, the carries to which different trips may add at the same place
#   reason         why `parallel` is what it is
loop_p = Op("loop", _infer_loop, multiple_results=True)

PLAIN_RANKS = {"ranks": (1,), "variants": (), "variant_ranks": ()}
_DEFAULTS = {**PLAIN_RANKS, "parallel": None, "shared": (), "reason": "", "name": None}


def counter_of(body: Region) -> Any:
    return body.invars[0].aval.expr


def loop_body(trips: Int, init: Sequence[Var], body: Callable[..., Sequence[Var]], rank: int = 1) -> Region:
    """Traces `body(counter_var, *carries)` for a loop of `trips`, of which it does `rank` at once."""
    limit = al.sub(trips, rank - 1)
    counter = fresh_symbol("i", 0, max(bounds(limit)[1] - 1, 0), "counter", limit)
    return build_region(
        [ScalarType(counter, np.dtype(np.int64)), *carry_types([var.aval for var in init])], body
    )


def build_loop(
    trips: Int, init: Sequence[Var], body: Callable[..., Sequence[Var]], **params: Any
) -> list[Var]:
    """`loop_p`, for passes. `body(counter, *carries)` gets the counter as an expression."""
    region = loop_body(trips, init, lambda counter, *carries: body(al.settled(counter.aval.expr), *carries))
    return loop_p(*init, trips=trips, body=region, **{**_DEFAULTS, **params})


def _copied_bodies(
    rewriter: Rewriter, trips: Int, init: Sequence[Var], bodies: Sequence[Region], ranks: Sequence[int]
) -> list[Region]:
    def copy(body: Region, rank: int) -> Region:
        return loop_body(trips, init, lambda *args: rewriter.inline(body, *args), rank)

    return list(map(copy, bodies, ranks))


def _rewrite_loop(rewriter: Rewriter, init: Sequence[Var], **params: Any) -> list[Var]:
    bodies, ranks = (params["body"], *params["variants"]), (1, *params["variant_ranks"])
    body, *variants = _copied_bodies(rewriter, params["trips"], init, bodies, ranks)
    return loop_p(*init, **{**params, "body": body, "variants": tuple(variants)})


REGION_RULES[loop_p] = _rewrite_loop


class LoopIndex(Scalar):
    """The index that a loop hands to its body."""

    __slots__ = ("is_begin", "is_end")

    def __init__(self, index: Integer, is_begin: Int, is_end: Int) -> None:
        super().__init__(index, current_scope())
        self.is_begin, self.is_end = in_scope(is_begin, BOOL), in_scope(is_end, BOOL)


def _loop_index(what: str, index: Any) -> LoopIndex:
    if not isinstance(index, LoopIndex):
        raise DTypeError(
            f"{what} takes the index that `jt.loop` passes to its body, unchanged, but got {index!r}"
        )
    return index


@naming_arguments
def is_loop_begin(index: Any) -> Scalar:
    """1 on the first trip of the loop whose index this is."""
    return _loop_index("is_loop_begin", index).is_begin


@naming_arguments
def is_loop_end(index: Any) -> Scalar:
    """1 on the last trip of the loop whose index this is."""
    return _loop_index("is_loop_end", index).is_end


def _as_rank(rank: Any) -> int:
    if not 1 <= (count := static_int(rank, "a loop's rank")) <= MAX_RANK:
        raise ArgumentError(f"a loop's ranks must lie between 1 and {MAX_RANK}, but got {count}")
    return count


@naming_arguments
def powers_of_2(limit: int) -> frozenset[int]:
    """The ranks 1, 2, 4, … up to `limit`."""
    return frozenset(1 << bit for bit in range(_as_rank(limit).bit_length()))


def _index_kind(start: Any, stop: Any) -> Kind:
    """The type of a loop's index: as in `lax.fori_loop` that of its bounds, but of 32 bits at least."""
    ends = [integer_of(start), integer_of(stop)]
    if any(end.kind.dtype == np.uint64 for end in ends if end.kind != UNBOUNDED):
        raise UnsupportedError("a loop's bounds cannot be uint64; cast them to int64")
    kind = common_kind(ends)
    if kind.dtype is None:
        return Kind(default_int(), True) if all(fits(end.expr, default_int()) for end in ends) else UNBOUNDED
    counts_to_minus_one = kind.dtype.kind == "u" and any(end.expr == -1 for end in ends)
    return kind if kind.dtype.itemsize >= 4 and not counts_to_minus_one else Kind(default_int(), kind.weak)


def _trips(first: Int, last: Int, step: int) -> Int:
    low, high = (first, last) if step > 0 else (last, first)
    distance = al.sub(high, low)
    if is_wide(low) and is_wide(high) and is_wide(distance):  # it may overflow, and so have the wrong sign
        distance = al.select(al.gt(high, low), al.select(al.ge(distance, WIDE), WIDE, distance), 0)
    return al.cdiv(narrowed(distance), abs(step))


def loop(
    start: Any,
    stop: Any,
    body: Callable[[Scalar, Any], Any],
    init: Any,
    *,
    step: int = 1,
    unroll: int | Iterable[int] = 1,
    variants: Mapping[int, Callable[[Scalar, Any], Any]] | None = None,
    parallel: bool | None = None,
    name: str | None = None,
) -> Any:
    """`for i in range(start, stop, step): carry = body(i, carry)`, with bounds known at run time."""
    if (step := static_int(step, "a loop's step")) == 0:
        raise ArgumentError("a loop's step must not be 0")
    if not (parallel is None or isinstance(parallel, bool)) or not (name is None or isinstance(name, str)):
        raise ArgumentError(
            f"`parallel` is a bool or None and `name` a str, but got {parallel!r} and {name!r}"
        )
    functions = {1: body, **{_as_rank(rank): variant for rank, variant in sorted((variants or {}).items())}}
    if not all(map(callable, functions.values())):
        raise DTypeError(f"a loop's body must be a function of the index and the carry, but got {body!r}")
    ranks = {*functions, *map(_as_rank, unroll if isinstance(unroll, Iterable) else [unroll])}
    start, stop = as_scalar(start, "a loop's start"), as_scalar(stop, "a loop's stop")
    first, kind = exact(start), _index_kind(start, stop)
    trips = _trips(first, exact(stop), step)
    leaves, tree = jax.tree.flatten(init)

    def traced(carries: Sequence[Var], rank: int) -> Region:
        def run(counter_var: Var, *args: Var) -> list[Var]:
            counter = al.settled(counter_var.aval.expr)
            value = Integer(al.add(first, al.mul(step, counter)), kind)
            index = LoopIndex(value, al.ge(0, counter), al.ge(al.add(counter, rank), trips))
            return call_body(lambda carry: functions[rank](index, carry), tree, carries, args)

        return loop_body(trips, carries, run, rank)

    def build(carries: Sequence[Var], earlier: tuple[Rewriter, Sequence[Region]] | None) -> list[Region]:
        if earlier:
            return _copied_bodies(earlier[0], trips, carries, earlier[1], list(functions))
        return [traced(carries, rank) for rank in functions]

    carries, bodies = settle([to_var(leaf) for leaf in leaves], build)
    results = loop_p(
        *carries,
        trips=trips,
        body=bodies[0],
        ranks=tuple(sorted(ranks, reverse=True)),
        variants=tuple(bodies[1:]),
        variant_ranks=tuple(functions)[1:],
        parallel=parallel,
        shared=(),
        reason="" if parallel is None else f"parallel={parallel}",
        name=name,
    )
    record_loop_results(carries, results)
    return jax.tree.unflatten(tree, map(from_var, results))
