"""The outside of the kernels: each launch becomes a `plgpu.kernel`, unless it is left to XLA."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtile.lowering.evaluate import Evaluator, as_int64, escaping, tensor_results
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.block import Block
from jtile.lowering.gpu.costs import MULTIPROCESSORS
from jtile.lowering.gpu.kernel_body import KernelBody
from jtile.lowering.gpu.matmul import operand_matrices
from jtile.lowering.gpu.scratch import Scratch
from jtile.lowering.gpu.tiles import Memory
from jtile.lowering.grid import grid_axes
from jtile.primitives.ir import Eqn, Region
from jtile.primitives.scalars.expr import bounds
from jtile.primitives.types import TensorType

_MAX_BLOCKS = 1 << 16
_RESIDENT_BLOCKS = 8 * MULTIPROCESSORS  # enough to fill the device, for a grid whose size is not known
_WORKSPACE_WORDS = 1 << 26  # more blocks share a grid only while their workspace stays within this
_NARROW_INDICES = 1 << 30  # smaller tensors are indexed in 32 bits


def _stored_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int8) if dtype == np.bool_ else dtype


def _flat(array: Any) -> Any:
    return array.reshape(-1).astype(_stored_type(array.dtype))


class GpuLauncher(Evaluator):
    def emit_launch(self, eqn: Eqn) -> None:
        if eqn.params["plan"].left_to_xla:
            return super().emit_launch(eqn)
        kernel = _Kernel(eqn)
        operands = {
            "inputs": [_flat(self.get(var)) for var in kernel.inputs],
            "matrices": [self.get(array).reshape(shape) for array, shape in kernel.matrices],
            "symbols": [jnp.stack([self.known[symbol] for symbol in kernel.symbols])]
            if kernel.symbols
            else [],
        }
        buffers = {
            index: _flat(self.get(var))
            for index, var in enumerate(eqn.invars)
            if var.aval.size and var not in self.undefined
        }
        jax.eval_shape(lambda: kernel.call(operands, buffers))  # to learn how much scratch it takes
        flat, exports = kernel.call(operands, buffers)
        types = {index: eqn.outvars[index].aval for index in tensor_results(eqn)}
        tensors = [
            flat.get(index, jnp.zeros(0, type_.dtype)).reshape(type_.shape).astype(type_.dtype)
            for index, type_ in types.items()
        ]
        self.receive(eqn, list(types), [*tensors, *exports])


class _Kernel:
    """Pallas takes no empty arrays, so those have no Ref."""

    def __init__(self, launch: Eqn) -> None:
        self.launch, self.grid = launch, grid_axes(launch)
        self.body: Region = launch.params["body"]
        self.symbols = sorted(self.body.uses.symbols, key=lambda symbol: symbol.order)
        self.captured = [var for var in self.body.uses.vars if isinstance(var.aval, TensorType)]
        self.inputs = [var for var in self.captured if var.aval.size]
        self.exports = list(escaping(launch, self.body).values())
        matrices = (matrix for pair in operand_matrices(self.body).values() for matrix in pair)
        self.matrices = list(dict.fromkeys((x.array, x.shape) for x in matrices if x and x.is_aligned))
        self.scratch = Scratch()

    @property
    def blocks(self) -> int:
        sizes = [axis.size for axis in self.grid]
        most = _MAX_BLOCKS if all(isinstance(size, int) for size in sizes) else _RESIDENT_BLOCKS
        steps = math.prod(max(min(bounds(size)[1], most), 1) for size in sizes)
        return max(min(steps, most, _WORKSPACE_WORDS // max(self.scratch.workspace_words, 1)), 1)

    @property
    def index_type(self) -> np.dtype:
        inner = (var for eqn in self.body.walk() for var in eqn.outvars)
        sizes = (math.prod(var.aval.shape) for var in (*self.captured, *self.body.invars, *inner))
        largest = max(self.scratch.workspace_words, *sizes, 0)
        return np.dtype(np.int32 if largest < _NARROW_INDICES else np.int64)

    def call(self, operands: dict[str, Any], buffers: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        """The flat results by position, and the scalars. `buffers` are the results' initial contents."""
        types = {index: self.launch.outvars[index].aval for index in tensor_results(self.launch)}
        fresh = {
            index: jax.ShapeDtypeStruct((type_.size,), _stored_type(type_.dtype))
            for index, type_ in types.items()
            if type_.size and index not in buffers
        }
        exports = jax.ShapeDtypeStruct((max(len(self.exports), 1),), np.int64)
        workspace = jax.ShapeDtypeStruct((max(self.blocks * self.scratch.workspace_words, 1),), np.int32)
        run = plgpu.kernel(
            self._body,
            out_type=(fresh, exports, workspace),
            scratch_types=[plgpu.SMEM((max(self.scratch.shared_words, 1),), np.int32)],
            grid=(self.blocks,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
            kernel_name=self.launch.params["name"],
        )
        refs = {index: jax.new_ref(array) for index, array in buffers.items()}
        made, scalars, _ = run(operands, refs)
        updated = {index: jax.freeze(ref) for index, ref in refs.items()}
        return made | updated, [scalars[place] for place in range(len(self.exports))]

    def _body(
        self, operands: Any, buffers: Any, fresh: Any, exports: Any, workspace: Any, shared: Any
    ) -> None:
        number, blocks = lax.axis_index("block"), self.blocks
        base = ix.mul(lax.convert_element_type(number, self.index_type), self.scratch.workspace_words)
        block = Block(self.index_type, shared, workspace, base)
        matrices = dict(zip(self.matrices, operands["matrices"]))
        inside = KernelBody(self.body, block, self.grid, (as_int64(number), blocks), matrices)
        inputs = dict(zip(self.inputs, operands["inputs"]))
        inside.bind(
            self.captured,
            [Memory(inputs.get(var), var.aval, is_written=False) for var in self.captured],
        )
        inside.known.update({symbol: operands["symbols"][0][n] for n, symbol in enumerate(self.symbols)})
        results = {index: self.body.outvars[index] for index in tensor_results(self.launch)}
        targets = [Memory((fresh | buffers).get(n), var.aval) for n, var in results.items()]
        with inside.inside(self.body, *targets[: len(self.launch.invars)]):
            inside.write_back(targets, list(results.values()), [var.aval for var in results.values()])
            for place, inner in enumerate(self.exports):
                exports[place] = as_int64(inside.integer(inner))
        self.scratch = block.scratch
