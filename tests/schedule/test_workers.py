"""Plans for any number of cores."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import run_python

import jtile as jt
from jtile import nn
from jtile.lowering.cpu.machine import host
from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.tiling.model import likely_trips
from jtile.primitives.control.launch import launch_p

pytestmark = pytest.mark.plans


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def estimate(region):
    def time(eqn):
        if eqn.primitive is launch_p:
            return eqn.params["plan"].time
        return sum(map(estimate, eqn.regions)) * (likely_trips(eqn) if "body" in eqn.params else 1)

    return sum(map(time, region.eqns))


def gram_by_blocks(x):
    def add(i, total):
        return total + x[jt.ds(i, 64)].T @ x[jt.ds(i, 64)]

    return jt.loop(0, x.shape[0], add, jt.zeros((x.shape[1],) * 2), step=64)


def product_by_thirds(x, w):
    rows = -(-x.shape[0] // 3)
    blank = jt.zeros((x.shape[0], w.shape[1]))
    return jt.loop(
        0, x.shape[0], lambda i, out: out.at[jt.ds(i, rows)].set(x[jt.ds(i, rows)] @ w), blank, step=rows
    )


def segment_sum(x, ids):
    return jt.scatter_add(jt.zeros((1000, x.shape[1])), ids, x)


PROGRAMS = {
    "softmax": lambda m, n: (jt.softmax, shaped(m, n)),
    "column sums": lambda m, n: (lambda x: jt.sum(x * x, 0), shaped(m, n)),
    "product": lambda m, n: (lambda x, w: jt.relu(x @ w), shaped(m, n), shaped(n, n)),
    "thin product": lambda m, n: (jt.matmul, shaped(1, m), shaped(m, n)),
    "fold": lambda m, n: (gram_by_blocks, shaped(8 * m, min(n, 256))),
    "few trips": lambda m, n: (product_by_thirds, shaped(m, n), shaped(n, n)),
    "segment sum": lambda m, n: (segment_sum, shaped(16 * m, n), shaped(16 * m, dtype="int32")),
}


def plan(workers, function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(host.THREADS_VARIABLE, str(workers))
        return jt.kernel(lambda *args: function(*args)).explain(*args)


@settings(deadline=None, derandomize=True, database=None, max_examples=60)
@given(
    st.sampled_from(sorted(PROGRAMS)),
    st.integers(3, 4096),
    st.integers(3, 4096),
    st.integers(1, 191),
    st.data(),
)
def test_more_workers_never_give_a_slower_plan(name, m, n, fewer, data):
    more, case = data.draw(st.integers(fewer + 1, 192)), PROGRAMS[name](m, n)
    assert estimate(plan(more, *case).lowered) <= 1.1 * estimate(
        plan(fewer, *case).lowered
    )  # the search is greedy


@pytest.mark.parametrize("name", PROGRAMS)
def test_large_work_is_planned_for_many_workers(name):
    kernels = plan(64, *PROGRAMS[name](4096, 4096)).kernels
    assert max(min(kernel.threads, math.prod(kernel.grid)) for kernel in kernels) >= 32
    assert not any(kernel.threaded for kernel in plan(64, *PROGRAMS[name](8, 8)).kernels)


def test_a_softmax_of_a_million_uses_many_workers():
    [kernel] = plan(64, jt.softmax, shaped(1024, 1024)).kernels
    assert kernel.threads >= 16


def test_the_gradient_of_attention_takes_little_more_memory_on_many_workers(monkeypatch):
    def temporaries(workers):
        monkeypatch.setenv(host.THREADS_VARIABLE, str(workers))
        jax.clear_caches()
        gradient = jax.grad(lambda *args: nn.attention(*args, causal=True).sum(), (0, 1, 2))
        args = shaped(1, 4096, 8, 64), shaped(1, 4096, 2, 64), shaped(1, 4096, 2, 64)
        return jax.jit(gradient).lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(64) <= 2 * temporaries(2)


def test_sixty_four_threads_wake_one_another_and_do_every_task_once():
    script = """
        import numpy as np, jtile as jt
        x = np.arange(1 << 22, dtype=np.int32).reshape(4096, -1)
        add = jt.kernel(lambda x, n: jt.loop(0, n, lambda i, y: y.at[i].add(x[i]), x))
        for n in [*range(70), 4096] * 3:
            assert np.array_equal(add(x, n), x * (1 + (np.arange(4096)[:, None] < n)))
        print(add.explain(x, 1).kernels[0].threads)
    """
    assert run_python(script, PJRT_NPROC="64", JTILE_NUM_THREADS="64").strip() == "64"


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5", "99999"])
def test_a_bad_thread_count_is_named(text, monkeypatch):
    monkeypatch.setenv(host.THREADS_VARIABLE, text)
    with pytest.raises(jt.ArgumentError, match=host.THREADS_VARIABLE):
        jt.kernel(lambda x: x + 1)(jnp.ones(3))


def test_the_thread_count_may_exceed_the_cores(monkeypatch):
    monkeypatch.setenv(host.THREADS_VARIABLE, "192")
    x = np.random.default_rng(0).normal(size=(512, 2048)).astype(np.float32)
    assert get_target().workers == 192
    np.testing.assert_allclose(jt.kernel(gram_by_blocks)(x.T), x @ x.T, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 48),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "9600000 100000"}, 48),
        (
            "3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
    ],
)
def test_a_containers_quota_caps_the_cores(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(48), raising=False)
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": x for n, x in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_cores(tmp_path) == cores


def test_cache_sizes_come_from_the_system(tmp_path):
    for index, cache in enumerate(
        [("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "2048K")]
    ):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}").mkdir(parents=True)
        for name, text in zip(("level", "type", "size"), cache):
            (folder / name).write_text(text + "\n")
    assert host.cache_sizes(tmp_path) == {1: 48 << 10, 2: 2 << 20}


def test_a_reservation_that_cannot_be_met_names_its_line():
    def function(x, n):
        table = x[:n, None] * x[None, :n]
        return jt.sum(jt.cumsum(jt.cumsum(table, 0), 1))

    with pytest.raises(jt.UnsupportedError, match=r"(?s)GB at once.*test_workers.py"):
        jt.kernel(function)(jnp.ones(1 << 23), 5)


@pytest.mark.parametrize("add", [False, True])
def test_the_strips_of_a_few_long_sequences_join_their_grid(add):
    @jt.kernel
    def attend(x, lengths):
        def sequence(b, out):
            rows = x[b, : jt.read(lengths, b)]
            return jt.assemble(out, (jt.softmax(rows @ rows.T) @ rows)[None], (b, 3, 0), add=add)

        return jt.loop(0, 3, sequence, jt.ones((3, 1600, 8)))

    x, lengths = (
        np.random.default_rng(0).normal(size=(3, 1500, 8)).astype(np.float32),
        np.array([1500, 0, 77]),
    )
    expected = np.ones((3, 1600, 8))
    for b, n in enumerate(lengths):
        expected[b, 3 : 3 + n] = add + (jax.nn.softmax(x[b, :n] @ x[b, :n].T) @ x[b, :n] if n else 0)
    assert any(len(kernel.grid) == 2 for kernel in attend.explain(x, lengths).kernels)
    np.testing.assert_allclose(attend(x, lengths), expected, atol=1e-4)
