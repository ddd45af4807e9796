"""A program's equations, as data. No type is written, since the reader infers them all."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.scalar_fn import ScalarFn
from jtile.primitives.scalars.expr import Expr, Symbol, postorder
from jtile.primitives.scalars.scalar import scalar_p
from jtile.primitives.storage.fields import dump_number
from jtile.primitives.storage.functions import dump_function

_DERIVED = {"shared", "reason"}  # what the passes work out about a loop


def dump_program(program: Region) -> dict[str, Any]:
    writer = _Writer()
    body = writer.region(program)
    return {"functions": writer.functions, "body": body}


class _Writer:
    def __init__(self) -> None:
        self.numbers: dict[Var, int] = {}
        self.names: ChainMap[Expr, str] = ChainMap()  # the symbols and expressions in scope
        self.functions: list[dict[str, Any]] = []
        self.function_numbers: dict[ScalarFn, int] = {}
        self.expressions = 0

    def region(self, region: Region) -> dict[str, Any]:
        self.names = self.names.new_child()
        head = self.define(region.invars, [var.aval.expr for var in region.scalar_params])
        ops = list(map(self.equation, region.eqns))
        self.names = self.names.parents
        return {**head, "ops": ops, "results": [self.numbers[var] for var in region.outvars]}

    def define(self, variables: Sequence[Var], bound: Collection[Any]) -> dict[str, Any]:
        """Numbers `variables`, and says where in their types the `bound` symbols first stand."""
        binds: dict[str, list[int]] = {}
        for var in variables:
            self.numbers[var] = len(self.numbers)
            for place, symbol in enumerate(var.aval.ints):
                if isinstance(symbol, Symbol) and symbol in bound:
                    self.names[symbol] = symbol.name
                    binds.setdefault(symbol.name, [self.numbers[var], place])
        return _without_blanks({"defines": [self.numbers[var] for var in variables], "binds": binds})

    def equation(self, eqn: Eqn) -> dict[str, Any]:
        let: dict[str, list] = {}
        operands = [self.numbers[var] for var in eqn.invars]
        unsaved = {"weak"} if eqn.primitive is scalar_p else _DERIVED  # promotion is over once it is traced
        params = {name: self.param(value, let) for name, value in eqn.params.items() if name not in unsaved}
        hints = {name: x for name, x in dataclasses.asdict(eqn.hints).items() if x is not None}
        entry = {"op": eqn.primitive.name, "operands": operands, "let": let, "params": params}
        return _without_blanks(
            {**entry, "hints": self.param(hints, let), **self.define(eqn.outvars, eqn.binds)}
        )

    def param(self, value: Any, let: dict[str, list]) -> Any:
        if isinstance(value, dict):
            return {name: self.param(item, let) for name, item in value.items()}
        if isinstance(value, tuple):
            return [self.param(item, let) for item in value]
        if isinstance(value, Expr):
            return self.expression(value, let)
        if isinstance(value, Region):
            return self.region(value)
        if isinstance(value, Exception):  # its text, without the source line
            return str(value.args[0]) if value.args else type(value).__name__
        if isinstance(value, ScalarFn):
            return self.function(value)
        return value.name if isinstance(value, np.dtype) else dump_number(value)

    def expression(self, x: Expr, let: dict[str, list]) -> str:
        """Names each node once, so that the text is no larger than the graph."""
        for node in postorder(x, self.names):
            self.names[node] = f"%{self.expressions}"
            self.expressions += 1
            let[self.names[node]] = [
                node.op,
                *(self.names[a] if isinstance(a, Expr) else a for a in node.args),
            ]
        return self.names[x]

    def function(self, fn: ScalarFn) -> int:
        if fn not in self.function_numbers:
            if (data := dump_function(fn)) not in self.functions:
                self.functions.append(data)
            self.function_numbers[fn] = self.functions.index(data)
        return self.function_numbers[fn]


def _without_blanks(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entry.items() if value}
