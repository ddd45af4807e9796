"""A digest of all that a program's compiled code depends on, which is the same in every process."""

from __future__ import annotations

import hashlib
import struct
import weakref
from typing import Any

import numpy as np
from jax.extend import core

from jtile.primitives.hints import Hints
from jtile.primitives.ir import Region, Var
from jtile.primitives.ops.scalar_fn import ScalarFn
from jtile.primitives.scalars.expr import Expr, Symbol, postorder

_functions: weakref.WeakKeyDictionary[ScalarFn, str] = weakref.WeakKeyDictionary()


def fingerprint(program: Region) -> str:
    """Lines of source are left out, and symbols go by their names."""
    return _Describer().region(program)


def _digest(parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class _Describer:
    def __init__(self) -> None:
        self.numbers: dict[Var, int] = {}
        self.exprs: dict[Expr, str] = {}

    def region(self, region: Region) -> str:
        params = list(map(self.new, region.invars))
        steps = [
            (
                eqn.primitive.name,
                [self.numbers[var] for var in eqn.invars],
                [(name, self.value(value)) for name, value in sorted(eqn.params.items())],
                eqn.hints != Hints() and eqn.hints,
                list(map(self.new, eqn.outvars)),
            )
            for eqn in region.eqns
        ]
        return _digest((params, steps, [self.numbers[var] for var in region.outvars]))

    def new(self, var: Var) -> Any:
        self.numbers[var], type_ = len(self.numbers), var.aval
        return type(type_).__name__, type_.shape, type_.dtype.name, type_.weak, self.value(type_.ints)

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, tuple):
            return list(map(self.value, value))
        if isinstance(value, Expr):
            for node in postorder(value, self.exprs):
                own = (node.name, node.role, node.limit) if isinstance(node, Symbol) else node.args
                self.exprs[node] = _digest((node.op, node.lo, node.hi, self.value(own)))
            return (self.exprs[value],)
        if isinstance(value, Region):
            return ("region", self.region(value))
        if isinstance(value, ScalarFn):
            return ("function", _functions.get(value) or _functions.setdefault(value, _function(value.jaxpr)))
        return _constant(value)


def _constant(value: Any) -> Any:
    """Numbers go by their bits, so that 0.0 and -0.0 differ."""
    if isinstance(value, np.dtype):
        return ("dtype", value.name)
    if isinstance(value, np.generic | np.ndarray):
        return (value.dtype.name, value.shape, value.tobytes())
    return ("float", struct.pack("d", value))


def _function(jaxpr: Any) -> str:
    numbers = {var: n for n, var in enumerate([*jaxpr.invars, *(v for e in jaxpr.eqns for v in e.outvars)])}

    def atom(x: Any) -> Any:
        return (_constant(np.asarray(x.val)) if isinstance(x, core.Literal) else numbers[x], str(x.aval))

    steps = [(e.primitive.name, sorted(e.params.items()), [*map(atom, e.invars)]) for e in jaxpr.eqns]
    return _digest((list(map(atom, jaxpr.invars)), steps, list(map(atom, jaxpr.outvars))))
