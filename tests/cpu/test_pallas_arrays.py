"""`lax` primitives inside a compiled Pallas kernel give what they give in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jtile.lowering.cpu.call import pallas_call
from jtile.lowering.cpu.machine.target import TARGET_VARIABLE, get_target
from jtile.lowering.cpu.runtime import machine_code


def in_kernel(fn, *args):
    shapes = jax.eval_shape(fn, *args)

    def kernel(*refs):
        results = fn(*(ref[...] for ref in refs[: len(args)]))
        for ref, result in zip(refs[len(args) :], jax.tree.leaves(results)):
            ref[...] = result

    return pallas_call(kernel, jax.tree.leaves(shapes))


def sample(shape, dtype):
    """Small whole numbers with many ties, so that sums are exact in every dtype's accumulator."""
    numbers = np.random.default_rng(len(shape)).integers(-3, 4, shape)
    return (numbers > 1 if dtype == "bool" else numbers).astype(jnp.dtype(dtype))


def check(fn, *args):
    for got, want in zip(in_kernel(fn, *args)(*args), jax.tree.leaves(jax.jit(fn)(*args)), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(np.asarray(got, np.float64), np.asarray(want, np.float64))


def moves(x):
    rows, columns = x.shape
    return (
        x.T,
        x[::-1, ::-1],
        x[1::2, ::3],
        x[:, ::7],
        x.T.reshape(rows, columns),
        jnp.concatenate([x, x[:, :1]], 1),
        jnp.stack([x, x], -1),
        jnp.maximum(x.T[:, None], x.T[:3, :]),
        lax.pad(x, jnp.ones((), x.dtype), [(1, -1, 0), (-1, 2, 1)]),
    )


def reductions(x):
    axes = [*range(x.ndim), None, (0, x.ndim - 1)]
    return (
        [x.max(axis) for axis in axes],
        [x.sum(axis) for axis in axes],
        x.min(-1),
        x.argmax(0),
        x.argmin(-1),
    )


def scans(x):
    return lax.cummax(x, 0), lax.cummin(x, 1, reverse=True), lax.cumsum(x, 1), lax.cumsum(x, 0, reverse=True)


def sorts(x):
    return jnp.sort(x, 0), jnp.argsort(x, -1), lax.top_k(x, 3)


def lookups(x):
    rows, columns = x.shape
    wild = lax.broadcasted_iota(np.int32, x.shape, 1) * 3 - 5
    picks = jnp.arange(7) * 5 - 2
    return (
        jnp.take_along_axis(x, wild, 1, fill_value=1),
        jnp.take(x, picks, 0, mode="clip"),
        x[picks % rows, picks % columns],
        x.at[picks].set(x[:1], mode="drop"),
        x.at[:, picks % 2].add(1),
        x.at[picks % 3].max(x[:7]),
        jnp.diag(x[:, :rows]),
        lax.bitcast_convert_type(x, np.uint8),
    )


CASES = [
    *((moves, (19, 35), dtype) for dtype in ("float32", "bfloat16", "int8", "bool")),
    (moves, (37, 3), "float16"),
    *((reductions, (11, 150), dtype) for dtype in ("float32", "bfloat16", "uint8", "bool")),
    (reductions, (5, 33, 3), "int32"),
    *((scans, (13, 37), dtype) for dtype in ("float32", "int16")),
    (sorts, (5, 301), "float32"),
    (sorts, (21, 3), "uint8"),
    *((lookups, (9, 21), dtype) for dtype in ("float32", "bfloat16")),
]
# One of each family, for the targets that are not the host.
FAMILIES = list({case[0]: case for case in reversed(CASES)}.values())


def name(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize("fn, shape, dtype", CASES, ids=name)
def test_matches_jax(fn, shape, dtype):
    check(fn, sample(shape, dtype))


@pytest.mark.skipif("avx2" not in get_target("host").features, reason="needs AVX2")
@pytest.mark.parametrize("fn, shape, dtype", FAMILIES, ids=name)
def test_matches_jax_on_avx2(fn, shape, dtype, monkeypatch):
    monkeypatch.setenv(TARGET_VARIABLE, "avx2")
    check(fn, sample(shape, dtype))


@pytest.mark.parametrize("fn, shape, dtype", FAMILIES, ids=name)
def test_compiles_to_vector_code_for_arm(fn, shape, dtype, monkeypatch):
    listings, link = [], machine_code.image

    def disassemble(text, target):
        listings.append(machine_code.assembly(text, target))
        return link(text, target)

    monkeypatch.setenv(TARGET_VARIABLE, "neon")
    monkeypatch.setattr(machine_code, "image", disassemble)
    x = sample(shape, dtype)
    jax.eval_shape(in_kernel(fn, x), x)
    assert ".4s" in listings[0]


def test_64_bit_types():
    with jax.enable_x64():
        x = sample((9, 70), "int64") << 40
        check(lambda x: (x.T, x.sum(0), x.argmax(1), x.cumsum(1), jnp.sort(x * 0.5), lax.top_k(x, 2)), x)


def test_nan_infinity_and_signed_zero():
    x = np.tile(np.float32([1, np.inf, -0.0, 0, -np.inf, 2]), (4, 15))
    x[1, 70] = x[2, 3] = x[2, 88] = np.nan
    check(lambda x: (x.max(1), x.min(0), x.argmax(1), x.argmin(1), jnp.argsort(x), lax.cummax(x, 1)), x)


def test_narrow_floats_accumulate_in_float32():
    x = np.ones((4096, 2), jnp.bfloat16)
    total, columns = in_kernel(lambda x: (lax.reduce_sum(x, (0, 1)), lax.reduce_sum(x, (0,))), x)(x)
    assert total == 8192 and columns.tolist() == [4096, 4096]


def test_a_long_chain_with_shared_values():
    def chain(x):
        for _ in range(40):
            x = (x + x.T + x.max(0)) % 7
        return x

    check(chain, sample((20, 20), "int32"))
