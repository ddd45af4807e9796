"""Lowered kernels in JAX's persistent cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from processes import run_python
from random_programs import generate

import jtile as jt
from jtile import call, persistence
from jtile.primitives.fingerprint import fingerprint


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The names of the programs that went through the passes, with the cache on."""
    names, run_program = [], call.run_program
    monkeypatch.setattr(
        call, "run_program", lambda *xs, **kw: names.append(kw["name"]) or run_program(*xs, **kw)
    )
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    yield names
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()


def scaled(x, factor=2.0):
    return jt.kernel(lambda x, n: jt.sum(x[:n] * factor, 0))(x, 3)


X = np.arange(20, dtype=np.float32).reshape(5, 4)


def test_a_second_process_skips_the_passes(tmp_path):
    script = """
        import jax, numpy as np, jtile as jt
        from jtile import call
        run = call.run_program
        call.run_program = lambda *xs, **kw: print("compiled") or run(*xs, **kw)
        q = np.linspace(0, 1, 2 * 40 * 16, dtype="float32").reshape(1, 40, 2, 16)
        print(jax.grad(lambda q: jt.nn.attention(q, q, q, causal=True).sum())(q).sum())
    """
    first, second = (
        run_python(script, JAX_COMPILATION_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed) for seed in "12"
    )
    assert "compiled" in first and second == first.replace("compiled\n", "")


def test_no_change_is_served_stale_code(compiled, monkeypatch):
    for factor in (2.0, 2.0000002, 0.0, -0.0, 2.0):
        result = jt.kernel(lambda x, factor=factor: x * factor)(X)
        assert np.asarray(result).tobytes() == (X * np.float32(factor)).tobytes()
    assert len(compiled) == 4
    changes = [
        lambda: monkeypatch.setenv("JTILE_NUM_THREADS", "37"),
        lambda: monkeypatch.setattr(persistence, "_COMPILER", "another release"),
    ]
    for count, change in enumerate(changes, 5):
        change()
        jt.kernel(lambda x: x * 2.0)(X)
        assert len(compiled) == count


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"\xff"]
)
def test_a_damaged_entry_is_rebuilt(damage, compiled, tmp_path):
    scaled(X)
    [entry] = tmp_path.glob("jtile-*-cache")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(scaled(X), 2 * X[:3].sum(0))
    assert len(compiled) == 2


def test_cached_kernels_work_under_jaxs_transformations(compiled):
    def function(x):
        return jax.lax.scan(
            lambda total, row: (total + jax.vmap(scaled)(x) * row, None), 0 * x[:, 0], x[:, 0, :1]
        )[0]

    x = jnp.stack([X, X + 1])
    for _ in range(2):
        np.testing.assert_array_equal(
            jax.jit(lambda x: function(x))(x), 2 * x[:, :3].sum(1) * x[:, 0, 0].sum()
        )
    assert len(compiled) == 1


def test_random_programs_have_fingerprints_of_their_own():
    def of(seed):
        with (case := generate(seed)).costs():
            return persistence.key_of(jt.kernel(case.function).trace(*case.inputs()).jaxpr)

    prints = list(map(of, range(40)))
    assert len(set(prints)) == 40 and prints == list(map(of, range(40)))


def test_fingerprints_tell_apart_what_prints_alike():
    functions = [lambda x, scale=scale: jt.map(lambda v: v * scale, x) for scale in (1e-30, 1.0000001e-30)]
    assert len({fingerprint(jt.kernel(f).trace(X).jaxpr) for f in functions}) == 2


def test_a_cache_that_cannot_be_opened_is_skipped(tmp_path):
    (tmp_path / "file").touch()
    script = "import numpy as np, jtile as jt; print(jt.kernel(lambda x: x + 1)(np.ones(2, 'float32')))"
    assert run_python(script, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "file" / "cache")) == "[2. 2.]"
