"""The inside of a Mosaic GPU kernel: control flow, and which tiles go to memory."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jtile.lowering.buffers import overwritten, updates
from jtile.lowering.evaluate import Evaluator, as_int64, escaping, tensor_results
from jtile.lowering.gpu import device, lazy_ops, reductions
from jtile.lowering.gpu import indices as ix
from jtile.lowering.gpu.block import Block
from jtile.lowering.gpu.division import ATOMIC_TYPES
from jtile.lowering.gpu.indices import Index
from jtile.lowering.gpu.matmul import Source, exact_matmul, operand_matrices, tensor_core_matmul
from jtile.lowering.gpu.tiles import Memory, Store
from jtile.lowering.grid import GridAxis
from jtile.primitives.control.loop import counter_of
from jtile.primitives.errors import at_line
from jtile.primitives.ir import Boxed, Eqn, Region, Var
from jtile.primitives.ops.windows import written_box
from jtile.primitives.types import TensorType

# The steps for one element beyond which a tile is stored: if it is read more than once, and in any case.
_REUSED_COST, _MAX_COST = 4, 48
_REREADING_OPS = frozenset({"broadcast", "gather", "matmul", "topk"})


def _reused(region: Region) -> set[Var]:
    """The variables whose elements may be asked for more than once."""
    uses = Counter(region.outvars)
    for eqn in region.eqns:
        for var in eqn.uses.vars:
            stretched = eqn.primitive.name == "map" and var.aval.size < eqn.outvars[0].aval.size
            uses[var] += 1 + (stretched or var not in eqn.invars or eqn.primitive.name in _REREADING_OPS)
    inner = (_reused(nested) for eqn in region.eqns for nested in eqn.regions)
    return {var for var, count in uses.items() if count > 1}.union(*inner)


class KernelBody(Evaluator):
    """`share` is this block's number and the count of blocks; `matrices` are the Refs that TMA reads."""

    def __init__(
        self, body: Region, block: Block, grid: Sequence[GridAxis], share: tuple[Any, int], matrices: Mapping
    ) -> None:
        super().__init__()
        self.block, self.grid, self.share, self.matrices = block, grid, share, matrices
        self.counters: dict[Eqn, tuple[Any, GridAxis]] = {}
        self.mutable = frozenset().union(*map(overwritten, body.all_regions()))
        self.reused, self.operands = _reused(body), operand_matrices(body)
        block.live = self.values.values

    def box(self, type_: TensorType) -> Index:
        return self.block.index(self.ints(type_.valid))

    def boxed(self, var: Var) -> Boxed:
        return Boxed(self.values[var], self.box(var.aval))

    @contextlib.contextmanager
    def inside(self, region: Region, *args: Any) -> Iterator[None]:
        """Runs `region`. Its results last through the `with` block, and other tiles to their last use."""
        last_use = {var: eqn for eqn in region.eqns for var in (*eqn.outvars, *eqn.uses.vars)}
        lasting = {*region.uses.vars, *region.outvars}
        with self.nested(), self.block.op():
            self.bind(region.invars, args)
            for eqn in region.eqns:
                with at_line(eqn.line), self.block.op():
                    getattr(self, f"emit_{eqn.primitive.name}", self.emit_pure)(eqn)
                for var in (*eqn.outvars, *eqn.uses.vars):
                    if last_use[var] is eqn and var not in lasting:
                        self.values.pop(var, None)
            yield
        for var in {*region.invars, *region.outvars}.difference(region.uses.vars):
            self.values.pop(var, None)

    def write_back(
        self, targets: Sequence[Memory], results: Sequence[Var], types: Sequence[TensorType]
    ) -> None:
        """Leaves each of `results` in its target, though they may have swapped places."""
        moves = []
        for target, var, type_ in zip(targets, results, types, strict=True):
            if (tile := self.values[var]) is not target:
                safe = tile.reads.isdisjoint(targets)
                moves.append(
                    (target, tile if safe else self.block.stored(tile, type_, self.box(type_)), type_)
                )
        for target, tile, type_ in moves:
            self.block.write(target, tile, self.box(type_))

    def compute(self, eqn: Eqn, operands: list[Boxed], params: dict[str, Any]) -> Any:
        name, result = eqn.primitive.name, eqn.outvars[0]
        if not result.aval.size:
            nothing = [self.block.allocate(var.aval) for var in eqn.outvars]
            return nothing if eqn.primitive.multiple_results else nothing[0]
        if name == "matmul":
            return self._matmul(eqn, *operands)
        if name in reductions.RULES:
            return reductions.RULES[name](self.block, eqn, *operands, **params)
        if eqn.invars and eqn.invars[0] in self.undefined and name == "copy":
            return self.block.allocate(result.aval)
        tile = lazy_ops.RULES[name](self.block, eqn, *operands, **params)
        costly = tile.cost > (_REUSED_COST if result in self.reused else _MAX_COST)
        if costly or not self.mutable.isdisjoint(eqn.invars) or (name == "copy" and result in self.mutable):
            return self.block.stored(tile, result.aval, self.box(result.aval))
        return tile

    def _matmul(self, eqn: Eqn, a: Boxed, b: Boxed) -> Memory:
        box = self.box(eqn.outvars[0].aval)
        if eqn not in self.operands:
            return exact_matmul(self.block, eqn, a, b, box)
        sources = [
            Source(
                matrix, self.block.index(self.ints(matrix.start)), self.matrices[matrix.array, matrix.shape]
            )
            if matrix and matrix.is_aligned
            else Source(matrix)
            for matrix in self.operands[eqn]
        ]
        return tensor_core_matmul(self.block, eqn, a, b, box, sources)

    def element(self, source: Var, indices: Sequence[Any], inside: Any) -> Any:
        tile = self.values[source]
        value = tile.at(self.block.index(tuple(indices)))
        if tile.reads:
            device.barrier()  # before any thread goes on to overwrite it
        return value

    def emit_assemble(self, eqn: Eqn) -> None:
        (dst, src), offsets = eqn.invars, eqn.params["offsets"]
        target, tile = self.values[dst], self.values[src]
        box = self.block.index(self.ints(written_box(dst.aval, src.aval, offsets)))
        starts = self.block.index(self.ints(offsets))
        if target in tile.reads:
            tile = self.block.stored(tile, src.aval, box)
        # Other blocks of the grid may add to the same place.
        shared = self.grid and not target.slot and dst.aval.dtype in ATOMIC_TYPES
        adding: Store = "add atomically" if shared else "add"
        how: Store = adding if eqn.params["add"] else "set"

        def visit(index: Index, inside: Any) -> None:
            target.store(tuple(map(ix.add, index, starts)), tile.at(index), inside, how)

        self.block.sweep(tuple(map(min, src.aval.shape, dst.aval.shape)), box, visit)
        self.bind(eqn.outvars, [target])

    def _looped(self, eqn: Eqn, drive: Callable[..., Any]) -> None:
        """Runs a loop whose tensors stay in memory. `drive(trip, state, carries)` sees only scalars.

        A tensor that is replaced on each trip has two places, and the first scalar says which is current.
        """
        body, buffers = eqn.params["body"], {index: self.values[var] for index, var in updates(eqn).items()}
        pairs = {
            index: self.block.write(self.block.allocate(var.aval, 2), self.values[var], self.box(var.aval))
            for index, var in enumerate(eqn.invars)
            if isinstance(var.aval, TensorType) and index not in buffers
        }
        scalars = [index for index in range(len(eqn.invars)) if index not in buffers | pairs]

        def carries(state: Sequence[Any]) -> list[Any]:
            tensors = {index: pair.shifted(state[0]) for index, pair in pairs.items()}
            merged = buffers | tensors | dict(zip(scalars, state[1:], strict=True))
            return [merged[index] for index in range(len(eqn.invars))]

        def trip(state: Sequence[Any], *counter: Any) -> list[Any]:
            side = lax.bitwise_xor(state[0], ix.like(1, state[0]))
            with self.inside(body, *counter, *carries(state)):
                targets = {index: pair.shifted(side) for index, pair in pairs.items()} | buffers
                results, types = [body.outvars[n] for n in targets], [eqn.invars[n].aval for n in targets]
                self.write_back(list(targets.values()), results, types)
                return [side, *(self.get(body.outvars[index]) for index in scalars)]

        start = [self.block.index_type.type(0), *(self.get(eqn.invars[index]) for index in scalars)]
        self.bind(eqn.outvars, carries(drive(trip, start, carries)))

    def emit_loop(self, eqn: Eqn) -> None:
        if self.grid and eqn is self.grid[0].loop:
            self._share_grid()
        elif eqn in self.counters:
            self._grid_step(eqn)
        else:
            trips = as_int64(self.integer(eqn.params["trips"]))
            first = as_int64(counter_of(eqn.params["body"]).lo)
            return self._looped(
                eqn,
                lambda trip, start, _: lax.fori_loop(first, trips, lambda n, state: trip(state, n), start),
            )
        self.bind(eqn.outvars, [self.values[var] for var in eqn.invars])

    def _share_grid(self) -> None:
        """Deals the steps of the grid round the blocks, since a launch cannot have a run-time size."""
        number, blocks = self.share
        sizes = [lax.max(as_int64(self.integer(axis.size)), as_int64(0)) for axis in self.grid]

        def step(turn: Any, _: None) -> None:
            rest = ix.add(ix.mul(turn, blocks), number)
            for axis, size in zip(self.grid[::-1], sizes[::-1]):
                self.counters[axis.loop], rest = (lax.rem(rest, size), axis), lax.div(rest, size)
            self._grid_step(self.grid[0].loop)

        ix.repeat(ix.cdiv(lax.sub(functools.reduce(lax.mul, sizes), number), blocks), step, None, np.int64)

    def _grid_step(self, eqn: Eqn) -> None:
        (counter, axis), trips = self.counters[eqn], eqn.params["trips"]

        @pl.when(axis.size == trips or ix.below(counter, as_int64(self.integer(trips))))
        def _() -> None:
            with self.inside(eqn.params["body"], counter, *(self.values[var] for var in eqn.invars)):
                pass

    def emit_while_loop(self, eqn: Eqn) -> None:
        test = eqn.params["test"]

        def drive(trip: Callable[..., Any], start: list[Any], carries: Callable[..., Any]) -> Any:
            def tested(state: list[Any]) -> tuple[Any, list[Any]]:
                with self.inside(test, *carries(state)):
                    return self.holds(test.outvars[0].aval.expr), state

            return lax.while_loop(lambda pair: pair[0], lambda pair: tested(trip(pair[1])), tested(start))[1]

        self._looped(eqn, drive)

    def emit_cond(self, eqn: Eqn) -> None:
        buffers = {index: self.values[var] for index, var in updates(eqn).items()}
        loose = {n: self.block.allocate(eqn.outvars[n].aval) for n in tensor_results(eqn) if n not in buffers}

        def branch(region: Region) -> list[Any]:
            with self.inside(region):
                results = [region.outvars[index] for index in loose]
                self.write_back(list(loose.values()), results, [var.aval for var in results])
                return [as_int64(self.integer(inner)) for inner in escaping(eqn, region).values()]

        branches = [functools.partial(branch, region) for region in eqn.params["branches"]]
        symbols = lax.cond(self.holds(eqn.params["pred"]), branches[1], branches[0])
        tensors = buffers | loose
        self.receive(eqn, list(tensors), [*tensors.values(), *symbols])
