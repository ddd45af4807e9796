"""No input makes native code touch memory outside its arrays, however it is called.

Kernels run against guard pages, where a stray access kills the process, and must agree with `"xla"`.
"""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import guard_pages
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import run_python

import jtile as jt

SHAPE, WINDOW = (13, 37), (11, 35)


def numbers(shape, dtype="float32", seed=0):
    """Small integers, so that sums in any order are exact."""
    return jnp.asarray(np.random.default_rng(seed).integers(-3, 4, shape), dtype)


def check_guarded(fn, calls):
    native, reference = jt.kernel(fn, backend="cpu"), jt.kernel(fn, backend="xla")
    with guard_pages.guarded():
        for args in calls:
            scalars = str([x for x in args if isinstance(x, int)])
            for actual, expected in zip(
                *(jax.tree.leaves(k(*args)) for k in (native, reference)), strict=True
            ):
                assert actual.shape == expected.shape
                np.testing.assert_allclose(
                    np.float64(actual), np.float64(expected), 1e-5, 1e-6, err_msg=scalars
                )


def extremes(bits=32):
    top = 2 ** (bits - 1)
    return [
        -top,
        -top + 1,
        -top // 2,
        -38,
        -1,
        0,
        1,
        12,
        13,
        36,
        37,
        38,
        top // 37,
        top // 2,
        top - 35,
        top - 1,
    ]


def wild_windows(bits=32):
    """Offsets and valid extents: each wild on its own, then all at once."""
    tame, rng = [2, 2, 11, 35], np.random.default_rng(0)
    alone = [[*tame[:i], n, *tame[i + 1 :]] for i in range(4) for n in extremes(bits)]
    return [tame, *alone, *rng.choice(extremes(bits), (12, 4)).tolist()]


# Each takes a window of an array, the array, and the window's offsets.
PROGRAMS = {
    "copy": lambda v, x, at: v,
    "fill": lambda v, x, at: jt.fill(v, 1),
    "assemble": lambda v, x, at: jt.assemble(x, v, at[::-1]),
    "accumulate": lambda v, x, at: x.at[jt.ds(at[0], WINDOW[0]), jt.ds(at[1], WINDOW[1])].add(v),
    "view of a value": lambda v, x, at: jt.view(x * x, WINDOW, at) + jt.view(v, WINDOW, at),
    "broadcast": lambda v, x, at: v * jt.view(x, (1, WINDOW[1]), at) + jt.view(x, (WINDOW[0], 1), at),
    "transpose": lambda v, x, at: v.T,
    "steps": lambda v, x, at: (v[::2, ::3], jt.flip(v, 1)),
    "reductions": lambda v, x, at: (jt.sum(v, 0), jt.max(v, 1), jt.min(v), jt.argmax(v, 1), jt.argmin(v, 0)),
    "scans": lambda v, x, at: (jt.cumsum(v, 0), jt.cumsum(v, 1)),
    "softmax": lambda v, x, at: jt.softmax(v.astype("float32")),
    "ranking": lambda v, x, at: (jt.topk(v, 5), jt.topk(v, 3, axis=0), jt.sort(v)),
    "joins": lambda v, x, at: (jt.concatenate([v, v], 1), jt.pad(v, 2), jt.tril(v)),
    "matmul": lambda v, x, at: (v @ x[:, :35].T, v.T @ x[:11], x[:11].T @ v, v @ v.T),
}


def on_a_window(program):
    def fn(x, row, column, rows, columns):
        return program(jt.view(x, WINDOW, (row, column), valid=(rows, columns)), x, (row, column))

    return fn


OTHER_TYPES = itertools.product(("assemble", "transpose", "matmul"), ("int8", "bfloat16", "float16"))


@pytest.mark.parametrize("name, dtype", [*((name, "float32") for name in PROGRAMS), *OTHER_TYPES])
def test_wild_windows(name, dtype):
    x, before = numbers(SHAPE, dtype), len(guard_pages.calls)
    check_guarded(on_a_window(PROGRAMS[name]), [(x, *window) for window in wild_windows()])
    assert len(guard_pages.calls) - before >= len(wild_windows()), "the kernel did not run natively"


