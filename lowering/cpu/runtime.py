"""Runs a compiled kernel as an XLA custom call.

Every kernel goes through one FFI target and carries its own object code as an attribute, so a program from
JAX's compilation cache or `jax.export` runs in any process that has imported jtile. XLA's instantiate stage
loads the code, in Python; its execute stage is native (scheduler.py).
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import re
import threading
from collections.abc import Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_void_p
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jtile.lowering.cpu import machine_code
from jtile.lowering.cpu import xla_ffi as ffi
from jtile.lowering.cpu.scheduler import ALIGNMENT, ATTRIBUTES, HUGE_PAGE, Kernel, scheduler_module
from jtile.lowering.cpu.target import Target, get_target

# Stored programs name this target: change its number when the attributes or the kernel ABI change.
FFI_TARGET = "jtile_cpu_kernel_v1"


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
    code = machine_code.object_code(module_text, target)
    key = int.from_bytes(hashlib.sha256(code).digest()[:8], signed=True)
    scratch_bytes += -scratch_bytes % ALIGNMENT
    scratch = (
        [jax.ShapeDtypeStruct((workers * scratch_bytes + ALIGNMENT,), np.uint8)] if scratch_bytes else []
    )
    sizes = {place: math.prod(type_.shape) * type_.dtype.itemsize for place, type_ in enumerate(out_types)}
    new = [
        place for place in sizes if sizes[place] >= 2 * HUGE_PAGE and place not in (aliases or {}).values()
    ]
    large = [number for place in new for number in (len(operands) + place, sizes[place])]
    results = _call_named(re.sub(r"[^A-Za-z0-9_]", "_", name)).bind(
        *operands,
        types=tuple(jax.core.ShapedArray(type_.shape, type_.dtype) for type_ in (*out_types, *scratch)),
        aliases=tuple((aliases or {}).items()),
        code=code,
        launch=(key, workers, scratch_bytes, *large),
        needs=" ".join(sorted(_abilities(target))),
    )
    return list(results[: len(out_types)])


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


def _abilities(target: Target) -> set[str]:
    architecture = "x86_64" if target.is_x86 else "aarch64"
    return {architecture, *target.features}


_Handler = CFUNCTYPE(c_void_p, POINTER(ffi.CallFrame))
_HOST = get_target("host")
_scheduler = machine_code.load(machine_code.object_code(str(scheduler_module(_HOST)), _HOST))
_publish = CFUNCTYPE(None, POINTER(Kernel))(_scheduler.get_function_address("publish"))
_loaded: dict[int, tuple[Kernel, Any]] = {}  # kept for good: XLA does not say when it is done with code
_loading = threading.Lock()


@_Handler
def _instantiate(pointer: Any) -> int | None:
    frame = pointer.contents
    if frame.extension_start and frame.extension_start.contents.type == ffi.METADATA_EXTENSION:
        version = ffi.Api_Version(ctypes.sizeof(ffi.Api_Version), None, *ffi.API_VERSION)
        frame.extension_start.contents.metadata.contents.api_version = version
        return None
    try:
        _load(frame.attrs)
    except BaseException as error:  # ctypes would swallow it, and XLA would run code that is not there
        return _xla_error(frame.api.contents, f"jtile cannot load a kernel: {error or type(error).__name__}")
    return None


def _load(attrs: ffi.Attrs) -> None:
    names = tuple(_bytes(attrs.names[i]).decode() for i in range(attrs.size))
    if names != ATTRIBUTES:
        raise ValueError(f"its attributes are {names}, not {ATTRIBUTES}")
    code, launch, needs = attrs.attrs[: attrs.size]
    if missing := set(_bytes(needs).decode().split()) - _abilities(_HOST):
        raise ValueError(
            f"it was compiled for a CPU with {', '.join(sorted(missing))}, which this one lacks. "
            "Compile it on this machine, or with JTILE_CPU_TARGET set to a target that this machine has."
        )
    key = ffi.Array.from_address(launch).data[0]
    with _loading:
        if key not in _loaded:
            engine = machine_code.load(_bytes(code))
            kernel = Kernel(key, engine.get_function_address("tasks"), engine.get_function_address("tile"))
            _loaded[key] = kernel, engine
            _publish(kernel)


def _bytes(address: Any) -> bytes:
    span = ctypes.cast(address, POINTER(ffi.ByteSpan)).contents
    return ctypes.string_at(span.ptr, span.len)


def _xla_error(api: ffi.Api, message: str) -> int:
    size = ctypes.sizeof(ffi.Error_Create_Args)
    arguments = ffi.Error_Create_Args(size, None, message.encode(), ffi.FAILED_PRECONDITION)
    return CFUNCTYPE(c_void_p, POINTER(ffi.Error_Create_Args))(api.Error_Create)(arguments)


def _register() -> None:
    instantiate = ctypes.cast(_instantiate, c_void_p)
    c_void_p.from_address(_scheduler.get_global_value_address("describe")).value = instantiate.value
    stages = {"instantiate": instantiate, "execute": c_void_p(_scheduler.get_function_address("execute"))}
    capsules = {stage: jax.ffi.pycapsule(handler) for stage, handler in stages.items()}
    jax.ffi.register_ffi_target(FFI_TARGET, capsules, platform="cpu")


_register()
