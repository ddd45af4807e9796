"""Elementwise JAX functions, traced on scalars. Each back end applies one to whole tiles."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jtile.primitives import compat
from jtile.primitives.errors import DTypeError, Error, UnsupportedError
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import is_float

Signature = tuple[tuple[np.dtype, bool], ...]  # each operand's dtype, and whether it is weak

LIBRARY: dict[str, Callable[..., Any]] = {}  # the functions of jtile's own ops, which are saved by name
SCALAR_OPERATORS: dict[str, str] = {}  # by the same names, what they do to scalars, if anything

_CALLS = {
    *("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "eval_jaxpr"),
    "call_hi_primitive",
}
_NO_PRODUCT = {
    "add",
    "sub",
    "neg",
    "abs",
    "max",
    "min",
    "select_n",
    "convert_element_type",
    "bitcast_convert_type",
}
_IDENTITIES = {
    *("stop_gradient", "copy", "copy_p", "broadcast_in_dim", "reshape", "squeeze", "pvary", "name"),
    *("optimization_barrier", "reduce_sum"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class ScalarFn:
    """`jaxpr` is a flat run of elementwise `lax` primitives on scalars, with one result and no constants.

    `call` computes the same from JAX scalars, and still has any custom derivative rules.
    """

    name: str
    jaxpr: Any
    call: Callable[..., Any]
    flattened: bool = False  # whether `jaxpr` may have lost a derivative rule, as that of `stop_gradient`
    options: tuple[Any, ...] | None = None  # of a function in `LIBRARY`: its last, static arguments

    @property
    def result(self) -> Any:
        return self.jaxpr.outvars[0].aval

    @property
    def is_identity(self) -> bool:
        """Whether it changes neither a value nor its derivatives."""
        return self.keeps_value and not self.flattened

    @property
    def keeps_value(self) -> bool:
        return len(self.jaxpr.invars) == 1 and self.jaxpr.outvars[0] is self.jaxpr.invars[0]

    def evaluate(self, operands: Sequence[Any], step: Callable[[Any, list[Any]], Any]) -> Any:
        """The function, with `step(eqn, args)` doing each of its primitives."""
        return _interpret(self.jaxpr, operands, step)[0]

    def apply(self, *arrays: Any) -> Any:
        """The function on arrays that broadcast together."""
        shape = np.broadcast_shapes(*(array.shape for array in arrays))

        def stretch(x: Any) -> Any:
            return lax.broadcast_in_dim(x, shape, range(np.ndim(x)))

        def step(eqn: Any, args: list[Any]) -> Any:
            return _rounded(eqn, _bind(eqn, [stretch(arg) for arg in args]))

        return stretch(self.evaluate(arrays, step))

    def __repr__(self) -> str:
        return self.name


def _bind(eqn: Any, args: Sequence[Any]) -> Any:
    return eqn.primitive.bind(*args, **eqn.params)


def _rounded(eqn: Any, result: Any) -> Any:
    """Makes XLA round a result, which it would do in some of the places that compute it but not in all."""
    if not is_float(result.dtype):
        return result
    if result.dtype.itemsize < 4:  # it skips a rounding to a narrow float when a wider use follows
        return lax.optimization_barrier(result)
    if eqn.primitive.name in _NO_PRODUCT:
        return result
    # It fuses a product into a sum, even across a barrier, but not across a choice.
    return lax.select(lax.ne(result, result), lax.full_like(result, np.nan), result)


def _interpret(jaxpr: Any, args: Sequence[Any], step: Callable[[Any, list[Any]], Any]) -> list[Any]:
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def value(atom: Any) -> Any:
        return np.asarray(atom.val, atom.aval.dtype)[()] if type(atom) is core.Literal else env[atom]  # type: ignore[attr-defined]

    for eqn in jaxpr.eqns:
        results = step(eqn, [value(atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results]))
    return [value(atom) for atom in jaxpr.outvars]


def _is_plain(eqn: Any) -> bool:
    return eqn.primitive.name not in {*_CALLS, *_IDENTITIES, "add_any"}


def _inline(eqn: Any, args: list[Any]) -> Any:
    if _is_plain(eqn):
        return _bind(eqn, args)
    if eqn.primitive.name == "add_any":  # how derivatives spell a sum
        return lax.add(*args)
    if eqn.primitive.name in _IDENTITIES:
        return args if eqn.primitive.multiple_results else args[0]
    inner, consts = compat.open_jaxpr(compat.called_jaxpr(eqn))
    return _interpret(inner, [*(np.asarray(const)[()] for const in consts), *args], _inline)


def _require_elementwise(name: str, jaxpr: Any) -> None:
    for eqn in jaxpr.eqns:
        nested = list(core.jaxprs_in_params(eqn.params))
        if (
            eqn.effects
            or (nested and _is_plain(eqn))
            or any(var.aval.shape for var in (*eqn.invars, *eqn.outvars))
        ):
            raise UnsupportedError(
                f"jt.map needs an elementwise function, but {name} uses `{eqn.primitive.name}` "
                "on arrays, with control flow or with side effects"
            )
        for inner in nested:
            _require_elementwise(name, inner)


def trace_scalar_fn(fn: Callable[..., Any], name: str, signature: Signature) -> tuple[ScalarFn, list[Any]]:
    """Traces `fn`. The scalar arrays that it closes over come back too, and are its first operands."""
    avals = [jax.ShapeDtypeStruct((), dtype, weak_type=weak) for dtype, weak in signature]
    try:
        closed = compat.make_jaxpr(lambda *xs: fn(*xs), *avals)
    except Error:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        if str(Tensor) in str(error):
            raise DTypeError(
                f"jt.map needs a plain JAX function, but {name} uses a `jt` op, or a tensor or scalar of "
                "the kernel; pass those values to jt.map as further operands"
            ) from error
        dtypes = " and ".join(dtype.name for dtype, _ in signature)
        raise DTypeError(f"{name} cannot take {dtypes}: {error}") from error
    jaxpr, consts = compat.open_jaxpr(closed)
    if len(jaxpr.outvars) != 1 or jaxpr.outvars[0].aval.shape:
        raise DTypeError(
            f"jt.map needs a function with one scalar result, but {name} gives {closed.out_avals}"
        )
    _require_elementwise(name, jaxpr)

    def call(*args: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, args[: len(consts)], *args[len(consts) :])[0]

    flat = jaxpr
    if consts or not all(map(_is_plain, jaxpr.eqns)):
        lifted = [
            jax.ShapeDtypeStruct((), var.aval.dtype, weak_type=var.aval.weak_type) for var in jaxpr.constvars
        ]
        flat, _ = compat.open_jaxpr(
            compat.make_jaxpr(lambda *xs: _interpret(jaxpr, xs, _inline), *lifted, *avals)
        )
    return ScalarFn(name, flat, call, flat is not jaxpr), consts


@functools.lru_cache(maxsize=4096, typed=True)
def _library_fn(
    fn: Callable[..., Any], name: str, signature: Signature, _settings: Any, *options: Any
) -> ScalarFn:
    traced, _ = trace_scalar_fn(lambda *xs: fn(*xs, *options), name, signature)
    return dataclasses.replace(traced, options=options) if LIBRARY.get(name) is fn else traced


def library_fn(fn: Callable[..., Any], name: str, signature: Signature, *options: Any) -> ScalarFn:
    """Traces `fn(*operands, *options)`, which closes over nothing, once for each signature."""
    settings = jax.config.jax_enable_x64, jax.config.jax_numpy_dtype_promotion
    return _library_fn(fn, name, signature, settings, *options)
