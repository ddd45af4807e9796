"""Each mistake raises a `jt.Error` that gives the offending values and the user's line."""

import jax.numpy as jnp
import numpy as np
import pytest

import jtile as jt

X = np.ones((4, 6), np.float32)


def escapes(x, n):
    kept = []
    jt.loop(0, n, lambda i, c: kept.append(c + 1) or c, x)
    return kept[0] * 2


def index_escapes(x, n):
    kept = []
    jt.loop(0, n, lambda i, c: kept.append(i) or c, x)
    return x[kept[0]]


MISTAKES = {
    "broadcast": (jt.ShapeError, r"\(4, 6\) and \(6, 4\)", lambda x, n: x + x.T),
    "contraction": (jt.ShapeError, r"\(4, 6\) and \(4, 6\)", lambda x, n: x @ x),
    "view rank": (jt.ShapeError, r"rank 2, but offsets is \(0,\)", lambda x, n: jt.view(x, (2, 2), (0,))),
    "assemble rank": (jt.ShapeError, r"rank 2.*\(6,\)", lambda x, n: jt.assemble(x, x[0], (0, 0))),
    "axis": (jt.ShapeError, "axis 2 is out of range for rank 2", lambda x, n: jt.sum(x, 2)),
    "reshape size": (jt.ShapeError, r"\(4, 6\) to \(5, 5\)", lambda x, n: x.reshape(5, 5)),
    "ragged reshape": (jt.BoxError, "jt.fill", lambda x, n: x[:, :n].reshape(24)),
    "too many indices": (jt.ShapeError, "3 indices", lambda x, n: x[0, 0, 0]),
    "read of floats": (jt.DTypeError, "float32", lambda x, n: jt.read(x, 0, 0)),
    "float offset": (jt.DTypeError, "an offset must be an int", lambda x, n: jt.view(x, (1, 1), (0.5, 0))),
    "bitwise floats": (jt.DTypeError, "float32", lambda x, n: x & x),
    "complex": (jt.DTypeError, "complex64", lambda x, n: x.astype(np.complex64)),
    "no common type": (
        jt.DTypeError,
        "float8_e4m3fn and float32",
        lambda x, n: x.astype(jnp.float8_e4m3fn) @ x.T,
    ),
    "if": (jt.TraceError, "jt.cond", lambda x, n: x if n > 0 else -x),
    "range": (jt.TraceError, "jt.loop", lambda x, n: [x for _ in range(n)]),
    "run-time shape": (jt.TraceError, "must be static", lambda x, n: jt.zeros((n, 2))),
    "numpy on a tensor": (jt.TraceError, "jt.map", lambda x, n: np.asarray(x)),
    "jnp on a tensor": (jt.TraceError, "jt.map", lambda x, n: jnp.exp(x)),
    "free symbol": (jt.TraceError, "'a'.*pass an int", lambda x, n: x[jt.symbol("a")]),
    "escaped tensor": (jt.TraceError, "escaped", escapes),
    "escaped index": (jt.TraceError, "escaped", index_escapes),
    "straddles zero": (jt.BoxError, r"n - 511.*jt\.maximum", lambda x, n: jt.view(x, (2, 6), (n - 511, 0))),
    "not elementwise": (
        jt.UnsupportedError,
        "elementwise",
        lambda x, n: jt.map(lambda v: jnp.full(3, v).sum(), x),
    ),
    "zero step": (jt.ArgumentError, "step", lambda x, n: jt.loop(0, n, lambda i, c: c, x, step=0)),
    "carry shape": (jt.ShapeError, r"\(4, 6\) and \(6, 4\)", lambda x, n: jt.loop(0, n, lambda i, c: c.T, x)),
    "carry type": (jt.DTypeError, "float32 and bool", lambda x, n: jt.loop(0, n, lambda i, c: c > 0, x)),
    "carry tree": (jt.ShapeError, "must return its carry", lambda x, n: jt.loop(0, n, lambda i, c: None, x)),
    "branch shapes": (
        jt.ShapeError,
        r"\(4, 6\) and \(6,\)",
        lambda x, n: jt.cond(n, lambda: x, lambda: x[0]),
    ),
    "false parallel": (
        jt.ArgumentError,
        "parallel=True",
        lambda x, n: jt.loop(0, n, lambda i, c: c * c, x, parallel=True),
    ),
    "not an index": (jt.DTypeError, "is_loop_end", lambda x, n: jt.is_loop_end(n)),
    "zero tile": (jt.ArgumentError, "positive.*0", lambda x, n: jt.tiles(vec=(0, 4))),
    "cube levels": (jt.ArgumentError, r"\(32, 48\)", lambda x, n: jt.tiles(cube=(8, (32, 48), 8))),
    "layout": (jt.ArgumentError, "'zn'", lambda x, n: jt.pack(x, "zn")),
    "packed data": (jt.ShapeError, "packed as 'nz'", lambda x, n: x @ jt.Packed(x, "nz", (6, 4))),
    "stop from the end": (jt.BoxError, "-n.*valid_shape", lambda x, n: x[:-n]),
    "index from the end": (jt.BoxError, "counts from the end", lambda x, n: x[-n - 1]),
    "unknown keyword": (jt.ArgumentError, r"sum\(x, axis=None.*'where'", lambda x, n: jt.sum(x, where=x > 0)),
    "indexed NumPy array": (jt.TraceError, "jt.asarray", lambda x, n: X[n]),
    "indexed JAX array": (jt.TraceError, "jt.asarray", lambda x, n: jnp.asarray(X)[n]),
    "list of tensors": (jt.DTypeError, "jt.stack", lambda x, n: jt.asarray([x, x])),
    "uneven lists": (jt.DTypeError, "equally long", lambda x, n: jt.asarray([[1], [2, 3]])),
    "wide list": (jt.DTypeError, "1099511627776", lambda x, n: jt.asarray([2**40])),
    "stack": (jt.ShapeError, r"stack.*\(4, 6\), \(6,\)", lambda x, n: jt.stack([x, x[0]])),
    "int as bool": (jt.DTypeError, "differ in type", lambda x, n: jt.cond(n, lambda: x[0, 0] > 0, lambda: 7)),
    "wide carry": (
        jt.DTypeError,
        "Scalar and int8",
        lambda x, n: jt.loop(0, n, lambda i, c: x[i, 0].astype(np.int8), 300),
    ),
    "map's closure": (jt.DTypeError, "further operands", lambda x, n: jt.map(lambda v: v * n, x)),
    "run-time arange": (jt.TraceError, "arange's length must be static", lambda x, n: jt.arange(n)),
    "assignment": (jt.DTypeError, r"\.at\[index\]\.set", lambda x, n: x.__setitem__(0, 1)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    kind, message, fn = MISTAKES[name]
    with pytest.raises(kind, match=message) as caught:
        jt.kernel(fn)(X, 2)
    assert caught.value.line.file == __file__
    assert f"{__file__}:{caught.value.line.number}" in str(caught.value)


def test_the_line_is_that_of_the_op():
    with pytest.raises(jt.TraceError, match=r"return kept\[0\] \* 2"):
        jt.kernel(escapes)(X, 2)


@pytest.mark.parametrize(
    "offset",
    [
        lambda n, i: jt.maximum(n - 511, 0),
        lambda n, i: n - 1 - i,
        lambda n, i: n // 4 * 4 + n % 4,
        lambda n, i: n * n,
        lambda n, i: jt.where(n > 3, n, -1),
    ],
)
def test_offsets_that_cannot_straddle_zero_are_accepted(offset):
    def run(x, n):
        return jt.loop(0, n, lambda i, c: c + jt.sum(jt.view(x, (2, 6), (offset(n, i), 0))), 0.0)

    assert jt.kernel(run).trace(X, 2).jaxpr.outvars[0].aval.shape == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.kernel(lambda x: x, backend="tpu"), "'tpu'"),
        (lambda: jt.kernel(lambda x: x, static_argnames="y"), "'y'"),
        (lambda: jt.kernel(lambda x: x)("text"), "'x'.*'text'"),
        (lambda: jt.kernel(lambda x: x)(2**40), "does not fit in int32"),
        (lambda: jt.kernel(lambda x: x)(X, X), "too many"),
        (lambda: jt.kernel(lambda x: "text")(X), "str 'text'"),
        (lambda: jt.kernel(lambda x: x, static_argnames="x")([1]), "hashable"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(jt.Error, match=message):
        call()
