"""The cores and caches that the system gives this process."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from jtile.primitives.errors import ArgumentError

THREADS_VARIABLE = "JTILE_NUM_THREADS"
MAX_WORKERS = 4096


def workers() -> int:
    """The number of workers that plans are made for."""
    if not (wanted := os.environ.get(THREADS_VARIABLE, "").strip()):
        return usable_cores()
    if not (wanted.isdecimal() and len(wanted) < 10 and 1 <= int(wanted) <= MAX_WORKERS):
        raise ArgumentError(f"{THREADS_VARIABLE} must be from 1 to {MAX_WORKERS}, but is {wanted!r:.40}")
    return int(wanted)


@functools.cache
def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas, in cores, of the process's control group and of those above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / above for above in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # v1, or v2
            numbers = [word for name in files for word in _text(folder / name).split() if word.isdecimal()]
            if len(numbers) == 2:  # no limit is "max" or -1
                yield math.ceil(int(numbers[0]) / int(numbers[1]))


@functools.cache
def cache_sizes(root: Path = Path("/")) -> dict[int, int]:
    """The bytes of the data cache at each level that the system reports."""
    return {
        int(_text(folder / "level")): int(size.removesuffix("K")) << 10
        for folder in root.glob("sys/devices/system/cpu/cpu0/cache/index*")
        if _text(folder / "type") != "Instruction" and (size := _text(folder / "size"))
    }


def _text(path: Path) -> str:
    return path.read_text(errors="replace").strip() if os.access(path, os.R_OK) else ""
