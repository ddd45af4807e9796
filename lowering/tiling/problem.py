"""The axes along which a group of ops can be tiled together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from jtile.lowering.tiling.split import partial_p, tile_op
from jtile.primitives.ir import Eqn, Var
from jtile.primitives.ops import conv
from jtile.primitives.ops.shapes import broadcast_p
from jtile.primitives.ops.windows import assemble_p
from jtile.primitives.types import Shape, replaced

# For each axis of a tensor, the grid axis that cuts it, or `None` if a tile spans it.
Cuts = tuple[int | None, ...]


def work_shape(eqn: Eqn) -> Shape:
    """The index space that the tiles of `eqn` divide: as a rule, that of its result."""
    if eqn.primitive is assemble_p:
        return eqn.invars[1].aval.shape
    shape = eqn.outvars[0].aval.shape
    if eqn.primitive is partial_p:
        return (eqn.invars[0].aval.shape[eqn.params["along"][0]], *shape[1:])
    return shape


def tiled_operands(eqn: Eqn) -> list[tuple[Var, Sequence[int | None]]]:
    """The operands that `eqn` reads, each with the axes of the work shape that its axes follow."""
    if eqn.primitive is assemble_p:
        return [(eqn.invars[1], range(eqn.invars[1].aval.ndim))]
    op, params = tile_op(eqn)
    assert op.follows is not None
    follows = op.follows(*(var.aval for var in eqn.invars), **params)
    if eqn.primitive is partial_p:
        follows = [_behind_chunks(axes, along) for axes, along in zip(follows, eqn.params["along"])]
    return list(zip(eqn.invars, follows))


def _behind_chunks(follows: Sequence[int | None], along: int) -> Sequence[int | None]:
    """What an operand's axes follow once a first axis of chunks, which `along` follows, is added."""
    return replaced([None if to is None else to + 1 for to in follows], along, 0)


def is_tileable(eqn: Eqn) -> bool:
    return eqn.primitive.follows is not None or writes_out(eqn)


def writes_out(eqn: Eqn) -> bool:
    """Whether the result of `eqn` is whole only once every tile is done."""
    return eqn.primitive in (assemble_p, partial_p)


def writes_to(var: Var, producers: Mapping[Var, Eqn]) -> list[Eqn]:
    """The equation that makes `var`, after the assembles among `producers` that it builds on."""
    chain = [producers[var]]
    while chain[0].primitive is assemble_p and chain[0].invars[0] in producers:
        chain.insert(0, producers[chain[0].invars[0]])
    return chain


def cut(shape: Shape, cuts: Cuts, tiles: Sequence[int]) -> Shape:
    return tuple(size if axis is None else tiles[axis] for size, axis in zip(shape, cuts))


def run_length(shape: Shape, tile: Shape) -> int:
    """How many elements of a tile lie side by side in its array's memory."""
    run = 1
    for size, part in zip(shape[::-1], tile[::-1]):
        run *= part
        if part < size:
            break
    return max(run, 1)


class TileProblem:
    """`eqns` as one kernel that stores `outputs`.

    `sizes` are the lengths of the possible grid axes, `cuts` relate each equation's work shape to them,
    and `inputs` lists each tile that is loaded from outside.
    """

    def __init__(
        self, eqns: Sequence[Eqn], outputs: Collection[Var], memory_order: Callable[[Var], Sequence[int]]
    ) -> None:
        self.eqns, self.outputs, self.memory_order = eqns, outputs, memory_order
        self.producers = {var: eqn for eqn in eqns for var in eqn.outvars}
        self.operands = {eqn: tiled_operands(eqn) for eqn in eqns}
        self.roots = [eqn for eqn in eqns if writes_out(eqn) or any(var in outputs for var in eqn.outvars)]
        self._parent: dict[tuple[Eqn, int], tuple[Eqn, int]] = {}
        whole = self._link_axes()
        classes = {eqn: [self._find((eqn, axis)) for axis in range(len(work_shape(eqn)))] for eqn in eqns}
        whole |= {one for own in classes.values() for one in own if own.count(one) > 1}
        # A grid axis that some output lacks would make several tiles write the same place.
        grid = [
            one
            for one in (classes[self.roots[0]] if self.roots else ())
            if one not in whole
            and work_shape(one[0])[one[1]] > 1
            and all(one in classes[root] for root in self.roots)
        ]
        self.sizes = tuple(work_shape(eqn)[axis] for eqn, axis in grid)
        self.cuts = {
            eqn: tuple(grid.index(one) if one in grid else None for one in own)
            for eqn, own in classes.items()
        }
        loads = (load for eqn in eqns for load in self.operand_cuts(eqn) if load[0] not in self.producers)
        self.inputs = list(dict.fromkeys(loads))

    @property
    def honours_splits(self) -> bool:
        """Whether each split axis is an axis of the grid, with one chunk size."""
        splits = {(self.cuts[eqn][0], eqn.params["chunk"]) for eqn in self.eqns if eqn.primitive is partial_p}
        return len(splits) == len({axis for axis, _ in splits} - {None})

    def operand_cuts(self, eqn: Eqn) -> list[tuple[Var, Cuts]]:
        own = self.cuts[eqn]
        return [
            (var, tuple(None if to is None else own[to] for to in axes)) for var, axes in self.operands[eqn]
        ]

    def _find(self, axis: tuple[Eqn, int]) -> tuple[Eqn, int]:
        while axis in self._parent:
            axis = self._parent[axis]
        return axis

    def _link_axes(self) -> set[tuple[Eqn, int]]:
        """Joins the axes that move together, and gives those that some op needs whole."""
        whole = []
        for eqn, operands in self.operands.items():
            followed = {to for _, axes in operands for to in axes}
            followed |= {conv.ROWS} if eqn.primitive is conv.conv_p else set()
            if eqn.primitive is not broadcast_p:
                whole += [(eqn, axis) for axis in range(len(work_shape(eqn))) if axis not in followed]
            for var, axes in operands:
                for axis, to in enumerate(axes if var in self.producers else ()):
                    source = (self.producers[var], axis)
                    if to is None:
                        whole.append(source)
                    else:
                        self._join(source, (eqn, to))
            if eqn.primitive is assemble_p and (earlier := self.producers.get(eqn.invars[0])):
                for axis, (size, other) in enumerate(zip(work_shape(eqn), work_shape(earlier))):
                    if size == other:
                        self._join((earlier, axis), (eqn, axis))
        return set(map(self._find, whole))

    def _join(self, a: tuple[Eqn, int], b: tuple[Eqn, int]) -> None:
        if (old := self._find(a)) != (new := self._find(b)):
            self._parent[new] = old
