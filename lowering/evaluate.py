"""The reference back end: a program as `lax` ops, `lax.while_loop` and `lax.cond`.

It runs a program at any stage, and the Pallas emitters build on it. It needs 64-bit mode, since all
index arithmetic is in int64 whatever the user's setting.
"""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jtile.primitives.control.call import Callee
from jtile.primitives.control.loop import counter_of
from jtile.primitives.errors import at_line
from jtile.primitives.ir import Boxed, Eqn, Region, Var
from jtile.primitives.ops.overhang import read_window, write_window
from jtile.primitives.ops.windows import inside_box, read_default, written_box
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, bounds, magnitude, postorder
from jtile.primitives.types import ScalarType

_LONG_SUM = 3  # terms


def as_int64(x: Any) -> Any:
    return (
        np.int64((x + 2**63) % 2**64 - 2**63) if isinstance(x, int) else lax.convert_element_type(x, np.int64)
    )


def _divide(node: Expr, a: Any, b: Any) -> Any:
    """Floor division or its remainder, both 0 for a divisor of 0."""
    zero, one = as_int64(0), as_int64(1)
    (a_lo, _), (b_lo, _) = map(bounds, node.args)
    if isinstance(size := node.args[1], int) and 0 < size < 2**62 and size.bit_count() == 1:
        if node.op == "mod":
            return lax.bitwise_and(a, as_int64(size - 1))
        return lax.shift_right_arithmetic(a, as_int64(size.bit_length() - 1))
    if a_lo >= 0 and b_lo > 0:
        return lax.div(a, b) if node.op == "div" else lax.rem(a, b)
    divisor = b if b_lo > 0 else lax.select(lax.eq(b, zero), one, b)
    rest = lax.rem(a, divisor)
    overshot = lax.ne(rest, zero) & lax.lt(lax.bitwise_xor(rest, divisor), zero)
    if node.op == "mod":
        return lax.select(overshot, lax.add(rest, divisor), rest)
    quotient = lax.sub(lax.div(a, divisor), as_int64(overshot))
    return quotient if b_lo > 0 else lax.select(lax.eq(b, zero), zero, quotient)


def _wrap(node: Expr, x: Any, *_: Any) -> Any:
    if node.lo == 0:
        return lax.bitwise_and(x, as_int64(node.hi))
    spare = as_int64(63 - node.hi.bit_length())
    return lax.shift_right_arithmetic(lax.shift_left(x, spare), spare)


_INT_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda _, *xs: functools.reduce(lax.add, xs),
    "mul": lambda _, a, b: lax.mul(a, b),
    "min": lambda _, *xs: functools.reduce(lax.min, xs),
    "max": lambda _, *xs: functools.reduce(lax.max, xs),
    "wrap": _wrap,
    "bit_and": lambda _, a, b: lax.bitwise_and(a, b),
    "bit_or": lambda _, a, b: lax.bitwise_or(a, b),
    "bit_xor": lambda _, a, b: lax.bitwise_xor(a, b),
    "div": _divide,
    "mod": _divide,
    "ge": lambda _, a, b: as_int64(lax.ge(a, b)),
    "eq": lambda _, a, b: as_int64(lax.eq(a, b)),
    "select": lambda _, pred, a, b: lax.select(lax.ne(pred, as_int64(0)), a, b),
}


