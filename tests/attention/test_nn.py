"""Dense attention, paged caches and the grouped matmul, against NumPy in float64."""

import dataclasses

import attention_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_reference import cut, paged
from support import assert_close, f64, uniform

import jtile as jt
from jtile import nn

LENGTHS = np.array([0, 1, 63, 129, 150], np.int32)
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def arrays(batch, tokens, heads=6, groups=2, dtype="float32", keys=None):
    shapes = (tokens, heads, 24), (keys or tokens, groups, 24), (keys or tokens, groups, 10)
    return [uniform((batch, *shape), jnp.dtype(dtype), 2, seed) for seed, shape in enumerate(shapes)]


def expected(q, k, v, seen, scale=None):
    """`seen(b, t)` is the range of keys that a query sees."""
    out = np.zeros((*q.shape[:3], v.shape[-1]))
    for b, t in np.ndindex(q.shape[:2]):
        out[b, t] = reference.dense_token(q[b, t], k[b], v[b], np.array(seen(b, t), int), scale)
    return out


def last_tokens(lengths, tokens, window=10**9):
    return lambda b, t: range(max(lengths[b] - tokens + t + 1 - window, 0), lengths[b] - tokens + t + 1)


def test_causal(backend):
    q, k, v = (cut(x, LENGTHS) for x in arrays(5, 150))
    out = nn.attention.with_options(backend=backend)(q, k, v, causal=True, lengths=LENGTHS)
    assert_close(out, expected(q, k, v, lambda b, t: range((t + 1) * (t < LENGTHS[b]))))


@pytest.mark.parametrize(
    ("window", "heads", "groups", "dtype"),
    [(1, 3, 3, "float32"), (40, 5, 1, "float16"), (200, 80, 1, "bfloat16")],
)
def test_window(window, heads, groups, dtype):
    q, k, v = arrays(1, 300, heads, groups, dtype)
    out = nn.attention(q, k, v, window=window, scale=0.3)
    assert out.dtype == q.dtype
    assert_close(out, expected(q, k, v, last_tokens([300], 300, window), 0.3), TOLERANCE[dtype])


def test_cross_attention_with_lengths_for_each_side():
    q, k, v = arrays(5, 7, keys=150)
    queries = np.array([7, 3, 0, 9, 1], np.int32)
    out = nn.attention(
        cut(q, queries), cut(k, LENGTHS), cut(v, LENGTHS), lengths=queries, key_lengths=LENGTHS
    )
    assert_close(out, expected(q, k, v, lambda b, t: range(LENGTHS[b] * (t < queries[b]))))


def test_the_future_never_leaks_but_the_past_does():
    q, k, v = arrays(1, 150)
    before = np.asarray(nn.attention(q, k, v, causal=True))
    for array, poison in ((k, np.nan), (v, np.nan), (v, np.inf)):
        changed = array.copy()
        changed[0, 100] = poison
        after = np.asarray(nn.attention(q, *(changed if x is array else x for x in (k, v)), causal=True))
        np.testing.assert_array_equal(after[0, :100], before[0, :100])
        assert not np.isfinite(after[0, 100:]).any()
    k[0, 0], k[0, 1:] = -20000, 0  # a finite mask value would lose to no score at all
    assert_close(nn.attention(np.ones_like(q), k, v, causal=True)[0, 0], v[0, 0].repeat(3, 0))


def test_float64():
    with jax.enable_x64(True):
        q, k, v = map(f64, arrays(1, 40))
        assert_close(nn.attention(q, k, v, causal=True), expected(q, k, v, last_tokens([40], 40)), 1e-13)


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_nothing(batch, tokens, keys):
    out = nn.attention(np.ones((batch, tokens, 2, 8)), *[np.ones((batch, keys, 1, 8))] * 2)
    np.testing.assert_array_equal(out, np.zeros((batch, tokens, 2, 8)))


def in_jax(q, k, v, lengths):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    position = jnp.arange(q.shape[1])
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5
    p = jax.nn.softmax(jnp.where(position <= position[:, None], scores, -jnp.inf))
    return jnp.einsum("bhts,bshd->bthd", p, v) * (position < lengths[:, None])[..., None, None]


def derivatives(transform, inputs, **options):
    """`transform(function, *inputs)` of jtile's causal attention, and of the same in float64."""
    lengths = LENGTHS[-len(inputs[0]) :]
    attention = nn.attention.with_options(**options)
    ours = transform(lambda *xs: attention(*xs, causal=True, lengths=lengths), *inputs)
    with jax.enable_x64(True):
        theirs = jax.jit(lambda *xs: transform(lambda *xs: in_jax(*xs, lengths), *xs))(*map(f64, inputs))
    for actual, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_close(actual, wanted)


def gradient(function, *xs):
    return jax.grad(lambda *xs: jnp.sin(function(*xs)).sum(), (0, 1, 2))(*xs)


