"""An op's inferred valid shape is the shape that NumPy gives on its operands' valid boxes."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jtile as jt


def common(a, b):
    """Two boxes, cut to what they share."""
    box = tuple(map(slice, np.minimum(a.shape, b.shape)))
    return a[box], b[box]


def same(fn):
    return (lambda a, b: fn(jt, a)), (lambda a, b: fn(np, a))


def convolved(a, padding, taps, stride):
    padded = np.pad(a, padding)
    fits = [len(range(0, n - taps + 1, stride)) for n in padded.shape]
    return np.zeros((1, 2, *fits))


def conv2d(a, **options):
    return jt.conv2d(a[None, None], jt.ones((2, 1, 2, 2)), **options)


# Each takes two matrices of one static shape, with independent boxes.
OPS = {
    "elementwise": (lambda a, b: jt.exp(a) * b, lambda a, b: np.multiply(*common(a, b))),
    "where": (lambda a, b: jt.where(a > 0, b, 1.0), lambda a, b: common(a, b)[0]),
    "where on a scalar": (
        lambda a, b: jt.where(a.valid_shape[0] > 1, a, b),
        lambda a, b: a if len(a) > 1 else b,
    ),
    "broadcast": (lambda a, b: a + b[:1], lambda a, b: a[: len(a) * len(b), : b.shape[1]]),
    "broadcast_to": same(lambda m, a: m.broadcast_to(a, (3, *a.shape))),
    "sum": same(lambda m, a: m.sum(a, 0)),
    "sum, keeping axes": same(lambda m, a: m.sum(a, 1, keepdims=True)),
    "argmax": (lambda a, b: jt.argmax(a, 1), lambda a, b: a.sum(1)),
    "cumsum": same(lambda m, a: m.cumsum(a, 1)),
    "softmax": (lambda a, b: jt.softmax(a), lambda a, b: a),
    "matmul": (lambda a, b: a @ b.T, lambda a, b: np.zeros((len(a), len(b)))),
    "matmul, transposed": (
        lambda a, b: jt.matmul(a, b, transpose_a=True),
        lambda a, b: a[: len(b)].T @ b[: len(a)],
    ),
    "conv2d": (lambda a, b: conv2d(a, padding=1), lambda a, b: convolved(a, 1, 2, 1)),
    "conv2d, strided": (lambda a, b: conv2d(a, stride=2), lambda a, b: convolved(a, 0, 2, 2)),
    "conv2d, same": (lambda a, b: conv2d(a, stride=2, padding="same")[0, 0], lambda a, b: a[::2, ::2]),
    "topk": (lambda a, b: jt.topk(a, 2, 0)[1], lambda a, b: np.argsort(a, 0)[:2]),
    "sort": same(lambda m, a: m.sort(a)),
    "transpose": same(lambda m, a: m.expand_dims(a, 1).transpose(2, 0, 1)),
    "reshape": (lambda a, b: a[:, :1].reshape(1, -1, 1), lambda a, b: a[None, :, :1]),
    "flip": same(lambda m, a: m.flip(a, 0)),
    "concatenate": (
        lambda a, b: jt.concatenate([a, b, a]),
        lambda a, b: np.concatenate([x[:, : common(a, b)[0].shape[1]] for x in (a, b, a)]),
    ),
    "stack": (lambda a, b: jt.stack([a, b], 1), lambda a, b: np.stack(common(a, b), 1)),
    "pad": same(lambda m, a: m.pad(a, ((1, 2), (0, 3)))),
    "tril": same(lambda m, a: m.tril(a)),
    "take": (lambda a, b: jt.take(a, b.astype(int), 1), lambda a, b: np.zeros((len(a), *b.shape))),
    "take_along_axis": (lambda a, b: jt.take_along_axis(a, b.astype(int), 1), lambda a, b: b[: len(a)]),
    "scatter": (lambda a, b: jt.scatter(a, b.astype(int), b, 1), lambda a, b: a),
    "one_hot": (lambda a, b: jt.one_hot(a.astype(int), 3), lambda a, b: a[..., None] == np.arange(3)),
    "view": (lambda a, b: jt.view(a, (3, 9), (1, 2), valid=(None, 2)), lambda a, b: a[1:4, 2:4]),
    "assemble": (lambda a, b: jt.assemble(a, b, (1, 1)), lambda a, b: a),
}


def inferred(op, shape):
    """The result's valid extents, as scalars in terms of the operands'."""
    found = []

    def run(x, p, q, r, s):
        found.extend(op(*(jt.view(x, shape, (0, 0), valid=box) for box in ((p, q), (r, s)))).valid_shape)

    jt.kernel(run).trace(np.zeros(shape, np.float32), 0, 0, 0, 0)
    return lambda *extents: tuple(extent.evaluate(dict(zip("pqrs", extents))) for extent in found)


@pytest.mark.parametrize("name", OPS)
def test_every_box_of_a_small_matrix(name):
    op, reference = OPS[name]
    valid_shape = inferred(op, (3, 4))
    for p, q, r, s in itertools.product(range(4), range(5), repeat=2):
        expected = reference(np.zeros((p, q)), np.zeros((r, s))).shape
        assert valid_shape(p, q, r, s) == expected, (p, q, r, s)


ENDS = st.none() | st.integers(-8, 8)
SLICES = st.builds(slice, ENDS, ENDS, st.sampled_from([None, 2, 3, -1, -2]))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 7), SLICES)
def test_every_slice(size, index):
    valid_shape = inferred(lambda a, b: a[index, None], (size, 2))
    for rows in range(-1, size + 2):
        assert valid_shape(rows, 2, 0, 0) == np.zeros((size, 2))[: max(rows, 0)][index, None].shape
