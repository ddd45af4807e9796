"""The outside of the kernels: each launch becomes a Pallas call, and XLA runs the glue between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jtile.lowering.buffers import overwritten
from jtile.lowering.evaluate import Evaluator, as_int64, escaping, tensor_results
from jtile.lowering.grid import FREE_OPS, grid_axes
from jtile.lowering.pallas.kernel_body import Buffer, KernelBody
from jtile.primitives.errors import at_line
from jtile.primitives.ir import Eqn, Region
from jtile.primitives.ops.windows import copy_p
from jtile.primitives.types import TensorType

# `runner(kernel, *, out_shape, grid, scratch_shapes, input_output_aliases, name, workers)(*operands)`
Runner = Callable[..., Callable[..., Any]]

_SCALAR = TensorType((), np.dtype(np.int64), ())


def interpreted(kernel: Callable[..., None], *, workers: int, **options: Any) -> Callable[..., Any]:
    return pl.pallas_call(kernel, interpret=True, **options)


def _scratch_copies(region: Region) -> list[Eqn]:
    """The copies that are there to be assembled into, so need a Ref."""
    regions = [region, *(inner for eqn in region.walk() for inner in eqn.regions)]
    written = frozenset().union(*map(overwritten, regions))
    return [eqn for eqn in region.walk() if eqn.primitive is copy_p and eqn.outvars[0] in written]


def _largest(launch: Eqn) -> Eqn:
    work = (
        eqn for eqn in launch.params["body"].walk() if eqn.primitive.name not in FREE_OPS and not eqn.regions
    )
    return max(work, key=lambda eqn: sum(math.prod(var.aval.shape) for var in eqn.outvars), default=launch)


class Launcher(Evaluator):
    compiles_calls_once = True

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner

    def emit_launch(self, eqn: Eqn) -> None:
        body: Region = eqn.params["body"]
        tensors, exports, grid = tensor_results(eqn), escaping(eqn, body), grid_axes(eqn)
        symbols = sorted(body.uses.symbols, key=lambda symbol: symbol.order)
        captured = [var for var in body.uses.vars if isinstance(var.aval, TensorType)]
        # Pallas takes no empty arrays, so those have no Ref.
        inputs = [var for var in captured if var.aval.size]
        outputs = [index for index in tensors if eqn.outvars[index].aval.size]
        aliased = [
            index for index in outputs if index < len(eqn.invars) and eqn.invars[index] not in self.undefined
        ]
        copies = _scratch_copies(body)
        scratch = [copy for copy in copies if copy.outvars[0].aval.size]

        def kernel(*refs: Any) -> None:
            counts = [len(aliased), len(inputs), len(symbols), len(outputs), len(exports), len(scratch)]
            _, input_refs, symbol_refs, output_refs, export_refs, scratch_refs = _split(refs, counts)
            inside = KernelBody(grid, dict.fromkeys(copies) | dict(zip(scratch, scratch_refs)))
            inside.bind(captured, [Buffer(dict(zip(inputs, input_refs)).get(var)) for var in captured])
            inside.known.update({symbol: ref[...] for symbol, ref in zip(symbols, symbol_refs)})
            buffers = [Buffer(dict(zip(outputs, output_refs)).get(index)) for index in tensors]
            inside.enter(body, *buffers[: len(eqn.invars)])
            results = [body.outvars[index] for index in tensors]
            inside.write_back(buffers, [var.aval for var in results], results)
            for ref, inner in zip(export_refs, exports.values()):
                ref[...] = as_int64(inside.integer(inner))

        types = [*(eqn.outvars[index].aval for index in outputs), *[_SCALAR] * len(exports)]
        operands = [
            *(self.get(eqn.invars[index]) for index in aliased),
            *map(self.get, inputs),
            *(self.known[symbol] for symbol in symbols),
        ]
        sizes = [self.integer(axis.size) for axis in grid]
        call = self.runner(
            kernel,
            out_shape=[jax.ShapeDtypeStruct(type_.shape, type_.dtype) for type_ in types],
            grid=tuple(
                max(size, 0) if isinstance(size, int) else lax.max(size, as_int64(0)) for size in sizes
            ),
            scratch_shapes=[
                pl.ANY(copy.outvars[0].aval.shape, copy.outvars[0].aval.dtype) for copy in scratch
            ],
            input_output_aliases={place: outputs.index(index) for place, index in enumerate(aliased)},
            name=eqn.params["name"],
            workers=eqn.params["plan"].threads,
        )
        with at_line(_largest(eqn).line):  # which is to blame if memory is short
            self.receive(eqn, outputs, call(*operands) if types else [])
        for var in (eqn.outvars[index] for index in tensors if index not in outputs):
            self.values[var] = lax.full(var.aval.shape, 0, var.aval.dtype)


def _split(items: Sequence[Any], counts: list[int]) -> list[Sequence[Any]]:
    ends = itertools.accumulate(counts)
    return [items[end - count : end] for count, end in zip(counts, ends)]
