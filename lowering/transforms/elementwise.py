"""The derivatives of elementwise functions, which JAX supplies, as elementwise functions again."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from jtile.lowering.transforms.boxes import cast
from jtile.lowering.transforms.programs import Flags
from jtile.primitives import compat
from jtile.primitives.errors import Error, UnsupportedError
from jtile.primitives.ir import Var
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops import reductions
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.ops.scalar_fn import ScalarFn, trace_scalar_fn
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import is_float, replaced


class Derivative(NamedTuple):
    """`fn` takes those that `needs` marks of: the (co)tangents, the operands and the result."""

    fn: ScalarFn
    needs: Flags

    def __call__(self, changes: Sequence[Tensor], operands: Sequence[Var], result: Var) -> Tensor:
        given = itertools.compress([*changes, *map(Tensor, (*operands, result))], self.needs)
        args = [cast(x, param.aval.dtype) for x, param in zip(given, self.fn.jaxpr.invars, strict=True)]
        return args[0] if self.fn.is_identity else Tensor(map_p(*(x.ir for x in args), fn=self.fn))


@functools.lru_cache(maxsize=4096)
def pullback(fn: ScalarFn, place: int) -> Derivative | None:
    """The cotangent of one operand; `None` if it is always 0."""
    if not is_float(fn.result.dtype) or not is_float(fn.jaxpr.invars[place].aval.dtype):
        return None

    def pull(cotangent: Any, *xs: Any) -> tuple[Any, Any]:
        result, back = jax.vjp(lambda x: fn.call(*replaced(xs, place, x)), xs[place])
        return result, back(cotangent)[0]

    return _derivative(fn, f"{fn.name}_vjp", pull, [fn.result])


@functools.lru_cache(maxsize=4096)
def pushforward(fn: ScalarFn, places: tuple[int, ...]) -> Derivative | None:
    """The tangent of the result, given those of the operands at `places`."""

    def push(*args: Any) -> tuple[Any, Any]:
        tangents, xs = args[: len(places)], args[len(places) :]

        def of_some(*chosen: Any) -> Any:
            return fn.call(*(dict(enumerate(xs)) | dict(zip(places, chosen))).values())

        return jax.jvp(of_some, tuple(xs[place] for place in places), tangents)

    found = _derivative(fn, f"{fn.name}_jvp", push, [fn.jaxpr.invars[place].aval for place in places])
    if found and any(eqn.primitive.name == "custom_lin" for eqn in found.fn.jaxpr.eqns):
        raise UnsupportedError(f"{fn} has a custom_vjp and so no forward derivative; give it a custom_jvp")
    return found


def _derivative(fn: ScalarFn, name: str, both: Callable[..., Any], changes: list[Any]) -> Derivative | None:
    """Traces `both(*changes, *operands)`, which gives the result of `fn` and its derivative."""
    avals = [*changes, *(var.aval for var in fn.jaxpr.invars)]
    specs = [jax.ShapeDtypeStruct((), aval.dtype, weak_type=aval.weak_type) for aval in avals]
    try:
        traced, consts = compat.open_jaxpr(compat.make_jaxpr(both, *specs))
    except Error:
        raise
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{fn} cannot be differentiated ({error}); give it a `jax.custom_jvp` or use `jt.stop_gradient`"
        ) from error
    if consts:
        raise UnsupportedError(f"the derivative rule of {fn} closes over arrays; pass them as operands")
    jaxpr, needs = partial_eval.dce_jaxpr(_given_result(traced), [True])
    if not (count := sum(needs[: len(changes)])):
        return None
    taken: list[Any] = [var.aval for var in jaxpr.invars]
    signature = tuple((aval.dtype, aval.weak_type) for aval in taken)
    plain = trace_scalar_fn(lambda *args: jax.core.eval_jaxpr(jaxpr, [], *args)[0], name, signature)[0]
    scales = any(eqn.primitive.name in ("mul", "div") for eqn in plain.jaxpr.eqns)
    derived = _zero_for_zero(plain, count, signature) if scales and len(signature) > count else plain
    return Derivative(derived, tuple(needs))


def _given_result(jaxpr: Any) -> Any:
    """A jaxpr of a result and its derivative, as the derivative alone, with the result as a last input."""
    result, derivative = jaxpr.outvars
    eqns = [eqn for eqn in jaxpr.eqns if len(eqn.outvars) > 1 or eqn.outvars[0] is not result]
    given = result if len(eqns) < len(jaxpr.eqns) else core.Var(result.aval)
    return core.Jaxpr([], [*jaxpr.invars, given], [derivative], eqns, debug_info=compat.debug_info("map"))


def _zero_for_zero(fn: ScalarFn, count: int, signature: Any) -> ScalarFn:
    """`fn`, but 0 in place of NaN where its first `count` operands are 0.

    So an element that nothing depends on, be it padding or the losing side of a `where`, stays out of
    a derivative whatever it holds.
    """

    def is_void(args: Sequence[Any], value: Any) -> Any:
        return functools.reduce(lax.bitwise_and, [x == 0 for x in args[:count]], value != value)

    def guarded(*args: Any) -> Any:
        value = fn.call(*args)
        return jnp.where(is_void(args, value), 0, value)

    def differentiable(*args: Any) -> Any:
        void = is_void(args, fn.call(*map(lax.stop_gradient, args)))
        return jnp.where(void, 0, fn.call(*(jnp.where(void, lax.stop_gradient(x), x) for x in args)))

    return dataclasses.replace(trace_scalar_fn(guarded, fn.name, signature)[0], call=differentiable)


def extremes(x: Tensor, best: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Where `x` reaches its maximum or minimum `best`, and the equal share that each such place has in it."""
    hit = ew.equal(x, best)
    return hit, 1 / ew.maximum(reductions.sum(hit.astype(x.dtype), axes, keepdims=True), 1)
