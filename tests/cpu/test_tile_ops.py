"""Native tile ops agree with the reference on run-time boxes, and touch nothing outside their arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guard_pages import guarded

import jtile as jt
from jtile.lowering.cpu.machine.target import TARGET_VARIABLE, get_target


def moves(x, indices):
    turned = jt.swapaxes(x, 0, -1)
    return (
        turned,
        jt.maximum(turned, turned[..., :1]),
        x[..., ::-1],
        x[..., ::2],
        x[..., ::-5],
        jt.fill(x, 1).reshape(-1),
    )


def reductions(x, indices):
    turned = jt.swapaxes(x, 0, -1)
    return (
        jt.max(x, -1),
        jt.min(x, 0),
        jt.sum(x),
        jt.sum(turned, 0),
        jt.any(x > 2, -1),
        jt.argmax(x, -1),
        jt.argmin(x, 0),
    )


def scans(x, indices):
    wide = x.astype(np.int32)
    return (
        jt.cumsum(wide, -1),
        jt.cumsum(wide, 0),
        jt.cumsum(x[..., ::-1] > 0, -1),
        jt.cumprod(jt.maximum(x, 1) == 1, -1),
    )


def sorts(x, indices):
    return jt.topk(x, 3), jt.topk(x, 20, largest=False), jt.argsort(x, 0), jt.sort(x)


def lookups(x, indices):
    first = indices[(slice(None), *[0] * (x.ndim - 1))]
    return (
        jt.take_along_axis(x, indices, -1, fill_value=1),
        jt.take(x, first, 0),
        jt.take(x, first, -1),
        jt.scatter(x, indices, x[..., ::-1], -1),
        jt.scatter(x, first, x[::-1], 0),
        jt.scatter_add(x.astype(np.int32), indices, indices, 0),
        jt.scatter_add(x.astype(np.float32), indices, x, -1),
    )


def compare(family, shape, dtype, seed=0):
    def on_box(x, indices, box):
        return family(jt.view(x, shape, [0] * len(shape), valid=box), indices)

    rng = np.random.default_rng(seed)
    x = rng.integers(-3, 4, shape) if dtype != "bool" else rng.random(shape) < 0.3
    x, indices = x.astype(jnp.dtype(dtype)), rng.integers(-2, max(shape) + 2, shape, np.int32)
    boxes = [
        shape,
        *(tuple(rng.integers(0, size + 1) for size in shape) for _ in range(4)),
        (*shape[:-1], 0),
        (0, *shape[1:]),
    ]
    native, reference = (jt.kernel(on_box, backend=backend) for backend in ("cpu", "xla"))
    for box in boxes:
        box = tuple(map(int, box))
        with guarded():
            results = native(x, indices, box)
        for number, (got, want) in enumerate(
            zip(*map(jax.tree.leaves, (results, reference(x, indices, box))))
        ):
            np.testing.assert_array_equal(
                got.astype(float), want.astype(float), f"result {number}, box {box}"
            )


@pytest.mark.parametrize(
    "family, shape, dtype, target",
    [
        (moves, (37, 3), "bfloat16", "host"),
        (moves, (18, 2, 21), "int8", "avx2"),
        (reductions, (40, 7), "float32", "host"),
        (reductions, (1, 200), "float16", "avx2"),
        (scans, (19, 1, 37), "float32", "host"),
        (sorts, (3, 333), "bfloat16", "host"),
        (sorts, (40, 70), "int32", "avx2"),
        (lookups, (21, 3), "float32", "host"),
        (lookups, (5, 19), "uint8", "avx2"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_matches_the_reference_on_every_box(family, shape, dtype, target, monkeypatch):
    if not get_target(target).features <= get_target("host").features:
        pytest.skip(f"needs {target}")
    monkeypatch.setenv(TARGET_VARIABLE, target)
    compare(family, shape, dtype)
