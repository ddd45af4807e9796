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

from jtile.kernels import Kernel
from jtile.kernels import kernel as make_kernel
from jtile.lowering.grid import FREE_OPS
from jtile.primitives.errors import UnsupportedError
from jtile.primitives.hints import Hints
from jtile.primitives.ir import Eqn, Region
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.types import is_float
from jtile.program import Program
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


def _candidates(program: Program) -> list[tuple[str, str, Any]]:
    """Sites with a hint to try, the largest ops first."""
    sites = {site: eqn for eqn in program.jaxpr.walk() if (site := _site(eqn))}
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


def _plan(program: Program) -> str:
    """Equal for hints that lead to the same kernels, which are then timed just once."""
    return repr([(kernel.grid, kernel.tiles, kernel.groups) for kernel in program.explain().kernels])


def _search(program: Program, arrays: list[Any], limit: int, progress: bool) -> Choices:
    def variant(choices: Choices) -> Program:
        traced = program.traced._replace(program=with_choices(program.jaxpr, choices))
        return dataclasses.replace(program, traced=traced)

    def runner(candidate: Program) -> Any:
        return functools.partial(jax.jit(candidate.run_flat), *arrays)

    best: Choices = {}
    best_run, seen = runner(program), {_plan(program)}
    expected, candidates = best_run(), _candidates(program)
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
                f"\rtuning {program.name!r} [{bar}] {done}/{len(candidates)}",
                end=end,
                file=sys.stderr,
                flush=True,
            )
    return best


def tune(
    kernel: Any,
    /,
    *args: Any,
    cache_dir: Any = None,
    candidates: int = 32,
    progress: bool = True,
    **kwargs: Any,
) -> Kernel:
    """`kernel` with the fastest hints found for arguments like these, timing at most `candidates`.

    The result is remembered in `cache_dir`, so a later call for the same program and hardware is quick.
    """
    kernel = kernel if isinstance(kernel, Kernel) else make_kernel(kernel)
    program = kernel.trace(*args, **kwargs)
    cache, key = TuningCache(cache_dir, program.backend), fingerprint(program.jaxpr)
    if (choices := cache.load(key)) is None:
        arrays = program.operands(*args, **kwargs)
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            raise UnsupportedError(
                "jt.tune times real calls; call it outside `jax.jit`, and use its result inside"
            )
        choices = _search(dataclasses.replace(program, check=False), arrays, candidates, progress)
        cache.store(key, choices)
    earlier = kernel.revise

    def revise(traced: Region) -> Region:
        traced = earlier(traced)
        return with_choices(traced, choices) if fingerprint(traced) == key else traced

    return kernel.with_options(revise=revise)
