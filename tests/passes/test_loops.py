"""Carries, parallelism and in-place updates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, padded, poisoned, uniform

import jtile as jt
from jtile.lowering.cpu.machine.costs import CpuModel

X = uniform((10, 24))


def test_a_carry_is_cut_to_the_rows_of_a_tail_tile(kernel):
    calls = []

    @kernel
    def row_sums(x, rows, trips):
        def add(i, acc):
            calls.append(i)
            return acc + jt.fill(jt.view(x, (10, 8), (0, 8 * i)))[:rows]

        return jt.loop(0, trips, add, jt.ones((10, 8)))

    assert_close(row_sums(X, 7, 3), padded(1 + f64(X[:7]).reshape(7, 3, 8).sum(1), (10, 8)))
    np.testing.assert_array_equal(row_sums(X, 7, 0), padded(np.ones((7, 8)), (10, 8)))
    assert len(calls) == 1


def test_the_body_sees_the_cut_box_of_its_carry(kernel):
    @kernel
    def drift(x, rows):
        return jt.loop(0, 2, lambda _, acc: acc + x[:rows] + jt.mean(acc, 0), jt.ones(x.shape))

    once = 2 + f64(X[:4])
    assert_close(drift(poisoned(X, (4, 24)), 4), padded(once + X[:4] + once.mean(0), X.shape))


def test_a_length_read_inside_the_body_may_cut_the_carry(kernel):
    @kernel
    def repeated(x, lengths):
        return jt.loop(0, 3, lambda _, acc: acc + x[: jt.read(lengths, 0)], jt.zeros(x.shape))

    assert_close(repeated(X, np.array([6], np.int32)), padded(3 * X[:6], X.shape))


def test_a_box_that_changes_between_trips_names_its_view():
    def total(x):
        def add(i, acc):
            tile = jt.view(x, (4, 24), (4 * i, 0))
            return acc + jt.exp(tile)

        return jt.loop(0, 3, add, jt.zeros((4, 24)))

    with pytest.raises(jt.BoxError, match=r"jt\.fill` on the view at .*tile = jt\.view"):
        jt.kernel(total)(X)


def test_python_numbers_as_carries_take_the_body_s_type(kernel):
    @kernel
    def totals(x):
        def add(i, carry):
            row = jt.sum(x[i]).astype(jnp.bfloat16)
            return carry[0] + row, carry[1] + jt.sum(x[i] > 0), carry[2] + i

        return jt.loop(0, 3, add, (0.0, 0, 0))

    total, positives, indices = totals(np.ones((3, 4), np.float32))
    assert (total.dtype, total, positives, indices) == (jnp.bfloat16, 12, 12, 3)


def test_while_loop(kernel):
    @kernel
    def collatz(n):
        def step(state):
            n, steps, seen = state
            return jt.where(n % 2, 3 * n + 1, n // 2), steps + 1, seen.at[steps].set(n)

        return jt.while_loop(lambda state: state[0] != 1, step, (n, 0, jt.zeros(10, np.int32)))[1:]

    steps, seen = collatz(6)
    assert (steps, seen.tolist()) == (8, [6, 3, 10, 5, 16, 8, 4, 2, 0, 0])


def test_cond_gives_the_box_of_the_branch_taken(kernel):
    @kernel
    def choose(x, lengths, flag):
        return jt.sum(
            jt.cond(flag, lambda: x[: jt.read(lengths, 0)], lambda: x[: jt.read(lengths, 1)]) * 0 + 1
        )

    lengths = np.array([3, 7], np.int32)
    assert [choose(X, lengths, flag) for flag in (1, 0)] == [3 * 24, 7 * 24]


def test_buffers_that_swap_places(kernel):
    @kernel
    def relay(a, b):
        return jt.loop(0, 3, lambda i, pair: (pair[1].at[i].set(pair[0][i] + 1), pair[0]), (a, b))

    a, b = np.arange(4.0, dtype=np.float32), np.arange(10.0, 14, dtype=np.float32)
    result = relay(a, b)
    for i in range(3):
        a, b = np.where(np.arange(4) == i, a + 1, b), a
    np.testing.assert_array_equal(result, (a, b))


def block(x, i, j, rows=2, columns=8):
    return jt.assemble(x, jt.ones((rows, columns)), (i, j))


VERDICTS = {
    "rows": (True, lambda i, x, table: block(x, 2 * i, 0)),
    "backwards": (True, lambda i, x, table: block(x, 8 - 2 * i, 0)),
    "overlapping": (False, lambda i, x, table: block(x, i, 0)),
    "own window read": (True, lambda i, x, table: x.at[i].set(x[i] * 2)),
    "neighbour read": (False, lambda i, x, table: x.at[i].set(x[i + 1])),
    "flattened nest": (True, lambda i, x, table: block(x, 2 * (i // 3), 8 * (i % 3))),
    "wrapping": (False, lambda i, x, table: block(x, 0, 8 * (i % 3))),
    "inner loop": (True, lambda i, x, table: jt.loop(0, 2, lambda j, x: block(x, 2 * i + j, 0, 1), x)),
    "inner loop overruns": (
        False,
        lambda i, x, table: jt.loop(0, 3, lambda j, x: block(x, 2 * i + j, 0, 1), x),
    ),
    "under a condition": (
        True,
        lambda i, x, table: jt.cond(jt.read(table, i), lambda: x.at[i].set(1), lambda: x),
    ),
    "from a table": (False, lambda i, x, table: block(x, jt.read(table, i), 0)),
    "adds from a table": (True, lambda i, x, table: x.at[jt.read(table, i)].add(1)),
    "sum": (True, lambda i, x, table: x + i * 1.0),
    "recurrence": (False, lambda i, x, table: x * 2 + 1),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_dependence_analysis(name):
    parallel, body = VERDICTS[name]
    kernel = jt.kernel(lambda x, table: jt.loop(0, 5, lambda i, x: body(i, x, table), x))
    table = np.array([3, 0, 3, 1, 9], np.int32)
    assert kernel.explain(X, table).loops[0].parallel == parallel
    assert_close(kernel(X, table), kernel.with_options(backend="xla")(X, table))


def test_parallel_can_be_asserted_or_forbidden(kernel):
    def permute(parallel):
        def run(x, table):
            move = lambda i, out: out.at[jt.read(table, i)].set(x[i])  # noqa: E731
            return jt.loop(0, 10, move, jt.zeros(x.shape), parallel=parallel)

        return kernel(run)

    table = np.random.default_rng(0).permutation(10).astype(np.int32)
    assert [permute(flag).explain(X, table).loops[0].parallel for flag in (True, None, False)] == [
        True,
        False,
        False,
    ]
    np.testing.assert_array_equal(np.asarray(permute(True)(X, table))[table], X)


def test_a_large_reduction_across_trips_runs_in_parallel_and_repeats_exactly():
    @jt.kernel
    def segment_sums(x, segments):
        add = lambda i, out: out.at[jt.read(segments, i)].add(jt.exp(x[i]))  # noqa: E731
        return jt.loop(0, x.shape[0], add, jt.ones((7, x.shape[1])))

    x, segments = uniform((4001, 512)), np.arange(4001, dtype=np.int32) % 9 - 1
    expected = [1 + np.exp(f64(x[segments == segment])).sum(0) for segment in range(7)]
    assert_close(first := segment_sums(x, segments), expected)
    np.testing.assert_array_equal(segment_sums(x, segments), first)
    assert segment_sums.explain(x, segments).loops[0].parallel


def test_a_donated_input_is_updated_in_place():
    append = jt.kernel(lambda cache, row, n: cache.at[n].set(row), donate_argnames="cache")
    cache = jnp.zeros((4096, 64))
    address = cache.unsafe_buffer_pointer()
    cache = append(cache, jnp.ones(64), 7)
    assert (cache.unsafe_buffer_pointer(), cache.sum(), cache[7, 0]) == (address, 64, 1)


@pytest.mark.parametrize("parallel", [None, False])
@pytest.mark.usefixtures("two_workers")
def test_a_loop_makes_no_copy_of_its_output(parallel):
    @jt.kernel
    def rows(out, n):
        return jt.loop(0, n, lambda i, out: out.at[i].set(out[i] + 1), out, parallel=parallel)

    compiled = (
        jax.jit(rows, donate_argnums=0).lower(jax.ShapeDtypeStruct((4096, 1024), np.float32), 3).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 16


def test_a_reduction_inside_a_nest_of_one_trip_is_still_shared_out():
    @jt.kernel
    def total(x):
        def group(b, g, out):
            return jt.loop(0, 512, lambda i, out: out.at[b, g].add(jt.exp(x[b, g, i])), out)

        def batch(b, out):
            return jt.loop(0, x.shape[1], lambda g, out: group(b, g, out), out)

        return jt.loop(0, x.shape[0], batch, jt.zeros((*x.shape[:2], 1024)))

    x = uniform((1, 1, 512, 1024))
    assert_close(total(x), np.exp(f64(x)).sum(2))
    assert max(np.prod(kernel.grid) for kernel in total.explain(x).kernels) >= min(CpuModel().workers, 2)


def test_ops_that_depend_on_a_box_see_the_carry_as_it_is_cut(kernel):
    """Each of these was traced for the whole initial value, before the body turned out to cut it."""

    @kernel
    def bodies(x, rows):
        def looped(step):
            return jt.loop(0, 1, lambda _, c: step(c) + x[:rows], jt.ones(x.shape))[0, 0]

        def inner(c):
            return jt.sum(jt.loop(0, 1, lambda _, total: total + c, jt.zeros(x.shape)))

        return [
            looped(lambda c: jt.sum(jt.fill(c, 2))),
            looped(lambda c: jt.sum(jt.fill(c).reshape(2, -1))),
            looped(lambda c: jt.sum(jt.concatenate([c, c]))),
            looped(lambda c: jt.sum(jt.pad(c, ((0, 1), (0, 0)), constant_values=3))),
            looped(inner),
        ]

    assert bodies(np.zeros((4, 3), np.float32), 1) == [3 + 2 * 9, 3, 6, 3 + 9, 3]