@pytest.mark.parametrize("name", ["assemble", "view of a value", "matmul"])
def test_wild_windows_with_64_bit_scalars(name):
    with jax.enable_x64(True):
        x = numbers(SHAPE, "float64")
        check_guarded(on_a_window(PROGRAMS[name]), [(x, *window) for window in wild_windows(64)])


@pytest.mark.parametrize("layout, dtype", [("nz", "float16"), ("native", "bfloat16"), ("native", "int8")])
def test_wild_windows_of_packed_weights(layout, dtype):
    def fn(a, w, row, column, rows, columns):
        v = jt.view(w, WINDOW, (row, column), valid=(rows, columns))
        return a @ v, v

    a, w = numbers((3, WINDOW[0]), dtype), jt.pack(numbers(SHAPE, dtype), layout)
    check_guarded(fn, [(a, w, *window) for window in wild_windows()])


def test_wild_indices():
    def fn(x, indices):
        rows = jt.fill(jt.broadcast_to(indices, (SHAPE[0], len(extremes()))), 0)
        source = x[:, : len(extremes())]
        gathered = jt.take(x, indices, 0), jt.take(x, indices, 1), jt.take_along_axis(x, rows, 1)
        return gathered, jt.scatter(x, rows, source, 1), jt.scatter_add(x, rows, source, 1)

    check_guarded(fn, [(numbers(SHAPE), jnp.array(extremes()))])


def test_wild_offsets_from_a_table():
    def fn(x, table, count):
        def page(i, total):
            start = jt.read(table, jt.read(table, i))
            return total + jt.fill(
                jt.view(x, (4, SHAPE[1]), (start * 4, jt.read(table, i) - jt.read(table, i))), 0
            )

        def place(i, out):
            return jt.assemble(out, x[:1] + i, (jt.read(table, i), 0))

        return jt.loop(-2, count, page, jt.zeros((4, SHAPE[1]))), jt.loop(0, count, place, x, parallel=True)

    table = jnp.array([2, 3, *extremes()])
    check_guarded(fn, [(numbers(SHAPE), table, count) for count in (-(2**31), -1, 0, 5, 18, 100)])


def test_loop_bounds_at_the_ends_of_the_integers():
    def fn(x, start, stop):
        def copy(i, out):
            return jt.assemble(out, jt.view(x, (3, SHAPE[1]), (i, 0)) + 1, (i, 0))

        return jt.loop(start, stop, copy, x, step=3, unroll=4), jt.loop(stop, start, copy, x, step=-3)

    top = 2**31
    bounds = [(top - 20, top - 1), (-top, -top + 20), (top - 1, -top), (-9, 100), (5, 5)]
    check_guarded(fn, [(numbers(SHAPE), *pair) for pair in bounds])


@pytest.mark.parametrize(
    "m, k, n, dtype",
    [
        (1, 1, 1, "float32"),
        (1, 1031, 67, "float16"),
        (29, 301, 517, "bfloat16"),
        (131, 67, 1, "int8"),
        (257, 263, 269, "float32"),
    ],
)
def test_tails_of_tiled_matmuls(m, k, n, dtype):
    def fn(a, b, b_transposed, packed):
        return a @ b, jt.matmul(a, b_transposed, transpose_b=True), a @ packed

    a, b = numbers((m, k), dtype), numbers((k, n), dtype)
    check_guarded(fn, [(a, b, b.T, jt.pack(b))])


@pytest.mark.parametrize("layout, dtype", [("NCHW", "float32"), ("NHWC", "bfloat16")])
def test_edges_of_convolutions(layout, dtype):
    def fn(x, w):
        return jt.conv2d(x, w, padding=((2, 0), (1, 3)), layout=layout), jt.conv2d(
            x, w, stride=2, dilation=2, layout=layout
        )

    shapes = {"NCHW": ((2, 5, 7, 19), (7, 5, 3, 3)), "NHWC": ((2, 7, 19, 5), (3, 3, 5, 7))}[layout]
    check_guarded(fn, [[numbers(shape, dtype) for shape in shapes]])


