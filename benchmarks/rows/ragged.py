"""Row-wise kernels: a softmax over run-time lengths, and a top-k."""

import jax
import jax.numpy as jnp
import numpy as np

import jtile as jt
from benchmarks import pytorch
from benchmarks.goals import faster, first_call_under, within
from benchmarks.harness import Call, Row, Workload, uniform, xla


@jt.kernel
def ragged_softmax(x, lengths):
    rows, width = x.shape

    def row(i, out):
        v = jt.view(x, (1, width), (i, 0), valid=(1, jt.read(lengths, i)))
        e = jt.exp(v - jt.max(v, -1, keepdims=True))
        return jt.assemble(out, e / jt.sum(e, -1, keepdims=True), (i, 0))

    return jt.loop(0, rows, row, jt.zeros(x.shape, x.dtype))


@jt.kernel
def ragged_logsumexp(x, lengths):
    def row(i, out):
        v = jt.view(x, (1, x.shape[1]), (i, 0), valid=(1, jt.read(lengths, i)))
        return jt.assemble(out, jt.logsumexp(v, -1, keepdims=True), (i, 0))

    return jt.loop(0, x.shape[0], row, jt.zeros((x.shape[0], 1), x.dtype))


def softmax_in_jax(x, lengths):
    return jax.nn.softmax(jnp.where(jnp.arange(x.shape[1]) < lengths[:, None], x, -jnp.inf))


def softmax_in_torch(torch, x, lengths):
    return lambda: torch.where(torch.arange(x.shape[1]) < lengths[:, None], x, -torch.inf).softmax(-1)


def softmax(rows, width):
    x = uniform((rows, width), size=4)
    lengths = jnp.asarray(np.random.default_rng(0).integers(1, width + 1, rows), jnp.int32)
    peers = {"xla": xla(softmax_in_jax, x, lengths), **pytorch.peer(softmax_in_torch, x, lengths)}
    return Workload(Call(ragged_softmax, x, lengths), peers, bytes=x.nbytes + 4 * int(lengths.sum()))


def top(k, rows, width):
    x = uniform((rows, width))
    peers = {
        "xla": xla(lambda x: jax.lax.top_k(x, k), x),
        **pytorch.peer(lambda torch, x: lambda: x.topk(k), x),
    }
    return Workload(Call(jt.kernel(lambda x: jt.topk(x, k)), x), peers, bytes=x.nbytes)


def tenth_of_the_length(rows, width):
    x = uniform((rows, width))
    short, full = (Call(ragged_logsumexp, x, jnp.full(rows, n, jnp.int32)) for n in (width // 10, width))
    return Workload(short, {"the full length": full}, tolerance=None)


ROWS = [
    Row("softmax ragged 1024x2048", softmax, (1024, 2048), [faster(2), first_call_under(1)]),
    Row("softmax ragged 1009x1999", softmax, (1009, 1999), [faster(2)]),
    Row("top-13 of 256x1024", top, (13, 256, 1024), [faster(2), first_call_under(1)]),
    Row("top-7 of 251x1021", top, (7, 251, 1021), [faster(2)]),
    Row(
        "cost/a tenth of the valid length", tenth_of_the_length, (512, 8192), [within(0.2, "the full length")]
    ),
]
