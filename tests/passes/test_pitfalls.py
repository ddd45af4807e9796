"""Kinds of fault that other tile compilers have shipped, each with a small input that shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtile as jt

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def first(x, n):
    """The first `n` rows."""
    return jt.view(x, x.shape, (0,) * x.ndim, valid=(n, *[None] * (x.ndim - 1)))


def attend(scores, values):
    return jt.softmax_update(jt.softmax_init((1, 1)), scores[None], values[:, None]).result()


def test_padding_does_not_leak_through_a_zero_weight(kernel):
    @kernel
    def run(scores, values, n):
        return attend(scores, first(values, n)), jt.fill(jt.softmax(first(scores, n))) @ first(values, n)

    assert [x.item() for x in run(f32(0, 0, 0, 0), f32(7, NAN, NAN, NAN), 1)] == [7, 7]


def test_an_op_before_a_contraction_leaves_the_padding_out(kernel):
    @kernel
    def run(a, b):
        def step(k, total):
            return total + (jt.view(a, (1, 4), (0, 4 * k)) + 1) @ (jt.view(b, (4, 1), (4 * k, 0)) + 1)

        with jt.tiles(cube=(4, 4, 4), split_k=2):
            return jt.loop(0, 2, step, jt.zeros((1, 1))), (a + 1) @ (b + 1)

    assert [x.item() for x in run(np.ones((1, 5), np.float32), np.ones((5, 1), np.float32))] == [20, 20]


def test_casts_and_reductions_keep_the_box(kernel):
    run = kernel(lambda x, n: jt.assemble(jt.full(8, -1.0), jt.sum(first(x, n).astype(np.float16), 1), 0))
    assert run(np.ones((8, 32), np.float32), 4).tolist() == [32] * 4 + [-1] * 4


@pytest.mark.parametrize("static", [(), "n"], ids=["run time", "constant"])
def test_an_extent_of_zero(kernel, static):
    run = kernel(lambda x, n: (jt.assemble(-x, first(x, n), 0), jt.sum(first(x, n))), static_argnames=static)
    stored, total = run(f32(1, 2, 3), 0)
    assert stored.tolist() == [-1, -2, -3] and total == 0


def test_vectorising_keeps_the_mask(kernel):
    assert kernel(lambda x, n: jt.max(first(x, n)))(-np.arange(1, 9, dtype=np.float32), 5) == -1


def test_division_floors(kernel):
    assert kernel(lambda a, b: (a // b, a % b, a // 2, a % 2))(-7, 2) == (-4, 1, -4, 1)


def test_an_empty_loop_does_not_run(kernel):
    @kernel
    def run(stop):
        return jt.loop(
            0, 4, lambda i, c: jt.loop(5, stop, lambda j, c: (c[0] + 1, c[1] + 1), c), (0, jt.zeros(1))
        )

    assert run(3) == (0, 0) and run(7) == (8, 8)


@pytest.mark.parametrize("static", [(), "stop"], ids=["run time", "constant"])
def test_unrolling_keeps_start_and_step(kernel, static):
    def run(stop):
        return jt.loop(1, stop, lambda i, c: (c[0] + i, c[1] + i), (0, jt.zeros(1)), step=3, unroll=(2, 4))

    assert kernel(run, static_argnames=static)(10) == (12, 12)


@pytest.mark.slow
def test_addresses_do_not_wrap_at_32_bits(kernel):
    x = jnp.zeros((2**15 + 1, 2**16), np.int8).at[-1, -3:].set(np.int8([1, 2, 3]))
    assert kernel(lambda x, row, column: jt.view(x, (1, 4), (row, column)))(x, 2**15, 2**16 - 3).tolist() == [
        [1, 2, 3, 0]
    ]


@pytest.mark.parametrize(("x", "expected"), [((INF, INF, 1, 3, 2), [0, 1, 3, 4]), ((-INF,) * 4, [0, 1])])
def test_topk_of_infinities(kernel, x, expected):
    assert kernel(lambda x: jt.topk(x, len(expected))[1])(f32(*x)).tolist() == expected


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_floats_accumulate_in_float32(kernel, dtype):
    assert kernel(lambda x: (jt.sum(x), jt.cumsum(x)[-1], x @ x))(np.ones(4096, dtype)) == (4096,) * 3


def test_an_in_place_store_does_not_read_its_own_output(kernel):
    def shifted(x):
        return jt.assemble(x, jt.view(x, 3, 0), 1)

    assert kernel(shifted, donate_argnames="x")(jnp.array([1.0, 2, 3, 4])).tolist() == [1, 1, 2, 3]
    assert kernel(lambda x: jt.loop(0, 2, lambda i, x: shifted(x), x))(f32(1, 2, 3, 4)).tolist() == [
        1,
        1,
        1,
        2,
    ]


def test_unwritten_output_is_what_it_started_as(kernel):
    @kernel
    def run(x):
        return jt.loop(0, 3, lambda i, out: jt.assemble(out, x, 64 * i), jt.zeros(3 * 64), step=2)

    for _ in range(3):  # memory that was just freed is not zero
        jnp.full(3 * 64, NAN).block_until_ready()
        assert run(np.ones(64, np.float32)).tolist() == [1] * 64 + [0] * 64 + [1] * 64


def test_a_new_length_does_not_recompile(kernel, caplog):
    run, x = kernel(lambda x, n: jt.mean(first(x, n))), np.arange(1, 9, dtype=np.float32)
    with jax.log_compiles():
        assert [run(x, n).item() for n in range(1, 9)] == [(n + 1) / 2 for n in range(1, 9)]
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


def test_no_finite_mask_lets_the_future_in(kernel):
    run = kernel(lambda scores, values, n: attend(first(scores, n), values))
    assert run(f32(-20000, 0), f32(5, 9), 1).item() == 5

    keys, values = (f32(*x).reshape(1, 2, 1, 1) for x in ((-20000, 0), (5, 9)))
    causal = kernel(lambda q, k, v: jt.nn.attention(q, k, v, causal=True))
    assert causal(np.ones_like(keys), keys, values).ravel().tolist() == [5, 9]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.uint8([5, 255, 0]), 2),
        (np.uint8([5, 6]), np.uint8([2, 2])),
        (np.int32([2**31 - 1, -(2**31), -3]), 2),
        (np.int8([7, -7, -128]), -2),
        (f32(4.5, 4, -0.5), 2),
    ],
)
def test_cdiv_of_tensors_neither_wraps_nor_drops_a_fraction(a, b):
    result = jt.cdiv(a, b)
    assert result.dtype == a.dtype and result.tolist() == np.ceil(a.astype(float) / b).tolist()


def test_cdiv_of_ints_is_an_int():
    results = [jt.cdiv(5, 2), jt.cdiv(np.int8(127), 2), jt.cdiv(5, -2), jt.cdiv(5, 0)]
    assert results == [3, 64, -2, 0] and {type(n) for n in results} == {int}


@pytest.mark.parametrize(
    "args", [(3.0,), (0, 0.9, 0.3), (0, 1.1, 0.1), (0, 1, 1 / 3), (np.uint8(5), np.uint8(2), -1)]
)
def test_arange_is_as_long_as_in_numpy(args):
    expected = np.arange(*map(np.ndarray.item, map(np.array, args)))
    result = jt.arange(*args)
    assert result.dtype.kind == expected.dtype.kind and result.shape == expected.shape
    np.testing.assert_allclose(result, expected, 1e-6)


def test_a_narrow_numpy_index_does_not_wrap():
    assert jt.kernel(lambda x: x[np.int8(127) :: -1][0])(np.arange(300.0)) == 127


def test_a_python_number_stays_weak_beside_a_ragged_tensor():
    run = jt.kernel(lambda x, n: (jt.where(n > 1, x[:n], 0.0), jt.stack([x[0], 1.0]), jt.where(n, x[:n], n)))
    assert {result.dtype for result in run(np.ones(3, np.float16), 2)} == {np.dtype(np.float16)}


@pytest.mark.parametrize(
    "spelling",
    [
        lambda m, x, n: m.round(x * 1.234, 1) + round(x / 2) + (x / 2).round(),
        lambda m, x, n: m.rint(x.astype(np.int32)),
        lambda m, x, n: m.moveaxis(x[None], (0, 1), (2, 0)),
        lambda m, x, n: (-x).sort() + (-x).argsort() + x.ravel().take(np.array([4]), 0) + x.flatten()[1],
        lambda m, x, n: divmod(x, 4)[1] + divmod(7, n)[0] + n.astype(np.float32),
        lambda m, x, n: (jax.nn if m is jnp else m).leaky_relu(x - 3, x[1]),
        lambda m, x, n: (jax.nn if m is jnp else m).elu(x - 3, alpha=x[1]),
        lambda m, x, n: m.asarray([[1, 2], [3, 4], [5, 6]], np.float32)[n] + m.asarray(np.arange(4))[n],
    ],
)
def test_spellings_of_jax_numpy(spelling):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    result, expected = (
        jt.kernel(lambda x, n: spelling(jt, x, n))(x, 2),
        spelling(jnp, jnp.array(x), jnp.array(2)),
    )
    assert result.dtype == expected.dtype and result.shape == expected.shape
    np.testing.assert_allclose(result, expected, 1e-5)
