"""`jt.profile`: each kernel's time against its floors, and a timeline of its tiles."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtile.call import Call
from jtile.functions import kernel_or_function
from jtile.lowering.cpu.call import native_kernel
from jtile.lowering.cpu.machine import limits
from jtile.lowering.cpu.runtime.timeline import Timeline
from jtile.lowering.pallas.launches import Launcher
from jtile.primitives.errors import UnsupportedError
from jtile.reports.explanation import plain_text
from jtile.reports.plans import explain_call
from jtile.reports.work import Work, WorkLog

MAX_TASKS = 2_000_000
_RUNS = 5


class Tile(NamedTuple):
    kernel: str
    task: int
    thread: int
    start: float  # seconds since the first tile began
    end: float


@dataclasses.dataclass(frozen=True)
class KernelTime:
    """Times are in seconds, and all figures are summed over the kernel's calls."""

    name: str
    calls: int
    tiles: int
    threads: int  # the most that its plan uses
    seconds: float
    bytes: float
    flops: float
    bandwidth_floor: float
    arithmetic_floor: float

    @property
    def floor(self) -> float:
        return max(self.bandwidth_floor, self.arithmetic_floor)


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """The median of several runs. `seconds` is the whole call, with the glue between its kernels."""

    seconds: float
    kernels: tuple[KernelTime, ...]
    timeline: tuple[Tile, ...]

    def calls_of(self, kernel: str) -> list[list[Tile]]:
        """The tiles of each call of one kernel."""
        return _calls([tile for tile in self.timeline if tile.kernel == kernel])

    def to_trace(self, path: str | os.PathLike) -> None:
        """Writes the timeline in Chrome's trace format, which Perfetto opens."""
        threads = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": thread, "args": {"name": f"worker {thread}"}}
            for thread in sorted({tile.thread for tile in self.timeline})
        ]
        spans = [
            {
                "ph": "X",
                "name": kernel,
                "pid": 0,
                "tid": thread,
                "ts": start * 1e6,
                "dur": (end - start) * 1e6,
            }
            | {"args": {"tile": task}}
            for kernel, task, thread, start, end in self.timeline
        ]
        Path(path).write_text(json.dumps({"traceEvents": threads + spans}))

    def __repr__(self) -> str:
        rows = [("kernel", "calls", "tiles", "ms", "bandwidth floor", "arithmetic floor", "over floor")]
        for one in self.kernels:
            times = (
                f"{seconds * 1e3:.3f}" for seconds in (one.seconds, one.bandwidth_floor, one.arithmetic_floor)
            )
            over = f"{one.seconds / one.floor:.2f}x" if one.floor else ""
            rows.append((plain_text(one.name), str(one.calls), str(one.tiles), *times, over))  # type: ignore[arg-type]
        rows.append(("whole call", "", "", f"{self.seconds * 1e3:.3f}", "", "", ""))
        first, *widths = (max(map(len, column)) for column in zip(*rows))
        lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
        return "\n".join(line.rstrip() for line in lines)


@dataclasses.dataclass(frozen=True, repr=False)
class _Watched(Call):
    way: Callable[..., list[Any]]

    def run(self, *arrays: Any, **_: Any) -> list[Any]:
        return self.way(*arrays)


def _work_logs(calls: Sequence[Call]) -> dict[Call, WorkLog]:
    logs, seen = {}, Counter[str]()
    for call in calls:
        seen[call.name] += 1
        plan = explain_call(call.replace(name=call.name + f"_call{seen[call.name]}" * (seen[call.name] > 1)))
        if plan.backend != "cpu":
            raise UnsupportedError(
                f"jt.profile times the 'cpu' back end, not {plan.backend!r}; use `jax.profiler`"
            )
        logs[call] = WorkLog(plan.lowered)
    return logs


def profile(fn: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Runs a kernel, or a JAX function that calls some, a few times, timing each tile of each kernel."""
    _, staged = kernel_or_function(fn, args, kwargs)
    arrays, timeline = staged.real_operands("jt.profile"), Timeline(MAX_TASKS)
    logs = _work_logs(staged.calls)

    def natively(log: WorkLog, *operands: Any) -> list[Any]:
        return Launcher(functools.partial(native_kernel, execute=timeline.execute)).run(
            log.program, *operands
        )

    def counting(log: WorkLog, *operands: Any) -> list[Any]:
        is_counted = log.count(*operands) == 0
        return [jnp.where(is_counted, x, jnp.zeros_like(x)) for x in natively(log, *operands)]

    def compiled(way: Callable[..., list[Any]]) -> Callable[..., Any]:
        calls = {call: _Watched(**vars(call), way=functools.partial(way, log)) for call, log in logs.items()}
        return jax.jit(staged.changing(calls.__getitem__).run)

    jax.block_until_ready(compiled(counting)(*arrays))
    run = compiled(natively)
    timeline.take()

    def timed() -> tuple[float, list[Any]]:
        start = time.perf_counter()
        jax.block_until_ready(run(*arrays))
        seconds, (tasks, count) = time.perf_counter() - start, timeline.take()
        if count > MAX_TASKS:
            raise UnsupportedError(f"jt.profile records up to {MAX_TASKS} tiles, but this call has {count}")
        return seconds, tasks

    timed()
    seconds, tasks = sorted((timed() for _ in range(_RUNS)), key=lambda run: run[0])[_RUNS // 2]
    origin = min((start for *_, start, _ in tasks), default=0)
    threads: dict[int, int] = {}
    tiles = tuple(
        Tile(
            kernel,
            task,
            threads.setdefault(thread, len(threads)),
            (start - origin) / 1e9,
            (end - origin) / 1e9,
        )
        for kernel, task, thread, start, end in tasks
    )
    kernels = (
        _kernel_time(name, [tile for tile in tiles if tile.kernel == name], work)
        for log in logs.values()
        for name, work in log.by_kernel().items()
    )
    return Profile(seconds, tuple(kernels), tiles)


def _calls(tiles: Sequence[Tile]) -> list[list[Tile]]:
    calls: list[dict[int, Tile]] = []
    for tile in tiles:  # calls follow one another, so a task that comes round again starts the next
        if not calls or tile.task in calls[-1]:
            calls.append({})
        calls[-1][tile.task] = tile
    return [list(call.values()) for call in calls]


def _kernel_time(name: str, tiles: Sequence[Tile], work: Work) -> KernelTime:
    calls = _calls(tiles)
    seconds = sum(max(tile.end for tile in call) - min(tile.start for tile in call) for call in calls)
    each_call = int(work.bytes / max(len(calls), 1))
    return KernelTime(
        name,
        len(calls),
        len(tiles),
        work.threads,
        seconds,
        work.bytes,
        sum(work.flops.values()),
        len(calls) * (limits.floor(each_call, 0, "") or 0),
        sum(limits.floor(0, int(flops), dtype) or 0 for dtype, flops in work.flops.items()),
    )
