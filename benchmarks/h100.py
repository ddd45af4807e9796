"""The rows for an H100: `python -m benchmarks.h100 [FILTER]`. The peer "copy" moves a row's least traffic."""

import dataclasses
import sys

import jax
import jax.numpy as jnp

from benchmarks.__main__ import run
from benchmarks.goals import Goal, faster, within
from benchmarks.harness import Row, Workload, uniform, xla
from benchmarks.rows import attention, gate, matmul

NEAR_COPY = within(1.18, "copy")  # 85% of its bandwidth


def beside_a_copy(build, *args):
    """The CPU's floor means nothing here. A copy reads half of the bytes, and writes the other half."""
    workload = build(*args)
    peers = {
        "xla": workload.peers["xla"],
        "copy": xla(jnp.negative, jnp.ones(workload.bytes // 8, "float32")),
    }
    return dataclasses.replace(workload, peers=peers, bytes=0, flops=0)


def nsa(tokens, training):
    """With 64 heads of 128 in 4 groups. The peer takes one group at a time."""
    rows = attention.CONFIG.compressed_rows(tokens), tokens, tokens
    branches = [
        tuple(attention.random(1, n, 4, 128, seed=seed) for seed in (i, i + 3)) for i, n in enumerate(rows)
    ]
    q, gates = attention.random(1, tokens, 64, 128), uniform((1, tokens, 64, 3), "bfloat16")

    def by_groups(*arguments):
        groups = [jax.tree.map(lambda x, g=g: jnp.split(x, 4, 2)[g], arguments) for g in range(4)]
        return jnp.concatenate([attention.peers.nsa_prefill(*group) for group in groups], 2)

    functions, arguments = (attention.nsa.attention, by_groups), (q, *branches, gates)
    if training:
        functions, arguments = map(attention.with_gradients, functions), (q, *arguments)
    ours, theirs = (xla(function, *arguments) for function in functions)
    return Workload(ours, {"xla": theirs}, attention.TOLERANCE)


def under(milliseconds):
    return Goal(f"≤{milliseconds:g} ms", lambda result: result.seconds * 1e3, milliseconds, at_most=True)


def bound_by_memory(name, *args, over_xla=1):
    return Row(name, beside_a_copy, args, [NEAR_COPY, faster(over_xla, "xla")])


ROWS = [
    bound_by_memory("gate 16x1 bfloat16", gate.gate, 16, 1, "bfloat16", "plain", 7168),
    bound_by_memory("gate 32x2 float16", gate.gate, 32, 2, "float16", "plain", 7168),
    bound_by_memory("bmm 64x1x576x4096 bfloat16", matmul.batched, 64, 1, 576, 4096, "bfloat16"),
    bound_by_memory("bmm 64x16x576x4096 float16 T=b", matmul.batched, 64, 16, 576, 4096, "float16", "b"),
    bound_by_memory("paged decode 128 x 8k", attention.paged_decode, 128, 8192, 32, 4, 128, 64, over_xla=3),
    Row("nsa forward 64k", nsa, (65536, False), [faster(2), under(34.2)]),
    Row("nsa forward and backward 64k", nsa, (65536, True), [faster(2), under(34.2 + 73.7)]),
]

if __name__ == "__main__":
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    chosen = [row for row in ROWS if "".join(sys.argv[1:2]) in row.name]
    sys.exit(1 if run(chosen, [])["failures"] else 0)
