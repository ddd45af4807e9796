"""A matrix in a packed layout, read where it lies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jtile.lowering.cpu.codegen import access, conversions
from jtile.lowering.cpu.codegen.tiles import Iota, Memory, Point, Reindexing, Tile, iota, row_major
from jtile.lowering.cpu.llvm import I64, Builder, Int, Type, Value, multiple_of


@dataclass(frozen=True, eq=False)
class Packed(Tile):
    """Element `(row, column)` of the matrix that starts at `origin`.

    All three are affine tiles of this one's shape, so windows and transposes pass through to them.
    """

    origin: Memory
    row: Iota
    column: Iota
    panel: int  # a power of two, like `group`
    group: int
    panel_stride: int

    @property
    def operands(self) -> tuple[Tile, ...]:
        return self.origin, self.row, self.column

    def reindexed(self, how: Reindexing, operands: Sequence[Tile]) -> Self:
        parts = dict(zip(("origin", "row", "column"), operands))
        return replace(self, shape=how.shape, box=how.box, **parts)  # type: ignore[arg-type]

    def place(self, row: Any, column: Any) -> Any:
        """Where an element lies in its matrix. Shifts and masks are cheaper than signed division."""
        in_panel = (
            (row & -self.group) * self.panel
            + (column & (self.panel - 1)) * self.group
            + (row & (self.group - 1))
        )
        return (column >> (self.panel.bit_length() - 1)) * self.panel_stride + in_panel

    def address(self, builder: Builder, index: Sequence[Int] = ()) -> Value:
        place = self.place(self.row.position(index), self.column.position(index))
        return builder.offset(self.origin.address(builder, index), self.origin.element, place)

    def is_aligned(self, index: Sequence[Int], rows: int, columns: int) -> bool:
        """Whether so many rows and columns from `index` on are laid out like the matrix's first ones."""
        sides = (self.row, self.group, rows), (self.column, self.panel, columns)
        return all(
            math.gcd(multiple_of(side.position(index)), period) >= min(period, span)
            for side, period, span in sides
        )

    def evaluate(self, builder: Builder, point: Point, get: Callable[[Tile], Value]) -> Value:
        matrices, rows, columns = (
            point.offsets(part.strides) for part in (self.origin, self.row, self.column)
        )
        element = self.origin.element
        if min(*rows, *columns) >= 0 and self.is_aligned(point.index, max(rows) + 1, max(columns) + 1):
            offsets = [start + self.place(row, column) for start, row, column in zip(matrices, rows, columns)]
            pointer = self.address(builder, point.index)
            if point.count is None and columns == list(range(point.lanes)) and self.group == 1:
                (stored,) = load_vectors(builder, element, pointer, [offsets])
            else:
                stored = access.load(builder, element, pointer, offsets, point.count)
        else:
            places = self.place(get(self.row), get(self.column)) + builder.constant(
                I64.of(point.lanes), matrices
            )
            pointers = builder.offset(self.origin.address(builder, point.index), element, places)
            mask = None if point.count is None else builder.first_lanes(point.count, point.lanes)
            stored = builder.load(element.of(point.lanes), pointers, mask)
        return conversions.from_memory(stored, self.dtype)


def has_dense_panels(data: Memory) -> bool:
    axes = list(zip(data.shape, data.strides, row_major(data.shape)))[-3:]
    return all(size == 1 or stride == dense for size, stride, dense in axes)


def unpack(data: Memory, matrix: tuple[int, int], panel: int, group: int) -> Packed:
    """The matrices held in the last four axes of `data`, of which the last three are row-major."""
    batch = len(data.shape) - 4
    shape, box = (*data.shape[:batch], *matrix), (*data.box[:batch], *matrix)
    origin = data.transpose([*range(batch), None, None]).broadcast(shape, box)
    row, column = (iota(shape, axis, np.int64).within(box) for axis in (batch, batch + 1))
    return Packed(shape, data.dtype, box, origin, row, column, panel, group, data.strides[batch])


def load_vectors(
    builder: Builder, element: Type, pointer: Value, vectors: Sequence[Sequence[int]]
) -> list[Value]:
    """Vectors whose lanes lie at the given offsets, by whole loads that touch nothing else, and shuffles."""
    wanted = sorted({offset for vector in vectors for offset in vector})
    breaks = [i for i in range(1, len(wanted)) if wanted[i] != wanted[i - 1] + 1]
    size = math.gcd(len(vectors[0]), len(wanted), *breaks)
    firsts = {offset: wanted[i - i % size] for i, offset in enumerate(wanted)}
    runs = {
        first: builder.load(element.of(size), builder.offset(pointer, element, first))
        for first in wanted[::size]
    }

    def gather(vector: Sequence[int]) -> Value:
        needed = sorted({firsts[offset] for offset in vector})
        lanes = [needed.index(firsts[offset]) * size + offset - firsts[offset] for offset in vector]
        return builder.shuffle(concatenate(builder, [runs[first] for first in needed]), None, lanes)

    return [gather(vector) for vector in vectors]


def concatenate(builder: Builder, parts: Sequence[Value]) -> Value:
    """The lanes of vectors of one type in a row, followed by anything."""
    while len(parts) > 1:
        pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue=parts[0])
        parts = [builder.shuffle(x, y, range(2 * x.lanes)) for x, y in pairs]
    return parts[0]
