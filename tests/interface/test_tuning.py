import json

import numpy as np
import pytest
from support import assert_close, f64, uniform

import jtile as jt
from jtile.tuning import search

pytestmark = pytest.mark.plans

A, B = uniform((128, 256)), uniform((256, 192), seed=1)
EXPECTED = np.maximum(f64(A) @ f64(B), 0)


@jt.kernel(donate_argnames="a")
def layer(a, b):
    return jt.relu(a @ b)


pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")


def tuned(directory, **options):
    return jt.tune(layer, A, B, cache_dir=directory, **{"candidates": 2, "progress": False, **options})


def test_tuning_searches_once_and_keeps_the_result(tmp_path, capsys, monkeypatch):
    assert_close(tuned(tmp_path, progress=True)(A, B), EXPECTED)
    assert "tuning 'layer' [####" in capsys.readouterr().err
    assert len(list((tmp_path / "tuning").iterdir())) == 1
    monkeypatch.setattr(search, "_search", None)
    assert_close(tuned(tmp_path)(A, B), EXPECTED)


@pytest.mark.usefixtures("two_workers")
def test_a_version_1_entry_applies_to_its_own_shapes_only(tmp_path):
    tuned(tmp_path, candidates=0)
    [file] = (tmp_path / "tuning").iterdir()
    assert file.name.startswith("b21997bd5f8682df7f68b7bc-")  # stored entries depend on the key
    hints = {"cube [(128, 256), (256, 192)]": {"cube": [[32, 32], [256, 256], [64, 64]]}}
    file.write_text(json.dumps({"version": 1, "hardware": [], "hints": hints}))
    kernel = tuned(tmp_path)
    assert kernel.explain(A, B).kernels[0].tiles == (32, 64)
    assert kernel.explain(A[:64], B).to_dict() == layer.explain(A[:64], B).to_dict()
    assert layer.explain(A, B).kernels[0].tiles != (32, 64)
    assert_close(kernel(A, B), EXPECTED)


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"version": 1, "hin',
        b"\xff\x00",
        b"[" * 100_000,
        b'{"version": 1, "hints": {"a": {"vec": [-1]}}}',
    ],
    ids=["empty", "truncated", "binary", "deep", "bad hint"],
)
def test_a_damaged_entry_is_replaced(tmp_path, damage):
    tuned(tmp_path, candidates=0)
    [file] = (tmp_path / "tuning").iterdir()
    file.write_bytes(damage)
    tuned(tmp_path, candidates=0)
    assert json.loads(file.read_text())["hints"] == {}


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").write_text("in the way")
    assert_close(tuned(tmp_path / "file", candidates=0)(A, B), EXPECTED)


def test_the_fastest_candidate_wins_only_if_its_result_agrees(tmp_path, monkeypatch):
    clock = iter([1.0, 2.0] * 100)  # each candidate seems twice as fast as the best so far
    monkeypatch.setattr(search, "_seconds", lambda run: next(clock))
    default = layer.explain(A, B).to_dict()
    assert tuned(tmp_path / "right", candidates=1).explain(A, B).to_dict() != default
    monkeypatch.setattr(search, "_agrees", lambda *_: False)
    assert tuned(tmp_path / "wrong", candidates=1).explain(A, B).to_dict() == default


def test_results_agree_up_to_rounding():
    x = np.array([1.0, np.nan, -np.inf], np.float32)
    assert search._agrees([x + 1e-6], [x])
    assert not search._agrees([x + 0.01], [x])
    assert not search._agrees([np.arange(3)], [np.arange(3)[::-1]])


def test_a_checked_kernel_is_tuned_and_stays_checked(tmp_path):
    def head_sum(x, n):
        jt.check(n > 0, "the length is {}", n)
        return jt.sum(x[:n] * 2)

    x = np.arange(64, dtype=np.float32)
    options = {"cache_dir": tmp_path, "candidates": 1, "progress": False}
    tuned = jt.tune(jt.kernel(head_sum, check=True), x, 4, **options)
    assert tuned(x, 4) == 12
    with pytest.raises(jt.CheckError, match="the length is 0"):
        tuned(x, 0)
