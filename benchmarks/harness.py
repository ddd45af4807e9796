"""What a row of the benchmark is, and how it is measured."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.goals import Goal, Result
from jtile.lowering.cpu.machine import limits

TURNS = 5
TURN_SECONDS, TURN_CALLS = 0.01, 3  # a turn repeats a short call at least so long and so often
SHORT_SECONDS = 0.1
BUDGET_SECONDS = 1.0  # a contender that has used this much sits out the remaining turns
SETTLE_SECONDS, SETTLE_TRIES = 0.01, 50


class Call:
    """A function with its arguments. Calling it waits for the result."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __call__(self) -> Any:
        return jax.block_until_ready(self.function(*self.args))


class SelfTimed(Call):
    """A call that gives the seconds of the part of it that counts."""


def xla(function: Callable[..., Any], *args: Any) -> Call:
    return Call(jax.jit(function), *args)


@dataclass
class Workload:
    """jtile's result is compared with the first peer's, unless `tolerance` is None.

    `bytes` and `flops` are the least that any method must move and compute. The flops are multiply-adds
    of `dtype`, counted as two each.
    """

    jtile: Call
    peers: dict[str, Call]
    tolerance: float | None = 1e-5
    bytes: int = 0
    flops: int = 0
    dtype: str = "float32"


@dataclass
class Row:
    """`build(*args)` gives the workload, and is called only if the row runs."""

    name: str
    build: Callable[..., Workload]
    args: Sequence[Any] = ()
    goals: Sequence[Goal] = field(default_factory=list)


def uniform(shape: Sequence[int], dtype: Any = "float32", size: float = 1.0, seed: int = 0) -> jax.Array:
    """Random numbers on ±`size`. Beyond a million they repeat, which makes large weights quickly."""
    pool = np.random.default_rng([seed, *shape]).uniform(
        -size, size, min(np.prod(shape, dtype=int), 1_000_003)
    )
    return jnp.asarray(np.resize(pool.astype(jnp.dtype(dtype)), shape))


def size_of(*arrays: Any) -> int:
    return sum(x.nbytes for x in arrays)


def measure(row: Row) -> Result:
    workload = row.build(*row.args)
    contenders = {"jtile": workload.jtile, **workload.peers}
    first_call = _seconds(workload.jtile)
    error = None
    if workload.tolerance is not None:
        error = _relative_error(workload.jtile(), next(iter(workload.peers.values()))())
    peers = take_turns(contenders)
    seconds = peers.pop("jtile")
    return Result(
        name=row.name,
        seconds=seconds,
        peers=peers,
        floor=limits.floor(workload.bytes, workload.flops, workload.dtype),
        error=error,
        tolerance=workload.tolerance,
        first_call=first_call,
        temporary_bytes=_temporary_bytes(workload.jtile),
    )


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    result = call()
    return result if isinstance(call, SelfTimed) else time.perf_counter() - start


def take_turns(contenders: dict[str, Call]) -> dict[str, float]:
    """Each contender's median time."""
    for call in contenders.values():
        call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, call in contenders.items():
            if sum(samples[name]) < BUDGET_SECONDS:
                _settle()
                samples[name] += _turn(call)
    return {name: statistics.median(times) for name, times in samples.items()}


def _settle() -> None:
    """Waits until the last contender's threads are idle: they spin, or free its memory, after it returns."""
    for _ in range(SETTLE_TRIES):
        before = time.process_time()
        time.sleep(SETTLE_SECONDS)
        if time.process_time() - before < SETTLE_SECONDS / 10:
            return


def _turn(call: Call) -> list[float]:
    """A short call's first run, which wakes the threads and fills the caches, does not count."""
    first = _seconds(call)
    if first > SHORT_SECONDS:
        return [first]
    times, deadline = [], time.perf_counter() + TURN_SECONDS
    while len(times) < TURN_CALLS or time.perf_counter() < deadline:
        times.append(_seconds(call))
    return times


def _relative_error(actual: Any, expected: Any) -> float:
    """The worst relative norm among the results, or NaN."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        errors.append(np.linalg.norm(ours - theirs.reshape(ours.shape)) / (np.linalg.norm(theirs) or 1))
    return float(np.max(errors))


def _temporary_bytes(call: Call) -> int | None:
    if not call.args:  # a closure, which may do more than call a kernel
        return None
    return jax.jit(call.function).lower(*call.args).compile().memory_analysis().temp_size_in_bytes
