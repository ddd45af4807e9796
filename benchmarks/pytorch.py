"""PyTorch as a peer. Where it is not installed, rows run without it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Call

INSTALLED = importlib.util.find_spec("torch") is not None


def peer(
    prepare: Callable[..., Callable[[], Any]], *arrays: jax.Array, name: str = "torch"
) -> dict[str, Call]:
    """`prepare(torch, *tensors)` may pack weights, which is not timed, and gives the function to time."""
    if not INSTALLED:
        return {}
    import torch

    def tensor(x: jax.Array) -> Any:
        return torch.from_numpy(np.array(x).view(np.uint8)).view(getattr(torch, x.dtype.name))

    return {name: Call(prepare(torch, *map(tensor, arrays)))}


def linear(torch: Any, weight: Any, rows: int) -> Callable[[Any], Any]:
    """`x @ weight`, pre-packed for oneDNN if that has kernels for the dtype on this CPU."""
    mkldnn, weight = torch.ops.mkldnn, weight.T.contiguous()
    if not has_onednn(torch, weight.dtype):
        return lambda x: torch.nn.functional.linear(x, weight)
    packed = mkldnn._reorder_linear_weight(weight, rows)
    return lambda x: mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def has_onednn(torch: Any, dtype: Any) -> bool:
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32
        or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        or (dtype == torch.float16 and torch.ops.mkldnn._is_mkldnn_fp16_supported())
    )
