"""Counts the arithmetic and the traffic that each kernel needs for given arguments."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtile.lowering.evaluate import Evaluator
from jtile.lowering.grid import LAYOUT_OPS
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops.windows import written_box
from jtile.primitives.types import Box, TensorType
from jtile.reports.kernels import launches


class Work(NamedTuple):
    flops: dict[str, float]  # of matmuls and convolutions, by operand type
    bytes: float  # of valid data read and written, each array counted once a call at most


class _Counter(Evaluator):
    """Runs the program, and XLA then drops whatever the counts do not depend on."""

    def __init__(self, program: Region) -> None:
        super().__init__()
        self.slots: dict[tuple[str, Any], int] = {}
        self.counts = jax.new_ref(
            jnp.zeros(4 * sum(1 + len(eqn.uses.vars) for eqn in launches(program)) + 64)
        )
        self.kernel: str | None = None
        self.arrays: dict[Var, Var] = {}  # in a kernel: the operand that a variable is a window of

    def count(self, what: Any, factor: float, box: Box = ()) -> None:
        assert self.kernel is not None
        amount = math.prod((jnp.float64(extent) for extent in self.ints(tuple(box))), start=factor)
        self.counts[self.slots.setdefault((self.kernel, what), len(self.slots))] += amount

    def emit_launch(self, eqn: Eqn) -> None:
        body = eqn.params["body"]
        self.kernel, self.arrays = eqn.params["name"], {var: var for var in body.uses.vars}
        self.count("calls", 1)
        super().emit_launch(eqn)
        for var in eqn.outvars[len(eqn.invars) :]:
            if isinstance(var.aval, TensorType):
                self.count("written", var.aval.dtype.itemsize, var.aval.valid)
        self.kernel, self.arrays = None, {}

    def _count_reads(self, operands: Sequence[Var]) -> None:
        for var in operands:
            if var in self.arrays:
                self.count(self.arrays[var], var.aval.dtype.itemsize, var.aval.valid)

    def emit_pure(self, eqn: Eqn) -> None:
        super().emit_pure(eqn)
        if eqn.primitive.name in LAYOUT_OPS:
            if eqn.invars[0] in self.arrays:
                self.arrays[eqn.outvars[0]] = self.arrays[eqn.invars[0]]
            return
        if eqn.primitive.name == "gather" and eqn.invars[0] in self.arrays:
            self.arrays[eqn.outvars[0]] = self.arrays[eqn.invars[0]]
            self._count_reads(eqn.invars[1:])
        else:
            self._count_reads(eqn.invars)
        if eqn.primitive.unit == "cube":
            a, b = (var.aval for var in eqn.invars[:2])
            depth = [a.valid[-1]] if eqn.primitive.name == "matmul" else b.valid[1:]
            self.count(a.dtype, 2, (*eqn.outvars[0].aval.valid, *depth))

    def emit_assemble(self, eqn: Eqn) -> None:
        super().emit_assemble(eqn)
        dst, src = (var.aval for var in eqn.invars)
        self._count_reads(eqn.invars[1:])
        self.count("written", dst.dtype.itemsize, written_box(dst, src, eqn.params["offsets"]))


def count_work(program: Region, arrays: Sequence[Any]) -> dict[str, Work]:
    slots: dict[tuple[str, Any], int] = {}

    def run(*operands: Any) -> Any:
        counter = _Counter(program)
        counter.run(program, *operands)
        slots.update(counter.slots)
        return counter.counts[...]

    with jax.enable_x64(True):
        counts = np.asarray(jax.jit(run)(*arrays))
    totals: dict[str, dict[Any, float]] = defaultdict(dict)
    for (kernel, what), slot in slots.items():
        totals[kernel][what] = float(counts[slot])
    return {eqn.params["name"]: _work(eqn, totals[eqn.params["name"]]) for eqn in launches(program)}


def _work(launch: Eqn, totals: dict[Any, float]) -> Work:
    calls = totals["calls"]
    read = sum(min(amount, calls * var.aval.nbytes) for var, amount in totals.items() if isinstance(var, Var))
    results = sum(var.aval.nbytes for var in launch.outvars if isinstance(var.aval, TensorType))
    flops = {dtype.name: amount for dtype, amount in totals.items() if isinstance(dtype, np.dtype)}
    return Work(flops, read + min(totals.get("written", 0), calls * results))
