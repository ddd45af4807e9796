"""`call`: runs a program that has been compiled on its own. Only the pass that finds repeats makes these."""

from __future__ import annotations

import dataclasses
from typing import Any

from jtile.primitives.ir import Op, Region
from jtile.primitives.types import Box, TensorType


@dataclasses.dataclass(frozen=True, eq=False)
class Callee:
    """To the passes of the calling program it is a closed book."""

    name: str
    program: Region  # after all its passes

    def __repr__(self) -> str:
        return self.name


def _infer_call(*_: Any, callee: Callee, boxes: tuple[Box, ...]) -> list[TensorType]:
    return [var.aval.with_ints(box) for var, box in zip(callee.program.outvars, boxes, strict=True)]


# `boxes` are those of the results, in the caller's symbols.
call_p = Op("call", _infer_call, multiple_results=True)
