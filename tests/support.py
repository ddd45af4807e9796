"""Helpers for comparing results with NumPy."""

import numpy as np


def uniform(shape, dtype=np.float32, scale=1.0, seed=0):
    return ((np.random.default_rng(seed).random(shape, np.float32) * 2 - 1) * scale).astype(dtype)


def f64(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected, tolerance=1e-5):
    """The relative norm of the difference is within `tolerance`. A NaN never passes."""
    actual, expected = f64(actual), f64(expected)
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
    assert error <= tolerance, f"relative error {error:.3g}"


def padded(box, shape):
    """`box` at the origin of zeros, as a kernel returns a partly valid tensor."""
    box = np.asarray(box)
    out = np.zeros(shape, box.dtype)
    out[tuple(map(slice, box.shape))] = box
    return out


def poisoned(x, extents):
    """A copy of the float array `x` with NaN outside the box `extents`."""
    out = np.full_like(x, np.nan)
    box = tuple(map(slice, extents))
    out[box] = x[box]
    return out
