"""Keeps lowered kernels in JAX's persistent cache, so that another process skips the passes and LLVM.

An entry's key covers all that its code depends on, jtile's own source included. A damaged entry fails its
checksum and is built again under the next key, since JAX's cache never overwrites.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import llvmlite
from jax.interpreters import mlir
from jaxlib.mlir.dialects import func

from jtile import lowering, primitives
from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.passes.gradient_rules import drop_gradient_rules
from jtile.primitives.fingerprint import fingerprint
from jtile.primitives.ir import Region

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _source_digest() -> str:
    folders = (Path(package.__file__ or "").parent for package in (lowering, primitives))
    files = [Path(__file__), *(file for folder in folders for file in sorted(folder.rglob("*.py")))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


# Taken at import, since the files may change while a process runs the code that it has loaded.
_COMPILER = _source_digest(), jax.__version__, jaxlib.__version__, llvmlite.__version__


def key_of(program: Region, *settings: Any) -> str:
    target = dataclasses.asdict(get_target()) | {"features": sorted(get_target().features)}
    parts = fingerprint(drop_gradient_rules(program)), settings, target, _COMPILER
    return f"jtile-{hashlib.sha256(ascii(parts).encode()).hexdigest()}"


def lower_cached(cache: Any, key: str, run: Callable[..., Any], context: Any, operands: Sequence[Any]) -> Any:
    """Emits a call to `run`, as the cache holds it."""

    def build() -> bytes:
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_in]
        lowered = jax.jit(run, keep_unused=True).trace(*types).lower(lowering_platforms=("cpu",))
        return mlir.module_to_bytecode(lowered.compiler_ir())

    around, module = context.module_context, mlir.ir.Module.parse(_fetch(cache, key, build))  # type: ignore[arg-type]
    name = mlir.merge_mlir_modules(around.module, "jtile", module, dst_symtab=around.symbol_table)
    return func.CallOp(around.symbol_table[name], list(operands)).results  # type: ignore[call-arg]


def _fetch(cache: Any, key: str, build: Callable[[], bytes]) -> bytes:
    def sealed(code: bytes) -> bytes:
        return hashlib.sha256(key.encode() + code).digest() + code

    for name in (f"{key}-{attempt}" for attempt in itertools.count()):
        entry = None
        with contextlib.suppress(OSError):
            entry = cache.get(name)
        if entry is None:
            break
        if entry == sealed(code := entry[_CHECKSUM_BYTES:]):
            return code
    code = build()
    with contextlib.suppress(OSError):
        cache.put(name, sealed(code))
    return code
