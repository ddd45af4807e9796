"""Lets an op be called on plain arrays outside any kernel, where it runs as a kernel of its own."""

from __future__ import annotations

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jtile.kernels import Kernel, kernel
from jtile.primitives.errors import FormatError
from jtile.primitives.ir import Region, is_tracing, require_visible
from jtile.primitives.scalars.scalar import is_scalar
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.storage.writer import dump_program
from jtile.primitives.tensor import Tensor

Op = TypeVar("Op", bound=Callable[..., Any])
_ARRAY = object()  # stands for an array among the static arguments
_IMMUTABLE = (numbers.Number, np.generic, str, np.dtype, type, jax.lax.Precision)


@functools.lru_cache(maxsize=512)
def _kernel_of(op: Callable[..., Any], tree: Any, static: tuple[tuple[str, Any], ...]) -> Kernel:
    def run(arrays: list[Any]) -> Any:
        remaining = iter(arrays)
        args, kwargs = jax.tree.unflatten(tree, [next(remaining) if x is _ARRAY else x for _, x in static])
        return op(*args, **kwargs)

    run.__name__ = getattr(op, "__name__", "op")
    return kernel(run)


@dataclasses.dataclass(frozen=True)
class _Traced:
    """A program that equals any other with the same text."""

    program: Region = dataclasses.field(compare=False)
    text: str


@functools.lru_cache(maxsize=512)
def _first_alike(traced: _Traced) -> Region:
    """Programs compare by identity, so handing JAX an earlier one spares a compilation."""
    return traced.program


def _run_afresh(made: Kernel, arrays: list[Any]) -> Any:
    """Traces again, since a function may depend on globals or attributes that have changed."""
    program = made.trace(arrays)
    try:
        data = dump_program(program.jaxpr)
    except FormatError:
        return program(arrays)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (*arrays, *program.traced.captured))
    if is_traced and any(fn.get("own_derivative") for fn in data["functions"]):
        return program(arrays)  # the text does not hold such a rule, and it may be about to be used
    text = json.dumps([data, [str(var.aval) for var in program.jaxpr.invars], program.x64])
    traced = program.traced._replace(program=_first_alike(_Traced(program.jaxpr, text)))
    return dataclasses.replace(program, traced=traced)(arrays)


def call_as_kernel(op: Callable[..., Any], args: tuple, kwargs: dict[str, Any], retrace: bool = False) -> Any:
    """`op`, with its arrays as a kernel's arguments and everything else static."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    for leaf in leaves:
        require_visible(leaf.scope if isinstance(leaf, Tensor) else None, "a tensor")
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]
    marked = [_ARRAY if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in leaves]
    # The text keeps apart constants that compare equal, such as 1, 1.0 and True.
    static = tuple((repr(leaf), leaf) for leaf in marked)
    if retrace or not all(leaf is _ARRAY or isinstance(leaf, _IMMUTABLE) for leaf in marked):
        return _run_afresh(_kernel_of.__wrapped__(op, tree, static), arrays)
    return _kernel_of(op, tree, static)(arrays)


def standalone(op: Op, *, on_scalars: bool = False) -> Op:
    """`op`, for use anywhere. With `on_scalars`, scalar operands alone give a `Scalar` even outside."""
    op = naming_arguments(op)

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_tracing() or (on_scalars and all(map(is_scalar, jax.tree.leaves((args, kwargs))))):
            return op(*args, **kwargs)
        return call_as_kernel(op, args, kwargs)

    return cast(Op, call)
