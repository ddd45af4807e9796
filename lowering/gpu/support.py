"""Where the GPU back end can run, and the import of its emitter, which older versions of JAX cannot load."""

from __future__ import annotations

import jax

from jtile.lowering.evaluate import Evaluator
from jtile.lowering.tiling.model import CostModel
from jtile.primitives import compat
from jtile.primitives.errors import UnsupportedError


def obstacle() -> str | None:
    """Why this process cannot run Mosaic GPU kernels. With no GPU, it is taken to compile for Hopper."""
    if not compat.HAS_MOSAIC_GPU_KERNELS:
        return f"GPU kernels need JAX 0.11.2 or later, but this is {jax.__version__}"
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    other = next((gpu for gpu in gpus if str(gpu.compute_capability) != "9.0"), None)
    return f"GPU kernels need a Hopper GPU, but this is {other.device_kind}" if other else None


def launcher() -> Evaluator:
    if reason := obstacle():
        raise UnsupportedError(f"{reason}; use the back end 'auto'")
    from jtile.lowering.gpu.launches import GpuLauncher

    return GpuLauncher()


def model(strict: bool) -> CostModel:
    """Imports Mosaic GPU only now: a CPU does not need it, and older JAX cannot always import it."""
    if not compat.HAS_MOSAIC_GPU_KERNELS:
        raise UnsupportedError(f"the 'gpu' back end is not available: {obstacle()}; use 'auto'")
    from jtile.lowering.gpu.costs import HopperModel

    return HopperModel(strict=strict)
