"""`with_gradient`: a function that brings its own backward pass, which becomes part of the program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtile.primitives.checks import checking
from jtile.primitives.control.gradient import build_gradient
from jtile.primitives.errors import DTypeError, ShapeError
from jtile.primitives.ir import Eqn, Region, Var, current_scope, is_tracing
from jtile.primitives.ops.elementwise import astype, stop_gradient
from jtile.primitives.ops.packing import Packed
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.signatures import bind, naming_arguments
from jtile.primitives.tensor import Tensor, as_tensor
from jtile.primitives.types import TensorType, is_float
from jtile.standalone import call_as_kernel

Arguments = dict[str, Any]
# The functions whose rules are being traced. A rule may call its own function, which must not start again.
_open_rules: ContextVar[tuple[WithGradient, ...]] = ContextVar("open_rules", default=())


class WithGradient:
    """A jtile function, with the function that gives its gradients."""

    def __init__(self, backward: Callable[..., Arguments], forward: Callable[..., Any]) -> None:
        if not callable(backward) or not inspect.isfunction(forward):
            raise DTypeError("with_gradient takes a function, and decorates a plain one, beneath `jt.kernel`")
        self.signature = inspect.signature(forward)
        kinds = {parameter.kind.name for parameter in self.signature.parameters.values()}
        if not kinds <= {"POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"}:
            raise DTypeError(
                f"with_gradient passes arguments by name, so {forward.__name__} must take them so"
            )
        functools.update_wrapper(self, forward, updated=())
        self.forward, self.backward = forward, backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return call_as_kernel(self, args, kwargs, retrace=True)
        bound = bind(self.forward.__name__, self.signature, args, kwargs)
        given = {name: _float_tensors(x) for name, x in bound.arguments.items()}
        inputs = [x.ir for tensors in given.values() for x in tensors]
        bound.apply_defaults()

        eqns = current_scope().eqns
        start = len(eqns)
        if not isinstance(pair := self.forward(**bound.arguments), tuple) or len(pair) != 2:
            raise DTypeError(f"{self.forward.__name__} has a gradient, so must return (result, residuals)")
        result, residuals = pair
        leaves, tree = jax.tree.flatten(result)
        values = [as_tensor(x).ir for x in leaves if _holds_floats(x)]
        if not values or not inputs or self in _open_rules.get():
            return result
        enclosed = _through_closures(eqns[start:], inputs, values)

        def rebuilt(floats: Sequence[Var], other: Callable[[Any], Any]) -> Any:
            tensors = map(Tensor, floats)
            return jax.tree.unflatten(tree, [next(tensors) if _holds_floats(x) else other(x) for x in leaves])

        def backward(*cotangents: Var) -> list[Var]:
            gradients = self.backward(residuals, rebuilt(cotangents, lambda _: None), **bound.arguments)
            return [*_matched(gradients, given), *(cotangents if enclosed else ())]

        return rebuilt(self._with_rule(values, [*inputs, *enclosed], backward), lambda x: x)

    def _with_rule(self, values: list[Var], inputs: list[Var], backward: Callable[..., Any]) -> list[Var]:
        token = _open_rules.set((*_open_rules.get(), self))
        try:
            with checking(False):
                return build_gradient(values, inputs, backward)
        except Exception as error:  # it matters only to a caller that differentiates
            return build_gradient(values, inputs, lambda *_: [], refusal=error)
        finally:
            _open_rules.reset(token)


@naming_arguments
def with_gradient(backward: Callable[..., Arguments]) -> Callable[[Callable[..., Any]], WithGradient]:
    """Decorates a jtile function that returns `(result, residuals)`; its callers see just the result.

    The jtile function `backward(residuals, d_result, **arguments)` gives a dict with the gradient of each
    argument that holds floats. The rule holds wherever the function is called, and `jax.jvp` uses its
    transpose. Tensors that the function closes over get their ordinary derivatives.
    """
    return functools.partial(WithGradient, backward)


def _holds_floats(x: Any) -> bool:
    return hasattr(x, "dtype") and hasattr(x, "shape") and not isinstance(x, type) and is_float(x.dtype)


def _float_tensors(tree: Any) -> list[Tensor]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Packed))
    return [as_tensor(x) for x in leaves if _holds_floats(x) and not isinstance(x, np.generic)]


def _through_closures(eqns: Sequence[Eqn], inputs: Sequence[Var], values: Sequence[Var]) -> list[Var]:
    """`values` again, as functions of only what `eqns` close over; nothing if that cannot have a tangent."""
    fixed = {
        var for array, var in current_scope().captured.values() if not isinstance(array, jax.core.Tracer)
    }
    outer = set(Region([], values, eqns).uses.vars) - fixed - set(inputs)
    if not any(isinstance(var.aval, TensorType) and is_float(var.aval.dtype) for var in outer):
        return []
    rewriter = Rewriter()
    rewriter.vars.update({var: stop_gradient(Tensor(var)).ir for var in inputs})
    return rewriter.inline(Region([], values, eqns))


def _matched(gradients: Any, arguments: dict[str, list[Tensor]]) -> list[Var]:
    """A gradient for each of the arguments' tensors, in its type."""
    matched = []
    for name, tensors in arguments.items():
        given = jax.tree.leaves(gradients.get(name)) if isinstance(gradients, dict) else []
        shapes, wanted = [jnp.shape(x) for x in given], [x.shape for x in tensors]
        if wanted and shapes != wanted:
            raise ShapeError(
                f"the gradients must be a dict whose {name!r} has the shapes {wanted}, but got {shapes}"
            )
        matched += [astype(gradient, x.dtype).ir for gradient, x in zip(given, tensors)]
    return matched
