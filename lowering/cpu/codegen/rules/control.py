"""Loops, branches and the grid. Values of one element pass through registers, and others through scratch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtile.lowering.cpu.codegen.emitter import CHEAP, Emitter, Rule, buffers_of
from jtile.lowering.cpu.codegen.nests import LOCAL_VECTORS, materialise, store
from jtile.lowering.cpu.codegen.ops.pointwise import as_index, convert, index_tile
from jtile.lowering.cpu.codegen.program import Name, Step
from jtile.lowering.cpu.codegen.tiles import Buffer, Memory, Splat, Tile, dense, scalar
from jtile.lowering.cpu.llvm import Int, Value
from jtile.primitives import compat


class Slots:
    """The places where values wait while control passes between blocks."""

    def __init__(self, emitter: Emitter, names: Sequence[Name], in_loop: bool = False) -> None:
        self.emitter, self.names, self.in_loop = emitter, names, in_loop
        self.memories = [None if np.prod(name.shape) == 1 else self._memory(name) for name in names]

    def _memory(self, name: Name) -> Memory:
        builder, size = self.emitter.builder, math.prod(name.shape) * name.dtype.itemsize
        if not self.in_loop and name in self.emitter.homes:
            return self.emitter.homes[name]
        if self.in_loop and size <= LOCAL_VECTORS * 4 * builder.target.lanes:
            return dense(name.shape, name.dtype, builder.local(size), Buffer(is_local=True))
        return self.emitter.allocate(name.shape, name.dtype)

    def put(self, tiles: Sequence[Tile]) -> list[Value]:
        """Stores the arrays, and gives the scalars. The tiles may read the slots' old contents."""
        emitter = self.emitter
        pairs = list(zip(self.memories, tiles, strict=True))
        scalars = [
            scalar(emitter.builder, materialise(emitter, tile)) for memory, tile in pairs if memory is None
        ]
        pending = [(memory, tile) for memory, tile in pairs if memory is not None]
        while pending:
            # A slot can be written once no other value needs it. Only a cycle costs a copy.
            for i, (memory, tile) in enumerate(pending):
                if memory.buffer not in buffers_of([other for _, other in pending[:i] + pending[i + 1 :]]):
                    store(emitter, memory.within(tile.box), tile)
                    del pending[i]
                    break
            else:
                pending = [(memory, materialise(emitter, tile)) for memory, tile in pending]
        return scalars

    def get(self, scalars: Sequence[Value]) -> list[Tile]:
        values = iter(scalars)
        return [
            memory or Splat(name.shape, name.dtype, name.shape, next(values))
            for name, memory in zip(self.names, self.memories)
        ]


def _invariants(emitter: Emitter, tiles: Sequence[Tile]) -> list[Tile]:
    """A loop's constants, evaluated before it unless they are cheap and would leave the cache."""

    def is_worth_keeping(tile: Tile) -> bool:
        fits = tile.size * tile.dtype.itemsize <= emitter.target.l2_bytes // 2
        return tile.cost > (0 if fits else CHEAP)

    return [materialise(emitter, tile) if is_worth_keeping(tile) else tile for tile in tiles]


def _cond(emitter: Emitter, step: Step, which: Tile, *operands: Tile) -> list[Tile]:
    builder, index, slots = emitter.builder, as_index(emitter, which), Slots(emitter, step.outputs)
    branches = step.params["branches"]

    def take(first: int, last: int) -> list[Value]:
        if first == last:
            with emitter.scope():
                return slots.put(emitter.run(branches[first], operands, homes=slots.memories))
        middle = (first + last) // 2
        halves = functools.partial(take, middle + 1, last), functools.partial(take, first, middle)
        return builder.branch(builder.compare(">", index, middle), *halves)

    return slots.get(take(0, len(branches) - 1))


def _while(emitter: Emitter, step: Step, *operands: Tile) -> list[Tile]:
    params, slots = step.params, Slots(emitter, step.outputs, in_loop=True)
    split, count = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    constants = _invariants(emitter, operands[:count])

    def condition(*scalars: Value) -> Value:
        with emitter.scope():
            [holds] = emitter.run(params["cond_jaxpr"], [*constants[:split], *slots.get(scalars)])
            return scalar(emitter.builder, holds)

    def body(*scalars: Value) -> list[Value]:
        with emitter.scope():
            inputs = [*constants[split:], *slots.get(scalars)]
            return slots.put(emitter.run(params["body_jaxpr"], inputs, homes=slots.memories))

    return slots.get(emitter.builder.while_loop(condition, body, slots.put(operands[count:])))


def _scan(emitter: Emitter, step: Step, *operands: Tile) -> list[Tile]:
    length, (split, count) = step.params["length"], compat.scan_counts(step.params)
    constants, slots = (
        _invariants(emitter, operands[:split]),
        Slots(emitter, step.outputs[:count], in_loop=True),
    )
    stacks = [emitter.allocate(name.shape, name.dtype) for name in step.outputs[count:]]

    def row(tile: Any, i: Int) -> Any:
        return tile.transpose(range(1, len(tile.shape)), [i])

    def body(trip: Int, *scalars: Value) -> list[Value]:
        i = length - 1 - trip if step.params["reverse"] else trip
        with emitter.scope():
            rows = [row(tile, i) for tile in operands[split + count :]]
            results = emitter.run(step.params["jaxpr"], [*constants, *slots.get(scalars), *rows])
            for stack, result in zip(stacks, results[count:]):
                store(emitter, row(stack, i), result)
            return slots.put(results[:count])

    scalars = emitter.builder.loop(0, length, body, slots.put(operands[split : split + count]))
    return [*slots.get(scalars), *stacks]


def _run_scoped(emitter: Emitter, step: Step, *operands: Tile) -> list[Tile]:
    jaxpr, slots = step.params["jaxpr"], Slots(emitter, step.outputs)
    scoped: list[Memory] = [emitter.allocate(v.aval.shape, v.aval.dtype) for v in jaxpr.invars]
    with emitter.scope():
        return slots.get(slots.put(emitter.run(jaxpr, [*operands, *scoped], takes_constants=True)))


def _grid_scalar(emitter: Emitter, step: Step) -> Tile:
    values = emitter.program_ids if step.op == "program_id" else emitter.grid
    return convert(emitter, index_tile(emitter, values[step.params["axis"]]), step.dtype)


RULES: dict[str, Rule] = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "run_scoped": _run_scoped,
    "program_id": _grid_scalar,
    "num_programs": _grid_scalar,
}
