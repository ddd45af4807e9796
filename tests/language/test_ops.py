"""The one rule: an op gives what NumPy gives on its operands' valid boxes."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import f64, padded, poisoned, uniform

import jtile as jt

SHAPE = (7, 37)
BOXES = [(7, 37), (5, 18), (1, 1), (7, 33)]
INDICES = np.array([3, 0, 40, -1, 3, 17], np.int32)


def logsumexp(x, axis):
    return np.log(np.exp(x).sum(axis, keepdims=True))


def take(x, indices, axis):
    inside = (indices >= 0) & (indices < x.shape[axis])
    return np.moveaxis(
        np.moveaxis(np.take(x, np.where(inside, indices, 0), axis), axis, -1) * inside, -1, axis
    )


def scatter(x, indices, add):
    out = x.copy()
    for place, index in enumerate(indices[: x.shape[1]]):
        if 0 <= index < x.shape[1]:
            out[:, index] = out[:, index] * add + 2 * x[:, place]
    return out


def assigned(x, index, value):
    out = x.copy()
    out[index] = value
    return out


def same(fn):
    """A case that reads the same in jtile and in NumPy."""
    return (lambda x: fn(jt, x)), (lambda x: fn(np, x))


CASES = {
    "arithmetic": same(lambda m, x: (x * 2 - 1) / (m.abs(x) + 1) + x**2),
    "broadcast": same(lambda m, x: x - m.max(x, 1, keepdims=True) + m.min(x, 0)),
    "where": same(lambda m, x: m.where((x > 0) & (x < 0.5), m.exp(x), -x)),
    "map": (lambda x: jt.map(lambda a, b: jnp.tanh(a) * b, x, x + 1), lambda x: np.tanh(x) * (x + 1)),
    "sum": same(lambda m, x: m.sum(x)),
    "prod": same(lambda m, x: m.prod(x + 1.5, 0)),
    "mean and var": same(lambda m, x: m.mean(x, 1) + m.var(x, 1)),
    "any and all": same(lambda m, x: m.any(x > 0.9, 1) ^ m.all(x > -0.9, 1)),
    "argmax": same(lambda m, x: m.argmax(x, 1) + 100 * m.argmin(x)),
    "cumsum": same(lambda m, x: m.cumsum(x, 1) + m.cumprod(x, 0)),
    "softmax": (
        lambda x: jt.softmax(x) + jt.log_softmax(x, 0),
        lambda x: np.exp(x - logsumexp(x, 1)) + x - logsumexp(x, 0),
    ),
    "logsumexp": (lambda x: jt.logsumexp(x, 1), lambda x: logsumexp(x, 1)[:, 0]),
    "matmul": same(lambda m, x: x @ x.T @ x),
    "matvec": same(lambda m, x: x[0] @ x.T),
    "sort": same(lambda m, x: m.sort(x) + m.argsort(x, 0)),
    "topk": (lambda x: jt.topk(x, 3)[0], lambda x: -np.sort(-x)[:, :3]),
    "axes": same(lambda m, x: m.squeeze(m.expand_dims(x, (0, 2)).transpose(3, 0, 1, 2), 1)),
    "flip": same(lambda m, x: m.flip(x, 1)),
    "concatenate": same(lambda m, x: m.concatenate([x, -x], 1)),
    "stack": same(lambda m, x: m.stack([x, x + 1], 1)),
    "pad": same(lambda m, x: m.pad(x, ((1, 2), (0, 3)), constant_values=5)),
    "triangles": same(lambda m, x: m.tril(x, 1) - 2 * m.triu(x, -1)),
    "take": (lambda x: jt.take(x, INDICES, 1, fill_value=0), lambda x: take(x, INDICES, 1)),
    "take rows": (lambda x: x[abs(INDICES)], lambda x: take(x, abs(INDICES), 0)),
    "scatter": (lambda x: jt.scatter(x, INDICES, 2 * x[:, :6], 1), lambda x: scatter(x, INDICES, False)),
    "scatter_add": (
        lambda x: jt.scatter_add(x, INDICES, 2 * x[:, :6], 1),
        lambda x: scatter(x, INDICES, True),
    ),
    "one_hot": (lambda x: jt.one_hot(jt.argmax(x, 1), 5), lambda x: np.argmax(x, 1)[:, None] == np.arange(5)),
    "slices": same(lambda m, x: x[1:-1, None, -5:]),
    "strides": same(lambda m, x: x[::2, 30:2:-3]),
    "last row": same(lambda m, x: x[-1, ...]),
    "set": (lambda x: x.at[1:4, -3:].set(9.0), lambda x: assigned(x, np.s_[1:4, -3:], 9)),
    "set strided": (
        lambda x: x.at[::-2, 1::3].set(x[::2, 1::3]),
        lambda x: assigned(x, np.s_[::-2, 1::3], x[::2, 1::3]),
    ),
    "add": (lambda x: x.at[0].add(x[-1]), lambda x: assigned(x, 0, x[0] + x[-1])),
}


@pytest.mark.parametrize("name", CASES)
def test_op_matches_numpy_on_the_box(kernel, backend, name):
    op, reference = CASES[name]

    @kernel
    def run(x, rows, columns):
        # The reference back end ignores tiles; between them, the other two cover tiled and untiled.
        with jt.tiles(vec=(4, 16), cube=(4, 16, 16)) if backend == "interpret" else jt.tiles():
            result = op(jt.view(x, SHAPE, (0, 0), valid=(rows, columns)))
        return result, result.valid_shape

    x = uniform(SHAPE)
    for box in BOXES:
        result, extents = run(poisoned(x, box), *box)
        expected = reference(f64(x[: box[0], : box[1]]))
        assert tuple(map(int, extents)) == np.shape(expected)
        np.testing.assert_allclose(f64(result), padded(expected, result.shape), rtol=2e-5, atol=2e-5)


def test_arange_does_not_wrap_beyond_the_default_integer():
    for dtype in (np.float32, np.uint32):
        assert jt.arange(0, 2**32, 2**30, dtype).tolist() == list(range(0, 2**32, 2**30))
    with pytest.raises(jt.DTypeError, match="reaches 3221225472"):
        jt.arange(0, 2**32, 2**30)
