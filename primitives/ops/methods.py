"""Python's operators and the array methods, for `Tensor` and `Scalar`."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtile.primitives.operators import Operators
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops import gather, indexing, reductions, shapes, sorting, windows
from jtile.primitives.ops.matmul import matmul
from jtile.primitives.ops.packing import Packed, unpack
from jtile.primitives.scalars import scalar
from jtile.primitives.scalars.scalar import Scalar
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.tensor import Tensor

_OPERANDS = (Tensor, Scalar, Packed, numbers.Real, np.generic, np.ndarray, jax.Array)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"add": ew.add, "sub": ew.subtract, "mul": ew.multiply, "truediv": ew.divide, "pow": ew.power},
    **{"floordiv": ew.floor_divide, "mod": ew.remainder, "matmul": matmul, "xor": ew.bitwise_xor},
    **{"lshift": ew.left_shift, "rshift": ew.right_shift},
    "divmod": lambda a, b: (ew.floor_divide(a, b), ew.remainder(a, b)),
    "and": ew.bitwise_and,
    "or": ew.bitwise_or,
}
_COMPARISONS = {
    **{"eq": ew.equal, "ne": ew.not_equal, "lt": ew.less},
    **{"le": ew.less_equal, "gt": ew.greater, "ge": ew.greater_equal},
}
_TENSOR_METHODS = {
    **{"__neg__": ew.negative, "__pos__": lambda x: x, "__abs__": ew.abs, "__invert__": ew.invert},
    **{"__getitem__": indexing.get_item, "at": property(indexing.At), "astype": ew.astype, "clip": ew.clip},
    **{"T": property(shapes.transpose), "mT": property(lambda x: shapes.swapaxes(x, -1, -2))},
    "reshape": lambda x, *shape: shapes.reshape(x, shape[0] if len(shape) == 1 else shape),
    "transpose": lambda x, *axes: shapes.transpose(
        x, axes[0] if len(axes) == 1 and axes != (0,) else axes or None
    ),
    **{"fill": windows.fill, "take": gather.take, "sort": sorting.sort, "argsort": sorting.argsort},
    **dict.fromkeys(("round", "__round__"), ew.round),
    **dict.fromkeys(("ravel", "flatten"), lambda x: shapes.reshape(x, -1)),
    **{name: getattr(shapes, name) for name in ("squeeze", "swapaxes", "broadcast_to")},
    **{name: getattr(reductions, name) for name in ("sum", "prod", "max", "min", "mean", "var", "std")},
    **{name: getattr(reductions, name) for name in ("any", "all", "argmax", "argmin", "cumsum", "cumprod")},
}


def _operator(op: Callable[..., Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return op(other, self) if reflected else op(self, other)

    return method


def _of_unpacked(name: str) -> property:
    return property(lambda packed: getattr(unpack(packed), name))


for _name, _op in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Operators, f"__{_name}__", _operator(_op))
for _name, _op in _ARITHMETIC.items():
    setattr(Operators, f"__r{_name}__", _operator(_op, reflected=True))
for _name, _method in _TENSOR_METHODS.items():
    is_plain = isinstance(_method, property) or _name.startswith("__")
    setattr(Tensor, _name, _method if is_plain else naming_arguments(_method))
# A packed array that a kernel closes over, or makes, acts as its tensor does.
for _name in (*_TENSOR_METHODS, "valid_shape", "__iter__"):
    setattr(Packed, _name, _of_unpacked(_name))
for _name in ("__neg__", "__abs__", "__invert__", "astype"):
    setattr(Scalar, _name, _TENSOR_METHODS[_name])
Scalar.__pos__ = lambda x: x if (same := scalar.apply("pos", x)) is None else same  # type: ignore[operator]
