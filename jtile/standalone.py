"""Lets an op be called on plain arrays outside any kernel, where it runs as a kernel of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jtile.arguments import bind
from jtile.kernels import Kernel, kernel
from jtile.primitives.errors import DTypeError
from jtile.primitives.ir import is_tracing, require_visible
from jtile.primitives.scalars.scalar import is_scalar
from jtile.primitives.tensor import Tensor

Op = TypeVar("Op", bound=Callable[..., Any])

_ARRAY = object()  # stands for an array among the static arguments


@functools.lru_cache(maxsize=512)
def _kernel_of(op: Callable[..., Any], tree: Any, static: tuple[tuple[str, Any], ...]) -> Kernel:
    def run(arrays: list[Any]) -> Any:
        remaining = iter(arrays)
        args, kwargs = jax.tree.unflatten(tree, [next(remaining) if x is _ARRAY else x for _, x in static])
        return op(*args, **kwargs)

    run.__name__ = op.__name__
    return kernel(run)


def _naming_signature(op: Op) -> Op:
    """`op`, which tells a call that does not fit it what arguments it has."""

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except TypeError:
            bind(op.__name__, inspect.signature(op), args, kwargs)
            raise

    return cast(Op, call)


def standalone(op: Op, *, on_scalars: bool = False) -> Op:
    """`op`, for use anywhere. With `on_scalars`, scalar operands alone give a `Scalar` even outside."""

    op = _naming_signature(op)

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return op(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        if on_scalars and all(map(is_scalar, leaves)):
            return op(*args, **kwargs)
        for leaf in leaves:
            require_visible(leaf.scope if isinstance(leaf, Tensor) else None, "a tensor")
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]
        marked = [_ARRAY if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in leaves]
        # The text keeps apart constants that compare equal, such as 1, 1.0 and True.
        static = tuple((repr(leaf), leaf) for leaf in marked)
        if not all(isinstance(leaf, Hashable) for leaf in marked):
            raise DTypeError(
                f"{op.__name__} takes arrays, numbers and hashable options, but got {args} and {kwargs}"
            )
        # A function may close over values that have changed since the last call, so it is traced anew.
        build = (
            _kernel_of.__wrapped__
            if any(getattr(leaf, "__closure__", None) for leaf in marked)
            else _kernel_of
        )
        return build(op, tree, static)(arrays)

    return cast(Op, call)
