"""`with_gradient`: a kernel that brings its own backward pass, and still works under `jax.jvp`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jtile.primitives.errors import DTypeError, ShapeError
from jtile.primitives.ops.elementwise import astype
from jtile.primitives.ops.packing import Packed, pack
from jtile.primitives.types import is_float

Arguments = dict[str, Any]


class WithGradient:
    """A jtile function, with the function that gives its gradients."""

    def __init__(self, backward: Callable[..., Arguments], forward: Callable[..., Any]) -> None:
        if not callable(backward) or not inspect.isfunction(forward):
            raise DTypeError("with_gradient takes a function, and decorates a plain one, beneath `jt.kernel`")
        kinds = {parameter.kind.name for parameter in inspect.signature(forward).parameters.values()}
        if not kinds <= {"POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"}:
            raise DTypeError(
                f"with_gradient passes arguments by name, so {forward.__name__} must take them so"
            )
        functools.update_wrapper(self, forward, updated=())
        self.forward, self.backward = forward, backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pair(*args, **kwargs)[0]

    def _pair(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not isinstance(pair := self.forward(*args, **kwargs), tuple) or len(pair) != 2:
            raise DTypeError(f"{self.forward.__name__} has a gradient, so must return (result, residuals)")
        return pair

    def stage(
        self, plain: Callable[..., Any], run: Callable[..., Any], dynamic: Arguments, fixed: Arguments
    ) -> Any:
        """`plain(**dynamic)`, with its transpose replaced. `run(fn, *trees)` calls `fn` as a kernel."""
        leaves, tree = jax.tree.flatten(dynamic)
        given = jax.tree.leaves(dynamic, is_leaf=lambda x: isinstance(x, Packed))

        def primal(*leaves: Any) -> Any:
            return plain(**jax.tree.unflatten(tree, leaves))

        def forward(dynamic: Arguments) -> Any:
            return self._pair(**fixed, **dynamic)

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            out, residuals = run(forward, jax.tree.unflatten(tree, primals))
            results, out_tree = jax.tree.flatten(out)
            floats = [n for n, x in enumerate(results) if _holds_floats(x)]
            moving = [
                n for n, x in enumerate(tangents) if not isinstance(x, SymbolicZero) and _holds_floats(x)
            ]

            def push(known: Any, tangents: Sequence[Any]) -> list[Any]:
                def partial(*values: Any) -> list[Any]:
                    results = jax.tree.leaves(primal(*_replaced(known[0], moving, values)))
                    return [results[n] for n in floats]

                return jax.jvp(partial, [known[0][n] for n in moving], list(tangents))[1]

            def backward(residuals: Any, d_out: Any, dynamic: Arguments) -> list[Any]:
                gradients = _matched(self.backward(residuals, d_out, **fixed, **dynamic), dynamic)
                return [_stored_like(given[n], gradients[n]) for n in moving]

            def pull(known: Any, cotangents: Sequence[Any]) -> list[Any]:
                d_out = jax.tree.unflatten(out_tree, _replaced([None] * len(results), floats, cotangents))
                return run(backward, known[1], d_out, jax.tree.unflatten(tree, known[0]))

            like, moved = [results[n] for n in floats], [tangents[n] for n in moving]
            pushed = _linear(push, pull, like, (list(primals), residuals), moved)
            zeros = [zero_from_primal(x, symbolic_zeros=True) for x in results]
            return out, jax.tree.unflatten(out_tree, _replaced(zeros, floats, pushed))

        differentiable = jax.custom_jvp(primal)
        differentiable.defjvp(rule, symbolic_zeros=True)
        return differentiable(*leaves)


def with_gradient(backward: Callable[..., Arguments]) -> Callable[[Callable[..., Any]], WithGradient]:
    """Decorates a jtile function that returns `(result, residuals)`; its callers see just the result.

    For `jax.grad`, the jtile function `backward(residuals, d_result, **arguments)` gives a dict with
    the gradient of each argument that holds floats. Under `jax.jvp`, and inside another kernel, the
    function is differentiated like any other.
    """
    return functools.partial(WithGradient, backward)


def _holds_floats(x: Any) -> bool:
    return hasattr(x, "dtype") and is_float(x.dtype)


def _replaced(items: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, values, strict=True))
    return [new.get(place, item) for place, item in enumerate(items)]


def _stored_like(argument: Any, gradient: Any) -> Any:
    """A kernel sees a packed argument unpacked, but JAX wants the gradient of its raw data."""
    return pack(gradient, argument.layout).data if isinstance(argument, Packed) else gradient


def _matched(gradients: Any, arguments: Arguments) -> list[Any]:
    """A gradient for each leaf of `arguments`, in its type; `None` for a leaf that is not a float."""
    matched = []
    for name, argument in sorted(arguments.items()):
        leaves = jax.tree.leaves(argument)
        given = jax.tree.leaves(gradients.get(name)) if isinstance(gradients, dict) else []
        shapes, wanted = [jnp.shape(x) for x in given], [x.shape for x in leaves if _holds_floats(x)]
        if shapes != wanted:
            raise ShapeError(
                f"the gradients must be a dict whose {name!r} has the shapes {wanted}, but got {shapes}"
            )
        matched += [astype(given.pop(0), x.dtype) if _holds_floats(x) else None for x in leaves]
    return matched


# `push(known, tangents)`, which is linear in the tangents and whose transpose is `pull(known, cotangents)`.
# The operands are arrays with the types of the results, then the known ones, and then the tangents.
_linear_p = core.Primitive("jtile_linear")
_linear_p.multiple_results = True


def _linear(push: Any, pull: Any, like: Sequence[Any], known: Any, tangents: Sequence[Any]) -> list[Any]:
    leaves, tree = jax.tree.flatten(known)
    counts = len(like), len(leaves)
    return _linear_p.bind(*like, *leaves, *tangents, push=push, pull=pull, tree=tree, counts=counts)


def _parts(operands: Sequence[Any], tree: Any, counts: tuple[int, int]) -> tuple[list[Any], Any, list[Any]]:
    start, stop = counts[0], sum(counts)
    return list(operands[:start]), jax.tree.unflatten(tree, operands[start:stop]), list(operands[stop:])


def _push(*operands: Any, push: Any, pull: Any, **layout: Any) -> list[Any]:
    return push(*_parts(operands, **layout)[1:])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(
        functools.partial(_push, **params), list(primals), list(map(ad.instantiate_zeros, tangents))
    )


def _transpose(cotangents: Sequence[Any], *operands: Any, push: Any, pull: Any, **layout: Any) -> list[Any]:
    _, known, tangents = _parts(operands, **layout)
    pulled = pull(known, list(map(ad.instantiate_zeros, cotangents)))
    linear = [x if ad.is_undefined_primal(tangent) else None for x, tangent in zip(pulled, tangents)]
    return [*[None] * sum(layout["counts"]), *linear]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, push: Any, pull: Any, **layout: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    (like, known, tangents), (like_axes, known_axes, tangent_axes) = (
        _parts(items, **layout) for items in (operands, axes)
    )
    like, tangents = (
        [batching.bdim_at_front(x, axis, size) for x, axis in zip(*pair)]
        for pair in ((like, like_axes), (tangents, tangent_axes))
    )
    push, pull = (jax.vmap(function, (known_axes, 0)) for function in (push, pull))
    return _linear(push, pull, like, known, tangents), [0] * len(like)


_linear_p.def_impl(_push)
_linear_p.def_abstract_eval(lambda *types, counts, **_: [x.to_tangent_aval() for x in types[: counts[0]]])
mlir.register_lowering(_linear_p, mlir.lower_fun(_push))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = lambda _, *args, **params: _batch(*args, **params)
