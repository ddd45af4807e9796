import numpy as np
import pytest
from support import assert_close, f64, padded, uniform

import jtile as jt

X = np.arange(128, dtype=np.float32)[None]


def ragged_softmax(x, lengths):
    rows, width = x.shape

    def row(i, out):
        v = jt.view(x, (1, width), (i, 0), valid=(1, jt.read(lengths, i)))
        e = jt.exp(v - jt.max(v, -1, keepdims=True))
        return jt.assemble(out, e / jt.sum(e, -1, keepdims=True), (i, 0))

    return jt.loop(0, rows, row, jt.zeros(x.shape, x.dtype))


def test_ragged_softmax(kernel):
    x, lengths = uniform((7, 100), scale=5), np.array([100, 0, 1, 17, 64, -3, 500], np.int32)
    expected = np.zeros(x.shape)
    for row, length in enumerate(np.clip(lengths, 0, 100)):
        weights = np.exp(f64(x[row, :length]))
        expected[row, :length] = weights / weights.sum()
        x[row, length:] = np.nan
    assert_close(kernel(ragged_softmax)(x, lengths), expected)


@pytest.mark.parametrize(
    ("computed", "width", "column", "expected"),
    [(False, 13, 1, [13, 12, 11]), (True, 125, 0, [124, 123, 122]), (True, 125, 1, [125, 124, 123])],
)
def test_largest_of_a_view(kernel, computed, width, column, expected):
    values, indices = kernel(
        lambda x: jt.topk(jt.view(x + 0 if computed else x, (1, width), (0, column)), 3)
    )(X)
    assert values.tolist() == [expected]
    assert indices.tolist() == [[value - column for value in expected]]


def test_a_loop_reads_what_an_earlier_one_wrote(kernel):
    @kernel
    def smallest(x):
        written = jt.loop(0, 1, lambda i, out: jt.assemble(out, x + 0, (i, 0)), jt.zeros(x.shape))

        def select(i, out):
            return jt.assemble(out, jt.topk(jt.view(written, (1, 16), (i, 1)), 13, largest=False)[0], (i, 0))

        return jt.loop(0, 1, select, jt.zeros((1, 13)))

    assert smallest(X).tolist() == [list(range(1, 14))]


OFFSETS = [(0, 0), (3, 5), (8, 9), (9, 0), (10, 12), (-1, 2), (2, -1), (2**31 - 1, 0), (-(2**31), 2**31 - 1)]


def test_a_view_overhangs_or_is_empty(kernel):
    x, window = uniform((10, 12)), kernel(lambda x, row, column: jt.view(x, (4, 16), (row, column)) + 1)
    for row, column in OFFSETS:
        box = x[row : row + 4, column : column + 16] + 1 if min(row, column) >= 0 else np.zeros((0, 0))
        np.testing.assert_array_equal(window(x, row, column), padded(box, (4, 16)))


@pytest.mark.parametrize("vec", [None, (2, 2)])
def test_assemble_clips_or_writes_nothing(kernel, vec):
    x, patch = uniform((10, 12)), uniform((3, 5), seed=1)

    @kernel
    def write(x, patch, row, column):
        with jt.tiles(vec):
            return jt.assemble(x, jt.fill(patch[:, : row + 2], 7), (row, column))

    for row, column in OFFSETS:
        expected = x.copy()
        if min(row, column) >= 0:
            target = expected[row : row + 3, column : column + 5]
            target[...] = np.where(np.arange(5) < row + 2, patch, 7)[: target.shape[0], : target.shape[1]]
        np.testing.assert_array_equal(write(x, patch, row, column), expected)


def test_read_outside_the_box(kernel):
    @kernel
    def reads(table, i):
        return (
            jt.read(table[:3], i),
            jt.read(table, i, default=9),
            jt.read(table > 0, i),
            jt.read(table + 1, i),
        )

    table = np.array([5, 6, 7, 8], np.int32)
    results = [list(map(int, reads(table, i))) for i in (0, 3, 4, -1)]
    assert results == [[5, 5, 1, 6], [-1, 8, 1, 9], [-1, 9, 0, -1], [-1, 9, 0, -1]]


def test_offsets_that_overflow_64_bits_touch_nothing_outside(kernel):
    x, window = np.arange(8, dtype=np.float32), kernel(lambda x, n: jt.view(x, (4,), (n * n * n * 4,)))
    assert window(x, 1).tolist() == [4, 5, 6, 7]
    for n in (2**31 - 1, 2**21, -(2**21), 1_234_567):
        assert set(window(x, n).tolist()) <= set(x.tolist())