def test_gradients(backend):
    derivatives(gradient, arrays(5, 150), backend=backend)


def test_jvp():
    derivatives(lambda function, *xs: jax.jvp(function, xs, tuple(map(jnp.cos, xs))), arrays(2, 150))


def test_vmap_of_gradients():
    def mapped(function, q, k, v):
        return jax.vmap(lambda q: gradient(function, q, k, v))(jnp.stack([q, -q]))

    derivatives(mapped, arrays(1, 70))


def test_inside_a_kernel_and_its_gradient():
    def inlined(function, *xs):
        doubled = lambda *xs: 2 * function(*xs)  # noqa: E731
        return gradient(jt.kernel(doubled) if xs[0].dtype == np.float32 else doubled, *xs)

    derivatives(inlined, arrays(2, 70))


def test_paged_attention(backend):
    q, k, v = arrays(5, 3, keys=150)
    out = nn.paged_attention.with_options(backend=backend)(q, paged(k, v, LENGTHS, 64), LENGTHS)
    assert_close(out, expected(q, k, v, last_tokens(LENGTHS, 3)))


@pytest.mark.parametrize(
    ("page", "tokens", "window"), [(1, 1, None), (7, 30, 100), (96, 1, 700), (512, 2, None)]
)
def test_any_page_size(page, tokens, window):
    lengths = np.array([2100, 1025, 2], np.int32)  # long enough to be split into parts
    q, k, v = arrays(3, tokens, keys=2100)
    out = nn.paged_attention(q, paged(k, v, lengths, page), lengths, window=window)
    assert_close(out, expected(q, k, v, last_tokens(lengths, tokens, window or 10**9)))


@pytest.mark.parametrize("page", [16, 64])
@pytest.mark.parametrize("new", [1, 3])
def test_only_a_sequence_whose_cache_lacks_keys_gives_nan(page, new):
    q, k, v = arrays(7, new, keys=128)
    cache = paged(k, v, [128] * 7, page)
    cache.table[:2, 0] = len(cache.k), -(2**31)
    cache.table[5:, -1] = -1
    lengths = np.array([128, 128, 2**31 - 1, 129, -(2**31), 129 - page, 128 - page], np.int32)
    out = np.asarray(nn.paged_attention(q, cache, lengths))
    assert np.isnan(out[[0, 1, 2, 3, 5]]).all() and (out[4] == 0).all()
    assert_close(out[6], expected(q, k, v, lambda b, t: range(129 - page - new + t))[6])
    # Pages that have left the window are not needed.
    recent = nn.paged_attention(q, cache, lengths, window=8)
    assert_close(recent[:2], expected(q, k, v, lambda b, t: range(121 - new + t, 129 - new + t))[:2])


@pytest.mark.parametrize(
    ("table", "lengths", "counts", "message"),
    [
        ([[0, -1], [1, 2]], [2, 0], None, "sequence 0 needs slot 1 .* page number -1"),
        ([[0, 1], [2, 3]], [0, 1], None, "sequence 1 needs slot 1 .* page number 3 and there are 3 pages"),
        (
            [[0, 1], [2, -1]],
            [3, 0],
            None,
            "sequence 0 is to take 2 rows after 3, but its table has room for 4",
        ),
        ([[0, 1], [2, -1]], [-1, 0], None, "after -1"),
        ([[0, 1], [2, -1]], [0, 0], [3, 1], "is to take 3 rows, but there are 2"),
        ([[0, 1], [0, 2]], [0, 1], None, "would both go to row 1 of page 0"),
    ],
)
def test_append_refuses_to_lose_rows_and_donates_nothing(table, lengths, counts, message):
    cache, new = nn.Paged(jnp.ones((3, 2, 1, 1)), 1, np.int32(table)), jnp.zeros((2, 2, 1, 1))
    with pytest.raises(jt.ArgumentError, match=message):
        cache.append(new, None, np.int32(lengths), counts and np.int32(counts))
    assert (cache.k == 1).all()
    assert (cache.append(new, None, np.int32(lengths), 0).k == 1).all()


def test_check_names_a_bad_page_and_a_length_beyond_the_table():
    q, k, v = arrays(2, 1, keys=128)
    attention, cache = nn.paged_attention.with_options(check=True), paged(k, v, [128, 50], 64)
    attention(q, cache, np.array([128, 50], np.int32))
    with pytest.raises(jt.CheckError, match="sequence 0 has 129 rows, but there is room for 128"):
        attention(q, cache, np.array([129, 50], np.int32))
    for page in (-1, 6):
        cache.table[1, 1] = page
        with pytest.raises(
            jt.CheckError, match=f"sequence 1 uses slot 1 .* number {page} and there are 6 pages"
        ):
            attention(q, cache, np.array([128, 65], np.int32))
    append = jt.kernel(lambda cache, lengths: cache.append(k[:, :2], v[:, :2], lengths), check=True)
    with pytest.raises(jt.CheckError, match="sequence 0 has 129 rows"):
        append(cache, np.array([127, 0], np.int32))


