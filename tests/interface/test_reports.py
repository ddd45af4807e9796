import gzip
import json

import jax
import numpy as np
import pytest
from language.test_views import ragged_softmax
from support import uniform

import jtile as jt

pytestmark = pytest.mark.plans


def mlp(x, w1, w2):
    normed = x * jt.rsqrt(jt.mean(x * x, -1, keepdims=True))
    return jt.gelu(normed @ w1) @ w2


def shapes(*sizes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in sizes]


def test_explain_gives_data_and_text():
    plan = jt.kernel(ragged_softmax).explain(*shapes((64, 300)), *shapes((64,), dtype=np.int32))
    [loop], [kernel] = plan.loops, plan.kernels
    assert (loop.parallel, loop.trips, loop.line.file.endswith("test_views.py")) == (True, "64", True)
    assert (kernel.unit, kernel.grid, kernel.backend, plan.xla_ops) == ("vector", (64,), "cpu", ())
    assert json.loads(json.dumps(plan.to_dict()))["kernels"][0]["name"] == "ragged_softmax_1"
    assert "parallel: its trips touch separate windows" in str(plan)
    assert "grid (64)" in str(plan)


def test_explain_says_why_a_loop_is_sequential():
    def smear(x):
        return jt.loop(0, 9, lambda i, x: jt.assemble(x, jt.view(x, (1,), (i,)), (i + 1,)), x, name="smear")

    [loop] = jt.kernel(smear).explain(*shapes((10,))).loops
    assert (loop.name, loop.parallel) == ("smear", False)
    assert "different trips may touch the same part of carry 0" in loop.reason


def test_explain_notes_a_hint_that_was_adjusted():
    def rows(x):
        with jt.tiles(vec=(8, 16)):
            return jt.softmax(x)

    [kernel] = jt.kernel(rows).explain(*shapes((64, 100))).kernels
    assert kernel.tiles == (8,)
    assert kernel.notes == ("the tile size 16 became 100: an op needs that axis whole",)


def test_explain_shows_what_xla_runs():
    plan = jt.kernel(mlp, backend="xla").explain(*shapes((8, 16), (16, 32), (32, 16)))
    assert plan.kernels == ()
    assert plan.xla_ops.count("matmul") == 2


def test_listings_hold_pallas_and_assembly():
    [listing] = jt.kernel(lambda a, b: a @ b).explain(*shapes((8, 16), (16, 32))).listings.values()
    assert "matmul" in listing.pallas
    assert "fmadd" in listing.assembly or "fmla" in listing.assembly


def test_profile_counts_valid_work_only(tmp_path):
    def product(a, b, rows):
        return jt.view(a, a.shape, (0, 0), valid=(rows, None)) @ b

    profile = jt.profile(product, uniform((512, 256)), uniform((256, 384)), 100)
    assert sum(kernel.flops for kernel in profile.kernels) == 2 * 100 * 256 * 384
    assert 4 * (100 * 256 + 256 * 384) < profile.kernels[0].bytes <= 4 * (512 * 256 + 256 * 384 + 512 * 384)
    assert all(0 < kernel.seconds <= profile.seconds and kernel.floor > 0 for kernel in profile.kernels)
    assert "arithmetic floor" in str(profile)
    profile.to_trace(tmp_path / "trace.json")
    spans = [
        event
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if event["ph"] == "X"
    ]
    assert len(spans) == sum(kernel.tiles for kernel in profile.kernels) > 0


def test_profile_sums_the_calls_of_a_kernel_in_a_loop():
    x = uniform((256, 256), scale=0.1)
    profile = jt.profile(lambda x, n: jt.loop(0, n, lambda _, y: jt.tanh(y @ x), x), x, 3)
    assert {kernel.calls for kernel in profile.kernels} == {3}
    assert sum(kernel.flops for kernel in profile.kernels) == 3 * 2 * 256**3


def test_profile_refuses_other_back_ends():
    with pytest.raises(jt.UnsupportedError, match="'xla'"):
        jt.profile(jt.kernel(lambda x: x + 1, backend="xla"), uniform(4))


def test_kernel_names_reach_the_jax_profiler(tmp_path):
    def recognisable(x):
        return jt.exp(x)

    kernel, x = jt.kernel(recognisable), uniform((64, 64))
    kernel(x)
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        kernel(x).block_until_ready()
    [trace] = tmp_path.rglob("perfetto_trace.json.gz")
    names = {
        event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert any("recognisable_1" in name for name in names), names
