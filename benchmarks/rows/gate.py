"""The gate score of Native Sparse Attention: two matmuls with large weights and few rows."""

import functools

import jax
import jax.numpy as jnp

import jtile as jt
from benchmarks import pytorch
from benchmarks.goals import Mean, faster, first_call_under, near_floor, temporaries_under
from benchmarks.harness import Call, Row, Workload, size_of, uniform, xla
from jtile import nsa

HEADS = 128


def gate_score_in_jax(x, w1, w2):
    hidden = jax.nn.sigmoid(jnp.dot(x.reshape(-1, x.shape[-1]), w1, preferred_element_type=jnp.float32))
    y = jnp.dot(hidden.astype(x.dtype), w2, preferred_element_type=jnp.float32)
    return y.reshape(*x.shape[:2], 3, -1).swapaxes(-1, -2)


def gate_score_in_torch(torch, x, w1, w2):
    x = x.flatten(0, 1)
    first, second = (pytorch.linear(torch, w, len(x)) for w in (w1, w2))
    return lambda: second(first(x).sigmoid_()).unflatten(-1, (3, -1)).mT.contiguous()


@functools.lru_cache(maxsize=2)
def weights(width, dtype):
    return uniform((width, 4 * width), dtype, 0.1), uniform((4 * width, 3 * HEADS), dtype, 0.1)


def gate(batch, tokens, dtype, layout, width):
    x, plain = uniform((batch, tokens, width), dtype, 0.1), weights(width, dtype)
    ours = plain if layout == "plain" else [jt.pack(w, layout) for w in plain]
    peers = {"xla": xla(gate_score_in_jax, x, *plain)}
    if dtype != "float16" or batch * tokens <= 4:  # with more float16 rows PyTorch can take minutes
        peers |= pytorch.peer(gate_score_in_torch, x, *plain)
    flops = 2 * batch * tokens * sum(w.size for w in plain)
    return Workload(Call(nsa.gate_score, x, *ours), peers, 1e-3, size_of(x, *plain), flops, dtype)


def row(group, batch, tokens, dtype, layout="plain", width=7168):
    goals = [near_floor(1.25), first_call_under(1), temporaries_under(32)]
    if batch * tokens <= 32 and (dtype, layout) == ("float16", "plain"):
        goals.insert(0, faster(4, "xla"))
    if batch * tokens <= 32 and (dtype, layout) == ("bfloat16", "native"):
        goals[:0] = faster(1.7, "xla"), faster(1.2, "torch")
    name = f"gate/{group} {batch}x{tokens} h={width} {dtype} {layout}"
    return Row(name, gate, (batch, tokens, dtype, layout, width), goals)


CASES = [
    row("case", 16, 1, "float16"),
    row("case", 16, 1, "bfloat16"),
    row("case", 32, 1, "float16"),
    row("case", 32, 2, "float16"),
    row("case", 24, 1, "float16"),
    row("case", 48, 2, "float16"),
    row("case", 32, 2, "bfloat16", "nz"),
    row("case", 48, 1, "float16", "nz"),
]
ROWS = [
    *CASES,
    *(row("packed", rows, 1, "bfloat16", "native") for rows in (1, 16, 32, 100)),
    *(row("packed", rows, 1, "float16", "native") for rows in (16, 32)),
    *(row("rows", rows, 1, dtype) for dtype in ("float16", "bfloat16") for rows in (1, 7, 100)),
    row("odd", 13, 1, "float16", width=5003),
    row("odd", 29, 1, "bfloat16", width=5003),
    row("odd", 29, 1, "bfloat16", "native", width=5003),
    row("odd", 19, 3, "float32", width=3001),
]
MEANS = [Mean("gate/case, geometric mean", [case.name for case in CASES], faster(3, "xla"))]
