"""The division of work on a GPU: which ops are left to XLA, and why."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jtile.lowering.gpu.arithmetic import can_compute
from jtile.lowering.tiling.split import tile_op
from jtile.primitives.ir import Eqn, Region
from jtile.primitives.types import TensorType

TENSOR_CORE_TYPES = frozenset({np.dtype(jnp.bfloat16), np.dtype(np.float16)})
ATOMIC_TYPES = frozenset(map(np.dtype, ("float32", "int32", "uint32")))
_TYPES = TENSOR_CORE_TYPES | frozenset(
    map(np.dtype, ("float32", "bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"))
)
_LARGE_MATMUL = 512  # from this size on every side, a product is bound by arithmetic
_MAX_TOPK = 64


class Handover(NamedTuple):
    eqn: Eqn
    reason: str
    by_choice: bool  # whether XLA does it better, as opposed to there being no kernel for it


def _matmul(eqn: Eqn) -> str | None:
    a, b = (var.aval for var in eqn.invars)
    if a.dtype not in TENSOR_CORE_TYPES:
        return f"a plain {a.dtype} matmul goes to cuBLAS"
    rows = math.prod(size for size, other in zip(a.shape[:-2], b.shape) if other == 1) * a.shape[-2]
    return "a large matmul goes to cuBLAS" if min(rows, *b.shape[-2:]) >= _LARGE_MATMUL else None


# For ops on whole arrays. Inside a loop or a `fuse` scope they stay in the kernel.
_CHOICES: dict[str, Callable[[Eqn], str | None]] = {
    "matmul": _matmul,
    "topk": lambda eqn: "a sort goes to XLA's" if eqn.params["k"] > _MAX_TOPK else None,
    "gather": lambda _: "a general gather goes to XLA's",
    "scatter": lambda _: "a general scatter goes to XLA's",
}


def _obstacle(eqn: Eqn) -> str | None:
    """Why no kernel can do `eqn`."""
    types = [var.aval.dtype for var in (*eqn.invars, *eqn.outvars) if isinstance(var.aval, TensorType)]
    for step in eqn.params["fn"].jaxpr.eqns if eqn.primitive.name == "map" else ():
        if not can_compute(step):
            return f"GPU kernels cannot compute `{step.primitive.name}` on {step.invars[0].aval.dtype}"
        types += [var.aval.dtype for var in (*step.invars, *step.outvars)]
    return next((f"GPU kernels have no {dtype} tensors" for dtype in types if dtype not in _TYPES), None)


def handover(eqns: Sequence[Eqn]) -> Handover | None:
    """Why `eqns`, which would make one kernel, are left to XLA; `None` if they are not."""
    nested = list(Region([], [], eqns).walk())
    for eqn in nested:
        if tile_op(eqn)[0].name == "conv":
            return Handover(eqn, "a convolution goes to cuDNN", True)
    for eqn in eqns:
        if (rule := _CHOICES.get(eqn.primitive.name)) and not eqn.hints.fuse and (reason := rule(eqn)):
            return Handover(eqn, reason, True)
    return next((Handover(eqn, reason, False) for eqn in nested if (reason := _obstacle(eqn))), None)
