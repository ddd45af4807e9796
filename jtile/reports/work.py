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
    threads: int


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

    def emit_scatter_into(self, eqn: Eqn) -> None:
        super().emit_pure(eqn)
        self._count_reads(eqn.invars[1:])
        self.count("written", eqn.invars[2].aval.dtype.itemsize, eqn.invars[2].aval.valid)


class WorkLog:
    """Adds up the work of a lowered program's kernels, over all the times that it runs."""

    def __init__(self, program: Region) -> None:
        self.program = program
        self.totals: dict[str, dict[Any, float]] = defaultdict(lambda: defaultdict(float))

    def count(self, *operands: Any) -> Any:
        """Stages out the counting. It gives a 0, and counts only if that is used."""
        counter = _Counter(self.program)
        counter.run(self.program, *operands)

        def record(words: Any, _: Any) -> Any:
            counts = np.asarray(words).view(np.float64).ravel()
            for (kernel, what), slot in counter.slots.items():
                self.totals[kernel][what] += float(counts[slot])
            return np.int32(0)

        words = jax.lax.bitcast_convert_type(counter.counts[...], np.uint32)  # a callback may not have x64
        # With a part of each operand, XLA hoists it out of a loop no sooner than the kernels.
        corners = [x[(slice(1),) * x.ndim] != 0 for x in operands]
        return jax.pure_callback(record, jax.ShapeDtypeStruct((), np.int32), words, corners)

    def by_kernel(self) -> dict[str, Work]:
        return {
            eqn.params["name"]: _work(eqn, self.totals[eqn.params["name"]]) for eqn in launches(self.program)
        }


def _work(launch: Eqn, totals: dict[Any, float]) -> Work:
    calls = totals["calls"]
    read = sum(min(amount, calls * var.aval.nbytes) for var, amount in totals.items() if isinstance(var, Var))
    results = sum(var.aval.nbytes for var in launch.outvars if isinstance(var.aval, TensorType))
    flops = {dtype.name: amount for dtype, amount in totals.items() if isinstance(dtype, np.dtype)}
    return Work(flops, read + min(totals.get("written", 0), calls * results), launch.params["plan"].threads)