@pytest.mark.parametrize("shape", [(0, 37), (13, 0), (0, 0)])
def test_arrays_with_no_elements(shape):
    def fn(x, other, at):
        window = jt.view(x, WINDOW, (at, at))
        moved = jt.fill(window, 1), jt.assemble(other, x, (at, 0)), jt.assemble(x, other, (at, 0)), x.T + 1
        computed = jt.sum(x, 0), jt.max(x, 1), jt.argmax(x, 1), jt.cumsum(x, 1), x @ x.T, x.T @ x
        return moved, computed, jt.read(x.astype("int32"), at, at), jt.take(x, jt.arange(3), 0)

    check_guarded(fn, [(jnp.zeros(shape), numbers(SHAPE), at) for at in (-1, 0, 1)])


# Threads and devices


@jt.kernel(backend="cpu")
def ragged_product(a, b, rows):
    """Large enough to be shared between threads."""
    return jt.relu(jt.view(a, a.shape, (0, 0), valid=(rows, None)) @ b)


def check_product(call, rows, size=256):
    a, b = numbers((size, 256)), numbers((256, 512), seed=1)
    expected = np.maximum(np.asarray(a) @ np.asarray(b), 0) * (np.arange(size) < rows)[:, None]
    np.testing.assert_array_equal(call(a, b, rows), expected)


def test_many_threads_compile_and_call_at_once():
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda i: check_product(ragged_product, i, size=256 + i % 3), range(200)))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason=f"{sys.platform} cannot pin a process")
@pytest.mark.parametrize("pin_first", [True, False], ids=["from the start", "after the pool has started"])
def test_on_one_core(pin_first):
    core = min(os.sched_getaffinity(0))
    pin = f"for thread in os.listdir('/proc/self/task'): os.sched_setaffinity(int(thread), [{core}])"
    code = f"""
import os
{pin if pin_first else ""}
from {__name__} import *
check_product(ragged_product, 0)
{pin}
for rows in range(200, 256): check_product(ragged_product, rows)
print("done")"""
    assert run_python(code) == "done"


def test_on_several_devices_at_once():
    code = f"""
from {__name__} import *
def on_device(i):
    with jax.default_device(jax.devices()[i % 8]):
        check_product(ragged_product, 150 + i)
        return ragged_product(numbers((256, 256)), numbers((256, 512)), i).device.id
with ThreadPoolExecutor(8) as pool:
    print(sorted(set(pool.map(on_device, range(64)))))"""
    assert run_python(code, JAX_NUM_CPU_DEVICES="8") == str(list(range(8)))


@pytest.mark.slow
def test_addresses_beyond_32_bits():
    rows, width = 2**16 + 8, 2**16  # over 2**32 elements

    @jt.kernel(backend="cpu", donate_argnames="x")
    def write(x, tile, row):
        return jt.assemble(x, tile, (row, width - tile.shape[1]))

    @jt.kernel(backend="cpu")
    def inspect(x, row):
        taken = jt.take(x, jt.arange(1) + row, 0)
        return (
            jt.view(x, (4, 40), (row, width - 40)),
            taken[:, -40:],
            jt.sum(x, 1),
            x[:, width - 1],
            jt.read(x, row, width - 1),
        )

    tile = numbers((4, 40), "int8")
    window, taken, sums, column, element = inspect(
        write(jnp.zeros((rows, width), "int8"), tile, rows - 4), rows - 4
    )
    np.testing.assert_array_equal(window, tile)
    np.testing.assert_array_equal(taken, tile[:1])
    np.testing.assert_array_equal(sums, np.pad(tile.sum(1), (rows - 4, 0)))
    np.testing.assert_array_equal(column, np.pad(tile[:, -1], (rows - 4, 0)))
    assert element == tile[0, -1]
