import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, padded, poisoned, uniform

import jtile as jt

pytestmark = pytest.mark.plans

# batch, M, K, N, type, the operands stored transposed, those stored as NZ, cube tile
CASES = [
    (3, 2, 576, 4096, jnp.float16, "b", "", (128, 128, 128)),
    (4, 96, 128, 256, jnp.float16, "b", "b", (128, 128, 128)),
    (6, 1, 576, 4096, jnp.bfloat16, "", "", (128, 256, 128)),
    (3, 2, 576, 4096, jnp.float16, "ab", "", (128, 128, 128)),
    (3, 128, 256, 512, jnp.float16, "ab", "a", (128, 128, 128)),
]
SPLITS = {"m": (40, None), "n": (None, 1200), "both": (80, 96)}  # none divides its axis


def operands(batch, m, k, n, dtype, transposed, nz):
    """The operands as they are stored, and their product."""
    plain = {"a": uniform((batch, m, k), dtype), "b": uniform((batch, k, n), dtype, seed=1)}
    stored = {name: x.swapaxes(1, 2) if name in transposed else x for name, x in plain.items()}
    stored = [jt.pack(x, "nz") if name in nz else x for name, x in stored.items()]
    return *stored, f64(plain["a"]) @ f64(plain["b"])


def from_nz(data, rows, columns):
    batch, panels, blocks, _, width = data.shape
    return f64(data).transpose(0, 2, 3, 1, 4).reshape(batch, blocks * 16, panels * width)[:, :rows, :columns]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_batched_case(kernel, case):
    *problem, cube = case
    a, b, expected = operands(*problem)

    @kernel
    def product(a, b):
        with jt.tiles(cube=cube):
            c = jt.matmul(a, b, transpose_a="a" in case[5], transpose_b="b" in case[5])
        return c, jt.pack(c, "nz")

    plain, packed = product(a, b)
    assert_close(plain, expected)
    assert_close(from_nz(packed.data, *expected.shape[1:]), expected)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_batched_case_as_loops(kernel, case, split):
    batch, m, k, n, _, transposed, _, cube = case
    a, b, expected = operands(*case[:-1])
    rows, columns = SPLITS[split][0] or m, min(SPLITS[split][1] or n, n - 56)

    def part(x, is_k_last, size, at):
        return (
            jt.view(x, (batch, size, k), (0, at, 0))
            if is_k_last
            else jt.view(x, (batch, k, size), (0, 0, at))
        )

    @kernel
    def product(a, b):
        def block(i, j, out):
            left, right = part(a, "a" not in transposed, rows, i), part(b, "b" in transposed, columns, j)
            with jt.tiles(cube=cube):
                c = jt.matmul(left, right, transpose_a="a" in transposed, transpose_b="b" in transposed)
            return jt.assemble(out, c, (0, i, j))

        def band(i, out):
            return jt.loop(0, n, lambda j, out: block(i, j, out), out, step=columns)

        return jt.loop(0, m, band, jt.zeros((batch, m, n), jnp.float32), step=rows)

    assert_close(product(a, b), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_run_time_extents(kernel, dtype):
    a, b = uniform((20, 300), dtype), uniform((300, 150), dtype, seed=1)

    @kernel
    def product(a, b, m, k, n):
        return jt.view(a, a.shape, (0, 0), valid=(m, None)) @ jt.view(b, b.shape, (0, 0), valid=(k, n))

    for m, k, n in [(20, 300, 150), (7, 129, 65), (1, 1, 1), (5, 0, 9), (0, 4, 4), (19, 299, 0)]:
        result = product(poisoned(a, (m, k)), poisoned(b, (k, n)), m, k, n)
        assert_close(result, padded(f64(a[:m, :k]) @ f64(b[:k, :n]), (20, 150)))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((2, 1, 5, 9), (3, 9, 20)),
        ((4, 3, 9), (9, 70)),
        ((40,), (2, 40, 7)),
        ((2, 30, 40), (40,)),
        ((3, 0), (0, 4)),
    ],
)
def test_broadcasting(kernel, a_shape, b_shape):
    a, b = uniform(a_shape), uniform(b_shape, seed=1)
    assert_close(kernel(jt.matmul)(a, b), f64(a) @ f64(b))


def test_int8_is_exact_at_its_extremes(kernel):
    a, b = np.full((7, 1027), -128, np.int8), np.full((1027, 70), -128, np.int8)
    a[1::2], b[:, ::3] = 127, 127
    for stored in (b, jt.pack(b)):
        result = kernel(jt.matmul)(a, stored)
        assert result.dtype == np.int32
        np.testing.assert_array_equal(result, f64(a) @ f64(b))


def test_operands_that_are_expressions(kernel):
    x, w, scale = (
        uniform((9, 200)),
        (uniform((200, 100), seed=1) * 127).astype(np.int8),
        uniform((100,), seed=2),
    )
    result = kernel(lambda x, w, scale: jt.exp(x) @ (w * scale))(x, w, scale)
    assert_close(result, np.exp(f64(x)) @ (f64(w) * f64(scale)))


@pytest.mark.parametrize(
    ("stored", "cast"),
    [
        ("int8", "bfloat16"),
        ("uint8", "bfloat16"),
        ("bfloat16", "float32"),
        ("int16", "bfloat16"),
        ("float16", "bfloat16"),
        ("int8", "uint16"),
        ("float16", "int32"),
    ],
)
def test_a_cast_of_the_weights_counts(kernel, stored, cast):
    x, w = (
        (uniform((8, 70)) * 4 + 4).astype(jnp.dtype(cast)),
        (uniform((70, 130), seed=1) * 1000).astype(np.int32),
    )
    w = (w / 3 if stored == "float16" else w).astype(jnp.dtype(stored))
    assert_close(kernel(lambda x, w: x @ w.astype(cast))(x, w), f64(x) @ f64(w.astype(x.dtype)))


def test_split_k_of_a_thin_result(kernel):
    a, b = uniform((3, 20_001), jnp.bfloat16), uniform((20_001, 40), jnp.bfloat16, seed=1)
    assert_close(kernel(jt.matmul)(a, b), f64(a) @ f64(b))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_few_rows_by_a_transposed_matrix_in_a_loop(dtype):
    """The product is computed transposed, stays so through shared values, and a condition carries it."""
    q, k = uniform((16, 192), jnp.dtype(dtype)), uniform((200, 192), jnp.dtype(dtype), seed=1)

    @jt.kernel
    def f(q, k, length):
        def step(start, carry):
            e = jt.exp(q @ jt.view(k, (64, 192), (start, 0), (length - start, None)).T / 8)
            total, peak = carry[0] + jt.sum(e, 1), jt.maximum(carry[1], jt.max(e, 1))
            return jt.cond(start == 64, lambda: (peak, total), lambda: (total, peak))

        return jt.loop(0, length, step, (jt.zeros(16), jt.zeros(16)), step=64)

    for length in (200, 141, 3):
        total = peak = np.zeros(16)
        for start in range(0, length, 64):
            e = np.exp(f64(q) @ f64(k[start:length][:64]).T / 8)
            total, peak = (total + e.sum(1), np.maximum(peak, e.max(1)))[:: -1 if start == 64 else 1]
        assert_close(np.stack(f(q, k, length)), [total, peak])
