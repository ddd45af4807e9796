import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, padded, uniform

import jtile as jt

X = uniform((4, 6))


def test_arguments_arrive_as_tensors_and_scalars(kernel):
    seen = []

    @kernel(static_argnames="mode")
    def fn(tree, n, *, scale, mode):
        seen.append((type(tree["x"]), type(n), type(tree["m"][0]), scale.shape, mode))
        return {"y": tree["x"].astype(jnp.bfloat16) * scale, "n": [n + tree["m"][0], 7]}

    for n in (1, 2):
        result = fn({"x": X, "m": [np.int8(3)]}, n, scale=0.5, mode="fast")
        assert (result["y"].dtype, result["n"]) == (jnp.bfloat16, [n + 3, 7])
    assert seen == [(jt.Tensor, jt.Scalar, jt.Scalar, (), "fast")]


def test_kernels_close_over_arrays_and_tracers(kernel):
    @jax.jit
    def outer(x, bias):
        return kernel(lambda t: t * X + jnp.sin(bias))(x)

    assert_close(outer(X, X[0]), f64(X) * X + np.sin(f64(X[0])))


def test_a_called_kernel_inlines_and_keeps_its_box(kernel):
    head = jt.kernel(lambda x, n: x[:n])
    assert_close(kernel(lambda x: jt.mean(head(x, 3), 0))(X), f64(X[:3]).mean(0))
    np.testing.assert_array_equal(head(X, 3), padded(X[:3], X.shape))


def test_inputs_are_never_modified(kernel):
    x = jnp.asarray(X)
    assert kernel(lambda x: x.at[0].set(5))(x)[0, 0] == 5
    np.testing.assert_array_equal(x, X)


def test_ops_work_on_plain_arrays():
    assert_close(jt.softmax(X, axis=0), np.exp(f64(X)) / np.exp(f64(X)).sum(0))
    assert [jt.add(np.arange(2, dtype=np.int8), one).dtype for one in (1, 1.0)] == [np.int8, np.float32]
    assert jt.loop(0, 4, lambda i, total: total + i, 0) == 6
    assert jt.minimum(jt.symbol("a", 3), 5).value == 3


def test_the_jaxpr_shows_valid_shapes():
    def tiles(x, n):
        return jt.loop(0, jt.cdiv(n, 32), lambda i, c: c + jt.sum(jt.view(x[:n], (32, 64), (32 * i, 0))), 0.0)

    text = str(jt.kernel(tiles).trace(np.zeros((128, 64), np.float32), 5))
    assert "f32[32,64]<min(32, max(0, min(128, max(0, n)) - 32*i1)), 64> = view[" in text


def test_casts_saturate_and_are_never_dropped(kernel):
    x = np.array([np.nan, 1e9, -1e9, -1.9, 1 + 2**-10], np.float32)
    small, rounded = kernel(lambda x: (x.astype(np.int8), x.astype(jnp.bfloat16).astype(np.float32) - 1))(x)
    assert (small.tolist(), rounded[-1]) == ([0, 127, -128, -1, 1], 0)


def test_reductions_of_nothing(kernel):
    @kernel
    def reduce(x, n):
        v = x[0, :n]
        return [
            op(v)
            for op in (jt.sum, jt.prod, jt.max, jt.min, jt.mean, jt.var, jt.argmax, jt.logsumexp, jt.all)
        ]

    np.testing.assert_array_equal(reduce(X, 0), [0, 1, -np.inf, np.inf, np.nan, np.nan, -1, -np.inf, 1])


def test_online_softmax_ignores_empty_and_masked_chunks(kernel):
    @kernel
    def attend(scores, values, n):
        def chunk(state, start):
            return jt.softmax_update(state, scores[:, start : start + 4], values[:n][start : start + 4])

        empty = jt.softmax_init((3, 5))
        return jt.softmax_merge(chunk(chunk(empty, 0), 4), chunk(chunk(empty, 8), 12)).result()

    scores, values = uniform((3, 16), scale=4), uniform((16, 5))
    scores[:, 4:8], scores[2], values[4:8], values[10:] = -np.inf, -np.inf, np.nan, np.nan
    keys = [0, 1, 2, 3, 8, 9]
    weights = np.exp(f64(scores[:2, keys]))
    assert_close(
        attend(scores, values, 10), padded(weights / weights.sum(1, keepdims=True) @ values[keys], (3, 5))
    )
    assert not np.any(attend(scores, values, 0))


def test_nz_layout_is_as_specified():
    x = np.arange(2 * 20 * 18, dtype=np.float32).reshape(2, 20, 18)
    packed = jt.pack(x, "nz")
    assert (packed.shape, packed.data.shape) == (x.shape, (2, 3, 2, 16, 8))
    whole = padded(x, (2, 32, 24))
    for batch, panel, block in np.ndindex(2, 3, 2):
        expected = whole[batch, 16 * block : 16 * block + 16, 8 * panel : 8 * panel + 8]
        np.testing.assert_array_equal(packed.data[batch, panel, block], expected)
    np.testing.assert_array_equal(jt.unpack(packed), x)


def test_functions_that_change_only_the_derivative_are_kept(kernel):
    reverse = jax.custom_jvp(lambda x: x)
    reverse.defjvps(lambda tangent, *_: -tangent)
    loss = kernel(lambda x: jt.sum(x * jt.stop_gradient(x) + jt.map(reverse, x)))
    assert_close(jax.grad(loss)(X), f64(X) - 1)


def test_a_method_can_be_a_kernel():
    class Layer:
        scale = 3

        @jt.kernel(static_argnames="self")
        def apply(self, x):
            return x * self.scale

    assert_close(Layer().apply(X), 3 * f64(X))


def test_a_packed_array_that_is_not_an_argument_acts_as_an_array():
    w = np.arange(12, dtype=np.float32).reshape(3, 4)
    packed = jt.pack(w)
    result = jt.kernel(lambda x, n: (x @ packed.T) @ (packed + 1) + packed[n] + sum(jt.pack(x)))(w, 1)
    assert_close(result, w @ w.T @ (w + 1) + w[1] + w.sum(0))
    assert_close(w.T @ packed, w.T @ w)
    assert_close(jnp.asarray(w.T) @ packed, w.T @ w)
    with pytest.raises(jt.DTypeError, match=r"jt\.unpack"):
        np.asarray(packed)


def test_a_donated_array_cannot_be_passed_again():
    update, cache = jt.kernel(lambda cache: cache.at[0].set(1), donate_argnames="cache"), jnp.zeros(4)
    update(cache)
    with pytest.raises(jt.ArgumentError, match=r"'cache'.*donated"):
        update(cache)


def test_online_softmax_works_outside_a_kernel():
    scores, values = np.log(np.float32([[1, 3]])), np.float32([[4], [8]])
    state = jt.softmax_update(jt.softmax_init((1, 1)), scores, values)
    assert_close(state.result(), [[7]])
    assert_close(state.logsumexp(), np.log([[4]]))
