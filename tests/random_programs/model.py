"""The language in NumPy, written from its documentation. It stands in for `jt` in a generated program."""

import builtins
import contextlib
import functools
import math
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype as canonical

from random_programs.values import (
    BOOL,
    F32,
    I32,
    Tensor,
    broadcast,
    cast,
    has_long_digits,
    inexact,
    is_float,
    whole,
    wrapped,
)

_min, _max = builtins.min, builtins.max

# Elementwise ops


def _operands(operands):
    dtype = functools.reduce(jnp.promote_types, [x.dtype for x in operands if isinstance(x, Tensor)])
    dtype = canonical(dtype)
    numbers = [wrapped(x) if isinstance(x, int) else x for x in operands]
    return [x.astype(dtype) if isinstance(x, Tensor) else whole(x, dtype) for x in numbers]


def _elementwise(fn, approximate=False, floor=0):
    def op(*operands):
        if not builtins.any(isinstance(x, Tensor) for x in operands):
            return int(fn(*(np.int64(x) for x in operands)))
        tensors = _operands(operands)
        shape, arrays = broadcast([x.shape for x in tensors], [x.data for x in tensors])
        result = np.asarray(fn(*arrays))
        dtype = BOOL if result.dtype == BOOL else tensors[0].dtype
        if is_float(dtype) and approximate is not None:
            rounded = approximate or cast(result, dtype) != result
            result = inexact(result, dtype, np.abs(result) + floor, rounded)
        return Tensor(result, shape, dtype)

    return op


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


_EXACT = """add subtract multiply minimum maximum negative abs sign copysign square floor ceil trunc round
    equal not_equal less less_equal greater greater_equal isnan isinf isfinite floor_divide mod fmod
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    invert left_shift right_shift"""
_APPROXIMATE = """divide reciprocal sqrt cbrt hypot power exp exp2 expm1 log log2 log10 log1p logaddexp
    sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh"""
