"""Transposed copies, by square blocks that are turned over in registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jtile.lowering.cpu.codegen import access
from jtile.lowering.cpu.llvm import I64, PTR, VOID, Builder, Int, Type, Value, known


def transpose_block(builder: Builder, rows: Sequence[Value]) -> list[Value]:
    """The columns of a square matrix whose size is a power of two."""
    rows, size = list(rows), len(rows)
    # Every shuffle is one instruction: first interleavings within 128 bits, then swaps of whole 128s.
    group = min(128 // rows[0].type.bits, size)
    zips = [
        [
            lane // group * group + side * group // 2 + lane % group // 2 + lane % 2 * size
            for lane in range(size)
        ]
        for side in (0, 1)
    ]
    for _ in range(group.bit_length() - 1):
        firsts = (i // group * group + i % group // 2 for i in range(size))
        rows = [builder.shuffle(rows[i], rows[i + group // 2], zips[n % 2]) for n, i in enumerate(firsts)]
    for half in (group << level for level in range((size // group).bit_length() - 1)):
        low = [lane - half + size if lane & half else lane for lane in range(size)]
        high = [lane + size if lane & half else lane + half for lane in range(size)]
        for i in (i for i in range(size) if not i & half):
            pair = rows[i], rows[i + half]
            rows[i], rows[i + half] = builder.shuffle(*pair, low), builder.shuffle(*pair, high)
    return rows


def copy_transposed(
    builder: Builder,
    element: Type,
    destination: Value,
    source: Value,
    destination_stride: Int,
    source_stride: Int,
    rows: Int,
    columns: Int,
) -> None:
    """`destination[i * destination_stride + j] = source[j * source_stride + i]` for `rows` by `columns`."""
    type = Type(f"i{element.bits}", builder.target.lanes * 32 // max(element.bits, 32))
    # A side known to be short makes the usual block smaller, which saves loads, stores and shuffles.
    usual = tuple(
        min(side, type.lanes) if isinstance(side, int) else type.lanes for side in map(known, (rows, columns))
    )
    body = functools.partial(_copy, type, usual)
    name = builder.module.internal(("transpose", type, usual), VOID, [PTR, PTR, I64, I64, I64, I64], body)
    sizes = map(builder.value, (destination_stride, source_stride, rows, columns))
    builder.call(name, VOID, destination, source, *sizes)


def _copy(type: Type, usual: tuple[int, ...], builder: Builder, *args: Value) -> None:
    destination, source, destination_stride, source_stride, rows, columns = args
    size, (most_rows, most_columns) = type.lanes, usual
    is_square = usual == (size, size)  # then hardware cannot follow all the streams, and needs prefetches

    def block(i: Int, j: Int) -> None:
        read = builder.offset(source, type, j * source_stride + i)
        write = builder.offset(destination, type, i * destination_stride + j)

        def move(height: Int, width: Int) -> None:
            # In a partial block the missing lines repeat the last one, which is stored last.
            lines = [builder.poison(type)] * size
            for line in range(most_columns):
                pointer = builder.offset(read, type, builder.minimum(line, width - 1) * source_stride)
                if is_square:
                    builder.prefetch(builder.offset(pointer, type, 64 * 8 // type.bits), locality=2)
                lines[line] = access.load(builder, type.of(1), pointer, range(size), height)
            lines = transpose_block(builder, [builder.splat(line, size) for line in lines])
            for line in reversed(range(most_rows)):
                pointer = builder.offset(write, type, builder.minimum(line, height - 1) * destination_stride)
                if is_square:
                    builder.prefetch(builder.offset(pointer, type, 128 * 8 // type.bits))
                access.store(builder, lines[line], pointer, range(size), width)

        sides = builder.minimum(rows - i, most_rows), builder.minimum(columns - j, most_columns)
        is_usual = builder.compare("==", sides[0] + sides[1], most_rows + most_columns)
        builder.branch(is_usual, lambda: move(most_rows, most_columns), lambda: move(*sides))

    builder.loop(0, rows, lambda i: builder.loop(0, columns, lambda j: block(i, j), step=size), step=size)
