"""0-d integers have the values and types that they have in JAX."""

import operator
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jtile as jt

TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
BINARY = "add sub mul floordiv mod and_ or_ xor lshift rshift eq ne lt le gt ge minimum maximum"
U8, BIG = np.uint8([0, 100, 200, 255]), np.uint32(3_000_000_000)

expressions = st.recursive(
    st.sampled_from("abc"),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(BINARY.split()), inner, inner),
        st.tuples(
            st.sampled_from(BINARY.split()), inner, st.sampled_from([0, 1, -1, 3, 8, 255, -7, 2**31 - 1])
        ),
        st.tuples(st.sampled_from(["neg", "invert", "abs"]), inner),
        st.tuples(st.just("where"), inner, inner, inner),
    ),
    max_leaves=6,
)


def evaluate(tree, names, library):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    function = getattr(operator, tree[0], None) or getattr(library, tree[0])
    return function(*(evaluate(operand, names, library) for operand in tree[1:]))


def samples(dtype, rng):
    info = np.iinfo(dtype)
    ends = [
        0,
        1,
        2,
        7,
        100,
        info.max,
        info.max - 1,
        info.max // 2 + 1,
        info.min,
        info.min + 1,
        max(info.min, -1),
    ]
    return np.array([ends[n] for n in rng.integers(len(ends), size=12)], dtype)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(expressions, min_size=4, max_size=4),
    st.lists(st.sampled_from([*TYPES, "weak"]), min_size=3, max_size=3),
    st.booleans(),
    st.sampled_from(["cpu", "xla"]),
)
def test_integer_expressions_are_those_of_jax(trees, types, x64, backend):
    def function(library, kept):
        return lambda *xs: [evaluate(tree, dict(zip("abc", xs)), library) for tree in kept]

    def is_valid(tree):
        try:
            return jax.eval_shape(function(jnp, [tree]), *rows[0])[0].dtype.kind in "biu"
        except TypeError:
            return False

    rng = np.random.default_rng(0)
    with jax.enable_x64(x64):
        columns = [samples(jax.dtypes.canonicalize_dtype(int if t == "weak" else t), rng) for t in types]
        rows = [[int(x) if t == "weak" else x for x, t in zip(row, types)] for row in zip(*columns)]
        kept = list(filter(is_valid, trees))
        ours, theirs = jt.kernel(function(jt, kept), backend=backend), jax.jit(function(jnp, kept))
        calls = [(ours(*row), theirs(*row)) for row in rows]
        calls += [(ours(*columns), theirs(*columns)), (jax.vmap(ours)(*columns), jax.vmap(theirs)(*columns))]
        for results, expected in calls:
            for tree, result, wanted in zip(kept, results, expected):
                np.testing.assert_array_equal(result, wanted, str(tree), strict=True)


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (lambda a, b: a | b, (np.int32(2), np.int32(4)), 6),
        (lambda a, b: (a > 1) & ~(b > 5), (2, 4), True),
        (lambda x, n: jt.sum(x < n), (U8, np.int32(256)), 4),
        (lambda x, z: (x - z) * 0.5, (U8, np.int32(128)), [-64, -14, 36, 63.5]),
        (lambda x, c: jt.loop(0, 4, lambda i, c: c + x[i], c), (U8, np.int32(1000)), 1555),
        (lambda x, c: jt.loop(0, 4, lambda i, c: c + jt.read(x, i), c), (U8, np.int32(1000)), 1555),
        (lambda x: jt.loop(0, 4, lambda i, c: c + jt.read(x, i), 0), (U8,), 555 % 256),
        (lambda x: jt.cond(jt.read(x, 0) > 0, lambda: jt.read(x, 3), lambda: -1), (U8,), -1),
        (lambda x: jt.read(x, 9, default=1000), (U8,), 1000),
        (lambda x: jt.sum(x[: jt.read(x, 9)]), (U8,), 0),
        (lambda a: a / 2, (BIG,), 1.5e9),
        (lambda t: jt.read(t, 0) / 2, (np.array([BIG]),), 1.5e9),
        (lambda a: jt.loop(a, a + 3, lambda i, _: i, a), (BIG,), 3_000_000_002),
        (lambda x, h: x[(h * 1103515245 + 12345) % 3], (U8, 7), U8[(7 * 1103515245 + 12345 - 2**33) % 3]),
        (lambda a: jt.cond(a * a, lambda: 1, lambda: 0), (2**16,), 0),
    ],
)
def test_a_scalar_keeps_its_type(kernel, function, args, expected):
    np.testing.assert_array_equal(kernel(function)(*args), expected)
    program = jt.Program.from_json(kernel(function).trace(*args).to_json())
    np.testing.assert_array_equal(program(*args), expected)


