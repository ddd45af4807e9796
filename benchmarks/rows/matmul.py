"""Thin batched matmuls and large square ones, with no hints."""

import jax.numpy as jnp

import jtile as jt
from benchmarks import pytorch
from benchmarks.goals import Mean, faster, first_call_under
from benchmarks.harness import Call, Row, Workload, size_of, uniform, xla


def batched(batch, m, k, n, dtype, transposed="", nz=""):
    """`transposed` and `nz` name the operands, "a" and "b", that are stored that way."""
    flip_a, flip_b = "a" in transposed, "b" in transposed
    a = uniform((batch, k, m) if flip_a else (batch, m, k), dtype)
    b = uniform((batch, n, k) if flip_b else (batch, k, n), dtype, seed=1)
    formula = f"{'zkm' if flip_a else 'zmk'},{'znk' if flip_b else 'zkn'}->zmn"
    peers = {
        "xla": xla(lambda a, b: jnp.einsum(formula, a, b, preferred_element_type=jnp.float32), a, b),
        "xla via float32": xla(
            lambda a, b: jnp.einsum(formula, a.astype("float32"), b.astype("float32")), a, b
        ),
        **pytorch.peer(lambda torch, a, b: lambda: (a.mT if flip_a else a) @ (b.mT if flip_b else b), a, b),
    }
    kernel = jt.kernel(lambda a, b: jt.matmul(a, b, transpose_a=flip_a, transpose_b=flip_b))
    ours = Call(kernel, *(jt.pack(x, "nz") if name in nz else x for name, x in (("a", a), ("b", b))))
    return Workload(ours, peers, bytes=size_of(a, b), flops=2 * batch * m * k * n, dtype=dtype)


def square(size, dtype):
    a, b = uniform((size, size), dtype), uniform((size, size), dtype, seed=1)
    peers = {"xla": xla(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.float32), a, b)}
    if dtype != "float16":  # in which PyTorch can take minutes
        peers |= pytorch.peer(lambda torch, a, b: lambda: a @ b, a, b)
    return Workload(Call(jt.kernel(jt.matmul), a, b), peers, flops=2 * size**3, dtype=dtype)


def batched_row(group, batch, m, k, n, dtype, transposed="", nz=""):
    storage = "".join(f" {how}={which}" for how, which in (("T", transposed), ("nz", nz)) if which)
    name = f"bmm/{group} {batch}x{m}x{k}x{n} {dtype}{storage}"
    return Row(name, batched, (batch, m, k, n, dtype, transposed, nz), [faster(1), first_call_under(1)])


CASES = [
    batched_row("case", 3, 2, 576, 4096, "float16", "b"),
    batched_row("case", 4, 96, 128, 256, "float16", "b", nz="b"),
    batched_row("case", 6, 1, 576, 4096, "bfloat16"),
    batched_row("case", 3, 2, 576, 4096, "float16", "ab"),
    batched_row("case", 3, 128, 256, 512, "float16", "ab", nz="a"),
]
ROWS = [
    *CASES,
    batched_row("odd", 5, 3, 571, 4099, "float16", "b"),
    batched_row("odd", 7, 97, 131, 251, "bfloat16"),
    batched_row("odd", 37, 61, 67, 59, "float32"),
    *(
        Row(f"matmul {size}^3 {dtype}", square, (size, dtype), [faster(goal)])
        for size in (2048, 1021)
        for dtype, goal in (("float32", 0.9), ("bfloat16", 0.9), ("float16", 1.8))
    ),
]
MEANS = [Mean("bmm/case, geometric mean", [case.name for case in CASES], faster(2))]
