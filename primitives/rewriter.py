"""The one way in which a program is copied, and so the base of every pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from jtile.primitives.errors import at_line
from jtile.primitives.hints import using_hints
from jtile.primitives.ir import Eqn, Region, Var, fresh_symbol, new_program
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, Symbol, fold
from jtile.primitives.types import ScalarType

# For each op with regions, `rule(rewriter, eqn, operands, params)` emits it with its regions rewritten.
REGION_RULES: dict[Any, Any] = {}


class Rewriter:
    """Emits equations anew, inferring their types again and keeping their lines and hints.

    A pass overrides `rewrite`. Variables and symbols that it has not met stand for themselves, so it
    can also copy a fragment within one program.
    """

    def __init__(self) -> None:
        self.vars: dict[Var, Var] = {}
        self.symbols: dict[Symbol, Int] = {}
        self._ints: dict[Expr, Int] = {}

    def going_on_from(self, other: Rewriter) -> Self:
        """This rewriter, knowing all that `other` has met."""
        self.vars, self.symbols, self._ints = dict(other.vars), dict(other.symbols), dict(other._ints)
        return self

    def run(self, program: Region) -> Region:
        with new_program() as scope:
            params = [Var(renewed(var.aval)) for var in program.invars]
            results = self.inline(program, *params)
        return Region(params, results, scope.eqns)

    def inline(self, region: Region, *args: Var) -> list[Var]:
        """Emits the equations of `region` into the current scope, and gives its results."""
        self.bind(region, args)
        self.emit_all(region.eqns)
        return [self.var(var) for var in region.outvars]

    def bind(self, region: Region, args: Sequence[Var]) -> None:
        for param, arg in zip(region.invars, args, strict=True):
            self.vars[param] = arg
            if isinstance(param.aval, ScalarType):
                self.set_symbol(param.aval.expr, arg.aval.expr)

    def emit_all(self, eqns: Sequence[Eqn]) -> None:
        for eqn in eqns:
            with at_line(eqn.line), using_hints(eqn.hints):
                self.define(eqn, self.rewrite(eqn))

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        return self.copy(eqn)

    def copy(self, eqn: Eqn, operands: Sequence[Var] | None = None, **changes: Any) -> list[Var]:
        """Emits `eqn` again, with other operands or params if they are given."""
        operands = self.operands(eqn) if operands is None else operands
        params = {**self.params(eqn), **changes}
        if rule := REGION_RULES.get(eqn.primitive):
            return rule(self, operands, **params)
        return eqn.primitive.emit(*operands, **params)

    def define(self, eqn: Eqn, results: Sequence[Var | None]) -> None:
        """Records what stands for the results of `eqn`; `None` for one that is no longer needed."""
        for old, new in zip(eqn.outvars, results, strict=True):
            if new is not None:
                self.vars[old] = new
                for before, after in zip(old.aval.ints, new.aval.ints):
                    if before in eqn.binds:
                        self.set_symbol(before, after)

    def set_symbol(self, symbol: Any, value: Int) -> None:
        if symbol in self._ints:
            self._ints = dict(self.symbols)  # type: ignore[arg-type]
        self.symbols[symbol] = self._ints[symbol] = al.settled(value) if isinstance(value, Expr) else value

    def var(self, var: Var) -> Var:
        return self.vars.get(var, var)

    def operands(self, eqn: Eqn) -> list[Var]:
        return [self.var(var) for var in eqn.invars]

    def ints(self, value: Any) -> Any:
        """`value` with its expressions, at any depth of tuples, in terms of the new symbols."""
        if type(value) is tuple:
            return tuple(map(self.ints, value))
        return fold(value, al.SIMPLIFY, self._ints) if isinstance(value, Expr) else value

    def params(self, eqn: Eqn) -> dict[str, Any]:
        return {name: self.ints(value) for name, value in eqn.params.items()}


def renewed(type_: Any) -> Any:
    """The type of a parameter, for a new program."""
    if isinstance(type_, ScalarType) and isinstance(old := type_.expr, Symbol):
        return type_.with_ints((fresh_symbol(old.name, old.lo, old.hi),))
    return type_
