"""Top-k and stable sort along the last axis, on pairs of an integer key and an index.

Sorting is a bitonic network whose comparisons all point the same way, so the pairs that would pad a row
to a power of two need not exist. Top-k first finds a threshold that few more than k keys reach.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.nests import along_last_axis, bound, chunks, nest, power_of_two_above, store
from jtile.lowering.cpu.codegen.ops.pointwise import ranked
from jtile.lowering.cpu.codegen.ops.reductions import State, choose, last_pair, ranks_first
from jtile.lowering.cpu.codegen.tiles import Memory, Point, Tile
from jtile.lowering.cpu.llvm import I1, I32, I64, PTR, VOID, Builder, Int, Type, Value

OVERSAMPLING = 2  # the threshold is the k-th best of this many times k maxima


class Pairs:
    """Keys and their indices, in two arrays that are read and written a vector at a time."""

    def __init__(self, builder: Builder, key: Type, pointers: Sequence[Value]) -> None:
        self.builder, self.lanes = builder, key.lanes
        self.types, self.pointers = (key, I32.of(key.lanes)), pointers

    def __getitem__(self, at: Int) -> State:
        builder = self.builder
        return [
            builder.load(type, builder.offset(base, type, at))
            for type, base in zip(self.types, self.pointers)
        ]

    def __setitem__(self, at: Int, pair: State) -> None:
        for value, base in zip(pair, self.pointers):
            self.builder.store(value, self.builder.offset(base, value.type, at))

    def sort(self, count: Int) -> None:
        """Sorts, best first, the vectors that the first `count` pairs lie in."""
        key, builder = self.types[0], self.builder

        def body(inner: Builder, keys: Value, indices: Value, end: Value) -> None:
            _sort(Pairs(inner, key, [keys, indices]), end)

        name = builder.module.internal(("sort", key), VOID, [PTR, PTR, I64], body)
        builder.call(name, VOID, *self.pointers, builder.value(count))


def _partners(builder: Builder, pair: State, flips: int) -> State:
    return [builder.shuffle(value, None, [lane ^ flips for lane in range(value.lanes)]) for value in pair]


def _exchange_lanes(builder: Builder, pair: State, flips: int) -> State:
    """Compares each lane with the one whose number differs by the bits `flips`; the lower gets the better."""
    lanes, other = pair[0].lanes, _partners(builder, pair, flips)
    is_upper = builder.constant(I1.of(lanes), [lane > lane ^ flips for lane in range(lanes)])
    return choose(builder, ranks_first(builder, pair, other) ^ is_upper, pair, other)


def _merge_lanes(builder: Builder, pair: State, size: int) -> State:
    """Sorts each bitonic run of `size` lanes."""
    while size := size // 2:
        pair = _exchange_lanes(builder, pair, size)
    return pair


def _sort(pairs: Pairs, end: Value) -> None:
    builder, lanes = pairs.builder, pairs.lanes

    def sort_vector(at: Int) -> None:
        pair = pairs[at]
        for size in (2 << level for level in range(lanes.bit_length() - 1)):
            pair = _merge_lanes(builder, _exchange_lanes(builder, pair, size - 1), size // 2)
        pairs[at] = pair

    def exchange_vectors(distance: Value, mirrored: bool) -> None:
        def exchange(number: Value) -> None:
            upper = (number & -distance) * 2 + distance + (number & distance - 1)
            lower = upper ^ (distance * 2 - lanes if mirrored else distance)
            with builder.when(builder.compare("<", upper, end)):
                reversal = lanes - 1 if mirrored else 0
                x, y = pairs[lower], _partners(builder, pairs[upper], reversal)
                in_order = ranks_first(builder, x, y)
                pairs[lower] = choose(builder, in_order, x, y)
                pairs[upper] = _partners(builder, choose(builder, in_order, y, x), reversal)

        builder.loop(0, end >> 1, exchange, step=lanes)

    def merge_vector(at: Int) -> None:
        pairs[at] = _merge_lanes(builder, pairs[at], lanes)

    def halve(distance: Value) -> list[Value]:
        exchange_vectors(distance, mirrored=False)
        return [distance >> 1]

    def merge_runs(run: Value) -> list[Value]:
        exchange_vectors(run, mirrored=True)
        builder.while_loop(lambda distance: builder.compare(">=", distance, lanes), halve, [run >> 1])
        builder.loop(0, end, merge_vector, step=lanes)
        return [run * 2]

    builder.loop(0, end, sort_vector, step=lanes)
    builder.while_loop(lambda run: builder.compare("<", run, end), merge_runs, [lanes])


def top_indices(context: Context, x: Tile, k: int, largest: bool) -> Memory:
    """The int32 positions of the best `k` of each row of the box, best first; ties go to the lower."""
    builder, width = context.builder, x.box[-1]
    result = context.allocate((*x.shape[:-1], k), np.int32, (*x.box[:-1], builder.minimum(width, k)))
    if not result.size:
        return result
    keys = ranked(context, along_last_axis(context, x), largest)
    # One register of keys, no more: LLVM miscompiles a `compress` that it has to split.
    lanes = max(min(context.target.lanes * 4 // keys.dtype.itemsize, power_of_two_above(bound(x, -1))), 2)
    samples = -(-OVERSAMPLING * k // lanes) * lanes
    padding = [builder.splat(value, lanes) for value in last_pair(builder, keys)]
    numbers = builder.constant(I32.of(lanes), range(lanes))

    def allocate(size: int) -> tuple[Pairs, Memory]:
        memories = [context.allocate([size + 2 * lanes], dtype) for dtype in (keys.dtype, np.int32)]
        return Pairs(builder, padding[0].type, [memory.base for memory in memories]), memories[1]

    pairs, order = allocate(bound(x, -1))
    maxima = allocate(samples)[0] if bound(x, -1) >= 2 * samples else None

    def row(index: tuple[Int, ...]) -> None:
        def collect(i: Int, used: Int | None) -> None:
            pair: State = [
                keys.at(builder, Point((*index, i), -1, lanes, used)),
                numbers + builder.resize(builder.value(i), I32),
            ]
            pairs[i] = (
                pair if used is None else choose(builder, builder.first_lanes(used, lanes), pair, padding)
            )

        chunks(builder, width, lanes, collect)
        pairs.sort(width if maxima is None else _shortlist(pairs, width, k, maxima, samples, padding))
        target = result.transpose([len(index)], index)
        store(context, target, order.window([0], target.shape))

    nest(builder, x.box[:-1], row)
    return result


def _shortlist(pairs: Pairs, count: Int, k: int, maxima: Pairs, samples: int, padding: State) -> Value:
    """Drops pairs that cannot be among the best `k`, and gives the number left."""
    builder, lanes = pairs.builder, pairs.lanes

    def sample(first: Int) -> None:
        best = builder.loop(
            first,
            count,
            lambda at, best: [builder.intrinsic("smax", best, pairs[at][0])],
            padding[:1],
            samples,
        )
        maxima[first] = [*best, padding[1]]

    builder.loop(0, samples, sample, step=lanes)
    maxima.sort(samples)
    threshold = builder.load(
        padding[0].type.of(1), builder.offset(maxima.pointers[0], padding[0].type, k - 1)
    )

    def sift(at: Int, kept: Value, ties: Value) -> Sequence[Value]:
        pair = pairs[at]
        tied = builder.compare("==", pair[0], threshold)
        # Of keys equal to the threshold only the first k can matter.
        wanted = builder.compare(">", pair[0], threshold) | builder.select(
            builder.compare("<", ties, k), tied, 0
        )

        def keep() -> list[Value]:
            pairs[kept] = list(map(functools.partial(_compress, builder, wanted), pair))
            return [kept + _count(builder, wanted), ties + _count(builder, tied)]

        return builder.branch(builder.any(wanted), keep, lambda: [kept, ties])

    kept, _ = builder.loop(0, count, sift, [0, 0], lanes)
    pairs[kept] = padding
    return kept


def _compress(builder: Builder, mask: Value, x: Value) -> Value:
    name = f"llvm.experimental.vector.compress.{x.type.suffix}"
    return builder.call(name, x.type, x, mask, builder.poison(x.type), pure=True)


def _count(builder: Builder, mask: Value) -> Value:
    return builder.intrinsic(
        "ctpop", builder.resize(builder.bitcast(mask, Type(f"i{mask.lanes}")), I64, signed=False)
    )
