"""The cost model by which the tiling pass plans for Hopper. Its figures are estimates, not timings."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from jtile.lowering.gpu.division import ATOMIC_TYPES, TENSOR_CORE_TYPES, handover
from jtile.lowering.gpu.scratch import SHARED_WORDS
from jtile.lowering.tiling.model import CostModel
from jtile.lowering.tiling.problem import TileProblem, cut, run_length, work_shape
from jtile.lowering.tiling.split import splittable_axes, tile_op
from jtile.primitives.errors import UnsupportedError, at_line
from jtile.primitives.ir import Eqn
from jtile.primitives.types import Shape

MULTIPROCESSORS = 132
_TASK = 1_500.0  # to start a block and wait for its first loads
_BYTE = MULTIPROCESSORS / 3_000  # a multiprocessor's share of 3 TB/s
_SECTOR = 128  # bytes in which global memory is read
_ELEMENT = 0.02  # one step of arithmetic on one element, with its indexing
_WGMMA = 150.0  # one step of 64 x 64 x 64
_MAX_PRIVATE_BYTES = 1 << 30
_MIN_CHUNK = {"matmul": 512, "reduce": 4096}


class HopperModel(CostModel):
    """With `strict`, ops for which there is no kernel are an error, and not left to XLA."""

    workers = MULTIPROCESSORS
    launch_time = 4_000.0
    thread_time = 50_000.0
    atomic_types = ATOMIC_TYPES
    specialises = False

    def __init__(self, strict: bool) -> None:
        self.strict = strict

    def leaves_to_xla(self, eqns: Sequence[Eqn]) -> str | None:
        found = handover(eqns)
        if found and self.strict and not found.by_choice:
            with at_line(found.eqn.line):
                raise UnsupportedError(f"{found.reason}; the back end 'auto' leaves this part to XLA")
        return found.reason if found else None

    def op_time(self, eqn: Eqn, operands: Sequence[Shape], result: Shape) -> float:
        op, params = tile_op(eqn)
        if op.name == "matmul" and eqn.invars[0].aval.dtype in TENSOR_CORE_TYPES:
            matrices = math.prod(operands[1][:-2])
            sides = (math.prod(result[:-1]) // max(matrices, 1), operands[0][-1], result[-1])
            return matrices * math.prod(-(-side // 64) for side in sides) * _WGMMA
        if op.name == "matmul":
            return math.prod(result) * operands[0][-1] * _ELEMENT
        shapes = [*operands, result]
        if op.name == "assemble":
            shapes = list(operands[1:])
        elif op.name == "view":
            shapes = [result]
        steps = len(params["fn"].jaxpr.eqns) if op.name == "map" else params.get("k", 1)
        return steps * max(map(math.prod, shapes)) * _ELEMENT

    def task_timer(self, problem: TileProblem) -> Callable[[Sequence[int]], float]:
        moved = [(var.aval.shape, cuts, var.aval.dtype.itemsize) for var, cuts in problem.inputs]
        moved += [
            (work_shape(eqn), problem.cuts[eqn], eqn.outvars[0].aval.dtype.itemsize) for eqn in problem.roots
        ]
        uses = Counter(var for eqn in problem.eqns for var in set(eqn.invars))
        stored = [
            eqn for var, eqn in problem.producers.items() if uses[var] > 1 or tile_op(eqn)[0].unit == "cube"
        ]

        def result(eqn: Eqn, tiles: Sequence[int]) -> Shape:
            return cut(work_shape(eqn), problem.cuts[eqn], tiles)[eqn.primitive.name == "partial" :]

        def task_time(tiles: Sequence[int]) -> float:
            compute = 0.0
            for eqn in problem.eqns:
                shapes = [cut(var.aval.shape, cuts, tiles) for var, cuts in problem.operand_cuts(eqn)]
                shapes = [(), *shapes] if eqn.primitive.name == "assemble" else shapes
                compute += self.op_time(eqn, shapes, result(eqn, tiles))
            traffic = sum(_bytes_read(shape, cut(shape, cuts, tiles), size) for shape, cuts, size in moved)
            spilled = max(sum(math.prod(result(eqn, tiles)) for eqn in stored) - SHARED_WORDS // 2, 0)
            return _TASK + compute + (traffic + 32 * spilled) * _BYTE

        return task_time

    def tile_choices(self, problem: TileProblem, axis: int) -> Sequence[int]:
        size = problem.sizes[axis]
        least = 64 if any(axis in _product_sides(problem, eqn) for eqn in problem.eqns) else 1
        return [size, *(1 << bit for bit in reversed(range(size.bit_length())) if least <= 1 << bit < size)]

    def share(self, tasks: int, each: float, streaming: float = 0.0) -> tuple[int, float]:
        return self.workers, (
            1 + (tasks - 1) / self.workers
        ) * each  # blocks start as others end, with no waves

    def split_chunk(self, eqn: Eqn) -> int | None:
        axes = splittable_axes(eqn)
        assert axes is not None
        depth, result = eqn.invars[0].aval.shape[axes[0]], eqn.outvars[0].aval
        if eqn.primitive.name == "matmul":
            tasks = self.op_time(eqn, [(64,), eqn.invars[1].aval.shape], result.shape) / _WGMMA
        else:
            tasks = result.size / (4 if eqn.invars[0].aval.ndim - 1 in eqn.params["axes"] else 128)
        least = _MIN_CHUNK[eqn.primitive.name]
        parts = min(int(self.workers / max(tasks, 1)), depth // least)
        return -(-depth // (parts * least)) * least if parts > 1 else None

    def private_time(self, nbytes: int, copies: int) -> float:
        return 3 * nbytes * _BYTE

    def most_copies(self, nbytes: int, read: int) -> int:
        return _MAX_PRIVATE_BYTES // nbytes


def _product_sides(problem: TileProblem, eqn: Eqn) -> set[int | None]:
    """The grid axes along which only one operand of a `wgmma` product moves."""
    if tile_op(eqn)[0].name != "matmul" or eqn.invars[0].aval.dtype not in TENSOR_CORE_TYPES:
        return set()
    (_, left), (_, right) = problem.operand_cuts(eqn)
    return set(left) ^ set(right)


def _bytes_read(shape: Shape, tile: Shape, itemsize: int) -> float:
    """What moving one tile of an array takes, in whole sectors for each contiguous run."""
    return math.prod(tile) * itemsize * max(_SECTOR / (run_length(shape, tile) * itemsize), 1)
