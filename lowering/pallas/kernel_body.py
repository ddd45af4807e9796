"""The inside of a Pallas kernel: buffers are Refs, and everything else is a tile op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.experimental import pallas as pl

from jtile.lowering.buffers import updates
from jtile.lowering.evaluate import Evaluator, as_int64, tensor_results
from jtile.lowering.grid import GridAxis
from jtile.lowering.pallas import tile_ops
from jtile.lowering.pallas.tile_ops import TileOp
from jtile.primitives.ir import Boxed, Eqn, Region, Var
from jtile.primitives.ops.creation import empty_p
from jtile.primitives.ops.shapes import reshape_p
from jtile.primitives.ops.windows import view_p, written_box
from jtile.primitives.scalars.facts import NOTHING
from jtile.primitives.types import TensorType


class Buffer(NamedTuple):
    """A variable that lives in a Ref. An empty array has none."""

    ref: Any


class KernelBody(Evaluator):
    def __init__(self, grid: Sequence[GridAxis], scratch: dict[Eqn, Any]) -> None:
        super().__init__()
        self.grid = {axis.loop: (as_int64(pl.program_id(n)), axis.size) for n, axis in enumerate(grid)}
        self.scratch = scratch
        self.facts = NOTHING  # what the conditions around say

    def get(self, var: Var) -> Any:
        value = self.values.get(var)
        if not isinstance(value, Buffer):
            return super().get(var)
        return self.load(value, var.aval, (0,) * var.aval.ndim, self.ints(var.aval.valid))

    def load(self, buffer: Buffer, type_: TensorType, offsets: Sequence[Any], box: Sequence[Any]) -> Any:
        if buffer.ref is None or not type_.size:
            return _undefined(type_)
        return tile_ops.load(buffer.ref, tuple(offsets), tuple(box), type_.shape)

    def store(self, buffer: Buffer, value: Any, type_: TensorType) -> None:
        if buffer.ref is not None:
            tile_ops.store(buffer.ref, value, (0,) * type_.ndim, self.ints(type_.valid))

    def write_back(
        self, buffers: Sequence[Buffer], types: Sequence[TensorType], results: Sequence[Var]
    ) -> None:
        """Leaves each of `results` in its buffer. All are loaded first, since two may have swapped places."""
        moves = [
            (buffer, self.get(var), type_)
            for buffer, type_, var in zip(buffers, types, results, strict=True)
            if self.values[var] is not buffer
        ]
        for move in moves:
            self.store(*move)

    def compute(self, eqn: Eqn, operands: list[Boxed], params: dict[str, Any]) -> Any:
        types = [var.aval for var in eqn.outvars]
        if types[0].size:
            results = tile_ops.bounded(
                TileOp(eqn.primitive, operands, params, self.ints(types[0].valid)), types
            )
        else:
            results = list(map(_undefined, types))
        return results if eqn.primitive.multiple_results else results[0]

    def emit_view(self, eqn: Eqn) -> None:
        source, type_ = self.values[eqn.invars[0]], eqn.outvars[0].aval
        if not isinstance(source, Buffer):
            return self.emit_pure(eqn)
        self.bind(
            eqn.outvars, [self.load(source, type_, self.ints(eqn.params["offsets"]), self.ints(type_.valid))]
        )

    def element(self, source: Var, indices: Sequence[Any], inside: Any) -> Any:
        unit, box = (1,) * len(indices), (inside,) * len(indices)
        type_ = TensorType(unit, source.aval.dtype, unit)

        def fetch() -> Any:
            if isinstance(buffer := self.values[source], Buffer):
                tile = self.load(buffer, type_, indices, unit)
            else:
                params = {"shape": unit, "offsets": tuple(indices), "valid": unit}
                [tile] = tile_ops.bounded(TileOp(view_p, [self.boxed(source)], params, unit), [type_])
            scalar = type_.replace(shape=(), valid=())
            return as_int64(
                tile_ops.bounded(TileOp(reshape_p, [Boxed(tile, unit)], {"shape": ()}, ()), [scalar])[0]
            )

        if all(isinstance(extent, int) for extent in box):
            return fetch()
        with self.nested():
            return lax.cond(inside != 0, fetch, lambda: as_int64(0))

    def emit_copy(self, eqn: Eqn) -> None:
        [source] = eqn.invars
        if eqn not in self.scratch:  # nothing will overwrite it, so the value will do
            return self.bind(eqn.outvars, [self.get(source)])
        buffer = Buffer(self.scratch[eqn])
        if source not in self.undefined:
            self.store(buffer, self.get(source), source.aval)
        self.bind(eqn.outvars, [buffer])

    def emit_assemble(self, eqn: Eqn) -> None:
        (dst, src), offsets = eqn.invars, eqn.params["offsets"]
        buffer, box = self.values[dst], written_box(dst.aval, src.aval, offsets)
        box = tuple(map(self.facts.reduce, box)) if self.facts.known else box
        if dst.aval.size and 0 not in box:
            write = tile_ops.accumulate if eqn.params["add"] else tile_ops.store
            write(buffer.ref, self.get(src), self.ints(offsets), self.ints(box))
        self.bind(eqn.outvars, [buffer])

    def emit_scatter_into(self, eqn: Eqn) -> None:
        buffer, boxes = self.values[eqn.invars[0]], [self.ints(var.aval.valid) for var in eqn.invars]
        if all(var.aval.size for var in eqn.invars):
            tile_ops.scatter(
                buffer.ref, *map(self.get, eqn.invars[1:]), boxes, eqn.params["axis"], eqn.params["add"]
            )
        self.bind(eqn.outvars, [buffer])

    def _looped(self, eqn: Eqn, drive: Callable[[Callable[..., list[Any]], list[Any]], list[Any]]) -> None:
        """Runs a loop whose buffers stay in their Refs. `drive(call, init)` sees just the other carries."""
        buffers = {index: self.values[var] for index, var in updates(eqn).items()}
        loose = [index for index in range(len(eqn.invars)) if index not in buffers]

        def merged(values: Sequence[Any]) -> list[Any]:
            carries = buffers | dict(zip(loose, values, strict=True))
            return [carries[index] for index in range(len(eqn.invars))]

        def call(region: Region, values: Sequence[Any], *counter: Any) -> list[Any]:
            if region is not eqn.params["body"]:
                return self.run(region, *merged(values))
            with self.nested():
                self.enter(region, *counter, *merged(values))
                results = [self.get(region.outvars[index]) for index in loose]
                types = [eqn.invars[index].aval for index in buffers]
                self.write_back(list(buffers.values()), types, [region.outvars[index] for index in buffers])
                return results

        self.bind(eqn.outvars, merged(drive(call, [self.get(eqn.invars[index]) for index in loose])))

    def emit_loop(self, eqn: Eqn) -> None:
        body = eqn.params["body"]
        if eqn not in self.grid:
            return self._looped(
                eqn, lambda call, init: self.repeat(eqn, lambda n, values: call(body, values, n), init)
            )
        (counter, size), trips = self.grid[eqn], eqn.params["trips"]
        buffers = [self.values[var] for var in eqn.invars]

        def step() -> None:
            with self.nested():
                self.enter(body, counter, *buffers)

        step() if size == trips else pl.when(counter < self.integer(trips))(step)
        self.bind(eqn.outvars, buffers)

    def emit_while_loop(self, eqn: Eqn) -> None:
        def drive(call: Callable[..., list[Any]], init: list[Any]) -> list[Any]:
            # The test rides in the carry, since Pallas's interpreter lets no loop condition read a Ref.
            def tested(values: list[Any]) -> tuple[Any, list[Any]]:
                return call(eqn.params["test"], values)[0] != 0, values

            def trip(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
                return tested(call(eqn.params["body"], state[1]))

            return lax.while_loop(lambda state: state[0], trip, tested(init))[1]

        self._looped(eqn, drive)

    def emit_cond(self, eqn: Eqn) -> None:
        buffers = updates(eqn)
        loose = [index for index in tensor_results(eqn) if index not in buffers]
        pred, outside = eqn.params["pred"], self.facts

        def branch(holds: bool) -> list[Any]:
            self.facts = outside.assuming(pred, holds)
            return self.leave(eqn, eqn.params["branches"][holds], loose)

        self.receive(eqn, loose, lax.cond(self.holds(pred), lambda: branch(True), lambda: branch(False)))
        self.facts = outside
        self.bind([eqn.outvars[index] for index in buffers], [self.values[var] for var in buffers.values()])


def _undefined(type_: TensorType) -> Any:
    params = {"shape": type_.shape, "dtype": type_.dtype, "valid": (0,) * type_.ndim}
    return tile_ops.bounded(TileOp(empty_p, [], params, (0,) * type_.ndim), [type_])[0]
