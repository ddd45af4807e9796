"""`pallas_call` compiled to native code agrees with Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jtile.lowering.cpu import call
from jtile.lowering.cpu.call import native_kernel, pallas_call
from jtile.primitives.errors import UnsupportedError


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def check(monkeypatch):
    """Compares with the interpreter, and gives the axes that ran in parallel."""
    seen, emit = [], call.emit_kernel
    monkeypatch.setattr(call, "MIN_PARALLEL_ELEMENTS", 0)
    monkeypatch.setattr(
        call, "emit_kernel", lambda kernel, target: seen.append(kernel) or emit(kernel, target)
    )

    def compare(kernel, out_shape, *args, **options):
        got = pallas_call(kernel, out_shape, **options)(*args)
        want = pl.pallas_call(kernel, out_shape, interpret=True, **options)(*args)
        jax.tree.map(np.testing.assert_array_equal, got, want)
        return list(seen[-1].parallel_axes)

    return compare


def test_partial_and_squeezed_blocks(check):
    def kernel(x, bias, out):
        out[...] = x[...] * 2 + bias[...] + pl.program_id(0) * pl.num_programs(2)

    block = pl.BlockSpec((None, 8, 32), lambda b, i, j: (b, i, j))
    in_specs = [block, pl.BlockSpec((32,), lambda b, i, j: (j,))]
    axes = check(
        kernel,
        like(2, 19, 70),
        numbers(2, 19, 70),
        numbers(70),
        grid=(2, 3, 3),
        in_specs=in_specs,
        out_specs=block,
    )
    assert axes == [0, 1, 2]


def test_padded_element_blocks(check):
    def kernel(x, out):
        window = jnp.nan_to_num(x[...])
        out[...] = window[:-2] + window[1:-1] + window[2:]

    halo = pl.BlockSpec((pl.Element(10, (1, 1)),), lambda i: (8 * i,))
    check(
        kernel,
        like(32),
        numbers(32),
        grid=(4,),
        in_specs=[halo],
        out_specs=pl.BlockSpec((8,), lambda i: (i,)),
    )


def test_revisited_output_blocks_run_in_order(check):
    def kernel(x, out):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] = out[...] * 2 + x[...].sum(0)

    specs = {
        "in_specs": [pl.BlockSpec((4, 16), lambda k, j: (k, j))],
        "out_specs": pl.BlockSpec((16,), lambda k, j: (2 - j,)),
    }
    assert check(kernel, like(40), numbers(12, 48), grid=(3, 3), **specs) == [1]


@pytest.mark.parametrize("restart_axes, parallel", [((1,), [0]), ((0, 1), [])])
def test_scratch_is_private_only_if_it_starts_afresh(check, restart_axes, parallel):
    def kernel(x, out, total):
        @pl.when(sum(map(pl.program_id, restart_axes)) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    block = pl.BlockSpec((2, 16), lambda i, j: (i, j))
    options = {
        "grid": (4, 3),
        "in_specs": [block],
        "out_specs": block,
        "scratch_shapes": [pl.ANY((2, 16), np.float32)],
    }
    assert check(kernel, like(8, 48), numbers(8, 48), **options) == parallel


def test_an_aliased_input_is_read_before_the_step_writes(check):
    def kernel(x, out):
        out[...] = jnp.ones_like(out)
        out[...] += x[...][::-1]

    block = pl.BlockSpec((20,), lambda i: (i,))
    check(
        kernel,
        like(60),
        numbers(60),
        grid=(2,),
        in_specs=[block],
        out_specs=block,
        input_output_aliases={0: 0},
    )


def test_writing_to_an_input_leaves_the_callers_array_alone(check):
    def kernel(x, out):
        x[1:] = x[:-1]
        out[...] = x[...]

    x = jnp.arange(40.0)
    check(kernel, like(40), x)
    np.testing.assert_array_equal(x, np.arange(40))


def test_values_keep_what_they_read(check):
    def kernel(x, out):
        out[...] = x[...]
        before = out[...] + 1
        old = jax.ref.swap(out, ..., out[...].T)
        lax.fori_loop(0, 3, lambda i, _: jax.ref.addupdate(out, i, before[0] + old[1]), None)

    check(kernel, like(20, 20), numbers(20, 20))


@pytest.mark.parametrize("start", [0, 5, 30, -3, -1000, 2**31 - 1, -(2**31)])
def test_wild_starts_stay_inside(check, start):
    def kernel(at, x, out):
        out[...] = jnp.zeros_like(out)
        out[at[0], pl.ds(at[0], 8)] = x[at[0], pl.ds(at[0], 8)]

    check(kernel, like(4, 32), np.int32([start]), numbers(4, 32))


def test_index_arrays_and_views_of_refs(check):
    def kernel(rows, x, out):
        out[...] = x[...]
        out.at[1:][rows[...], ::2] = x[rows[...] - 1, 1::2]
        out[0, :3] = x[rows[...], rows[...]]

    check(kernel, like(6, 40), np.int32([3, 0, -1]), numbers(6, 40))


def test_scalar_prefetch_and_a_run_time_grid(check):
    def kernel(table, x, out):
        out[...] = x[...] + table[pl.program_id(0)]

    spec = pltpu.PrefetchScalarGridSpec(
        1,
        grid=(jnp.int32(4),),
        in_specs=[pl.BlockSpec((2, 16), lambda i, table: (table[i], 0))],
        out_specs=pl.BlockSpec((2, 16), lambda i, table: (i, 0)),
    )
    check(kernel, like(8, 16), np.int32([2, 0, 99, -1]), numbers(6, 16), grid_spec=spec)


def test_loops_and_branches(check):
    def kernel(x, out, rows):
        def rotate(i, carry):
            a, b, c, n = carry
            return b, a + n, lax.switch(i, [lambda c: c.T, lambda c: c + a, lambda c: c], c), n + 1

        trips = x[0, 0].astype(np.int32) % 2 + 4
        a, b, c, _ = lax.fori_loop(0, trips, rotate, (x[...], x[...] * 2, -x[...], 0.0))
        c = lax.while_loop(lambda c: jnp.abs(c).max() < 500, lambda c: c * 2, c)

        def with_temporary(ref):
            ref[...] = a - b
            return ref[...].T

        out[...] = pl.run_scoped(with_temporary, pl.ANY(x.shape, x.dtype)) + c
        rows[...] = lax.scan(lambda total, row: (total + row, total), a[0], b, reverse=True)[1]

    check(kernel, [like(18, 18)] * 2, numbers(18, 18))


def test_dot_general(check):
    def kernel(a, b, out, folded):
        out[...] = jnp.einsum("bmk,bnk->bmn", a[...], b[...])
        folded[...] = lax.dot_general(a[...], b[...], (((0, 2), (0, 2)), ((), ())))

    check(kernel, [like(2, 7, 19), like(7, 19)], numbers(2, 7, 33), numbers(2, 19, 33))


def test_vmap():
    def kernel(x, out):
        out[...] = x[...] + 1

    x = numbers(3, 5)
    np.testing.assert_array_equal(jax.vmap(pallas_call(kernel, like(5)))(x), x + 1)


def test_an_unsupported_primitive_is_named():
    def kernel(x, out):
        out[...] = lax.linalg.cholesky(x[...])

    with pytest.raises(UnsupportedError, match="`cholesky`"):
        pallas_call(kernel, like(4, 4))(numbers(4, 4))


def test_native_kernel_runs_a_run_time_grid_in_place():
    def kernel(x, _, out):
        i, j = pl.program_id(0), pl.program_id(1)
        out[i, j] = x[i, j] + 1

    @jax.jit
    def run(x, rows):
        return native_kernel(kernel, out_shape=x, grid=(rows, 3), input_output_aliases={1: 0})(x, -x)

    x = numbers(5, 3, 20)
    for rows in (-1, 0, 2, 5):
        np.testing.assert_array_equal(run(x, rows), np.where(np.arange(5)[:, None, None] < rows, x + 1, -x))
