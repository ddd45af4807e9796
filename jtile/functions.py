"""The kernel calls within any JAX function, such as a gradient, for the reports and the tuner."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jtile.call import Call, kernel_p
from jtile.kernels import CALLS_KERNELS, Kernel, kernel
from jtile.primitives import compat
from jtile.primitives.errors import ArgumentError, DTypeError, Error, UnsupportedError
from jtile.primitives.ir import current_scope
from jtile.reports.kernels import abstract_arguments

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_NUMBERS = (int, float)


class Fixed(NamedTuple):
    """The arguments of a call that are not traced, such as flags and names. It can be a static argument."""

    tree: Any
    leaves: tuple[Any, ...]  # `None` for each traced one

    @staticmethod
    def split(args: tuple, kwargs: dict[str, Any], numbers: bool) -> tuple[Fixed, list[Any]]:
        """Also gives the traced leaves: the arrays and, with `numbers`, Python's ints and floats."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        moves = [isinstance(x, _ARRAYS) or (numbers and type(x) in _NUMBERS) for x in leaves]
        fixed = tuple(None if traced else (type(x), x) for x, traced in zip(leaves, moves))
        return Fixed(tree, fixed), list(itertools.compress(leaves, moves))

    def apply(self, fn: Callable[..., Any], *traced: Any) -> Any:
        rest = iter(traced)
        args, kwargs = jax.tree.unflatten(self.tree, [x[1] if x else next(rest) for x in self.leaves])
        return fn(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Staged:
    """A function, traced for some arguments."""

    jaxpr: Any
    operands: list[Any]
    results: Any  # their tree
    numbers: bool = True  # whether Python's numbers were traced

    @staticmethod
    def of(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Staged:
        """Python's numbers are traced, unless `fn` needs them static."""
        if not callable(fn):
            raise DTypeError(f"expected a function, but got {fn!r:.60}")

        def trace(numbers: bool) -> Staged:
            fixed, leaves = Fixed.split(args, kwargs, numbers)
            staged = Staged.flat(functools.partial(fixed.apply, fn), leaves)
            return dataclasses.replace(staged.trimmed(), numbers=numbers)

        with contextlib.suppress(Error, TypeError, ValueError, IndexError):
            return trace(numbers=True)
        return trace(numbers=False)

    @staticmethod
    def flat(fn: Callable[..., Any], leaves: Sequence[Any]) -> Staged:
        closed, shapes = compat.make_jaxpr(lambda *xs: fn(*xs), *leaves, return_shape=True)
        jaxpr, constants = compat.constants_as_inputs(closed)
        return Staged(jaxpr, [*constants, *leaves], jax.tree.structure(shapes))

    def trimmed(self) -> Staged:
        """Without the dead code that `jit` would drop, such as residuals that nothing reads."""
        return dataclasses.replace(self, jaxpr=compat.without_dead_code(self.jaxpr))

    def real_operands(self, user: str) -> list[Any]:
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in self.operands):
            raise UnsupportedError(f"{user} times real calls; give it arrays, and call it outside `jax.jit`")
        return self.operands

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


def kernel_or_function(fn: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Kernel | None, Staged]:
    """A plain function is JAX code if it calls kernels, and otherwise a kernel's body; or what it can be.

    The two differ: within a kernel the result of another keeps its valid box, and outside it is padded.
    """
    made = fn if isinstance(fn, Kernel) else kernel(fn)
    if made is not fn and not _is_plain_body(fn, args, kwargs):
        try:
            _ = (staged := Staged.of(fn, args, kwargs)).calls
            return None, staged
        except Exception:  # if it is no body either, both errors are shown
            made.trace(*args, **kwargs)
    program = made.trace(*args, **kwargs)
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((args, kwargs)))
    operands = abstract_arguments(program.jaxpr.invars) if is_abstract else program.operands(*args, **kwargs)
    return made, Staged.flat(program.run_flat, operands)


def _is_plain_body(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether `fn` traces as a kernel that calls no other."""
    memos = []

    @functools.wraps(fn, updated=())
    def body(*args: Any, **kwargs: Any) -> Any:
        memos.append(current_scope().memo)
        return fn(*args, **kwargs)

    try:
        kernel(body).trace(*args, **kwargs)
    except Exception:  # JAX code may fail in any way on tensors
        return False
    return CALLS_KERNELS not in memos[0]
