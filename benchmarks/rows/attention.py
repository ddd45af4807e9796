"""Dense attention, paged decoding and Native Sparse Attention, all in bfloat16."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attention_peers as peers
from benchmarks import pytorch
from benchmarks.goals import faster, first_call_under
from benchmarks.harness import Call, Row, Workload, size_of, uniform, xla
from jtile import nn, nsa

CONFIG = nsa.Config()
HEADS, D, DV = 16, 192, 128  # of NSA's one group
PAGE = 64
TOLERANCE = 2e-2  # rounding settles a few near ties between blocks differently


def random(*shape, seed=0):
    return uniform(shape, "bfloat16", 2.0, seed)


def cache(lengths, capacity, groups, width, v_width, page=PAGE, seed=0):
    """Just the pages that `lengths` need, shuffled."""
    used = np.arange(0, capacity, page) < lengths[:, None]
    table = np.full(used.shape, -1, np.int32)
    table[used] = np.random.default_rng(seed).permutation(used.sum())
    k, v = (
        random(int(used.sum()), page, groups, n, seed=2 * seed + i) for i, n in enumerate((width, v_width))
    )
    return nn.Paged(k, v, jnp.asarray(table))


def causal(tokens, heads, width):
    arrays = [random(1, tokens, heads, width, seed=seed) for seed in range(3)]
    return Workload(
        Call(functools.partial(nn.attention, causal=True), *arrays),
        {"xla": xla(peers.causal, *arrays), **pytorch.peer(peers.causal_in_torch, *arrays)},
        TOLERANCE,
        flops=2 * heads * tokens * tokens * width,
        dtype="bfloat16",
    )


def paged_decode(batch, capacity, heads, groups, width, page):
    lengths = np.random.default_rng(0).integers(1, capacity + 1, batch, np.int32)
    q, pages = random(batch, 1, heads, width), cache(lengths, capacity, groups, width, width, page)
    arguments = q, pages, jnp.asarray(lengths)
    in_torch = pytorch.peer(peers.paged_in_torch, *jax.tree.leaves(arguments))
    return Workload(
        Call(nn.paged_attention, *arguments),
        {"xla": xla(peers.paged, *arguments), **in_torch},
        TOLERANCE,
        bytes=int(lengths.sum()) * groups * width * 4,
        flops=int(lengths.sum()) * heads * width * 4,
        dtype="bfloat16",
    )


def keys_seen(lengths):
    """By NSA's three branches together, summed over queries that have `lengths` tokens."""
    skipped = np.maximum(-(-lengths // CONFIG.select_block) - CONFIG.select_count, 0) * CONFIG.select_block
    return int(
        np.sum(CONFIG.compressed_rows(lengths) + lengths - skipped + np.minimum(lengths, CONFIG.window))
    )


def decode_arguments(batch, context, new=1):
    """The window branch reads the selected branch's cache, which halves the memory that they take."""
    lengths = context - np.random.default_rng(0).integers(0, context // 64, batch, np.int32)
    compressed = cache(CONFIG.compressed_rows(lengths), context // CONFIG.stride, 1, D, DV)
    tokens = cache(lengths, context, 1, D, DV, seed=1)
    return (
        random(batch, new, HEADS, D),
        compressed,
        tokens,
        tokens,
        random(batch, new, HEADS, 3),
        jnp.asarray(lengths),
    )


def nsa_decode(batch, context):
    arguments = decode_arguments(batch, context)
    q, _, tokens, _, _, lengths = arguments
    keys = keys_seen(np.asarray(lengths))
    return Workload(
        Call(nsa.decode, *arguments),
        {
            "xla": xla(peers.nsa_decode, *arguments),
            "dense jtile": Call(nn.paged_attention, q, tokens, lengths),
        },
        TOLERANCE,
        bytes=keys * (D + DV) * 2,
        flops=keys * HEADS * (D + DV) * 2,
        dtype="bfloat16",
    )


def prefill_arguments(tokens):
    rows = CONFIG.compressed_rows(tokens), tokens, tokens
    branches = [(random(1, n, 1, D, seed=i), random(1, n, 1, DV, seed=i)) for i, n in enumerate(rows)]
    return random(1, tokens, HEADS, D), *branches, random(1, tokens, HEADS, 3)


def with_gradients(function):
    def both(d_out, *arguments):
        out, pull = jax.vjp(function, *arguments)
        return out, pull(d_out)

    return both


def nsa_prefill(tokens, training=False):
    arguments, ours, theirs, width = prefill_arguments(tokens), nsa.attention, peers.nsa_prefill, D + DV
    if training:
        arguments = random(1, tokens, HEADS, DV), *arguments
        ours, theirs, width = jax.jit(with_gradients(ours)), with_gradients(theirs), 4 * D + 3 * DV
    return Workload(
        Call(ours, *arguments),
        {"xla": xla(theirs, *arguments)},
        TOLERANCE,
        bytes=size_of(*jax.tree.leaves(arguments)),
        flops=keys_seen(np.arange(tokens) + 1) * HEADS * width * 2,
        dtype="bfloat16",
    )


ROWS = [
    Row("attention causal 2048, 8 heads of 128", causal, (2048, 8, 128), [faster(3), first_call_under(1)]),
    Row("attention causal 1931, 6 heads of 80", causal, (1931, 6, 80)),
    Row("paged decode 16 x 8k, 32/4 heads", paged_decode, (16, 8192, 32, 4, 128, PAGE), [faster(8)]),
    Row("paged decode 16 x 8k, pages of 16", paged_decode, (16, 8192, 32, 4, 128, 16)),
    Row("nsa decode 8 x 64k", nsa_decode, (8, 65536), [faster(4, "xla"), faster(8, "dense jtile")]),
    Row("nsa decode 1 x 64k", nsa_decode, (1, 65536)),
    Row("nsa prefill 4k", nsa_prefill, (4096,), [faster(2.5), first_call_under(5)]),
    Row("nsa prefill 4k, value and gradient", nsa_prefill, (4096, True), [faster(3)]),
]
