"""What the tiling pass asks of a target. Times are in nanoseconds, and only their ratios matter."""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jtile.lowering.buffers import scatter_into_p
from jtile.lowering.passes.long_products import LONG
from jtile.lowering.tiling.problem import TileProblem, is_tileable
from jtile.lowering.tiling.split import partial_p, tile_op
from jtile.primitives.control.cond import cond_p
from jtile.primitives.ir import Eqn
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.ops.windows import view_p
from jtile.primitives.scalars.expr import Int, bounds, symbols_of
from jtile.primitives.types import Shape, TensorType

_GUESSED_TRIPS = 64  # for a loop whose bounds say little
_LONG_WINDOW = 256
_KNOWN_TRIPS = 1 << 20
_SHORT_ROWS, _MOST_SHORT_WEIGHT = 32, 8
_SCALAR_TIME = 1.0
_FINE = 1 << 20  # tasks


class Tiling(NamedTuple):
    tiles: tuple[int, ...]  # for each grid axis of the problem
    time: float
    runs: tuple[int, ...] = ()  # how many tiles in a row one task takes, on each axis; by default 1
    notes: tuple[str, ...] = ()  # hints that were adjusted
    threads: int = 1


class CostModel(abc.ABC):
    workers: int
    cache_bytes: float = math.inf  # a larger intermediate inside a kernel is worth tiling again
    launch_time: float
    thread_time: float  # less work than this stays on one worker
    prefetch_bytes = 0  # the largest window that is worth fetching a trip early
    merge_cap: float = math.inf  # the most that a kernel merged from cube and vector groups may cost
    atomic_types: frozenset[Any] = frozenset()  # the dtypes to which workers can add at once
    product_chunk = LONG  # how much of a very long K one matmul may sum
    stripe_bytes = 512  # the least that one worker should own of a result, lest two share cache lines
    scatters_in_place = False
    plans_for_short_boxes = False
    specialises: bool = True  # whether unrolling and paths pay for the code that they add

    @abc.abstractmethod
    def op_time(self, eqn: Eqn, operands: Sequence[Shape], result: Shape) -> float:
        """One worker's time for a tileable op on operands and a result of these shapes."""

    @abc.abstractmethod
    def task_timer(self, problem: TileProblem) -> Callable[[Sequence[int]], float]:
        """Gives one worker's time for one tile of `problem`, as a function of the tile sizes."""

    @abc.abstractmethod
    def tile_choices(self, problem: TileProblem, axis: int) -> Sequence[int]:
        """The tile sizes worth trying on one grid axis."""

    @abc.abstractmethod
    def split_chunk(self, eqn: Eqn) -> int | None:
        """How much of the reduced axis of a matmul or reduction one tile should take; `None` for all."""

    @abc.abstractmethod
    def private_time(self, nbytes: int, copies: int) -> float:
        """What it costs to give so many workers accumulators of their own, and to sum them."""

    @abc.abstractmethod
    def most_copies(self, nbytes: int, read: int) -> int:
        """How many such accumulators a loop may have that reads `read` bytes."""

    @abc.abstractmethod
    def share(self, tasks: int, each: float, streaming: float = 0.0) -> tuple[int, float]:
        """How many workers finish the tasks soonest, and when. Each waits `streaming` for main memory."""

    def wake_time(self, workers: int) -> float:
        """How long it takes until so many workers have started."""
        return 0.0

    def streaming_time(self, problem: TileProblem) -> float:
        """One worker's time to move the arrays of `problem` that no cache holds."""
        return 0.0

    def load_time(self, array: TensorType, window: Shape) -> float:
        """How long a loop's trip waits for a window of an array."""
        return 0.0

    def useful_workers(self, time: float) -> int:
        """How many workers are worth waking for work that divides finely."""
        return self.share(_FINE, time / _FINE)[0]

    @property
    def wide_time(self) -> float:
        """The least work that is worth kernels of its own."""
        return 4 * self.thread_time

    def leaves_to_xla(self, eqns: Sequence[Eqn]) -> str | None:
        """Why XLA should run `eqns`, as they stand, in place of a kernel; `None` if it should not."""
        return None

    def adjusted_hints(self, eqn: Eqn) -> Iterator[str]:
        """A note for each hint on `eqn` that this target does not follow."""
        return iter(())

    def finish_time(self, durations: Mapping[Any, float], producers: Callable[[Any], Any]) -> float:
        """When the last of a program's kernels ends. Here they run one after another."""
        return sum(durations.values()) + self.launch_time * len(durations)

    def tiling(self, problem: TileProblem, final: bool = True) -> Tiling:
        """The best tile sizes, found by varying one or two axes at a time.

        Before the `final` call the question is only what should fuse. Tile hints have no say in that,
        and for vector ops a few plain tilings answer it.
        """
        fixed, runs, notes = _hinted_tiles(problem, final)
        timer, streaming = self.task_timer(problem), self.streaming_time(problem)

        @functools.cache
        def shared(tiles: tuple[int, ...]) -> tuple[int, float]:
            tasks = math.prod(-(-size // tile) for size, tile in zip(problem.sizes, tiles))
            return self.share(tasks, timer(tiles), streaming / max(tasks, 1))

        short, weight = _short_sizes(problem) if self.plans_for_short_boxes else ((), 0)

        @functools.cache
        def total(tiles: tuple[int, ...]) -> float:
            if not weight:
                return shared(tiles)[1]
            tasks = math.prod(-(-size // tile) for size, tile in zip(short, tiles))
            return shared(tiles)[1] + weight * self.share(tasks, timer(tuple(map(min, tiles, short))))[1]

        axes = range(len(problem.sizes))
        choices = [[fixed[axis]] if axis in fixed else self.tile_choices(problem, axis) for axis in axes]
        best = tuple(max(sizes) for sizes in choices)
        if not final and all(tile_op(eqn)[0].unit != "cube" for eqn in problem.eqns):
            best = min(
                [best, *_plain_tilings(problem.sizes, choices, self.useful_workers(total(best)))], key=total
            )
            return Tiling(best, total(best))
        for a, b in [(axis, min(axis + 1, axes[-1])) for axis in (*axes[:-1], *axes)]:
            pairs = [{a: x, b: y} for x in choices[a] for y in (choices[b] if a != b else [x])]
            best = min((tuple(pair.get(axis, best[axis]) for axis in axes) for pair in pairs), key=total)
        return Tiling(best, total(best), tuple(runs.get(axis, 1) for axis in axes), notes, shared(best)[0])

    def serial_time(self, eqn: Eqn, repeats: int = 1, skipped: Collection[Eqn] = ()) -> float:
        """One worker's time for any equation, nested regions included, inside loops of `repeats` trips."""
        if eqn in skipped:
            return _SCALAR_TIME
        if eqn.regions:
            trips = 1 if eqn.primitive is cond_p else likely_trips(eqn)
            times = [
                sum(self.serial_time(inner, repeats * max(trips, 1), skipped) for inner in region.eqns)
                for region in eqn.regions
            ]
            return max(times) if eqn.primitive is cond_p else sum(times) * trips
        if not is_tileable(eqn) and eqn.primitive is not scatter_into_p:
            return _SCALAR_TIME
        *operands, result = (_likely_shape(var.aval, repeats) for var in (*eqn.invars, eqn.outvars[0]))
        is_load = eqn.primitive is view_p and repeats > 1 and symbols_of(eqn.params["offsets"])
        return self.op_time(eqn, operands, result) + (
            self.load_time(eqn.invars[0].aval, result) if is_load else 0
        )


def _likely_shape(type_: TensorType, repeats: int) -> Shape:
    """A long ragged window in a loop is taken to be one trip's share of its array."""

    def likely(size: int, extent: Int) -> int:
        if all(symbol.role == "counter" for symbol in symbols_of(extent)):  # static, or whole but for a tail
            return bounds(extent)[1]
        return min(size, max(_LONG_WINDOW, size // repeats))

    return tuple(map(likely, type_.shape, type_.valid))


def _short_sizes(problem: TileProblem) -> tuple[Shape, float]:
    """The grid's sizes when its ragged axes hold little, and how much a plan's time for those counts.

    A product of few valid rows still reads all its weights, so it needs tiles across those too.
    """
    sizes = list(problem.sizes)
    for eqn in (eqn for eqn in problem.eqns if eqn.primitive is matmul_p):
        axis, rows = problem.cuts[eqn][-2], eqn.outvars[0].aval.valid[-2]
        if axis is not None and not isinstance(rows, int):
            sizes[axis] = min(sizes[axis], _SHORT_ROWS)
    return tuple(sizes), min((math.prod(problem.sizes) / math.prod(sizes) - 1) / 4, _MOST_SHORT_WEIGHT)


def _plain_tilings(sizes: Shape, choices: Sequence[Sequence[int]], workers: int) -> Iterator[tuple[int, ...]]:
    """Tilings into a few, many and very many tasks that cut the first axes first, or the last."""
    for wanted, order in itertools.product((4 * workers, 32 * workers, 512 * workers), (1, -1)):
        tiles = []
        for size, options in list(zip(sizes, choices))[::order]:
            tiles.append(max((tile for tile in options if tile * wanted <= size), default=min(options)))
            wanted = -(-wanted * tiles[-1] // size)
        yield tuple(tiles[::order])


def likely_trips(loop: Eqn) -> int:
    trips = loop.params.get("trips", _GUESSED_TRIPS)
    most = max(bounds(trips)[1], 0)
    return most if isinstance(trips, int) or most <= _KNOWN_TRIPS else _GUESSED_TRIPS


def _wanted_tiles(eqn: Eqn) -> list[tuple[int | None, int]]:
    """For the trailing axes of `eqn`, the tile size that its hints ask for and the tiles in a task."""
    hints = eqn.hints
    if tile_op(eqn)[0] is not matmul_p:
        return [(tile, 1) for tile in hints.vec or ()]
    if hints.cube is None:
        return [(None, hints.reuse or 1), (None, 1)]
    (m, outer_m), _, (n, outer_n) = hints.cube
    return [(m, outer_m // m * (hints.reuse or 1)), (n, outer_n // n)]


def _hinted_tiles(
    problem: TileProblem, hinted: bool
) -> tuple[dict[Any, int], dict[int, int], tuple[str, ...]]:
    """The tile sizes and runs that splits and hints dictate, and a note for each hint that was adjusted."""
    fixed = {problem.cuts[eqn][0]: eqn.params["chunk"] for eqn in problem.eqns if eqn.primitive is partial_p}
    runs: dict[int, int] = {}
    notes: dict[str, None] = {}
    for eqn in sorted(problem.eqns if hinted else (), key=lambda eqn: tile_op(eqn)[0].unit != "cube"):
        trailing = zip(_wanted_tiles(eqn)[::-1], problem.cuts[eqn][::-1], eqn.outvars[0].aval.shape[::-1])
        for (tile, run), axis, size in trailing:
            if axis is not None:
                runs.setdefault(axis, run)
            if tile is None:
                continue
            used = size if axis is None else fixed.setdefault(axis, min(tile, problem.sizes[axis]))
            if used != min(tile, size):
                why = "an op needs that axis whole" if axis is None else "a kernel's ops share their tiles"
                notes[f"the tile size {tile} became {used}: {why}"] = None
    return fixed, runs, tuple(notes)
