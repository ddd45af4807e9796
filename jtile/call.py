"""The JAX primitive of a kernel call: a whole program, on ordinary arrays."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jtile.lowering.backends import run_program
from jtile.primitives.ir import Region

# Params: `program`, whose results are fully valid; `backend`; the kernel's `name`; and `check`.
kernel_p = core.Primitive("jtile")
kernel_p.multiple_results = True


@kernel_p.def_abstract_eval
def _abstract_eval(*_: Any, program: Region, **__: Any) -> list[Any]:
    return [jax.core.ShapedArray(var.aval.shape, var.aval.dtype) for var in program.outvars]


@functools.lru_cache(maxsize=256)
def _jitted(**params: Any) -> Any:
    return jax.jit(functools.partial(kernel_p.bind, **params))


@kernel_p.def_impl
def _impl(*arrays: Any, **params: Any) -> list[Any]:
    with jax.disable_jit(False):
        return _jitted(**params)(*arrays)


def _lower(platform: str | None, context: Any, *operands: Any, **params: Any) -> Any:
    run = functools.partial(run_program, platform=platform, x64=jax.config.jax_enable_x64, **params)
    with jax.enable_x64(True), jax.disable_jit(False):
        return mlir.lower_fun(run)(context, *operands)


for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
