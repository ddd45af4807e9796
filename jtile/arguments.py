"""What a kernel accepts as an argument, and the shape of a call, by which a program checks later ones."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jtile.primitives.errors import ArgumentError, DTypeError, TraceError
from jtile.primitives.ir import require_visible
from jtile.primitives.scalars.scalar import Scalar
from jtile.primitives.signatures import mismatch
from jtile.primitives.storage.trees import describe, outline
from jtile.primitives.tensor import Tensor, require_fit


def require_argument(what: str, leaf: Any) -> None:
    if isinstance(leaf, Tensor | Scalar):
        require_visible(leaf.scope, what)
        raise TraceError(f"{what} is the symbolic {leaf!r}; pass an int") from None
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted():
        raise ArgumentError(f"{what} was donated or deleted; pass the result that replaced it") from None
    require_fit(what, leaf)
    dtype = getattr(leaf, "dtype", object)
    if not (isinstance(leaf, numbers.Real) or dtype == np.bool_ or jax.dtypes.issubdtype(dtype, np.number)):
        raise DTypeError(
            f"{what} must hold arrays and numbers, but holds {leaf!r:.60}; or list it in `static_argnames`"
        ) from None


def may_be_cut(leaf: Any) -> bool:
    """Whether `leaf` is one of NumPy's 64-bit integers, which JAX may narrow with no check."""
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.itemsize == 8 and leaf.dtype.kind in "iu"


class Parameter(NamedTuple):
    """A kernel's parameter, as it was when the kernel was traced."""

    name: str
    kind: str  # the name of an `inspect.Parameter` kind
    static: bool
    given: Any  # a static argument's text, or another's outline; `None` if it was left to its default

    @staticmethod
    def of_call(bound: inspect.BoundArguments, static: Collection[str]) -> tuple[Parameter, ...]:
        def given(name: str) -> Any:
            if name not in bound.arguments:
                return None
            value = bound.arguments[name]
            return describe(value) if name in static else outline(jax.tree.structure(value))

        parameters = bound.signature.parameters.values()
        return tuple(Parameter(p.name, p.kind.name, p.name in static, given(p.name)) for p in parameters)


def signature_of(parameters: Collection[Parameter]) -> inspect.Signature:
    return inspect.Signature(
        [inspect.Parameter(p.name, getattr(inspect.Parameter, p.kind)) for p in parameters]
    )


def matching_leaves(
    what: str, parameters: tuple[Parameter, ...], args: tuple, kwargs: dict
) -> list[tuple[str, Any]]:
    """The arrays of a call that is like the traced one, each with the words that name it in an error."""
    signature = signature_of(parameters)
    try:
        bound = signature.bind_partial(*args, **kwargs)
    except TypeError as error:
        raise mismatch(what, signature, kwargs, error) from None
    leaves = []
    for traced, now in zip(parameters, Parameter.of_call(bound, [p.name for p in parameters if p.static])):
        label = f"the argument {traced.name!r} of {what}"
        if now != traced and not (now.static and now.given is None):
            before, after = ("nothing" if p.given is None else repr(p.given) for p in (traced, now))
            raise ArgumentError(
                f"{label} was traced as {before:.200}, but is now {after:.200}; trace it again"
            )
        if not traced.static:
            leaves += [(label, leaf) for leaf in jax.tree.leaves(bound.arguments.get(traced.name))]
    return leaves