_FORMULAS = {
    "rsqrt": lambda x: x**-0.5,
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x: -np.logaddexp(0, -x),
    "softplus": lambda x: np.logaddexp(0, x),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "leaky_relu": lambda x: np.where(x >= 0, x, 0.01 * x),
}
globals().update({name: _elementwise(getattr(np, name)) for name in _EXACT.split()})
globals().update({name: _elementwise(getattr(np, name), True) for name in _APPROXIMATE.split()})
globals().update({name: _elementwise(fn, True, 0.25) for name, fn in _FORMULAS.items()})
logaddexp = _elementwise(np.logaddexp, True, 1)
relu = _elementwise(lambda x: np.maximum(x, 0))
clip = _elementwise(lambda x, lo, hi: np.minimum(np.maximum(x, lo), hi))
cdiv = _elementwise(lambda a, b: -(-a // b))


def map(fn, *tensors):
    return _elementwise(fn, True, 1)(*tensors)


def where(condition, x, y):
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        return x if condition else y
    x, y = _operands([x, y])
    if not isinstance(condition, Tensor):
        return broadcast_to(x if condition else y, np.broadcast_shapes(x.shape, y.shape))
    shape, arrays = broadcast([t.shape for t in (condition, x, y)], [t.data for t in (condition, x, y)])
    return Tensor(np.where(*arrays), shape, x.dtype)


# Creation and windows


def full(shape, value, dtype):
    return whole(np.full(shape, wrapped(value) if isinstance(value, int) else value), dtype)


def zeros(shape, dtype):
    return full(shape, 0, dtype)


def arange(count):
    return whole(np.arange(count), canonical(np.int64))


def _window(x, sizes, offsets):
    return tuple(slice(at, at + _max(size, 0)) if at >= 0 else slice(0) for at, size in zip(offsets, sizes))


def view(x, shape, offsets, valid=None):
    sizes = [size if n is None else _min(size, n) for size, n in zip(shape, valid or shape)]
    return Tensor(x.data[_window(x, sizes, offsets)], shape, x.dtype)


def _written(dst, index, patch, add):
    """`dst` with as much of `patch` at `index` as both have room for."""
    data = dst.data.copy()
    common = tuple(slice(_min(a, b)) for a, b in zip(data[index].shape, patch.shape))
    target, patch = data[index][common], whole(patch[common], dst.dtype)
    target[...] = (whole(target, dst.dtype) + patch if add else patch).data
    return Tensor(data, dst.shape, dst.dtype)


def assemble(dst, src, offsets, add=False):
    return _written(dst, _window(dst, src.shape, offsets), src.data, add)


def read(x, *indices, default=None):
    if builtins.all(0 <= at < n for at, n in zip(indices, x.valid_shape)):
        return int(x.data[tuple(int(at) for at in indices)])
    return default if default is not None else 0 if x.dtype == BOOL else -1


def fill(x, value=0):
    return whole(x.padded(value), x.dtype)


def pack(x, layout):
    return fill(x)


def unpack(x):
    return x


def ds(start, size):
    return slice(start, start + size) if start >= 0 else slice(2**40, 2**40 + size), size


def _spans(x, index):
    """An index as a slice and a static size for each axis, and the result's axes."""
    items = list(index) if isinstance(index, tuple) else [index]
    spans, axes = [], []
    for item in items + [slice(None)] * (x.ndim - builtins.sum(item is not None for item in items)):
        axis = len(spans)
        if isinstance(item, int):
            at = item + x.valid_shape[axis] if type(item) is Last else item
            spans.append(ds(at, 1))
        elif item is not None:
            sizes = (len(range(n)[item]) for n in (x.shape[axis], x.valid_shape[axis]))
            spans.append((item, _max(sizes)) if isinstance(item, slice) else item)
        if not isinstance(item, int):
            axes.append(None if item is None else axis)
    return tuple(span for span, _ in spans), [size for _, size in spans], axes


class Last(int):
    """A negative constant, which counts from the end. A negative run-time index selects nothing."""


def _get_item(x, index):
    if isinstance(index, Tensor):
        return take(x, index, 0)
    slices, sizes, axes = _spans(x, index)
    return _rearranged(Tensor(x.data[slices], sizes, x.dtype), axes)


class _At(NamedTuple):
    x: Tensor
    index: object = None

    def __getitem__(self, index):
        return _At(self.x, index)

    def set(self, value, add=False):
        x, index = self
        if isinstance(index, Tensor):
            return scatter(x, index, value, 0, add)
        slices, sizes, axes = _spans(x, index)
        if not isinstance(value, Tensor):
            return _written(x, slices, np.full(x.shape, value), add)
        value = broadcast_to(value, [1 if axis is None else sizes[axis] for axis in axes])
        placed = _rearranged(value, [axes.index(axis) if axis in axes else None for axis in range(x.ndim)])
        return _written(x, slices, placed.data, add)

    def add(self, value):
        return self.set(value, add=True)


# Shapes


def _rearranged(x, axes):
    kept = [axis for axis in axes if axis is not None]
    dropped = [axis for axis in range(x.ndim) if axis not in kept]
    shape, box = ([1 if axis is None else sizes[axis] for axis in axes] for sizes in (x.shape, x.valid_shape))
    if builtins.any(x.valid_shape[axis] == 0 for axis in dropped):
        return Tensor(np.zeros([0, *box[1:]] if axes else []), shape, x.dtype)
    return Tensor(x.data.transpose(kept + dropped).reshape(box), shape, x.dtype)


transpose = _rearranged


def swapaxes(x, a, b):
    return _rearranged(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x, source, destination):
    others = [axis for axis in range(x.ndim) if axis != source]
    return _rearranged(x, [*others[:destination], source, *others[destination:]])


def expand_dims(x, axis):
    return _rearranged(x, [*range(axis), None, *range(axis, x.ndim)])


def squeeze(x, axis):
    return _rearranged(x, [one for one in range(x.ndim) if one != axis])


def reshape(x, shape):
    """Only the first axis may be partly valid."""
    rows = x.data.size // math.prod(shape[1:]) if math.prod(shape) else shape[0]
    return Tensor(x.data.reshape(rows, *shape[1:]), shape, x.dtype)


def broadcast_to(x, shape):
    return Tensor(broadcast([x.shape, shape], [x.data, np.zeros(shape)])[1][0], shape, x.dtype)


def flip(x, axis):
    return Tensor(np.flip(x.data, axis), x.shape, x.dtype)


def _replaced(items, axis, item):
    return (*items[:axis], item, *items[axis + 1 :])


def concatenate(parts, axis):
    box = np.min([x.valid_shape for x in parts], 0)
    data = np.concatenate([x.cut(_replaced(box, axis, None)) for x in parts], axis)
    shape = _replaced(parts[0].shape, axis, builtins.sum(x.shape[axis] for x in parts))
    return Tensor(data, shape, parts[0].dtype)


def stack(parts, axis):
    return concatenate([expand_dims(x, axis) for x in parts], axis)


def split(x, cuts, axis):
    return [
        x[_replaced([slice(None)] * x.ndim, axis, slice(*ends))] for ends in zip([0, *cuts], [*cuts, None])
    ]


def pad(x, widths, constant_values):
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths)]
    return Tensor(np.pad(x.data, widths, constant_values=constant_values), shape, x.dtype)


