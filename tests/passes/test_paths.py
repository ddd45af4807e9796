"""Ranks, paths and segments: what `explain` reports, and that the results are right."""

import numpy as np
import pytest
from support import assert_close, f64, uniform

import jtile as jt
from jtile.lowering.cpu.machine.costs import CpuModel
from jtile.lowering.pipeline import stages

pytestmark = pytest.mark.plans

X = uniform((352, 32))
BLOCKS = f64(X).reshape(-1, 32, 32)


def path_counts(kernel, *args):
    [loop] = kernel.explain(*args).loops
    return {rank: len(paths) for rank, paths in loop.paths.items()}


def test_a_sum_of_views_has_one_path_at_each_rank(kernel):
    @kernel
    def total(x):
        def add(i, acc):
            return acc + jt.view(x, (32, 32), (32 * i, 0))

        return jt.loop(0, 10, add, jt.zeros((32, 32)), unroll=jt.powers_of_2(16))

    assert list(path_counts(total, X).items()) == [(16, 1), (8, 1), (4, 1), (2, 1), (1, 1)]
    assert_close(total(X), BLOCKS[:10].sum(0))


def test_begin_and_end_give_four_paths_at_each_rank(kernel):
    @kernel
    def weighted(x, n):
        def add(i, acc):
            v = jt.fill(jt.view(x, (32, 32), (32 * i, 0)))
            return acc + jt.cond(
                jt.is_loop_begin(i),
                lambda: jt.cond(jt.is_loop_end(i), lambda: v * 2, lambda: v * 3),
                lambda: jt.cond(jt.is_loop_end(i), lambda: v * 5, lambda: v),
            )

        return jt.loop(0, jt.minimum(n, 10), add, jt.zeros((32, 32)), unroll=jt.powers_of_2(16))

    assert path_counts(weighted, X, 3) == dict.fromkeys((16, 8, 4, 2, 1), 4)
    for n, weights in {
        1: [2],
        2: [3, 5],
        7: [3, *[1] * 5, 5],
        8: [3, *[1] * 6, 5],
        99: [3, *[1] * 8, 5],
    }.items():
        assert_close(weighted(X, n), np.tensordot(weights, BLOCKS[: len(weights)], 1))
    assert not np.any(weighted(X, 0))


def test_variants_join_the_ranks(kernel):
    @kernel
    def add(a, b, trips):
        def body(rank):
            def trip(i, carry):
                left, right = (jt.view(t, (32 * rank, 32), (32 * i, 0)) for t in (a, b))
                return jt.assemble(carry[0], left + right, (32 * i, 0)), carry[1] + (rank > 1) * 10**rank

            return trip

        variants = {2: body(2), 3: body(3)}
        return jt.loop(
            0, trips, body(1), (jt.zeros(a.shape), 0), unroll=jt.powers_of_2(16), variants=variants
        )

    assert add.explain(X, X, 3).loops[0].ranks == (16, 8, 4, 3, 2, 1)
    for trips, variants_used in {3: 1000, 7: 1000, 10: 100, 11: 1000}.items():
        result, used = add(X, 2 * X, trips)
        assert_close(result, 3 * f64(X) * (np.arange(352) < 32 * trips)[:, None])
        assert used == variants_used


def doubled(t):
    return jt.loop(0, 2, lambda i, t: t * 2, t)


def shifted(t):
    return jt.loop(0, 3, lambda i, t: t + 1, t)


def loop_then_ops(t, x):
    return doubled(t) - 1


def ops_then_either_loop(t, x):
    return jt.cond(x > 0, doubled, shifted, t - 1)


def repeated_condition(t, x):
    t = doubled(jt.cond(x > 0, lambda: t + 1, lambda: t - 1))
    t = jt.cond(x > 0, lambda: t * 3, lambda: t * 5)
    return jt.cond(jt.minimum(x, 0) < 1, lambda: t + 7, lambda: t)


def alternating(t, x):
    return shifted(doubled(jt.cond(x > 0, lambda: t + 1, lambda: t - 1)) * 3) * 5


