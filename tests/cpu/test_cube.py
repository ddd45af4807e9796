"""Random products on every target, in every storage form, on buffers that lie against guard pages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guard_pages import guarded
from support import assert_close, f64, padded, poisoned

import jtile as jt
from jtile.lowering.cpu.machine.target import TARGET_VARIABLE, get_target
from jtile.lowering.cpu.runtime.handlers import ability_mask

DTYPES = "float32 float16 bfloat16 bfloat16 float8_e4m3fn float64 int8 uint8 int16 int32".split()  # noqa: SIM905
BATCHES = [((), ()), ((), ()), ((2,), (2,)), ((3,), (1,)), ((1,), (2,)), ((2, 3), (2, 1))]
RUNNABLE = ["host", *(["avx2"] if "avx2" in get_target("host").features else [])]


class Operand:
    """A random way to store a matrix: inside a larger one, perhaps transposed, packed or computed."""

    def __init__(self, rng, dtype):
        self.is_transposed, self.is_lazy = rng.random(2) < (0.35, 0.2)
        self.layout = rng.choice(["", "", "native", "native" if dtype.itemsize == 8 else "nz"])
        self.margin = int(rng.choice([0, 0, 0, 3, 64]))

    def store(self, x):
        x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(self.margin, 0)] * 2, constant_values=1)
        x = x.swapaxes(-1, -2) if self.is_transposed else x
        return jt.pack(x, self.layout) if self.layout else x

    def load(self, x, shape, valid):
        batch = len(shape) - 2
        x = x.swapaxes(-1, -2) if self.is_transposed else x
        x = jt.view(x, shape, (0,) * batch + (self.margin,) * 2, valid=(None,) * batch + valid)
        return jt.maximum(x, x) if self.is_lazy else x


def check_random_product(seed):
    rng = np.random.default_rng(seed)
    dtype = jnp.dtype(DTYPES[seed % len(DTYPES)])
    choices = [1, 2, 4, 7, 16, 33], [1, 3, 16, 64, 77, 300, 1101, 2304], [1, 3, 16, 40, 64, 130, 600, 2100]
    sizes = m, k, n = [int(rng.choice(each)) for each in choices]
    is_dynamic = rng.random(3) < 0.3
    extents = [int(rng.integers(size + 1)) if dynamic else size for size, dynamic in zip(sizes, is_dynamic)]
    a_batch, b_batch = BATCHES[rng.integers(len(BATCHES))]
    a, b = (rng.integers(-128, 128, shape).astype(dtype) for shape in ((*a_batch, m, k), (*b_batch, k, n)))
    rows, depth, columns = extents
    expected = f64(a[..., :rows, :depth]) @ f64(b[..., :depth, :columns])
    if jnp.issubdtype(dtype, jnp.floating):
        a, b = poisoned(a, (*a_batch, rows, depth)), poisoned(b, (*b_batch, depth, columns))
    left, right = Operand(rng, dtype), Operand(rng, dtype)

    def product(x, y, *run_time):
        rows, depth, columns = (extent if dynamic else None for extent, dynamic in zip(run_time, is_dynamic))
        return left.load(x, a.shape, (rows, None)) @ right.load(y, b.shape, (depth, columns))

    with jax.enable_x64(dtype.itemsize == 8), guarded():
        result = jt.kernel(product, backend="cpu")(left.store(a), right.store(b), *extents)
    assert_close(result, padded(expected, (*expected.shape[:-2], m, n)), 1e-6)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 150))]
)
def test_random_product(monkeypatch, seed, target):
    monkeypatch.setenv(TARGET_VARIABLE, target)
    check_random_product(seed + 1000 * RUNNABLE.index(target))


def products(a, b, x, w):
    return a @ b, a[:2] @ b.T, a @ jt.unpack(jt.pack(b)), jt.conv2d(x, w, stride=2, padding=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_compiles_for_arm(monkeypatch, dtype):
    monkeypatch.setenv(TARGET_VARIABLE, "neon")
    args = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((9, 70), (70, 70), (1, 5, 9, 9), (7, 5, 3, 3)))
    lowered = jax.jit(jt.kernel(products, backend="cpu")).lower(*args).as_text()
    assert f"launch = dense<[{ability_mask(get_target('neon'))}," in lowered


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_convolution_stays_inside_its_arrays(monkeypatch, dtype, target):
    monkeypatch.setenv(TARGET_VARIABLE, target)
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, shape).astype(jnp.dtype(dtype)) for shape in ((2, 19, 11, 21), (7, 19, 3, 4)))

    def both_layouts(x, w, y):
        options = {"stride": (1, 2), "padding": ((1, 2), (3, 0))}
        return jt.conv2d(x, w, **options), jt.conv2d(y, w.transpose(2, 3, 1, 0), layout="NHWC", **options)

    args = x, w, x.transpose(0, 2, 3, 1)
    with guarded():
        results = jt.kernel(both_layouts, backend="cpu")(*args)
    jax.tree.map(np.testing.assert_array_equal, results, jt.kernel(both_layouts, backend="xla")(*args))
