"""The JAX primitive of a kernel call: a whole program, on ordinary arrays."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir, partial_eval

from jtile.lowering.backends import run_program
from jtile.lowering.transforms.programs import trimmed
from jtile.persistence import key_of, lower_cached
from jtile.primitives import compat
from jtile.primitives.ir import Region
from jtile.sharding import on_one_device, result_types, varying_alike


@dataclasses.dataclass(frozen=True)
class Call:
    """The one param of a kernel call. It also keeps JAX from taking `program` for one of its own jaxprs."""

    program: Region  # its results are fully valid
    backend: str
    name: str
    check: bool

    def __call__(self, *arrays: Any) -> list[Any]:
        return kernel_p.bind(*varying_alike(arrays), call=self)

    def replace(self, **changes: Any) -> Call:
        return dataclasses.replace(self, **changes)

    def run(self, *arrays: Any, platform: str | None, x64: bool) -> list[Any]:
        """Compiles the program under the user's `x64` setting, and stages it out on traced arrays."""
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(Call)}
        return run_program(*arrays, platform=platform, x64=x64, **options)

    def __repr__(self) -> str:
        return f"{self.name} {self.program}"


kernel_p = core.Primitive("jtile")
kernel_p.multiple_results = True


@kernel_p.def_abstract_eval
def _abstract_eval(*operands: Any, call: Call) -> list[Any]:
    return result_types(operands, call.program.outvars)


@functools.lru_cache(maxsize=256)
def _jitted(call: Call) -> Any:
    return jax.jit(functools.partial(kernel_p.bind, call=call))


@kernel_p.def_impl
def _impl(*arrays: Any, call: Call) -> list[Any]:
    with jax.disable_jit(False), compat.staging():
        return _jitted(call)(*arrays)


def _lower(platform: str | None, context: Any, *operands: Any, call: Call) -> Any:
    run = functools.partial(call.run, platform=platform, x64=(x64 := jax.config.jax_enable_x64))
    is_native = (
        type(call) is Call and platform == "cpu" and call.backend in ("auto", "cpu") and not call.check
    )
    local = context.replace(
        avals_in=on_one_device(context.avals_in), avals_out=on_one_device(context.avals_out)
    )
    with jax.enable_x64(True), jax.disable_jit(False), compat.without_mesh(), compat.staging():
        if is_native and (cache := compat.persistent_cache()):
            return lower_cached(cache, key_of(call.program, call.name, x64), run, local, operands)
        return mlir.lower_fun(run)(local, *operands)


def _drop_unused(wanted: list[bool], *args: Any) -> tuple[list[bool], Any]:
    """JAX's dead-code rule, by which residuals that no derivative reads are never stored."""
    eqn = args[-1]
    call = eqn.params["call"]
    if not any(wanted) and not eqn.effects:
        return [False] * len(eqn.invars), None
    if call.check:  # faults in unused work are faults too
        return [True] * len(eqn.invars), eqn
    program, needed = trimmed(call.program, tuple(wanted))
    invars, outvars = (
        list(itertools.compress(eqn.invars, needed)),
        list(itertools.compress(eqn.outvars, wanted)),
    )
    return list(needed), eqn.replace(
        invars=invars, outvars=outvars, params={"call": call.replace(program=program)}
    )


partial_eval.dce_rules[kernel_p] = _drop_unused
for _platform in ("cpu", "cuda", None):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
