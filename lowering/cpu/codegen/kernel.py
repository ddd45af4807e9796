"""From a traced `pallas_call` to an LLVM module with the functions that the run time calls."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jtile.lowering.cpu.codegen.blocks import Block
from jtile.lowering.cpu.codegen.emitter import Emitter
from jtile.lowering.cpu.codegen.nests import nest
from jtile.lowering.cpu.codegen.ops.pointwise import convert, index_tile
from jtile.lowering.cpu.codegen.rules import RULES
from jtile.lowering.cpu.codegen.tiles import Buffer, Memory, dense, scalar
from jtile.lowering.cpu.llvm import I64, PTR, VOID, Builder, Int, Module, known
from jtile.lowering.cpu.machine.target import Target


@dataclass(frozen=True)
class Kernel:
    """A kernel and how to run it. Its arrays are the run-time grid sizes, the inputs and the outputs."""

    jaxpr: Any
    mapping: Any  # Pallas's description of the grid and the blocks
    arrays: Sequence[Any]  # shapes and dtypes
    aliases: Mapping[int, int]  # the arrays that are others, by position
    parallel_axes: Sequence[int]
    written: Collection[int] = ()  # refs whose blocks must be written back if they were copied
    snapshots: Collection[int] = ()  # refs that must not see what the same grid step writes to their alias


def emit_kernel(kernel: Kernel, target: Target) -> tuple[str, int]:
    """The module's text, and the bytes of scratch that each worker needs."""
    module = Module(target)
    builder = module.function("tasks", I64, [PTR])
    grid = _grid(builder, kernel)
    builder.ret(builder.value(math.prod(grid[axis] for axis in kernel.parallel_axes)))  # type: ignore[misc]

    builder = module.function("tile", VOID, [PTR, PTR, I64])
    emitter = Emitter(builder, builder.args[1], RULES)
    emitter.grid = grid = _grid(builder, kernel)
    ids, task = {}, builder.args[2]
    for axis in reversed(kernel.parallel_axes):
        is_first, size = axis == kernel.parallel_axes[0], builder.maximum(grid[axis], 1)
        ids[axis], task = task if is_first else task % size, task // size
    arrays = _arrays(builder, kernel)[kernel.mapping.num_dynamic_grid_bounds :]
    scratch = [emitter.allocate(aval.shape, aval.dtype) for aval in kernel.mapping.scratch_avals]

    def grid_step(index: tuple[Int, ...]) -> None:
        emitter.program_ids = [ids.get(axis, i) for axis, i in enumerate(index)]
        with emitter.scope():
            _step(emitter, kernel, arrays, scratch)

    nest(builder, [1 if axis in ids else size for axis, size in enumerate(grid)], grid_step)
    builder.ret()
    return str(module), emitter.scratch_bytes


def _arrays(builder: Builder, kernel: Kernel) -> list[Memory]:
    arrays = [
        dense(aval.shape, aval.dtype, builder.load(PTR, builder.offset(builder.args[0], PTR, i)), Buffer())
        for i, aval in enumerate(kernel.arrays)
    ]
    return [arrays[kernel.aliases.get(i, i)] for i in range(len(arrays))]


def _grid(builder: Builder, kernel: Kernel) -> list[Int]:
    sizes = (builder.resize(scalar(builder, array), I64) for array in _arrays(builder, kernel))
    return [
        builder.maximum(int(size) if isinstance(size, int | np.integer) else next(sizes), 0)
        for size in kernel.mapping.grid
    ]


def _step(emitter: Emitter, kernel: Kernel, arrays: Sequence[Memory], scratch: Sequence[Memory]) -> None:
    builder, count = emitter.builder, kernel.mapping.num_index_operands
    ids = [convert(emitter, index_tile(emitter, i), np.int32) for i in emitter.program_ids]
    blocks = {}
    for position, mapping in enumerate(kernel.mapping.block_mappings, count):
        with emitter.scope():
            indices = emitter.run(mapping.index_map_jaxpr, [*ids, *arrays[:count]])
            blocks[position] = Block(emitter, arrays[position], mapping, indices)
    is_whole = {position: block.is_whole for position, block in blocks.items()}

    def run(copied: Collection[int]) -> None:
        with emitter.scope():
            copies = {position: blocks[position].staged() for position in sorted(copied)}
            refs = [copies[i][0] if i in copies else block.in_place() for i, block in blocks.items()]
            with emitter.scope():
                emitter.run(kernel.jaxpr, [*arrays[:count], *refs, *scratch])
            for position, (_, write_back) in copies.items():
                if position in kernel.written:
                    write_back()

    # Only steps at an edge pay for copies, at the price of compiling the kernel twice.
    all_whole = builder.value(True)
    for whole in is_whole.values():
        all_whole &= whole
    overhanging = {
        position
        for position, whole in is_whole.items()
        if not isinstance(known(whole), int) or not known(whole)
    }
    builder.branch(all_whole, lambda: run(kernel.snapshots), lambda: run({*kernel.snapshots, *overhanging}))
