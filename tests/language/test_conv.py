import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, padded, poisoned, uniform

import jtile as jt
from jtile.lowering.cpu.machine.target import get_target

pytestmark = pytest.mark.plans


def reference(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    """NCHW by OIHW in float64, one tap at a time."""
    x, w = np.pad(f64(x), ((0, 0), (0, 0), *padding)), f64(w)
    sizes = zip(x.shape[2:], w.shape[2:], stride, dilation)
    rows, columns = (max((length - (taps - 1) * gap - 1) // step + 1, 0) for length, taps, step, gap in sizes)
    out = np.zeros((len(x), groups, len(w) // groups, rows, columns))
    for i, j in itertools.product(*map(range, w.shape[2:])):
        pixels = x[:, :, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][:, :, :rows, :columns]
        grouped = pixels.reshape(len(x), groups, w.shape[1], rows, columns)
        out += np.einsum("ngihw,goi->ngohw", grouped, w[:, :, i, j].reshape(groups, -1, w.shape[1]))
    return out.reshape(len(x), len(w), rows, columns)


ONE = ((1, 1), (1, 1))
CASES = {
    "pointwise": ((1, 16, 16, 16), (16, 16, 1, 1), jnp.float16, {}),
    "uneven padding": ((2, 5, 9, 21), (7, 5, 3, 2), jnp.bfloat16, {"padding": ((2, 0), (1, 3))}),
    "wide padding": ((1, 2, 3, 4), (3, 2, 2, 2), jnp.float32, {"padding": ((9, 1), (40, 2))}),
    "stride": ((2, 3, 23, 37), (13, 3, 5, 5), jnp.float32, {"stride": (2, 3), "padding": ((2, 2), (2, 2))}),
    "patches": ((1, 3, 24, 24), (8, 3, 6, 6), jnp.bfloat16, {"stride": (6, 8)}),
    "dilation": (
        (1, 20, 14, 19),
        (9, 20, 3, 3),
        jnp.bfloat16,
        {"dilation": (2, 3), "stride": (2, 2), "padding": ONE},
    ),
    "groups": ((2, 12, 8, 8), (9, 4, 3, 3), jnp.bfloat16, {"groups": 3, "padding": ONE}),
    "odd groups": ((1, 6, 8, 8), (4, 3, 3, 3), jnp.bfloat16, {"groups": 2}),
    "depthwise": ((2, 19, 12, 11), (19, 1, 3, 3), jnp.float16, {"groups": 19, "padding": ONE}),
    "several bands": ((1, 40, 150, 100), (6, 40, 3, 3), jnp.float32, {"padding": ONE}),
    "strided bands": (
        (1, 8, 301, 200),
        (16, 8, 3, 3),
        jnp.bfloat16,
        {"stride": (2, 1), "padding": ((70, 3), (1, 1))},
    ),
}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("case", CASES)
def test_options(kernel, case, layout):
    x_shape, w_shape, dtype, options = CASES[case]
    x, w, bias = uniform(x_shape, dtype), uniform(w_shape, dtype, seed=1), uniform(w_shape[:1], seed=2)
    expected = reference(x, w, **options) + f64(bias)[:, None, None]
    if layout == "NHWC":
        x, w, expected = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), expected.transpose(0, 2, 3, 1)
    assert_close(kernel(lambda *args: jt.conv2d(*args, layout=layout, **options))(x, w, bias), expected)


def test_int8_with_a_scale_per_channel(kernel):
    x, w = ((uniform(shape) * 128).astype(np.int8) for shape in ((2, 10, 9, 9), (7, 10, 3, 3)))
    scale = uniform((7, 1, 1))

    @kernel
    def quantised(x, w, scale):
        total = jt.conv2d(x, w, padding="same")
        return total, total * scale

    total, scaled = quantised(x, w, scale)
    np.testing.assert_array_equal(total, reference(x, w, padding=ONE))
    assert_close(scaled, reference(x, w, padding=ONE) * scale)


def test_the_valid_box_is_the_whole_input(kernel):
    x, w = uniform((3, 7, 12, 20), jnp.bfloat16), uniform((5, 7, 3, 3), jnp.bfloat16, seed=1)

    @kernel
    def ragged(x, w, *valid):
        return jt.conv2d(jt.view(x, x.shape, (0, 0, 0, 0), valid=valid), w, stride=2, padding="same")

    for n, c, rows, columns in [(3, 7, 12, 20), (2, 3, 7, 17), (1, 0, 4, 1), (2, 7, 0, 5)]:
        padding = tuple((length % 2, 1) for length in (rows, columns))
        expected = reference(padded(x[:n, :c, :rows, :columns], (n, 7, rows, columns)), w, (2, 2), padding)
        result = ragged(poisoned(x, (n, c, rows, columns)), w, n, c, rows, columns)
        assert_close(result, padded(expected, (3, 5, 6, 10)))


def epilogues(x, w, scale):
    total = jt.conv2d(x, w, padding=1)
    return jt.clip(jt.relu(total * scale), 0, 6).astype(jnp.float16), jt.tanh(total)


def test_two_epilogues(kernel):
    x, w, scale = uniform((4, 16, 30, 30)), uniform((32, 16, 3, 3), seed=1), uniform((32, 1, 1), seed=2)
    clipped, squashed = kernel(epilogues)(x, w, scale)
    total = reference(x, w, padding=ONE)
    assert_close(clipped, np.clip(total * scale, 0, 6), 1e-3)
    assert_close(squashed, np.tanh(total))


@pytest.mark.parametrize("batch", [1, 8])
def test_epilogues_fuse_and_nothing_is_unfolded(batch):
    args = uniform((batch, 32, 200, 200)), uniform((32, 32, 3, 3)), uniform((32, 1, 1))
    lowered = jax.jit(jt.kernel(epilogues, backend="cpu")).lower(*args)
    assert lowered.as_text().count("custom_call") == 1
    per_worker = lowered.compile().memory_analysis().temp_size_in_bytes / get_target().workers
    assert per_worker < args[0][0].nbytes / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "3 group"),
        ({"stride": 0}, "stride"),
        ({"padding": -1}, "padding"),
        ({"dilation": 9}, "does not fit"),
    ],
)
def test_impossible_options(options, message):
    with pytest.raises(jt.Error, match=message):
        jt.conv2d(uniform((1, 4, 8, 8)), uniform((4, 4, 3, 3)), **options)
