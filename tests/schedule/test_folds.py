"""Scatters and sums across trips, however they are shared among the workers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jtile as jt
from jtile import nn
from jtile.lowering.cpu.machine.costs import CpuModel

pytestmark = pytest.mark.plans
WAYS = {
    "alone": {},
    "copies": {"thread_time": 0.1, "private_time": lambda *_: 0.0},
    "owners": {"thread_time": 0.1, "most_copies": lambda *_: 1, "stripe_bytes": 1},
}


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setenv("JTILE_NUM_THREADS", "16")
    jax.clear_caches()
    yield
    jax.clear_caches()


def run(way, function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JTILE_NUM_THREADS", "5")
        for name, value in WAYS[way].items():
            patch.setattr(CpuModel, name, value)
        return jt.kernel(function)(*args)


def temporaries(function, *args, **options):
    return jax.jit(function, **options).lower(*args).compile().memory_analysis().temp_size_in_bytes


@settings(deadline=None, derandomize=True, database=None, max_examples=40)
@given(
    way=st.sampled_from(sorted(WAYS)),
    add=st.booleans(),
    looped=st.booleans(),
    dtype=st.sampled_from(["int8", "uint8", "int32", "uint32"]),
    size=st.sampled_from([7, 100, 300]),
    width=st.sampled_from([1, 3, 40]),
    seed=st.integers(0, 99),
)
def test_scatters_are_those_of_numpy(way, add, looped, dtype, size, width, seed):
    rng = np.random.default_rng(seed)
    table, rows = (rng.integers(-9, 9, (n, width)).astype(np.float32) for n in (size, 200))
    at = rng.integers(-3, size + 3, 200).astype(dtype)
    at[rng.integers(200, size=2)] = np.iinfo(dtype).min, np.iinfo(dtype).max
    count, valid = int(rng.integers(0, 201)), int(rng.integers(0, size + 1))
    write = jt.scatter_add if add else jt.scatter

    def function(table, at, rows, count, valid):
        at, table = at[:count], table[:valid]
        if not looped:
            return write(table, at, rows)
        return jt.loop(0, count, lambda i, t: write(t, at[jt.ds(i, 16)], rows[jt.ds(i, 16)]), table, step=16)

    expected = table * (np.arange(size)[:, None] < valid)
    for index, row in zip(at[:count].tolist(), rows):
        if 0 <= index < valid:
            expected[index] = row + add * expected[index]
    np.testing.assert_array_equal(run(way, function, table, at, rows, count, valid), expected)


@settings(deadline=None, derandomize=True, database=None, max_examples=30)
@given(st.sampled_from(sorted(WAYS)), st.sampled_from([1, 4, 6]), st.booleans(), st.integers(0, 99))
def test_windows_that_overlap_add_up(way, size, aligned, seed):
    rng = np.random.default_rng(seed)
    x, starts = rng.integers(-9, 9, (30, size, 8)).astype(np.float32), rng.integers(-2, 70, (2, 30))
    scale = size if aligned else 1

    def function(x, starts):
        def head(h, carry):
            def trip(i, carry):
                at, part = (h, jt.read(starts, h, i) * scale, 0), x[i][None] * 2
                sums, squares = (jt.assemble(t, p, at, add=True) for t, p in zip(carry, (part, part * part)))
                return sums, squares, carry[2].at[h, i].set(jt.sum(part))

            return jt.loop(0, 30, trip, carry)

        return head(
            jt.read(starts, 0, 0) * 0 + 1,
            head(0, (jt.ones((2, 64, 8)), jt.zeros((2, 64, 8)), jt.zeros((2, 30)))),
        )

    sums, squares = np.ones((2, 500, 8)), np.zeros((2, 500, 8))
    for (h, i), start in np.ndenumerate(starts * scale):
        if start >= 0:
            sums[h, start : start + size] += 2 * x[i]
            squares[h, start : start + size] += 4 * x[i] ** 2
    expected = sums[:, :64], squares[:, :64], np.stack([2 * x.sum((1, 2))] * 2)
    jax.tree.map(np.testing.assert_array_equal, run(way, function, x, starts.astype(np.int32)), expected)


@pytest.mark.parametrize("backend", ["cpu", "interpret", "xla"])
def test_a_scatter_may_read_the_table_that_it_writes(backend):
    def shift(table):
        def trip(_, table):
            return jt.scatter(table, jt.arange(4) + 1, table[:4] * 2)

        return jt.loop(0, 2, trip, table), table + 1

    table = expected = np.arange(40.0, dtype=np.float32).reshape(5, 8)
    for _ in range(2):
        expected = np.concatenate([expected[:1], expected[:4] * 2])
    jax.tree.map(
        np.testing.assert_array_equal, jt.kernel(shift, backend=backend)(table), (expected, table + 1)
    )


@pytest.mark.parametrize("parallel", [None, True])
def test_a_scatter_add_across_trips_is_a_fold(parallel, workers):
    @jt.kernel
    def totals(x, at):
        def trip(i, sums):
            return jt.scatter_add(sums, at[jt.ds(i, 256)], jt.exp(x[jt.ds(i, 256)]))

        return jt.loop(0, len(x), trip, jt.zeros((50, 32)), step=256, parallel=parallel)

    def reference(x, at):
        return jnp.zeros((50, 32)).at[at].add(jnp.exp(x))

    rng = np.random.default_rng(0)
    args = rng.normal(size=(1 << 15, 32)).astype(np.float32), rng.integers(0, 50, 1 << 15)
    assert totals.explain(*args).kernels[0].threads > 2
    np.testing.assert_allclose(totals(*args), reference(*args), rtol=1e-5)
    ours, theirs = (jax.grad(lambda *args, f=f: jnp.sum(f(*args) ** 2))(*args) for f in (totals, reference))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_scatters_copy_no_table():
    table, at, rows = jnp.zeros((1 << 14, 64)), jnp.zeros((9, 4), int), jnp.ones((4, 64))
    once = jt.kernel(lambda table, at, rows: jt.scatter(table, at[0], rows))
    often = jt.kernel(lambda table, at, rows: jt.loop(0, 9, lambda i, t: jt.scatter(t, at[i], rows), table))
    for kernel in (once, often):
        assert temporaries(kernel, table, at, rows, donate_argnums=0) < table.nbytes / 100
        assert "scatter_into" in str(kernel.explain(table, at, rows).lowered)


def test_the_gradient_of_a_gather_is_shared_with_no_copy_of_the_table(workers):
    rng = np.random.default_rng(0)
    table, at, g = jnp.zeros((8192, 256)), rng.integers(0, 8192, (8, 4096)), jnp.ones((8, 4096, 256))

    def gradient(table, at, g):
        return jax.vjp(lambda table: jt.kernel(lambda table, at: table[at])(table, at), table)[1](g)[0]

    assert temporaries(gradient, table, at, g) < table.nbytes
    assert all(kernel.threaded for kernel in jt.explain(gradient, table, at, g).kernels)
    np.testing.assert_array_equal(gradient(table, at, g)[:, 7], np.bincount(at.ravel(), minlength=8192))


@pytest.mark.parametrize("window", [None, 200])
def test_attentions_gradient_in_key_major_order(window, workers, monkeypatch):
    monkeypatch.setattr(CpuModel, "most_copies", lambda *_: 1)
    rng = np.random.default_rng(0)
    args = [rng.normal(size=(1, 1100, heads, 32)).astype(np.float32) for heads in (2, 1, 1)]

    def gradient(attention, **options):
        return jax.grad(lambda *args: jnp.sum(attention(*args, **options) ** 2), (0, 1, 2))

    ours = gradient(nn.attention, causal=True, window=window)
    theirs = gradient(
        jax.nn.dot_product_attention, is_causal=True, local_window_size=window and (window - 1, 0)
    )
    assert all(one.threaded for one in jt.explain(ours, *args).kernels if one.unit != "vector")
    for a, b in zip(ours(*args), theirs(*args)):
        np.testing.assert_allclose(a, b, atol=1e-3)


@settings(deadline=None, derandomize=True, database=None, max_examples=25)
@given(st.sampled_from(["flat", "nested", "guarded", "merged"]), st.integers(0, 200), st.integers(0, 99))
def test_an_online_softmax_is_split_among_the_workers(form, length, seed):
    rng = np.random.default_rng(seed)
    scores, values = (
        rng.normal(size=(3, 200)).astype(np.float32) * 30,
        rng.normal(size=(200, 8)).astype(np.float32),
    )
    scores[1, rng.random(200) < 0.9] = scores[2] = -np.inf

    def attend(scores, values, length):
        def take(i, state):
            return jt.softmax_update(state, scores[:, :length][:, jt.ds(i, 8)], values[:length][jt.ds(i, 8)])

        blank = jt.softmax_init((3, 8))
        body = {
            "flat": take,
            "nested": lambda i, state: jt.loop(i, i + 16, take, state, step=8),
            "guarded": lambda i, state: jt.cond(i < length, lambda: take(i, state), lambda: state),
            "merged": lambda i, state: jt.softmax_merge(state, take(i, blank)),
        }[form]
        return jt.loop(8, 200, body, take(0, blank), step=16 if form == "nested" else 8).result()

    weights = np.exp(scores[:, :length].astype(np.float64))
    expected = weights @ values[:length] / np.maximum(weights.sum(1, keepdims=True), 1e-300)
    assert jt.kernel(attend).explain(scores, values, length).loops[0].parallel
    np.testing.assert_allclose(run("copies", attend, scores, values, length), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("step", "is_fold"),
    [
        (lambda m, a, b, x: (m.maximum(x, a), m.minimum(b, x)), True),
        (lambda m, a, b, x: (m.maximum(a, x), b + x), True),
        (lambda m, a, b, x: (m.maximum(a, x), b + a), False),
        (lambda m, a, b, x: (m.minimum(m.maximum(a, x), x + 1), b), False),
        (lambda m, a, b, x: (m.maximum(b, x), m.maximum(a, -x)), False),
        (lambda m, a, b, x: (m.maximum(a - 1, x), b), False),
        (lambda m, a, b, x: (m.maximum(a, x), m.maximum(b, a - x)), False),
    ],
)
def test_only_a_true_running_peak_is_a_fold(step, is_fold):
    def function(x):
        return jt.loop(1, 40, lambda i, carry: step(jt, *carry, x[i]), (x[0], x[0] * 2))

    x = np.random.default_rng(0).integers(-99, 99, (40, 6, 1)).astype(np.float32)
    expected = x[0], x[0] * 2
    for row in x[1:]:
        expected = step(np, *expected, row)
    assert jt.kernel(function).explain(x).loops[0].parallel == is_fold
    jax.tree.map(np.testing.assert_array_equal, run("copies", function, x), expected)
