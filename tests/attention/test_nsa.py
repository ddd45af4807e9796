"""Native Sparse Attention: prefill, decoding, compression and gradients, against NumPy in float64."""

import dataclasses
import subprocess
import sys

import attention_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_reference import cut, paged
from support import assert_close, f64, uniform

import jtile as jt
from jtile import nn, nsa

PAPER, SMALL = nsa.Config(), nsa.Config(8, 4, 16, 5, 1, 2, 40)
BOUNDARIES = (0, 1, 31, 32, 63, 64, 65, 512, 513, 1024, 1025, 1088, 1089, 1300)


@dataclasses.dataclass
class Case:
    """Random inputs, with NaN in every row past `lengths`."""

    lengths: tuple
    config: nsa.Config = SMALL
    heads: int = 4
    groups: int = 2
    widths: tuple = (24, 16)
    dtype: str = "float32"

    def __post_init__(self):
        self.lengths = np.array(self.lengths, np.int32)
        self.rows = np.array([reference.rows_of(n, self.config) for n in self.lengths]), *[self.lengths] * 2
        self.q = self.random(self.lengths, self.heads, self.widths[0], 0)
        self.gates = self.random(self.lengths, self.heads, 3, 1)
        self.branches = [
            tuple(self.random(rows, self.groups, width, 2 + 2 * n + i) for i, width in enumerate(self.widths))
            for n, rows in enumerate(self.rows)
        ]

    def random(self, lengths, heads, width, seed):
        return cut(
            uniform((len(lengths), max(lengths), heads, width), jnp.dtype(self.dtype), 2, seed), lengths
        )

    def prefill(self, *arguments, backend="auto"):
        attention = nsa.attention.with_options(backend=backend) if backend != "auto" else nsa.attention
        arguments = arguments or (self.q, *self.branches, self.gates)
        return attention(*arguments, lengths=self.lengths, config=self.config)

    def caches(self, page):
        return [paged(*pair, rows, page, n) for n, (pair, rows) in enumerate(zip(self.branches, self.rows))]

    def check_decode(self, caches, tokens, decode=nsa.decode, tolerance=1e-5):
        positions = self.lengths[:, None] - tokens + np.arange(tokens)
        q, gates = (x[np.arange(len(x))[:, None], positions] for x in (self.q, self.gates))
        out = decode(q, *caches, gates, self.lengths, config=self.config)
        assert out.dtype == q.dtype
        for b, n in np.ndindex(positions.shape):
            assert_close(out[b, n], self.expected(b, positions[b, n]), tolerance)

    def expected(self, b, t):
        branches, length = [(k[b], v[b]) for k, v in self.branches], (t + 1) * (t < self.lengths[b])
        return reference.nsa_token(self.q[b, t], branches, self.gates[b, t], length, self.config)

    def check_prefill(self, out, tolerance=1e-5):
        assert_close(
            out, [[self.expected(b, t) for t in range(out.shape[1])] for b in range(len(out))], tolerance
        )


def test_prefill_at_every_boundary(kernel):
    case, traces = Case([1300], PAPER, 2, 1), []
    whole = np.array([case.expected(0, t) for t in range(1300)])

    @kernel
    def prefill(q, branches, gates, lengths):
        traces.append(lengths)
        return nsa.attention(q, *branches, gates, lengths=lengths)

    for length in BOUNDARIES:
        rows = reference.rows_of(length, PAPER), length, length
        branches = [[cut(x, [n]) for x in pair] for pair, n in zip(case.branches, rows)]
        out = prefill(
            cut(case.q, [length]), branches, cut(case.gates, [length]), np.array([length], np.int32)
        )
        assert_close(out[0], whole * (np.arange(1300) < length)[:, None, None])
    assert len(traces) == 1


def test_decode_at_every_boundary(backend):
    case = Case([*BOUNDARIES, 17000], PAPER, 2, 1, (8, 4))
    case.check_decode(case.caches(64), 1, nsa.decode.with_options(backend=backend))


