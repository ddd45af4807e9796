"""The kernel calls within any JAX function, such as a gradient, for the reports and the tuner."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jtile.call import Call, kernel_p
from jtile.kernels import Kernel, kernel
from jtile.primitives import compat
from jtile.primitives.errors import ArgumentError, DTypeError, Error
from jtile.program import Program


@dataclasses.dataclass(frozen=True)
class Staged:
    """A function, traced for some arguments. `trim` drops the dead code that `jit` would."""

    jaxpr: Any
    operands: list[Any]
    results: Any  # their tree

    @staticmethod
    def of(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any], *, trim: bool = True) -> Staged:
        if not callable(fn):
            raise DTypeError(f"expected a function, but got {fn!r:.60}")
        leaves, tree = jax.tree.flatten((args, kwargs))

        def flat(*leaves: Any) -> Any:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            return fn(*args, **kwargs)

        closed, shapes = compat.make_jaxpr(flat, *leaves, return_shape=True)
        jaxpr, constants = compat.constants_as_inputs(closed)
        jaxpr = compat.without_dead_code(jaxpr) if trim else jaxpr
        return Staged(jaxpr, [*constants, *leaves], jax.tree.structure(shapes))

    @property
    def calls(self) -> list[Call]:
        """Each distinct call, in order. There is at least one."""
        found: dict[Call, Call] = {}
        self.changing(lambda call: found.setdefault(call, call))
        if not found:
            raise ArgumentError("the function calls no jtile kernel; is `jt.kernel` missing?")
        return list(found)

    def changing(self, change: Callable[[Call], Call]) -> Staged:
        def visit(eqn: Any) -> Any:
            return (
                eqn.replace(params={"call": change(eqn.params["call"])}) if eqn.primitive is kernel_p else eqn
            )

        return dataclasses.replace(self, jaxpr=compat.map_equations(self.jaxpr, visit))

    def run(self, *operands: Any) -> Any:
        return jax.tree.unflatten(self.results, jax.core.eval_jaxpr(self.jaxpr, [], *operands))


def traced(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[Program | None, Staged]:
    """A kernel's call, with its program. A function is a kernel's body if it can be, or else JAX code."""
    try:
        program = (fn if isinstance(fn, Kernel) else kernel(fn)).trace(*args, **kwargs)
    except (Error, TypeError) as as_kernel:
        if isinstance(fn, Kernel):
            raise
        try:
            staged = Staged.of(fn, args, kwargs)
            _ = staged.calls
        except Error:
            raise as_kernel from None
        return None, staged
    return program, Staged.of(program.run_flat, tuple(program.operands(*args, **kwargs)), {}, trim=False)