class Evaluator:
    """Walks a region with traced values. The method `emit_<op>` handles an op; `compute` the pure rest."""

    compiles_calls_once = False  # which only an evaluator with no traced state of its own can do

    def __init__(self) -> None:
        self.values: dict[Var, Any] = {}
        self.undefined: set[Var] = set()  # memory that holds nothing yet, so need not be copied
        self._sums: deque[Expr] = deque(maxlen=16)  # the last long ones
        self.compiled: dict[Callee, Callable[..., Any]] = {}
        self.known: ChainMap[Any, Any] = ChainMap()  # symbols, and the expressions evaluated so far

    def integer(self, x: Int) -> Any:
        """The value of an expression: a Python int, or a traced int64."""
        for node in postorder(x, self.known):
            args = [self.known[arg] if isinstance(arg, Expr) else as_int64(arg) for arg in node.args]
            if node.op == "add" and len(args) > _LONG_SUM and len(set(node.args)) == len(args):
                args = self._with_known_part(node, args)
            if node.op in ("ge", "eq") and magnitude(node.args[0]) >= 2**63:
                args[0] = self._with_true_sign(node.args[0])
            self.known[node] = _INT_RULES[node.op](node, *args)
        return self.known[x] if isinstance(x, Expr) else x

    def _with_known_part(self, node: Expr, values: list[Any]) -> list[Any]:
        """A running offset is one flat sum, which has all the terms of an earlier one."""
        terms = set(node.args)
        parts = (other for other in self._sums if other in self.known and terms.issuperset(other.args))
        part = max(parts, key=lambda other: len(other.args), default=None)
        self._sums.append(node)
        if part is None:
            return values
        terms.difference_update(part.args)
        return [self.known[part], *(value for arg, value in zip(node.args, values) if arg in terms)]

    def _with_true_sign(self, difference: Int) -> Any:
        """A comparison of 64-bit values subtracts them, which may overflow. A rough sum in floats cannot."""
        terms, constant = al.linear(difference)
        parts = (
            lax.mul(lax.convert_element_type(self.known[atom], np.float32), np.float32(factor))
            for atom, factor in terms.items()
        )
        start: Any = np.float32(constant)
        rough = functools.reduce(lax.add, parts, start)
        sign = lax.select(lax.lt(rough, np.float32(0)), as_int64(-1), as_int64(1))
        return lax.select(lax.lt(lax.abs(rough), np.float32(2.0**62)), self.known[difference], sign)

    def ints(self, value: Any) -> Any:
        """`value` with its expressions, at any depth of tuples, evaluated."""
        if type(value) is tuple:
            return tuple(map(self.ints, value))
        return self.integer(value) if isinstance(value, Expr) else value

    def holds(self, pred: Int) -> Any:
        return lax.ne(as_int64(self.integer(pred)), as_int64(0))

    def get(self, var: Var) -> Any:
        """The array that `var` stands for; a scalar wraps to its dtype."""
        if isinstance(var.aval, ScalarType):
            return lax.convert_element_type(as_int64(self.integer(var.aval.expr)), var.aval.dtype)
        return self.values[var]

    def boxed(self, var: Var) -> Boxed:
        return Boxed(self.get(var), self.ints(var.aval.valid))

    def bind(self, variables: Sequence[Var], values: Sequence[Any]) -> None:
        for var, value in zip(variables, values, strict=True):
            if isinstance(var.aval, ScalarType):
                self.known[var.aval.expr] = as_int64(value)
            else:
                self.values[var] = value

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """A JAX trace of its own, whose scalars must not outlive it."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def run(self, region: Region, *args: Any) -> list[Any]:
        with self.nested():
            self.enter(region, *args)
            return [self.get(var) for var in region.outvars]

    def enter(self, region: Region, *args: Any) -> None:
        self.bind(region.invars, args)
        for eqn in region.eqns:
            with at_line(eqn.line):
                getattr(self, f"emit_{eqn.primitive.name}", self.emit_pure)(eqn)

    def emit_pure(self, eqn: Eqn) -> None:
        params = {name: self.ints(value) for name, value in eqn.params.items()}
        results = self.compute(eqn, [self.boxed(var) for var in eqn.invars], params)
        self.bind(eqn.outvars, results if eqn.primitive.multiple_results else [results])

    def compute(self, eqn: Eqn, operands: list[Boxed], params: dict[str, Any]) -> Any:
        assert eqn.primitive.compute is not None
        return eqn.primitive.compute(*operands, **params)

    def emit_empty(self, eqn: Eqn) -> None:
        self.undefined.update(eqn.outvars)
        self.emit_pure(eqn)

    def emit_scalar(self, eqn: Eqn) -> None:
        """Its type says all there is to know."""

    def emit_check(self, eqn: Eqn) -> None:
        """Only the `Checker` looks at checks."""

    emit_check_overflow = emit_check

    def emit_clamp(self, eqn: Eqn) -> None:
        lo, hi = map(as_int64, bounds(eqn.outvars[0].aval.expr))
        self.bind(eqn.outvars, [lax.max(lo, lax.min(as_int64(self.integer(eqn.params["expr"])), hi))])

    def emit_read(self, eqn: Eqn) -> None:
        [source], indices = eqn.invars, eqn.params["indices"]
        value = as_int64(self.integer(read_default(source.aval.dtype, eqn.params["default"])))
        if (inside := inside_box(source.aval, indices)) != 0:
            element = as_int64(self.element(source, self.ints(indices), self.integer(inside)))
            value = element if inside == 1 else lax.select(self.holds(inside), element, value)
        self.bind(eqn.outvars, [value])

    def element(self, source: Var, indices: Sequence[Any], inside: Any) -> Any:
        """One element as a 0-d array; garbage unless `inside` is 1."""
        return read_window(self.get(source), (1,) * len(indices), indices).reshape(())

    def emit_assemble(self, eqn: Eqn) -> None:
        (dst, src), offsets = eqn.invars, eqn.params["offsets"]
        patch = Boxed(self.get(src), self.ints(written_box(dst.aval, src.aval, offsets)))
        self.bind(eqn.outvars, [write_window(self.get(dst), patch, self.ints(offsets), eqn.params["add"])])

    def emit_loop(self, eqn: Eqn) -> None:
        def trip(counter: Any, carries: list[Any]) -> list[Any]:
            return self.run(eqn.params["body"], counter, *carries)

        self.bind(eqn.outvars, self.repeat(eqn, trip, [self.get(var) for var in eqn.invars]))

    def repeat(self, eqn: Eqn, trip: Callable[[Any, list[Any]], list[Any]], init: list[Any]) -> list[Any]:
        trips = as_int64(self.integer(eqn.params["trips"]))
        start = (as_int64(counter_of(eqn.params["body"]).lo), init)
        return lax.while_loop(
            lambda state: state[0] < trips, lambda state: (state[0] + 1, trip(*state)), start
        )[1]

    def emit_while_loop(self, eqn: Eqn) -> None:
        def test(carries: list[Any]) -> Any:
            return self.run(eqn.params["test"], *carries)[0] != 0

        init = [self.get(var) for var in eqn.invars]
        self.bind(
            eqn.outvars, lax.while_loop(test, lambda carries: self.run(eqn.params["body"], *carries), init)
        )

    def emit_cond(self, eqn: Eqn) -> None:
        tensors = tensor_results(eqn)
        branches = [functools.partial(self.leave, eqn, branch, tensors) for branch in eqn.params["branches"]]
        self.receive(eqn, tensors, lax.cond(self.holds(eqn.params["pred"]), branches[1], branches[0]))

    def emit_launch(self, eqn: Eqn) -> None:
        tensors = tensor_results(eqn)
        self.receive(eqn, tensors, self.leave(eqn, eqn.params["body"], tensors, *map(self.get, eqn.invars)))

    def emit_call(self, eqn: Eqn) -> None:
        callee = eqn.params["callee"]
        if callee not in self.compiled:
            run = functools.partial(self.call, callee)
            self.compiled[callee] = jax.jit(run) if self.compiles_calls_once else run
        self.bind(eqn.outvars, self.compiled[callee](*map(self.get, eqn.invars)))

    def call(self, callee: Callee, *args: Any) -> list[Any]:
        """A callee's symbols are its own, though their names may be the caller's too."""
        around, self.known = self.known, ChainMap()
        results = self.run(callee.program, *args)
        self.known = around
        return results

    def leave(self, eqn: Eqn, region: Region, tensors: Sequence[int], *args: Any) -> list[Any]:
        """Runs a region of `eqn`, giving its results at `tensors` and then the symbols that `eqn` binds."""
        with self.nested():
            self.enter(region, *args)
            symbols = [as_int64(self.integer(inner)) for inner in escaping(eqn, region).values()]
            return [*(self.get(region.outvars[index]) for index in tensors), *symbols]

    def receive(self, eqn: Eqn, tensors: Sequence[int], results: Sequence[Any]) -> None:
        self.bind([eqn.outvars[index] for index in tensors], results[: len(tensors)])
        self.known.update(zip(escaping(eqn, eqn.regions[0]), results[len(tensors) :], strict=True))


def tensor_results(eqn: Eqn) -> list[int]:
    return [index for index, var in enumerate(eqn.outvars) if not isinstance(var.aval, ScalarType)]


def escaping(eqn: Eqn, region: Region) -> dict[Int, Int]:
    """For each symbol that `eqn` binds, what it stands for inside `region`."""
    pairs = (zip(outer.aval.ints, inner.aval.ints) for outer, inner in zip(eqn.outvars, region.outvars))
    return {symbol: inner for pair in pairs for symbol, inner in pair if symbol in eqn.binds}
