"""Elementwise ops. One primitive, `map`, serves them all; types promote as in `jax.numpy`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile.primitives.control.cond import cond
from jtile.primitives.errors import DTypeError, ShapeError
from jtile.primitives.ir import Op
from jtile.primitives.ops.boxes import broadcast_boxes, follows_broadcast
from jtile.primitives.ops.creation import constant
from jtile.primitives.ops.scalar_fn import (
    LIBRARY,
    SCALAR_OPERATORS,
    ScalarFn,
    Signature,
    library_fn,
    trace_scalar_fn,
)
from jtile.primitives.ops.shapes import broadcast_to, with_rank
from jtile.primitives.ops.windows import read
from jtile.primitives.scalars import scalar
from jtile.primitives.scalars.integers import UNBOUNDED
from jtile.primitives.scalars.scalar import Scalar, exact, is_scalar
from jtile.primitives.tensor import Tensor, as_dtype, as_tensor, static_int
from jtile.primitives.types import TensorType, is_float


def _infer_map(*operands: TensorType, fn: ScalarFn) -> TensorType:
    if [x.dtype for x in operands] != [var.aval.dtype for var in fn.jaxpr.invars]:
        raise DTypeError(f"{fn} was traced for {[var.aval for var in fn.jaxpr.invars]}, but got {operands}")
    shape, valid = broadcast_boxes(fn.name, [x.shape for x in operands], [x.valid for x in operands])
    return TensorType(shape, np.dtype(fn.result.dtype), valid, fn.result.weak_type)


def _map_follows(*operands: TensorType, fn: ScalarFn) -> list[list[int | None]]:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return [follows_broadcast(x.shape, shape) for x in operands]


# Operands have the result's rank, or are 0-d.
map_p = Op("map", _infer_map, lambda *xs, fn: fn.apply(*(x.data for x in xs)), _map_follows)


def _signature(tensors: Sequence[Tensor]) -> Signature:
    return tuple((x.dtype, x.weak_type) for x in tensors)


def _emit(fn: ScalarFn, tensors: Sequence[Tensor]) -> Tensor:
    as_dtype(fn.result.dtype)
    ndim = max(x.ndim for x in tensors)
    try:
        np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in tensors)
        raise ShapeError(f"{fn}: the shapes {shapes} do not broadcast together") from None
    return Tensor(map_p(*((with_rank(x, ndim) if x.ndim else x).ir for x in tensors), fn=fn))


def map(fn: Callable[..., Any], *operands: Any) -> Tensor:
    """Applies any elementwise JAX function to tensors that broadcast together."""
    if not callable(fn) or not operands:
        raise DTypeError(f"map takes a function and at least one tensor, but got {fn!r} and {len(operands)}")
    tensors = [as_tensor(x) for x in operands]
    traced, consts = trace_scalar_fn(fn, getattr(fn, "__name__", "map"), _signature(tensors))
    return _emit(traced, [*(as_tensor(const) for const in consts), *tensors])


def elementwise(fn: Callable[..., Any], name: str = "", on_scalars: str = "") -> Callable[..., Any]:
    """Makes an op of a JAX function. On scalars alone it is the scalar operator `on_scalars`."""
    LIBRARY.setdefault(name := name or fn.__name__, fn)
    SCALAR_OPERATORS[name] = on_scalars

    def op(*operands: Any) -> Any:
        scalars_only = on_scalars and all(is_scalar(x) for x in operands)
        if scalars_only and (known := scalar.apply(on_scalars, *operands)) is not None:
            return known
        tensors = [as_tensor(x) for x in operands]
        result = _emit(library_fn(fn, name, _signature(tensors)), tensors)
        return read(result) if scalars_only and result.dtype.kind in "biu" else result

    op.__name__ = op.__qualname__ = name
    op.__doc__ = f"Elementwise `{name}`, as in JAX."
    return op


def _configured(name: str, x: Any, option: Any) -> Tensor:
    """The library's function `name` of `x` and a static option."""
    tensors = [as_tensor(x)]
    return _emit(library_fn(LIBRARY[name], name, _signature(tensors), option), tensors)


LIBRARY.update(gelu=jax.nn.gelu, round=jnp.round, astype=lax.convert_element_type)

