"""Ordinary Pallas kernels, compiled by `jt.pallas_call` and run by Pallas's interpreter."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import jtile as jt
from benchmarks.goals import faster
from benchmarks.harness import Row, Workload, uniform, xla


def against_the_interpreter(kernel, in_jax, *args, **options):
    options["out_shape"] = jax.eval_shape(in_jax, *args)
    peers = {
        "interpreter": xla(pl.pallas_call(kernel, interpret=True, **options), *args),
        "xla": xla(in_jax, *args),
    }
    return Workload(xla(jt.pallas_call(kernel, **options), *args), peers)


def softmax(rows, width):
    def kernel(x, out):
        e = jnp.exp(x[...] - x[...].max(-1, keepdims=True))
        out[...] = e / e.sum(-1, keepdims=True)

    block = pl.BlockSpec((8, width), lambda i: (i, 0))
    options = dict(grid=(rows // 8,), in_specs=[block], out_specs=block)
    return against_the_interpreter(kernel, jax.nn.softmax, uniform((rows, width)), **options)


def matmul(size, side):
    def kernel(a, b, out):
        @pl.when(pl.program_id(2) == 0)
        def start():
            out[...] = jnp.zeros_like(out)

        out[...] += a[...] @ b[...]

    return against_the_interpreter(
        kernel,
        jnp.matmul,
        uniform((size, size)),
        uniform((size, size), seed=1),
        grid=(size // side,) * 3,
        in_specs=[
            pl.BlockSpec((side, side), lambda i, j, k: (i, k)),
            pl.BlockSpec((side, side), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((side, side), lambda i, j, k: (i, j)),
    )


ROWS = [
    Row("pallas/softmax 512x2048", softmax, (512, 2048), [faster(2, "interpreter")]),
    Row("pallas/matmul 1024^3 in blocks of 128", matmul, (1024, 128), [faster(2, "interpreter")]),
]
