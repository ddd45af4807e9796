"""`export`: a kernel, or any function that calls kernels, as a `jax.export.Exported`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import jax

from jtile.lowering.cpu.runtime.custom_call import FFI_TARGET
from jtile.primitives.errors import DTypeError, UnsupportedError
from jtile.primitives.signatures import bind


def export(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> jax.export.Exported:
    """`kernel`, compiled for arguments like these, which may be `jax.ShapeDtypeStruct`s.

    Static arguments are built in. The result holds machine code, and runs wherever jtile is imported
    and the CPU has the features of this one.
    """
    if not callable(kernel):
        raise DTypeError(f"export takes a kernel or a function that calls kernels, but got {kernel!r:.60}")
    bind(getattr(kernel, "__name__", "the function"), inspect.signature(kernel), args, kwargs)
    jitted = jax.jit(kernel, static_argnames=getattr(kernel, "static_argnames", ()))
    own_call = jax.export.DisabledSafetyCheck.custom_call(FFI_TARGET)
    try:
        return jax.export.export(jitted, disabled_checks=[own_call])(*args, **kwargs)
    except NotImplementedError as error:
        if "host_callbacks" not in str(error):
            raise
        raise UnsupportedError(
            "code that calls back into Python cannot be exported, and a kernel with `check=True` does; "
            "export `kernel.with_options(check=False)`"
        ) from error
