"""Tracing a Python function into a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jtile.primitives.control.values import from_var, to_var
from jtile.primitives.errors import Error, TraceError, at_line, line_of
from jtile.primitives.ir import Region, Var, fresh_scalar, new_program
from jtile.primitives.ops.windows import fill
from jtile.primitives.scalars.scalar import Scalar, is_scalar
from jtile.primitives.signs.verify import verify_signs
from jtile.primitives.tensor import Tensor, array_type
from jtile.primitives.types import Type


class Traced(NamedTuple):
    """A program whose last parameters take `captured`, the arrays that the function closed over."""

    program: Region
    captured: list[Any]
    results: Any  # the pytree structure
    names: Sequence[str] = ()  # of the parameters, for reports


def argument_type(array: Any, name: str) -> Type:
    """0-d integers arrive as scalars, and every other array as a fully valid tensor."""
    type_ = array_type(array)
    return (
        fresh_scalar(name, type_.dtype, type_.weak) if not type_.shape and type_.dtype.kind in "iu" else type_
    )


def _called(fn: Callable[..., Any], params: Sequence[Var]) -> Any:
    try:
        return fn(*map(from_var, params))
    except TypeError as error:
        # JAX refuses a foreign value by its type alone, with no hook through which to explain why.
        if isinstance(error, Error) or not any(str(kind) in str(error) for kind in (Tensor, Scalar)):
            raise
        with at_line(line_of(error)):
            raise TraceError(
                "JAX functions cannot take a kernel's tensors or scalars; use the `jt` op of the same "
                "name, or `jt.map` for any elementwise JAX function"
            ) from error
    except IndexError as error:
        if "only integers, slices" not in str(error):  # NumPy and JAX both begin so
            raise
        with at_line(line_of(error)):
            raise TraceError(
                f"{error}; to index an array by a tensor or scalar, write `jt.asarray(array)[index]`"
            ) from error


def trace_program(fn: Callable[..., Any], arrays: Sequence[Any], names: Sequence[str]) -> Traced:
    """Traces `fn(*tensors_and_scalars)`. The program's results are zero outside their boxes."""
    with new_program() as scope:
        params = [Var(argument_type(array, name)) for array, name in zip(arrays, names, strict=True)]
        leaves, tree = jax.tree.flatten(_called(fn, params))
        results = scope.results = [to_var(leaf if is_scalar(leaf) else fill(leaf)) for leaf in leaves]
        verify_signs()
    program = Region([*params, *(var for _, var in scope.captured.values())], results, scope.eqns)
    return Traced(program, [array for array, _ in scope.captured.values()], tree, names)