def tril(x, k):
    return Tensor(np.tril(x.data, k), x.shape, x.dtype)


def triu(x, k):
    return Tensor(np.triu(x.data, k), x.shape, x.dtype)


# Reductions, scans and sorting


def _wide(x):
    return x.dtype if x.dtype.itemsize >= 4 else F32 if is_float(x.dtype) else I32


def _reduction(fn, dtype=lambda x: x.dtype):
    def op(x, axis, keepdims=False):
        shape = np.zeros(x.shape).sum(axis, keepdims=keepdims).shape
        data = np.asarray(fn(x, axis))
        return Tensor(np.expand_dims(data, axis) if keepdims else data, shape, dtype(x))

    return op


def _total(data, axis):
    return inexact(data.sum(axis), F32, np.abs(data).sum(axis), has_long_digits(data))


def _mean(data, axis):
    return inexact(_total(data, axis) / np.ones(data.shape).sum(axis), F32)


def _variance(x, axis):
    return _mean((x.data - np.expand_dims(_mean(x.data, axis), axis)) ** 2, axis)


def _limits(dtype):
    return (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _position(fn):
    return lambda x, axis: fn(x.data, axis) if x.valid_shape[axis] else np.full(x.data.sum(axis).shape, -1)


def _exponentials(x, axis):
    """`exp(x - shift)`, and a shift that is finite."""
    peak = x.data.max(axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(peak), peak, 0)
    return inexact(np.exp(inexact(x.data - shift, F32)), F32), shift


def _logsumexp(x, axis):
    weights, shift = _exponentials(x, axis)
    return inexact(np.log(_total(weights, axis)) + shift.squeeze(axis), F32)


def _summed(x):
    return x.dtype if is_float(x.dtype) else canonical(np.uint64 if x.dtype.kind == "u" else np.int64)


sum = _reduction(lambda x, axis: _total(x.data, axis) if is_float(x.dtype) else x.data.sum(axis), _summed)
prod = _reduction(lambda x, axis: inexact(x.data, x.dtype if x.dtype == F32 else I32).prod(axis), _summed)
max = _reduction(lambda x, axis: x.data.max(axis, initial=_limits(x.dtype)[0]))
min = _reduction(lambda x, axis: x.data.min(axis, initial=_limits(x.dtype)[1]))
any = _reduction(lambda x, axis: x.data.any(axis), lambda x: BOOL)
all = _reduction(lambda x, axis: x.data.all(axis), lambda x: BOOL)
argmax = _reduction(_position(np.argmax), lambda x: canonical(np.int64))
argmin = _reduction(_position(np.argmin), lambda x: canonical(np.int64))
mean = _reduction(lambda x, axis: _mean(x.data, axis))
var = _reduction(_variance)
std = _reduction(lambda x, axis: np.sqrt(_variance(x, axis)))
logsumexp = _reduction(_logsumexp)


def softmax(x, axis):
    weights, _ = _exponentials(x, axis)
    total = np.expand_dims(_total(weights, axis), axis)
    return Tensor(
        weights / np.where(total == 0, 1, np.where(np.isinf(total), np.nan, total)), x.shape, x.dtype
    )


def log_softmax(x, axis):
    shift = np.expand_dims(_logsumexp(x, axis), axis)
    return Tensor(x.data - np.where(shift == -np.inf, 0, shift), x.shape, x.dtype)


class _Chunks(tuple):
    """An online softmax, as the scores and values that it has taken in."""

    def result(self):
        scores, values = (concatenate(parts, axis) for parts, axis in zip(zip(*self), (1, 0)))
        return matmul(softmax(scores, 1), values)


def softmax_init(shape):
    return _Chunks()


def softmax_update(state, scores, values):
    keys = _min(scores.valid_shape[1], values.valid_shape[0])
    chunk = view(scores, scores.shape, (0, 0), (None, keys)), view(values, values.shape, (0, 0), (keys, None))
    return _Chunks([*state, chunk])


def softmax_merge(a, b):
    return _Chunks(a + b)


def cumsum(x, axis, reverse=False):
    if reverse:
        return flip(cumsum(flip(x, axis), axis), axis)
    data = inexact(x.data.cumsum(axis), _wide(x), np.abs(x.data).cumsum(axis), has_long_digits(x.data))
    return Tensor(data, x.shape, x.dtype)


def cumprod(x, axis):
    return Tensor(inexact(x.data, _wide(x)).cumprod(axis), x.shape, x.dtype)


def topk(x, k, axis, largest):
    keys = x.data.astype(np.float64)
    ranks = [np.nan_to_num(keys, posinf=np.inf, neginf=-np.inf), np.isnan(keys) * 1]
    order = (
        np.lexsort([-rank if largest else rank for rank in ranks], axis) if keys.size else keys.astype(int)
    )
    order = order.take(range(_min(k, x.valid_shape[axis])), axis)
    shape = _replaced(x.shape, axis, k)
    return Tensor(np.take_along_axis(x.data, order, axis), shape, x.dtype), Tensor(order, shape, I32)


def sort(x, axis, descending):
    return topk(x, x.shape[axis], axis, descending)[0]


def argsort(x, axis, descending):
    return topk(x, x.shape[axis], axis, descending)[1].astype(canonical(np.int64))


# Indices that are data


def _with_default(x, indices, axis, value):
    """The data of `x` with one more slice holding `value`, and indices that send strays there."""
    extra = np.full(_replaced(x.valid_shape, axis, 1), cast(value, x.dtype))
    at, count = indices.astype(np.int64), x.valid_shape[axis]
    return np.concatenate([x.data, extra], axis), np.where((at >= 0) & (at < count), at, count)


def take(x, indices, axis, fill_value=0):
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Tensor(np.take(*_with_default(x, indices.data, axis, fill_value), axis), shape, x.dtype)


def take_along_axis(x, indices, axis, fill_value=0):
    box = np.minimum(x.valid_shape, indices.valid_shape)
    x, at = (
        Tensor(x.cut(_replaced(box, axis, None)), x.shape, x.dtype),
        indices.cut(_replaced(box, axis, None)),
    )
    return Tensor(np.take_along_axis(*_with_default(x, at, axis, fill_value), axis), indices.shape, x.dtype)


def scatter(dst, indices, updates, axis, add=False):
    if indices.ndim == 1:
        indices = _rearranged(indices, [0 if one == axis else None for one in range(dst.ndim)])
    _, (at, values) = broadcast([indices.shape, updates.shape], [indices.data, updates.data])
    data = dst.data.copy()
    for place in np.ndindex(at.shape):
        target = _replaced(place, axis, int(at[place]))
        if builtins.all(0 <= n < extent for n, extent in zip(target, data.shape)):
            size = np.abs(data[target]) + np.abs(values[place])
            data[target] = inexact(data[target] + values[place], dst.dtype, size) if add else values[place]
    return Tensor(data, dst.shape, dst.dtype)


scatter_add = functools.partial(scatter, add=True)


def one_hot(x, count):
    return Tensor(x.data[..., None] == np.arange(count), (*x.shape, count), canonical(np.float64))


# Cube ops


def _product(contract, a, b, dtype):
    if not is_float(dtype):
        return contract(a.astype(np.int64), b.astype(np.int64))
    return inexact(contract(a, b), F32, contract(np.abs(a), np.abs(b)), has_long_digits(a, b))


def matmul(a, b, transpose_a=False, transpose_b=False, out_dtype=None):
    if a.ndim == 1 or b.ndim == 1:
        result = matmul(expand_dims(a, 0), b) if a.ndim == 1 else matmul(a, expand_dims(b, 1))
        return squeeze(result, result.ndim - 1 - (a.ndim == 1))
    a, b = (
        transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if swapped else x
        for x, swapped in ((a, transpose_a), (b, transpose_b))
    )
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    box, depth = (
        np.minimum(left.valid_shape, right.valid_shape)[:-2],
        _min(a.valid_shape[-1], b.valid_shape[-2]),
    )
    contract = functools.partial(np.einsum, "...mk,...kn->...mn")
    data = _product(contract, left.cut([*box, None, depth]), right.cut([*box, depth]), a.dtype)
    return Tensor(data, (*batch, a.shape[-2], b.shape[-1]), _wide(a)).astype(out_dtype or _wide(a))


def _convolved(image, weights, stride, padding, dilation, groups):
    reaches = [(taps - 1) * step + 1 for taps, step in zip(weights.shape[2:], dilation)]
    if padding == "same":
        totals = [(-(-n // s) - 1) * s + reach - n for n, s, reach in zip(image.shape[2:], stride, reaches)]
        padding = [(_max(total, 0) // 2, -(-_max(total, 0) // 2)) for total in totals]
    image = np.pad(image, [(0, 0), (0, 0), *padding])
    size = [_max((n - reach) // s + 1, 0) for n, reach, s in zip(image.shape[2:], reaches, stride)]
    out = np.zeros((len(image), groups, len(weights) // groups, *size), image.dtype)
    for row, column in np.ndindex(weights.shape[2:]):
        seen = image[:, :, row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]]
        seen = seen[..., : size[0], : size[1]].reshape(len(image), groups, weights.shape[1], *size)
        out += np.einsum(
            "ngchw,goc->ngohw", seen, weights[..., row, column].reshape(groups, -1, weights.shape[1])
        )
    return out.reshape(len(image), len(weights), *size)


def conv2d(x, w, bias, stride, padding, dilation, groups, layout):
    if layout == "NHWC":
        operands = transpose(x, (0, 3, 1, 2)), transpose(w, (3, 2, 0, 1))
        return transpose(conv2d(*operands, bias, stride, padding, dilation, groups, "NCHW"), (0, 2, 3, 1))
    contract = functools.partial(_convolved, stride=stride, padding=padding, dilation=dilation, groups=groups)
    image = x.padded()[: x.valid_shape[0], :, : x.valid_shape[2], : x.valid_shape[3]]
    data = _product(contract, image, w.padded(), x.dtype)[:, : w.valid_shape[0]]
    result = Tensor(data, contract(np.zeros(x.shape), np.zeros(w.shape)).shape, _wide(x))
    return result if bias is None else result + _rearranged(bias, (0, None, None)).astype(result.dtype)


# Control flow and hints


class _Index(int):
    begins = ends = False


is_loop_begin, is_loop_end = operator.attrgetter("begins"), operator.attrgetter("ends")


def _carried(results, carries):
    """What a body gave, within the boxes of its carries."""
    return tuple(
        Tensor(new.cut(old.valid_shape), new.shape, new.dtype) if isinstance(new, Tensor) else wrapped(new)
        for new, old in zip(results, carries, strict=True)
    )


def loop(start, stop, body, init, step=1, unroll=(), variants=None, parallel=None):
    # Generated bodies cut a carry alike on every trip, so one trial run shows the box.
    carries = _carried(init, body(_Index(start), init))
    bodies, trips, done = {**(variants or {}), 1: body}, range(start, stop, step), 0
    for rank in sorted({*unroll, *bodies}, reverse=True):
        while len(trips) - done >= rank:
            for count in [rank] if rank in bodies else [1] * rank:
                index = _Index(trips[done])
                index.begins, index.ends = done == 0, done + count == len(trips)
                carries, done = _carried(bodies[count](index, carries), carries), done + count
    return carries


def while_loop(test, body, init):
    carries = _carried(init, body(init))
    while test(carries):
        carries = _carried(body(carries), carries)
    return carries


def cond(pred, on_true, on_false):
    return on_true() if pred else on_false()


def tiles(**_):
    return contextlib.nullcontext()


fuse = tiles

_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
for _operator, _name in {**_OPERATORS, "lt": "less", "gt": "greater", "matmul": "matmul"}.items():
    setattr(Tensor, f"__{_operator}__", globals()[_name])
Tensor.__getitem__, Tensor.at = _get_item, property(_At)
