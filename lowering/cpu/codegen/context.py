"""Where code is being emitted: the function's builder, and its worker's scratch memory."""

from __future__ import annotations

import bisect
import contextlib
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jtile.lowering.cpu.codegen.tiles import Buffer, Memory, dense
from jtile.lowering.cpu.llvm import I8, Builder, Int, Value

ALIGNMENT = 64


class Context:
    """Places scratch buffers at offsets fixed at compile time, reusing the room of dead ones."""

    def __init__(self, builder: Builder, scratch: Value) -> None:
        self.builder, self.target = builder, builder.target
        self.scratch_bytes = 0
        self._scratch = scratch
        self._live: list[Buffer] = []  # in order of address
        self._outer: frozenset[Buffer] = frozenset()

    def allocate(self, shape: Sequence[int], dtype: Any, box: Sequence[Int] | None = None) -> Memory:
        """Uninitialised row-major memory. It lasts until its scope ends or `release` leaves it out."""
        size = -(-math.prod(shape) * np.dtype(dtype).itemsize // ALIGNMENT) * ALIGNMENT
        start = 0
        for other in self._live:
            if start + size <= other.start:
                break
            start = max(start, other.stop)
        buffer = Buffer(start, start + size)
        bisect.insort(self._live, buffer, key=operator.attrgetter("start"))
        self.scratch_bytes = max(self.scratch_bytes, buffer.stop)
        base = self.builder.offset(self._scratch, I8, start)
        return dense(shape, dtype, base, buffer).within(box or shape)

    @property
    def has_own_buffers(self) -> bool:
        return len(self._live) > len(self._outer)

    def release(self, keep: Collection[Buffer]) -> None:
        """Frees the buffers of the innermost scope that are not in `keep`."""
        self._live = [buffer for buffer in self._live if buffer in keep or buffer in self._outer]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Keeps the buffers that exist now, and frees those allocated inside at the end."""
        before, self._outer = self._outer, frozenset(self._live)
        yield
        self.release(())
        self._outer = before
