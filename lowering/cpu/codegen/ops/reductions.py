"""Reductions. Vectors run along whichever axis is contiguous, reduced or not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jtile.lowering.cpu.codegen import conversions
from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.nests import (
    COSTLY,
    along_last_axis,
    bound,
    chunks,
    collapse,
    lanes_along,
    nest,
    store,
    sweep,
)
from jtile.lowering.cpu.codegen.ops.pointwise import convert, ranked
from jtile.lowering.cpu.codegen.tiles import (
    Box,
    Deferred,
    Memory,
    Point,
    Splat,
    Tile,
    iota,
    leaves,
    row_major,
)
from jtile.lowering.cpu.llvm import F32, F64, I1, Builder, Int, Value

State = Sequence[Value]
ACCUMULATORS = 4  # independent vectors, enough to hide the latency of an addition
SHORT = 16  # a line this short is reduced beside its neighbours, which saves combining across lanes
ROWS_AT_ONCE = 8  # rows that a column's running result absorbs between visits to memory
RUN = 128  # additions in a row that float32 makes with little error; longer sums join such runs in float64


class Monoid(NamedTuple):
    """An associative way to combine tuples of values, and the scalars that change nothing."""

    combine: Callable[[Builder, State, State], State]
    identity: State
    drifts: bool = False  # whether it is a float32 sum, whose error grows with its length


def _extreme(builder: Builder, op: str, unsigned: bool, x: Value, y: Value) -> Value:
    if not x.type.is_float:
        return builder.intrinsic(("u" if unsigned else "s") + op, x, y)
    better = builder.select(builder.compare(">" if op == "max" else "<", y, x), y, x)
    # Choosing y again would let LLVM merge the two tests, into a chain three times as slow.
    return builder.select(builder.compare("uno", y, y), builder.constant(better.type, np.nan), better)


def monoid(builder: Builder, kind: str, dtype: np.dtype) -> Monoid:
    """`kind` is sum, prod, max, min, and, or or xor. Narrow floats combine in float32."""
    type, unsigned = conversions.register_type(dtype), dtype.kind != "i"
    if type == I1:
        kind = {"sum": "or", "max": "or", "prod": "and", "min": "and"}.get(kind, kind)
    top = -1 if unsigned else (1 << type.bits - 1) - 1
    lowest, highest = (-np.inf, np.inf) if type.is_float else (~top, top)
    functions: dict[str, tuple[Callable[[Builder, Value, Value], Value], float]] = {
        "sum": (lambda _, x, y: x + y, 0),
        "prod": (lambda _, x, y: x * y, 1),
        "and": (lambda _, x, y: x & y, -1),
        "or": (lambda _, x, y: x | y, 0),
        "xor": (lambda _, x, y: x ^ y, 0),
        "max": (lambda inner, x, y: _extreme(inner, "max", unsigned, x, y), lowest),
        "min": (lambda inner, x, y: _extreme(inner, "min", unsigned, x, y), highest),
    }
    function, identity = functions[kind]
    return Monoid(
        lambda inner, x, y: [function(inner, x[0], y[0])],
        [builder.constant(type, identity)],
        kind == "sum" and type == F32,
    )


def ranks_first(builder: Builder, x: State, y: State) -> Value:
    """Whether the pair `x` of a key and an index comes before `y`: a higher key, or else a lower index."""
    tied = builder.compare("==", x[0], y[0]) & builder.compare("ult", x[1], y[1])
    return builder.compare(">", x[0], y[0]) | tied


def last_pair(builder: Builder, keys: Tile) -> State:
    """The key and int32 index that rank after all others."""
    key, index = conversions.register_type(keys.dtype), conversions.register_type(np.dtype(np.int32))
    return [builder.constant(key, np.iinfo(keys.dtype).min), builder.constant(index, -1)]


def choose(builder: Builder, condition: Value, x: State, y: State) -> State:
    return [builder.select(condition, *pair) for pair in zip(x, y)]


def reduce(context: Context, x: Tile, kind: str, axes: Sequence[int]) -> Tile:
    """Reduces the box of `x` along `axes`, which stay with size 1."""
    return _reduce(context, [x], monoid(context.builder, kind, x.dtype), axes)


def argreduce(context: Context, x: Tile, largest: bool, axis: int) -> Tile:
    """The int32 index of the first extreme or NaN along `axis`, or -1 if there is no element."""
    keys = ranked(context, x, largest, nan_first=True)
    best = Monoid(
        lambda builder, a, b: choose(builder, ranks_first(builder, a, b), a, b),
        last_pair(context.builder, keys),
    )
    return _reduce(context, [keys, iota(x.shape, axis).within(x.box)], best, [axis])


def _reduce(context: Context, inputs: Sequence[Tile], monoid: Monoid, axes: Sequence[int]) -> Tile:
    """The last part of the combined state."""
    x, dtype = inputs[0], inputs[-1].dtype
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    box = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.box))
    memories = [leaf for leaf in leaves(x) if isinstance(leaf, Memory)]
    widest = max(memories, key=lambda memory: np.count_nonzero(memory.strides), default=None)
    strides = widest.strides if widest else row_major(x.shape)
    distance = [
        abs(stride) if stride and bound(x, axis) > 1 else np.inf for axis, stride in enumerate(strides)
    ]
    order = sorted((axis for axis in range(len(shape)) if x.box[axis] != 1), key=lambda axis: -distance[axis])
    kept, reduced = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]

    def write(destination: Memory) -> None:
        whole: Box = tuple(
            x.box[axis] if axis in axes else extent for axis, extent in enumerate(destination.box)
        )
        tiles = [*(tile.within(whole) for tile in inputs), _spread(destination, x, axes)]
        is_short = kept and distance[kept[-1]] <= SHORT and bound(x, kept[-1]) >= context.target.lanes
        if kept and (order[-1] in kept or is_short):
            (*sources, target), (rank, _) = collapse(tiles, reduced, kept)
            _by_columns(context, sources, target, monoid, rank)
        else:
            (*sources, target), (rank, _) = collapse(tiles, kept, reduced)
            _by_rows(context, sources, target, monoid, rank)

    if kept:
        return Deferred(shape, dtype, box, write, tuple(inputs))
    with context.scope():
        sources, _ = collapse(inputs, reduced)
        value = _fold_row(context.builder, [along_last_axis(context, tile) for tile in sources], monoid, ())
    return Splat(shape, dtype, box, conversions.round_to(value, dtype))


def _spread(destination: Memory, x: Tile, axes: Sequence[int]) -> Memory:
    """`destination` repeated along the reduced axes."""
    return destination.transpose([None if axis in axes else axis for axis in range(len(x.shape))])


def _by_rows(context: Context, sources: Sequence[Tile], target: Memory, monoid: Monoid, rank: int) -> None:
    """The first `rank` axes are kept."""
    builder, sources = context.builder, [along_last_axis(context, tile) for tile in sources]

    def row(index: tuple[Int, ...]) -> None:
        target.put_rounded(builder, Point(index), _fold_row(builder, sources, monoid, index))

    nest(builder, sources[0].box[:rank], row)


def _fold_row(builder: Builder, sources: Sequence[Tile], monoid: Monoid, outer: tuple[Int, ...]) -> Value:
    """Combines all elements whose index starts with `outer`."""
    x, parts = sources[0], len(monoid.identity)
    lanes, extent = lanes_along(builder, -1, *sources), x.box[-1]
    is_long = bound(x, -1) >= 2 * ACCUMULATORS * lanes and x.cost < COSTLY // 3
    count = ACCUMULATORS if is_long else 1
    identity = [builder.splat(value, lanes) for value in monoid.identity]

    def run(index: tuple[Int, ...], start: Int, stop: Int, *carries: Value) -> State:
        def absorb(i: Int, used: Int | None, *state: Value) -> State:
            values: State = [
                tile.at(builder, Point((*outer, *index, i), -1, lanes, used)) for tile in sources
            ]
            if used is not None:
                values = choose(builder, builder.first_lanes(used, lanes), values, identity)
            return monoid.combine(builder, state, values)

        def absorb_several(i: Int, *states: Value) -> State:
            return [
                v for n in range(count) for v in absorb(i + n * lanes, None, *states[n * parts :][:parts])
            ]

        done = stop // (count * lanes) * (count * lanes) if is_long else start
        states = builder.loop(start, done, absorb_several, carries, count * lanes) if is_long else carries
        return [*chunks(builder, stop, lanes, absorb, states[:parts], start=done), *states[parts:]]

    def joined(states: State) -> State:
        each = (states[n * parts :][:parts] for n in range(count))
        return functools.reduce(functools.partial(monoid.combine, builder), each)

    def line_in_runs(index: tuple[Int, ...], total: Value) -> State:
        def add_run(start: Int, total: Value) -> State:
            [part] = joined(run(index, start, builder.minimum(start + most, extent), *identity * count))
            return [total + builder.cast("fpext", part, F64)]

        return builder.loop(0, extent, add_run, [total], most)

    lines, most = x.box[len(outer) : -1], RUN * count * lanes
    line_count = math.prod(bound(x, axis) for axis in range(len(outer), len(x.box) - 1))
    if monoid.drifts and line_count * -(-bound(x, -1) // lanes) > RUN * count:
        state: State = nest(builder, lines, line_in_runs, [builder.constant(F64.of(lanes), 0)])
    else:
        state = joined(
            nest(builder, lines, lambda index, *rest: run(index, 0, extent, *rest), identity * count)
        )
    while (half := state[0].lanes // 2) > 0:
        halves = (
            [builder.shuffle(v, None, range(start, start + half)) for v in state] for start in (0, half)
        )
        state = monoid.combine(builder, *halves)
    return builder.cast("fptrunc", state[-1], F32) if monoid.drifts else state[-1]


def _running_state(context: Context, sources: Sequence[Tile], identity: State, rank: int) -> list[Memory]:
    """Scratch that holds the identity for each position of the axes from `rank` on."""
    x, memories = sources[0], []
    for tile, value in zip(sources, identity):
        dtype = np.dtype(f"float{value.type.bits}") if value.type.is_float else tile.dtype
        memories.append(context.allocate(x.shape[rank:], dtype, x.box[rank:]))
        store(context, memories[-1], Splat(x.shape[rank:], dtype, x.box[rank:], value))
    return memories


def down_columns(
    context: Context,
    sources: Sequence[Tile],
    monoid: Monoid,
    rank: int,
    visit: Callable[[Point, State], None] = lambda point, state: None,
) -> Tile:
    """Combines along the first `rank` axes, showing `visit` each partial result. Gives the last part."""
    builder, x = context.builder, sources[0]
    in_runs = monoid.drifts and math.prod(bound(x, axis) for axis in range(rank)) > RUN
    start = [builder.constant(F64, 0)] if in_runs else monoid.identity
    memories = _running_state(context, sources, start, rank)
    lanes = lanes_along(builder, -1, *sources, *memories)
    rows = x.box[rank - 1]
    # A few rows at a time keeps the reads sequential. One vector per row needs no such care.
    step = ROWS_AT_ONCE if bound(x, -1) > lanes or len(x.shape) > rank + 1 else max(bound(x, rank - 1), 1)
    step = min(step, RUN) if in_runs else step

    def block(outer: tuple[Int, ...], first: Int, inner: tuple[Int, ...]) -> None:
        def column(i: Int, used: Int | None) -> None:
            def absorb(row: Int, *state: Value) -> State:
                point = Point((*outer, row, *inner, i), -1, lanes, used)
                result = monoid.combine(builder, state, [tile.at(builder, point) for tile in sources])
                visit(point, [result[0] + earlier] if in_runs else result)
                return result

            place, stop = Point((*inner, i), -1, lanes, used), builder.minimum(first + step, rows)
            before = [memory.at(builder, place) for memory in memories]
            if in_runs:
                earlier = builder.cast("fptrunc", before[0], F32)
                [part] = builder.loop(first, stop, absorb, [builder.constant(F32.of(lanes), 0)])
                after = [before[0] + builder.cast("fpext", part, F64)]
            else:
                after = builder.loop(first, stop, absorb, before)
            for memory, value in zip(memories, after):
                memory.put(builder, place, value)

        chunks(builder, x.box[-1], lanes, column)

    def blocks(outer: tuple[Int, ...]) -> None:
        builder.loop(
            0,
            rows,
            lambda first: nest(builder, x.box[rank:-1], functools.partial(block, outer, first)),
            step=step,
        )

    nest(builder, x.box[: rank - 1], blocks)
    return convert(context, memories[-1], np.float32) if in_runs else memories[-1]


def _by_columns(context: Context, sources: Sequence[Tile], target: Memory, monoid: Monoid, rank: int) -> None:
    """The first `rank` axes are reduced."""
    builder, sources = context.builder, [along_last_axis(context, tile) for tile in sources]
    box, target = sources[0].box, target.transpose(range(rank, len(target.shape)))
    if rank > 1 or bound(sources[0], 0) > SHORT:
        result = down_columns(context, sources, monoid, rank)
        sweep(builder, [result, target], lambda at: target.put_rounded(builder, at, result.at(builder, at)))
        return
    lanes = lanes_along(builder, -1, *sources)

    def column(index: tuple[Int, ...], i: Int, used: Int | None) -> None:
        def absorb(row: Int, *state: Value) -> State:
            point = Point((row, *index, i), -1, lanes, used)
            return monoid.combine(builder, state, [tile.at(builder, point) for tile in sources])

        state = builder.loop(0, box[0], absorb, [builder.splat(value, lanes) for value in monoid.identity])
        target.put_rounded(builder, Point((*index, i), -1, lanes, used), state[-1])

    nest(builder, box[1:-1], lambda index: chunks(builder, box[-1], lanes, functools.partial(column, index)))
