"""The cost model by which the tiling pass plans for a CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from jtile.lowering.buffers import scatter_into_p
from jtile.lowering.cpu.codegen.cube.units import choose_unit
from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.cpu.machine.traffic import (
    CACHE_BYTE,
    DRAM_BYTE,
    LAST_CACHE,
    kept_tiles,
    result_tile,
    stored,
    transfer_time,
    transfers,
    uncached_bytes,
)
from jtile.lowering.cpu.runtime.scheduler import WAKES
from jtile.lowering.tiling.model import CostModel
from jtile.lowering.tiling.problem import TileProblem, cut, work_shape
from jtile.lowering.tiling.split import splittable_axes, tile_op
from jtile.primitives.ir import Eqn
from jtile.primitives.ops import conv
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.ops.gather import gather_p, scatter_p
from jtile.primitives.ops.reductions import reduce_p
from jtile.primitives.ops.windows import assemble_p, view_p
from jtile.primitives.types import Shape, TensorType

_CYCLE = 0.33
_TASK = 60.0  # to claim a tile and set up its loops
_COLD_BYTE = 0.1
_FOLD_CYCLES = 12  # to reduce one vector to a scalar
_SCATTER_ROW = 8  # cycles for a vector of a row at a place that is hard to foresee
_PRIVATE_BYTES = 4 << 20  # that any fold may take; more only if it reads as much
_FORBIDDEN = 1e6
_BLOCK_ROWS, _BLOCK_ELEMENTS = 16, 1 << 14
_STREAMING_ROWS = 6  # a product with no more rows waits for memory alone
_CHEAP = {"add", "sub", "mul", "max", "min", "neg", "abs", "select_n", "convert_element_type", "integer_pow"}
_CYCLES_PER_VECTOR = {
    "reduce": 1,
    "scan": 8,
    "topk": 16,
    "gather": 8,
    "scatter": 64,
    "view": 0,
    "broadcast": 0,
}


class CpuModel(CostModel):
    launch_time = 1_000.0
    thread_time = 30_000.0
    scatters_in_place = plans_for_short_boxes = True

    def __init__(self) -> None:
        self.target = get_target()
        self.workers, self.cache_bytes = self.target.workers, self.target.l2_bytes
        self.prefetch_bytes = self.target.l2_bytes // 6

    def op_time(self, eqn: Eqn, operands: Sequence[Shape], result: Shape) -> float:
        op, params = (scatter_p, {}) if eqn.primitive is scatter_into_p else tile_op(eqn)
        if op.unit == "cube":
            return self._cube_time(eqn, operands, result)
        shapes = [*operands, result]
        if op is assemble_p:  # a window costs what it holds, however large the array around it
            shapes = list(operands[1:])
        elif op is scatter_p:  # whole rows move as vectors, and single elements one by one
            each = _SCATTER_ROW if operands[1][-1] < operands[2][-1] else _CYCLES_PER_VECTOR["scatter"]
            return each * self._sweep_time(operands[2]) + self._sweep_time(result) * (eqn.primitive is op)
        elif op in (view_p, gather_p):
            shapes = [result]
        cycles = _CYCLES_PER_VECTOR.get(op.name, 1)
        if op is map_p:
            cycles = sum(1 if step.primitive.name in _CHEAP else 8 for step in params["fn"].jaxpr.eqns)
        across_lanes = op is reduce_p and result[-1] == 1 and operands[0][-1] >= self.target.lanes
        folding = math.prod(result) * _FOLD_CYCLES * _CYCLE if across_lanes else 0
        return cycles * self._sweep_time(max(shapes, key=math.prod)) + folding

    def _sweep_time(self, shape: Shape) -> float:
        """The time to pass over `shape` at one cycle a vector."""
        *outer, width = [size for size in shape if size != 1] or [1]
        return math.prod(outer) * (-(-width // self.target.lanes) + 1) * _CYCLE

    def _cube_time(self, eqn: Eqn, operands: Sequence[Shape], result: Shape) -> float:
        """The multiply-adds, in whole vectors, and the staging of the operands."""
        dtype, (left, right) = eqn.invars[0].aval.dtype, operands
        unit = choose_unit(self.target, dtype, dtype, eqn.outvars[0].aval.dtype)
        per_vector = _CYCLE / unit.group
        if eqn.primitive is not conv.conv_p:
            vectors = math.prod(result[:-1]) * -(-result[-1] // unit.lanes(self.target))
            return vectors * left[-1] * per_vector + 2 * (self._sweep_time(left) + self._sweep_time(right))
        images, channels, rows, columns = result
        halo = [(taps - 1) * gap for taps, gap in zip(right[2:], eqn.params["dilation"])]
        vectors = images * channels * (rows * (columns + halo[1]) / unit.lanes(self.target) + 2)
        band = (*left[:2], rows * eqn.params["stride"][0] + halo[0], left[3])
        staging = 4 * self._sweep_time(band) + math.prod(right) * _CYCLE / 2
        return vectors * math.prod(right[1:]) * per_vector + staging

    def task_timer(self, problem: TileProblem) -> Callable[[Sequence[int]], float]:
        # Equations that look alike cost alike, which keeps long chains quick to plan.
        alike: dict[tuple, list[Eqn]] = {}
        for eqn in problem.eqns:
            types = tuple(var.aval for var in (eqn.invars[0], eqn.outvars[0]))
            alike.setdefault((eqn.primitive, eqn.params.get("fn"), types, problem.cuts[eqn]), []).append(eqn)
        steps = [(eqns[0], problem.operand_cuts(eqns[0]), len(eqns)) for eqns in alike.values()]
        moved, kept = transfers(problem), kept_tiles(problem)
        # A large result lands in memory that no cache holds, and that may not even be mapped yet.
        large = [eqn for eqn in problem.roots if eqn.outvars[0].aval.nbytes > 4 * self.target.l2_bytes]
        cold = [(*result_tile(problem, eqn), eqn.outvars[0].aval) for eqn in large]
        limit = min((eqn.hints.stage_bytes for eqn in problem.eqns if eqn.hints.stage_bytes), default=None)

        def excess(tiles: Sequence[int]) -> int:
            """By how many bytes a task's loads pass the user's limit."""
            staged = (
                math.prod(cut(x.aval.shape, cuts, tiles)) * x.aval.dtype.itemsize
                for x, cuts in problem.inputs
            )
            return max(sum(staged) - limit, 0) if limit else 0

        def task_time(tiles: Sequence[int]) -> float:
            compute = 0.0
            for eqn, operands, count in steps:
                shapes = [cut(var.aval.shape, cuts, tiles) for var, cuts in operands]
                result = cut(work_shape(eqn), problem.cuts[eqn], tiles)
                compute += count * self.op_time(
                    eqn, [(), *shapes] if eqn.primitive is assemble_p else shapes, stored(eqn, result)
                )
            traffic = sum(
                count * transfer_time(shape, tile, size)
                for (shape, ways, size), count in moved.items()
                for tile in {cut(shape, cuts, tiles) for cuts in ways}
            )
            footprint = sum(4 * min(count, 4) * math.prod(cut(*tile, tiles)) for tile, count in kept.items())
            written = sum(
                math.prod(cut(shape, cuts, tiles)) * type_.dtype.itemsize for shape, cuts, type_ in cold
            )
            stalls = self._spill_time(footprint) + written * _COLD_BYTE + excess(tiles) * _FORBIDDEN
            return _TASK + max(compute, traffic) + 0.3 * min(compute, traffic) + stalls

        return task_time

    def adjusted_hints(self, eqn: Eqn) -> Iterator[str]:
        if eqn.hints.cube and eqn.primitive.unit == "cube":
            yield "the cube tile's k is not used: K is blocked to suit the caches"
        if eqn.hints.buffers:
            yield "`buffers` is not used: loads are prefetched, not buffered"

    def _spill_time(self, footprint: int) -> float:
        """What it costs that a tile's intermediate values outgrow each cache."""
        levels = ((self.target.l1_bytes, 0.01), (self.target.l2_bytes // 2, 0.3))
        return sum(max(footprint - size, 0) * per_byte for size, per_byte in levels)

    def tile_choices(self, problem: TileProblem, axis: int) -> Sequence[int]:
        size = problem.sizes[axis]
        is_last = any(
            cuts[-1:] == (axis,) for cuts in (*problem.cuts.values(), *(cuts for _, cuts in problem.inputs))
        )
        granule = 64 if is_last else 1
        parts = {factor << shift for factor in (2, 6) for shift in range(size.bit_length())}
        return sorted(
            {size, *(min(size, -(-size // (count * granule)) * granule) for count in parts)}, reverse=True
        )

    def split_chunk(self, eqn: Eqn) -> int | None:
        axes = splittable_axes(eqn)
        assert axes is not None
        largest = max(eqn.invars, key=lambda var: var.aval.size).aval
        depth, result = eqn.invars[0].aval.shape[axes[0]], eqn.outvars[0].aval
        if (time := self.serial_time(eqn) + largest.nbytes * CACHE_BYTE) < 2 * self.thread_time:
            return None
        workers = self.useful_workers(time)
        is_outermost = math.prod(largest.shape[: axes[0]]) == 1
        if eqn.primitive is reduce_p and is_outermost and largest.ndim - 1 not in eqn.params["axes"]:
            # Column sums go by blocks of rows, so that they fuse with the row-wise ops around them.
            rows = max(_BLOCK_ROWS, _BLOCK_ELEMENTS * depth // largest.size)
            if depth >= 4 * workers * rows:
                return rows
        # Tiles of the result alone would be too few, or would cut the operand's rows into short runs.
        shares = largest.size // depth // (512 if axes[-1] < largest.ndim - 1 else 1)
        if eqn.primitive is reduce_p and largest.ndim - 1 in eqn.params["axes"]:
            shares = result.size
        # Arithmetic is shared more evenly in many parts, while bare streaming needs long runs.
        is_streaming = math.prod(result.shape[:-1]) <= _STREAMING_ROWS
        per_product = 2 if is_streaming else 16
        each = 4 if eqn.primitive is reduce_p else per_product
        parts = min(each * workers, largest.nbytes // (4 * result.nbytes))
        parts -= parts % workers if parts > workers else 0
        if shares >= min(parts, 4 * workers) or parts < 2:
            return None
        granule = 64 if depth >= 64 * parts else 1
        return -(-depth // (parts * granule)) * granule

    def private_time(self, nbytes: int, copies: int) -> float:
        per_byte = 4 * DRAM_BYTE + 3 * _COLD_BYTE * (nbytes > LAST_CACHE // 2)
        return nbytes * per_byte * copies / _streams(copies)

    def most_copies(self, nbytes: int, read: int) -> int:
        return max(2, max(read, _PRIVATE_BYTES) // nbytes)

    def wake_time(self, workers: int) -> float:
        """Each helper wakes more of them, so this grows with the depth of that tree."""
        return self.thread_time / 2 * math.log((WAKES - 1) * (workers - 1) + 1, WAKES)

    def streaming_time(self, problem: TileProblem) -> float:
        return uncached_bytes(problem) * DRAM_BYTE

    def load_time(self, array: TensorType, window: Shape) -> float:
        return math.prod(window) * array.dtype.itemsize * DRAM_BYTE if array.nbytes > LAST_CACHE else 0.0

    def share(self, tasks: int, each: float, streaming: float = 0.0) -> tuple[int, float]:
        best = 1, tasks * each
        for count in _crews(min(self.workers, tasks)) if best[1] >= self.thread_time else ():
            # Workers start and end unevenly, which costs a part of a task.
            busy = max((-(-tasks // count) + 0.25) * each, tasks * min(streaming, each) / _streams(count))
            if (time := busy + self.wake_time(count)) < best[1]:
                best = count, time
        return best


def _streams(workers: int) -> float:
    """How many times one worker's bandwidth so many get. An estimate: a few fill their channels."""
    return min(workers, 6 + workers / 4)


@functools.cache
def _crews(most: int) -> list[int]:
    """The numbers of workers worth comparing."""
    return sorted(
        {most, *(n for bit in range(most.bit_length()) for n in (2 << bit, 3 << bit) if n < most)} - {0, 1}
    )