@pytest.mark.parametrize(
    ("fn", "segments", "results"),
    [
        (loop_then_ops, [2], (39, 39)),
        (ops_then_either_loop, [2, 2], (36, 12)),
        (repeated_condition, [3, 3], (139, 187)),
        (alternating, [5, 5], (675, 555)),
    ],
)
def test_top_level_paths_and_segments(kernel, fn, segments, results):
    t, compiled = np.full(4, 10, np.float32), kernel(fn)
    assert [len(path.segments) for path in compiled.explain(t, 1).paths] == segments
    assert [compiled(t, x).tolist() for x in (1, 0)] == [[value] * 4 for value in results]


def test_segments_list_their_inputs_and_outputs_once():
    @jt.kernel
    def stages(a, b):
        t = a * b + a
        t = jt.loop(0, 8, lambda i, t: jt.cond(i < 6, lambda: t + b, lambda: t * b), t)
        return doubled(t) + a + a

    [path] = stages.explain(X, X).paths
    assert [segment.kind for segment in path.segments] == ["ops", "loop", "loop", "ops"]
    inputs = [[name.split(":")[0] for name in segment.inputs] for segment in path.segments]
    outputs = [[name.split(":")[0] for name in segment.outputs] for segment in path.segments]
    assert [len(names) for names in outputs] == [1] * 4
    assert inputs == [["a", "b"], [*outputs[0], "b"], outputs[1], [*outputs[2], "a"]]


def test_implied_conditions_do_not_fork():
    def body(t, n):
        t = jt.cond(n > 10, lambda: t + 1, lambda: t - 1)
        return jt.cond(n > 5, lambda: t * 2, lambda: t * 3)

    conditions = [path.conditions for path in jt.kernel(body).explain(X, 0).paths]
    assert conditions == [("n >= 11",), ("n < 11", "n >= 6"), ("n < 11", "n < 6")]


def test_many_conditions_stay_within_the_bound_on_paths(kernel):
    @kernel
    def chain(t, flags):
        for n in range(12):
            t = jt.cond(jt.read(flags, n), lambda t: t * 2, lambda t: t + 1, t)
        return t

    flags, expected = np.arange(12, dtype=np.int32) % 3, np.ones(4)
    for flag in flags:
        expected = expected * 2 if flag else expected + 1
    assert len(chain.explain(np.ones(4, np.float32), flags).paths) == 8
    assert_close(chain(np.ones(4, np.float32), flags), expected)


def test_whole_tiles_have_static_extents(kernel, backend):
    @kernel
    def scaled(x, n):
        def tile(i, out):
            return jt.assemble(out, jt.view(x, (8, 32), (i, 0), valid=(n - i, None)) * 2, (i, 0))

        return jt.loop(0, n, tile, jt.zeros(x.shape), step=8)

    for n in (0, 5, 8, 21, 352, 400):
        np.testing.assert_array_equal(scaled(X, n), 2 * X * (np.arange(352) < n)[:, None])
    if backend != "xla":
        plan = scaled.explain(X, 0)
        assert (plan.loops[0].tile_paths, len(plan.loops[0].paths[1])) == (2, 1)
        products = [eqn.outvars[0].aval.is_full for eqn in plan.lowered.walk() if eqn.label == "multiply"]
        assert sorted(products) == [False, True]


def test_a_fork_never_copies_a_buffer_that_it_only_hands_on():
    """Each trip would write its copy back whole, over the work of the trips running beside it."""

    @jt.kernel
    def two_outputs(x):
        def row(i, outs):
            first = outs[0].at[i].set(jt.exp(x[i]))
            return first, jt.assemble(outs[1], jt.view(x, (1, 8), (i, 0), (1, i % 11)), (i, 0))

        return jt.loop(0, len(x), row, (x, x[:, :16]))

    x = uniform((256, 1024))
    assert_close(two_outputs(x)[0], np.exp(f64(x)))
    *_, (_, lowered) = stages(two_outputs.trace(x).jaxpr, CpuModel(), "two_outputs")
    [fork] = [eqn for eqn in lowered.walk() if eqn.primitive.name == "cond"]
    assert [var.aval.shape for var in fork.outvars] == [(256, 16)]
