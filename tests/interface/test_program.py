"""`kernel.trace` and `Program`."""

import jax
import numpy as np
import pytest
from support import assert_close, uniform

import jtile as jt

BIAS = uniform(8, seed=1)


@jt.kernel(static_argnames="power")
def layer(x, weights, n, power=1, scale=2.0):
    rows = jt.view(x, x.shape, (0, 0), valid=(n, None))
    return {"y": (rows @ weights["w"] + BIAS) ** power * scale, "rows": (n + 1, None)}


X, W = uniform((4, 8)), uniform((8, 8), seed=2)


def test_a_program_runs_with_other_values_on_any_back_end(backend):
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    program = layer.trace(like, {"w": jt.pack(W)}, 0, 2).with_options(backend=backend)
    for out in program(X, {"w": jt.pack(W)}, 3, 2), jax.jit(program)(X, n=3, weights={"w": jt.pack(W)}):
        assert_close(out["y"][:3], (X[:3] @ W + BIAS) ** 2 * 2)
        assert not out["y"][3:].any()
        assert out["rows"] == (4, None)


def test_a_program_prints_its_valid_shapes():
    assert "f32[4,8]<min(4, max(0, n)), 8> = view" in str(layer.trace(X, {"w": W}, 3))


@pytest.mark.parametrize(
    ("args", "error", "text"),
    [
        ((X[:2], {"w": W}, 3, 2), jt.ShapeError, r"'x' of layer .* \(4, 8\), but has \(2, 8\)"),
        ((X.astype(np.float16), {"w": W}, 3, 2), jt.DTypeError, "float32, but is float16"),
        ((X, {"w": W}, 1.5, 2), jt.DTypeError, "int32, but is float32"),
        ((X, {"v": W}, 3, 2), jt.ArgumentError, "'weights'"),
        ((X, {"w": W}), jt.ArgumentError, "'n'.*nothing"),
        ((X, {"w": W}, 3, 3), jt.ArgumentError, "'power'"),
        ((X, {"w": W}, 3, 2, 5.0), jt.ArgumentError, "'scale'.*traced as nothing"),
        ((X, {"w": W}, 3, 2, 5.0, 1), jt.DTypeError, "too many"),
        (("x", {"w": W}, 3, 2), jt.DTypeError, "must hold arrays"),
    ],
)
def test_a_program_refuses_unlike_arguments(args, error, text):
    with pytest.raises(error, match=text):
        layer.trace(X, {"w": W}, 3, 2)(*args)
