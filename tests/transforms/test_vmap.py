"""`vmap` against a Python loop over the elements."""

import jax
import numpy as np
import pytest
from support import assert_close, uniform
from test_derivative_loops import CASES
from test_derivative_ops import OPS, ragged

import jtile as jt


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
