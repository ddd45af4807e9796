"""`check=True`: runs a program on the reference back end, watching for faults, and again after each pass."""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jtile.lowering.evaluate import Evaluator, as_int64
from jtile.lowering.passes.accesses import Opaque, carry_accesses
from jtile.primitives.errors import CheckError, Line
from jtile.primitives.ir import Boxed, Eqn, Region
from jtile.primitives.ops.boxes import masked
from jtile.primitives.ops.overhang import read_window, write_window
from jtile.primitives.ops.windows import written_box
from jtile.primitives.types import integer_range, is_float

_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_UNWRITTEN = -1
_NOISE = 1e-6  # what cancellation may leave of a result that should be 0
_BAD_VARIANT = "it must do what so many trips of the body do"
_OUR_FAULT = 'unless rounding broke a tie, this is a fault in jtile, which backend="xla" avoids'


class Fault(NamedTuple):
    """Something that can go wrong. Each `{}` in `message` stands for a value known at run time."""

    message: str
    line: Line | None


class Watch(NamedTuple):
    """What the checker carries through the program."""

    fault: Any  # the number of the first fault met, or -1
    values: Any
    writers: dict[
        int, Any
    ]  # for each watched carry, by element: twice the trip that wrote it, plus 1 for a set


class Checker(Evaluator):
    """Evaluates a program and its checks. `watch` rides in every loop and branch."""

    def __init__(self, program: Region) -> None:
        super().__init__()
        self.faults: list[Fault] = []
        counts = (len(eqn.params.get("values", ())) for eqn in program.walk())
        self.watch = Watch(as_int64(-1), jnp.zeros(max(4, *counts, 0), np.int64), {})
        self.watched: dict[
            Eqn, list[tuple[int, Any]]
        ] = {}  # by `assemble`: a key of `writers`, and a counter

    def require(self, holds: Any, fault: Fault, *values: Any) -> None:
        first = (self.watch.fault < 0) & ~holds
        recorded = [*map(as_int64, values), *[as_int64(0)] * (self.watch.values.size - len(values))]
        self.watch = self.watch._replace(
            fault=jnp.where(first, len(self.faults), self.watch.fault),
            values=jnp.where(first, jnp.stack(recorded), self.watch.values),
        )
        self.faults.append(fault)

    def emit_check(self, eqn: Eqn) -> None:
        fault = Fault(eqn.params["message"], eqn.line)
        self.require(self.holds(eqn.params["holds"]), fault, *self.ints(eqn.params["values"]))

    def emit_check_overflow(self, eqn: Eqn) -> None:
        name, dtype = eqn.params["operator"], eqn.params["dtype"]
        a, b = (jnp.asarray(as_int64(x)) for x in self.ints(eqn.params["operands"]))
        wrapped, rough = getattr(operator, name)(a, b), getattr(operator, name)(a * 1.0, b * 1.0)
        lo, hi = integer_range(dtype)
        fits = (lo <= wrapped) & (wrapped <= hi) & (abs(rough - wrapped) < 2.0**62)
        self.require(
            fits, Fault(f"scalar overflow: {{}} {_SIGNS[name]} {{}} does not fit in {dtype}", eqn.line), a, b
        )

    def emit_assemble(self, eqn: Eqn) -> None:
        super().emit_assemble(eqn)
        (dst, src), offsets = (var.aval for var in eqn.invars), eqn.params["offsets"]
        box, at = self.ints(written_box(dst, src, offsets)), self.ints(offsets)
        for key, counter in self.watched.get(eqn, ()) if dst.size and src.size else ():
            trip, sets = self.integer(counter), not eqn.params["add"]
            before = masked(Boxed(read_window(self.watch.writers[key], src.shape, at), box), _UNWRITTEN)
            clashes = (before != _UNWRITTEN) & (before // 2 != trip) & (sets | (before % 2 == 1))
            other = jnp.where(clashes, before // 2, -1).max()
            message = (
                "trips {} and {} of a loop with parallel=True write the same place; "
                "only additions may overlap, so drop `parallel=True` or separate the windows"
            )
            self.require(other < 0, Fault(message, eqn.line), other, trip)
            marks = Boxed(jnp.maximum(before, 2 * trip + sets), box)
            writers = {**self.watch.writers, key: write_window(self.watch.writers[key], marks, at, add=False)}
            self.watch = self.watch._replace(writers=writers)

    def emit_loop(self, eqn: Eqn) -> None:
        outer = self.watch.writers
        for index, var in enumerate(eqn.invars if eqn.params["parallel"] else ()):
            with contextlib.suppress(Opaque):  # the compiler refuses such a loop
                key = len(self.watch.writers)
                for access in carry_accesses(eqn, index):
                    self.watched.setdefault(access.eqn, []).append(
                        (key, eqn.params["body"].invars[0].aval.expr)
                    )
                blank = jnp.full(var.aval.shape, _UNWRITTEN, np.int64)
                self.watch = self.watch._replace(writers={**self.watch.writers, key: blank})
        super().emit_loop(eqn)
        self.watch = self.watch._replace(writers={key: self.watch.writers[key] for key in outer})

    def repeat(self, eqn: Eqn, trip: Callable[[Any, list[Any]], list[Any]], init: list[Any]) -> list[Any]:
        def watched_trip(counter: Any, state: list[Any]) -> list[Any]:
            *carries, self.watch = state
            return [*trip(counter, carries), self.watch]

        *results, self.watch = super().repeat(eqn, watched_trip, [*init, self.watch])
        return results

    def emit_while_loop(self, eqn: Eqn) -> None:
        def tested(carries: list[Any]) -> tuple[Any, list[Any], Watch]:
            return self.run(eqn.params["test"], *carries)[0] != 0, carries, self.watch

        def trip(state: tuple[Any, list[Any], Watch]) -> tuple[Any, list[Any], Watch]:
            _, carries, self.watch = state
            return tested(self.run(eqn.params["body"], *carries))

        start = tested([self.get(var) for var in eqn.invars])
        _, results, self.watch = lax.while_loop(lambda state: state[0], trip, start)
        self.bind(eqn.outvars, results)

    def leave(self, eqn: Eqn, region: Region, tensors: Sequence[int], *args: Any) -> list[Any]:
        before = self.watch
        results = [*super().leave(eqn, region, tensors, *args), self.watch]
        self.watch = before
        return results

    def receive(self, eqn: Eqn, tensors: Sequence[int], results: Sequence[Any]) -> None:
        *results, self.watch = results
        super().receive(eqn, tensors, results)


def checked(
    stages: Sequence[tuple[str, Region]], backend: str, arrays: Sequence[Any], results: list[Any]
) -> Any:
    """The `results` that a back end made of the last of `stages`, held back until no fault is found."""
    program = stages[0][1]
    checker = Checker(program)
    outcomes = [("", "", checker.run(program, *arrays))]
    for (_, before), (title, after) in itertools.pairwise(stages):
        if after is before:
            continue
        if title == "variants":  # the user's own code, which has not run yet
            outcomes.append(("a loop's variant", _BAD_VARIANT, checker.run(after, *arrays)))
        else:
            outcomes.append((f"the {title!r} pass", _OUR_FAULT, Evaluator().run(after, *arrays)))
    outcomes.append((f"the {backend!r} back end", _OUR_FAULT, results))
    dtypes = {var.aval.dtype for eqn in program.walk() for var in eqn.outvars}
    tolerance = max((float(jnp.finfo(dtype).eps) for dtype in dtypes if is_float(dtype)), default=0) ** 0.5
    for (*_, earlier), (culprit, advice, later) in itertools.pairwise(outcomes):
        for index, (old, new) in enumerate(zip(earlier, later)):
            changed = _changed(old, new, tolerance).sum()
            message = f"{culprit} changed {{}} element(s) of result {index}; {advice}"
            checker.require(changed == 0, Fault(message, None), changed)
    fault, values, _ = checker.watch
    raised = lambda: _raise_p.bind(fault, values, faults=tuple(checker.faults))  # noqa: E731
    sound = lax.cond(fault < 0, lambda: np.True_, raised)
    return [jnp.where(sound, result, jnp.zeros_like(result)) for result in results]


def _changed(before: Any, after: Any, tolerance: float) -> Any:
    """Where two results differ by more than rounding explains."""
    if not is_float(before.dtype):
        return jnp.asarray(before != after)
    before, after = (jnp.asarray(x, np.float64) for x in (before, after))
    scale = jnp.max(abs(before), where=jnp.isfinite(before), initial=0)
    return ~jnp.isclose(before, after, rtol=0, atol=tolerance * scale + _NOISE, equal_nan=True)


def _check_error(fault: Fault) -> CheckError:
    error = CheckError(fault.message)
    error.line = fault.line
    return error


def _lower_raise(context: Any, *operands: Any, faults: Sequence[Fault]) -> Any:
    def callback(number: Any, values: Any) -> Any:
        (message, line), remaining = faults[int(number)], iter(values.tolist())
        raise _check_error(Fault(re.sub(r"\{\}", lambda _: str(next(remaining, "?")), message), line))

    results, _, _ = mlir.emit_python_callback(
        context,
        callback,
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=True,
        returns_token=False,
    )
    return results


# Raises a `CheckError` from inside the compiled program. Unlike JAX's own callbacks, it logs nothing.
_raise_p = core.Primitive("jtile_raise")
_raise_p.def_abstract_eval(lambda *_, faults: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(_raise_p, _lower_raise)


def raise_failed_check(error: Exception) -> None:
    """If `error` is XLA's report of a `CheckError`, of which it keeps just the text, raises that again."""
    if found := re.search(r"CheckError: (.*)(?:\n  at (.*?):(\d+))?", str(error)):
        raise _check_error(Fault(found[1], Line(found[2], int(found[3])) if found[2] else None)) from None
