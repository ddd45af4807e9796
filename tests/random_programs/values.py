"""The model's tensor, and its arithmetic: float64, rounded to the dtype after each op."""

import contextlib
import contextvars
import operator

import ml_dtypes
import numpy as np

F32, I32, BOOL = map(np.dtype, (np.float32, np.int32, bool))
_rounding = contextvars.ContextVar("rounding", default=(True, None))


@contextlib.contextmanager
def arithmetic(rounds=True, noise=None):
    """With `noise`, a random generator, each inexact result is off by a few units in the last place."""
    token = _rounding.set((rounds, noise))
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _rounding.reset(token)


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def cast(data, dtype):
    data, dtype = np.asarray(data), np.dtype(dtype)
    if is_float(dtype):
        wide = data.astype(np.float64)
        return wide.astype(dtype).astype(np.float64) if _rounding.get()[0] else wide
    if is_float(data.dtype) and dtype != BOOL:
        data, info = np.nan_to_num(data), np.iinfo(dtype)
        fits = data < float(info.max)
        return np.where(
            fits, np.where(fits, np.maximum(data, info.min), 0).astype(dtype), dtype.type(info.max)
        )
    return data.astype(dtype)


def inexact(data, dtype, scale=None, where=True):
    """`data` with the error that an op working in `dtype` on numbers of size `scale` may make."""
    if (noise := _rounding.get()[1]) is None or not is_float(dtype):
        return data
    size = np.nan_to_num(np.abs(data) if scale is None else scale, posinf=0) * where
    return data + size * epsilon(dtype) * noise.uniform(-4, 4, np.shape(data))


def has_long_digits(*arrays):
    """Whether a float32 sum of these, or of their products, could depend on its order."""
    finite = [np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in arrays]
    return any((x * 16 % 1).any() or (np.abs(x) > 16).any() for x in finite)


class Tensor:
    """A static shape, and just the valid box as `data`."""

    __array_ufunc__ = None

    def __init__(self, data, shape, dtype):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.data = cast(data, dtype)
        assert self.data.ndim == self.ndim and all(map(operator.le, self.data.shape, self.shape))

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def valid_shape(self):
        return self.data.shape

    def cut(self, extents):
        return self.data[tuple(map(slice, extents))]

    def padded(self, value=0):
        whole = np.full(self.shape, cast(value, self.dtype))
        whole[tuple(map(slice, self.data.shape))] = self.data
        return whole

    def astype(self, dtype):
        return Tensor(self.data, self.shape, dtype)


def whole(data, dtype):
    return Tensor(data, np.shape(data), dtype)


def wrapped(scalar):
    """A scalar as it is stored: in 32 bits."""
    return (int(scalar) + 2**31) % 2**32 - 2**31


def broadcast(shapes, arrays):
    """The common shape and box of operands, and each array cut or stretched to that box."""
    shape = np.broadcast_shapes(*shapes)
    stretched = []
    for own, data in zip(shapes, arrays):
        missing = len(shape) - len(own)
        data = data.reshape((1,) * missing + data.shape)
        for axis, size in enumerate((1,) * missing + tuple(own)):
            data = np.repeat(data, shape[axis], axis) if size != shape[axis] else data
        stretched.append(data)
    box = [min(data.shape[axis] for data in stretched) for axis in range(len(shape))]
    return shape, [data[tuple(map(slice, box))] for data in stretched]


def _panel_layout(layout, dtype, matrix):
    """The stored shape of a packed matrix, and where each of its elements lies."""
    (rows, columns), (r, c) = matrix, np.indices(matrix)
    if layout == "nz":
        width = 8 if dtype == F32 else 32 if dtype.itemsize == 1 else 16
        return (-(-columns // width), -(-rows // 16), 16, width), (
            ...,
            c // width,
            r // 16,
            r % 16,
            c % width,
        )
    group = {"bfloat16": 2, "int8": 4}.get(dtype.name, 1)
    return (-(-columns // 64), -(-rows // group), 64, group), (..., c // 64, r // group, c % 64, r % group)


def packed_data(array, layout):
    stored, places = _panel_layout(layout, array.dtype, array.shape[-2:])
    data = np.zeros((*array.shape[:-2], *stored), array.dtype)
    data[places] = array
    return data


def plain_data(data, layout, dtype, matrix):
    return np.asarray(data)[_panel_layout(layout, dtype, matrix)[1]]
