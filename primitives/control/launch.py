"""`launch`: the region that becomes one Pallas kernel. Only the tiling pass makes these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jtile.primitives.control.values import escaping_types
from jtile.primitives.ir import Op, Var, build_region
from jtile.primitives.rewriter import REGION_RULES

# Runs `body` once. The first results are the operands, updated in place; any others are new.
#   name     the kernel's name
#   plan     what the tiler decided and why, for reports
launch_p = Op("launch", lambda *_, body, **__: escaping_types([body]), multiple_results=True)


def build_launch(buffers: Sequence[Var], body: Callable[..., Sequence[Var]], **params: Any) -> list[Var]:
    return launch_p(*buffers, body=build_region([var.aval for var in buffers], body), **params)


REGION_RULES[launch_p] = lambda rewriter, buffers, *, body, **params: build_launch(
    buffers, lambda *args: rewriter.inline(body, *args), **params
)
