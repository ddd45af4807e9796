"""What a call, a loop trip and a compilation cost, and how those costs grow."""

import itertools
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp

import jtile as jt
from benchmarks.goals import faster, within
from benchmarks.harness import Call, Row, SelfTimed, Workload, uniform, xla
from benchmarks.rows.sparse_costs import layer_weights, transformer_layer

COMPILE_ONCE = """
import time, jtile as jt
from benchmarks.rows.sparse_costs import layer_weights, transformer_layer, uniform
args = uniform((128, 384)), layer_weights(384)
start = time.perf_counter()
jt.kernel(transformer_layer)(*args).block_until_ready()
print(time.perf_counter() - start)
"""


def tiny_call():
    x = uniform((8,))
    return Workload(Call(jt.kernel(lambda x: x + 1), x), {"xla": xla(lambda x: x + 1, x)})


def sequential_loop(trips, width):
    """A recurrence over the rows of a small table."""

    def in_jtile(table, n):
        return jt.loop(
            0, n, lambda i, h: jt.maximum(0.5 * h + jt.view(table, (1, width), (i % 64, 0)), 0.1), table[:1]
        )

    def in_jax(table, n):
        return jax.lax.fori_loop(0, n, lambda i, h: jnp.maximum(0.5 * h + table[i % 64], 0.1), table[:1])

    args = uniform((64, width)), jnp.int32(trips)
    return Workload(Call(jt.kernel(in_jtile), *args), {"xla": xla(in_jax, *args)})


def recurrent_cell(trips, width):
    """A small recurrent network that keeps every state."""

    def in_jtile(inputs, w, n):
        def step(i, carry):
            h = jt.tanh(carry[0] @ w + jt.fill(inputs[i]))
            return h, carry[1].at[i].set(h)

        return jt.loop(0, n, step, (jt.zeros(width), jt.zeros_like(inputs)))[1]

    def in_jax(inputs, w, n):
        def step(i, carry):
            h = jnp.tanh(carry[0] @ w + inputs[i])
            return h, carry[1].at[i].set(h)

        return jax.lax.fori_loop(0, n, step, (jnp.zeros(width), jnp.zeros_like(inputs)))[1]

    args = uniform((trips, width)), uniform((width, width), size=0.1), jnp.int32(trips)
    return Workload(Call(jt.kernel(in_jtile), *args), {"xla": xla(in_jax, *args)})


def trips_into_a_large_tensor(trips):
    """Each trip reads the row that the one before wrote."""

    @jt.kernel(donate_argnames="out")
    def extend(out, n):
        def step(i, out):
            row = jt.fill(jt.view(out, (1, 64), (i % 256, 0)), 0)
            return jt.assemble(out, 0.5 * row + 1, ((i + 1) % 256, 0))

        return jt.loop(0, n, step, out)

    def call(rows):
        state = {"out": jnp.zeros((rows, 64))}

        def update():
            state["out"] = extend(state["out"], trips)
            return state

        return Call(update)

    return Workload(call(1 << 18), {"1/1024 the size": call(256)}, tolerance=None)


def chain_of_ops(count, x, unique):
    for i in range(count // 4):
        x = jt.maximum(x * (unique + i) + 1, jt.abs(x))
    return x


def chain_of_conditions(count, x, n, unique):
    for i in range(count):
        x = jt.cond(jt.read(n, i) > 0, lambda x: x * unique, lambda x: x + 1, x)
    return x


def compilation(program, counts, unit, *args):
    """A long program against a short one. A constant that is new each time defeats every cache."""
    numbers = itertools.count(2)

    def compile_and_run(size):
        return Call(lambda: jt.kernel(lambda *args: program(size, *args, float(next(numbers))))(*args))

    long, short = counts
    return Workload(compile_and_run(long), {f"{short} {unit}": compile_and_run(short)}, tolerance=None)


def stack_of_layers(count, x, layers, unique):
    layer = jt.kernel(lambda x, w: transformer_layer(x * unique, w))
    for w in layers[:count]:
        x = layer(x, w)
    return x


def pieces_at_running_offsets(count, x, sizes, unique):
    out, offset = jt.zeros((48 * 16, 64)), 0
    for n in range(count):
        piece = x[n, : jt.read(sizes, n)]
        out = jt.assemble(out, piece * unique, (offset, 0))
        offset = offset + piece.valid_shape[0]
    return out


def second_process():
    """Tracing and compiling, as a new process reports them, with JAX's cache warm and empty."""
    folder = tempfile.TemporaryDirectory()

    def call(cache):
        def run():
            settings = {"JAX_COMPILATION_CACHE_DIR": f"{folder.name}/{cache()}"}
            settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
            return float(
                subprocess.check_output([sys.executable, "-c", COMPILE_ONCE], env=os.environ | settings)
            )

        return SelfTimed(run)

    return Workload(call(lambda: "warm"), {"the first": call(itertools.count().__next__)}, tolerance=None)


ROWS = [
    Row("cost/a call to a tiny kernel", tiny_call, (), [within(2, "xla")]),
    *(
        Row(f"cost/100,000 sequential trips of {n}", sequential_loop, (100_000, n), [faster(1)])
        for n in (16, 128, 1024)
    ),
    *(
        Row(f"cost/100,000 recurrent steps of {n}", recurrent_cell, (100_000, n), [faster(1)])
        for n in (16, 64)
    ),
    Row(
        "cost/10,000 trips into 64 MB", trips_into_a_large_tensor, (10_000,), [within(1.2, "1/1024 the size")]
    ),
    Row(
        "cost/compiling 1,000 ops",
        compilation,
        (chain_of_ops, (1000, 100), "ops", uniform((8, 128))),
        [within(12, "100 ops")],
    ),
    Row(
        "cost/compiling 30 conditions",
        compilation,
        (chain_of_conditions, (30, 3), "conditions", uniform((8, 128)), jnp.arange(30) % 2),
        [within(12, "3 conditions")],
    ),
    Row(
        "cost/compiling 30 calls of a layer",
        lambda: compilation(stack_of_layers, (30, 1), "call", uniform((64, 128)), [layer_weights(128)] * 30),
        (),
        [within(2, "1 call")],
    ),
    Row(
        "cost/compiling 48 pieces at running offsets",
        compilation,
        (pieces_at_running_offsets, (48, 12), "pieces", uniform((48, 16, 64)), jnp.arange(48) % 17),
        [within(5, "12 pieces")],
    ),
    Row("cost/compiling in a second process", second_process, (), [within(0.2, "the first")]),
]
