"""Every op's derivatives against finite differences, in float64, on whole and on ragged operands."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from support import uniform

import jtile as jt
from jtile.lowering.transforms import jvp
from jtile.lowering.transforms.reverse import rules
from jtile.primitives import ir

PICKS = np.array([2, 0, -1, 2, 7], np.int32)
ELEMENTS = np.random.default_rng(1).integers(-1, 6, (4, 7)).astype(np.int32)

# Each takes two tensors of shape [4, 5].
OPS = {
    "arithmetic": lambda x, y: x * y - x / (y * y + 1) + x**3,
    "broadcast": lambda x, y: x[:1] * y[:, 1:2] + jt.broadcast_to(x[1], (4, 5)) * jt.sum(y),
    "where": lambda x, y: jt.where(x > 0, x * y, jt.maximum(x, y)),
    "sum": lambda x, y: jt.sum(x * y, 0) * jt.mean(y) + jt.var(x, 0),
    "max": lambda x, y: jt.max(x, 1, keepdims=True) * jt.min(y, 0),
    "prod": lambda x, y: jt.prod(x, 1) + jt.prod(y + 1),
    "cumsum": lambda x, y: jt.cumsum(x, 1) * jt.cumsum(y, 0, reverse=True),
    "cumprod": lambda x, y: jt.cumprod(x, 1) + jt.cumprod(y, 0, reverse=True),
    "softmax": lambda x, y: jt.softmax(x) + jt.log_softmax(y, 0) * jt.logsumexp(x * y),
    "online softmax": lambda x, y: jt.softmax_update(jt.softmax_init((4, 4), x.dtype), x, y.T).result(),
    "matmul": lambda x, y: x @ y.T + jt.sum(x[0] @ y[1]),
    "batched matmul": lambda x, y: jt.stack([x, y * x]) @ y.T + x @ jt.stack([y.T, x.T]),
    "topk": lambda x, y: jt.topk(x, 2)[0] * jt.sort(y, 0)[:, :2],
    "reshape": lambda x, y: (
        jt.fill(x).reshape(2, 10) * jt.fill(y.T, 1).reshape(2, 10) + x[:2, None].reshape(2, 5)[:, :1]
    ),
    "fill": lambda x, y: jt.fill(x, jt.sum(y)) ** 2,
    "strides": lambda x, y: x[::2, ::-1] * y[::-2] + jt.flip(y)[:2],
    "joins": lambda x, y: (
        jt.concatenate([x, y * y], 1)[:, :8] * jt.pad(x, ((0, 0), (1, 2))) + jt.tril(y)[:, :1]
    ),
    "assemble": lambda x, y: jt.assemble(jt.assemble(x * x, y[:2], (1, 2)), y[:3] * x[:3], (2, 0), add=True),
    "take": lambda x, y: (
        jt.take(x, PICKS, 0, fill_value=jt.sum(y)) ** 2 + jt.sum(jt.take(y, ELEMENTS, 1, fill_value=0))
    ),
    "take_along_axis": lambda x, y: jt.take_along_axis(x * y, ELEMENTS, 1, fill_value=0),
    "scatter": lambda x, y: jt.scatter(x, ELEMENTS[:, :5], y * y, 1) * jt.scatter_add(y, PICKS, x, 1),
    "pack": lambda x, y: x.T @ jt.unpack(jt.pack(y)),
}
UNARY = """
    abs square reciprocal sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan
    sinh cosh tanh arcsinh arctanh erf erfc relu sigmoid log_sigmoid silu softplus gelu leaky_relu elu
""".split()  # noqa: SIM905
BINARY = ["power", "hypot", "logaddexp", "arctan2", "minimum", "maximum", "remainder", "fmod", "copysign"]


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def ragged(op):
    def run(x, y, rows, columns):
        return op(
            jt.view(x, x.shape, (0, 0), (rows, columns)), jt.view(y, y.shape, (0, 0), (rows + 1, columns - 1))
        )

    return run


def operands():
    return uniform((4, 5), np.float64, seed=1), uniform((4, 5), np.float64, seed=2)


@pytest.mark.parametrize("name", OPS)
def test_an_op_against_finite_differences(name, x64):
    kernel, (x, y) = jt.kernel(ragged(OPS[name])), operands()
    check_grads(lambda x, y: kernel(x, y, 4, 6), (x, y), order=1)
    x[2:], x[:, 4:], y[3:], y[:, 3:] = (np.nan,) * 4
    check_grads(lambda x, y: kernel(x, y, 2, 4), (x, y), order=1)
    result, pull_back = jax.vjp(lambda x, y: kernel(x, y, 2, 4), x, y)
    for gradient, given in zip(pull_back(np.ones(result.shape)), (x, y)):
        assert np.isfinite(gradient).all() and not np.asarray(gradient)[np.isnan(given)].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_an_op_to_second_order(name, backend, x64):
    kernel = jt.kernel(ragged(OPS[name]), backend=backend)
    check_grads(lambda x, y: kernel(x, y, 3, 4), operands(), order=2)


def test_elementwise_functions(x64):
    @jt.kernel
    def every(x, y):
        return [getattr(jt, name)(x) for name in UNARY] + [getattr(jt, name)(x, y) for name in BINARY]

    x, y = (np.abs(one) * 0.8 + 0.1 for one in operands())
    check_grads(every, (x, y), order=1, eps=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"stride": (2, 3), "padding": ((3, 0), (0, 2)), "dilation": (1, 2), "groups": 2},
        {"stride": 2, "padding": "same", "groups": 4},
    ],
)
def test_convolution(options, x64):
    @jt.kernel
    def conv(x, w, height):
        return jt.conv2d(jt.view(x, x.shape, (0,) * 4, (None, None, height, None)), w, **options)

    x, w = uniform((2, 4, 7, 8), np.float64), uniform((4, 4 // options.get("groups", 1), 3, 2), np.float64)
    x[:, :, 6:] = np.nan
    check_grads(lambda x, w: conv(x, w, 6), (x, w), order=1)


def test_every_op_on_tensors_has_both_rules():
    ops = {name for name, op in ir.OPS.items() if op.infer.__module__.startswith("jtile.primitives.ops")}
    takes_tensors = ops - {"full", "iota", "empty", "read", "scatter_into"}  # passes make the last
    assert takes_tensors <= jvp.TANGENT_RULES.keys() & rules.RULES.keys()
