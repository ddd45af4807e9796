"""The back ends, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jtile.lowering.checker import checked
from jtile.lowering.cpu.call import native_kernel
from jtile.lowering.cpu.machine.costs import CpuModel
from jtile.lowering.evaluate import Evaluator
from jtile.lowering.gpu import support as gpu
from jtile.lowering.pallas.launches import Launcher, interpreted
from jtile.lowering.passes.long_products import XLA_CHUNK
from jtile.lowering.pipeline import stages
from jtile.lowering.tiling.model import CostModel
from jtile.primitives.errors import ArgumentError, UnsupportedError
from jtile.primitives.ir import Region


class Backend(NamedTuple):
    model: Callable[[], CostModel | None]
    evaluator: Callable[[], Evaluator]
    platform: str | None = None  # the only one that it runs on


class _InterpretedModel(CpuModel):
    product_chunk = XLA_CHUNK


_BACKENDS = {
    "cpu": Backend(CpuModel, lambda: Launcher(native_kernel), "cpu"),
    "interpret": Backend(_InterpretedModel, lambda: Launcher(interpreted)),
    "gpu": Backend(lambda: gpu.model(strict=True), gpu.launcher, "cuda"),
    "xla": Backend(lambda: None, Evaluator),
}
BACKENDS = ("auto", *_BACKENDS)


def require_backend(name: str) -> str:
    if name not in BACKENDS:
        raise ArgumentError(f"unknown backend {name!r}; choose one of {', '.join(map(repr, BACKENDS))}")
    return name


def home_platform(name: str) -> str:
    """The platform that a back end is made for, or else JAX's default one."""
    default = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    return (name != "auto" and _BACKENDS[name].platform) or default


def choose_backend(name: str, platform: str | None) -> tuple[str, Backend]:
    if name == "auto" and platform == "cuda" and not gpu.obstacle():
        return "gpu", _BACKENDS["gpu"]._replace(model=lambda: gpu.model(strict=False))
    if name == "auto":
        name = "cpu" if platform == "cpu" else "xla"
    backend = _BACKENDS[name]
    if backend.platform not in (None, platform):
        raise UnsupportedError(
            f"the {name!r} back end cannot run on {platform or 'this platform'}; use 'auto'"
        )
    return name, backend


def run_program(
    *arrays: Any, program: Region, backend: str, platform: str | None, name: str, check: bool, x64: bool
) -> list[Any]:
    """Compiles `program` under the user's `x64` setting, and stages it out on traced arrays."""
    backend, chosen = choose_backend(backend, platform)
    with jax.enable_x64(x64):
        programs = list(stages(program, chosen.model(), name))
    results = chosen.evaluator().run(programs[-1][1], *arrays)
    return checked(programs, backend, arrays, results) if check else results
