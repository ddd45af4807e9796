"""Indices as the user means them: arguments and tables are not negative, and nothing overflows.

A tensor's element becomes an expression too, so the prover of scalars serves for index arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jtile.primitives import compat
from jtile.primitives.ir import Eqn, Scope, Var
from jtile.primitives.ops.scalar_fn import SCALAR_OPERATORS
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, Symbol, fold, symbols_of
from jtile.primitives.scalars.facts import NOTHING, Facts
from jtile.primitives.scalars.integers import BOOL, UNBOUNDED, Integer, operate, spelled_for
from jtile.primitives.signs.records import Guard
from jtile.primitives.types import ScalarType, Shape, integer_range, replaced

Index = tuple[Int, ...]
_MAX_DEPTH = 48  # of the ops behind an index array; further back it counts as a table


class Intent:
    """`makers` gives the equation behind a variable or symbol. The `doubted` symbols may be negative."""

    def __init__(
        self, makers: Mapping[Any, Eqn], constants: Mapping[Var, Any], doubted: Collection[Symbol] | None
    ) -> None:
        """With no `doubted` at all, every `read` counts as a table's."""
        self.makers, self.constants, self.doubted = makers, constants, doubted
        self._scalars: dict[Any, Any] = {}
        self._elements: dict[tuple[Var, Index], Int] = {}
        self._names = (f"element{number}" for number in itertools.count())
        self._ops: dict[str, Any] = {
            **al.SIMPLIFY,
            "symbol": self._symbol,
            "select": _select,
            "wrap": _unwrapped,
        }

    def scalar(self, x: Int) -> Int:
        return fold(x, self._ops, self._scalars)

    def facts(self, scope: Scope, guards: Mapping[Scope, Guard]) -> Facts:
        """What the conditions and `while_loop`s around `scope` say."""
        tests = [al.ge(self.scalar(fact), 0) for fact in scope.facts.known]
        for test, carries in (guards[outer] for outer in scope.chain if outer in guards):
            pairs = [(a, b) for a, b in zip(test.invars, carries) if isinstance(a.aval, ScalarType)]
            # The test's own carries stay as they are, so that they take on the doubts about the body's.
            self._scalars.update({a.aval.expr: self.scalar(b.aval.expr) for a, b in pairs})
            tests.append(self.scalar(test.outvars[0].aval.expr))
        facts = NOTHING
        for holds in tests:
            facts = facts.assuming(holds)
        return facts

    def _symbol(self, symbol: Symbol) -> Int:
        eqn = self.makers.get(symbol)
        if eqn and eqn.primitive.name == "clamp":
            return self.scalar(eqn.params["expr"])
        if eqn and eqn.primitive.name == "read" and not eqn.params["indices"] and self.doubted is not None:
            return self.element(eqn.invars[0], ())
        if symbol in (self.doubted or ()):
            return symbol
        limit = None if symbol.limit is None else self.scalar(symbol.limit)
        # A counter keeps its range even if that is one value, or `t - 1` would pass for the marker -1.
        return Symbol(symbol.name, max(symbol.lo, 0), max(symbol.hi, 1), symbol.role, limit)

    def anywhere(self, shape: Shape) -> Index:
        """An unknown place in `shape`."""
        return tuple(self._unknown(0, size - 1) if size > 1 else 0 for size in shape)

    def _unknown(self, lo: int, hi: int) -> Symbol:
        return Symbol(next(self._names), lo, hi, "value")

    def element(self, var: Var, index: Index, depth: int = 0) -> Int:
        """The element of an integer or boolean tensor at `index`, which is broadcast."""
        index = tuple(at if size > 1 else 0 for at, size in zip(index, var.aval.shape))
        if (var, index) not in self._elements:
            eqn = self.makers.get(var) if depth < _MAX_DEPTH and var.aval.dtype.kind != "u" else None
            found = self._computed(eqn, index, depth + 1) if eqn else None
            self._elements[var, index] = self._given(var) if found is None else found
        return self._elements[var, index]

    def _given(self, var: Var) -> Int:
        values = compat.constant_value(self.constants[var]) if var in self.constants else None
        if values is not None and values.size:
            return self._unknown(int(values.min()), max(int(values.max()), 0))
        return self._unknown(0, integer_range(var.aval.dtype)[1])

    def _computed(self, eqn: Eqn, index: Index, depth: int) -> Int | None:
        name, params = eqn.primitive.name, eqn.params
        if name == "full":
            return self.scalar(params["value"]) if isinstance(params["value"], Expr) else int(params["value"])
        if name == "iota":
            return index[params["axis"]]
        if name == "map":
            return self._mapped(eqn, index, depth)
        if not index or eqn.regions or not eqn.invars:  # one element picked from an array is a table's entry
            return None
        x, *others = eqn.invars
        if name == "view":
            return self.element(x, tuple(map(al.add, index, map(self.scalar, params["offsets"]))), depth)
        if name in ("transpose", "broadcast"):
            return self.element(x, operand_index(eqn, index), depth)
        if name in ("reshape", "stride"):
            return self.element(x, self.anywhere(x.aval.shape), depth)
        if name == "gather":
            axis = params["axis"]
            return self.element(x, replaced(index, axis, self.anywhere(x.aval.shape)[axis]), depth)
        if name in ("fill", "assemble", "scatter"):
            written = self.element(others[-1], self.anywhere(others[-1].aval.shape), depth)
            return al.select(self._unknown(0, 1), written, self.element(x, index, depth))
        return None

    def _mapped(self, eqn: Eqn, index: Index, depth: int) -> Int | None:
        fn, types = eqn.params["fn"], [var.aval.dtype for var in eqn.invars]
        op = SCALAR_OPERATORS.get(fn.name) if fn.name != "astype" else "pos"
        if fn.options is None or not op or any(dtype.kind not in "biu" for dtype in types):
            return None
        operands = [
            Integer(self.element(var, index, depth), BOOL if dtype == np.bool_ else UNBOUNDED)
            for var, dtype in zip(eqn.invars, types)
        ]
        result = operate(spelled_for(op, operands), operands, UNBOUNDED)
        if result is None:
            return None
        return al.truth(result.expr) if fn.result.dtype == np.bool_ else result.expr


def operand_index(eqn: Eqn, index: Sequence[Int]) -> Index:
    """The place in the operand of a transpose or a broadcast that a place in its result comes from."""
    axes = eqn.params.get("axes", range(len(index)))
    return tuple(index[axes.index(axis)] if axis in axes else 0 for axis in range(eqn.invars[0].aval.ndim))


def _unwrapped(x: Int, lo: int, hi: int) -> Int:
    return x if lo < 0 else al.wrap(x, lo, hi)


def _select(pred: Int, a: Int, b: Int) -> Int:
    """Leaves out what JAX gives for a divisor of 0."""
    quotients = (atom for atom in al.linear(a)[0] if atom.op == "div" and symbols_of(atom.args[1]))
    return a if any(al.truth(atom.args[1]) == al.truth(pred) for atom in quotients) else al.select(pred, a, b)
