"""`jt.tune`: searches the hints by timing, and keeps the winners on disk."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jtile.call import Call
from jtile.functions import Fixed, Staged, kernel_or_function
from jtile.lowering.grid import FREE_OPS
from jtile.primitives.hints import Hints
from jtile.primitives.ir import Eqn, Region
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.types import is_float
from jtile.reports.plans import explain_call
from jtile.tuning.cache import Choices, TuningCache, fingerprint

_TILES = (1, 4, 16, 64, 128, 256, 512, 1024, 4096, 16384)
_TIMING_SECONDS, _MIN_RUNS = 0.05, 5
_CLEAR_WIN = 0.97  # a candidate must beat the best by more than the noise
_BAR_WIDTH = 30


def _site(eqn: Eqn) -> str | None:
    """Ops that look alike share their hints. Those that the user has hinted are left alone."""
    computes = eqn.outvars and not eqn.regions and eqn.primitive.name not in FREE_OPS  # a check has no result
    if not computes or dataclasses.replace(eqn.hints, fuse=None) != Hints():
        return None
    shapes = [var.aval.shape for var in (eqn.invars if eqn.primitive.unit == "cube" else eqn.outvars[:1])]
    return f"{eqn.primitive.unit} {shapes}"


def with_choices(program: Region, choices: Choices) -> Region:
    def hinted(eqn: Eqn) -> Eqn:
        new = eqn.with_regions(functools.partial(with_choices, choices=choices)).replaced(
            eqn.invars, eqn.outvars
        )
        new.hints = dataclasses.replace(eqn.hints, **choices.get(_site(eqn) or "", {}))
        return new

    return Region(program.invars, program.outvars, list(map(hinted, program.eqns)))


def _options(eqn: Eqn, on_gpu: bool) -> Iterator[tuple[str, Any]]:
    """Each hint worth trying on `eqn`, with a value."""
    rows, columns = (1, 1, *eqn.outvars[0].aval.shape)[-2:]

    def sizes(length: int, least: int) -> list[int]:
        return [*[size for size in _TILES if least <= size < length][-4:], max(length, 1)]

    if eqn.primitive is not matmul_p:
        yield from (("vec", (m, n)) for n in sizes(columns, 256)[-2:] for m in sizes(rows, 1))
        return
    depth = max(eqn.invars[0].aval.shape[-1], 1)
    for m in sizes(rows, 64)[-3:]:
        yield from (("cube", ((m, m), (depth, depth), (n, n))) for n in sizes(columns, 64))
    yield from (("split_k", parts) for parts in (1, 4, 16) if 64 * parts <= depth)
    yield "auto_merge", False
    yield from (("buffers", depth) for depth in (2, 3, 4) if on_gpu)


def _candidates(program: Region) -> list[tuple[str, str, Any]]:
    """Sites with a hint to try, the largest ops first."""
    sites = {site: eqn for eqn in program.walk() if (site := _site(eqn))}
    ranked = sorted(sites, key=lambda site: -sum(getattr(var.aval, "size", 0) for var in sites[site].invars))
    return [
        (site, *option) for site in ranked for option in _options(sites[site], jax.default_backend() == "gpu")
    ]


def _agrees(results: Any, expected: Any) -> bool:
    """Whether two results differ by no more than the rounding that hints may cause."""

    def close(a: Any, b: Any) -> bool:
        if not is_float(b.dtype):
            return np.array_equal(a, b)
        tolerance = float(jax.dtypes.finfo(b.dtype).eps) ** 0.5
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, 0, tolerance * scale, equal_nan=True)

    return all(map(close, jax.tree.leaves(results), jax.tree.leaves(expected)))


def _seconds(run: Any) -> float:
    times: list[float] = []
    while len(times) < _MIN_RUNS or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _plan(call: Call) -> str:
    """Equal for hints that lead to the same kernels, which are then timed just once."""
    return repr([(kernel.grid, kernel.tiles, kernel.groups) for kernel in explain_call(call).kernels])


def _search(staged: Staged, call: Call, limit: int, progress: bool) -> Choices:
    """The best hints for one of a function's calls, by the time of the whole function."""
    operands = staged.real_operands("jt.tune")

    def variant(choices: Choices) -> Call:
        return call.replace(program=with_choices(call.program, choices), check=False)

    def runner(candidate: Call) -> Any:
        changed = staged.changing(lambda one: candidate if one == call else one)
        return functools.partial(jax.jit(changed.run), *operands)

    best: Choices = {}
    best_run, seen = runner(variant(best)), {_plan(call)}
    expected, candidates = best_run(), _candidates(call.program)
    for done, (site, hint, value) in enumerate(candidates, 1):
        choices = {**best, site: {**best.get(site, {}), hint: value}}
        if len(seen) <= limit and (
            (plan := _plan(candidate := variant(choices))) not in seen or hint == "buffers"
        ):
            seen.add(plan)
            run = runner(candidate)
            # The best is timed again each time, since the machine's speed drifts.
            if _agrees(run(), expected) and _seconds(run) < _CLEAR_WIN * _seconds(best_run):
                best, best_run = choices, run
        if progress:
            bar = ("#" * (_BAR_WIDTH * done // len(candidates))).ljust(_BAR_WIDTH, ".")
            end = "\n" if done == len(candidates) else ""
            print(
                f"\rtuning {call.name!r} [{bar}] {done}/{len(candidates)}",
                end=end,
                file=sys.stderr,
                flush=True,
            )
    return best


def tune(
    fn: Any, /, *args: Any, cache_dir: Any = None, candidates: int = 32, progress: bool = True, **kwargs: Any
) -> Any:
    """A kernel, or a JAX function that calls some, with the fastest hints found for arguments like these.

    It times at most `candidates` for each kernel. The result is remembered in `cache_dir`, so a later call
    for the same program and hardware is quick.
    """
    kernel, staged = kernel_or_function(fn, args, kwargs)
    best: dict[str, Choices] = {}
    for call in staged.calls:
        cache, key = TuningCache(cache_dir, call.backend), fingerprint(call.program)
        if (choices := cache.load(key)) is None:
            cache.store(key, choices := _search(staged, call, candidates, progress))
        best[key] = choices

    def revise(program: Region) -> Region:
        choices = best.get(fingerprint(program))
        return with_choices(program, choices) if choices else program

    if kernel is not None:
        return kernel.with_options(revise=lambda program: revise(kernel.revise(program)))

    @functools.partial(jax.jit, static_argnums=0)
    def run(fixed: Fixed, *leaves: Any) -> Any:
        again = Staged.flat(functools.partial(fixed.apply, fn), leaves).trimmed()
        return again.changing(lambda call: call.replace(program=revise(call.program))).run(*again.operands)

    @functools.wraps(fn, updated=())
    def tuned(*args: Any, **kwargs: Any) -> Any:
        fixed, leaves = Fixed.split(args, kwargs, staged.numbers)
        return run(fixed, *leaves)

    return tuned
