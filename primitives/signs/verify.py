"""Judges each index that tracing noted: it cannot be negative, or what it takes is used only if it is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jtile.primitives.errors import BoxError, at_line
from jtile.primitives.ir import Eqn, Scope, Var, current_scope
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, Symbol, bounds, fold, postorder, symbols_of
from jtile.primitives.scalars.facts import Facts
from jtile.primitives.signs.intent import Index, Intent
from jtile.primitives.signs.records import Records, Source, Use, records

_MAX_CASES = 5  # conditions that one proof may take apart
_MAX_STEPS = 64  # ops between an index and the `where` or `cond` that guards it


def verify_signs() -> None:
    """Raises a `BoxError` for the first index of the program being traced that may be negative."""
    if not (noted := records()).uses:
        return
    makers, constants = _makers(noted), {var: array for array, var in current_scope().captured.values()}
    trusting, doubting = Intent(makers, constants, None), _doubting(noted, makers, constants)
    for use in noted.uses:
        intent = trusting if use.window else doubting
        if not _Judge(use, intent).accepts(intent.facts(use.scope, noted.guards)):
            with at_line(use.line):
                raise BoxError(use.message)


def _makers(noted: Records) -> dict[Any, Eqn]:
    records: list[Use | Source] = [*noted.uses, *noted.sources]
    scopes = {outer for record in records for outer in record.scope.chain}
    bodies: list[Scope | Any] = [*scopes, *(guard.test for guard in noted.guards.values())]
    return {item: eqn for body in bodies for eqn in body.eqns for item in (*eqn.outvars, *eqn.binds)}


def _doubting(noted: Records, makers: dict[Any, Eqn], constants: dict[Var, Any]) -> Intent:
    """Takes each carry to be non-negative, until its initial value or a trip's arithmetic says otherwise."""
    doubted: set[Symbol] = set()
    while True:
        intent = Intent(makers, constants, frozenset(doubted))
        found = {
            symbol
            for symbol, value, scope in noted.sources
            if symbol not in doubted
            and value != -1
            and not is_harmless(value, intent, intent.facts(scope, noted.guards))
        }
        if not found:
            return intent
        doubted |= found


def is_harmless(x: Int, intent: Intent, facts: Facts) -> bool:
    return never_negative(intent.scalar(x), facts)


def never_negative(x: Int, facts: Facts, window: int = 0, cases: int = 0) -> bool:
    """Whether `x` is at least 0, or else a -1 chosen as a marker, or puts a whole `window` below 0."""
    for counter in symbols_of(x):
        if counter.limit is not None:
            facts = facts.assuming(al.gt(counter.limit, counter))
    if facts.le(0, x) or (cases and x == -1) or (window and (bounds(x)[1] < 0 or al.divisor(x) >= window)):
        return True
    if cases == _MAX_CASES or (test := _first_test(x)) is None:
        return False
    return all(
        never_negative(_decided(x, test, holds), facts.assuming(test, holds), window, cases + 1)
        for holds in (True, False)
        if facts.reduce(test) != int(not holds)
    )


def _first_test(x: Int) -> Expr | None:
    seen: dict[Expr, None] = {}
    for node in postorder(x, seen):
        seen[node] = None
        if node.op in ("ge", "eq"):
            return node
        if node.op == "select" and isinstance(node.args[0], Symbol):
            return node.args[0]
    return next(
        (node for node in seen if isinstance(node, Symbol) and bounds(node) == (0, 1) and not node.limit),
        None,
    )


def _decided(x: Int, test: Expr, holds: bool) -> Int:
    return fold(x, al.SIMPLIFY, {test: int(holds)})


class _Judge:
    """Follows what an index took through its users, to the conditions under which it matters."""

    def __init__(self, use: Use, intent: Intent) -> None:
        self.use, self.intent, self.steps = use, intent, _MAX_STEPS
        self.place = intent.anywhere(use.result.aval.shape)
        if not isinstance(use.value, Var):
            self.index = intent.scalar(use.value)
        elif use.value.aval.ndim == len(self.place):
            self.index = intent.element(use.value, self.place)
        else:
            self.index = intent.element(use.value, intent.anywhere(use.value.aval.shape))

    def accepts(self, facts: Facts) -> bool:
        return self._guarded(self.use.result, self.place, self.use.scope.eqns, self.use.scope.results, facts)

    def _holds(self, facts: Facts) -> bool:
        return never_negative(self.index, facts, self.use.window)

    def _guarded(
        self, var: Var, place: Index, eqns: Sequence[Eqn], results: Sequence[Var], facts: Facts
    ) -> bool:
        if self._holds(facts):
            return True
        self.steps -= 1
        if var in results or self.steps < 0:
            return False

        def onward(result: Var, at: Index, known: Facts = facts) -> bool:
            return self._guarded(result, at, eqns, results, known)

        return all(self._user(eqn, var, place, facts, onward) for eqn in eqns if var in eqn.uses.vars)

    def _user(self, eqn: Eqn, var: Var, place: Index, facts: Facts, onward: Callable[..., bool]) -> bool:
        name = eqn.primitive.name
        if eqn.regions:
            pred = self.intent.scalar(eqn.params["pred"]) if name == "cond" else None
            return var not in eqn.invars and all(
                var not in region.uses.vars
                or self._guarded(
                    var,
                    place,
                    region.eqns,
                    region.outvars,
                    facts if pred is None else facts.assuming(pred, bool(n)),
                )
                for n, region in enumerate(eqn.regions)
            )
        if eqn.binds:
            return False
        moved = self._moved(eqn, var, place)
        if name == "map" and eqn.params["fn"].name == "where" and eqn.invars.count(var) == 1:
            test, chosen, _ = eqn.invars
            if var is not test and test.aval.dtype.kind in "biu":
                holds = al.truth(self.intent.element(test, moved))
                if holds == int(var is not chosen):
                    return True
                facts = facts.assuming(holds, var is chosen)
        return all(onward(result, moved, facts) for result in eqn.outvars)

    def _moved(self, eqn: Eqn, var: Var, place: Index) -> Index:
        """Where in the result of `eqn` the element of `var` at `place` goes, as far as that is known."""
        shape = eqn.outvars[0].aval.shape
        if eqn.primitive.name == "transpose":
            return tuple(0 if axis is None else place[axis] for axis in eqn.params["axes"])
        unknown = self.intent.anywhere(shape)
        if eqn.primitive.name not in ("map", "broadcast", "fill") or not place:
            return unknown
        return tuple(at if size > 1 else other for at, size, other in zip(place, var.aval.shape, unknown))
