"""How `jax.vmap` maps a kernel call: as one call of the batched program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.interpreters import batching

from jtile.call import Call, kernel_p
from jtile.lowering.transforms.batching import batch_program
from jtile.primitives.errors import ShapeError


def batch_call(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, call: Call
) -> tuple[list[Any], list[int | None]]:
    if all(dim is None for dim in dims):
        return kernel_p.bind(*operands, call=call), [None] * len(call.program.outvars)
    if not isinstance(axis.size, int):
        raise ShapeError(f"the batch size {axis.size} is symbolic; pad to a static shape, and pass lengths")
    batched, flags = batch_program(call.program, axis.size, tuple(dims))
    results = kernel_p.bind(*operands, call=call.replace(program=batched))
    return results, [0 if flag else None for flag in flags]


batching.fancy_primitive_batchers[kernel_p] = batch_call
