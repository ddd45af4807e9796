"""`Tensor`, the public face of a variable, and the conversions of whatever users pass as one."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jtile.primitives.errors import ArgumentError, BoxError, DTypeError, ShapeError, TraceError
from jtile.primitives.ir import Var, current_scope, require_visible
from jtile.primitives.operators import Operators
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.integers import Integer
from jtile.primitives.scalars.scalar import Scalar
from jtile.primitives.types import Shape, TensorType, default_int

_SUPPORTED = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
}
BOXES_READ = "boxes read"  # in a scope's memo: the variables whose box Python code has looked at


class Tensor(Operators):
    """An array inside a kernel: a static `shape`, of which the box `valid_shape` holds data."""

    __slots__ = ("_var", "scope")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, var: Var) -> None:
        self._var = var
        self.scope = current_scope()

    @property
    def ir(self) -> Var:
        require_visible(self.scope, "a tensor")
        return self._var

    @property
    def type(self) -> TensorType:
        """Python that looks at the box may trace other ops for another box, so the look is recorded."""
        self.scope.chain[0].memo.setdefault(BOXES_READ, set()).add(self._var)
        return self._var.aval

    @property
    def weak_type(self) -> bool:
        return self._var.aval.weak

    @property
    def shape(self) -> Shape:
        return self._var.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self._var.aval.dtype

    @property
    def ndim(self) -> int:
        return self._var.aval.ndim

    @property
    def size(self) -> int:
        return self._var.aval.size

    @property
    def valid_shape(self) -> tuple[Scalar, ...]:
        return tuple(Scalar(Integer(extent), self.scope) for extent in self.type.valid)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("a 0-d tensor has no length")
        size, extent = self.shape[0], current_scope().facts.reduce(self.type.valid[0])
        # `t[i]` has all its rows or, for a wild `i`, none.
        if extent != size and (size == 1 or isinstance(extent, int) or al.divisor(extent) % size):
            raise BoxError(
                f"Python needs the length of {self}, but only {extent} of its {size} rows are valid; use "
                "`.valid_shape[0]` with `jt.loop`, or `.shape[0]` for the static size, or `jt.fill` it first"
            )
        return size

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Tensor({self.type})"

    def _needs_data(self, *_: Any, **__: Any) -> Any:
        raise TraceError(
            f"the data of {self} exists only at run time, so Python, NumPy and jax.numpy cannot use it; "
            "use the `jt` ops, `jt.map` for an elementwise JAX function, or `jt.cond` in place of `if`"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = _needs_data

    def __setitem__(self, index: Any, value: Any) -> None:
        raise DTypeError("tensors are immutable; write `t = t.at[index].set(value)`")

    if TYPE_CHECKING:  # `ops.methods` supplies these, and the array methods

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Tensor: ...
        def __neg__(self) -> Tensor: ...
        def __invert__(self) -> Tensor: ...


def as_dtype(dtype: Any) -> np.dtype:
    try:
        canonical = jax.dtypes.canonicalize_dtype(dtype)
    except (TypeError, ValueError):
        raise DTypeError(f"{dtype!r} is not a numeric dtype") from None
    if dtype is None or canonical.name not in _SUPPORTED:
        raise DTypeError(f"jtile does not support the dtype {dtype}; it has {', '.join(sorted(_SUPPORTED))}")
    return canonical


def static_int(x: Any, what: str) -> int:
    if isinstance(x, Scalar) and x.value is None:
        raise TraceError(
            f"{what} must be static, but {x} is known only at run time; pass lengths as `valid=`"
        )
    if not isinstance(x, Scalar | numbers.Integral):
        raise DTypeError(f"{what} must be an int, but got {x!r}")
    return int(x)


def as_shape(shape: Any) -> Shape:
    sizes = tuple(static_int(n, "a shape") for n in (shape if isinstance(shape, Sequence) else [shape]))
    if any(size < 0 for size in sizes):
        raise ShapeError(f"the shape {sizes} has a negative size")
    return sizes


def as_axis(axis: Any, ndim: int) -> int:
    if not -ndim <= (index := static_int(axis, "an axis")) < ndim:
        raise ShapeError(f"axis {index} is out of range for rank {ndim}")
    return index % ndim


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Normalises an axis, several axes, or `None` for all."""
    if axis is None:
        return tuple(range(ndim))
    given = axis if isinstance(axis, Sequence) else [axis]
    axes = tuple(as_axis(one, ndim) for one in given)
    if len(set(axes)) != len(axes):
        raise ShapeError(f"the axes {axis} repeat one")
    return axes


def array_type(array: Any) -> TensorType:
    aval = jax.typeof(array)
    if not all(isinstance(size, int) for size in aval.shape):
        raise ShapeError(f"the shape {aval.shape} is symbolic; pad to a static shape, and pass lengths")
    return TensorType(aval.shape, as_dtype(aval.dtype), aval.shape, aval.weak_type)


def require_fit(what: str, x: Any) -> None:
    """Refuses integers on the host that JAX would cut to 32 bits without a word."""
    if isinstance(x, int):
        dtype, ends = default_int(), [x]
    elif isinstance(x, np.ndarray | np.integer) and x.dtype.kind in "iu" and x.size:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        ends = [] if dtype == x.dtype else [int(x.min()), int(x.max())]
    else:
        return
    for end in ends:
        if not np.iinfo(dtype).min <= end <= np.iinfo(dtype).max:
            raise ArgumentError(
                f"{what} holds {end}, which does not fit in {dtype}; clip it, or turn on JAX's 64-bit mode"
            ) from None


@functools.singledispatch
def as_tensor(x: Any) -> Tensor:
    """`x` as a tensor of the kernel being traced. An array becomes a hidden operand of the kernel."""
    if isinstance(x, Tensor):
        return x
    if not isinstance(x, jax.Array | np.ndarray) and not hasattr(x, "__array__"):
        raise DTypeError(f"expected a tensor, an array or a number, but got {type(x).__name__} {x!r:.60}")
    captured = current_scope().captured
    if id(x) not in captured:
        as_dtype(x.dtype)
        require_fit("an array that the kernel closes over", x)
        captured[id(x)] = (x, Var(array_type(x)))
    return Tensor(captured[id(x)][1])
