"""Simulates the speed-up on many workers, from the times of tiles as measured on this machine.

Each workload is planned for that many workers and profiled. Its tiles are then dealt, in order, to whichever
of the plan's threads is free first, after the model's time to wake them. Memory bandwidth is not simulated,
so a workload that waits for memory will fall short of these figures on real cores.
"""

import heapq
import os
from unittest import mock

import jax
import jax.numpy as jnp

import jtile as jt
from benchmarks.harness import uniform
from benchmarks.rows import research_kernels as research
from benchmarks.rows.sparse_costs import layer_weights, transformer_layer
from benchmarks.rows.user_kernels import integers, starts_of
from examples.segment_sums import segment_sums
from jtile import nn
from jtile.lowering.cpu.machine.costs import CpuModel
from jtile.lowering.cpu.machine.host import THREADS_VARIABLE

WORKERS = (16, 64)
PROFILES = 3  # the best counts, since one tile that the system interrupts would hold up all the workers


def attention_gradient(*args):
    return jax.grad(lambda *args: jnp.sum(nn.attention(*args, causal=True)), (0, 1, 2))(*args)


def of_case(case):
    kernel, _, args, _ = case()
    return kernel, *args


WORKLOADS = {
    "softmax 1024²": lambda: (jt.kernel(lambda x: jt.softmax(x)), uniform((1024, 1024))),
    "matmul 2048³": lambda: (jt.kernel(lambda a, b: a @ b), *[uniform((2048, 2048))] * 2),
    "segment sums by offsets": lambda: (segment_sums, uniform((1 << 19, 256)), starts_of(1 << 19, 1000)),
    "segment sums by scatter": lambda: (
        jt.kernel(lambda x, ids: jt.scatter_add(jt.zeros((1000, 256)), ids, x)),
        uniform((1 << 19, 256)),
        integers(1 << 19, 1000),
    ),
    "grouped_matmul, 64 rows": lambda: (
        nn.grouped_matmul,
        uniform((64, 2048)),
        uniform((8, 2048, 1024)),
        jnp.full(8, 8),
    ),
    "a transformer layer": lambda: (jt.kernel(transformer_layer), uniform((768, 768)), layer_weights(768)),
    "attention's gradient, 4k": lambda: (
        jax.jit(attention_gradient),
        *(uniform((1, 4096, n, 64)) for n in (8, 2, 2)),
    ),
    **{name: lambda case=case: of_case(case) for name, case in research.CASES.items()},
}


def simulated_seconds(workers, function, *args):
    """The kernels' time alone: XLA's glue between them is left out, on one worker too."""
    with mock.patch.dict(os.environ, {THREADS_VARIABLE: str(workers)}):
        jax.clear_caches()
        return min(_dealt(jt.profile(function, *args), CpuModel()) for _ in range(PROFILES))


def _dealt(profile, model):
    total = 0.0
    for kernel in profile.kernels:
        for tiles in profile.calls_of(kernel.name):
            free = [0.0] * min(kernel.threads, len(tiles))
            for tile in sorted(tiles, key=lambda tile: tile.task):
                heapq.heapreplace(free, free[0] + tile.end - tile.start)
            total += max(free) + model.wake_time(len(free)) / 1e9
    return total


def report(names=WORKLOADS):
    print(f"{'SIMULATED speed-up':<28} {'one worker':>12}", *(f"{n:>4} workers" for n in WORKERS))
    for name in names:
        workload = WORKLOADS[name]()
        alone = simulated_seconds(1, *workload)
        speedups = (f"{alone / simulated_seconds(n, *workload):>11.1f}x" for n in WORKERS)
        print(f"{name:<28} {alone * 1e3:>9.2f} ms", *speedups, flush=True)


if __name__ == "__main__":
    report()
