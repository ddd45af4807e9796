"""Records when, and on which thread, each task of each kernel runs."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtile.lowering.cpu.runtime.custom_call import native_call

_RECORD = np.dtype(
    [(name, np.int64) for name in ("kernel", "task", "thread", "start_s", "start_ns", "end_s", "end_ns")]
)
_LIBC = ctypes.CDLL(None)

# Stands in for a kernel's `tile`. Tasks past the end of the log share its last record.
_WRAPPER = """
define void @tile(ptr %buffers, ptr %scratch, i64 %task) {{
  %claimed = atomicrmw add ptr inttoptr (i64 {count} to ptr), i64 1 monotonic
  %fits = icmp ult i64 %claimed, {capacity}
  %slot = select i1 %fits, i64 %claimed, i64 {capacity}
  %record = getelementptr [7 x i64], ptr inttoptr (i64 {log} to ptr), i64 %slot
  %task_field = getelementptr i64, ptr %record, i64 1
  %thread_field = getelementptr i64, ptr %record, i64 2
  %start = getelementptr i64, ptr %record, i64 3
  %end = getelementptr i64, ptr %record, i64 5
  %thread = call i64 inttoptr (i64 {pthread_self} to ptr)()
  store i64 {kernel}, ptr %record
  store i64 %task, ptr %task_field
  store i64 %thread, ptr %thread_field
  %started = call i32 inttoptr (i64 {clock_gettime} to ptr)(i32 {clock}, ptr %start)
  call void @timed_tile(ptr %buffers, ptr %scratch, i64 %task) noinline
  %ended = call i32 inttoptr (i64 {clock_gettime} to ptr)(i32 {clock}, ptr %end)
  ret void
}}
"""


class Timeline:
    """The code that `execute` compiles writes into this object, so it must not outlive it."""

    def __init__(self, capacity: int) -> None:
        self.kernels: list[str] = []
        self._count = np.zeros(1, np.int64)
        self._log = np.zeros(capacity + 1, _RECORD)

    def execute(self, text: str, operands: Sequence[Any], types: Sequence[Any], **options: Any) -> list[Any]:
        """As `native_call`, with each task timed."""
        wrapper = _WRAPPER.format(
            count=self._count.ctypes.data,
            log=self._log.ctypes.data,
            capacity=len(self._log) - 1,
            kernel=len(self.kernels),
            clock=time.CLOCK_MONOTONIC,
            **{
                name: ctypes.cast(_LIBC[name], ctypes.c_void_p).value
                for name in ("pthread_self", "clock_gettime")
            },
        )
        self.kernels.append(options["name"])
        return native_call(text.replace("@tile(", "@timed_tile(") + wrapper, operands, types, **options)

    def take(self) -> tuple[list[tuple[str, int, int, int, int]], int]:
        """Empties the log, giving each task's kernel, number, thread, start and end in ns, and a count."""
        count, self._count[0] = int(self._count[0]), 0
        rows = self._log[: min(count, len(self._log) - 1)].tolist()
        return [
            (self.kernels[k], task, thread, s * 10**9 + ns, e * 10**9 + en)
            for k, task, thread, s, ns, e, en in rows
        ], count
