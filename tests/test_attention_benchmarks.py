"""The attention rows at small sizes, and the plot."""

from xml.etree import ElementTree

import jax
import pytest
from support import assert_close

from benchmarks import context
from benchmarks.rows import attention


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (attention.causal, (300, 2, 32)),
        (attention.paged_decode, (3, 2048, 4, 2, 32, 16)),
        (attention.nsa_decode, (2, 2048)),
        (attention.nsa_prefill, (1152, True)),
    ],
)
def test_the_peers_compute_the_same(build, sizes):
    workload = build(*sizes)
    for ours, theirs in zip(*(jax.tree.leaves(call()) for call in (workload.jtile, workload.peers["xla"]))):
        assert_close(ours, theirs.reshape(ours.shape), workload.tolerance)


def test_the_plot_is_logarithmic():
    times = [{"dense": 1e-3 * 2**n, "NSA": 2e-3} for n in range(len(context.CONTEXTS))]
    lines = ElementTree.fromstring(context.svg({"Decoding": times})).findall(".//{*}polyline")
    dense, sparse = ([float(point.split(",")[1]) for point in line.get("points").split()] for line in lines)
    assert dense[1] == sparse[0] == sparse[-1]
    assert dense[0] - dense[1] == pytest.approx(dense[4] - dense[5], abs=0.2) and dense[0] > dense[1]