@pytest.mark.parametrize("latent", [False, True])
def test_append_crosses_pages_in_place(latent):
    _, k, v = arrays(5, 170)
    counts = np.array([20, 0, 1, 19, 20], np.int32)
    whole = paged(k, 10 if latent else v, LENGTHS + counts, 7)
    cache = dataclasses.replace(paged(k, 10 if latent else v, LENGTHS, 7), table=whole.table)
    cache = jax.tree.map(jnp.array, cache)
    address = cache.k.unsafe_buffer_pointer()
    new_k, new_v = (cut(np.stack([x[b, n : n + 20] for b, n in enumerate(LENGTHS)]), counts) for x in (k, v))
    cache = cache.append(new_k, None if latent else new_v, LENGTHS, counts)
    assert cache.k.unsafe_buffer_pointer() == address
    jax.tree.map(np.testing.assert_array_equal, cache, whole)


def test_append_writes_nothing_outside_its_pages():
    cache = nn.Paged(jnp.zeros((3, 2, 1, 1)), 1, np.array([[2, -1], [3, 0], [1, 1], [1, 1]], np.int32))
    lengths = np.array([1, 1, 2**31 - 1, -(2**31)], np.int32)
    cache = jax.jit(nn.Paged.append)(cache, np.arange(1.0, 17).reshape(4, 4, 1, 1), None, lengths)
    np.testing.assert_array_equal(cache.k[..., 0, 0], [[6, 7], [0, 0], [0, 1]])


def test_grouped_matmul(backend):
    x, w = uniform((300, 40)), uniform((5, 40, 270), seed=1)
    multiply = nn.grouped_matmul.with_options(backend=backend)
    for sizes in ([60] * 5, [0, 257, 0, 1, 3], [-4, 2, 2**31 - 1, 9, 9], [0] * 5):
        ends = np.cumsum(np.maximum(sizes, 0))
        wanted = np.zeros((300, 270))
        for weight, start, stop in zip(w, [0, *ends], ends):
            wanted[start:stop] = f64(x[start:stop]) @ f64(weight)
        assert_close(multiply(cut(x[None], ends[-1:])[0], w, np.array(sizes, np.int32)), wanted)


def test_grouped_matmul_gradients():
    x, w, d_out, sizes = (
        uniform((30, 8)),
        uniform((3, 8, 5)),
        uniform((30, 5)),
        np.array([11, 0, 15], np.int32),
    )
    d_x, d_w = jax.vjp(lambda x, w: nn.grouped_matmul(x, w, sizes), x, w)[1](d_out)
    member = np.repeat(np.eye(4, 3), [*sizes, 4], 0)
    assert_close(d_x, np.einsum("me,mn,ekn->mk", member, f64(d_out), f64(w)))
    assert_close(d_w, np.einsum("me,mn,mk->ekn", member, f64(d_out), f64(x)))


Q, K, V = arrays(2, 8)
CACHE = paged(K, V, [8, 8], 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.attention(Q[:, :, :5], K, V), "5 heads of q do not divide among 2 groups"),
        (lambda: nn.attention(Q[0], K, V), r"q must have the shape \[B, T, H, D\], but has \[8, 6, 24\]"),
        (lambda: nn.attention(Q, K[..., :9], V), r"keys must have the shape \[2, 8, 2, 24\]"),
        (lambda: nn.attention(Q, K, V[:, :7]), r"values must have the shape \[2, 8, 2, Dv\]"),
        (lambda: nn.attention(Q.astype(np.int32), K, V), "q must hold floats"),
        (lambda: nn.attention(Q, K, V, lengths=np.ones(2)), "lengths must hold integers"),
        (lambda: nn.attention(Q, K, V, lengths=LENGTHS), r"lengths must have the shape \[2\]"),
        (lambda: nn.attention(Q, K, V, window=0), "window must be a Python int of at least 1"),
        (lambda: nn.attention(Q, K, V, scale="1"), "scale must be a Python number"),
        (lambda: nn.attention(Q[:, :3], K, V, causal=True), "use `paged_attention`"),
        (lambda: nn.paged_attention(Q, (K, V), 8), "must be an `nn.Paged`"),
        (lambda: nn.paged_attention(Q[:1], CACHE, 8), r"table must have the shape \[1, slots\]"),
        (lambda: nn.paged_attention(Q, dataclasses.replace(CACHE, v=25), 8), "25 lanes of keys that have 24"),
        (lambda: CACHE.append(K, None, 0), "if, and only if, the cache is latent"),
        (lambda: CACHE.append(K, K, 0), r"new values must have the shape \[2, 8, 2, 10\]"),
        (lambda: nn.grouped_matmul(Q[0, 0], K[0], LENGTHS), r"w must have the shape \[E, 24, N\]"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(jt.Error, match=message):
        call()
