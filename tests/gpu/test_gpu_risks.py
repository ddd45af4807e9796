"""What could fault on hardware although it passes the three checks. There, each runs in its own process."""

import jax.numpy as jnp
import numpy as np
import pytest
from language.test_views import (  # noqa: F401
    test_a_view_overhangs_or_is_empty,
    test_offsets_that_overflow_64_bits_touch_nothing_outside,
)
from support import assert_close, f64, padded, poisoned, uniform

import jtile as jt


def test_rows_at_unaligned_offsets(kernel):
    @kernel
    def shifted_softmax(x, row, column, width):
        tile = jt.softmax(jt.view(x, (5, 128), (row, column), valid=(None, width)))
        return jt.assemble(x, tile, (row + 1, column + 1))

    x = uniform((11, 131))
    weights, expected = np.exp(f64(x[3:8, 5:82])), f64(x)
    expected[4:9, 6:83] = weights / weights.sum(1, keepdims=True)
    assert_close(shifted_softmax(x, 3, 5, 77), expected)


@pytest.mark.parametrize(("row_step", "column_step"), [(8, 64), (3, 5)], ids=["aligned", "unaligned"])
def test_operands_at_run_time_offsets(kernel, row_step, column_step):
    @kernel
    def product(a, b, at, depth):
        start = at * row_step, at * column_step
        return jt.view(a, (24, 192), start, valid=(None, depth)) @ jt.view(b, (192, 128), start)

    a, b = uniform((24, 256), jnp.bfloat16), uniform((200, 128), jnp.bfloat16, seed=1)
    for depth in (192, 70):
        left = f64(a[row_step:, column_step : column_step + depth])
        right = f64(b[row_step : row_step + depth, column_step:])
        result = product(
            poisoned(a, (24, column_step + depth)), poisoned(b, (row_step + depth, 128)), 1, depth
        )
        assert_close(result, padded(left @ right, (24, 128)))


def test_two_rows_and_more_steps_than_buffers(kernel):
    a, b = uniform((2, 448), jnp.float16), uniform((64, 448), jnp.float16, seed=1)
    assert_close(kernel(lambda a, b: a @ b.T)(a, b), f64(a) @ f64(b).T)


def test_float32_is_not_tf32(kernel):
    @kernel
    def product(a, b):
        with jt.fuse():
            return a @ b

    a, b = uniform((9, 70)), uniform((70, 33), seed=1)
    assert [report.backend for report in product.explain(a, b).kernels] == ["gpu"]
    assert_close(product(a, b), f64(a) @ f64(b), 1e-6)


def test_tiles_that_outgrow_shared_memory(kernel):
    @kernel
    def rolled(x):
        def one(i, out):
            part = jt.view(x, (1, 31000), (i, 0))
            return jt.assemble(out, jt.flip(jt.assemble(part, -part[:, :5], (0, 3)), 1), (i, 0))

        return jt.loop(0, 2, one, jt.zeros(x.shape))

    x = uniform((2, 31000))
    expected = x.copy()
    expected[:, 3:8] = -x[:, :5]
    np.testing.assert_array_equal(rolled(x), expected[:, ::-1])


def test_blocks_that_add_to_one_place(kernel):
    @kernel
    def segment_sums(x, segments):
        return jt.loop(0, 9, lambda i, out: out.at[jt.read(segments, i)].add(x[i]), jt.zeros((4, 40)))

    x, segments = uniform((9, 40)), np.array([0, 3, 3, -1, 0, 3, 7, 1, 0], np.int32)
    assert [report.grid for report in segment_sums.explain(x, segments).kernels][-1] == (9,)
    assert_close(segment_sums(x, segments), (segments == np.arange(4)[:, None]) @ f64(x))