def test_bits_under_vmap_and_outside_a_kernel():
    assert jax.vmap(jt.kernel(lambda h: h & 255))(np.int32([1000, 234])).tolist() == [232, 234]
    assert jt.right_shift(jnp.asarray(BIG), 4) == 187_500_000


def running_max(x):
    return jt.loop(0, 3, lambda i, best: jt.where(jt.read(x, i) > best, jt.read(x, i), best), -(2**63))


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (running_max, (np.array([7, 9, 5]),), 9),
        (lambda x: jt.read(x, 9, default=2**62), (np.arange(3),), 2**62),
        (lambda a, b: jt.loop(a, b, lambda i, c: c + 1, 0), (10**18, 10**18 + 3), 3),
        (lambda a, b: jt.loop(a, b, lambda i, c: c + 1, 0), (2**63 - 1, -(2**63)), 0),
        (lambda a, b: jt.loop(a, b, lambda i, _: i, 0, step=2), (10**18, 10**18 + 3), 10**18 + 2),
        (lambda x, n: jt.sum(jt.view(x, 1, n - 2**50)), (np.arange(3), 2**50 + 2), 2),
        (lambda x, n: jt.sum(x[:n]), (np.arange(4), sys.maxsize), 6),
        (lambda x, n: jt.sum(x[:n]), (np.arange(4), np.uint64(2**64 - 1)), 6),
        (lambda x, n: jt.cond(n > 0, lambda: x[n - 1], lambda: 0), (np.arange(4), 3), 2),
    ],
)
def test_64_bit_values_are_exact(kernel, function, args, expected):
    with jax.enable_x64(True):
        assert int(kernel(function)(*args)) == expected


HUGE = jax.ShapeDtypeStruct((2**16, 2**16), np.uint8)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jt.kernel(lambda x, n: jt.sum(x[:n]))(U8, np.int64(sys.maxsize)),
        lambda: jt.kernel(lambda n: n)(2**31),
        lambda: jt.kernel(lambda x: x)(np.array([1, 2**40])),
        lambda: jt.kernel(lambda x: x + np.array([2**40]))(U8),
        lambda: jt.kernel(lambda x: x + np.int64(2**40))(U8),
        lambda: jt.kernel(lambda n: n + 2**40)(1),
        lambda: jt.kernel(lambda n: n).trace(np.uint8(0))(300),
        lambda: jt.sum(np.array([2**40])),
        lambda: jt.kernel(jt.argmax).trace(HUGE),
        lambda: jt.kernel(lambda x: jt.sum(x > 0)).trace(HUGE),
        lambda: jt.kernel(lambda x: jt.cumsum(x > 0)).trace(HUGE),
        lambda: jt.kernel(lambda x: x.valid_shape[0] * x.valid_shape[1]).trace(HUGE),
        lambda: jt.kernel(lambda x: jt.loop(0, x.size, lambda i, _: i, 0)).trace(HUGE),
    ],
)
def test_an_integer_that_does_not_fit_is_refused(call):
    with pytest.raises(jt.Error, match="not fit in|cannot hold"):
        call()