@pytest.mark.parametrize(
    ("config", "heads", "groups"),
    [
        (SMALL, 6, 2),
        (nsa.Config(15, 3, 6, 4, 0, 0, 1), 3, 3),  # windows longer than blocks, and nothing forced
        (nsa.Config(200, 1, 7, 3, 2, 1, 500), 5, 1),  # no window is ever whole, and nothing is chosen
    ],
)
def test_any_config_on_a_ragged_batch(config, heads, groups):
    case = Case([150, 0, 97], config, heads, groups)
    case.check_prefill(case.prefill())
    case.check_decode(case.caches(5), 3)


@pytest.mark.slow
def test_bfloat16():
    case = Case([200], SMALL, 16, 1, (192, 128), "bfloat16")
    case.check_prefill(case.prefill(), 1e-2)
    case.check_decode(case.caches(16), 9, tolerance=1e-2)


def test_latent_cache():
    case = Case([1200, 70], PAPER, 128, 1, (576, 512), "bfloat16")
    case.branches = [(k, k[..., :512]) for k, _ in case.branches]
    case.check_decode(
        [paged(k, 512, rows, 128) for (k, _), rows in zip(case.branches, case.rows)], 2, tolerance=1e-2
    )


def test_a_later_token_never_changes_an_earlier_output():
    case = Case([150, 0, 97], SMALL, 6, 2)
    before = np.asarray(case.prefill())
    for value, token in ((1e4, 90), (np.nan, 131), (np.inf, 7)):
        firsts = reference.rows_of(token, SMALL), token, token
        arguments = jax.tree.map(np.copy, (case.q, *case.branches, case.gates))
        for arrays, first in zip(arguments, (token, *firsts, token)):
            for x in jax.tree.leaves(arrays):
                x[0, first:] = value
        after = np.asarray(case.prefill(*arguments))
        np.testing.assert_array_equal(after[0, :token], before[0, :token])
        assert (after[0, token] != before[0, token]).all()


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", "float32"), ("cpu", "bfloat16"), pytest.param("interpret", "float32", marks=pytest.mark.slow)],
)
def test_gradients(backend, dtype):
    # One sequence in one group is the case whose tiles add to private accumulators.
    case = Case([150, 0, 97]) if dtype == "float32" else Case([400], SMALL, 16, 1, (48, 32), dtype)
    arguments = case.q, *case.branches, case.gates
    d_out = case.random(case.lengths, case.heads, case.widths[1], 99)
    gradients = jax.vjp(lambda *xs: case.prefill(*xs, backend=backend), *arguments)[1](d_out)
    wanted = reference.nsa_gradients(case.q, case.branches, case.gates, d_out, case.lengths, SMALL)
    for actual, expected in zip(jax.tree.leaves(gradients), jax.tree.leaves(wanted), strict=True):
        assert actual.dtype == case.q.dtype
        assert_close(actual, expected, 1e-5 if dtype == "float32" else 1e-2)


def shapes(tokens):
    def array(rows, heads, width):
        return jax.ShapeDtypeStruct((1, rows, heads, width), jnp.bfloat16)

    branches = [(array(n, 1, 192), array(n, 1, 128)) for n in (PAPER.compressed_rows(tokens), tokens, tokens)]
    return array(tokens, 16, 192), *branches, array(tokens, 16, 3)


def temporary_bytes(function, tokens):
    return jax.jit(function).lower(*shapes(tokens)).compile().memory_analysis().temp_size_in_bytes


def test_a_prefill_of_64k_takes_under_2_gb():
    assert temporary_bytes(nsa.attention, 65536) < 2e9


@pytest.mark.slow
def test_the_memory_of_gradients_is_linear():
    gradients = jax.grad(lambda *xs: nsa.attention(*xs).sum(), range(5))
    assert temporary_bytes(gradients, 65536) <= 16.5 * temporary_bytes(gradients, 4096)


def compressor(width, config, seed=0):
    sizes = (config.block, width), (config.block * width, 20), (20, width)
    return nsa.Compressor(*(uniform(shape, scale=0.3, seed=seed + n) for n, shape in enumerate(sizes)))


