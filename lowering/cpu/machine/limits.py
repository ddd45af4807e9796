"""The hardware's limits, measured on all cores with loops that do nothing else."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtile.lowering.cpu.llvm import BF16, F32, I32, I64, PTR, VOID, Builder, Module, Value
from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.cpu.runtime.custom_call import native_call

TARGET = get_target()
_VECTOR = F32.of(TARGET.lanes)
_LARGEST_READ = 1 << 29  # far beyond any cache
_STREAMS = 4  # a core keeps more reads in flight from several places than from one
_CHAINS = 12  # independent sums, enough to hide the latency of a multiply-add
_TRIPS = 1 << 16


def floor(bytes: int, flops: int, dtype: str) -> float | None:
    """The seconds that the traffic or the arithmetic alone must take, whichever is longer."""
    reading = bytes and bytes / bandwidth(min(1 << (bytes.bit_length() - 1), _LARGEST_READ))
    computing = flops and flops / flop_rate(dtype == "bfloat16" and TARGET.has_bf16_dot)
    return max(reading, computing) or None


@functools.cache
def bandwidth(size: int = _LARGEST_READ) -> float:
    """Bytes per second when `size` bytes are read again and again, from whichever cache holds them."""
    size = max(size, 1 << 16)
    chunk = min(size, 1 << 22) // 4  # in floats
    chunks, passes = size // 4 // chunk, max(1, (1 << 27) // size)

    def read(b: Builder, data: Value, task: Value) -> list[Value]:
        def add_next(i: Value, *sums: Value) -> list[Value]:
            places = (task % chunks * chunk + n * chunk // _STREAMS + i for n in range(_STREAMS))
            return [total + b.load(_VECTOR, b.offset(data, F32, place)) for total, place in zip(sums, places)]

        return b.loop(0, chunk // _STREAMS, add_next, [b.constant(_VECTOR, 0)] * _STREAMS, TARGET.lanes)

    return size * passes / _best_seconds(read, chunks * passes, jnp.ones(size // 4))


@functools.cache
def flop_rate(bf16_dot: bool = False) -> float:
    """Flops per second with float32 multiply-adds, or with the bfloat16 dot-product instruction."""
    tasks = 64 * TARGET.workers

    def multiply(b: Builder, data: Value, task: Value) -> list[Value]:
        x, *sums = (b.load(_VECTOR, b.offset(data, F32, n)) for n in range(_CHAINS + 1))

        def multiply_add(total: Value) -> Value:
            if bf16_dot:
                return b.call("llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, total, *[b.bitcast(x, BF16)] * 2)
            return b.intrinsic("fmuladd", x, x, total)

        return b.loop(0, _TRIPS, lambda _, *totals: [multiply_add(total) for total in totals], sums)

    flops = tasks * _TRIPS * _CHAINS * TARGET.lanes * (4 if bf16_dot else 2)
    return flops / _best_seconds(multiply, tasks, jnp.linspace(0.1, 0.2, 64))


def _best_seconds(body: Callable[[Builder, Value, Value], list[Value]], tasks: int, data: jax.Array) -> float:
    module = Module(TARGET)
    b = module.function("tasks", I64, [PTR])
    b.ret(b.value(tasks))
    b = module.function("tile", VOID, [PTR, PTR, I64])
    buffers, scratch, task = b.args
    b.store(functools.reduce(Value.__add__, body(b, b.load(PTR, buffers), task)), scratch)
    b.store(b.constant(I32, 0), b.load(PTR, b.offset(buffers, PTR, 1)))
    b.ret()
    options: dict[str, Any] = dict(target=TARGET, scratch_bytes=4096, workers=TARGET.workers)
    call = jax.jit(lambda x: native_call(str(module), [x], [jax.ShapeDtypeStruct((), "int32")], **options)[0])
    return min(timeit.repeat(lambda: call(data).block_until_ready(), number=1, repeat=12))
