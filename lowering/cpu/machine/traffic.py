"""What one task of a kernel moves through a CPU's memory and keeps in its caches, for the cost model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from jtile.lowering.tiling.problem import Cuts, TileProblem, run_length, work_shape
from jtile.lowering.tiling.split import partial_p, tile_op
from jtile.primitives.ir import Eqn, Var
from jtile.primitives.ops import conv
from jtile.primitives.ops.gather import gather_p
from jtile.primitives.types import Shape

DRAM_BYTE, CACHE_BYTE = 0.06, 0.02
LAST_CACHE = 16 << 20
_STREAM_START = 512  # bytes' worth of time before a contiguous run streams at full speed

Transfer = tuple[Shape, tuple[Cuts, ...], int]


def transfers(problem: TileProblem) -> Counter[Transfer]:
    """The arrays that a task loads and stores a part of. Those that are alike are counted together."""
    loads: dict[Var, list[Cuts]] = {}
    # A gather of whole rows reads as much as it gives, however large its table.
    gathers = [eqn for eqn in problem.eqns if _gathers_rows(eqn)]
    # A band of a convolution is handed the whole image, but reads only its own rows.
    convs = [eqn for eqn in problem.eqns if eqn.primitive is conv.conv_p]
    bands = {
        problem.operand_cuts(eqn)[0]: (problem.cuts[eqn][0], None, problem.cuts[eqn][conv.ROWS], None)
        for eqn in convs
    }
    for var, cuts in problem.inputs:
        if all(var is not eqn.invars[0] for eqn in gathers):
            loads.setdefault(var, []).append(bands.get((var, cuts), cuts))
    moved = Counter(
        _transfer(var, var.aval.shape, ways, problem.memory_order(var)) for var, ways in loads.items()
    )
    for eqn in problem.roots + gathers:
        shape, cuts = result_tile(problem, eqn)
        moved[_transfer(eqn.outvars[0], shape, [cuts])] += 1
    return moved


def uncached_bytes(problem: TileProblem) -> int:
    """The size of the arrays that are too large for any cache."""
    sizes = (
        (math.prod(shape) * itemsize, count) for (shape, _, itemsize), count in transfers(problem).items()
    )
    return sum(size * count for size, count in sizes if size > LAST_CACHE)


def kept_tiles(problem: TileProblem) -> Counter[tuple[Shape, Cuts]]:
    """The values that a task holds in its caches: those used twice, and the results of cube ops."""
    uses = Counter(var for eqn in problem.eqns for var in set(eqn.invars))
    cube = {var for eqn in problem.eqns if tile_op(eqn)[0].unit == "cube" for var in eqn.outvars}
    reread = [(var.aval.shape, cuts) for var, cuts in problem.inputs if uses[var] > 1]
    held = [
        result_tile(problem, eqn) for var, eqn in problem.producers.items() if uses[var] > 1 or var in cube
    ]
    return Counter([*held, *reread])


def result_tile(problem: TileProblem, eqn: Eqn) -> tuple[Shape, Cuts]:
    """The shape that an op's tiles store into, and how it is cut."""
    return stored(eqn, work_shape(eqn)), stored(eqn, problem.cuts[eqn])


def _gathers_rows(eqn: Eqn) -> bool:
    return eqn.primitive is gather_p and eqn.invars[1].aval.shape[-1] < eqn.outvars[0].aval.shape[-1]


def stored(eqn: Eqn, work: tuple) -> tuple:
    """Of the axes of an op's work, those that one tile's result has."""
    return work[1:] if eqn.primitive is partial_p else work


def _transfer(var: Var, shape: Shape, ways: Sequence[Cuts], order: Sequence[int] = ()) -> Transfer:
    """An array's shape and the ways in which it is cut, with its axes as in memory, and its itemsize."""
    order = order or range(len(shape))
    in_order = tuple(tuple(cuts[axis] for axis in order) for cuts in ways)
    return tuple(shape[axis] for axis in order), in_order, var.aval.dtype.itemsize


def transfer_time(shape: Shape, tile: Shape, itemsize: int) -> float:
    """The time to move one tile of an array, which is longer when its contiguous runs are short."""
    nbytes = math.prod(tile) * itemsize
    per_byte = DRAM_BYTE if math.prod(shape) * itemsize > LAST_CACHE else CACHE_BYTE
    return nbytes * per_byte * (1 + _STREAM_START / (run_length(shape, tile) * itemsize))