def test_compress(backend):
    lengths = np.array([0, 31, 32, 47, 48, 1100], np.int32)
    x, weights = cut(uniform((6, 1100, 2, 6)), lengths), compressor(6, PAPER)
    out = nsa.compress.with_options(backend=backend)(x, weights, lengths=lengths)
    assert_close(out, reference.compress(x, weights, lengths, PAPER))


def test_compress_gradients():
    lengths = np.array([290, 7, 50], np.int32)
    inputs = [cut(uniform((3, 290, 2, 6)), lengths), *compressor(6, SMALL)]
    out, pull = jax.vjp(
        lambda x, *w: nsa.compress(x, nsa.Compressor(*w), lengths=lengths, config=SMALL), *inputs
    )
    d_out = uniform(out.shape)
    for n, gradient in enumerate(pull(d_out)):
        step = 1e-6 * f64(uniform(gradient.shape, seed=n))
        moved = ([f64(x) + sign * step if i == n else x for i, x in enumerate(inputs)] for sign in (1, -1))
        above, below = (reference.compress(x, weights, lengths, SMALL) for x, *weights in moved)
        assert_close(2 * (f64(gradient) * step).sum(), ((above - below) * d_out).sum(), 1e-4)


@pytest.mark.parametrize("tokens", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_decoding_step_by_step_equals_prefill(tokens):
    case, weights = Case([120, 120]), [compressor(24, SMALL), compressor(16, SMALL, 3)]
    raw = case.branches[1][0][:, ::-1], case.branches[2][1][:, ::-1]
    case.branches[0] = tuple(np.asarray(nsa.compress(*pair, config=SMALL)) for pair in zip(raw, weights))
    whole = np.asarray(case.prefill())
    caches = [
        nn.Paged(*(jnp.full_like(pool, np.nan) for pool in cache.pools), cache.table)
        for cache in (*case.caches(16), paged(*raw, case.lengths, 16))
    ]
    for start in range(0, 120, tokens):
        new, stop = np.s_[:, start : start + tokens], start + tokens
        for n, (k, v) in enumerate([*case.branches[1:], raw], 1):
            caches[n] = caches[n].append(k[new], v[new], start)
        caches[0] = caches[0].append(*nsa.compress_new(caches[3], *weights, stop, tokens, config=SMALL))
        assert_close(nsa.decode(case.q[new], *caches[:3], case.gates[new], stop, config=SMALL), whole[new])


def test_importing_jtile_leaves_flax_out():
    code = "import sys, jtile; jtile.nsa.attention; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


CASE = Case([40, 40])
Q, GATES, (FAR, CHOSEN, NEAR), CACHES = CASE.q, CASE.gates, CASE.branches, CASE.caches(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CASE.prefill(Q[:, :, :3], FAR, CHOSEN, NEAR, GATES), "3 heads of q do not divide among 2"),
        (
            lambda: CASE.prefill(Q, FAR, CHOSEN, NEAR, GATES[..., :2]),
            r"gates must have the shape \[2, 40, 4, 3\]",
        ),
        (lambda: CASE.prefill(Q, FAR, FAR, NEAR, GATES), "40 tokens need 40 rows of selected keys"),
        (lambda: CASE.prefill(Q, FAR, CHOSEN, (NEAR[0],) * 2, GATES), r"must agree.*'the window': \(2, 24\)"),
        (lambda: CASE.prefill(Q, *CACHES, GATES), "for caches use `decode`"),
        (
            lambda: nsa.decode(Q, *CACHES[:2], NEAR, GATES, 40),
            "the window keys and values must be an `nn.Paged`",
        ),
        (
            lambda: nsa.decode(Q[:1], *CACHES, GATES[:1], 40),
            r"compressed table must have the shape \[1, slots\]",
        ),
        (lambda: nsa.compress(Q, compressor(24, SMALL)), r"position must have the shape \[32, 24\]"),
        (lambda: nsa.compress(Q, Q), "must be an `nsa.Compressor`"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(jt.Error, match=message):
        call()
