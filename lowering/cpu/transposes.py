"""Transposed copies, by square blocks that are turned over in registers."""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.cpu.llvm import I64, PTR, VOID, Builder, Int, Type, Value


def transpose_block(builder: Builder, rows: Sequence[Value]) -> list[Value]:
    """The columns of a square matrix whose size is a power of two."""
    rows, size = list(rows), len(rows)
    # Swapping the off-diagonal quarters at every scale keeps most shuffles within 128 bits, or of whole 128.
    for half in (1 << level for level in range(size.bit_length() - 1)):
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
    name = builder.module.internal(
        ("transpose", type),
        VOID,
        [PTR, PTR, I64, I64, I64, I64],
        lambda inner, *args: _copy(inner, type, *args),
    )
    sizes = map(builder.value, (destination_stride, source_stride, rows, columns))
    builder.call(name, VOID, destination, source, *sizes)


def _copy(
    builder: Builder,
    type: Type,
    destination: Value,
    source: Value,
    destination_stride: Value,
    source_stride: Value,
    rows: Value,
    columns: Value,
) -> None:
    size = type.lanes

    def block(i: Int, j: Int) -> None:
        read = builder.offset(source, type, j * source_stride + i)
        write = builder.offset(destination, type, i * destination_stride + j)
        height, width = builder.minimum(rows - i, size), builder.minimum(columns - j, size)

        def move(partial: bool) -> None:
            # In a partial block the missing lines repeat the last one, which is stored last.
            read_mask, write_mask = (
                builder.first_lanes(n, size) if partial else None for n in (height, width)
            )
            lines = []
            for line in range(size):
                place = builder.minimum(line, width - 1) if partial else line
                lines.append(builder.load(type, builder.offset(read, type, place * source_stride), read_mask))
            for line, vector in reversed(list(enumerate(transpose_block(builder, lines)))):
                place = builder.minimum(line, height - 1) if partial else line
                builder.store(vector, builder.offset(write, type, place * destination_stride), write_mask)

        builder.branch(
            builder.compare("<", builder.minimum(height, width), size),
            lambda: move(True),
            lambda: move(False),
        )

    builder.loop(0, rows, lambda i: builder.loop(0, columns, lambda j: block(i, j), step=size), step=size)