add = elementwise(jnp.add, "add", "add")
subtract = elementwise(jnp.subtract, "subtract", "sub")
multiply = elementwise(jnp.multiply, "multiply", "mul")
divide = true_divide = elementwise(jnp.true_divide, "divide")
floor_divide = elementwise(jnp.floor_divide, "floor_divide", "div")
remainder = mod = elementwise(jnp.remainder, "remainder", "mod")
minimum = elementwise(jnp.minimum, "minimum", "min")
maximum = elementwise(jnp.maximum, "maximum", "max")
equal = elementwise(jnp.equal, "equal", "eq")
not_equal = elementwise(jnp.not_equal, "not_equal", "ne")
less = elementwise(jnp.less, "less", "lt")
less_equal = elementwise(jnp.less_equal, "less_equal", "le")
greater = elementwise(jnp.greater, "greater", "gt")
greater_equal = elementwise(jnp.greater_equal, "greater_equal", "ge")
logical_and = elementwise(jnp.logical_and, "logical_and", "and")
logical_or = elementwise(jnp.logical_or, "logical_or", "or")
logical_xor = elementwise(jnp.logical_xor, "logical_xor")
logical_not = elementwise(jnp.logical_not, "logical_not", "not")
bitwise_and = elementwise(jnp.bitwise_and, "bitwise_and", "bit_and")
bitwise_or = elementwise(jnp.bitwise_or, "bitwise_or", "bit_or")
bitwise_xor = elementwise(jnp.bitwise_xor, "bitwise_xor", "bit_xor")
bitwise_not = invert = elementwise(jnp.invert, on_scalars="invert")
left_shift = elementwise(jnp.left_shift)
right_shift = elementwise(jnp.right_shift)
negative = elementwise(jnp.negative, "negative", "neg")
abs = absolute = elementwise(jnp.abs, on_scalars="abs")
sign = elementwise(jnp.sign)
copysign = elementwise(jnp.copysign)
square = elementwise(jnp.square)
reciprocal = elementwise(jnp.reciprocal)
sqrt = elementwise(jnp.sqrt)
rsqrt = elementwise(lambda x: lax.rsqrt(x * 1.0), "rsqrt")
cbrt = elementwise(jnp.cbrt)
hypot = elementwise(jnp.hypot)
floor = elementwise(jnp.floor)
ceil = elementwise(jnp.ceil)
trunc = elementwise(jnp.trunc)
rint = elementwise(jnp.rint)
fmod = elementwise(jnp.fmod)
exp = elementwise(jnp.exp)
exp2 = elementwise(jnp.exp2)
expm1 = elementwise(jnp.expm1)
log = elementwise(jnp.log)
log2 = elementwise(jnp.log2)
log10 = elementwise(jnp.log10)
log1p = elementwise(jnp.log1p)
logaddexp = elementwise(jnp.logaddexp, "logaddexp")
sin = elementwise(jnp.sin)
cos = elementwise(jnp.cos)
tan = elementwise(jnp.tan)
arcsin = elementwise(jnp.arcsin)
arccos = elementwise(jnp.arccos)
arctan = elementwise(jnp.arctan)
arctan2 = elementwise(jnp.arctan2)
sinh = elementwise(jnp.sinh)
cosh = elementwise(jnp.cosh)
tanh = elementwise(jnp.tanh)
arcsinh = elementwise(jnp.arcsinh)
arccosh = elementwise(jnp.arccosh)
arctanh = elementwise(jnp.arctanh)
erf = elementwise(jax.scipy.special.erf)
erfc = elementwise(jax.scipy.special.erfc)
isnan = elementwise(jnp.isnan)
isinf = elementwise(jnp.isinf)
isfinite = elementwise(jnp.isfinite)
relu = elementwise(jax.nn.relu, "relu")
sigmoid = elementwise(jax.nn.sigmoid)
log_sigmoid = elementwise(jax.nn.log_sigmoid)
silu = swish = elementwise(jax.nn.silu)
softplus = elementwise(jax.nn.softplus)
stop_gradient = elementwise(lax.stop_gradient)
_leaky_relu = elementwise(jax.nn.leaky_relu)
_elu = elementwise(jax.nn.elu)
_power = elementwise(jnp.power)
_where = elementwise(jnp.where, on_scalars="select")
_cdiv = elementwise(lambda a, b: a // b + (a % b != 0), "cdiv", "cdiv")  # no step can overflow


def gelu(x: Any, approximate: bool = True) -> Tensor:
    return _configured("gelu", x, bool(approximate))


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Tensor:
    return _leaky_relu(x, negative_slope)


def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    return _elu(x, alpha)


def round(x: Any, decimals: int = 0) -> Tensor:
    return _configured("round", x, static_int(decimals, "the number of decimals"))


def power(x: Any, exponent: Any) -> Tensor:
    return _configured("power", x, exponent) if type(exponent) is int else _power(x, exponent)


def astype(x: Any, dtype: Any) -> Tensor:
    """Casts. Float to int saturates, and NaN gives 0."""
    dtype = as_dtype(dtype)
    if (
        isinstance(x, Scalar) and x.integer.kind == UNBOUNDED and is_float(dtype)
    ):  # it may fit no integer type
        x = Tensor(constant(exact(x), np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)))
    x = as_tensor(x)
    if x.dtype == dtype and not x.weak_type:
        return x
    return _configured("astype", x, dtype)


def common_dtype(*tensors: Tensor) -> np.dtype:
    samples = (x.dtype.type(0).item() if x.weak_type else x.dtype for x in tensors)  # Python numbers are weak
    try:
        return as_dtype(jnp.result_type(*samples))
    except ValueError as error:
        names = " and ".join(x.dtype.name for x in tensors)
        raise DTypeError(f"{names} have no common type; cast one with `astype`") from error


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def cdiv(a: Any, b: Any) -> Any:
    """Division that rounds up."""
    quotient = _cdiv(a, b)
    return int(quotient) if isinstance(a, numbers.Integral) and isinstance(b, numbers.Integral) else quotient


def where(condition: Any, x: Any, y: Any) -> Any:
    """Elementwise choice. On a scalar condition the result has the box of the operand chosen."""
    if not is_scalar(condition) or (is_scalar(x) and is_scalar(y)):
        return _where(condition, x, y)
    x, y = as_tensor(x), as_tensor(y)
    if x.type.is_full and y.type.is_full:
        return _where(condition, x, y)
    shape = _where(True, x, y).shape
    x, y = (broadcast_to(astype(one, common_dtype(x, y)), shape) for one in (x, y))
    return cond(condition, lambda: x, lambda: y)
