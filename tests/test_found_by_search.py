"""Programs on which the search of `random_programs` once found a fault, cut down."""

import jax.numpy as jnp
import numpy as np
import pytest

import jtile as jt


def test_unpacking_data_that_is_itself_a_transposed_view(kernel):
    x = np.arange(150).reshape(5, 6, 5).astype(np.int8)
    np.testing.assert_array_equal(kernel(lambda x: jt.unpack(jt.pack(x)))(x), x)


def test_unpacking_data_that_is_a_broadcast(kernel):
    unpacked = kernel(
        lambda x: jt.unpack(jt.Packed(jt.broadcast_to(x, (1, 40, 64, 1)), "native", (40, 64))) + 1
    )
    assert (unpacked(np.float32([2])) == 3).all()


def test_a_loop_that_counts_down_from_a_long_expression_stays_above_zero(kernel):
    def start(where, n):
        for _ in range(4):
            n = where(n < 12, (n * (n % 9) + 1) % 97, n // 3 + n % 7)
        return n % 5

    @kernel
    def run(x, n):
        def add(i, total):
            return total + jt.fill(jt.view(x, 2, i))

        return jt.loop(start(jt.where, n), -1, add, jt.zeros(2), step=-2)

    x = np.arange(6, dtype=np.float32)
    for n in 3, 20, 50:
        assert run(x, n).tolist() == sum(x[i : i + 2] for i in range(start(np.where, n), -1, -2)).tolist()


def test_blocking_for_the_cache_beside_a_fused_group_with_a_view_inside():
    @jt.kernel
    def run(x, w, n):
        def trip(i, total):
            large = jt.sum(jt.exp(x + i), 0, keepdims=True)
            with jt.fuse():
                small = (w * i) @ w
                return total + large + jt.fill(jt.view(small, (1, 1), (i, 0)) @ w[:1, :1])

        with jt.fuse():
            return jt.loop(0, n, trip, jt.zeros((1, 1024)), parallel=False)

    expected = 1024 * (1 + np.e) + 4
    np.testing.assert_allclose(run(np.zeros((1024, 1024), "f4"), np.ones((4, 4), "f4"), 2), expected, 1e-4)


@pytest.mark.parametrize("width", [17, 257])
def test_a_tail_of_one_narrow_element_leaves_the_next_row_alone(width):
    @jt.kernel
    def run(row):
        return jt.loop(0, 2, lambda i, x: x.at[::2].set(row), jt.ones((8, width), row.dtype))

    assert (np.asarray(run(np.full(width, 3, jnp.bfloat16))) == np.tile([[3], [1]], (4, 1))).all()


def test_a_variant_alone_may_widen_a_scalar_carry():
    @jt.kernel
    def total(small, large):
        return jt.loop(0, 3, lambda _, n: n + small, small, variants={2: lambda _, n: n + large})

    assert total(np.int8(1), np.int32(1000)) == 1002
