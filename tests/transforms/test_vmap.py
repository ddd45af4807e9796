"""`vmap` against a Python loop over the elements."""

import jax
import numpy as np
import pytest
from support import assert_close, uniform
from test_derivative_loops import CASES
from test_derivative_ops import OPS, ragged

import jtile as jt
from jtile.lowering.transforms.batching import batch_program


def assert_maps(kernel, args, axes):
    size = next(np.shape(x)[axis] for x, axis in zip(args, axes) if axis is not None)
    each = [
        kernel(*(x if axis is None else np.take(x, n, axis) for x, axis in zip(args, axes)))
        for n in range(size)
    ]
    expected = jax.tree.map(lambda *xs: np.stack(xs), *each)
    jax.tree.map(assert_close, jax.vmap(kernel, axes)(*args), expected)


@pytest.mark.parametrize("name", OPS)
def test_an_op_on_a_batch(name):
    kernel = jt.kernel(ragged(OPS[name]))
    assert_maps(kernel, (uniform((4, 3, 5)), uniform((4, 5), seed=1), 3, 5), (1, None, None, None))


@pytest.mark.parametrize("name", CASES)
def test_each_element_has_its_own_trip_count(name):
    args = uniform((3, 9, 4)), uniform((4, 4)), np.array([9, 0, 5], np.int32)
    assert_maps(jt.kernel(CASES[name][0]), args, (0, None, 0))


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_convolution(axes):
    x, w = (
        uniform((3, *shape) if axis == 0 else shape)
        for shape, axis in zip([(2, 3, 5, 4), (4, 3, 2, 2)], axes)
    )
    assert_maps(jt.kernel(lambda x, w: jt.conv2d(x, w, padding=1)), (x, w), axes)


def launches(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("custom_call @jtile")


def test_a_batch_is_one_launch_with_no_temporaries():
    @jt.kernel
    def ragged_rows(x, lengths):
        def row(i, out):
            return out.at[i].set(jt.softmax(x[i, : jt.read(lengths, i)]))

        return jt.loop(0, x.shape[0], row, jt.zeros(x.shape))

    args = uniform((8, 64, 256)), np.full((8, 64), 100, np.int32)
    assert launches(jax.vmap(ragged_rows), *args) == 1
    memory = jax.jit(jax.vmap(ragged_rows)).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < args[0][0].nbytes


def test_shared_weights_make_one_matmul():
    matvec = jt.kernel(lambda w, x: w @ x).trace(uniform((6, 5)), uniform(5)).jaxpr
    batched, _ = batch_program(matvec, 7, (None, 0))
    products = [
        eqn.outvars[0].aval.shape for eqn in batched.walk() if eqn.primitive.name in ("matmul", "loop")
    ]
    assert products == [(1, 7, 6)]


def test_an_empty_batch():
    kernel = jt.kernel(CASES["rows"][0])
    assert jax.vmap(kernel, (0, None, 0))(uniform((0, 9, 4)), uniform((4, 4)), np.int32([])).shape == (
        0,
        9,
        4,
    )
    assert jax.vmap(jt.softmax)(uniform((0, 3))).shape == (0, 3)
