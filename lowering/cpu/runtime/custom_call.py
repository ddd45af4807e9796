"""Runs a compiled kernel as an XLA custom call.

Every kernel goes through one FFI target and carries its own machine code as an attribute, so a program from
JAX's compilation cache or `jax.export` runs in any process that has imported jtile.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import re
from collections.abc import Mapping, Sequence
from ctypes import c_void_p
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jtile.lowering.cpu.machine.target import Target, known_targets
from jtile.lowering.cpu.runtime import machine_code
from jtile.lowering.cpu.runtime import xla_ffi as ffi
from jtile.lowering.cpu.runtime.handlers import ALIGNMENT, HUGE_PAGE, ability_mask, runtime_module
from jtile.primitives.errors import UnsupportedError

# Stored programs name this target: change its number when the attributes or the kernel ABI change.
FFI_TARGET = "jtile_cpu_kernel_v2"
_SURELY_FITS = 1 << 30


def native_call(
    module_text: str,
    operands: Sequence[Any],
    out_types: Sequence[Any],
    *,
    target: Target,
    aliases: Mapping[int, int] | None = None,
    scratch_bytes: int = 0,
    workers: int = 1,
    name: str = "kernel",
) -> list[jax.Array]:
    """Compiles an LLVM module and calls it on `operands`, giving arrays of `out_types`.

    The module defines `i64 tasks(ptr buffers)` and `void tile(ptr buffers, ptr scratch, i64 task)`, where
    `buffers` holds the addresses of the operands and then the results. Up to `workers` threads run the
    tasks, each with its own `scratch_bytes` of aligned scratch. `aliases` maps the index of an operand to
    that of the result which takes over its memory.
    """
    if not out_types:
        return []
    target = target.for_module(module_text)
    code, functions = machine_code.image(module_text, target)
    scratch_bytes += -scratch_bytes % ALIGNMENT
    scratch = (
        [jax.ShapeDtypeStruct((workers * scratch_bytes + ALIGNMENT,), np.uint8)] if scratch_bytes else []
    )
    new = {
        len(operands) + place: math.prod(type_.shape) * type_.dtype.itemsize
        for place, type_ in enumerate((*out_types, *scratch))
        if place not in (aliases or {}).values()
    }
    _require_memory(sum(new.values()))
    large = [number for place, size in new.items() if size >= 2 * HUGE_PAGE for number in (place, size)]
    results = _call_named(re.sub(r"[^A-Za-z0-9_]", "_", name)).bind(
        *operands,
        types=tuple(jax.core.ShapedArray(type_.shape, type_.dtype) for type_ in (*out_types, *scratch)),
        aliases=tuple((aliases or {}).items()),
        code=code,
        launch=(ability_mask(target), functions["tasks"], functions["tile"], workers, scratch_bytes, *large),
    )
    return list(results[: len(out_types)])


def _require_memory(nbytes: int) -> None:
    """XLA would fail later, with no word of the cause. Mapping memory that is never touched costs nothing."""
    if nbytes > _SURELY_FITS:
        try:
            mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE).close()
        except (OSError, OverflowError):
            raise UnsupportedError(
                f"this needs {nbytes / 1e9:,.1f} GB at once, more than the system will reserve. A window "
                "reserves its static shape, however short its valid box; loop over smaller ones"
            ) from None


@functools.cache
def _call_named(name: str) -> core.Primitive:
    """XLA names a custom call after its primitive, and profilers show that name; so each has its own."""

    def lower(context: Any, *operands: Any, types: Any, aliases: Any, launch: Any, **attributes: Any) -> Any:
        rule = jax.ffi.ffi_lowering(FFI_TARGET, operand_output_aliases=dict(aliases))
        return rule(context, *operands, launch=np.array(launch, np.int64), **attributes)

    @functools.lru_cache(maxsize=64)
    def jitted(**params: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(**params)(*operands)

    primitive = core.Primitive(f"jtile_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, types, **__: list(types))
    primitive.def_impl(run)
    mlir.register_lowering(primitive, lower, platform="cpu")
    return primitive


_STAGES = ("instantiate", "execute")
_runtime = machine_code.load_for_good(
    str(runtime_module(known_targets()["host"])), *_STAGES, "unload", "type_id"
)
_CODE_TYPE = ffi.TypeInfo(ctypes.sizeof(ffi.TypeInfo), None, _runtime["unload"])


def _register() -> None:
    def capsule(address: int) -> Any:
        return jax.ffi.pycapsule(c_void_p(address))

    type_id = capsule(_runtime["type_id"])
    code_type: Any = {"type_id": type_id, "type_info": capsule(ctypes.addressof(_CODE_TYPE))}
    jax.ffi.register_ffi_type(f"{FFI_TARGET}_code", code_type, platform="cpu")
    stages = {stage: capsule(_runtime[stage]) for stage in _STAGES}
    jax.ffi.register_ffi_target(FFI_TARGET, stages, platform="cpu")


_register()
