"""Merging cube and vector groups: first on a model machine, then in real programs."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from support import assert_close, f64, uniform

import jtile as jt
from jtile.lowering.tiling.merge import Group, GroupGraph, merge_scopes, merge_units

pytestmark = pytest.mark.plans


class Op(NamedTuple):
    number: int
    cost: float
    scope: str | None


class LaneMachine:
    """Kernels run in parallel, each with one cube lane and two vector lanes."""

    merge_cap = 1e7

    def __init__(self, graph):
        self.needs = {group: set(before) for group, before in graph.before.items()}

    def duration(self, group):
        lanes, ends = {"cube": [0], "vector": [0, 0]}, {}
        for part in group.origins:
            free = lanes[min(part.units)]
            start = max([free.pop(0), *(ends.get(other, 0) for other in self.needs[part])])
            ends[part] = start + sum(op.cost for op in part.ops)
            free[:] = sorted([*free, ends[part]])
        return max(ends.values())

    def finish_time(self, durations, producers):
        def end(group):
            return durations[group] + max((end(other) + 1500 for other in producers(group)), default=0)

        return max(map(end, durations))


class Network:
    def __init__(self):
        self.graph, self.numbers, self.users = GroupGraph(lambda op: op.number), itertools.count(), {}

    def group(self, unit, count, *inputs, scope=None, first_cost=50):
        ops = [Op(next(self.numbers), 50 if n else first_cost, scope) for n in range(count)]
        for source in inputs:
            self.users.setdefault(source.ops[-1], []).append(ops[0])
        return self.graph.add(Group(ops, frozenset([unit])), [source.ops[-1] for source in inputs])

    def merged(self):
        machine = LaneMachine(self.graph)
        merge_scopes(self.graph, lambda op: op.scope)
        merge_units(self.graph, [(1024, [op, *users]) for op, users in self.users.items()], machine)
        return self.graph.in_order()


def test_a_cube_group_merges_with_both_its_consumers():
    network = Network()
    for _ in range(2):
        cube = network.group("cube", 6)
        network.group("vector", 3, cube)
        network.group("vector", 3, cube)
    assert [[len(part.ops) for part in group.origins] for group in network.merged()] == [[6, 3, 3]] * 2


@pytest.mark.parametrize(("scope", "first_cost", "groups"), [(None, 50, 3), ("fused", 50, 2), (None, 2e7, 4)])
def test_scopes_and_the_cap(scope, first_cost, groups):
    network = Network()
    network.group("vector", 6, network.group("cube", 6, first_cost=first_cost))
    network.group("vector", 1, network.group("vector", 1, scope=scope), scope=scope)
    assert len(network.merged()) == groups


def test_a_scope_takes_in_what_lies_between():
    network = Network()
    network.group("vector", 1, network.group("vector", 1, network.group("vector", 1, scope="s")), scope="s")
    assert len(network.merged()) == 1


def test_no_merge_makes_a_cycle():
    network = Network()
    cube = network.group("cube", 1)
    middle = network.group("cube", 1, network.group("vector", 1, cube), first_cost=2e7)
    network.group("vector", 1, cube, middle)
    assert len(network.merged()) == 4


def mlp(x, w1, w2):
    normed = x * jt.rsqrt(jt.mean(x * x, -1, keepdims=True) + 1e-6)
    return jt.relu(normed @ w1) @ w2


def plan(fn, *shapes):
    return jt.kernel(fn).explain(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


def test_a_tall_mlp_writes_out_no_intermediate():
    [kernel] = plan(mlp, (8192, 128), (128, 512), (512, 128)).kernels
    assert kernel.unit == "mixed"
    assert [group[-1] for group in kernel.groups] == ["multiply", "matmul", "relu", "matmul"]


@pytest.mark.usefixtures("two_workers")
def test_a_wide_mlp_keeps_its_activation_in_the_first_matmul():
    kernels = plan(mlp, (16, 4096), (4096, 16384), (16384, 4096)).kernels
    assert [("matmul",), ("relu",)] in [list(kernel.groups[-2:]) for kernel in kernels]


def test_fuse_and_auto_merge_decide_the_kernels(kernel):
    def hinted(scope):
        def run(*args):
            with scope():
                return mlp(*args)

        return run

    wide, tall = [(16, 4096), (4096, 16384), (16384, 4096)], [(8192, 128), (128, 512), (512, 128)]
    assert len(plan(hinted(jt.fuse), *wide).kernels) == 1
    apart = plan(hinted(lambda: jt.tiles(auto_merge=False)), *tall).kernels
    assert [one.unit for one in apart] == ["vector", "cube", "vector", "cube"]
    x, w1, w2 = uniform((70, 32)), uniform((32, 80)), uniform((80, 16))
    expected = np.maximum(f64(x) / np.sqrt(np.mean(f64(x) ** 2, -1, keepdims=True) + 1e-6) @ w1, 0) @ w2
    for scope in (jt.fuse, lambda: jt.tiles(vec=(8, 16), cube=(16, 16, 32), split_k=2)):
        assert_close(kernel(hinted(scope))(x, w1, w2), expected)


def test_a_concatenation_shares_its_producers_kernel(kernel):
    def rotate(x):
        a, b = jt.split(jt.exp(x), 2, -1)
        with jt.tiles(vec=(8, 1024)):
            return jt.concatenate([a - b, a + b, x], -1)

    assert len(plan(rotate, (4096, 128)).kernels) == 1
    x = uniform((21, 6))
    a, b = np.split(np.exp(f64(x)), 2, -1)
    assert_close(kernel(rotate)(x), np.concatenate([a - b, a + b, x], -1))


def test_overlapping_assembles_keep_their_order(kernel):
    @kernel
    def twice(x):
        with jt.tiles(vec=(2, 4)):
            y = x * 2
            return jt.assemble(jt.assemble(jt.zeros((12, 8)), y, (0, 0)), -y, (3, 0))

    x = uniform((8, 8))
    np.testing.assert_array_equal(twice(x), np.concatenate([2 * x[:3], -2 * x, np.zeros((1, 8))]))


def test_updating_a_window_from_itself_copies_no_more_than_the_window():
    update = jt.kernel(lambda x, n: x.at[jt.ds(n, 256)].set(jt.tanh(x[jt.ds(n + 1, 256)])))
    compiled = (
        jax.jit(update, donate_argnums=0)
        .lower(jax.ShapeDtypeStruct((1 << 16, 1024), np.float32), 3)
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 22


def test_column_sums_fuse_with_row_wise_ops():
    def backward(x):
        rows = jt.softmax(x)
        return rows, jt.sum(rows * x, 0)

    x = uniform((2000, 300))
    assert len(plan(backward, x.shape).kernels) == 2  # the second adds up the blocks
    rows = np.exp(f64(x)) / np.exp(f64(x)).sum(1, keepdims=True)
    for result, expected in zip(jt.kernel(backward)(x), (rows, (rows * x).sum(0))):
        assert_close(result, expected)


def test_a_split_sum_does_not_fuse_with_an_op_that_needs_its_axis_whole():
    x = uniform((4000, 100))
    assert_close(jt.kernel(lambda x: jt.sum(jt.cumsum(x, 0), 0))(x), np.cumsum(f64(x), 0).sum(0))


def test_large_ops_inside_a_loop_keep_no_large_intermediate(kernel, backend):
    @kernel
    def attend(q, k, lengths):
        def sequence(b, out):
            n = jt.read(lengths, b)
            return out.at[b].set(jt.softmax(q[b, :n] @ k[b, :n].T) @ k[b, :n])

        return jt.loop(0, q.shape[0], sequence, jt.zeros_like(q))

    q, k, lengths = uniform((3, 700, 8)), uniform((3, 700, 8), seed=1), np.array([700, 0, 301], np.int32)
    expected = np.zeros(q.shape)
    for b, n in enumerate(lengths):
        weights = np.exp(f64(q[b, :n]) @ k[b, :n].T)
        expected[b, :n] = weights / weights.sum(1, keepdims=True) @ k[b, :n]
    assert_close(attend(q, k, lengths), expected)
    if backend == "cpu":
        long = jax.ShapeDtypeStruct((3, 4096, 64), np.float32)
        assert (
            jax.jit(attend).lower(long, long, lengths).compile().memory_analysis().temp_size_in_bytes
            < 1 << 24
        )


@pytest.mark.parametrize(
    ("hints", "grid", "tiles"),
    [
        ({"cube": (16, 32, 64)}, (7, 4), (16, 64)),
        ({"cube": ((16, 48), 32, (64, 128))}, (3, 2), (16, 64)),
        ({"cube": (16, 32, 64), "reuse": 4}, (2, 4), (16, 64)),
    ],
)
def test_cube_hints_shape_tasks_and_tiles(kernel, backend, hints, grid, tiles):
    @kernel
    def product(a, b, rows):
        with jt.tiles(**hints):
            return jt.fill(a[:rows] @ b)

    a, b = uniform((100, 40)), uniform((40, 200))
    for rows in (100, 37):
        assert_close(product(a, b, rows), (f64(a) @ b) * (np.arange(100) < rows)[:, None])
    if backend != "xla":
        [report] = product.explain(a, b, 0).kernels
        assert (report.grid, report.tiles) == (grid, tiles)
        assert "k is not used" in report.notes[0]


@pytest.mark.usefixtures("two_workers")
def test_stage_bytes_limits_what_a_tile_loads():
    def product(a, b):
        with jt.tiles(stage_bytes=100_000):
            return a @ b

    [report] = plan(product, (1024, 128), (128, 1024)).kernels
    assert (
        sum(report.tiles) * 128 * 4
        <= 100_000
        < sum(plan(jt.matmul, (1024, 128), (128, 1024)).kernels[0].tiles) * 512
    )


def attend(q, k):
    return jt.softmax(q @ k.T) @ k


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.usefixtures("two_workers")
def test_scores_are_never_whole_even_in_a_gradient():
    def slopes(attention):
        return jax.grad(lambda q, k: (attention(q, k) ** 2).sum(), (0, 1))

    q, k = uniform((1300, 8)), uniform((1500, 8), seed=1)
    ours = jt.kernel(lambda q, k: attend(q[: jt.read(jt.full((), 1234))], k))
    assert "strips" in str(ours.explain(q, k).stages["strips"])
    expected = slopes(lambda q, k: jax.nn.softmax(q[:1234] @ k.T) @ k)(q, k)
    for got, wanted in zip(slopes(ours)(q, k), expected):
        assert_close(got, wanted, 1e-4)
    long = jax.ShapeDtypeStruct((32768, 16), np.float32)
    assert temporary_bytes(slopes(jt.kernel(attend)), long, long) < 32768**2 // 8


def test_scratch_for_segments_does_not_grow_with_the_square_of_their_array(monkeypatch):
    @jt.kernel
    def by_segments(x, offsets):
        def segment(i, out):
            a, b = jt.read(offsets, i), jt.read(offsets, i + 1)
            return out.at[a:b].set(attend(x[a:b], x[a:b]))

        return jt.loop(0, offsets.shape[0] - 1, segment, jt.zeros_like(x), parallel=True)

    monkeypatch.setenv("JTILE_NUM_THREADS", "2")
    x, offsets = uniform((100_000, 16)), np.int32([0, 3, 3, 90])
    assert temporary_bytes(by_segments, x, offsets) < 64 << 20
    assert_close(by_segments(x, offsets)[3:90], jax.nn.softmax(x[3:90] @ x[3:90].T) @ x[3:90])


@pytest.mark.parametrize("tied", [False, True])
def test_a_fuse_scope_leaves_the_splitting_of_other_ops_alone(kernel, tied):
    @kernel
    def function(x, w, y):
        with jt.tiles(split_k=4):
            product = x @ w
        with jt.fuse():
            return product, jt.loop(0, 2, lambda _, c: jt.exp(c), y + jt.tanh(product[0, 0]) if tied else y)

    x, w, y = uniform((2, 4096)), uniform((4096, 8), seed=1), uniform((5,))
    product, fused = function(x, w, y)
    assert_close(product, f64(x) @ w)
    assert_close(fused, np.exp(np.exp(y + np.tanh((f64(x) @ w)[0, 0]) * tied)), 1e-3)
    assert (4,) in [report.grid for report in function.with_options(backend="cpu").explain(x, w, y).kernels]
