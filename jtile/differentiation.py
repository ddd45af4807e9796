"""How JAX differentiates a kernel call.

The jvp rule runs the kernel with its residuals, and hands the tangents to a second primitive that is
linear in them. That one becomes the JVP program if it is run, and the VJP program if it is transposed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jtile.batching import batch_call
from jtile.call import Call, kernel_p
from jtile.lowering.transforms.jvp import jvp_program
from jtile.lowering.transforms.residuals import Linearisation, linearise
from jtile.lowering.transforms.vjp import vjp_program
from jtile.primitives.ir import Region
from jtile.primitives.types import is_float
from jtile.sharding import result_types, varying_alike

# Operands: a kernel's operands, results and residuals, and then the tangents. Params: `linear`, a
# `Linearisation`, and the kernel's `call`.
tangent_p = core.Primitive("jtile_tangent")
tangent_p.multiple_results = True


def _derived(call: Call, program: Region, suffix: str) -> Call:
    """The call of a derivative. Checks are for the user's own program, which has run by then."""
    return call.replace(program=program, name=f"{call.name}_{suffix}", check=False)


def _spread(flags: Sequence[bool], items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`items` at the places that `flags` marks, and `others` elsewhere."""
    remaining = iter(items)
    return [next(remaining) if flag else other for flag, other in zip(flags, others)]


def _kernel_jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[list, list]:
    wrt = tuple(
        not isinstance(t, ad.Zero) and is_float(jax.typeof(x).dtype) for x, t in zip(primals, tangents)
    )
    linear = linearise(call.program, wrt)
    if any(linear.moving):
        if call.check:  # the barrier keeps the checks alive for as long as the derivative is
            checked = kernel_p.bind(*primals, call=call)
            primals, _ = lax.optimization_barrier((primals, checked))
        known = kernel_p.bind(*primals, call=call.replace(program=linear.forward, check=False))
        operands = [*primals, *known, *itertools.compress(tangents, wrt)]
        moved = tangent_p.bind(*operands, linear=linear, call=call)
    else:
        known, moved = kernel_p.bind(*primals, call=call), []
    results = list(known[: len(call.program.outvars)])
    return results, _spread(linear.moving, moved, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results])


def _pull_back(
    linear: Linearisation, known: Sequence[Any], cotangents: Sequence[Any], wanted: Any, call: Call
) -> list[Any]:
    """The cotangents of the parameters that are `wanted`, and `None` for the others."""
    given = tuple(x is not None and not isinstance(x, ad.Zero) for x in cotangents)
    nothing = [None] * len(wanted)
    if not any(given):
        return nothing
    operands = [*known, *itertools.compress(cotangents, given)]
    program = vjp_program(linear, given, tuple(wanted))
    return _spread(wanted, _derived(call, program, "vjp")(*operands), nothing)


def _tangent_transpose(cotangents: Any, *operands: Any, linear: Linearisation, call: Call) -> list[Any]:
    count = len(linear.known_types)
    wanted = _spread(
        linear.wrt, list(map(ad.is_undefined_primal, operands[count:])), [False] * len(linear.wrt)
    )
    given = _spread(linear.moving, cotangents, [None] * len(linear.moving))
    pulled = _pull_back(linear, operands[:count], given, wanted, call)
    return [*[None] * count, *itertools.compress(pulled, linear.wrt)]


def _kernel_transpose(cotangents: Any, *operands: Any, call: Call) -> list[Any]:
    """A kernel that is linear in some operands has the same derivative everywhere, and so at zero."""
    wanted = tuple(map(ad.is_undefined_primal, operands))
    point = varying_alike(
        [jnp.zeros(x.aval.shape, x.aval.dtype) if flag else x for x, flag in zip(operands, wanted)]
    )
    linear = linearise(call.program, wanted)
    known = [*point, *kernel_p.bind(*point, call=call.replace(program=linear.forward, check=False))]
    return _pull_back(linear, known, cotangents, wanted, call)


def _as_kernel(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule of `kernel_p`, for the JVP program."""

    def tangent_rule(*args: Any, linear: Linearisation, call: Call) -> Any:
        return rule(*args, call=_derived(call, jvp_program(linear), "jvp"))

    return tangent_rule


@tangent_p.def_abstract_eval
def _tangent_types(*operands: Any, linear: Linearisation, **_: Any) -> list[Any]:
    return result_types(operands, list(itertools.compress(linear.program.outvars, linear.moving)))


ad.primitive_jvps[kernel_p] = _kernel_jvp
ad.primitive_transposes[kernel_p] = _kernel_transpose
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_jvps[tangent_p] = _as_kernel(_kernel_jvp)
batching.fancy_primitive_batchers[tangent_p] = _as_kernel(batch_call)
tangent_p.def_impl(_as_kernel(kernel_p.bind))
mlir.register_lowering(tangent_p, mlir.lower_fun(_as_kernel(kernel_p.bind)))
