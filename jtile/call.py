"""The JAX primitive of a kernel call: a whole program, on ordinary arrays."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir, partial_eval

from jtile.lowering.backends import run_program
from jtile.lowering.transforms.programs import trimmed
from jtile.primitives import compat
from jtile.primitives.ir import Region
from jtile.sharding import on_one_device, result_types, varying_alike

# Params: `program`, whose results are fully valid; `backend`; the kernel's `name`; and `check`.
kernel_p = core.Primitive("jtile")
kernel_p.multiple_results = True


def call_program(*arrays: Any, **params: Any) -> list[Any]:
    return kernel_p.bind(*varying_alike(arrays), **params)


@kernel_p.def_abstract_eval
def _abstract_eval(*operands: Any, program: Region, **_: Any) -> list[Any]:
    return result_types(operands, program.outvars)


@functools.lru_cache(maxsize=256)
def _jitted(**params: Any) -> Any:
    return jax.jit(functools.partial(kernel_p.bind, **params))


@kernel_p.def_impl
def _impl(*arrays: Any, **params: Any) -> list[Any]:
    with jax.disable_jit(False):
        return _jitted(**params)(*arrays)


def _lower(platform: str | None, context: Any, *operands: Any, **params: Any) -> Any:
    run = functools.partial(run_program, platform=platform, x64=jax.config.jax_enable_x64, **params)
    local = context.replace(
        avals_in=on_one_device(context.avals_in), avals_out=on_one_device(context.avals_out)
    )
    with jax.enable_x64(True), jax.disable_jit(False), compat.without_mesh():
        return mlir.lower_fun(run)(local, *operands)


def _drop_unused(wanted: list[bool], *args: Any) -> tuple[list[bool], Any]:
    """JAX's dead-code rule, by which residuals that no derivative reads are never stored."""
    eqn = args[-1]
    if not any(wanted) and not eqn.effects:
        return [False] * len(eqn.invars), None
    if eqn.params["check"]:  # faults in unused work are faults too
        return [True] * len(eqn.invars), eqn
    program, needed = trimmed(eqn.params["program"], tuple(wanted))
    invars, outvars = (
        list(itertools.compress(eqn.invars, needed)),
        list(itertools.compress(eqn.outvars, wanted)),
    )
    return list(needed), eqn.replace(
        invars=invars, outvars=outvars, params={**eqn.params, "program": program}
    )


partial_eval.dce_rules[kernel_p] = _drop_unused


for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
