"""One or two ops of each family against `jax.numpy`, at a small and a large size."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np

import jtile as jt
from benchmarks.goals import faster
from benchmarks.harness import Call, Row, Workload, uniform, xla

# JAX under jtile's names, so that each op is written once for both.
JAX = types.SimpleNamespace(
    **{**vars(jax.nn), **vars(jnp)},
    erf=jax.lax.erf,
    topk=jax.lax.top_k,
    map=lambda function, x: function(x),
)

# Each takes the library, two float32 matrices, and a matrix of column numbers.
OPS = {
    "add": lambda lib, x, y, columns: x + y,
    "broadcast": lambda lib, x, y, columns: x * y[:1] + y[:, :1],
    "where": lambda lib, x, y, columns: lib.where(x > y, x, 0.5 * y),
    "cast": lambda lib, x, y, columns: x.astype("bfloat16"),
    "integers": lambda lib, x, y, columns: (columns * 3 + 1) % 7,
    "exp": lambda lib, x, y, columns: lib.exp(x),
    "log": lambda lib, x, y, columns: lib.log(x + 2),
    "tanh": lambda lib, x, y, columns: lib.tanh(x),
    "sigmoid": lambda lib, x, y, columns: lib.sigmoid(x),
    "gelu": lambda lib, x, y, columns: lib.gelu(x),
    "erf": lambda lib, x, y, columns: lib.erf(x),
    "sin": lambda lib, x, y, columns: lib.sin(x),
    "power": lambda lib, x, y, columns: (x + 2) ** y,
    "map lgamma": lambda lib, x, y, columns: lib.map(jax.lax.lgamma, x + 4),
    "sum of rows": lambda lib, x, y, columns: lib.sum(x, -1),
    "sum of columns": lambda lib, x, y, columns: lib.sum(x, 0),
    "sum of all": lambda lib, x, y, columns: lib.sum(x * x),
    "max": lambda lib, x, y, columns: lib.max(x, -1),
    "argmax": lambda lib, x, y, columns: lib.argmax(x, -1),
    "var": lambda lib, x, y, columns: lib.var(x, -1),
    "softmax": lambda lib, x, y, columns: lib.softmax(x, -1),
    "logsumexp": lambda lib, x, y, columns: lib.logsumexp(x, -1),
    "cumsum of rows": lambda lib, x, y, columns: lib.cumsum(x, -1),
    "cumsum of columns": lambda lib, x, y, columns: lib.cumsum(x, 0),
    "topk": lambda lib, x, y, columns: lib.topk(x, 8),
    "sort": lambda lib, x, y, columns: lib.sort(x[: x.shape[0] // 16]),
    "transpose": lambda lib, x, y, columns: x.T,
    "concatenate": lambda lib, x, y, columns: lib.concatenate([x, y], 1),
    "pad": lambda lib, x, y, columns: lib.pad(x, ((1, 2), (3, 4))),
    "tril": lambda lib, x, y, columns: lib.tril(x),
    "take": lambda lib, x, y, columns: lib.take(x, columns[0] % x.shape[0], 0),
    "take_along_axis": lambda lib, x, y, columns: lib.take_along_axis(x, columns, 1),
    "one_hot": lambda lib, x, y, columns: lib.one_hot(columns[0], x.shape[1]),
    "matmul": lambda lib, x, y, columns: x[:64] @ y.T,
}


@functools.lru_cache(maxsize=1)
def inputs(shape):
    columns = np.random.default_rng(0).integers(0, shape[1], shape, np.int32)
    return uniform(shape), uniform(shape, seed=1), jnp.asarray(columns)


def sweep(op, shape):
    kernel = jt.kernel(functools.partial(op, jt))
    return Workload(Call(kernel, *inputs(shape)), {"xla": xla(functools.partial(op, JAX), *inputs(shape))})


ROWS = [
    Row(f"op/{size} {name}", sweep, (op, shape), [faster(0.9)])
    for size, shape in (("small", (64, 128)), ("large", (1024, 2048)))
    for name, op in OPS.items()
]
