"""Block scores and the choice of blocks, against NumPy in float64."""

import runpy
from pathlib import Path

import attention_reference as reference
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, padded, poisoned

import jtile as jt
from jtile import nsa

CONFIG = nsa.Config()
LENGTHS = (8192, 6145, 4097, 4096, 1025)


def probabilities(shape, dtype="float32"):
    return np.random.default_rng(0).random(shape).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gen_slc_cases_compile_once(kernel, dtype):
    p, traces = probabilities((128, 511), dtype), []

    @kernel
    def choose(p, length):
        traces.append(length)
        scores = nsa.block_scores(p, length, lead=0)
        return scores, nsa.top_blocks(scores, (length + 32) // 64)

    for length in LENGTHS:
        scores, blocks = choose(poisoned(p, (128, reference.rows_of(length, CONFIG))), length)
        wanted = reference.block_scores(p, length, 0, CONFIG)
        assert (scores.dtype, blocks.dtype) == (np.float32, np.int32)
        assert_close(scores, wanted)
        assert blocks.tolist() == reference.top_blocks(wanted, (length + 32) // 64, CONFIG)
    assert blocks.tolist() == list(range(1, 14))
    assert len(traces) == 1


@pytest.mark.parametrize(("made_for", "extra"), [(4096, ()), (6144, ()), (8192, (6145,))])
def test_top_blocks_of_a_score_row(backend, made_for, extra):
    scores, top_blocks = probabilities(made_for // 64), nsa.top_blocks.with_options(backend=backend)
    for length in (made_for, made_for + 1, *extra):
        count = (length + 32) // 64
        assert top_blocks(scores, count).tolist() == reference.top_blocks(scores, count, CONFIG)


@pytest.mark.parametrize(
    ("lead", "config"),
    [(None, CONFIG), (4, CONFIG), (None, nsa.Config(24, 4, 8, 5, 0, 1)), (0, nsa.Config(3, 3, 3))],
)
def test_a_length_for_each_leading_index(lead, config):
    lengths = np.array([[0, 31, 32], [47, 48, 500], [1025, 1200, 10**9]], np.int32)
    p, counts = probabilities((3, 3, 5, 77)), -(-lengths // config.select_block)
    scores = nsa.block_scores(p, lengths, lead=lead, config=config)
    blocks = nsa.top_blocks(scores, counts, config=config)
    lead = config.block // config.stride - 1 if lead is None else lead
    for at in np.ndindex(3, 3):
        wanted = reference.block_scores(p[at], lengths[at], lead, config)
        assert_close(scores[at], wanted)
        assert blocks[at].tolist() == reference.top_blocks(wanted, counts[at], config)


def test_ties_go_to_the_lower_block_and_padding_never_wins():
    scores = np.r_[np.full(20, -np.inf), np.full(10, np.nan)].astype(np.float32)
    assert nsa.top_blocks(scores, 20).tolist() == list(range(1, 14))
    assert nsa.top_blocks(scores, 6).tolist() == [1, 2, 3] + [-1] * 10
    assert nsa.top_blocks(scores, -(2**31)).tolist() == [-1] * 13
    assert nsa.top_blocks(scores[:3], 99).tolist() == [1, 2] + [-1] * 11


def test_the_example_gives_the_four_stages(kernel):
    gen_slc = kernel(runpy.run_path(Path(__file__).parents[2] / "examples/gen_slc.py")["gen_slc"])
    p = probabilities((128, 511), "float16")
    transposed, sums, by_head, scores = gen_slc(poisoned(p, (128, 255)), 4097)
    wanted = np.array([reference.block_scores(head[None], 4097, 0, CONFIG) for head in p])
    np.testing.assert_array_equal(transposed, padded(f64(p).T[:255], (511, 128)))
    for actual, stage in ((sums, wanted.T), (by_head, wanted), (scores, wanted.sum(0))):
        assert_close(actual, stage)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nsa.Config(stride=24), "stride 24 must divide both block 32 and select_block 64"),
        (lambda: nsa.Config(select_count=2), "must be at least 3"),
        (lambda: nsa.Config(window=0), "window must be a Python int of at least 1, but got 0"),
        (lambda: nsa.Config(front=1.0), "front must be a Python int"),
        (lambda: nsa.block_scores(np.ones(4), 1), r"p must have the shape \[heads, rows\]"),
        (lambda: nsa.block_scores(np.ones((2, 3, 4)), np.ones(3, int)), r"length must have the shape \[2\]"),
        (lambda: nsa.block_scores(np.ones((3, 4)), 1, lead=-1), "lead must be"),
        (lambda: nsa.top_blocks(np.ones(4), 1.5), "count must hold integers"),
        (lambda: nsa.top_blocks(np.ones(4), 1, config=16), "must be an `nsa.Config`"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(jt.Error, match=message):
        call()
