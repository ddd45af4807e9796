"""Programs on which the search of `random_programs` once found a fault, cut down."""

import numpy as np

import jtile as jt


def test_unpacking_data_that_is_itself_a_transposed_view(kernel):
    x = np.arange(150).reshape(5, 6, 5).astype(np.int8)
    np.testing.assert_array_equal(kernel(lambda x: jt.unpack(jt.pack(x)))(x), x)


def test_unpacking_data_that_is_a_broadcast(kernel):
    unpacked = kernel(
        lambda x: jt.unpack(jt.Packed(jt.broadcast_to(x, (1, 40, 64, 1)), "native", (40, 64))) + 1
    )
    assert (unpacked(np.float32([2])) == 3).all()
