"""Walks a program, applying a rule to each step and deciding which lazy values must be evaluated when."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.nests import materialise
from jtile.lowering.cpu.codegen.ops.pointwise import constant
from jtile.lowering.cpu.codegen.program import Name, Step, read_program
from jtile.lowering.cpu.codegen.tiles import Buffer, Deferred, Memory, Tile, dense
from jtile.lowering.cpu.llvm import PTR, Builder, Int, Value
from jtile.primitives.errors import UnsupportedError

# `rule(emitter, step, *operands)` gives a tile, or a sequence of them if the step has not just one result.
Rule = Callable[..., Any]

CHEAP = 2  # a value that costs no more is computed again by each nest that needs it
MAX_DEPTH = 64  # longer chains are cut, which bounds the work of reindexing and the depth of recursion
_STORES = ("swap", "tile.store")


class Emitter(Context):
    def __init__(self, builder: Builder, scratch: Value, rules: Mapping[str, Rule]) -> None:
        super().__init__(builder, scratch)
        self.rules = rules
        self.grid: Sequence[Int] = ()
        self.program_ids: Sequence[Int] = ()
        self.homes: dict[Name, Memory] = {}

    def run(
        self,
        jaxpr: Any,
        operands: Sequence[Tile],
        takes_constants: bool = False,
        homes: Sequence[Memory | None] = (),
    ) -> list[Tile]:
        """Emits a jaxpr. Call it inside a `scope`, and use its results before that ends.

        `homes` say where the results are going, which lets the last step put them there at once.
        """
        program = read_program(jaxpr, takes_constants)
        live = {name: tile for name, tile in zip(program.inputs, operands, strict=True) if name.users}
        for step in program.steps:
            if step.op not in self.rules:
                raise UnsupportedError(
                    f"the CPU back end cannot compile the primitive `{step.op}`; "
                    "compute it outside the kernel, or use Pallas's interpreter"
                )
            self._protect(live, step)
            if step is program.steps[-1]:
                needed = buffers_of([tile for name, tile in live.items() if None in name.users])
                pairs = zip(program.outputs, homes)
                self.homes = {name: home for name, home in pairs if home and home.buffer not in needed}
            results = self.rules[step.op](self, step, *(self._tile(live, name) for name in step.inputs))
            for name, tile in zip(step.outputs, [results] if isinstance(results, Tile) else results or ()):
                if name.users:
                    live[name] = materialise(self, tile) if _is_due(name, tile) else tile
            for name in step.inputs:
                if name.users[0] is step:
                    live.pop(name, None)
            if self.has_own_buffers:
                self.release(buffers_of(live.values()))
        return [self._tile(live, name) for name in program.outputs]

    def _tile(self, live: Mapping[Name, Tile], name: Name) -> Tile:
        if name.constant is None:
            return live[name]
        if not name.shape:
            return constant(self, name.constant, name.dtype)
        data = self.builder.module.data(np.ascontiguousarray(name.constant).tobytes())
        return dense(name.shape, name.dtype, Value(PTR, data, self.builder), Buffer())

    def _protect(self, live: dict[Name, Tile], step: Step) -> None:
        """Evaluates the values that read what `step` is about to overwrite."""
        if not (written := buffers_of([live[name] for name in step.written])):
            return
        for name, tile in live.items():
            is_stored_now = step.op in _STORES and name.users[0] is step  # a store checks its own value
            if tile.buffers & written and not name.is_ref and not is_stored_now:
                live[name] = materialise(self, tile)


def buffers_of(tiles: Collection[Tile]) -> frozenset[Buffer]:
    return frozenset().union(*(tile.buffers for tile in tiles))


def _is_due(name: Name, tile: Tile) -> bool:
    """Whether a step's result should be evaluated at once rather than by its users."""
    if name.is_ref:
        return False
    if isinstance(tile, Deferred):
        [user, *others] = name.users
        is_stored = user is None or (user.op in _STORES and user.inputs[1] is name)
        return bool(others) or not is_stored or not name.shape
    return not name.shape or tile.depth > MAX_DEPTH or (name.is_shared and tile.cost > CHEAP)
